"""Recent typing features: sentinels, `extra_items`, unpacked tuples and type parameter defaults."""

import collections
import dataclasses
import importlib.util
import re
import sys
import types
import typing
from datetime import date
from typing import Annotated, Any, Literal, LiteralString, Never, Self, Union

import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typing_extensions import NotRequired, ReadOnly, Sentinel, TypedDict, TypeForm, Unpack

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError, SerializationError
from toolrun_worker.serialization import normalize_value

MISSING = Sentinel("MISSING")
UNSET = object()


class NotGiven:
    pass


class Scores(TypedDict, extra_items=ReadOnly[int]):
    name: ReadOnly[str]


class DatedScores(Scores):
    day: NotRequired[date]


class ClosedDict(TypedDict, closed=True):
    name: str


class OpenDict(TypedDict, closed=False):
    size: int


class NoExtras(TypedDict, extra_items=Never):
    name: str


class GenericDict[T](TypedDict, extra_items=T):
    first: T


class DateDict(GenericDict[date]):
    pass


@dataclasses.dataclass
class Patch:
    size: int | MISSING = MISSING
    parent: Self | None = None


@dataclasses.dataclass
class Cell[T = int]:
    value: T


type Row[*Ts] = tuple[int, *Ts]
type Pair = tuple[int, date]


