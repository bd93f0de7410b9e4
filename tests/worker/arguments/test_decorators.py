"""Signatures of functions behind decorators that do not use `functools.wraps`."""

import asyncio
import functools
import json

import pytest

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError


def add_numbers(first: int, second: int = 1):
    """Add two numbers."""
    return first + second


async def add_async(first: int, second: int = 1):
    """Add two numbers."""
    return first + second


def log_calls(function):
    def wrapper(*args, **kwargs):
        print("calling", args, kwargs, f"{kwargs!r}")
        return function(*args, **kwargs)

    return wrapper


def retry_call(retry_count):
    def decorate_function(function):
        def wrapper(*args, **kwargs):
            for _ in range(retry_count):
                try:
                    return function(*args, **kwargs)
                except OSError:
                    continue
            return function(*args, **kwargs)

        return wrapper

    return decorate_function


def await_result(function):
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


def run_in_thread(function):
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(function, *args, **kwargs)

    return wrapper


def wrap_with_functools(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def pass_positional(function):
    return lambda *args: function(*args)


def pass_keywords(function):
    return lambda **kwargs: function(**kwargs)


def bind_as_default(function):
    return lambda *args, _function=function, **kwargs: _function(*args, **kwargs)


def bind_as_partial(function):
    return functools.partial(lambda function, /, *args, **kwargs: function(*args, **kwargs), function)


def pass_named(function):
    def wrapper(first, second=1):
        return function(first, second=second)

    return wrapper


def pass_self(method):
    def wrapper(self, *args, **kwargs):
        return method(self, *args, **kwargs)

    return wrapper


class CallCounter:
    def __init__(self, function):
        self.function, self.call_count = function, 0

    def __call__(self, *args, **kwargs):
        self.call_count += 1
        return self.function(*args, **kwargs)

    def __get__(self, instance, owner):
        return functools.partial(self, instance)


class Calculator:
    def add_numbers(self, first: int, second: int = 1):
        """Add two numbers."""
        return first + second

    logged_method = log_calls(add_numbers)
    explicit_self_method = pass_self(add_numbers)
    counted_method = CallCounter(log_calls(add_numbers))
    static_method = staticmethod(log_calls(globals()["add_numbers"]))


def call_tool(function, **arguments):
    result = LoadedFunctionTool(function).call_tool(arguments)
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def get_schema(function):
    return LoadedFunctionTool(function).describe_tool()["input_schema"]


@pytest.mark.parametrize(
    "function",
    [
        log_calls(add_numbers),
        retry_call(2)(log_calls(add_numbers)),
        wrap_with_functools(log_calls(wrap_with_functools(add_numbers))),
        functools.cache(log_calls(add_numbers)),
        log_calls(functools.cache(add_numbers)),
        await_result(add_async),
        log_calls(add_async),
        run_in_thread(add_numbers),
        pass_positional(add_numbers),
        pass_keywords(add_numbers),
        pass_named(add_numbers),
        bind_as_default(add_numbers),
        bind_as_partial(add_numbers),
        CallCounter(add_numbers),
        log_calls(CallCounter(add_numbers)),
        log_calls(Calculator().add_numbers),
        Calculator().logged_method,
        Calculator().explicit_self_method,
        Calculator().counted_method,
        Calculator().static_method,
    ],
)
def test_forwarding_wrapper_has_signature_of_decorated_function(function, drain_warnings):
    assert call_tool(function, first="2", second="3") == 5
    assert call_tool(function, first="2") == 3
    assert get_schema(function) == get_schema(add_numbers)
    assert drain_warnings() == ""
    with pytest.raises(InvalidArgumentsError, match="missing argument 'first'"):
        call_tool(function)


def test_wrapper_is_called_and_docstring_comes_from_decorated_function():
    call_counter = CallCounter(add_numbers)
    call_tool(call_counter, first=1)
    assert call_counter.call_count == 1
    assert LoadedFunctionTool(log_calls(call_counter)).describe_tool()["description"] == "Add two numbers."


def inject_positional(function):
    return lambda *args, **kwargs: function(10, *args, **kwargs)


def inject_keyword(function):
    return lambda *args, **kwargs: function(*args, first=10, **kwargs)


def inject_item(function, name="first"):
    def wrapper(*args, **kwargs):
        kwargs[name] = 10
        return function(*args, **kwargs)

    return wrapper


def inject_default(function):
    def wrapper(*args, **kwargs):
        kwargs.setdefault("first", 10)
        return function(*args, **kwargs)

    return wrapper


def inject_merged(function):
    return lambda **kwargs: function(**{"first": 10, **kwargs})


def inject_by_update(function):
    def wrapper(*args, **kwargs):
        kwargs.update(first=10)
        return function(*args, **kwargs)

    return wrapper


def inject_rebound(function):
    def wrapper(*args, **kwargs):
        args = (10, *args)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "decorator",
    [inject_positional, inject_keyword, inject_item, inject_default, inject_merged, inject_by_update, inject_rebound],
)
def test_injected_argument_is_optional_and_other_arguments_are_converted(decorator):
    for function in (decorator(add_numbers), log_calls(decorator(log_calls(add_numbers)))):
        assert call_tool(function, second="3") == 13
        assert get_schema(function)["required"] == []


def test_wrapper_parameters_are_merged_into_signature():
    def add_options(function):
        def wrapper(*args, repeat: int = 1, **kwargs):
            label = kwargs.pop("label", "")
            return [label, function(*args, **kwargs) * repeat]

        return wrapper

    assert call_tool(add_options(add_numbers), first="1", repeat="3", label="x") == ["x", 6]


def test_argument_replaced_by_wrapper_is_passed_unconverted_with_warning(drain_warnings):
    def parse_first(function):
        def wrapper(**kwargs):
            kwargs["first"] = json.loads(kwargs["first"])
            return function(**kwargs)

        return wrapper

    assert call_tool(parse_first(add_numbers), first="2", second="3") == 5
    assert "argument 'first' is not fully checked" in drain_warnings()


def test_wrapper_that_replaces_all_arguments_is_called_with_warning(drain_warnings):
    def parse_all(function):
        return lambda **kwargs: function(**{name: json.loads(value) for name, value in kwargs.items()})

    assert call_tool(parse_all(add_numbers), first="2", second="3") == 5
    assert "functools.wraps" in drain_warnings()


def test_wrapper_without_source_exposes_signature_only_if_it_forwards_unchanged(drain_warnings):
    forwarding_decorator = eval("lambda function: lambda *args, **kwargs: print('call') or function(*args, **kwargs)")
    injecting_decorator = eval("lambda function: lambda *args, **kwargs: function(10, *args, **kwargs)")
    assert call_tool(forwarding_decorator(add_numbers), first="2") == 3
    assert drain_warnings() == ""
    assert call_tool(injecting_decorator(add_numbers), second=2) == 12
    assert "hides the annotations of `add_numbers`" in drain_warnings()


def test_analysis_of_mutually_recursive_wrappers_terminates():
    def call_second(**kwargs):
        return call_first(**kwargs) if kwargs["count"] else "done"

    def call_first(**kwargs):
        return call_second(**kwargs)

    assert call_tool(call_second, count=0) == "done"
