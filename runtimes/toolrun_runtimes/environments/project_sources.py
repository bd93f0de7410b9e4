"""Applies a project's sources, lock file and version settings to the requirements that it declares.

A package that has a source never comes from the index. If the source is a path below the project root, the requirement
gets a `PathSource`. Otherwise it gets a `SkippedSource`, and only the user can supply the package.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from toolrun_runtimes.environments.imported_packages import (
    LibraryImporters,
    extract_package_name,
    is_package_required,
    list_package_names,
)
from toolrun_runtimes.environments.manifests import MAX_REQUIREMENTS, ManifestReader, get_nested_value
from toolrun_runtimes.environments.requirement_parser import (
    add_markers,
    evaluate_marker,
    normalize_package_name,
    parse_requirement,
    split_marker,
)
from toolrun_runtimes.environments.requirements import (
    LockFile,
    PathSource,
    Requirement,
    RequirementSet,
    ResolverInputs,
    SkippedSource,
)
from toolrun_runtimes.environments.workspaces import (
    Project,
    SourceEntry,
    find_workspace_root,
    list_workspace_sources,
    read_project,
    resolve_source_path,
)
from toolrun_runtimes.file_io import read_regular_file, resolve_project_file
from toolrun_runtimes.launch import SetupFailure

MAX_LOCK_FILE_BYTES = 32 * 1024 * 1024
# In order of precedence.
_LOCK_FILE_NAMES = ("uv.lock", "pylock.toml", "poetry.lock")
# The directories of a project that usually contain its packages.
_PACKAGE_PARENT_DIRECTORIES = (".", "src", "lib", "python")


def apply_project_settings(
    requirement_set: RequirementSet, directory: Path, root: Path, library_importers: LibraryImporters
) -> RequirementSet:
    """Return `requirement_set`, which a manifest in `directory` declares, with the settings of that project."""
    try:
        project = read_project(directory, root)
    except SetupFailure:
        if not os.path.lexists(directory / "requirements.txt"):
            raise
        project = Project({}, directory / "pyproject.toml")
    workspace_root = find_workspace_root(project, root)
    lock_paths = [parent / name for parent in (workspace_root.directory, directory) for name in _LOCK_FILE_NAMES]
    resolver = _SourceResolver(project, workspace_root, root, library_importers)
    requirement_set = replace(
        resolver.apply_sources(requirement_set),
        group_requirements=tuple(_iter_group_requirements(project, library_importers)),
    )
    return _add_resolver_inputs(requirement_set, workspace_root, lock_paths, root)


def _iter_group_requirements(
    project: Project, library_importers: LibraryImporters
) -> Iterator[tuple[str, Requirement]]:
    """Yield each imported module with the index requirements that provide it in the default dependency groups.

    A stored grant does not cover the groups, so they cannot supply a module without which the tool would run.
    """
    texts = project.list_default_group_dependencies()[:MAX_REQUIREMENTS]
    for module_name in library_importers if texts else ():
        package_names = list_package_names(module_name) - {project.name, "toolrun"}
        for text in (text for text in texts if extract_package_name(text) in package_names):
            with suppress(SetupFailure):
                requirement = parse_requirement(text, str(project.path))
                if not requirement.url and is_package_required(requirement.name, library_importers):
                    yield module_name, requirement


def apply_script_settings(
    requirement_set: RequirementSet,
    table: dict[str, Any],
    path: Path,
    root: Path,
    library_importers: LibraryImporters | None,
) -> RequirementSet:
    """Return `requirement_set`, which the PEP 723 block `table` of `path` declares, with that block's settings.

    If `library_importers` is None, the imports are unknown, and every requirement is assumed to be imported.
    """
    script, root = Project(table, path), Path(os.path.realpath(root))
    resolver = _SourceResolver(script, script, root, library_importers)
    return _add_resolver_inputs(resolver.apply_sources(requirement_set), script, [Path(f"{path}.lock")], root)


class _SourceResolver:
    """Attaches sources to the requirements of `project`, and adds the sources that its path sources depend on."""

    def __init__(
        self, project: Project, workspace_root: Project, root: Path, library_importers: LibraryImporters | None
    ) -> None:
        self._project = project
        self._root = root
        self._library_importers = library_importers
        self._sources = list_workspace_sources(workspace_root)
        self._add_sources(project, takes_precedence=True)
        self._snapshots: dict[str, PathSource] = {}

    def apply_sources(self, requirement_set: RequirementSet) -> RequirementSet:
        """Return `requirement_set` with its sources, and with the names that must not come from the index."""
        project = self._project
        self._add_file_urls(requirement_set.requirements, project)
        is_package = "build-system" in project.document or project.uv_table.package
        if project.name and is_package and all(item.name != project.name for item in requirement_set.requirements):
            self._sources.setdefault(project.name, SourceEntry(str(project.directory)))
        requirements = self._attach_sources(map(self._name_path_requirement, requirement_set.requirements))
        # `uv run` also installs a path source that only a dependency group lists, and the project itself.
        reached_names = {requirement.name for requirement in requirements}
        requirements += self._attach_sources(
            parse_requirement(name, str(project.path))
            for name, entry in list(self._sources.items())
            if name not in reached_names and self._provides_imported_package(entry)
        )
        excluded_names = {requirement.name for requirement in requirements if requirement.source}.union(self._sources)
        has_index = get_nested_value(project.document, "tool", "uv", "index")
        return replace(
            requirement_set,
            requirements=tuple(dict.fromkeys(requirements)),
            ignored_options=(*requirement_set.ignored_options, *[f"tool.uv.index ({project.path})"] * bool(has_index)),
            resolver_inputs=ResolverInputs(excluded_names=tuple(sorted(excluded_names))),
        )

    def _name_path_requirement(self, requirement: Requirement) -> Requirement:
        """Replace a relative path by the name of the source at that path. `uv export` writes such a path."""
        if requirement.name or not requirement.url.startswith("."):
            return requirement
        path = os.path.realpath(self._project.directory / requirement.url)
        name = next((name for name, entry in self._sources.items() if entry.path == path), None)
        if not (name and Path(path).is_relative_to(self._root)):
            return requirement
        named_requirement = parse_requirement(f"{name}[{','.join(requirement.extras)}]", requirement.origin)
        return replace(named_requirement, is_shared=requirement.is_shared)

    def _attach_sources(self, declared_requirements: Iterable[Requirement]) -> list[Requirement]:
        requirements = []
        # Each item has the markers of the requirements that lead to it.
        pending_items = deque((requirement, frozenset[str]()) for requirement in declared_requirements)
        visited_items = set()
        while pending_items:
            requirement, markers = item = pending_items.popleft()
            if item in visited_items:
                continue
            visited_items.add(item)
            if len(visited_items) > 2 * MAX_REQUIREMENTS:
                raise SetupFailure(f"The path sources of {self._project.path} have too many requirements.")
            restricted_requirement = add_markers(requirement, markers)
            entry = self._sources.get(requirement.name)
            if requirement.name == "toolrun" and not self._is_imported(restricted_requirement):
                requirements.append(replace(restricted_requirement, source=SkippedSource()))
            elif entry is None:
                requirements.append(restricted_requirement)
            elif not (entry.path and Path(entry.path).is_relative_to(self._root) and os.path.exists(entry.path)):
                requirements.append(self._skip_source(restricted_requirement, entry))
            else:
                attached_requirement, dependencies = self._attach_path(restricted_requirement, entry)
                requirements.append(attached_requirement)
                nested_markers = markers.union(filter(None, [split_marker(requirement)[1]]))
                pending_items += (
                    (replace(dependency, is_shared=requirement.is_shared), nested_markers)
                    for dependency in dependencies
                )
        return requirements

    def _attach_path(self, requirement: Requirement, entry: SourceEntry) -> tuple[Requirement, Sequence[Requirement]]:
        """Return `requirement` with its source, and the dependencies that its wheel's metadata cannot supply."""
        try:
            if not os.path.isdir(entry.path):
                return self._attach_archive(requirement, entry), ()
            member = read_project(Path(entry.path), self._root)
            self._add_sources(member, takes_precedence=False)
            dependencies = self._read_dependencies(member, requirement.extras)
            if not entry.package or member.uv_table.package is False:
                return replace(requirement, source=SkippedSource()), dependencies
            return self._attach_directory(requirement, member), [
                item for item in dependencies if item.name in self._sources or item.name == "toolrun"
            ]
        except SetupFailure as failure:
            description = f"a path that cannot be used ({str(failure).removesuffix('.')})"
            return self._build_skipped_requirement(requirement, description, entry.path), ()

    def _add_sources(self, project: Project, *, takes_precedence: bool) -> None:
        for name, entry in project.list_sources().items():
            if name not in self._sources or (takes_precedence and not entry.workspace):
                self._sources[name] = entry

    def _add_file_urls(self, requirements: Iterable[Requirement], project: Project) -> None:
        """Treat `name @ file:///...` in pyproject.toml, which `poetry add PATH` writes, as a source."""
        for requirement in requirements:
            is_in_pyproject = project.name and requirement.origin.startswith(str(project.path))
            if is_in_pyproject and requirement.name and requirement.url.startswith("file:///"):
                path = resolve_source_path(project.directory, unquote(urlsplit(requirement.url).path), project.path)
                self._sources.setdefault(requirement.name, SourceEntry(path))

    def _read_dependencies(self, member: Project, extras: tuple[str, ...]) -> tuple[Requirement, ...]:
        # If only the build can compute the dependencies, those that have a source are still excluded from the index.
        with suppress(SetupFailure):
            if requirement_set := ManifestReader(self._root).read_pyproject(member.path, extras):
                self._add_file_urls(requirement_set.requirements, member)
                return requirement_set.requirements
        return ()

    def _attach_directory(self, requirement: Requirement, member: Project) -> Requirement:
        # `hashlib` is slow to import, and most projects have no path source.
        from toolrun_runtimes.environments.path_sources import snapshot_directory

        build_requirements = get_nested_value(member.document, "build-system", "requires")
        for text in build_requirements if isinstance(build_requirements, list) else ():
            name = parse_requirement(str(text), str(member.path)).name
            if name in self._sources:
                description = f"a directory whose build requires the source of {name}"
                return self._build_skipped_requirement(requirement, description, "WHEEL")
        if requirement.name not in self._snapshots:
            self._snapshots[requirement.name] = snapshot_directory(member, self._root)
        return replace(requirement, url=str(member.directory), source=self._snapshots[requirement.name])

    def _attach_archive(self, requirement: Requirement, entry: SourceEntry) -> Requirement:
        from toolrun_runtimes.environments.path_sources import ARCHIVE_SUFFIXES, snapshot_archive

        path = Path(entry.path)
        if not path.name.endswith(ARCHIVE_SUFFIXES) or (
            normalize_package_name(path.name.partition("-")[0]) != requirement.name
        ):
            description = "a file that is not named as its wheel or source distribution"
            return self._build_skipped_requirement(requirement, description, entry.path)
        return replace(requirement, url=entry.path, source=snapshot_archive(path))

    def _skip_source(self, requirement: Requirement, entry: SourceEntry) -> Requirement:
        if entry.path and os.path.exists(entry.path):
            description, location = "a path outside the project root", Path(entry.path).as_uri()
        elif entry.path or entry.workspace:
            description, location = "a path or workspace member that does not exist", "PATH"
        elif entry.git or entry.url:
            description, location = ("a git repository", "git+URL") if entry.git else ("a URL", "URL")
        else:
            description = "the project's own index (add it to UV_INDEX)"
            return self._build_skipped_requirement(requirement, description, split_marker(requirement)[0])
        extras = f"[{','.join(requirement.extras)}]" * bool(requirement.extras)
        return self._build_skipped_requirement(requirement, description, f"{requirement.name}{extras} @ {location}")

    def _build_skipped_requirement(self, requirement: Requirement, description: str, suggestion: str) -> Requirement:
        if not evaluate_marker(split_marker(requirement)[1]):
            return replace(requirement, source=SkippedSource())
        return replace(requirement, source=SkippedSource(description, suggestion, self._is_imported(requirement)))

    def _is_imported(self, requirement: Requirement) -> bool:
        """Return whether the tool cannot run without `requirement`."""
        return is_package_required(requirement.name, self._library_importers)

    def _provides_imported_package(self, entry: SourceEntry) -> bool:
        return bool(entry.path) and any(
            os.path.exists(f"{entry.path}/{parent}/{module_name}/__init__.py")
            for module_name in self._library_importers or ()
            for parent in _PACKAGE_PARENT_DIRECTORIES
            if Path(entry.path).is_relative_to(self._root)
        )


