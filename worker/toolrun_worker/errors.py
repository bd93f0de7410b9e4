"""Errors that the worker detects itself, as opposed to exceptions raised by tool code.

They are sent to the host without a traceback, so each message must name the cause and the remedy.
"""

from typing import ClassVar, Literal

# What failed. The host chooses its public exception class and the wording of its message by this value.
ErrorCategory = Literal["tool", "binary", "arguments", "setup", "limit", "not_found"]


class WorkerError(Exception):
    """The base class of the errors in this module."""

    category: ClassVar[ErrorCategory] = "tool"


class InvalidArgumentsError(WorkerError):
    """The arguments of a call do not match the tool's parameters."""

    category = "arguments"


class SerializationError(WorkerError):
    """A value cannot be converted to built-in types, so it cannot be sent between the host and the worker."""


class ErrorResult(WorkerError):
    """The tool returned its framework's error result. The message is the text of that result."""


class BinaryToolError(WorkerError):
    """A binary tool could not be started, failed, or wrote no usable result."""

    category = "binary"


class ToolLoadError(WorkerError):
    """The tool's code cannot be loaded or started."""

    category = "setup"


class ServerStartError(WorkerError):
    """An MCP server did not start. Its output usually has the cause, so the host quotes that."""

    category = "binary"


class UnknownToolError(WorkerError):
    """An MCP server has no tool with the requested name. The message suggests other names."""

    category = "not_found"


class LimitExceededError(WorkerError):
    """The tool exceeded a limit. `limit_name` is the `Policy` field that sets it.

    With `is_fatal`, the worker can run no further call.
    """

    category = "limit"

    def __init__(self, limit_name: str, message: str, is_fatal: bool = False) -> None:
        super().__init__(message)
        self.limit_name = limit_name
        self.is_fatal = is_fatal
