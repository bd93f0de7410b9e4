"""The request value and the response value of the tool that runs a command."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from signal import SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2

from msgspec import Struct

from toolrun_worker.protocol.control import SCRATCH_MOUNT_PATH

# The name of the only tool of a `CommandSpec`.
COMMAND_TOOL_NAME = "run_command"
# The directory that is also mounted at /tmp, if the worker of a command has a private one.
COMMAND_TMP_PATH = f"{SCRATCH_MOUNT_PATH}/private-tmp"
_PATH_MAX = 4096
# For a `StreamingCommandSpec`, whose loader documents both.
FORWARDED_SIGNALS = (SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT)
CLOSED_STREAM_INDEX = 255


class CommandArguments(Struct, frozen=True):
    """The fields of a request from which the host derives denials. A request may have other fields."""

    # Encoded with `encode_argument`.
    argv: list[bytes]


class CommandOutcome(Struct, frozen=True):
    """The response value. A negative `exit_code` is the number of the signal that killed the command."""

    exit_code: int
    stdout: bytes
    stderr: bytes


def encode_argument(argument: str) -> bytes:
    """Return the bytes that the program receives. A file name that is not valid UTF-8 has surrogates in `argument`."""
    return argument.encode(errors="surrogateescape")


def iter_path_arguments(arguments: Iterable[str]) -> Iterator[str]:
    """Yield each possible path in `arguments`, with the PATH of `--option=PATH`, `if=PATH`, `-fPATH` or `@PATH`."""
    for argument in arguments:
        if not 0 < len(argument) < _PATH_MAX:
            continue
        yield argument
        if value := argument.partition("=")[2]:
            yield value.removeprefix("@") or value
        elif argument[0] == "@" and len(argument) > 1:
            yield argument[1:]
        elif argument[0] == "-" and argument[1:2].isalpha() and ("/" in argument or "." in argument):
            yield argument[2:]
