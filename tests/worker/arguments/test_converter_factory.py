"""Conversion, error messages and JSON Schema for each supported type."""

import collections
import dataclasses
import enum
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, Optional, TypeVar, Union

import annotated_types
import attrs
import jsonschema
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import NotRequired, TypeAliasType, TypedDict

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError
from toolrun_worker.serialization import decode_value, encode_value, from_json, to_json

T = TypeVar("T")
Json = Union[int, str, list["Json"]]
Pairs = TypeAliasType("Pairs", list[tuple[T, T]], type_params=(T,))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass
class Point:
    x: int
    tags: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self):
        if self.tags == ["invalid"]:
            raise ValueError("invalid tags")


@dataclasses.dataclass
class Tree:
    children: "list[Tree]"


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class DateBox(Box[date]):
    pass


@dataclasses.dataclass
class ExpandingGeneric(Generic[T]):
    nested: "ExpandingGeneric[list[T]] | None" = None


class Cat(TypedDict):
    kind: Literal["cat"]
    lives: "NotRequired[int]"


class Dog(TypedDict):
    kind: Literal["dog"]
    tricks: list[str]


class Span(NamedTuple):
    start: int
    end: int = 0


@attrs.define
class AttrsRecord:
    size: int = 1


class TaggedStruct(msgspec.Struct, tag=True, rename="camel"):
    first_name: str
    age: int = 0


class User(pydantic.BaseModel):
    title: str = ""
    age: int = pydantic.Field(0, ge=0)


class Team(pydantic.BaseModel):
    lead: User | None = None
    teams: list["Team"] = []


class StrictModel(pydantic.BaseModel, strict=True):
    kind: Literal["strict"]
    day: date


class OtherModel(pydantic.BaseModel):
    kind: Literal["other"]


def load_tool(annotation):
    def echo_value(x):
        return x

    echo_value.__annotations__ = {"x": annotation}
    return LoadedFunctionTool(echo_value)


