"""Converts a command's `argv` to a `Program`."""

# For the start-up time of a command without requirements.
__lazy_modules__ = ["toolrun_runtimes.environments"]

import os
from collections.abc import Sequence

from msgspec.structs import replace

from toolrun_runtimes.environments import RequirementSet, prepare_environment
from toolrun_runtimes.launch import SetupFailure, SetupOptions
from toolrun_runtimes.programs.dependencies import find_dependencies
from toolrun_runtimes.programs.program import Program
from toolrun_runtimes.programs.search import find_executable, get_search_directories


def prepare_program(
    argv: Sequence[str], options: SetupOptions, *, cwd: str | None = None, is_trusted: bool = True
) -> Program:
    """Find the program of a command, and install it first if necessary.

    Args:
        argv: The program and its arguments.
        options: The user's interpreter, venv and installation settings. The programs of that venv take precedence.
        cwd: The absolute working directory of the command. Default: the host's.
        is_trusted: Whether the caller consents to the indexes, URLs and paths that a `uvx` or `npx` command names.

    Raises:
        ConsentRequired: `is_trusted` is false, and the command names an index, a URL or a path.
        ProgramUnavailable: The program does not exist or cannot be executed.
        SetupFailure: `argv` is invalid, or the installation is denied, fails or times out.
    """
    if not argv or not argv[0]:
        raise SetupFailure("The command is empty. Give the name or the path of a program.")
    if any("\0" in argument for argument in argv):
        raise SetupFailure("The command contains a NUL character, which no program can receive. Remove it.")
    cwd = cwd or os.getcwd()
    launcher_name, launcher_arguments = _identify_launcher(argv) or (None, ())
    if launcher_name and argv[0].startswith("/"):
        find_executable(argv[0], (), cwd)
    # The imports in this function would slow the start-up of every other command.
    if launcher_name == "uvx":
        from toolrun_runtimes.programs.uvx import prepare_uvx_program

        return prepare_uvx_program(launcher_arguments, options, cwd, is_trusted)
    interpreter = venv = None
    search_directories = get_search_directories()
    if options.requirements or options.venv or options.python:
        interpreter, venv = prepare_environment(RequirementSet(), options)
        search_directories = (f"{venv.prefix}/bin", *search_directories)
    if launcher_name == "npx":
        from toolrun_runtimes.programs.npx import prepare_npx_program

        program = prepare_npx_program(argv[0], launcher_arguments, options, cwd, is_trusted)
        return replace(program, interpreter=interpreter, venv=venv)
    executable = find_executable(argv[0], search_directories, cwd)
    dependencies = find_dependencies(executable, search_directories, cwd, venv.prefix if venv else None)
    return Program(
        (executable, *argv[1:]),
        dependencies.readable_paths,
        dependencies.symlinks,
        dependencies.build_env(),
        dependencies.file_versions,
        interpreter=interpreter,
        venv=venv,
    )


def count_program_arguments(argv: Sequence[str]) -> int:
    """Return how many leading items of `argv` determine the program, such as 4 for `uvx --from httpie http GET`."""
    if not (launcher := _identify_launcher(argv)):
        return 1
    # This import would slow the start-up of every other command.
    from toolrun_runtimes.programs.launcher_options import parse_launcher_options

    name, arguments = launcher
    try:
        return len(argv) - len(parse_launcher_options(name, arguments, is_trusted=True, logs_warnings=False)[1]) + 1
    except SetupFailure:
        # `prepare_program` reports the error.
        return len(argv)


def _identify_launcher(argv: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """Return "uvx" or "npx" and its arguments, or None. A relative path such as `./npx` is an ordinary program."""
    name = os.path.basename(argv[0]) if argv[0].startswith("/") else argv[0]
    if name in ("uvx", "npx"):
        return name, argv[1:]
    return ("uvx", argv[3:]) if (name, *argv[1:3]) == ("uv", "tool", "run") else None