def format_parameter_id(value):
    """Omit object addresses, because pytest-xdist needs the same IDs in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))[:40]


def load_tool(annotation, *defaults):
    def echo_value(x):
        return x

    echo_value.__annotations__, echo_value.__defaults__ = {"x": annotation}, defaults
    return LoadedFunctionTool(echo_value)


def get_schema(annotation, *defaults):
    return load_tool(annotation, *defaults).describe_tool()["input_schema"]["properties"]["x"]


SAMPLE_DATE = date(2030, 1, 31)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int | MISSING, "5", 5),
        (Union[int, UNSET], "5", 5),
        ("int | UNSET", "5", 5),
        (int | Literal[MISSING], "5", 5),
        (int | msgspec.UnsetType, "5", 5),
        (list[int | MISSING], ["5"], [5]),
        (Patch, {"parent": {"size": "2"}}, Patch(MISSING, Patch(2))),
        (Scores, {"name": "a", "b": "1"}, {"name": "a", "b": 1}),
        (DatedScores, {"name": "a", "day": "2030-01-31", "b": "1"}, {"name": "a", "day": SAMPLE_DATE, "b": 1}),
        (OpenDict, {"size": "1", "b": "1"}, {"size": 1, "b": "1"}),
        (GenericDict[int], {"first": "1", "b": "2"}, {"first": 1, "b": 2}),
        (DateDict, {"first": "2030-01-31", "b": "2030-01-31"}, {"first": SAMPLE_DATE, "b": SAMPLE_DATE}),
        (tuple[int, *tuple[str, ...]], ["1"], (1,)),
        (tuple[int, Unpack[tuple[float, ...]], bool], ["1", "2", "3", "no"], (1, 2.0, 3.0, False)),
        (tuple[*tuple[int, *tuple[int, ...]], str], ["1", "2", "3"], (1, 2, "3")),
        (tuple[*Pair, int], ["1", "2030-01-31", "2"], (1, SAMPLE_DATE, 2)),
        (Row[str, date], ["1", "2", "2030-01-31"], (1, "2", SAMPLE_DATE)),
        (Row, ["1", "2", "3"], (1, "2", "3")),
        (Cell, {"value": "1"}, Cell(1)),
        (types.MappingProxyType[str, int], {"a": "1"}, types.MappingProxyType({"a": 1})),
        (collections.ChainMap[str, int], {"a": "1"}, collections.ChainMap({"a": 1})),
        (object, "5", "5"),
    ],
    ids=format_parameter_id,
)
def test_value_is_converted_without_warning(annotation, value, expected, drain_warnings):
    tool = load_tool(annotation)
    assert repr(tool.call_tool({"x": value})) == repr(expected)
    assert drain_warnings() == ""
    jsonschema.Draft202012Validator.check_schema(tool.describe_tool()["input_schema"])


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int | MISSING, "MISSING", "expected an integer, got"),
        (MISSING, 1, "omit it"),
        (Never, 1, "omit it"),
        (LiteralString, 1, "expected a string"),
        (Scores, {"name": "a", "b": "x"}, "argument 'x.b': expected an integer"),
        (ClosedDict, {"name": "a", "b": 1}, "unknown field 'b'"),
        (NoExtras, {"name": "a", "b": 1}, "unknown field 'b'"),
        (tuple[int, *tuple[str, ...], int], [1], "at least 2 items"),
        (tuple[int, *tuple[str, ...]], [1, "a", 2], r"argument 'x\[2\]': expected a string"),
    ],
    ids=format_parameter_id,
)
def test_invalid_value_is_rejected(annotation, value, message):
    with pytest.raises(InvalidArgumentsError, match=message):
        load_tool(annotation).call_tool({"x": value})


@pytest.mark.parametrize(
    ("annotation", "default"), [(int | MISSING, MISSING), (int | object, UNSET), (int | NotGiven, NotGiven())]
)
def test_placeholder_default_is_omitted_from_schema(annotation, default):
    tool = load_tool(annotation, default)
    assert get_schema(annotation, default) == {"type": "integer"}
    assert tool.call_tool({}) is default
    assert tool.call_tool({"x": "5"}) == 5


def test_extra_items_set_additional_properties():
    assert get_schema(DatedScores)["additionalProperties"] == {"type": "integer"}
    assert get_schema(ClosedDict)["additionalProperties"] is False


@given(st.lists(st.sampled_from([1, "a", None]), max_size=5))
def test_unpacked_tuple_converter_and_schema_accept_same_values(items):
    annotation = tuple[int, None, *tuple[str, ...]]
    try:
        is_accepted = load_tool(annotation).call_tool({"x": items}) == tuple(items)
    except InvalidArgumentsError:
        is_accepted = False
    assert is_accepted == jsonschema.Draft202012Validator(get_schema(annotation)).is_valid(items)


@pytest.mark.parametrize("header", ["", "from __future__ import annotations\n"])
def test_variadic_parameters_can_be_unpacked(header):
    source = (
        "def collect_arguments(*args: *tuple[int, *tuple[date, ...]], **kwargs: Unpack[Scores]): return args, kwargs"
    )
    exec(header + source, namespace := dict(globals()))
    tool = LoadedFunctionTool(namespace["collect_arguments"])
    string_arguments = {"args": '["1", "2030-01-31"]', "name": "007", "bonus": "2"}
    assert tool.call_tool(tool.parse_string_arguments(string_arguments)) == (
        (1, SAMPLE_DATE),
        {"name": "007", "bonus": 2},
    )
    assert tool.describe_tool()["input_schema"]["required"] == ["args", "name"]


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        (TypeForm[int], "is not supported"),
        (type[int], "is not supported"),
        (Literal[1j], "is not supported"),
        (typing.Callable[[int], int], "is not supported"),
        (dict[str, NotGiven], "`NotGiven` is not supported"),
        ("Undefined[int] | None", "name 'Undefined' is not defined"),
        ("Literal[Undefined.A]", "name 'Undefined' is not defined"),
        ("Annotated[Any, Undefined(1)]", "name 'Undefined' is not defined"),
        ("not an annotation", "SyntaxError"),
    ],
    ids=format_parameter_id,
)
def test_unchecked_annotation_is_reported_once(annotation, reason, drain_warnings):
    tool = load_tool(annotation, None)
    tool.call_tool({})
    assert drain_warnings() == ""
    assert tool.call_tool({"x": {"a": "5"}}) == tool.call_tool({"x": {"a": "5"}}) == {"a": "5"}
    (warning,) = drain_warnings().splitlines()
    assert "argument 'x'" in warning
    assert reason in warning
    assert reason in tool.describe_tool()["warnings"][0]


def test_annotated_any_causes_no_warning():
    assert "warnings" not in load_tool(Annotated[Any, "text"]).describe_tool()


def test_sentinel_is_omitted_from_record_and_rejected_elsewhere():
    assert normalize_value(Patch()) == {"parent": None}
    with pytest.raises(SerializationError, match=r"at \[0\]: the sentinel .*MISSING"):
        normalize_value([MISSING])


@pytest.mark.parametrize(
    "definition",
    [
        "class Schedule(pydantic.BaseModel):",
        "class Schedule(msgspec.Struct):",
        "class Schedule(typing.NamedTuple):",
        "@attrs.define\nclass Schedule:",
    ],
)
@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_record_class_resolves_type_checking_name(definition, header, tmp_path, monkeypatch):
    path = tmp_path / "schedules.py"
    imports = "import attrs, msgspec, pydantic, typing\nif typing.TYPE_CHECKING:\n    from datetime import date"
    path.write_text(f"{header}\n{imports}\n{definition}\n    days: list[date]")
    spec = importlib.util.spec_from_file_location("schedules", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "schedules", module)
    spec.loader.exec_module(module)
    assert load_tool(module.Schedule).call_tool({"x": {"days": ["2030-01-31"]}}).days == [SAMPLE_DATE]
