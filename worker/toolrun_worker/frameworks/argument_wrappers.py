"""Wrappers that pass a tool's arguments to its function in the form that its framework uses."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any

from toolrun_worker.frameworks.adapter import UnwrappedTool, ValueFactory


def unwrap_dict_handler(
    handler: Callable[[dict[str, Any], Any], Awaitable[object]],
    description: str | None,
    schema: dict[str, Any],
    create_context: ValueFactory,
) -> UnwrappedTool:
    """Return a tool that awaits `handler(arguments, context)`. `schema` declares the arguments."""
    return UnwrappedTool(_DictHandler(handler).call_handler, description, schema, {"__context__": create_context})


class _DictHandler:
    """Holds the handler in an attribute. In a closure, it would be mistaken for the function behind a decorator."""

    def __init__(self, handler: Callable[[dict[str, Any], Any], Awaitable[object]]) -> None:
        self._handler = handler

    # A name of the form `__context__` does not collide with an argument in the tool's schema.
    async def call_handler(self, /, *, __context__: object = None, **arguments: object) -> object:
        return await self._handler(arguments, __context__)


def wrap_with_model_dump(function: Any, *, exclude_unset: bool = False) -> Any:
    """Wrap `function` so that it receives a dict in place of each pydantic model or dataclass in its arguments."""
    type_adapter = sys.modules["pydantic"].TypeAdapter(Any)

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **type_adapter.dump_python(kwargs, exclude_unset=exclude_unset))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call_sync(*args, **kwargs)

    return wraps(function)(call_async if iscoroutinefunction(function) else call_sync)
