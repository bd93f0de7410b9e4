"""The public exception classes, one for each cause of failure. All of them can be copied and pickled."""

from typing import Any, ClassVar

from toolrun_runtimes.formatting import escape_control_characters, sanitize_message


class ToolrunError(Exception):
    """The base class of all toolrun errors.

    The message has its control characters escaped, and ends with one line for each denial. Credentials are
    redacted from the message and from the attributes.

    Attributes:
        tool: The name of the tool, or None if the error does not concern one tool.
        stdout: What the tool wrote to stdout during the call.
        stderr: What the tool wrote to stderr during the call.
        denied: A `Denial` for each access that the sandbox denied during the call.
        quoted_output: For a failed binary or MCP server, the end of its output, which the message includes.
        state_lost: Whether the worker of a stateful tool has stopped, so the data that the tool kept in memory no
            longer exists. The next call starts a new worker.
        index: For an error from `Executor.map`, the index of the item that failed. Otherwise None.
        exit_code: The exit code of the command line for this class of error.
    """

    exit_code: ClassVar[int] = 1
    index: int | None = None

    def __init__(
        self,
        message: str,
        *,
        tool: str | None = None,
        stdout: str = "",
        stderr: str = "",
        denied: tuple[Any, ...] = (),
        state_lost: bool = False,
        quoted_output: str = "",
    ) -> None:
        # An uncaught error is printed to a terminal, and the tool may control part of its text.
        super().__init__(sanitize_message("\n".join([message, *map(str, denied)])))
        self.tool = tool
        self.stdout = stdout
        self.stderr = stderr
        self.denied = denied
        self.state_lost = state_lost
        self.quoted_output = escape_control_characters(quoted_output)


class ToolError(ToolrunError):
    """The tool raised an exception, its binary failed, or its result has an unsupported type.

    Attributes:
        type: The name of the exception class in the worker.
        traceback: The formatted traceback from the worker, or an empty string if there is none.
    """

    def __init__(self, message: str, *, type: str = "", traceback: str = "", **attributes: Any) -> None:
        super().__init__(message, **attributes)
        self.type = escape_control_characters(type)
        self.traceback = escape_control_characters(traceback)


class ToolNotFound(ToolrunError):
    """No source provides a tool with the requested name."""

    exit_code = 2


class InvalidArguments(ToolrunError):
    """The arguments do not match the tool's parameters, or cannot be serialized."""

    exit_code = 2


class CallRefused(ToolrunError):
    """The `before_call` hook rejected the call. A hook can raise this error itself to supply a reason."""

    exit_code = 2


class InvalidPolicy(ToolrunError, ValueError):
    """A policy or one of its grants is malformed, or cannot be applied."""

    exit_code = 2


class LimitExceeded(ToolrunError):
    """A resource limit was exceeded.

    Attributes:
        limit: The name of the `Policy` field, such as "timeout" or "memory", or "max_workers".
    """

    exit_code = 3

    def __init__(self, message: str, *, limit: str = "", **attributes: Any) -> None:
        super().__init__(message, **attributes)
        self.limit = limit


class WorkerCrashed(ToolrunError):
    """The worker exited, was terminated by a signal, was stopped during the call, or violated the protocol."""

    exit_code = 4


class SetupError(ToolrunError):
    """The tool could not be read, downloaded, installed or imported."""

    exit_code = 5


class SandboxUnavailable(ToolrunError):
    """This machine cannot run the sandbox, or cannot measure the resource usage of a worker."""

    exit_code = 5
