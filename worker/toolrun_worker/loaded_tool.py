"""`LoadedTool`: the interface that each loader implements and the request loop calls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from toolrun_worker.errors import InvalidArgumentsError
from toolrun_worker.protocol.declarations import ToolDeclaration

if TYPE_CHECKING:
    import asyncio


class LoadedTool(ABC):
    """A tool that is loaded in the worker and ready to be called."""

    # True for an `async def` tool, whose calls may run concurrently.
    is_async: bool = False
    # An event loop that already has tasks of the tool, and that the request loop must therefore use.
    event_loop: asyncio.AbstractEventLoop | None = None

    @abstractmethod
    def call_tool(self, arguments: dict[str, Any]) -> object:
        """Validate `arguments` and call the tool. The request loop runs a returned coroutine or generator."""

    def call_tool_for_model(self, arguments: dict[str, Any]) -> object:
        """Like `call_tool`, but the result is a `ModelResult`. Only a tool with `has_model_results` implements it."""
        raise NotImplementedError

    def get_private_event_loop(self) -> asyncio.AbstractEventLoop | None:
        """Return an event loop that the tool runs itself, and whose remaining tasks are cancelled at shutdown."""
        return None

    def get_declaration(self) -> ToolDeclaration:
        """Return what the tool declares to its framework about a model's use of it."""
        return ToolDeclaration()

    def parse_string_arguments(self, string_arguments: dict[str, str]) -> dict[str, Any]:
        """Convert the `key=value` strings of the command line to arguments, according to each parameter's type."""
        return string_arguments

    def describe_tool(self) -> dict[str, Any]:
        """Return the tool's exact `description` and `input_schema`."""
        return {"description": "", "input_schema": {"type": "object"}}

    def get_tool_summaries(self) -> dict[str, str] | None:
        """For an MCP server, return the `ToolSummaries` of its tools."""
        return None

    def run_command(self, name: str, data: Any) -> object:
        """Run the management command `name` with `data`. Only Python packages support commands."""
        raise InvalidArgumentsError("commands require a Python package that defines `execute_command`")
