"""Reads where a project takes its packages from: uv's sources and workspaces, and Poetry's dependency table.

The files are untrusted. A URL or an index in them is never recorded: only the fact that the package has one.
"""

import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert

from toolrun_runtimes.environments.imported_packages import extract_package_name
from toolrun_runtimes.environments.manifests import get_nested_value
from toolrun_runtimes.environments.requirement_parser import evaluate_marker, normalize_package_name
from toolrun_runtimes.file_io import parse_toml, read_project_text, resolve_project_file
from toolrun_runtimes.launch import SetupFailure

MAX_WORKSPACE_MEMBERS = 1000


class SourceEntry(Struct):
    """One value of `[tool.uv.sources]` or `[tool.poetry.dependencies]`."""

    # Absolute after `Project.list_sources`, which also sets it for a workspace member.
    path: str = ""
    workspace: bool | str = False
    git: str = ""
    url: str = ""
    index: str = ""
    # Poetry's name for `index`.
    source: str = ""
    marker: str = ""
    # False if only the package's dependencies are installed.
    package: bool = True


class _WorkspaceTable(Struct):
    members: list[str] = []
    exclude: list[str] = []


class _UvTable(Struct, rename="kebab"):
    """The fields to read from `[tool.uv]`."""

    sources: dict[str, SourceEntry | list[SourceEntry]] = {}
    workspace: _WorkspaceTable | None = None
    constraint_dependencies: list[str] = []
    override_dependencies: list[Any] = []
    exclude_dependencies: list[Any] = []
    package: bool | None = None
    default_groups: str | tuple[str, ...] = ("dev",)
    dev_dependencies: list[str] = []


class Project:
    """The parsed pyproject.toml or PEP 723 block `document`, which is in the file `path`.

    Attributes:
        name: The normalized name. Empty for a script, and for a workspace root that is not a project.
    """

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.document = document
        self.path = path
        self.directory = path.parent
        name = get_nested_value(document, "project", "name") or get_nested_value(document, "tool", "poetry", "name")
        self.name = normalize_package_name(name) if name and isinstance(name, str) else ""
        try:
            self.uv_table = convert(get_nested_value(document, "tool", "uv") or {}, _UvTable)
        except ValidationError as error:
            raise SetupFailure(f"{path} has an invalid [tool.uv] table: {error}.") from None

    def list_sources(self) -> dict[str, SourceEntry]:
        """Map each package that this file takes from outside the default index to its source on this machine."""
        poetry_table = get_nested_value(self.document, "tool", "poetry", "dependencies") or {}
        try:
            poetry_values = convert(poetry_table, dict[str, str | SourceEntry | list[SourceEntry]])
        except ValidationError as error:
            raise SetupFailure(f"{self.path} has an invalid [tool.poetry.dependencies] table: {error}.") from None
        sources = {}
        for name, value in (poetry_values | self.uv_table.sources).items():
            entries = [] if isinstance(value, str) else value if isinstance(value, list) else [value]
            entries = [entry for entry in entries if _is_outside_default_index(entry)]
            # The interpreter is not selected yet, so a marker that depends on it cannot rule out a source.
            entries = [entry for entry in entries if evaluate_marker(entry.marker)] or [
                entry for entry in entries if "python" in entry.marker
            ]
            if entries:
                entry = sources[normalize_package_name(name)] = entries[0]
                entry.path = entry.path and resolve_source_path(self.directory, entry.path, self.path)
        return sources

    def list_default_group_dependencies(self) -> list[str]:
        """Return the requirements in the dependency groups that `uv run` installs. A malformed entry is ignored."""
        table = self.document.get("dependency-groups")
        groups = {extract_package_name(name): group for name, group in table.items()} if isinstance(table, dict) else {}
        selection = self.uv_table.default_groups
        pending_names = list(groups if isinstance(selection, str) else map(extract_package_name, selection))
        dependencies = self.uv_table.dev_dependencies * ("dev" in pending_names or selection == "all")
        while pending_names:
            group = groups.pop(pending_names.pop(), None)
            for entry in group if isinstance(group, list) else ():
                if isinstance(entry, str):
                    dependencies.append(entry)
                elif isinstance(name := get_nested_value(entry, "include-group"), str):
                    pending_names.append(extract_package_name(name))
        return dependencies

    def list_member_directories(self) -> list[Path]:
        """Return the directories that `[tool.uv.workspace]` includes, as real paths."""
        table = self.uv_table.workspace or _WorkspaceTable()
        excluded_directories = self._expand_patterns(table.exclude)
        return [
            directory for directory in self._expand_patterns(table.members) if directory not in excluded_directories
        ]

    def _expand_patterns(self, patterns: list[str]) -> dict[Path, None]:
        matches = (
            path
            for pattern in patterns
            # `glob` rejects an absolute pattern, and one that matches only the directory itself.
            if (relative_pattern := os.path.relpath(self.directory / pattern, self.directory)) != "."
            for path in self.directory.glob(f"{relative_pattern}/pyproject.toml")
        )
        try:
            paths = list(islice(matches, MAX_WORKSPACE_MEMBERS + 1))
        except ValueError:
            raise SetupFailure(f"{self.path} has an invalid pattern in [tool.uv.workspace].") from None
        if len(paths) > MAX_WORKSPACE_MEMBERS:
            raise SetupFailure(f"{self.path} has more than {MAX_WORKSPACE_MEMBERS} workspace members.")
        return dict.fromkeys(Path(os.path.realpath(path.parent)) for path in sorted(paths))


def read_project(directory: Path, root: Path) -> Project:
    """Read pyproject.toml in `directory`, which must resolve below `root`. A missing file is equal to an empty one."""
    path = directory / "pyproject.toml"
    text = read_project_text(resolve_project_file(path, root, (".toml",))) if os.path.lexists(path) else ""
    return Project(parse_toml(text, path) if text else {}, path)


def find_workspace_root(project: Project, root: Path) -> Project:
    """Return the root project of the workspace that `project` is a member of, or else `project`.

    It can be above `root`, if toolrun runs in a member's directory. An invalid file there is ignored.
    """
    if project.uv_table.workspace or not project.name:
        return project
    for directory in project.directory.parents:
        with suppress(*([] if directory.is_relative_to(root) else [SetupFailure])):
            if os.path.lexists(directory / "pyproject.toml"):
                parent = read_project(directory, root if directory.is_relative_to(root) else directory)
                if parent.uv_table.workspace or parent.name:
                    return parent if project.directory in parent.list_member_directories() else project
    return project


def list_workspace_sources(workspace_root: Project) -> dict[str, SourceEntry]:
    """Return the sources that apply to every member: those of `workspace_root`, and the members themselves."""
    sources = workspace_root.list_sources()
    members = [workspace_root] * bool(workspace_root.uv_table.workspace)
    for directory in workspace_root.list_member_directories():
        # A member that cannot be read has no known name. A source that refers to it is then skipped.
        with suppress(SetupFailure):
            members.append(read_project(directory, directory))
    return sources | {member.name: SourceEntry(str(member.directory)) for member in members if member.name}


def resolve_source_path(directory: Path, path: str, manifest_path: Path) -> str:
    """Return the real path of `path`, which the file `manifest_path` gives relative to `directory`."""
    if not path.isprintable():
        raise SetupFailure(f"{manifest_path} has a source path with an unprintable character. Correct the path.")
    return os.path.realpath(directory / path)


def _is_outside_default_index(entry: SourceEntry) -> bool:
    has_index = bool(entry.index or entry.source) and entry.source.lower() != "pypi"
    return has_index or bool(entry.path or entry.workspace or entry.git or entry.url)
