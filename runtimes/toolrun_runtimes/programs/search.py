"""Finds an executable as a shell would, except that it ignores relative entries of `PATH`."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.programs.program import NOT_EXECUTABLE_EXIT_CODE, ProgramUnavailable

_MAX_VERSION_FILE_BYTES = 4096


def get_search_directories() -> tuple[str, ...]:
    """Return the absolute entries of the host's `PATH`. A relative entry would let the working directory choose."""
    entries = os.environ.get("PATH", os.defpath).split(":")
    return tuple(entry.rstrip("/") or "/" for entry in entries if entry.startswith("/"))


def find_executable(name: str, search_directories: Iterable[str], cwd: str) -> str:
    """Return the absolute path of the program `name`, which is relative to `cwd` if it contains a slash.

    Raises:
        ProgramUnavailable: There is no such file, or it is not executable.
    """
    if "/" not in name:
        if path := search_executable(name, search_directories, cwd):
            return path
        suggestion = "Install it, give its path, or name the Python package that provides it with --with."
        if is_executable_file(f"{cwd}/{name}"):
            suggestion = f"To run the file in the working directory, use {f'./{name}'!r}."
        raise ProgramUnavailable(f"The program {name!r} was not found on PATH. {suggestion}")
    path = os.path.join(cwd, name)
    # After a symlink, `..` is the parent of its target, which `normpath` does not know.
    if os.path.realpath(normalized_path := os.path.normpath(path)) == os.path.realpath(path):
        path = normalized_path
    if not os.path.exists(path):
        raise ProgramUnavailable(f"The program {path!r} does not exist. Check the path.")
    if not is_executable_file(path):
        suggestion = "Run `chmod +x` on it." if os.path.isfile(path) else "Give the path of a regular file."
        raise ProgramUnavailable(f"{path!r} is not executable. {suggestion}", NOT_EXECUTABLE_EXIT_CODE)
    directory, file_name = os.path.split(path)
    if _is_pyenv_shim_directory(directory):
        return find_executable(file_name, (directory, *search_directories), cwd)
    return path


def search_executable(name: str, search_directories: Iterable[str], cwd: str) -> str | None:
    """Return the first executable file called `name` in `search_directories`, or None."""
    for directory in search_directories:
        if is_executable_file(path := f"{directory}/{name}"):
            if not _is_pyenv_shim_directory(directory):
                return path
            # A shim would need all of pyenv and the version files in the sandbox, so its target runs instead.
            for bin_directory in _iter_pyenv_directories(os.path.dirname(directory), cwd):
                if is_executable_file(path := f"{bin_directory}/{name}"):
                    return path
    return None


def is_executable_file(path: str) -> bool:
    """Return whether `path` resolves to a regular file that this user may execute."""
    return os.access(path, os.X_OK) and os.path.isfile(path)


def is_pyenv_root(directory: str) -> bool:
    """Return whether `directory` contains pyenv's `versions` and `shims`."""
    return os.path.basename(directory) in (".pyenv", "pyenv") or directory == os.environ.get("PYENV_ROOT", "").rstrip(
        "/"
    )


def _is_pyenv_shim_directory(directory: str) -> bool:
    return directory.endswith("/shims") and is_pyenv_root(os.path.dirname(directory))


def _iter_pyenv_directories(root: str, cwd: str) -> Iterator[str]:
    """Yield the `bin` directory of each selected version. A version file can select only an installed version."""
    try:
        installed_names = os.listdir(f"{root}/versions")
    except OSError:
        return
    for version in _read_pyenv_versions(root, cwd):
        if version not in installed_names:
            # A prefix such as `3.13` selects the latest release that starts with it.
            pattern = rf"{re.escape(version.removeprefix('python-'))}(\.\d+)*"
            matching_names = [name for name in installed_names if re.fullmatch(pattern, name)]
            version = max(matching_names, key=lambda name: [*map(int, re.findall(r"\d+", name))], default="")
        if version:
            yield f"{root}/versions/{version}/bin"


def _read_pyenv_versions(root: str, cwd: str) -> list[str]:
    if versions := os.environ.get("PYENV_VERSION"):
        return versions.split(":")
    components = cwd.rstrip("/").split("/")
    local_paths = ["/".join([*components[:count], ".python-version"]) for count in range(len(components), 0, -1)]
    for path in filter(os.path.isfile, [*local_paths, f"{root}/version"]):
        with suppress(SetupFailure):
            return re.findall(r"(?m)^\s*([^#\s]+)", os.fsdecode(read_regular_file(path, _MAX_VERSION_FILE_BYTES)))
    return []
