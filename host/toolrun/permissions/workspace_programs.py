"""Lets a workspace run the programs on the caller's `PATH` that are outside the system directories.

Its sandbox is built before any command is known, so such a program needs a grant. A grant for its executable also
covers the files that `Executor.run_command` would let it read.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from toolrun.permissions.denials import AccessiblePaths
from toolrun.permissions.path_grants import PathGrants
from toolrun.policy import Policy
from toolrun.results import Denial
from toolrun_runtimes.launch import DEFAULT_PATH, LaunchSpec, SetupFailure
from toolrun_runtimes.programs.dependencies import find_dependencies
from toolrun_runtimes.programs.search import get_search_directories, is_executable_file, search_executable
from toolrun_worker.paths import SYSTEM_PATHS, is_under_any
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME

# From bash, dash and env. Without namespaces, a symlink to an ungranted program is visible but cannot be executed.
_MISSING_PROGRAM_PATTERN = r"([\w.+-]{1,255})(?:: (?:command )?not found|: Permission denied|\W: No such file)"
_STDERR_TAIL_LENGTH = 4000


def add_granted_programs(launch_spec: LaunchSpec, policy: Policy, grants: PathGrants, cwd: str) -> LaunchSpec:
    """Return `launch_spec` with the granted directories and programs of the caller's `PATH` on its own."""
    search_directories = get_search_directories()
    granted_paths = [*grants.readable_paths, *grants.writable_paths]
    read_paths = [os.path.join(cwd, os.path.expanduser(path)) for path in policy.get_paths("read")]
    # `grants` omits what `deny` covers.
    read_paths = [path for path in read_paths if is_under_any(os.path.realpath(path), granted_paths)]
    bin_directories: list[str] = []
    program_paths, symlinks, env = list[str](), dict[str, str](), dict[str, str]()
    for directory in search_directories:
        if is_under_any(real_directory := os.path.realpath(directory), granted_paths):
            bin_directories.append(real_directory)
        for path in read_paths:
            name = os.path.basename(path)
            # pyenv's shim resolves to an executable in another directory.
            if path in (f"{directory}/{name}", search_executable(name, [directory], cwd)) and is_executable_file(path):
                # The command then fails with its own error.
                with suppress(SetupFailure):
                    dependencies = find_dependencies(path, search_directories, cwd)
                    bin_directories += dependencies.bin_directories
                    program_paths += dependencies.readable_paths
                    symlinks |= dependencies.symlinks
                    env |= dependencies.build_env()
    bin_directories = [directory for directory in bin_directories if not is_under_any(directory, SYSTEM_PATHS)]
    env["PATH"] = ":".join(dict.fromkeys([*bin_directories, *DEFAULT_PATH.split(":")]))
    return replace(launch_spec, env=env, program_paths=tuple(program_paths), symlinks=symlinks)


def find_program_denials(argv: Iterable[bytes], stderr: str, paths: AccessiblePaths) -> tuple[Denial, ...]:
    """Return a denial for each program in `argv` that `stderr` reports as missing, and that the caller could run."""
    argv_tokens = set(re.findall(r"[\w.+-]+", os.fsdecode(b" ".join(argv))))
    names = sorted(argv_tokens.intersection(re.findall(_MISSING_PROGRAM_PATTERN, stderr[-_STDERR_TAIL_LENGTH:])))
    runnable_paths = [*paths.readable_paths, *paths.writable_paths, *SYSTEM_PATHS]
    return tuple(
        Denial(COMMAND_TOOL_NAME, "read", path, path)
        for name in names
        if (path := search_executable(name, get_search_directories(), paths.cwd))
        and not is_under_any(real_path := os.path.realpath(path), runnable_paths)
        and not (paths.protection and paths.protection.is_protected(real_path, is_write=False))
    )