def _add_resolver_inputs(
    requirement_set: RequirementSet, workspace_root: Project, lock_paths: list[Path], root: Path
) -> RequirementSet:
    """Add the first of `lock_paths` that exists, and the version settings in `[tool.uv]` of `workspace_root`."""

    def parse_setting(values: Iterable[object]) -> list[Requirement]:
        requirements = (parse_requirement(text, str(workspace_root.path)) for text in values if isinstance(text, str))
        return [requirement for requirement in requirements if not requirement.url]

    lock_files = []
    if path := next(filter(os.path.lexists, lock_paths), None):
        real_path = resolve_project_file(path, root if path.is_relative_to(root) else path.parent, (path.suffix,))
        content = read_regular_file(real_path, MAX_LOCK_FILE_BYTES)
        lock_files.append(LockFile(str(path), content, requirement_set.requirements))
    table = workspace_root.uv_table
    resolver_inputs = ResolverInputs(
        tuple(lock_files),
        tuple(parse_setting(table.constraint_dependencies)),
        tuple(parse_setting(table.override_dependencies)),
        (
            *requirement_set.resolver_inputs.excluded_names,
            *(requirement.name for requirement in parse_setting(table.exclude_dependencies)),
        ),
    )
    return replace(requirement_set, resolver_inputs=resolver_inputs)
