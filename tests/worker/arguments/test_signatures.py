"""The parameters, docstring and `is_async` flag of each type of callable."""

from __future__ import annotations

import asyncio
import functools

import pytest

from toolrun_worker.arguments import LoadedFunctionTool


def add_numbers(first: int, second: int = 1):
    """Add two numbers."""
    return first + second


def wrap_with_functools(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Adder:
    """A class."""

    def __call__(self, first: int, second: int = 1):
        """Add two numbers."""
        return first + second

    @wrap_with_functools
    def add_wrapped(self, first: int, second: int = 1):
        """Add two numbers."""
        return first + second


@pytest.mark.parametrize(
    "function",
    [
        add_numbers,
        Adder(),
        Adder().__call__,
        Adder().add_wrapped,
        wrap_with_functools(add_numbers),
        functools.cache(add_numbers),
        functools.partial(Adder.__call__, None),
        functools.partial(add_numbers, second=1),
        functools.wraps(add_numbers)(lambda *args: add_numbers(*args)),
    ],
)
def test_each_callable_type_exposes_parameters_and_docstring(function):
    tool = LoadedFunctionTool(function)
    assert tool.call_tool({"first": "2"}) == 3
    assert tool.call_tool({"second": 3, "first": 2}) == 5
    assert tool.describe_tool()["description"] == "Add two numbers."
    assert LoadedFunctionTool(function).describe_tool()["input_schema"] == {
        "type": "object",
        "properties": {"first": {"type": "integer"}, "second": {"type": "integer", "default": 1}},
        "required": ["first"],
        "additionalProperties": False,
    }


def test_callable_object_falls_back_to_class_docstring():
    class Greeter:
        """Greet."""

        def __call__(self):
            pass

    assert LoadedFunctionTool(Greeter()).describe_tool()["description"] == "Greet."
    assert LoadedFunctionTool(functools.partial(lambda: 0)).describe_tool()["description"] == ""


def test_non_variadic_wrapper_overrides_wrapped_signature():
    assert (
        LoadedFunctionTool(functools.wraps(add_numbers)(lambda first: add_numbers(first, 10))).call_tool({"first": "1"})
        == 11
    )


def test_coroutine_and_async_generator_functions_are_async():
    async def echo_async(x: int):
        return x

    async def stream_items():
        yield

    class AsyncCallable:
        async def __call__(self):
            pass

    for function in (
        echo_async,
        stream_items,
        AsyncCallable(),
        AsyncCallable().__call__,
        functools.partial(echo_async, 1),
    ):
        assert LoadedFunctionTool(function).is_async
    assert asyncio.run(LoadedFunctionTool(echo_async).call_tool({"x": "1"})) == 1
    assert not LoadedFunctionTool(lambda: (yield)).is_async
    assert not LoadedFunctionTool(functools.wraps(echo_async)(lambda x: asyncio.run(echo_async(x)))).is_async
