"""The runtime of `Executor.run_command`."""

import os
from contextlib import suppress
from typing import override

from msgspec.structs import replace

from toolrun_runtimes.base import BuiltinTool
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions
from toolrun_runtimes.programs import Program, count_program_arguments, prepare_program
from toolrun_runtimes.programs.search import find_executable, get_search_directories
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME, encode_argument
from toolrun_worker.protocol.load_specs import CommandSpec, StreamingCommandSpec


class CommandTool(BuiltinTool):
    """The built-in tool that runs one program. Its workers serve every command that starts with `program_argv`."""

    name = location = COMMAND_TOOL_NAME
    description = "Runs a command."
    tool_names = (COMMAND_TOOL_NAME,)

    def __init__(self, argv: list[str], cwd: str) -> None:
        self.program_argv = argv[: count_program_arguments(argv)]
        self.key = "\0".join([COMMAND_TOOL_NAME, *self.program_argv, _identify_executable(argv[0], cwd)])
        self._cwd = cwd
        self._first_program: Program | None = None

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        program = prepare_program(self.program_argv, options, cwd=self._cwd)
        self._first_program = self._first_program or program
        return program.build_launch_spec(CommandSpec(tuple(map(encode_argument, program.argv)), len(self.program_argv)))

    @override
    def is_outdated(self) -> bool:
        return self._first_program is not None and self._first_program.file_versions.is_outdated()


class StreamingCommandTool(CommandTool):
    """Runs one command on pipes that the host provides."""

    def __init__(self, argv: list[str], cwd: str) -> None:
        super().__init__(argv, cwd)
        self.key += "\0streaming"

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        launch_spec = super().build_launch_spec(options)
        assert isinstance(launch_spec.load_spec, CommandSpec)
        return replace(launch_spec, load_spec=StreamingCommandSpec(launch_spec.load_spec))


def _identify_executable(name: str, cwd: str) -> str:
    """Return a value that changes if `name` refers to another file. A worker's mounts keep the file that it found."""
    with suppress(SetupFailure, OSError):
        status = os.stat(path := find_executable(name, get_search_directories(), cwd))
        return f"{path}:{status.st_ino}:{status.st_ctime_ns}"
    return ""
