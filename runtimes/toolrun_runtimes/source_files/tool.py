"""The `ToolDefinition` of a tool in a source file, and the set of tool files under one project root.

Listing needs only this module and a scan. Grouping, signatures and environments are slow to import, so the methods
that need them import them on demand.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, override

from msgspec.structs import replace

from toolrun_runtimes.base import ToolDefinition, ToolGroup
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import Import
from toolrun_runtimes.source_files.candidates import ToolCandidate, is_prebuilt_tool_class
from toolrun_runtimes.source_files.import_graph import ImportGraph, SourceModule
from toolrun_runtimes.source_files.scanner import Reexport, ScanResult, scan_source
from toolrun_worker.protocol.load_specs import ToolLocator

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.grouper import ToolGrouper
    from toolrun_runtimes.source_files.signatures import StaticSignature

_MAX_REEXPORT_DEPTH = 16


class SourceFileSet:
    """The tool files under `root`. Their tools may share state, directly or through other project modules."""

    def __init__(self, root: str, scanner: Callable[[bytes], ScanResult] = scan_source) -> None:
        self.import_graph = ImportGraph(root, scanner)
        self.exposed_tools: list[SourceFileTool] = []
        # Only the first item is used. Appending is atomic, so threads that race to create it need no lock.
        self._groupers: list[ToolGrouper] = []

    def find_tools(self, path: str, source: str) -> list[SourceFileTool]:
        """Return the tools that the file `path` defines or re-exports. `source` is their `ToolDefinition.source`.

        Raise `SetupFailure` if the file cannot be read or parsed.
        """
        module = self.import_graph.get_module(path)
        if module.error_message:
            raise SetupFailure(module.error_message)
        tools = [
            SourceFileTool(self, path, candidate, source, path, candidate) for candidate in module.scan_result.tools
        ]
        includes_unmarked = not tools and not module.scan_result.has_explicit_tools
        for reexport in module.scan_result.reexports:
            tools += self._find_reexported_tools(path, reexport, includes_unmarked, source)
        return tools

    def find_broken_reexports(self, path: str) -> Iterator[tuple[str, SourceModule]]:
        """Yield each name (or `*`) that `path` imports from a project module that failed to scan, with the module."""
        for reexport in self.import_graph.get_module(path).scan_result.reexports:
            definition = self._find_definition(path, reexport.statement)
            if definition and (module := self.import_graph.get_module(definition[0])).error_message:
                yield reexport.statement.bound_name, module

    def get_group(self, tool: SourceFileTool, group_by_file: bool) -> ToolGroup:
        """Return the group of `tool`, which must be in `exposed_tools`."""
        if not self._groupers:
            from toolrun_runtimes.source_files.grouper import ToolGrouper

            self._groupers.append(ToolGrouper(self.import_graph, self.exposed_tools))
        return self._groupers[0].get_group(tool, group_by_file)

    def _find_reexported_tools(
        self, path: str, reexport: Reexport, includes_unmarked: bool, source: str
    ) -> list[SourceFileTool]:
        """Return the tools that `reexport` exposes. An unmarked one must be listed, unless `includes_unmarked`."""
        statement = reexport.statement
        definition = self._find_definition(path, statement)
        if definition is None:
            name, is_class = statement.bound_name, is_prebuilt_tool_class(statement.qualified_name)
            candidate = ToolCandidate(name, name, reexport.line, kind="class" if is_class else "function")
            is_library = self.import_graph.resolve_imports(path)[statement] is None
            is_tool = reexport.is_listed and is_library and (is_class or name.islower())
            return [SourceFileTool(self, path, candidate, source, path, candidate)] if is_tool else []
        definition_path, member = definition
        scan_result = self.import_graph.get_module(definition_path).scan_result
        originals = [tool for tool in scan_result.tools if member in ("*", tool.attribute, *tool.aliases)]
        if not originals and reexport.is_listed and member in scan_result.candidates:
            originals = [scan_result.candidates[member]]
        tools = []
        for original in originals:
            attribute = original.attribute if member == "*" else statement.bound_name
            if reexport.is_listed or (attribute[0] != "_" and (includes_unmarked or original.is_marked)):
                name = original.name if original.is_marked else attribute
                candidate = replace(original, name=name, attribute=attribute, line=reexport.line, aliases=())
                tools.append(SourceFileTool(self, path, candidate, source, definition_path, original))
        return tools

    def _find_definition(self, path: str, statement: Import) -> tuple[str, str] | None:
        """Follow a `from` import to the project module that defines the name. Return its path and the name there."""
        for _ in range(_MAX_REEXPORT_DEPTH):
            resolved = self.import_graph.resolve_imports(path)[statement]
            if resolved is None or resolved.target_path is None or not statement.member:
                return None
            path, member = resolved.target_path, statement.member
            reexports = self.import_graph.get_module(path).scan_result.reexports
            next_imports = [
                reexport.statement for reexport in reexports if reexport.statement.bound_name == member != "*"
            ]
            if not next_imports:
                return path, member
            statement = next_imports[-1]
        return None


class SourceFileTool(ToolDefinition):
    """The tool `candidate`, which the file `path` exposes.

    For a re-export, `definition_path` and `original_candidate` identify its definition. Otherwise they equal `path`
    and `candidate`.
    """

    def __init__(
        self,
        file_set: SourceFileSet,
        path: str,
        candidate: ToolCandidate,
        source: str,
        definition_path: str,
        original_candidate: ToolCandidate,
    ) -> None:
        self.name = candidate.name
        self.source = source
        self.path = path
        self.candidate = candidate
        # Equal for a tool and for its re-exports under the same name.
        self.identity = (definition_path, original_candidate.line, original_candidate.name, candidate.name)
        self.is_reexport = definition_path != path
        # The module attributes that refer to the tool. A lookup accepts these names too.
        self.attribute_names = (
            (*candidate.aliases, candidate.attribute) if candidate.item is None and not candidate.method else ()
        )
        if candidate.kind == "class":
            self.class_name = (*self.attribute_names, candidate.name)[0]
        self._definition_path = definition_path
        self._file_set = file_set

    @property
    @override
    def description(self) -> str:  # type: ignore[override]
        return self.candidate.full_description

    @property
    def instance_state_description(self) -> str | None:
        """A description of the instance whose state the tool uses, or None if the tool is a function."""
        has_instance = self.candidate.kind == "class" or self.candidate.method
        return f"its `{self.candidate.attribute}` object" if has_instance else None

    def mark_exposed(self) -> None:
        """Include the tool in state analysis. Call this before the first `get_group` on any tool in the file set."""
        self._file_set.exposed_tools.append(self)

    def build_locator(self, module_name: str) -> ToolLocator:
        """Return the locator of the tool, for a worker that loads its file as `module_name`."""
        candidate = self.candidate
        return ToolLocator(
            module_name,
            candidate.attribute,
            candidate.item,
            candidate.method,
            wrapped_name=candidate.wrapped_name,
            description=candidate.description,
        )

    @override
    def get_summary(self) -> str:
        # Avoids `description`: dedenting entire docstrings would take a quarter of the time of a listing.
        return (self.candidate.description or self.candidate.docstring).strip().partition("\n")[0]

    @override
    def get_signature(self) -> StaticSignature | None:
        from toolrun_runtimes.source_files.signatures import build_static_signature

        return build_static_signature(
            self.candidate, self._file_set.import_graph.get_module(self._definition_path).source
        )

    @override
    def get_source_path(self) -> str:
        return self.path

    @override
    def get_requested_permissions(self) -> object:
        from toolrun_runtimes.environments import read_script_metadata

        tool_table = read_script_metadata(Path(self.path)).get("tool", {})
        table = tool_table.get("toolrun", {}) if isinstance(tool_table, dict) else tool_table
        # `workers` is a setting, not a permission.
        return {key: value for key, value in table.items() if key != "workers"} if isinstance(table, dict) else table

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self._file_set.get_group(self, group_by_file)
