"""Finds, probes and selects installed Python interpreters, and lists the paths of each that a worker may read.

An interpreter runs outside the sandbox, so the search excludes venvs, the working directory and a tool's files.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import msgspec

from toolrun_runtimes import build_cache, shared_cache
from toolrun_runtimes.directories import (
    find_shared_cache_directory,
    get_user_directory,
    is_trusted_location,
    list_untrusted_directories,
)
from toolrun_runtimes.environments.certificates import find_private_files
from toolrun_runtimes.environments.requirements import RequirementSet
from toolrun_runtimes.environments.shared_libraries import find_bundled_libraries
from toolrun_runtimes.launch import Interpreter, SetupFailure

MIN_PYTHON_VERSION = (3, 10)
# The newest version that an error suggests installing, unless the host's is newer.
_LATEST_PYTHON_VERSION = (3, 15)

_PROBE_SCRIPT = Path(__file__).with_name("interpreter_probe.py")
# For each version manager: the environment variable that names its root directory, the default root directory, and a
# glob pattern for its `bin` directories.
_VERSION_MANAGERS = (
    ("UV_PYTHON_INSTALL_DIR", "{data}/uv/python", "*/bin"),
    ("PYENV_ROOT", "~/.pyenv", "versions/*/bin"),
    ("MISE_DATA_DIR", "{data}/mise", "installs/python/*/bin"),
    ("ASDF_DATA_DIR", "~/.asdf", "installs/python/*/bin"),
)

# The results of `_find_matching_python`, by requested version and `requires-python`.
_selected_pythons: dict[tuple[str, str], Interpreter] = {}


@cache
def get_host_python() -> Interpreter:
    """Return the host's base interpreter, with only its probed fields."""
    return probe_python(os.path.realpath(vars(sys)["_base_executable"]))


def get_host_interpreter() -> Interpreter:
    """Return the host's base interpreter, prepared to run workers with the host's msgspec."""
    return build_interpreter(get_host_python())


def build_interpreter(python: Interpreter, msgspec_directory: str = os.path.dirname(msgspec.__file__)) -> Interpreter:
    """Return a copy of the probed `python` with the fields that are needed to run workers.

    The hidden paths are listed on each call, so that a key added to a CA store is hidden from the next worker.
    """
    library_paths = _get_shared_libraries(python)
    ca_stores = [path for _, path in python.ca_stores]
    readable_paths = (
        python.executable,
        python.stdlib_directory,
        python.include_directory,
        *python.extension_directories,
        *library_paths,
        *python.data_paths,
        *ca_stores,
    )
    hidden_paths = (*python.site_packages, *find_private_files(ca_stores))
    inodes = tuple(map(_get_inode, (*hidden_paths, *ca_stores)))
    return msgspec.structs.replace(
        python,
        msgspec_directory=msgspec_directory,
        readable_paths=readable_paths,
        hidden_paths=hidden_paths,
        inodes=inodes,
    )


def select_python(requested_python: str | None, requirement_set: RequirementSet) -> Interpreter:
    """Return an interpreter that matches `requested_python` (a version or a path) and satisfies `requirement_set`.

    The host's interpreter is preferred. Raise `SetupFailure` if no installed interpreter matches.
    """
    if not requested_python and not requirement_set.requires_python:
        return get_host_python()
    if requested_python and "/" in requested_python:
        python = inspect_python(requested_python)
        validate_python_version(python, requirement_set)
        return python
    key = (requested_python or "", requirement_set.requires_python)
    if key not in _selected_pythons or not os.path.exists(_selected_pythons[key].executable):
        _selected_pythons[key] = _find_matching_python(requested_python or "3", requirement_set)
    return _selected_pythons[key]


def validate_python_version(python: Interpreter, requirement_set: RequirementSet) -> None:
    """Raise `SetupFailure` unless `python` satisfies `requirement_set.requires_python`."""
    if not satisfies_requires_python(python, requirement_set):
        raise SetupFailure(
            f"{_describe_requires_python(requirement_set)}, but {python.executable} is {python.version_string}. "
            "Select another interpreter with --python or --venv, or omit both options to let toolrun select one."
        )


