"""The `ToolGroup` of source file tools. It always describes the code as it was scanned."""

import os
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, override

import msgspec

from toolrun_runtimes.base import ExportedCode, ToolGroup
from toolrun_runtimes.environments import RequirementSet, prepare_environment, read_declared_requirements
from toolrun_runtimes.environments.project_python import read_python_preference
from toolrun_runtimes.environments.requirements import merge_requirement_sets
from toolrun_runtimes.environments.tool_context import ToolContext
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions, get_validator_directory
from toolrun_runtimes.source_files.ast_parsing import read_source
from toolrun_runtimes.source_files.import_graph import ModuleNames, assign_module_names, is_package
from toolrun_runtimes.source_files.listed_packages import find_listed_packages, list_module_paths
from toolrun_runtimes.source_files.project_package import find_framework_requirements, find_library_importers
from toolrun_worker.protocol.declarations import ToolDeclaration
from toolrun_worker.protocol.load_specs import ModulesSpec

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.grouper import ToolGrouper
    from toolrun_runtimes.source_files.tool import SourceFileTool


class SourceFileToolGroup(ToolGroup):
    """Source file tools that share a worker, with the project modules that they import.

    An *annotation module* is a project module that is reachable only through `TYPE_CHECKING` imports. The worker can
    read those too, unless `includes_annotation_modules` is false. They add no requirement, and they are an input of
    `compute_grant_hash` but not of `compute_content_hash`. The modules of a package that the tools list count as
    imported, unless `includes_listed_modules` is false.
    """

    def __init__(
        self,
        grouper: ToolGrouper,
        members: list[SourceFileTool],
        includes_annotation_modules: bool = True,
        includes_listed_modules: bool = True,
    ) -> None:
        self._grouper = grouper
        self._import_graph = import_graph = grouper.import_graph
        self.members = sorted(members, key=lambda tool: (tool.path, tool.candidate.line))
        self._tool_paths = list(dict.fromkeys(tool.path for tool in self.members))
        # The modules that the tools import at run time.
        self._runtime_module_paths = self._imported_module_paths = import_graph.compute_import_closure(self._tool_paths)
        self._listings = (
            find_listed_packages(import_graph, self._imported_module_paths) if includes_listed_modules else {}
        )
        entry_paths = [*self._tool_paths, *list_module_paths(self._listings)]
        if self._listings:
            self._runtime_module_paths = import_graph.compute_import_closure(entry_paths)
        # The same list object, unless `TYPE_CHECKING` imports are followed.
        self._worker_module_paths = self._runtime_module_paths
        if includes_annotation_modules and any(
            import_graph.get_module(path).scan_result.type_checking_imports for path in self._runtime_module_paths
        ):
            self._worker_module_paths = import_graph.type_checking_view.compute_import_closure(entry_paths)
        self.tool_names = tuple(tool.name for tool in self.members)
        self.state_descriptions = ()
        self.location = self._tool_paths[0]
        # `hash` suffices, because the key is compared only within this process. A `bytes` object caches its hash, so
        # a large file is hashed only once.
        sources = tuple((path, import_graph.get_module(path).source) for path in self._worker_module_paths)
        self.key = f"source_files:{self.location}:{hash((import_graph.root, self.tool_names, sources)):x}"

    def get_requirements(self, is_launch: bool = False) -> RequirementSet:
        """Return the requirements declared by the tool files, their project and any Open WebUI docstring.

        From the second call with `is_launch` until `release_snapshot`, all groups of these files return the result of
        the first. Replicas then get the same libraries, and a stored grant is checked against those.
        """
        if len(self._tool_paths) > 1:
            # A stored grant covers the requirements of a tool scope group, so the union must not add any.
            subgroups = {
                tuple(group._tool_paths): group
                for group in (self._grouper.get_group(tool, False) for tool in self.members)
            }
            if len(subgroups) > 1:
                return merge_requirement_sets([group.get_requirements(is_launch) for group in subgroups.values()])
        snapshot_key = (tuple(self._tool_paths), self._runtime_module_names.imports_third_party)
        snapshot, is_replicated = self._grouper.requirement_snapshots.get(snapshot_key, (None, False))
        if snapshot is not None and (is_launch or is_replicated):
            self._grouper.requirement_snapshots[snapshot_key] = snapshot, True
            return snapshot
        requirements = read_declared_requirements(
            self._real_tool_paths,
            Path(self._import_graph.root),
            self._runtime_module_names.imports_third_party,
            find_library_importers(self._import_graph, self._imported_module_paths),
        )
        for path in self._tool_paths:
            if docstring_requirements := self._import_graph.get_module(path).scan_result.requirements:
                # Imported on demand, because requirement parsing is slow to import.
                from toolrun_runtimes.environments.manifests import parse_project_table

                requirements = merge_requirement_sets(
                    [requirements, parse_project_table({"dependencies": list(docstring_requirements)}, "", Path(path))]
                )
        if is_launch:
            self._grouper.requirement_snapshots[snapshot_key] = requirements, False
        return requirements

    @override
    def release_snapshot(self) -> None:
        for key in list(self._grouper.requirement_snapshots):
            if not set(key[0]).isdisjoint(self._tool_paths):
                self._grouper.requirement_snapshots.pop(key, None)

    def build_load_spec(self) -> ModulesSpec:
        """Return the spec from which a worker loads the group's modules and tools."""
        module_names = self._worker_module_names
        modules = {name: self._import_graph.get_module(path) for path, name in module_names.names_by_path.items()}
        # Each readable path slows worker startup, so the validator is added only if a tool can declare a schema.
        may_declare_schema = self._runtime_module_names.imports_third_party or any(
            b"args_schema" in module.source for module in modules.values()
        )
        return ModulesSpec(
            tool_locators={
                tool.name: tool.build_locator(module_names.names_by_path[tool.path]) for tool in self.members
            },
            module_paths=self._get_real_paths(module_names),
            package_directories={
                name: os.path.dirname(path) for path, name in module_names.names_by_path.items() if is_package(path)
            },
            validator_directory=get_validator_directory() if may_declare_schema else "",
            aliases=module_names.aliases,
            fallback_aliases=tuple(module_names.fallback_names),
            package_listings={module_names.names_by_path[path]: listing for path, listing in self._listings.items()},
            distributions=self._read_distributions(),
            blocked_modules={
                name: module.error_message
                for name, module in modules.items()
                if module.error_message and not module.real_path
            },
            module_sources={name: module.source for name, module in modules.items() if module.real_path},
        )

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        load_spec = self.build_load_spec()
        requirements = self.get_requirements(is_launch=True)
        interpreter, venv = prepare_environment(requirements, options, self._build_tool_context())
        return LaunchSpec(load_spec, load_spec.get_readable_paths(), interpreter, venv)

    @override
    def compute_content_hash(self) -> str:
        return self._hash_files(self._get_real_paths(self._runtime_module_names))

    @override
    def read_host_declaration(self, tool_name: str) -> ToolDeclaration:
        # Only a model's call needs this module.
        from toolrun_runtimes.source_files.deferred_approvals import find_deferred_approvals

        tool = self.members[self.tool_names.index(tool_name)]
        names = find_deferred_approvals(self._import_graph.get_module(tool.path).source)
        tool_names = (tool_name, tool.candidate.method or tool.candidate.attribute, *tool.candidate.aliases)
        return ToolDeclaration(needs_approval=not names.isdisjoint(tool_names))

    @override
    def get_requirement_strings(self) -> list[str]:
        return [requirement.pep508_string for requirement in self.get_requirements().requirements]

    @override
    def compute_grant_hash(self) -> str:
        return self._hash_with_annotation_modules() or self.compute_content_hash()

    @override
    def get_tool_scope_groups(self) -> list[ToolGroup]:
        return list(dict.fromkeys(self._grouper.get_group(tool, group_by_file=False) for tool in self.members))

    @override
    def split_by_key(self, get_key: Callable[[ToolGroup], Hashable]) -> list[ToolGroup]:
        return self._grouper.split_group(self, get_key)

    @override
    def get_tool_locations(self) -> dict[str, str]:
        return {tool.name: tool.path for tool in self.members}

    @override
    def select_tools(self, tool_names: Collection[str]) -> ToolGroup:
        return self._grouper.create_group([tool for tool in self.members if tool.name in tool_names])

    @override
    def is_outdated(self) -> bool:
        """A file that is missing or empty does not count, because an editor may be saving it."""
        for module in map(self._import_graph.get_module, self._worker_module_paths):
            with suppress(SetupFailure):
                if module.real_path and read_source(module.real_path) not in (module.source, b""):
                    return True
        return False

    @override
    def get_fallback_groups(self) -> list[ToolGroup]:
        """A grant whose hash omits the listed or annotation modules stays valid, for a worker that cannot read them."""
        if self._listings:
            group = SourceFileToolGroup(self._grouper, self.members, includes_listed_modules=False)
            return [group, *group.get_fallback_groups()]
        return [] if self._worker_module_paths is self._runtime_module_paths else [self._exclude_annotation_modules()]

    @override
    def export_code(self) -> ExportedCode:
        load_spec = self.build_load_spec()
        return ExportedCode(
            partial(_build_exported_launch_spec, load_spec, self.get_requirements(), self._build_tool_context()),
            file_paths=tuple(load_spec.module_paths.values()),
        )

    def _read_distributions(self) -> dict[str, dict[str, str]]:
        """Return the metadata of the tools' own project, unless neither their code nor a library can read it."""
        sources = [self._import_graph.get_module(path).source for path in self._runtime_module_paths]
        if not (self._runtime_module_names.imports_third_party or any(b"metadata" in source for source in sources)):
            return {}
        from toolrun_runtimes.environments.project_metadata import read_project_metadata

        directories = set(map(os.path.dirname, self._runtime_module_paths))
        has_entry_points = any(b"entry_points" in source for source in sources)
        return read_project_metadata(directories, self._import_graph.root, has_entry_points)

    def _build_tool_context(self) -> ToolContext:
        graph, module_paths = self._import_graph, self._runtime_module_paths
        return ToolContext(
            read_python_preference(self._real_tool_paths, Path(graph.root)),
            find_library_importers(graph, self._imported_module_paths),
            find_framework_requirements(graph, module_paths),
        )

    def _hash_with_annotation_modules(self) -> str | None:
        """Return the content hash with the annotation modules included, or None if there are none."""
        real_paths = self._get_real_paths(self._worker_module_names)
        has_same_files = {*real_paths.values()} == {*self._get_real_paths(self._runtime_module_names).values()}
        return None if has_same_files else self._hash_files(real_paths)

    def _exclude_annotation_modules(self) -> SourceFileToolGroup:
        return SourceFileToolGroup(
            self._grouper, self.members, includes_annotation_modules=False, includes_listed_modules=False
        )

    def _hash_files(self, paths_by_module_name: dict[str, str]) -> str:
        # `hashlib` loads OpenSSL, which a call without a stored grant does not need.
        from hashlib import sha256

        # A worker loads the scanned content, even if the files have changed since.
        modules = map(self._import_graph.get_module, self._worker_module_paths)
        sources_by_path = {module.real_path: module.source for module in modules}
        sources = sorted((ascii(name), sources_by_path[path]) for name, path in paths_by_module_name.items())
        return sha256(msgspec.msgpack.encode([str(self.get_requirements()), sources])).hexdigest()

    @property
    def _real_tool_paths(self) -> list[Path]:
        return [Path(os.path.realpath(path)) for path in self._tool_paths]

    @cached_property
    def _runtime_module_names(self) -> ModuleNames:
        return assign_module_names(self._import_graph, self._runtime_module_paths)

    @cached_property
    def _worker_module_names(self) -> ModuleNames:
        if self._worker_module_paths is not self._runtime_module_paths:
            # If an annotation module's name is ambiguous, the worker reports the annotations that need it.
            with suppress(SetupFailure):
                return assign_module_names(self._import_graph.type_checking_view, self._worker_module_paths)
        return self._runtime_module_names

    def _get_real_paths(self, module_names: ModuleNames) -> dict[str, str]:
        """Map the name of each module that has a readable file to the real path of that file."""
        real_paths = {
            name: self._import_graph.get_module(path).real_path for path, name in module_names.names_by_path.items()
        }
        return {name: path for name, path in real_paths.items() if path}


def relocate_modules(load_spec: ModulesSpec, root_directory: str) -> ModulesSpec:
    """Return `load_spec` with its paths under `root_directory`, and with this machine's validator."""
    return msgspec.structs.replace(
        load_spec,
        module_paths={name: root_directory + path for name, path in load_spec.module_paths.items()},
        package_directories={name: root_directory + path for name, path in load_spec.package_directories.items()},
        validator_directory=load_spec.validator_directory and get_validator_directory(),
    )


def _build_exported_launch_spec(
    load_spec: ModulesSpec,
    requirements: RequirementSet,
    context: ToolContext,
    root_directory: str,
    options: SetupOptions,
) -> LaunchSpec:
    load_spec = relocate_modules(load_spec, root_directory)
    interpreter, venv = prepare_environment(requirements, options, context)
    return LaunchSpec(load_spec, load_spec.get_readable_paths(), interpreter, venv)
