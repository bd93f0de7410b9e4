"""Tools and tool sources that installed plugins declare as entry points.

The host reads a plugin's metadata and parses its source code. Only a worker imports the plugin.
Function-level imports reduce start-up time: most environments have no plugins.
"""

# These are needed only for a name that no earlier source has.
__lazy_modules__ = [
    "toolrun_runtimes.host_functions.host_environment",
    "toolrun_runtimes.source_files.ast_parsing",
    "toolrun_worker.loaders.entry_point_source",
]

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, override

from toolrun.discovery.sources import (
    BaseSource,
    ResolverCallbacks,
    SourceLookupError,
    StaticSource,
    ToolSource,
    adapt_source,
)
from toolrun.errors import ToolrunError
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.host_functions.host_environment import get_site_directories
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import SourceParseError, read_source
from toolrun_worker.loaders.entry_point_source import create_tool_source
from toolrun_worker.protocol.load_specs import ToolLocator

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from toolrun.resolver.tool_resolver import ToolResolver
    from toolrun_runtimes.source_files.candidates import ToolCandidate

_TOOL_ENTRY_POINT_GROUPS = ("praisonai.tools", "praisonaiagents.tools")
_SOURCE_ENTRY_POINT_GROUP = "praisonai.tool_sources"


class ToolSourceRegistry:
    """Additional tool sources, for `ToolResolver(source_registry=...)`.

    The resolver searches its default sources first, then the sources registered here, then those of installed plugins.

    Args:
        discover_entry_points: Whether to include the sources that installed plugins declare in the entry point group
            `praisonai.tool_sources`.
    """

    def __init__(self, *, discover_entry_points: bool = True) -> None:
        self._discover_entry_points = discover_entry_points
        self._registered_sources: dict[str, ToolSource | Callable[[], ToolSource]] = {}

    def register(self, name: str, source: ToolSource | Callable[[], ToolSource]) -> None:
        """Add a source. Resolvers that already exist are not affected.

        Args:
            name: The registration key. Registering the same name again replaces the source.
            source: A `ToolSource`, or a class or factory function that creates one without arguments.
        """
        self._registered_sources[name] = source

    def create_sources(self) -> list[BaseSource]:
        """Create the sources for one resolver, calling each registered class or factory.

        Returns:
            The sources in search order.
        """
        sources = [adapt_source(create_tool_source(source)) for source in self._registered_sources.values()]
        return [*sources, EntryPointLookupSource()] if self._discover_entry_points else sources


class EntryPointToolSource(BaseSource):
    """Provides one tool for each entry point in `_TOOL_ENTRY_POINT_GROUPS`. The first with a given name is used."""

    name = "core-registry"

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        return self._tools.get(name)

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return list(self._tools.values())

    @override
    def invalidate_cache(self, name: str | None) -> None:
        vars(self).pop("_tools", None)

    @cached_property
    def _tools(self) -> dict[str, ToolDefinition]:
        from toolrun_runtimes.host_functions.installed_modules import InstalledModuleGroup, InstalledTool

        tools: dict[str, ToolDefinition] = {}
        groups_by_module: dict[str, InstalledModuleGroup] = {}
        for entry_point, metadata_directory in _find_entry_points(*_TOOL_ENTRY_POINT_GROUPS):
            name, module_name = entry_point.name, entry_point.module
            if name not in tools:
                group = groups_by_module.setdefault(module_name, InstalledModuleGroup(module_name, metadata_directory))
                locator = ToolLocator(module_name, entry_point.attr or "")
                tools[name] = InstalledTool(name, "registered", group, locator, *_scan_entry_point(entry_point))
        return tools