def get_schema(annotation):
    return load_tool(annotation).describe_tool()["input_schema"]


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, "5", 5),
        (int, 5.0, 5),
        (int, str(2**70 + 1), 2**70 + 1),
        (float, 5, 5.0),
        (float, 2**70 + 1, 2**70 + 1),
        (float, "-Infinity", -math.inf),
        (bool, "False", False),
        (bool, 1, True),
        (str | int, "5", "5"),
        (int | str, "5", "5"),
        (float | int, 5, 5),
        (int | float, "5.5", 5.5),
        (Optional[int], None, None),
        (list[int] | list[str], ["5"], ["5"]),
        (date | uuid.UUID, "2030-01-31", date(2030, 1, 31)),
        (bytes, b"raw", b"raw"),
        (bytes, "cmF3", b"raw"),
        (bytes | str, "cmF3", "cmF3"),
        (
            datetime,
            "2030-01-31T09:30:00+01:00",
            datetime(2030, 1, 31, 9, 30, tzinfo=timezone(timedelta(hours=1))),
        ),
        (datetime, "2030-01-31", datetime(2030, 1, 31)),
        (time, "09:30", time(9, 30)),
        (timedelta, "PT1M", timedelta(seconds=60)),
        (timedelta, 1.5, timedelta(seconds=1.5)),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "1.10", Decimal("1.10")),
        (Path, "a/b", Path("a/b")),
        (Literal[1, True, "a"], True, True),
        (Literal[1, 2], "2", 2),
        (Literal[Colour.RED], "red", Colour.RED),
        (Colour, "red", Colour.RED),
        (Colour, "BLUE", Colour.BLUE),
        (Level, "1", Level.LOW),
        (NewType("Id", int), "5", 5),
        (list[int], ["1", 2], [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (Sequence[float], [1], [1.0]),
        (tuple, [1], (1,)),
        (tuple[int, ...], ["1"], (1,)),
        (tuple[int, str], ["1", "2"], (1, "2")),
        (tuple[()], [], ()),
        (frozenset[int], ["1"], frozenset({1})),
        (collections.deque[int], ["1"], collections.deque([1])),
        (Mapping[int, date], {"1": "2030-01-31"}, {1: date(2030, 1, 31)}),
        (Point, {"x": "1"}, Point(1)),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
        (Box[int], {"item": "1"}, Box(1)),
        (DateBox, {"item": "2030-01-31"}, DateBox(date(2030, 1, 31))),
        (ExpandingGeneric[int], {"nested": {}}, ExpandingGeneric(ExpandingGeneric())),
        (Cat | Dog, {"kind": "dog", "tricks": []}, {"kind": "dog", "tricks": []}),
        (Cat, {"kind": "cat"}, {"kind": "cat"}),
        (Span, ["1"], Span(1)),
        (Span, {"start": 1, "end": "2"}, Span(1, 2)),
        (AttrsRecord, {"size": "2"}, AttrsRecord(2)),
        (TaggedStruct, {"type": "TaggedStruct", "firstName": "A"}, TaggedStruct("A")),
        (list[User], [{"age": "5"}], [User(age=5)]),
        (User | Team, {"teams": [{}]}, Team(teams=[Team()])),
        (pydantic.HttpUrl, "https://example.com", pydantic.HttpUrl("https://example.com")),
        (Annotated[str, pydantic.AfterValidator(str.upper)], "a", "A"),
        (Annotated[float, msgspec.Meta(multiple_of=0.1)], 0.3, 0.3),
        (Annotated[int | None, annotated_types.Gt(0)], None, None),
        (StrictModel, {"kind": "strict", "day": "2030-01-31"}, StrictModel(kind="strict", day=date(2030, 1, 31))),
        (pydantic.JsonValue, [{"a": "1"}], [{"a": "1"}]),
        (Json, [[1, "2"]], [[1, "2"]]),
        (Pairs[int], [["1", 2]], [(1, 2)]),
        (Any, "5", "5"),
        (Callable[[int], int], "unchanged", "unchanged"),
        ("list[NotImported] | None", ["5"], ["5"]),
        ("not_imported.Thing", "5", "5"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_value_is_converted_to_annotated_type(annotation, value, expected):
    assert repr(load_tool(annotation).call_tool({"x": value})) == repr(expected)
    jsonschema.Draft202012Validator.check_schema(get_schema(annotation))


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (int, 5.5, "argument 'x': expected an integer, got float 5.5"),
        (int, "5.5", "expected an integer, got str '5.5'"),
        (int, True, "got bool True"),
        (int, math.nan, "expected an integer"),
        (int, "1e999999999", "expected an integer"),
        (float, "1e999", "expected a number"),
        (str, 5, "expected a string, got int 5"),
        (str, None, "expected a string, got null"),
        (bool, 2, "expected true or false"),
        (bytes, "not base64!", "base64"),
        (date, "2030-01-31T09:30:00", "expected a date"),
        (int | None, "five", "expected an integer or null"),
        (Literal[1], True, "expected one of 1,"),
        (Colour, "green", "expected one of 'red', 'blue'"),
        (list[str], "abc", "expected a list"),
        (tuple[int, int], [1], "a list of 2 items"),
        (set, [[]], "expected hashable set items"),
        (dict[int, int], {"1": 1, "01": 2}, "duplicate key 1 after conversion"),
        (list[Point] | None, [{"x": 1}, {"x": "?"}], "argument 'x[1].x': expected an integer"),
        (Point, {"x": 1, "tag": []}, "unknown field 'tag'. Did you mean 'tags'?"),
        (Point, {}, "missing field 'x' (an integer)"),
        (Point, {"x": 1, "tags": ["invalid"]}, "invalid tags"),
        (Cat | Dog, {"kind": "dog"}, "missing field 'tricks'"),
        (Team, {"lead": {"age": -1}}, "argument 'x.lead.age': Input should be greater than or equal to 0"),
        (Annotated[int, msgspec.Meta(ge=1)], "0", "expected at least 1, got '0'"),
        (Annotated[float, msgspec.Meta(le=1)], math.nan, "at most 1"),
        (Annotated[list[int], annotated_types.Len(1, 2)], [], "a length of at least 1"),
        (Annotated[str, annotated_types.Predicate(str.islower)], "A", "islower"),
        (Annotated[str, pydantic.Field(pattern="^a")], "b", "a match for ^a"),
        (Annotated[int, pydantic.Field(strict=True)], "5", "valid integer"),
        (OtherModel | StrictModel, {"kind": "strict"}, "day': Field required"),
        (Annotated[OtherModel | StrictModel, pydantic.Field(discriminator="kind")], {}, "Unable to extract tag"),
        (pydantic.PositiveInt, 0, "more than 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_value_is_rejected_with_reason(annotation, value, message):
    with pytest.raises(InvalidArgumentsError) as error_info:
        load_tool(annotation).call_tool({"x": value})
    assert message in str(error_info.value)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Any, {}),
        (list[int], {"type": "array", "items": {"type": "integer"}}),
        (dict[str, int], {"type": "object", "additionalProperties": {"type": "integer"}}),
        (int | None, {"anyOf": [{"type": "integer"}, {"type": "null"}]}),
        (Colour, {"type": "string", "enum": ["red", "blue"]}),
        (Annotated[int, "How many"], {"type": "integer", "description": "How many"}),
        (
            Annotated[int, pydantic.Field(gt=0, description="How many")],
            {"type": "integer", "exclusiveMinimum": 0, "description": "How many"},
        ),
        (Annotated[str, msgspec.Meta(max_length=3)], {"type": "string", "maxLength": 3}),
        (
            AttrsRecord,
            {
                "type": "object",
                "properties": {"size": {"type": "integer", "default": 1}},
                "required": [],
                "additionalProperties": False,
            },
        ),
        (
            User,
            {
                "type": "object",
                "properties": {
                    "title": {"type": "string", "default": ""},
                    "age": {"type": "integer", "default": 0, "minimum": 0},
                },
            },
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_annotation_produces_expected_schema(annotation, expected):
    assert get_schema(annotation)["properties"]["x"] == expected


def test_schema_defines_only_recursive_types_in_defs():
    assert "$defs" not in get_schema(tuple[Point, Point, User])
    assert set(get_schema(tuple[Tree, Team, Point])["$defs"]) == {"Tree", "Team"}


def test_recursive_aliases_and_type_parameters_are_resolved():
    source = (
        "type NestedList[T] = T | list[NestedList[T]]\ndef echo_value[N: int](x: NestedList[N], y: 'N'): return x, y"
    )
    exec(source, namespace := {})
    assert LoadedFunctionTool(namespace["echo_value"]).call_tool({"x": [["1"]], "y": "2"}) == ([[1]], 2)


def test_unresolved_deferred_annotation_does_not_affect_other_parameters():
    exec(
        "def echo_value(x: list[Missing], y: int): return x, y\ndef echo_keywords(x: Missing, **y: int): return y",
        namespace := {},
    )
    assert LoadedFunctionTool(namespace["echo_value"]).call_tool({"x": ["1"], "y": "2"}) == (["1"], 2)
    assert LoadedFunctionTool(namespace["echo_keywords"]).call_tool({"x": 1, "z": "2"}) == {"z": 2}


LEAF_TYPES = [int, bool, str, bytes, type(None), date, time, uuid.UUID, Colour, Literal[1, "a"], Point, Span]
annotation_strategy = st.recursive(
    st.sampled_from(LEAF_TYPES),
    lambda strategy: st.one_of(
        strategy.map(lambda item: list[item]),
        strategy.map(lambda item: dict[str, item]),
        strategy.map(lambda item: dict[int, item]),
        st.tuples(strategy, strategy).map(lambda pair: tuple[pair]),
        st.tuples(strategy, strategy).map(lambda pair: Union[pair]),
    ),
    max_leaves=4,
)


@given(annotation_strategy, st.data())
def test_every_value_of_type_matches_schema_and_is_accepted(annotation, data):
    value = data.draw(st.from_type(tuple[annotation]))[0]
    arguments = from_json(to_json({"x": value}))
    jsonschema.Draft202012Validator(get_schema(annotation)).validate(arguments)
    load_tool(annotation).call_tool(arguments)
    load_tool(annotation).call_tool(decode_value(encode_value({"x": value})))


json_value_strategy = st.recursive(
    st.sampled_from([None, True, 0, 1, 3, 1.0, 2.5, "", "a", "red", "cat"]),
    lambda strategy: (
        st.lists(strategy, max_size=3)
        | st.dictionaries(st.sampled_from(["x", "kind", "children", "1", "tags"]), strategy, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    "annotation",
    [
        str | None,
        list[str] | dict[int, str],
        tuple[str, Colour],
        Cat | Dog,
        Tree,
        Json,
        Annotated[str | list[str], annotated_types.Len(1, 2)],
        Annotated[float | str, msgspec.Meta(gt=1)],
    ],
    ids=str,
)
@settings(max_examples=60)
@given(json_value_strategy)
def test_converter_and_schema_accept_same_values(annotation, value):
    try:
        load_tool(annotation).call_tool({"x": value})
        is_accepted = True
    except InvalidArgumentsError:
        is_accepted = False
    assert is_accepted == jsonschema.Draft202012Validator(get_schema(annotation)).is_valid({"x": value})
