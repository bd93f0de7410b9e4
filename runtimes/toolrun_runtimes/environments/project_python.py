"""Reads the interpreter that a tool's project asks for, and combines that with the tool's own `requires-python`.

A tool's `RequirementSet` omits the `pyproject.toml` of a tool that imports only the standard library, and any
declaration next to a `requirements.txt`. Such a tool may still depend on the project's Python version.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from toolrun_runtimes.environments.declarations import read_script_metadata
from toolrun_runtimes.environments.interpreters import MIN_PYTHON_VERSION, satisfies_requires_python, select_python
from toolrun_runtimes.environments.requirement_parser import cache_parse_result, parse_requires_python
from toolrun_runtimes.environments.requirements import RequirementSet, merge_requirement_sets
from toolrun_runtimes.environments.tool_context import PythonPreference
from toolrun_runtimes.file_io import (
    MAX_PROJECT_FILE_BYTES,
    parse_toml,
    read_project_text,
    read_regular_file,
    resolve_project_file,
)
from toolrun_runtimes.formatting import decode_text, log_warning_once
from toolrun_runtimes.launch import Interpreter, SetupFailure
from toolrun_worker.paths import is_under_any

# The groups are the minor version, the micro version and the suffix of a free-threaded build.
_PINNED_VERSION_PATTERN = r"(?:c?python[-@]?)?3\.(\d{1,3})(\.\d{1,3})?(?:(?:a|b|rc)\d{1,3}|-dev)?(t?)"


def read_python_preference(files: Sequence[Path], root: Path) -> PythonPreference:
    """Return the `requires-python` and the `.python-version` of the project of `files`, whose root is `root`."""
    python_requirements = merge_requirement_sets(filter(None, (_find_python_requirement(file, root) for file in files)))
    preference = PythonPreference(python_requirements.requires_python, " with ".join(python_requirements.source_paths))
    for file in files:
        for path in _list_project_files(file, root, ".python-version"):
            return replace(preference, pinned_version=_read_pinned_version(path), pinned_version_path=str(path))
    return preference


def apply_python_requirement(requirement_set: RequirementSet, preference: PythonPreference) -> RequirementSet:
    """Return `requirement_set` with the project's `requires-python`, unless it has its own.

    If no installed interpreter satisfies the project, log a warning and return `requirement_set` unchanged.
    """
    if requirement_set.requires_python or not preference.requires_python:
        return requirement_set
    python_requirement = RequirementSet(
        requires_python=preference.requires_python, source_paths=(preference.requires_python_path,)
    )
    try:
        select_python(None, python_requirement)
    except SetupFailure as failure:
        log_warning_once(f"{failure} Falling back to Python {select_python(None, requirement_set).minor_version}.")
        return requirement_set
    return merge_requirement_sets([requirement_set, python_requirement])


def find_pinned_python(requirement_set: RequirementSet, preference: PythonPreference) -> Interpreter | None:
    """Return the interpreter for `.python-version`. If that file cannot be applied, log a warning and return None."""
    version, path = preference.pinned_version, preference.pinned_version_path
    if not version:
        if path:
            log_warning_once(f"Ignoring {path}: it must contain a version of Python 3.10 or later, such as 3.13.")
        return None
    # Another micro version is closer to the pinned one than another minor version is.
    for requested_version in dict.fromkeys([version, re.sub(r"^(3\.\d+)\.\d+", r"\1", version)]):
        try:
            python = select_python(requested_version, RequirementSet())
        except SetupFailure:
            continue
        if not satisfies_requires_python(python, requirement_set):
            log_warning_once(
                f"Ignoring {path}: Python {python.version_string} does not satisfy "
                f'`requires-python = "{requirement_set.requires_python}"`.'
            )
            return None
        if requested_version != version:
            _warn_about_missing_version(preference, f"Python {python.version_string}")
        return python
    _warn_about_missing_version(preference, "another version")
    return None


def _warn_about_missing_version(preference: PythonPreference, substitute: str) -> None:
    log_warning_once(
        f"{preference.pinned_version_path} selects Python {preference.pinned_version}, which is not installed, so the "
        f"tool runs on {substitute}. Run `uv python install {preference.pinned_version}`."
    )


def _read_pinned_version(path: Path) -> str:
    """Return the first version in the `.python-version` at `path`, or an empty string if it is not a usable one."""
    with suppress(SetupFailure):
        # A symlink could lead to any file of the user.
        lines = decode_text(read_regular_file(path, MAX_PROJECT_FILE_BYTES, os.O_NOFOLLOW)).splitlines()
        first_line = next(filter(None, (line.partition("#")[0].strip() for line in lines)), "")
        match = re.fullmatch(_PINNED_VERSION_PATTERN, first_line, re.ASCII)
        if match and (3, int(match[1])) >= MIN_PYTHON_VERSION:
            return f"3.{match[1]}{match[2] or ''}{match[3]}"
    return ""


def _find_python_requirement(file: Path, root: Path) -> RequirementSet | None:
    """Read `requires-python` from the PEP 723 block of `file`, or from the nearest `pyproject.toml` that has it."""
    # The tool's requirements do not depend on these files, so an error in one is not fatal.
    with suppress(SetupFailure):
        if specifiers := read_script_metadata(file).get("requires-python"):
            return _parse_python_requirement(str(specifiers), file)
        for path in _list_project_files(file, root, "pyproject.toml"):
            text = read_project_text(resolve_project_file(path, root, (".toml",)))
            if "requires-python" in text:
                return _parse_python_requirement(_parse_project_specifiers(text, path), path)
    return None


@cache_parse_result
def _parse_project_specifiers(text: str, path: Path) -> str:
    """Return `project.requires-python` of the TOML `text`. The cache avoids the import of the TOML parser."""
    project = parse_toml(text, path).get("project")
    return str(project.get("requires-python", "")) if isinstance(project, dict) else ""


def _list_project_files(file: Path, root: Path, file_name: str) -> Iterator[Path]:
    """Yield each existing `file_name` from the directory of `file` up to `root`."""
    real_root = os.path.realpath(root)
    directories = takewhile(lambda directory: is_under_any(str(directory), [real_root]), file.parents)
    return filter(os.path.lexists, (directory / file_name for directory in directories))


def _parse_python_requirement(specifiers: str, path: Path) -> RequirementSet:
    return RequirementSet(requires_python=parse_requires_python(specifiers, str(path)), source_paths=(str(path),))
