"""Substitutes for the context objects and callbacks that a framework would pass to a tool."""

from __future__ import annotations

import sys
from typing import NoReturn

from toolrun_worker.errors import WorkerError
from toolrun_worker.frameworks.adapter import InjectionRequest


class PlaceholderContext:
    """Substitutes for a framework's context, which most tools accept but never use.

    Reading a public attribute that is not in `attributes` raises `WorkerError`, so that a tool never computes with a
    fabricated value.
    """

    def __init__(self, parameter_name: str, **attributes: object) -> None:
        self._parameter_name = parameter_name
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise WorkerError(
            f"the tool reads `{self._parameter_name}.{name}`, which only its framework can supply: "
            "declare that value as an ordinary parameter"
        )


def create_placeholder(request: InjectionRequest) -> PlaceholderContext:
    """Return a placeholder that has no attributes."""
    return PlaceholderContext(request.parameter_name)


def create_call_context(request: InjectionRequest) -> PlaceholderContext:
    """Return a placeholder that has only `tool_name` and `tool_call_id`."""
    return PlaceholderContext(request.parameter_name, tool_name=request.tool_name, tool_call_id=request.call_id)


async def log_to_stderr(*args: object, **kwargs: object) -> None:
    """Print the argument values to stderr. Substitutes for a framework's async logging or event callback."""
    print(*args, *kwargs.values(), file=sys.stderr)
