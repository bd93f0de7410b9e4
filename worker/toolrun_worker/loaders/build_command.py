"""Runs toolrun's build steps in the sandbox: a command, or the compilation of modules to bytecode."""

from __future__ import annotations

import os
from typing import Any

from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.load_specs import BuildCommandSpec

_MAX_COMPILER_PROCESSES = 8
# A smaller batch is compiled in one process, which leaves the other cores to the tool that is importing it.
_MIN_FILES_PER_PROCESS = 200


def load_tools(spec: BuildCommandSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the tools `command` and `compile_bytecode`."""
    return {"command": _BuildCommandTool(), "compile_bytecode": _BytecodeCompilerTool()}


class _BuildCommandTool(LoadedTool):
    """Runs its `argv` argument, and returns the exit code."""

    def call_tool(self, arguments: dict[str, Any]) -> int:
        import subprocess

        return subprocess.run(arguments["argv"], stderr=subprocess.STDOUT, check=False).returncode


class _BytecodeCompilerTool(LoadedTool):
    """Compiles the files and directory trees in its `paths` argument, without running them.

    It skips a file whose bytecode is current or whose syntax is invalid, and returns whether it examined every file.
    """

    def call_tool(self, arguments: dict[str, Any]) -> bool:
        import warnings

        warnings.simplefilter("ignore")
        source_paths = [source_path for path in arguments["paths"] for source_path in _list_source_paths(path)]
        process_count = min(
            len(os.sched_getaffinity(0)), _MAX_COMPILER_PROCESSES, len(source_paths) // _MIN_FILES_PER_PROCESS + 1
        )
        # A `multiprocessing` pool would need POSIX semaphores, which are unavailable in some sandboxes.
        child_pids = []
        for process_index in range(1, process_count):
            if (child_pid := os.fork()) == 0:
                exit_code = 1
                try:
                    _compile_files(source_paths[process_index::process_count])
                    exit_code = 0
                finally:
                    os._exit(exit_code)
            child_pids.append(child_pid)
        _compile_files(source_paths[::process_count])
        wait_statuses = [os.waitpid(child_pid, 0)[1] for child_pid in child_pids]
        return not any(wait_statuses)


def _list_source_paths(path: str) -> list[str]:
    if path.endswith(".py"):
        return [path]
    source_paths = []
    for parent, directory_names, file_names in os.walk(path):
        # Half of numpy's and pandas's source is tests, which tools do not import.
        directory_names[:] = [name for name in directory_names if name != "tests"]
        source_paths += [os.path.join(parent, name) for name in file_names if name.endswith(".py")]
    return source_paths


def _compile_files(source_paths: list[str]) -> None:
    import compileall

    for source_path in source_paths:
        compileall.compile_file(source_path, quiet=2)
