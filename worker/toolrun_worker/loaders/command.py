"""Loads the tool behind `Executor.run_command`, which runs one program with the arguments of each call."""

from __future__ import annotations

import importlib
import os
import signal
from functools import cache
from typing import Any

from msgspec.structs import asdict

from toolrun_worker.command_scratch import guard_private_tmp, is_scratch_full
from toolrun_worker.errors import LimitExceededError, ToolLoadError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME, FORWARDED_SIGNALS, CommandOutcome
from toolrun_worker.protocol.load_specs import CommandSpec
from toolrun_worker.subprocesses import SpawnError, run_process


def load_tools(spec: CommandSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the single tool `run_command`, whose arguments are `argv` and `stdin`."""
    # Without namespaces, each call runs in a fork, which would import it again.
    importlib.import_module("subprocess")
    # Without namespaces, the worker shares the command's process group, which `timeout` and `kill 0` signal.
    # Unlike SIG_IGN, a handler is not inherited across `exec`.
    for signal_number in FORWARDED_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
        signal.siginterrupt(signal_number, False)
    return {COMMAND_TOOL_NAME: LoadedCommand(spec, max_output_bytes)}


class LoadedCommand(LoadedTool):
    """Runs the program of `spec`."""

    def __init__(self, spec: CommandSpec, max_output_bytes: int) -> None:
        self._spec = spec
        self._max_output_bytes = max_output_bytes

    def build_argv(self, caller_argv: list[bytes]) -> list[bytes]:
        """Return `caller_argv` with the items that name the program replaced by the prepared program."""
        # A program prints its `argv[0]` in messages. With `..`, a path could pass a directory that is not mounted.
        if b".." not in caller_argv[0] and self._spec.program_argv == (_find_executable(caller_argv[0]),):
            return caller_argv
        return [*self._spec.program_argv, *caller_argv[self._spec.replaced_count :]]

    def call_tool(self, arguments: dict[str, Any]) -> dict[str, Any]:
        argv = self.build_argv(arguments["argv"])
        try:
            with guard_private_tmp(argv):
                outcome = run_process(argv, arguments["stdin"], self._max_output_bytes)
        except SpawnError as error:
            raise ToolLoadError(f"{error.filename} cannot be executed: {error.strerror}.") from None
        return convert_outcome(outcome)


def convert_outcome(outcome: CommandOutcome) -> dict[str, Any]:
    """Return the response value. Raise `LimitExceededError` if the command has reached the disk limit."""
    if outcome.exit_code == -signal.SIGXFSZ or is_scratch_full():
        raise LimitExceededError("disk", "a file that is too large, or a full scratch directory")
    # A struct is slower to encode, because that imports its converters.
    return asdict(outcome)


@cache
def _find_executable(name: bytes) -> bytes | None:
    """Return the absolute path that `spawn_process` would execute for the program `name`."""
    directories = [b""] if b"/" in name else map(os.fsencode, os.get_exec_path())
    paths = (os.path.abspath(os.path.join(directory, name)) for directory in directories)
    return next((path for path in paths if os.access(path, os.X_OK)), None)
