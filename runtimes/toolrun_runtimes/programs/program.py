"""The result and the errors of preparing a command's program."""

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct

from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.launch import Interpreter, LaunchSpec, SetupFailure
from toolrun_worker.protocol.load_specs import LoadSpec
from toolrun_worker.protocol.messages import Venv

NOT_EXECUTABLE_EXIT_CODE = 126
NOT_FOUND_EXIT_CODE = 127


class ProgramUnavailable(SetupFailure):
    """A program does not exist or cannot be executed. `exit_code` is the one that a shell would report."""

    def __init__(self, message: str, exit_code: int = NOT_FOUND_EXIT_CODE) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class ConsentRequired(SetupFailure):
    """`subject` names an index, a URL or a path without the caller's consent. The caller adds the remedy."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} names an index, a URL or a path, which needs your consent.")


class FileVersions:
    """The identities and change times of `paths` when this object was created."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._versions = {path: _get_file_version(path) for path in paths}

    def is_outdated(self) -> bool:
        """Return whether one of the paths has since been created, modified, replaced or deleted."""
        return any(_get_file_version(path) != version for path, version in self._versions.items())


class Program(Struct, frozen=True):
    """A command that is ready to run, and what its worker needs.

    Attributes:
        argv: The absolute path of the executable, and its arguments. `uvx` and `npx` are replaced by the program that
            they name.
        readable_paths: The real paths outside the system directories that the program needs. A write grant that
            contains one of them takes precedence, so that `pip` can install into its own venv.
        symlinks: The symlinks that lead to `readable_paths`, with their targets.
        env: Additional environment variables, such as `PATH`.
        file_versions: The files that the other attributes were derived from.
        interpreter: The interpreter of `venv`, or None without one.
        venv: The venv whose programs come first on `PATH`.
    """

    argv: tuple[str, ...]
    readable_paths: tuple[str, ...] = ()
    symlinks: Mapping[str, str] = {}
    env: Mapping[str, str] = {}
    file_versions: FileVersions = FileVersions()
    interpreter: Interpreter | None = None
    venv: Venv | None = None

    def build_launch_spec(self, load_spec: LoadSpec) -> LaunchSpec:
        """Return the specification of a worker that loads `load_spec` and can run this program."""
        return LaunchSpec(
            load_spec,
            (),
            self.interpreter or get_host_interpreter(),
            self.venv,
            self.env,
            program_paths=self.readable_paths,
            symlinks=self.symlinks,
        )


def _get_file_version(path: str) -> object:
    try:
        stat_result = os.stat(path)
    except OSError:
        return None
    return stat_result.st_dev, stat_result.st_ino, stat_result.st_ctime_ns
