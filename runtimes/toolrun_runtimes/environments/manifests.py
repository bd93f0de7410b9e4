"""Parses untrusted manifests: requirements.txt, and pyproject.toml with a `[project]` or a Poetry table.

Only requirements, constraints and their hashes are extracted. Options that would configure the installer are ignored.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert

from toolrun_runtimes.environments.imported_packages import LibraryImporters, extract_package_name, is_package_required
from toolrun_runtimes.environments.requirement_parser import (
    add_markers,
    normalize_package_name,
    parse_release,
    parse_requirement,
    parse_requires_python,
    split_marker,
)
from toolrun_runtimes.environments.requirements import Requirement, RequirementSet, merge_requirement_sets
from toolrun_runtimes.file_io import MAX_PROJECT_FILE_BYTES, parse_toml, read_project_text, resolve_project_file
from toolrun_runtimes.launch import SetupFailure

MAX_MANIFEST_FILES = 100
MAX_REQUIREMENTS = 5000

_OPTION_PATTERN = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_HASH_OPTION_PATTERN = re.compile(r"--hash[\s=](\w+:[0-9a-fA-F]+)(?!\S)", re.ASCII)
_BUILD_OPTION_PATTERN = re.compile(
    r"""\s(--config-settings?|-C|--global-option|--install-option)[\s=]*(?:"[^"]*"|'[^']*'|[^\s"'])+"""
)
_LOCAL_PROJECT_PATTERN = re.compile(r"(?:file:)?(\.[^\[\]]*)(?:\[([\w\s,.-]*)\])?")
# Only the user may configure where packages come from and how they are installed.
_IGNORED_OPTIONS = {
    *("-i", "--index-url", "--extra-index-url", "--no-index", "-f", "--find-links", "--trusted-host"),
    *("--pre", "--prefer-binary", "--only-binary", "--no-binary", "--require-hashes", "--use-feature"),
    *("--pypi-url", "--no-require-hashes", "--all-releases", "--only-final"),
}


class _ProjectTable(Struct, rename="kebab"):
    """The fields to read from a PEP 723 block or a `[project]` table."""

    name: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}
    requires_python: str = ""


class _PoetryDependency(Struct):
    """One value of `[tool.poetry.dependencies]`."""

    version: str = "*"
    extras: list[str] = []
    markers: str = ""
    python: str = "*"
    platform: str = ""
    optional: bool = False
    git: str = ""
    url: str = ""
    path: str = ""