def list_matching_pythons(requirement_set: RequirementSet) -> list[Interpreter]:
    """Return the installed interpreters that satisfy `requirement_set`, newest first. Free-threaded ones come last."""
    pythons = [python for python in _iter_supported_pythons() if satisfies_requires_python(python, requirement_set)]
    return sorted(pythons, key=lambda python: (not python.abi_name.endswith("t"), python.version), reverse=True)


def list_allowed_versions(requirement_set: RequirementSet) -> list[str]:
    """Return the minor versions that `requirement_set` allows, newest first, whether or not they are installed."""
    from toolrun_runtimes.environments.requirement_parser import is_version_in_range

    latest_minor = max(_LATEST_PYTHON_VERSION[1], sys.version_info.minor)
    return [
        f"3.{minor}"
        for minor in range(latest_minor, MIN_PYTHON_VERSION[1] - 1, -1)
        if any(is_version_in_range((3, minor, micro), requirement_set.requires_python) for micro in (0, 99))
    ]


def find_installed_pythons() -> Iterator[str]:
    """Yield the real paths of the host's interpreter, then of those on `PATH` and in version managers' directories.

    The users of a shared cache get the interpreters that its builder found, so that they select the same ones.
    """
    yield get_host_python().executable
    if shared_directory := find_shared_cache_directory():
        yield from shared_cache.read_manifest(shared_directory).python_paths
        if shared_cache.is_cache_read_only():
            return
    data_directory = get_user_directory("data", application="")
    # direnv puts a project's directories on `PATH`, and `npm run` the `node_modules/.bin` of each parent too.
    untrusted_directories = list_untrusted_directories()
    directories = [
        Path(directory)
        for directory in os.get_exec_path()
        if os.path.isabs(directory) and "/node_modules/" not in directory
        if is_trusted_location(directory, untrusted_directories)
    ]
    for variable, default_root, pattern in _VERSION_MANAGERS:
        root = Path(os.path.expanduser(os.environ.get(variable) or default_root.format(data=data_directory)))
        directories += sorted(root.glob(pattern))
    for directory in directories:
        if directory.is_absolute() and not os.path.exists(directory.parent / "pyvenv.cfg"):
            for path in sorted(directory.glob("python3.*")):
                # A shim is a script that selects an interpreter based on the working directory.
                if re.fullmatch(r"python3\.[1-9]\dt?", path.name) and directory.name != "shims":
                    yield os.path.realpath(path)


def inspect_python(path: str) -> Interpreter:
    """Probe the trusted interpreter at `path`. Raise `SetupFailure` if it is missing, broken or too old."""
    try:
        python = probe_python(os.path.realpath(os.path.expanduser(path)))
    except OSError as error:
        raise SetupFailure(f"There is no Python at {path}: {error.strerror}. Check --python.") from None
    if python.version < MIN_PYTHON_VERSION:
        raise SetupFailure(f"{path} is Python {python.version_string}. Select Python 3.10 or later.")
    return python


def probe_python(executable: str) -> Interpreter:
    """Describe the trusted interpreter at the real path `executable`. The result is cached until that file changes."""
    stat_result = os.stat(executable)
    return _probe_python_version(executable, stat_result.st_mtime_ns, stat_result.st_size)


@cache
def _probe_python_version(executable: str, mtime_ns: int, size_bytes: int) -> Interpreter:
    def run_probe(output_directory: Path) -> None:
        import subprocess

        command = [executable, "-I", "-S", str(_PROBE_SCRIPT)]
        try:
            output = subprocess.check_output(
                command, cwd=output_directory, env={}, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=30
            )
            msgspec.json.decode(output, type=Interpreter)
        except OSError as error:
            raise SetupFailure(f"Could not start {executable}: {error.strerror}.") from None
        except subprocess.SubprocessError, msgspec.DecodeError:
            raise SetupFailure(
                f"{executable} does not run as Python 3.10 or later. Select another interpreter."
            ) from None
        (output_directory / "python.json").write_bytes(output)

    key = build_cache.compute_cache_key(executable, mtime_ns, size_bytes, _PROBE_SCRIPT.read_bytes())
    directory = build_cache.get_or_build_with_fallback("pythons", key, run_probe)
    return msgspec.json.decode((directory / "python.json").read_bytes(), type=Interpreter)


