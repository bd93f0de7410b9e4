"""A wrapper without `functools.wraps` receives converted values only if it does nothing but forward or log them."""

import copy
import importlib.util
import textwrap

import pytest

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError

MODULE_TEMPLATE = """{header}
import json, logging, pathlib, typing
P, T = typing.ParamSpec("P"), typing.TypeVar("T")
def split_tags(arguments): arguments["x"] = arguments["x"].split(",")
def invoke_function(function, args, kwargs): return function(*args, **kwargs)
def decorate_function(f):
    def wrapper({parameters}):
{body}
    return wrapper
@decorate_function
def echo_value(x: {annotation}): return x
"""
VARIADIC_PARAMETERS = "*args, **kwargs"
FORWARDING_CALL = "\nreturn f(*args, **kwargs)"


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "postponed"])
def load_tool(request, tmp_path):
    """Return a function that loads a tool whose wrapper has the specified `parameters` and `body`."""

    def load_decorated_tool(parameters, body, annotation="int"):
        path = tmp_path / "decorated.py"
        body = textwrap.indent(body, " " * 8)
        path.write_text(
            MODULE_TEMPLATE.format(header=request.param, parameters=parameters, body=body, annotation=annotation)
        )
        spec = importlib.util.spec_from_file_location("decorated", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return LoadedFunctionTool(module.echo_value)

    return load_decorated_tool


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("x", "print(x, f'{x} {x!r:>5}', '%s' % (x,), '{}'.format(x))\nreturn f(x)"),
        ("x", "logging.info('%s', x, extra={'value': x})\nreturn f(x=x)"),
        ("x, **options", "return f(x)"),
        ("x: object", "return f(x)"),
        ("x: T", "return f(x)"),
        ("*args: P.args, **kwargs: P.kwargs", FORWARDING_CALL),
        (
            VARIADIC_PARAMETERS,
            "print([repr(a) for a in args], ', '.join(f'{k}={v!r}' for k, v in kwargs.items()))" + FORWARDING_CALL,
        ),
        (VARIADIC_PARAMETERS, "print(kwargs['x'], kwargs.get('user'), len(kwargs))" + FORWARDING_CALL),
        (VARIADIC_PARAMETERS, "if not (args or kwargs) or 'x' not in kwargs: return None" + FORWARDING_CALL),
        (VARIADIC_PARAMETERS, "kwargs = {'x': 1, **kwargs}" + FORWARDING_CALL),
    ],
)
def test_forwarded_or_logged_value_is_converted(load_tool, parameters, body, drain_warnings):
    tool = load_tool(parameters, body)
    assert tool.call_tool({"x": "5"}) == 5
    assert drain_warnings() == ""
    assert "warnings" not in tool.describe_tool()


@pytest.mark.parametrize(
    ("parameters", "body", "annotation", "value", "expected"),
    [
        (
            VARIADIC_PARAMETERS,
            "kwargs.update(x=kwargs['x'].split(','))" + FORWARDING_CALL,
            "list[str]",
            "a,b",
            ["a", "b"],
        ),
        (VARIADIC_PARAMETERS, "split_tags(kwargs)" + FORWARDING_CALL, "list[str]", "a,b", ["a", "b"]),
        (VARIADIC_PARAMETERS, "alias = kwargs\nsplit_tags(alias)" + FORWARDING_CALL, "list[str]", "a,b", ["a", "b"]),
        (VARIADIC_PARAMETERS, "print(json.dumps(kwargs))" + FORWARDING_CALL, "pathlib.Path", "a", "a"),
        (
            VARIADIC_PARAMETERS,
            "for value in kwargs.values(): value.lower()" + FORWARDING_CALL,
            "pathlib.Path",
            "a",
            "a",
        ),
        (VARIADIC_PARAMETERS, "kwargs.setdefault('x', '').lower()" + FORWARDING_CALL, "pathlib.Path", "a", "a"),
        (VARIADIC_PARAMETERS, "return f(*args, x=kwargs['x'].split(','))", "list[str]", "a,b", ["a", "b"]),
        ("x", "return [] if x == '' else f(x)", "int", "", []),
        ("x", "x.append(2)\nreturn f(x)", "tuple[int, int]", [1], [1, 2]),
        ("x", "print(f'{x:>5}')\nreturn f(x)", "pathlib.Path", "a", "a"),
        ("x", "print('{:>5}'.format(x))\nreturn f(x)", "pathlib.Path", "a", "a"),
        ("x", "print('%s' % x)\nreturn f(x)", "tuple[int, int]", [1, 2], [1, 2]),
        ("x", "return f(x or 0)", "int", "5", "5"),
        ("x", "return invoke_function(f, [x], {})", "int", "5", "5"),
        ("*args: P.args, **kwargs: P.kwargs", "return invoke_function(f, args, kwargs)", "int", "5", "5"),
        ("*args: object, **kwargs: object", "return invoke_function(f, args, kwargs)", "int", "5", "5"),
        ("*args", "json.dumps(args)\nreturn f(*args)", "pathlib.Path", "a", "a"),
    ],
)
def test_value_used_by_wrapper_is_passed_unconverted_with_warning(
    load_tool, parameters, body, annotation, value, expected, drain_warnings
):
    assert load_tool(parameters, body, annotation).call_tool({"x": copy.copy(value)}) == expected
    assert "functools.wraps" in drain_warnings()


@pytest.mark.parametrize("condition", ["kwargs.get('dry_run')", "'dry_run' in kwargs"])
def test_keyword_read_by_wrapper_is_accepted(load_tool, condition):
    tool = load_tool(VARIADIC_PARAMETERS, f"if {condition}: return 'dry'" + FORWARDING_CALL)
    assert tool.call_tool({"x": 1, "dry_run": True}) == tool.call_tool({"dry_run": True}) == "dry"
    assert tool.call_tool({"x": "5"}) == 5
    with pytest.raises(InvalidArgumentsError, match="unknown argument 'other'"):
        tool.call_tool({"x": 1, "other": True})


def test_wrapper_can_accept_none_for_required_integer(load_tool):
    assert load_tool("x", "return None if x is None else f(x)").call_tool({"x": None}) is None


def test_explicit_any_annotation_suppresses_warning(load_tool, drain_warnings):
    assert load_tool("x: typing.Any", "return f(int(x))").call_tool({"x": "5"}) == 5
    assert drain_warnings() == ""
