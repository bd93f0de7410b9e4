"""Converts between the public form of a command and the request and response of the tool that runs it."""

import os
from collections.abc import Sequence
from typing import Any, override

import msgspec

from toolrun.errors import InvalidArguments, WorkerCrashed
from toolrun.execution.binding import ToolBinding
from toolrun.results import CommandResult
from toolrun.supervisor.protocol import PendingCall
from toolrun_runtimes.file_io import StrPath
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME, CommandOutcome, encode_argument


class CommandBinding(ToolBinding):
    """A binding whose requests are results of `build_command_arguments`. It sends `argv` and `stdin` as bytes."""

    @override
    def encode_payload(self, value: Any) -> bytes:
        try:
            stdin = encode_argument(stdin) if isinstance(stdin := value["stdin"], str) else stdin
            argv = [*map(encode_argument, value["argv"])]
        except UnicodeEncodeError as error:
            raise _build_error(f"`argv` or `stdin` cannot be encoded as UTF-8: {error.reason}.") from None
        return super().encode_payload({**value, "argv": argv, "stdin": stdin})


def build_command_arguments(argv: Sequence[StrPath], stdin: str | bytes | None) -> dict[str, Any]:
    """Return the arguments of a command as hooks receive them. Raise `InvalidArguments` if a parameter is invalid."""
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence):
        raise _build_error(
            f"`argv` must be a list of strings, not {type(argv).__name__}. "
            'To run a shell command, pass ["sh", "-c", command].'
        )
    strings = [_normalize_argument(index, argument) for index, argument in enumerate(argv)]
    if not strings or not strings[0]:
        raise _build_error("`argv` must start with the name or the path of a program.")
    if isinstance(stdin, bytearray | memoryview):
        stdin = bytes(stdin)
    if not isinstance(stdin, str | bytes | None):
        raise _build_error(f"`stdin` must be a string, bytes or None, not {type(stdin).__name__}.")
    return {"argv": strings, "stdin": stdin}


def build_command_result(call: PendingCall, text: bool) -> CommandResult[Any]:
    """Return the public form of the successful `call`, whose value is an untrusted `CommandOutcome`."""
    try:
        outcome = msgspec.convert(call.value, CommandOutcome, builtin_types=[bytes])
    except msgspec.ValidationError:
        message = f"The worker of `{COMMAND_TOOL_NAME}` sent a malformed result."
        raise WorkerCrashed(message, tool=COMMAND_TOOL_NAME) from None
    stdout, stderr = outcome.stdout, outcome.stderr and call.redactor.redact_value(outcome.stderr)
    if text:
        return CommandResult(
            outcome.exit_code, stdout.decode(errors="replace"), stderr.decode(errors="replace"), call.denials
        )
    return CommandResult(outcome.exit_code, stdout, stderr, call.denials)


def _normalize_argument(index: int, argument: object) -> str:
    if not isinstance(argument, str | bytes | os.PathLike):
        raise _build_error(f"`argv[{index}]` must be a string or a path, not {type(argument).__name__}.")
    string = os.fspath(argument)
    string = string.decode(errors="surrogateescape") if isinstance(string, bytes) else string
    if "\0" in string:
        raise _build_error(f"`argv[{index}]` contains a NUL character, which no argument can hold. Pass it on stdin.")
    return string


def _build_error(message: str) -> InvalidArguments:
    return InvalidArguments(message, tool=COMMAND_TOOL_NAME)
