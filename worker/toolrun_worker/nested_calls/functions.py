"""The objects through which code makes nested calls, and the rewrite that lets it await them.

`name(...)` returns the plain value, so `await name(...)` would await that value. The rewrite turns each `await f(...)`
into `await select(f)(...)`, where `select` returns `f.call_async` for a `NestedFunction`, and any other object itself.
It decides by the object at run time, so it also covers an alias, and leaves a rebound name with its new meaning.
"""

from __future__ import annotations

import ast
import builtins
import sys
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from toolrun_worker.attribution import current_call
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.nested_calls.client import nested_call_client

if TYPE_CHECKING:
    import asyncio

# It is not an identifier, so the code cannot shadow it.
_SELECTOR_NAME = "<select_async_function>"

_defined_names: set[str] = set()


class NestedFunction:
    """A tool or a host function. Calling it returns the value, and `call_async` returns a coroutine."""

    def __init__(self, name: str) -> None:
        self.__name__ = self.__qualname__ = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return nested_call_client.call_function(self.__name__, args, kwargs)

    async def call_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call without blocking, so that it can overlap with others."""
        return await nested_call_client.call_function_async(self.__name__, args, kwargs)

    def __repr__(self) -> str:
        return f"<function {self.__name__}>"


class NestedCallTool(LoadedTool):
    """Wraps a `tool` that runs code, and lets that code call the names in the argument `functions`, if there is one."""

    def __init__(self, tool: LoadedTool, max_argument_bytes: int) -> None:
        self._tool = tool
        self._max_argument_bytes = max_argument_bytes

    def call_tool(self, arguments: dict[str, Any]) -> object:
        if not (names := arguments.get("functions")):
            return self._tool.call_tool(arguments)
        # A name is defined only once, so that a variable of the same name lasts until later runs.
        if not _defined_names.issuperset(names):
            namespace = vars(sys.modules["__main__"])
            namespace.update({name: NestedFunction(name) for name in names if name not in _defined_names})
            _defined_names.update(names)
            setattr(builtins, _SELECTOR_NAME, _select_async_function)
        request_id = current_call.get().request_id  # type: ignore[union-attr]
        nested_call_client.start_run(request_id, set(names), arguments["max_nested_calls"], self._max_argument_bytes)
        result = None
        try:
            result = self._tool.call_tool(arguments)
        finally:
            if type(result) is not CoroutineType:
                nested_call_client.end_run()
        return _await_and_end_run(result) if type(result) is CoroutineType else result

    def get_private_event_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._tool.get_private_event_loop()


def rewrite_awaits(tree: ast.AST, source: str) -> None:
    """Modify the `tree` of `source` so that it can await the call of a `NestedFunction`, if any is defined."""
    if not _defined_names or "await" not in source:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Await) and isinstance(call := node.value, ast.Call):
            selector = ast.copy_location(ast.Name(_SELECTOR_NAME, ast.Load()), call.func)
            call.func = ast.copy_location(ast.Call(selector, [call.func], []), call.func)


def _select_async_function(function: object) -> object:
    return function.call_async if type(function) is NestedFunction else function


async def _await_and_end_run(coroutine: CoroutineType[Any, Any, object]) -> object:
    try:
        return await coroutine
    finally:
        nested_call_client.end_run()
