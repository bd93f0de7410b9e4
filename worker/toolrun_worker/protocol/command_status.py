"""The messages between the host and the command server of a workspace.

For each command, the host sends one byte with `COMMAND_FD_COUNT` pipe ends on the server's socket:

    request     The server reads the `argv` from it, as msgpack, until EOF.
    status      The server writes frames to it: `CommandStarted`, any `CommandDenied` and `CommandExited`, or else
                only an `ErrorResponse`. The host closes the other end when it no longer reads the command's output.
    three ends  The command's descriptors 0, 1 and 2.
    two ends    The read ends of stdout and stderr, which the server drains once the host has closed `status`.
"""

from __future__ import annotations

from msgspec import Struct

from toolrun_worker.protocol.messages import DeniedAccess, ErrorResponse

COMMAND_FD_COUNT = 7


class CommandStarted(Struct, array_like=True, tag=2, tag_field="tag"):
    """The command has the ID `pid` in the sandbox's PID namespace."""

    pid: int


class CommandExited(Struct, array_like=True, tag=3, tag_field="tag"):
    """The command's own process has exited. `exit_code` is as in `CommandOutcome`."""

    exit_code: int


class CommandDenied(Struct, array_like=True, tag=4, tag_field="tag"):
    """While only this command was running, a process without a network grant looked up a host."""

    access: DeniedAccess


CommandStatus = CommandStarted | CommandDenied | CommandExited | ErrorResponse
