"""Decides which source file tools under one project root share a worker, and whether that worker may have replicas.

There are three levels. Each is a union of the previous one:

1. A *tool scope group* is the tools that can reach the same variable (`state_analysis`). A stored grant covers one.
2. A *file cluster* is all tools of the files that a tool scope group connects.
3. A *file scope group* also joins the clusters that have equal requirements and import a common stateful module.

Only the files that imports connect to the requested tool are analyzed.
"""

import ast
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from toolrun_runtimes.base import MAX_REPLICA_LIMIT, ToolGroup
from toolrun_runtimes.environments import RequirementSet, read_declared_requirements, read_script_metadata
from toolrun_runtimes.environments.project_python import read_python_preference
from toolrun_runtimes.graphs import find_connected_components, find_reachable_nodes
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import get_dotted_name, parse_source
from toolrun_runtimes.source_files.import_graph import ImportGraph, assign_module_names
from toolrun_runtimes.source_files.project_package import find_library_importers
from toolrun_runtimes.source_files.statelessness.proof import StatelessnessProver
from toolrun_runtimes.source_files.tool_group import SourceFileToolGroup

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.tool import SourceFileTool


class ToolGrouper:
    """Assigns each of `tools` to a `SourceFileToolGroup`, and caches the groups. Thread-safe."""

    def __init__(self, import_graph: ImportGraph, tools: list[SourceFileTool]) -> None:
        self.import_graph = import_graph
        # For the files of a launched group and whether they import a library: its requirements, and whether a replica
        # has used them.
        self.requirement_snapshots: dict[tuple[tuple[str, ...], bool], tuple[RequirementSet, bool]] = {}
        self._prover = StatelessnessProver(import_graph)
        self._lock = threading.RLock()
        self._tools_by_path: dict[str, list[SourceFileTool]] = defaultdict(list)
        for tool in tools:
            self._tools_by_path[tool.path].append(tool)
        # The undirected import graph. An empty module, such as a blank `__init__.py`, does not connect its importers.
        self._neighbors: dict[str, list[str]] = defaultdict(list)
        for path in import_graph.compute_import_closure(self._tools_by_path):
            for dependency in import_graph.get_direct_dependencies(path):
                if not import_graph.get_module(dependency).scan_result.is_empty:
                    self._neighbors[path].append(dependency)
                    self._neighbors[dependency].append(path)
        # For each analyzed tool: the tools that share its state, and the descriptions of that state.
        self._shared_state: dict[SourceFileTool, tuple[list[SourceFileTool], tuple[str, ...]]] = {}
        self._file_scope_paths: dict[str, list[str]] = {}
        self._requested_worker_counts: dict[str, int | None] = {}
        self._groups: dict[tuple[SourceFileTool, bool], SourceFileToolGroup] = {}

    def get_group(self, tool: SourceFileTool, group_by_file: bool) -> SourceFileToolGroup:
        """Return the file scope group of `tool` if `group_by_file` is true, else its tool scope group."""
        with self._lock:
            if (tool, group_by_file) not in self._groups:
                if group_by_file:
                    members = self._list_tools(self._get_file_scope_paths(tool.path))
                else:
                    members = self._get_shared_state(tool)[0]
                group = self.create_group(members)
                self._groups.update({(member, group_by_file): group for member in members})
            return self._groups[tool, group_by_file]

    def split_group(self, group: SourceFileToolGroup, get_key: Callable[[ToolGroup], Hashable]) -> list[ToolGroup]:
        """Implement `ToolGroup.split_by_key`. Parts get an `unsplit_group` only if they divide a file cluster."""
        keys = {name: get_key(subgroup) for subgroup in group.get_tool_scope_groups() for name in subgroup.tool_names}
        members = [tool for tool in group.members if keys[tool.name] is not None]
        parts: list[ToolGroup] = []
        with self._lock:
            for related_tools in find_connected_components(
                members, lambda tool: (("key", keys[tool.name]), tool.path, id(self._get_shared_state(tool)[0]))
            ):
                unsplit_group = group if related_tools == group.members else self.create_group(related_tools)
                partition = find_connected_components(related_tools, lambda tool: [keys[tool.name]])
                if len(partition) == 1:
                    parts.append(unsplit_group)
                else:
                    parts += (self.create_group(tools).mark_as_part_of(unsplit_group) for tools in partition)
        return parts

    def create_group(self, members: list[SourceFileTool]) -> SourceFileToolGroup:
        """Return a new group of `members`, with its state and its replica limit."""
        paths = sorted({tool.path for tool in members})
        group = SourceFileToolGroup(self, members)
        group.proof_failure = self._find_proof_failure(paths)
        if group.proof_failure:
            # The tools of a group share one tuple, so `id` removes duplicates without comparing items.
            states = {id(state): state for _, state in map(self._get_shared_state, members)}
            group.state_descriptions = tuple(sorted({item for state in states.values() for item in state}))
        default_limit = 1 if group.proof_failure else MAX_REPLICA_LIMIT
        group.replica_limit = min(self._get_requested_worker_count(path) or default_limit for path in paths)
        return group

    def _find_proof_failure(self, paths: list[str]) -> str | None:
        return self._prover.find_failure(paths) or next(
            (
                self._prover.format_failure(tool.path, tool.candidate.line, f"keeps {description}")
                for tool in self._list_tools(paths)
                if (description := tool.instance_state_description)
            ),
            None,
        )

    def _get_requested_worker_count(self, path: str) -> int | None:
        """Return `workers` from the file's `[tool.toolrun]` table, or None. Raise `SetupFailure` if it is invalid."""
        if path not in self._requested_worker_counts:
            value: object = None
            if b"workers" in self.import_graph.get_module(path).source:
                value = read_script_metadata(Path(path))
                for key in ("tool", "toolrun", "workers"):
                    value = value.get(key) if isinstance(value, dict) else None
            if value is not None and not (type(value) is int and 1 <= value <= MAX_REPLICA_LIMIT):
                raise SetupFailure(
                    f"{path}: `workers` in `[tool.toolrun]` must be an integer from 1 to {MAX_REPLICA_LIMIT}, not "
                    f"{value!a:.40}. Only the caller can allow more, with `Policy(workers=...)`."
                )
            self._requested_worker_counts[path] = value
        return self._requested_worker_counts[path]

    def _list_tools(self, paths: Iterable[str]) -> list[SourceFileTool]:
        return [tool for path in paths for tool in self._tools_by_path.get(path, ())]

    def _find_connected_paths(self, start_path: str) -> list[str]:
        return sorted(find_reachable_nodes([start_path], self._neighbors.__getitem__))

    def _get_shared_state(self, tool: SourceFileTool) -> tuple[list[SourceFileTool], tuple[str, ...]]:
        if tool not in self._shared_state:
            # Imported on demand, because a stateless file on its own does not need it.
            from toolrun_runtimes.source_files.state_analysis import StateGraph

            connected_paths = self._find_connected_paths(tool.path)
            peers = self._list_tools(connected_paths)
            state_graph = StateGraph(self.import_graph, self.import_graph.compute_import_closure(connected_paths))
            groups = state_graph.compute_groups(
                {(peer.path, peer.candidate.attribute): peer.instance_state_description for peer in peers}
            )
            members_by_group_id: dict[Hashable, list[SourceFileTool]] = defaultdict(list)
            for peer in peers:
                group_id, descriptions = groups.get((peer.path, peer.candidate.attribute), (peer, ()))
                members_by_group_id[group_id].append(peer)
                self._shared_state[peer] = (members_by_group_id[group_id], descriptions)
        return self._shared_state[tool]

    def _get_file_scope_paths(self, start_path: str) -> list[str]:
        if start_path not in self._file_scope_paths:
            paths = [path for path in self._find_connected_paths(start_path) if path in self._tools_by_path]
            for component in self._group_files(paths) if len(paths) > 1 else [paths]:
                self._file_scope_paths.update(dict.fromkeys(component, component))
        return self._file_scope_paths[start_path]

    def _group_files(self, paths: list[str]) -> list[list[str]]:
        """Partition the tool files `paths` into file scope groups."""
        graph = self.import_graph
        imports_third_party = bool(find_library_importers(graph, graph.compute_import_closure(paths)))

        def list_state_keys(path: str) -> list[Hashable]:
            return [id(self._get_shared_state(tool)[0]) for tool in self._tools_by_path[path]]

        def list_module_keys(path: str) -> list[Hashable]:
            module_paths, files, root = graph.compute_import_closure([path]), [Path(path).resolve()], Path(graph.root)
            if shared_paths.isdisjoint(module_paths):
                return []
            try:
                # A file that imports no library still counts as having the requirements of its project.
                importers = find_library_importers(graph, module_paths)
                requirements = str(read_declared_requirements(files, root, imports_third_party, importers))
                preference = read_python_preference(files, root)
            except SetupFailure:
                return []
            requirements_key = (requirements, preference, graph.get_module(path).scan_result.requirements)
            return [(requirements_key, module_path) for module_path in module_paths if module_path in shared_paths]

        shared_paths = self._find_stateful_common_modules(paths)
        components = []
        for component in find_connected_components(paths, lambda path: list_state_keys(path) + list_module_keys(path)):
            with suppress(SetupFailure):
                # One worker cannot load files for which one import name refers to different modules.
                assign_module_names(graph, graph.compute_import_closure(component))
                components.append(component)
                continue
            components += find_connected_components(component, list_state_keys)
        return components

    def _find_stateful_common_modules(self, paths: list[str]) -> set[str]:
        """Return the modules that several of the files `paths` load, and that may hold state."""
        importers: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for module_path in self.import_graph.compute_import_closure([path]):
                importers[module_path].append(path)
        return {
            module_path
            for module_path, importer_paths in importers.items()
            if len(importer_paths) > 1
            and (
                self._prover.find_failure([module_path])
                or (self._defines_class(module_path) and any(map(self._may_modify_imported_class, importer_paths)))
            )
        }

    def _defines_class(self, path: str) -> bool:
        return any(
            isinstance(node, ast.ClassDef) for node in ast.walk(parse_source(self.import_graph.get_module(path).source))
        )

    def _may_modify_imported_class(self, path: str) -> bool:
        """Return whether the file assigns an attribute of an unknown object, which `state_analysis` cannot trace."""
        return bool(self._prover.find_failure([path])) and any(
            get_dotted_name(node.value) != "self" and not isinstance(node.ctx, ast.Load)
            if isinstance(node, ast.Attribute)
            else isinstance(node, ast.Name) and node.id in ("setattr", "delattr")
            for node in ast.walk(parse_source(self.import_graph.get_module(path).source))
        )
