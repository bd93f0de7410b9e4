"""Defaults, parameter kinds, injected parameters, and declared schemas and models."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated

import pydantic
import pytest
from typing_extensions import TypedDict, Unpack

from toolrun_runtimes.launch import get_validator_directory
from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError, ToolLoadError

if TYPE_CHECKING:
    from sqlite3 import Connection


def add_numbers(first: int, second: int = 1):
    """Add two numbers."""
    return first + second


def get_schema(function, **options):
    return LoadedFunctionTool(function, **options).describe_tool()["input_schema"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "missing argument 'first' (an integer)"),
        ({"frist": 1}, "unknown argument 'frist'. Did you mean 'first'? Valid arguments: first, second"),
        ({"first": 1, 2: 3}, "unknown argument 2. Valid arguments: first, second"),
        (
            {"first": "x" * 10_000},
            "argument 'first': expected an integer, got str 'xxxxxxxxxxxx...xxxxxxxxxxxxx'",
        ),
    ],
)
def test_error_message_names_invalid_argument(arguments, message):
    with pytest.raises(InvalidArgumentsError) as error_info:
        LoadedFunctionTool(add_numbers).call_tool(arguments)
    assert str(error_info.value) == message


def test_type_error_raised_by_tool_propagates_unchanged():
    with pytest.raises(TypeError, match="missing 1 required"):
        LoadedFunctionTool(lambda: add_numbers()).call_tool({})


def test_mutable_default_is_shared_between_calls_and_unmodified_in_schema():
    def append_item(item: int, history: list[int] = []):  # noqa: B006
        history.append(item)
        return history

    tool = LoadedFunctionTool(append_item)
    assert tool.call_tool({"item": 1}) is tool.call_tool({"item": "2"}) is append_item.__defaults__[0]
    assert tool.describe_tool()["input_schema"]["properties"]["history"]["default"] == []


def test_parameter_with_none_default_accepts_null():
    def echo_name(name: str = None):  # noqa: RUF013
        return name

    assert LoadedFunctionTool(echo_name).call_tool({"name": None}) is None
    assert get_schema(echo_name)["properties"]["name"]["anyOf"] == [{"type": "string"}, {"type": "null"}]


def test_pydantic_field_default_supplies_default_and_constraints():
    def search_items(
        query: str = pydantic.Field(description="What to find"),
        limit: int = pydantic.Field(5, le=10),
        tags: list[str] = pydantic.Field(default_factory=list),  # noqa: B008
        page: Annotated[int, pydantic.Field(ge=1)] = 1,
    ):
        return query, limit, tags, page

    assert LoadedFunctionTool(search_items).call_tool({"query": "q"}) == ("q", 5, [], 1)
    assert get_schema(search_items)["required"] == ["query"]
    assert get_schema(search_items)["properties"]["limit"] == {"type": "integer", "maximum": 10, "default": 5}
    with pytest.raises(InvalidArgumentsError, match="at most 10"):
        LoadedFunctionTool(search_items).call_tool({"query": "q", "limit": 11})


def test_default_from_environment_variable_is_omitted_from_schema(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "canary-secret")
    assert get_schema(lambda key="canary-secret", other=object(): 0)["properties"] == {"key": {}, "other": {}}  # noqa: B008


def test_every_parameter_kind_accepts_named_argument():
    def collect_arguments(a: int, b=2, /, c=3, *extra_args: int, d: int = 4, **kwargs: float):
        return a, b, c, extra_args, d, kwargs

    tool = LoadedFunctionTool(collect_arguments)
    assert tool.call_tool({"a": "1", "c": 0}) == (1, 2, 0, (), 4, {})
    assert tool.call_tool({"a": 1, "extra_args": ["5"], "d": "6", "e": "7"}) == (1, 2, 3, (5,), 6, {"e": 7.0})
    assert get_schema(collect_arguments)["required"] == ["a"]


class Options(TypedDict):
    depth: int


def test_unpacked_typed_dict_keys_become_parameters():
    def echo_options(**options: Unpack[Options]):
        return options

    assert LoadedFunctionTool(echo_options).call_tool({"depth": "1"}) == {"depth": 1}
    assert get_schema(echo_options)["required"] == ["depth"]


def test_no_argument_name_is_reserved():
    arguments = {"self": 1, "args": 2, "config": 3, "name": 4, "timeout": 5}
    assert LoadedFunctionTool(lambda self, args, config, name, timeout: locals()).call_tool(arguments) == arguments
    assert LoadedFunctionTool(lambda *args, **kwargs: kwargs).call_tool(arguments) == arguments


def test_unchecked_annotation_does_not_affect_other_parameters():
    def run_query(connection: Connection, limit: int):
        return connection, limit

    assert LoadedFunctionTool(run_query).call_tool({"connection": "5", "limit": "5"}) == ("5", 5)


def echo_context(context, limit: int, **kwargs):
    return context, limit


def test_injected_parameter_is_supplied_by_wrapper_and_rejected_from_caller():
    wrapper = functools.wraps(echo_context)(lambda **kwargs: echo_context("supplied", **kwargs))
    tool = LoadedFunctionTool(wrapper, injected_names={"context"})
    assert tool.call_tool({"limit": "1"}) == ("supplied", 1)
    assert list(tool.describe_tool()["input_schema"]["properties"]) == ["limit"]
    with pytest.raises(InvalidArgumentsError, match="unknown argument 'context'"):
        tool.call_tool({"limit": 1, "context": "forged"})


def test_unsupplied_injected_parameter_raises_load_error():
    with pytest.raises(ToolLoadError, match="'context'"):
        LoadedFunctionTool(echo_context, injected_names={"context"}).call_tool({"limit": 1})


def test_declared_schema_and_description_override_inferred_ones():
    schema = {"type": "object", "properties": {"first": {"type": "string"}, "code": {"type": "string"}}}
    tool = LoadedFunctionTool(lambda code, **kwargs: 0, schema=schema, description="Declared")
    assert tool.describe_tool() == {"description": "Declared", "input_schema": schema}
    assert tool.parse_string_arguments({"code": "1", "other": "1"}) == {"code": "1", "other": 1}
    assert LoadedFunctionTool(add_numbers, schema=schema).parse_string_arguments({"first": "1"}) == {"first": 1}


class InnerModel(pydantic.BaseModel):
    size: int


class SearchArguments(pydantic.BaseModel):
    inner: InnerModel
    page_size: int = pydantic.Field(5, alias="pageSize", le=10)
    unused: int = 0


def test_declared_model_validates_arguments_and_supplies_schema():
    tool = LoadedFunctionTool(lambda inner, page_size: (inner, page_size), model=SearchArguments)
    assert tool.call_tool({"inner": {"size": "1"}}) == (InnerModel(size=1), 5)
    assert tool.parse_string_arguments({"pageSize": "7"}) == {"pageSize": 7}
    properties = tool.describe_tool()["input_schema"]["properties"]
    assert properties["inner"]["properties"] == {"size": {"type": "integer"}}
    with pytest.raises(InvalidArgumentsError, match=r"'pageSize'.*less than or equal to 10"):
        tool.call_tool({"inner": {"size": 1}, "pageSize": 11})
    with pytest.raises(InvalidArgumentsError, match="Did you mean 'pageSize'"):
        tool.call_tool({"inner": {"size": 1}, "page_size": 1})


def test_pydantic_1_models_and_fields_are_supported():
    from pydantic import v1

    tool = LoadedFunctionTool(add_numbers, model=v1.create_model("LegacyModel", first=(int, v1.Field(gt=0))))
    assert tool.call_tool({"first": "1"}) == 2
    assert tool.describe_tool()["input_schema"]["properties"]["first"]["exclusiveMinimum"] == 0
    with pytest.raises(InvalidArgumentsError, match="'first': ensure this value is greater than 0"):
        tool.call_tool({"first": 0})
    field = v1.Field(3, le=5)
    assert LoadedFunctionTool(lambda limit=field: limit).call_tool({}) == 3


def test_supplied_values_are_created_for_each_call_and_keep_their_position():
    def echo_arguments(context, first: int, /, *rest: int):
        return context, first, rest

    tool = LoadedFunctionTool(
        echo_arguments,
        injected_names={"context"},
        supplied_names={"context"},
        create_supplied_values=lambda arguments: {"context": len(arguments)},
    )
    assert [tool.call_tool({"first": 5}), tool.call_tool({"first": 5, "rest": [6]})] == [(1, 5, ()), (2, 5, (6,))]
    assert list(tool.describe_tool()["input_schema"]["properties"]) == ["first", "rest"]


class PageArguments(pydantic.BaseModel):
    count: int
    limit: int | None = 1
    tags: list[str] | None = []
    size: int = 10
    text: str | None = None
    anything: object = None


def get_page(
    count: int,
    limit: int | None = 1,
    tags: list[str] | None = None,
    size: int = 10,
    text: str | None = None,
    anything=None,
):
    return [limit, tags, size, text, anything]


@pytest.mark.parametrize("options", [{}, {"model": PageArguments}, {"schema": PageArguments.model_json_schema()}])
def test_null_text_fits_optional_parameter_that_is_not_a_string(options):
    tool = LoadedFunctionTool(get_page, validator_directory=get_validator_directory(), **options)
    arguments = dict.fromkeys(PageArguments.model_fields, "null")
    assert tool.call_tool(arguments | {"count": 1}) == [None, None, 10, "null", "null"]
    with pytest.raises(InvalidArgumentsError, match="count"):
        tool.call_tool(arguments)