class EntryPointLookupSource(BaseSource):
    """Provides the tools of plugins that implement `ToolSource`.

    Each plugin's `lookup` runs in a sandboxed worker. These tools can be found by name, but not listed.
    """

    name = "plugin-sources"

    def __init__(self) -> None:
        self._lookup_results: dict[str, ToolDefinition | None] = {}
        # For each plugin: its entry point, its metadata directory, and the resolver that runs its `lookup`.
        self._plugins: list[tuple[EntryPoint, str, ToolResolver]] | None = None

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        if name not in self._lookup_results:
            self._lookup_results[name] = self._query_plugins(name)
        return self._lookup_results[name]

    @override
    def invalidate_cache(self, name: str | None) -> None:
        self._lookup_results = {}
        self.close()

    @override
    def close(self) -> None:
        plugins, self._plugins = self._plugins or [], None
        for _, _, resolver in plugins:
            resolver.close()

    def _query_plugins(self, name: str) -> ToolDefinition | None:
        """Return the first plugin's match. If there is no match and a plugin failed, raise `SourceLookupError`."""
        from toolrun_runtimes.host_functions.installed_modules import InstalledModuleGroup, InstalledTool

        if self._plugins is None:
            self._plugins = [
                (entry_point, directory, _create_lookup_resolver(entry_point, directory, self.resolver_callbacks))
                for entry_point, directory in _find_entry_points(_SOURCE_ENTRY_POINT_GROUP)
            ]
        first_error = None
        for entry_point, metadata_directory, resolver in self._plugins:
            try:
                description = resolver.executor.run(
                    entry_point.name, {"module": entry_point.module, "attribute": entry_point.attr, "name": name}
                )
            except ToolrunError as error:
                first_error = first_error or SourceLookupError(
                    f"lookup of {name!r} in the plugin {entry_point.name!r} failed: {error}", tool=name
                )
                continue
            if isinstance(description, str):
                locator = ToolLocator(entry_point.module, entry_point.attr, lookup_name=name)
                group = InstalledModuleGroup(entry_point.module, metadata_directory)
                return InstalledTool(name, "registered", group, locator, description)
        if first_error:
            raise first_error
        return None


def _find_entry_points(*groups: str) -> Iterator[tuple[EntryPoint, str]]:
    """Yield each entry point in `groups`, with the metadata directory of its distribution."""
    for site_directory in get_site_directories():
        for name in sorted(name for name in os.listdir(site_directory) if name.endswith((".dist-info", ".egg-info"))):
            metadata_directory = f"{site_directory}/{name}"
            with suppress(OSError, ValueError, TypeError, AttributeError):
                # `importlib.metadata` is slow, so it parses only the files that mention a PraisonAI group.
                with open(f"{metadata_directory}/entry_points.txt", "rb") as file:
                    if b"[praisonai" not in file.read():
                        continue
                from importlib.metadata import PathDistribution

                yield from [
                    (entry_point, metadata_directory)
                    for entry_point in PathDistribution(Path(metadata_directory)).entry_points
                    if entry_point.group in groups and entry_point.module
                ]


def _scan_entry_point(entry_point: EntryPoint) -> tuple[str, ToolCandidate | None, bytes]:
    """Return the description, candidate and source code of the target, or placeholders if a scan cannot find it."""
    from toolrun_runtimes.source_files.scanner import scan_source

    for site_directory in get_site_directories():
        path_stem = os.path.join(site_directory, *entry_point.module.split("."))
        for path in (f"{path_stem}/__init__.py", f"{path_stem}.py"):
            with suppress(SetupFailure, SourceParseError):
                source_code = read_source(os.path.realpath(path))
                if candidate := scan_source(source_code).candidates.get(entry_point.attr):
                    return candidate.full_description, candidate, source_code
    return f"From the plugin {entry_point.value}", None, b""


def _create_lookup_resolver(
    entry_point: EntryPoint, metadata_directory: str, callbacks: ResolverCallbacks
) -> ToolResolver:
    """Return a resolver with one tool, named `entry_point.name`, that calls the plugin's `lookup` in a worker."""
    from toolrun_runtimes.host_functions.installed_modules import InstalledModuleGroup, InstalledTool

    locator = ToolLocator("toolrun_worker.loaders.entry_point_source", "lookup_tool_description")
    group = InstalledModuleGroup(entry_point.module, metadata_directory)
    tool = InstalledTool(entry_point.name, "registered", group, locator, "")
    return callbacks.create_resolver(StaticSource(entry_point.name, [tool]))
