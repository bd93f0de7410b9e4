"""`ToolResolver`: the source chain through which `Executor`, the CLI and `agents.yaml` all look up tools.

Function-level imports reduce start-up time: listing tools needs neither proxy functions nor toolsets. The import of
`Executor` is also circular, because the public API lets each of the two classes create the other.
"""

from __future__ import annotations

# A command needs no tool.
__lazy_modules__ = ["toolrun_runtimes.packages"]

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, override

from toolrun.discovery.entry_points import EntryPointToolSource, ToolSourceRegistry
from toolrun.discovery.file_source import FileSource, list_tool_directories
from toolrun.discovery.praisonai import PraisonAgentsSource, PraisonToolsSource
from toolrun.discovery.source_chain import SourceChain
from toolrun.discovery.sources import BaseSource, RemoteSource, StaticSource, ToolSource, adapt_source
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.file_io import StrPath
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.packages import is_url

if TYPE_CHECKING:
    from toolrun.executor import Executor
    from toolrun.mcp_servers.source import McpSource
    from toolrun.policy import Policy
    from toolrun.resolver.tool_registry import ToolRegistry

ProxyFunction = Callable[..., Any]

_BUILTIN_DIRECTORY = os.path.realpath(Path(__file__).parent.parent / "builtin")


class ToolResolver(SourceChain):
    """Finds tools by name without importing them, and returns proxy functions that run them in workers.

    The first match is used, in this order: local files, `registry`, built-in tools, PraisonAI's packages, plugin
    tools, `source_registry`, and the package registry at `registry_url`. Relative paths are resolved against the
    working directory at construction, so a later `os.chdir` has no effect. Leaving a `with` block calls `close`.

    Args:
        tools: Files, directories, package archives or URLs that contain the local tools. Defaults to `./tools.py` and
            `./tools/`.
        tools_py_path: PraisonAI's name for a single `tools` path.
        root: The project root, above which toolrun does not search for requirements or project modules. Defaults to
            the working directory.
        registry: Functions of the host program to provide as tools.
        sources: The sources to search instead of the default ones, `source_registry` and `registry_url`.
        source_registry: Additional sources to search after the default ones.
        registry_url: The URL of a package registry. Defaults to the environment variable `TOOLRUN_REGISTRY`.
        policy: The default permissions and limits.
        policies: Policies for individual tools, by tool name.
        approve_call: As for `Executor`. It decides on the calls of proxy functions.

    Raises:
        TypeError: Both `tools` and `tools_py_path` are passed.
    """

    def __init__(
        self,
        tools: StrPath | Iterable[StrPath] | None = None,
        *,
        tools_py_path: StrPath | None = None,
        root: StrPath | None = None,
        registry: ToolRegistry | None = None,
        sources: Iterable[ToolSource] | None = None,
        source_registry: ToolSourceRegistry | None = None,
        registry_url: str | None = None,
        policy: Policy | None = None,
        policies: Mapping[str, Policy] | None = None,
        approve_call: Callable[[str, dict[str, Any]], bool] | None = None,
    ) -> None:
        if tools is not None and tools_py_path is not None:
            raise TypeError("pass either `tools` or `tools_py_path`, not both")
        self._cwd = os.getcwd()
        self.root = Path(os.path.realpath(root or self._cwd))
        self.policy, self.policies, self.approve_call = policy, policies, approve_call
        self._local_source = self._create_local_source(tools_py_path if tools is None else tools)
        self._proxies: dict[ToolDefinition, ProxyFunction] = {}
        self._child_resolvers: dict[tuple[str, ...], ToolResolver] = {}
        self._executor: Executor | None = None
        self.mcp_source: McpSource | None = None
        if sources is None:
            chain = [*self.default_sources(registry), *(source_registry or ToolSourceRegistry()).create_sources()]
            if url := registry_url or os.environ.get("TOOLRUN_REGISTRY"):
                chain.append(RemoteSource(url))
        else:
            chain = [adapt_source(source) for source in sources]
        super().__init__(attach_callbacks(chain))
        if registry is not None:
            self.attach_registry(registry)

    def attach_registry(self, registry: ToolRegistry) -> None:
        """Add a registry as a source, unless it already is one.

        Args:
            registry: The registry. It is searched directly after the local files, or last if they are not a source.
        """
        with self._lock:
            if registry.source not in self._sources:
                local_indexes = [index for index, source in enumerate(self._sources) if source is self._local_source]
                self._sources.insert(local_indexes[0] + 1 if local_indexes else len(self._sources), registry.source)
                attach_callbacks([registry.source])
                registry.source.add_subscriber(self)
                self.handle_source_change()

    def _attach_mcp_source(self, source: McpSource) -> None:
        """Search `source` last, except for the package registry, so that a server shadows no installed tool."""
        self.mcp_source = source
        self._sources.insert(len(self._sources) - isinstance(self._sources[-1], RemoteSource), source)
        attach_callbacks([source])

    def default_sources(self, registry: ToolRegistry | None = None) -> list[BaseSource]:
        """Build the default sources, for use in `ToolResolver(sources=[custom_source, *defaults])`.

        Args:
            registry: The registry to search after the local files.

        Returns:
            The sources in search order.
        """
        sources: list[BaseSource] = [
            self._local_source,
            StaticSource("wrapper-registry", ()) if registry is None else registry.source,
            FileSource("toolrun", "builtin", [_BUILTIN_DIRECTORY], _BUILTIN_DIRECTORY, is_explicit=True),
            PraisonAgentsSource(),
            PraisonToolsSource(),
            EntryPointToolSource(),
        ]
        return attach_callbacks(sources)

    def resolve(self, name: str, instantiate: bool = False) -> ProxyFunction | None:
        """Look up one tool.

        Args:
            name: The tool name.
            instantiate: For a tool class, whether to return a callable instance instead of a proxy class.

        Returns:
            A proxy function or class. None if the tool does not exist, or cannot be read, which is also logged.
        """
        tool = self._resolved_tools.get(name) or self._find_usable_tool(name)
        if tool is None:
            return None
        proxy = self._proxies.get(tool) or self._create_proxy(tool)
        return proxy.tool_class if tool.class_name and not instantiate else proxy  # type: ignore[attr-defined]

    def resolve_many(self, names: Iterable[str]) -> list[ProxyFunction]:
        """Look up several tools, and instantiate tool classes.

        Args:
            names: The tool names, or a single name. An unknown name is logged and omitted.

        Returns:
            The proxy functions, in the order of `names`.
        """
        return list(self._resolve_names(names).values())

    def get_local_callables(self) -> list[ProxyFunction]:
        """Return a proxy function for each local tool that is not a class."""
        return list(self._get_local_proxies(select_classes=False).values())

    def get_local_tool_classes(self) -> dict[str, ProxyFunction]:
        """Return a callable instance of each local tool class, by class name."""
        return self._get_local_proxies(select_classes=True)

    def get_local_tool_classes_from_dir(self, tools_dir: StrPath) -> dict[str, ProxyFunction]:
        """Load the tool classes in another directory. They get separate workers, and `resolve` does not find them.

        Args:
            tools_dir: The directory.

        Returns:
            A callable instance of each tool class, by class name.
        """
        return self._get_child_resolver(tools_dir).get_local_tool_classes()

    def load_classes_from_module(self, module_path: StrPath) -> dict[str, ProxyFunction]:
        """Load the tool classes in another file. They get separate workers, and `resolve` does not find them.

        Args:
            module_path: The path of a Python file.

        Returns:
            A callable instance of each tool class, by class name.
        """
        return self._get_child_resolver(module_path).get_local_tool_classes()

    def load_functions_from_module(self, module_path: StrPath) -> dict[str, ProxyFunction]:
        """Load the tool functions in another file. They get separate workers, and `resolve` does not find them.

        Args:
            module_path: The path of a Python file.

        Returns:
            The proxy functions, by tool name.
        """
        return self._get_child_resolver(module_path)._get_local_proxies(select_classes=False)

    def load_functions_from_package(self, package_path: StrPath) -> dict[str, ProxyFunction]:
        """Load the tool functions in a directory tree. They get separate workers, and `resolve` does not find them.

        Args:
            package_path: The top directory. Subdirectories whose names start with `_` or `.` are skipped.

        Returns:
            The proxy functions, by tool name.
        """
        directories = list_tool_directories(self._resolve_path(package_path))
        return self._get_child_resolver(*directories)._get_local_proxies(select_classes=False)

    def resolve_toolsets(self, toolset_names: Iterable[str]) -> list[ProxyFunction]:
        """Look up the tools of toolsets. An unknown tool is logged and omitted.

        Args:
            toolset_names: The toolset names.

        Returns:
            The proxy functions, without duplicates.

        Raises:
            ValueError: A toolset is not defined, or the includes form a cycle.
        """
        return self.resolve_tools_and_toolsets(toolset_names=toolset_names)

    def resolve_tools_and_toolsets(
        self, tool_names: Iterable[str] | None = None, toolset_names: Iterable[str] | None = None
    ) -> list[ProxyFunction]:
        """Look up individual tools, followed by the tools of toolsets. An unknown tool is logged and omitted.

        Args:
            tool_names: The tool names.
            toolset_names: The toolset names.

        Returns:
            The proxy functions, without duplicates.

        Raises:
            ValueError: A toolset is not defined, or the includes form a cycle.
        """
        from toolrun.resolver.toolsets import expand_toolsets

        return list(dict.fromkeys(self.resolve_many([*(tool_names or ()), *expand_toolsets(toolset_names or ())])))

    def resolve_all_from_yaml(self, yaml_config: Mapping[str, Any]) -> dict[str, ProxyFunction]:
        """Look up the tools and toolsets that an `agents.yaml` references. An unknown name is logged and omitted.

        Args:
            yaml_config: The parsed file, as `yaml.safe_load` returns it.

        Returns:
            The proxy functions by tool name, followed by all other local tool classes by class name.

        Raises:
            InvalidArguments: `yaml_config` is not a mapping.
            ValueError: A toolset includes an undefined toolset, or the includes form a cycle.
        """
        from toolrun.resolver.toolsets import expand_tool_references

        proxies = self._resolve_names(expand_tool_references(yaml_config))
        referenced_proxies = set(proxies.values())
        proxies |= {
            class_name: proxy
            for class_name, proxy in self.get_local_tool_classes().items()
            if proxy not in referenced_proxies
        }
        for name in proxies:
            providers = self.list_providers(name)
            if len(providers) > 1 and providers[0] == self._local_source.name:
                log_warning(f"Local tool {name!r} overrides a tool already resolved from {providers[1]!r}")
        return proxies

    def validate_yaml_tools(self, yaml_config: Mapping[str, Any]) -> list[str]:
        """Check the tools and toolsets that an `agents.yaml` references.

        Args:
            yaml_config: The parsed file, as `yaml.safe_load` returns it.

        Returns:
            The names that do not resolve. A toolset is reported as `toolset:NAME`.

        Raises:
            InvalidArguments: `yaml_config` is not a mapping.
        """
        from toolrun.resolver.toolsets import collect_tool_references, has_toolset

        tool_names, toolset_names = collect_tool_references(yaml_config)
        missing_names = [name for name in tool_names if not self.has_tool(name)]
        return missing_names + [f"toolset:{name}" for name in toolset_names if not has_toolset(name)]

    @override
    def invalidate(self, name: str | None = None) -> None:
        """Discard cached lookups. Edited tools restart at their next call, and the others keep their state.

        Args:
            name: The tool to look up again, or None for all tools.
        """
        with self._lock:
            super().invalidate(name)
            for resolver in self._child_resolvers.values():
                resolver.invalidate(name)

    @override
    def handle_source_change(self) -> None:
        with self._lock:
            super().handle_source_change()
            self._proxies = {}

    @property
    def executor(self) -> Executor:
        """The `Executor` that runs the proxy functions. It is created on first use."""
        if self._executor is None:
            from toolrun.executor import Executor

            with self._lock:
                self._executor = self._executor or Executor(resolver=self)
        return self._executor

    def close(self) -> None:
        """Stop the workers of the proxy functions. A later call starts new workers."""
        with self._lock:
            executor, self._executor = self._executor, None
            resources: list[ToolResolver | BaseSource | Executor] = [*self._child_resolvers.values(), *self._sources]
        for resource in [executor, *resources] if executor else resources:
            resource.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _resolve_path(self, path: StrPath) -> str:
        """Return the real path, relative to the working directory at construction. A URL is returned unchanged."""
        path = os.fspath(path)
        return path if is_url(path) else os.path.realpath(os.path.join(self._cwd, os.path.expanduser(path)))

    def _create_local_source(self, tools: StrPath | Iterable[StrPath] | None) -> FileSource:
        if tools is None:
            paths = [os.path.join(self._cwd, name) for name in ("tools.py", "tools")]
        else:
            paths = [self._resolve_path(path) for path in ([tools] if isinstance(tools, str | os.PathLike) else tools)]
        return FileSource("local-tools.py", "local", paths, str(self.root), is_explicit=tools is not None)

    def _create_proxy(self, tool: ToolDefinition) -> ProxyFunction:
        from toolrun.resolver.proxy_functions import create_proxy_function

        return self._proxies.setdefault(tool, create_proxy_function(self, tool))

    def _resolve_names(self, names: Iterable[str]) -> dict[str, ProxyFunction]:
        proxies = {}
        for name in [names] if isinstance(names, str) else names:
            if proxy := self.resolve(name, instantiate=True):
                proxies[name] = proxy
            else:
                log_warning(f"Unknown tool {name!r}")
        return proxies

    def _get_local_proxies(self, *, select_classes: bool) -> dict[str, ProxyFunction]:
        """Return proxies for the local tool classes if `select_classes` is true, and otherwise for the other tools."""
        with self._lock:
            local_tools = self._iter_source_definitions(self._local_source.name)
            tools = [tool for tool in local_tools if bool(tool.class_name) == select_classes]
        return {tool.class_name or tool.name: self._proxies.get(tool) or self._create_proxy(tool) for tool in tools}

    def _get_child_resolver(self, *paths: StrPath) -> ToolResolver:
        """Return a cached resolver that searches only `paths`, with this resolver's root and policies."""
        resolved_paths = tuple(map(self._resolve_path, paths))
        with self._lock:
            if resolved_paths not in self._child_resolvers:
                sources = [self._create_local_source(resolved_paths)]
                self._child_resolvers[resolved_paths] = ToolResolver(
                    sources=sources,
                    root=self.root,
                    policy=self.policy,
                    policies=self.policies,
                    approve_call=self.approve_call,
                )
            return self._child_resolvers[resolved_paths]


class _SourceCallbacks:
    """Implements `ResolverCallbacks`."""

    def create_resolver(self, source: BaseSource) -> ToolResolver:
        """Return a new resolver with `source` as its only source."""
        return ToolResolver(sources=[source])

    def find_proxied_tool(self, function: object) -> ToolDefinition | None:
        """Return the tool that `function` calls, or None if it is not a proxy function."""
        from toolrun.resolver.proxy_functions import get_proxied_tool

        return get_proxied_tool(function)


def attach_callbacks(sources: list[BaseSource]) -> list[BaseSource]:
    """Set the `resolver_callbacks` of each source, and return `sources`."""
    for source in sources:
        source.resolver_callbacks = _SourceCallbacks()
    return sources