class ManifestReader:
    """Reads the manifests under `root`. Each is read at most once, so cyclic includes terminate.

    The limits on file count, size and line count apply to the total of all files that one instance reads. The methods
    raise `SetupFailure` for an invalid manifest or an exceeded limit. If `library_importers` is given, an invalid
    requirement that those imports do not need is skipped, and recorded in `skipped_errors`.
    """

    def __init__(self, root: Path, library_importers: LibraryImporters | None = None) -> None:
        self.skipped_errors: list[str] = []
        self._root = root
        self._library_importers = library_importers
        self._visited_files: set[tuple[Path, object]] = set()
        self._line_count = 0
        self._character_count = 0

    def read_directory_manifest(self, directory: Path) -> RequirementSet | None:
        """Read requirements.txt or else pyproject.toml in `directory`. Return None if neither declares requirements."""
        if os.path.lexists(directory / "requirements.txt"):
            return self.read_requirements_file(directory / "requirements.txt")
        return self.read_pyproject(directory / "pyproject.toml")

    def read_requirements_file(self, path: Path, *, is_constraints_file: bool = False) -> RequirementSet:
        """Read a file in pip's requirements format, and the files that it includes."""
        text = self._read_file_once(path, (".txt", ".in", ".pip", ".lock"), is_constraints_file)
        requirement_sets = [RequirementSet(source_paths=(str(path),))]
        for line_number, line in _iter_logical_lines(text):
            self._line_count += 1
            _check_requirement_count(self._line_count, path)
            origin = f"{path}, line {line_number}"
            build_options = tuple(f"{option} ({origin})" for option in _BUILD_OPTION_PATTERN.findall(line))
            requirement_sets += [
                self._parse_line(_BUILD_OPTION_PATTERN.sub("", line), path.parent, origin, is_constraints_file),
                RequirementSet(ignored_options=build_options),
            ]
        return merge_requirement_sets(requirement_sets)

    def _parse_line(self, line: str, directory: Path, origin: str, is_constraint: bool) -> RequirementSet:
        option, value = match.groups() if (match := _OPTION_PATTERN.fullmatch(line)) else ("", line)
        if option in _IGNORED_OPTIONS:
            return RequirementSet(ignored_options=(f"{option} ({origin})",))
        if option in ("-r", "--requirement", "-c", "--constraint"):
            if "://" in value or not value.isprintable():
                raise SetupFailure(f"{origin}: only a file inside the project can be included.")
            try:
                included_path = directory / value.strip("\"'").replace("\\", "/")
                return self.read_requirements_file(
                    included_path, is_constraints_file=is_constraint or option in ("-c", "--constraint")
                )
            except SetupFailure as failure:
                raise SetupFailure(f"{origin}: {failure}") from None
        if option not in ("", "-e", "--editable"):
            raise SetupFailure(f"{origin}: unsupported option in a requirements file. Remove it.")
        project_match = _LOCAL_PROJECT_PATTERN.fullmatch(value.strip("\"'"))
        if project_match and set(project_match[1]) <= set("./"):
            # This is the tool's own project. Its code is imported in place, so only its dependencies are installed.
            extras = tuple((project_match[2] or "").replace(",", " ").split())
            return self.read_pyproject(directory / project_match[1] / "pyproject.toml", extras) or RequirementSet()
        requirement = self._parse_or_skip_requirement(
            _HASH_OPTION_PATTERN.sub("", value), origin, _HASH_OPTION_PATTERN.findall(value)
        )
        requirements = (requirement,) if requirement else ()
        return RequirementSet(constraints=requirements) if is_constraint else RequirementSet(requirements)

    def _parse_or_skip_requirement(self, text: str, origin: str, hashes: Iterable[str] = ()) -> Requirement | None:
        try:
            return parse_requirement(text, origin, hashes)
        except SetupFailure as failure:
            if is_package_required(extract_package_name(text), self._library_importers):
                raise
            self.skipped_errors.append(str(failure))
            return None

    def read_pyproject(self, path: Path, extras: tuple[str, ...] = ()) -> RequirementSet | None:
        """Read the dependencies in a pyproject.toml, with those of `extras`. Return None if it defines no project."""
        if not os.path.lexists(path):
            return None
        text = self._read_file_once(path, (".toml",), extras)
        document = parse_toml(text, path)
        project_table = document.get("project")
        poetry_table = get_nested_value(document, "tool", "poetry", "dependencies")
        try:
            if poetry_table and not get_nested_value(document, "project", "dependencies"):
                return parse_project_table(
                    _convert_poetry_dependencies(poetry_table), text, path, (), self._parse_or_skip_requirement
                )
            if project_table is None:
                return None
            requirement_set = parse_project_table(project_table, text, path, extras, self._parse_or_skip_requirement)
            if "dependencies" not in convert(project_table.get("dynamic", []), list[str]):
                return requirement_set
            file_setting = get_nested_value(document, "tool", "setuptools", "dynamic", "dependencies", "file") or []
            files = [file_setting] if isinstance(file_setting, str) else convert(file_setting, list[str])
        except ValidationError as error:
            raise SetupFailure(f"{path}: {error}.") from None
        if not files:
            raise SetupFailure(
                f"{path} computes its dependencies by running code. Declare the tool's dependencies in a "
                "`# /// script` block at the top of its file, or in a requirements.txt in the same directory."
            )
        return merge_requirement_sets(
            [requirement_set, *(self._parse_line(f"-r {file}", path.parent, str(path), False) for file in files)]
        )

    def _read_file_once(self, path: Path, suffixes: tuple[str, ...], variant: object) -> str:
        """Return the text of `path`, or an empty string if it was already read with the same `variant`.

        `variant` is the argument that changes the file's meaning: `is_constraints_file` or the requested extras.
        """
        real_path = resolve_project_file(path, self._root, suffixes)
        if (real_path, variant) in self._visited_files:
            return ""
        self._visited_files.add((real_path, variant))
        text = read_project_text(real_path)
        self._character_count += len(text)
        if len(self._visited_files) > MAX_MANIFEST_FILES or self._character_count > MAX_PROJECT_FILE_BYTES:
            raise SetupFailure(
                f"the included files exceed the limit of {MAX_MANIFEST_FILES} files or "
                f"{MAX_PROJECT_FILE_BYTES >> 20} MiB in total. List only the packages that the tool uses."
            )
        return text


def parse_project_table(
    table: object,
    text: str,
    path: Path,
    extras: tuple[str, ...] = (),
    parse: Callable[[str, str], Requirement | None] = parse_requirement,
) -> RequirementSet:
    """Return the requirements in `table`, a parsed PEP 723 block or `[project]` table, including those of `extras`.

    `text` is the TOML source in `path`, and is used only to find line numbers. Raise `SetupFailure` if `table` is
    invalid. `parse` receives each dependency and its origin, and returns None to skip it.
    """
    # `text` is searched once for each requirement, so a very large file would take quadratic time.
    text = text[:100_000]

    def find_origin(*substrings: str) -> str:
        offset = next((index for substring in substrings if (index := text.find(substring)) >= 0), None)
        return str(path) if offset is None else f"{path}, line {text.count(chr(10), 0, offset) + 1}"

    try:
        project = convert(table, _ProjectTable)
    except ValidationError as error:
        raise SetupFailure(f"{path}: {error}.") from None

    def parse_dependency(dependency: str) -> Requirement | None:
        origin = find_origin(f'"{dependency}"', f"'{dependency}'", f"\n{dependency.partition('[')[0]} =")
        return parse(dependency, origin)

    return RequirementSet(
        tuple(_iter_project_requirements(project, extras, parse_dependency, path)),
        requires_python=parse_requires_python(project.requires_python, find_origin("requires-python")),
        source_paths=(str(path),),
    )


