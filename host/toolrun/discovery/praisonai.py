"""Finds the tools of installed PraisonAI packages by parsing their source files.

Function-level imports reduce start-up time: they run only if one of the packages is installed.
"""

# These are needed only for a name that no earlier source has.
__lazy_modules__ = ["toolrun_runtimes.host_functions.host_environment", "toolrun_runtimes.source_files.ast_parsing"]

import ast
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, override

from toolrun.discovery.sources import BaseSource
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.host_functions.host_environment import get_site_directories
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import SourceParseError, get_assignments, parse_source, read_source
from toolrun_worker.protocol.load_specs import ToolLocator

if TYPE_CHECKING:
    from toolrun_runtimes.host_functions.installed_modules import InstalledModuleGroup
    from toolrun_runtimes.source_files.candidates import CandidateCollector, ToolCandidate


class _InstalledPackageSource(BaseSource):
    """Base class of a source that reads the `tools` subpackage of the installed package `package_name`."""

    package_name: str

    def __init__(self) -> None:
        self._tools: dict[str, ToolDefinition] = {}
        self._problems: list[str] = []

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        return self._load_tools().get(name)

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return list(self._load_tools().values())

    @override
    def list_problems(self) -> list[str]:
        return self._problems

    @override
    def invalidate_cache(self, name: str | None) -> None:
        self._tools = {}

    def _load_tools(self) -> dict[str, ToolDefinition]:
        # An empty result is not cached, because the package may be installed while the process is running.
        if not self._tools:
            self._problems = []
            directories = (f"{site_directory}/{self.package_name}/tools" for site_directory in get_site_directories())
            if tools_directory := next(filter(os.path.isdir, directories), None):
                self._tools = {tool.name: tool for tool in self._read_tools(tools_directory)}
        return self._tools

    @abstractmethod
    def _read_tools(self, tools_directory: str) -> Iterator[ToolDefinition]: ...

    def _parse_file(self, path: str) -> tuple[bytes, ast.Module]:
        """Return the source code and its syntax tree. On failure, record a problem and return an empty module."""
        try:
            source_code = read_source(os.path.realpath(path))
            return source_code, parse_source(source_code)
        except (SetupFailure, SourceParseError) as error:
            self._problems.append(f"{self.name} cannot be read at {path}: {error}")
            return b"", parse_source(b"")

    def _scan_module(self, submodule_name: str, path: str) -> tuple[InstalledModuleGroup, bytes, CandidateCollector]:
        """Return a group that imports `submodule_name`, and the source code and tool candidates at `path`."""
        from toolrun_runtimes.host_functions.installed_modules import InstalledModuleGroup
        from toolrun_runtimes.source_files.candidates import CandidateCollector

        source_code, tree = self._parse_file(path)
        group = InstalledModuleGroup(f"{self.package_name}.{submodule_name}", path)
        return group, source_code, CandidateCollector(tree, source_code)


class PraisonAgentsSource(_InstalledPackageSource):
    """Provides the tools in `praisonaiagents.tools.TOOL_MAPPINGS`.

    The worker gets each tool as an attribute of `praisonaiagents.tools`, because that package constructs them.
    """

    name = package_name = "praisonaiagents"

    @override
    def _read_tools(self, tools_directory: str) -> Iterator[ToolDefinition]:
        for module_name, tool_names in self._read_tool_mappings(tools_directory).items():
            path_stem = os.path.join(tools_directory, *module_name.lstrip(".").split("."))
            path = f"{path_stem}/__init__.py" if os.path.isdir(path_stem) else f"{path_stem}.py"
            if not os.path.isfile(path):
                continue
            group, source_code, collector = self._scan_module("tools", path)
            methods = {
                name: method
                for class_node in collector.classes.values()
                for name, method in collector.collect_methods(class_node).items()
            }
            for name in tool_names:
                # Some names refer to a module or to a class that holds several tools. Those are not callable tools.
                if candidate := collector.by_attribute.get(name) or methods.get(name):
                    yield _build_definition(name, candidate, source_code, "builtin", group)

    def _read_tool_mappings(self, tools_directory: str) -> dict[str, list[str]]:
        """Return the tool names in `TOOL_MAPPINGS`, grouped by module name."""
        init_path = f"{tools_directory}/__init__.py"
        _, tree = self._parse_file(init_path)
        assignments = dict(assignment for statement in tree.body for assignment in get_assignments(statement))
        names_by_module: dict[str, list[str]] = {}
        try:
            for name, (module_name, _) in ast.literal_eval(assignments.get("TOOL_MAPPINGS") or "").items():
                names_by_module.setdefault(module_name, []).append(name)
        except SyntaxError, ValueError, TypeError:
            self._problems.append(f"{init_path} does not define TOOL_MAPPINGS as a literal, so its tools are skipped")
        return names_by_module


class PraisonToolsSource(_InstalledPackageSource):
    """Provides the public functions and tool classes of `praisonai_tools`. The first definition of a name is used."""

    name = "praisonai-tools"
    package_name = "praisonai_tools"

    @override
    def _read_tools(self, tools_directory: str) -> Iterator[ToolDefinition]:
        seen_names = set()
        stems = [name.removesuffix(".py") for name in sorted(os.listdir(tools_directory)) if name.endswith(".py")]
        module_names = [f"tools.{stem}" for stem in stems if stem[0] != "_" and stem not in ("base", "decorator")]
        for module_name in (*module_names, "n8n.n8n_workflow"):
            path = f"{os.path.dirname(tools_directory)}/{module_name.replace('.', '/')}.py"
            if not os.path.isfile(path):
                continue
            group, source_code, collector = self._scan_module(module_name, path)
            for name, candidate in collector.by_attribute.items():
                if not name.startswith("_") and name not in seen_names:
                    seen_names.add(name)
                    yield _build_definition(name, candidate, source_code, "external", group)


def _build_definition(
    name: str, candidate: ToolCandidate, source_code: bytes, label: str, group: InstalledModuleGroup
) -> ToolDefinition:
    from toolrun_runtimes.host_functions.installed_modules import InstalledTool

    locator = ToolLocator(group.module_name, name)
    return InstalledTool(name, label, group, locator, candidate.full_description, candidate, source_code)