@cache
def _get_shared_libraries(python: Interpreter) -> list[str]:
    """Return the libraries that `python` bundles. They are cached on disk: for conda, the scan is 5% of a command."""

    def save_libraries(output_directory: Path) -> None:
        library_paths = find_bundled_libraries(python.executable, python.extension_directories)
        (output_directory / "libraries").write_bytes(b"\0".join(map(os.fsencode, library_paths)))

    # Installing or upgrading a library changes the modification time of its directory.
    input_paths = (python.executable, os.path.dirname(python.stdlib_directory), *python.extension_directories)
    key = build_cache.compute_cache_key([(path, os.stat(path).st_mtime_ns) for path in input_paths])
    directory = build_cache.get_or_build_with_fallback("pythons", key, save_libraries)
    return [os.fsdecode(path) for path in (directory / "libraries").read_bytes().split(b"\0") if path]


def _get_inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def _find_matching_python(requested_version: str, requirement_set: RequirementSet) -> Interpreter:
    """Return the host's interpreter if it matches, or else the newest match. Free-threaded builds rank last."""
    match = re.fullmatch(r"(?:python)?(\d{1,3}(?:\.\d{1,3}){0,2})(t?)", requested_version)
    if not match:
        raise SetupFailure(
            f"{requested_version!r} is neither a version of Python, such as 3.12, nor a path. Check --python."
        )
    version_prefix = tuple(map(int, match[1].split(".")))
    if version_prefix[:2] < MIN_PYTHON_VERSION[: len(version_prefix)]:
        raise SetupFailure(f"Tools cannot run on Python {requested_version}. Select Python 3.10 or later.")

    def matches_request(python: Interpreter) -> bool:
        return (
            python.version[: len(version_prefix)] == version_prefix
            and python.abi_name.endswith(match[2])
            and satisfies_requires_python(python, requirement_set)
        )

    if matches_request(get_host_python()):
        return get_host_python()
    if python := next(filter(matches_request, list_matching_pythons(requirement_set)), None):
        return python
    constraints = []
    if requested_version != "3":
        constraints.append(f"Python {requested_version} was requested")
    if requirement_set.requires_python:
        constraints.append(_describe_requires_python(requirement_set))
    installed_versions = ", ".join(sorted({python.version_string for python in _iter_supported_pythons()}))
    raise SetupFailure(
        f"{' and '.join(constraints)}, but no installed Python 3.10 or later matches (found: {installed_versions}). "
        + _suggest_installation(match[1] + match[2], requirement_set)
    )


def _suggest_installation(requested_version: str, requirement_set: RequirementSet) -> str:
    """Return the remedy if no interpreter matches `requirement_set` and `requested_version`, which is "3" for any."""
    from toolrun_runtimes.environments.requirement_parser import find_minimum_release

    versions = list_allowed_versions(requirement_set)
    minimum_release = find_minimum_release(requirement_set.requires_python)
    if requested_version != "3":
        if versions and requirement_set.requires_python and requested_version[:4] not in versions:
            return f"Pass `--python {versions[0]}`, or omit --python."
        version = requested_version
    elif versions:
        version = versions[0]
    elif minimum_release[:2] >= MIN_PYTHON_VERSION:
        version = ".".join(map(str, minimum_release))
    else:
        return "Allow Python 3.10 or later in `requires-python`."
    return f"Run `uv python install {version}`, or pass the path of an interpreter to --python."


def _iter_supported_pythons() -> Iterator[Interpreter]:
    for path in dict.fromkeys(find_installed_pythons()):
        try:
            yield inspect_python(path)
        except SetupFailure:
            continue


def satisfies_requires_python(python: Interpreter, requirement_set: RequirementSet) -> bool:
    """Return whether the version of `python` is in `requirement_set.requires_python`."""
    if not requirement_set.requires_python:
        return True
    from toolrun_runtimes.environments.requirement_parser import is_version_in_range

    return is_version_in_range(python.version, requirement_set.requires_python)


def _describe_requires_python(requirement_set: RequirementSet) -> str:
    return f"{' with '.join(requirement_set.source_paths)} requires Python {requirement_set.requires_python}"