def _iter_project_requirements(
    project: _ProjectTable, extras: tuple[str, ...], parse_dependency: Callable[[str], Requirement | None], path: Path
) -> Iterator[Requirement]:
    """Yield the dependencies of `project` and of its `extras`. A reference to the project itself is expanded."""
    project_name = project.name and normalize_package_name(project.name)
    dependency_count = 0
    # Each item is an extra, or None for the base dependencies, with the markers of the references that lead to it.
    pending_groups = deque[tuple[str | None, frozenset[str]]]((extra, frozenset()) for extra in (None, *extras))
    visited_groups = set()
    while pending_groups:
        extra, markers = group = pending_groups.popleft()
        if group in visited_groups:
            continue
        visited_groups.add(group)
        dependencies = project.dependencies if extra is None else _get_extra_dependencies(project, extra)
        dependency_count += len(dependencies)
        _check_requirement_count(dependency_count, path)
        for requirement in filter(None, map(parse_dependency, dependencies)):
            if project_name and requirement.name == project_name and not requirement.url:
                nested_markers = markers.union(filter(None, [split_marker(requirement)[1]]))
                pending_groups += ((name, nested_markers) for name in requirement.extras)
            else:
                yield add_markers(requirement, markers)


def _get_extra_dependencies(project: _ProjectTable, extra: str) -> list[str]:
    if extra in project.optional_dependencies:
        return project.optional_dependencies[extra]
    normalized_extra = normalize_package_name(extra)
    groups = project.optional_dependencies.items()
    return next((group for name, group in groups if normalize_package_name(name) == normalized_extra), [])


def _convert_poetry_dependencies(poetry_table: object) -> dict[str, Any]:
    """Convert `[tool.poetry.dependencies]` to a `[project]` table. Raise `ValidationError` if it is malformed."""
    table = convert(poetry_table, dict[str, str | _PoetryDependency | list[_PoetryDependency]])
    python_constraint = convert(table.pop("python", "*"), str)
    requirements = []
    for name, value in table.items():
        dependencies = (
            [_PoetryDependency(value)] if isinstance(value, str) else value if isinstance(value, list) else [value]
        )
        requirements += [
            _format_poetry_dependency(name, dependency) for dependency in dependencies if not dependency.optional
        ]
    return {
        "dependencies": requirements,
        "requires-python": ",".join(map("".join, _parse_poetry_constraint(python_constraint))),
    }


def _format_poetry_dependency(name: str, dependency: _PoetryDependency) -> str:
    """Return the PEP 508 string for `dependency`."""
    if location := dependency.git or dependency.url or dependency.path:
        return f"{name} @ {location}"
    markers = [
        f"python_version {operator} '{version}'" for operator, version in _parse_poetry_constraint(dependency.python)
    ]
    if dependency.platform:
        markers.append(f"sys_platform == '{dependency.platform}'")
    if dependency.markers:
        markers.append(f"({dependency.markers})")
    specifiers = ",".join(map("".join, _parse_poetry_constraint(dependency.version)))
    return f"{name}[{','.join(dependency.extras)}]{specifiers};{' and '.join(markers)}".removesuffix(";")


def _parse_poetry_constraint(constraint: str) -> list[tuple[str, str]]:
    """Convert a constraint such as `^1.2` or `~1.2` to PEP 440 `(operator, version)` pairs.

    Syntax that has no PEP 440 equivalent is passed through, so that the requirement parser rejects it.
    """
    bounds = []
    for operator, version in re.findall(r"([<>=!~^]*) ?([^\s,<>=!~^]*)", constraint):
        if operator in ("^", "~") and (release := parse_release(version)):
            first_nonzero_index = next((index for index, part in enumerate(release) if part), len(release) - 1)
            index = first_nonzero_index if operator == "^" else min(1, len(release) - 1)
            bounds += [(">=", version), ("<", ".".join(map(str, [*release[:index], release[index] + 1])))]
        elif operator or version not in ("", "*"):
            bounds.append(("==" if operator in ("", "=") else operator, version))
    return bounds


def _iter_logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield `(first line number, line)` for each non-empty line, after removing comments and joining continuations."""
    physical_lines: list[str] = []
    for line_number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        physical_lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if logical_line := "".join(physical_lines).strip():
                yield line_number - len(physical_lines) + 1, logical_line
            physical_lines.clear()


def get_nested_value(table: Any, *keys: str) -> Any:
    """Return `table[keys[0]][keys[1]]...`, or None if a key is missing or its parent is not a table."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _check_requirement_count(count: int, path: Path) -> None:
    if count > MAX_REQUIREMENTS:
        raise SetupFailure(
            f"{path} has more than {MAX_REQUIREMENTS} requirements. List only the packages that the tool uses."
        )
