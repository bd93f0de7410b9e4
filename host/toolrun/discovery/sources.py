"""The interfaces of a tool source, and the static, custom and remote implementations.

`ToolSource` is the public interface, which returns callables. `BaseSource` is the internal one, which returns
`ToolDefinition` objects. Function-level imports reduce start-up time: most resolvers have no custom or remote source.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, override, runtime_checkable
from weakref import WeakSet

from toolrun.errors import SetupError
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.launch import SetupFailure

if TYPE_CHECKING:
    from toolrun.discovery.source_chain import SourceChain
    from toolrun.registry.source import RegistrySource
    from toolrun.resolver.tool_resolver import ToolResolver

_subscribers_lock = threading.Lock()


class SourceLookupError(SetupError):
    """A source could not determine whether it provides a tool. The search continues with the next source."""


@runtime_checkable
class ToolSource(Protocol):
    """A custom source of tools, for `ToolResolver(sources=...)` or `ToolSourceRegistry.register`."""

    @property
    def name(self) -> str:
        """The name of the source in listings and log messages."""

    def lookup(self, name: str) -> Callable[..., Any] | None:
        """Look up a tool. The resolver caches the result, including None. It does not cache an exception.

        Args:
            name: The tool name.

        Returns:
            The tool's function, or None if this source does not provide `name`. Like a registered function, it is
            serialized and runs in a worker.
        """


class ResolverCallbacks(Protocol):
    """The operations that a `BaseSource` needs from the resolver layer, which it cannot import."""

    def create_resolver(self, source: BaseSource) -> ToolResolver:
        """Return a new resolver with `source` as its only source."""

    def find_proxied_tool(self, function: object) -> ToolDefinition | None:
        """Return the tool that `function` calls, or None if it is not a proxy function."""


class BaseSource(ABC):
    """A source in a `SourceChain`. Each source caches its own results, including misses, but never an exception."""

    name: str
    # Whether a model can call this source's tools without the caller naming them. False by default, so that
    # installing a library cannot give a model a tool such as a shell.
    is_exposed_by_default = False
    # Set by the `ToolResolver` that creates or receives this source.
    resolver_callbacks: ResolverCallbacks

    @abstractmethod
    def find_tool(self, name: str) -> ToolDefinition | None:
        """Return the tool `name`, or None if this source does not provide it.

        Raises:
            SourceLookupError: The lookup failed, and the chain should try the next source.
            SetupError: The lookup failed, and the chain must not try the next source.
        """

    def list_definitions(self) -> list[ToolDefinition]:
        """Return this source's tools, or an empty list if it does not support listing."""
        return []

    def list_names(self) -> Collection[str]:
        """Return the names that this source is known to provide, without a network request or a worker."""
        return {tool.name for tool in self.list_definitions()}

    def list_problems(self) -> list[str]:
        """Return a message for each file or tool that was skipped."""
        return []

    def list_read_errors(self) -> list[str]:
        """Return the problems that may hide a tool of any name. If any exist, using a later source logs a warning."""
        return []

    def is_blocking_fallback(self) -> bool:
        """Return whether `find_tool` raises `SetupError` for every unknown name, so that no later source is reached."""
        return False

    def invalidate_cache(self, name: str | None) -> None:  # noqa: B027
        """Discard the cached result for `name`, or all results if it is None."""

    def close(self) -> None:  # noqa: B027
        """Stop any workers that this source started."""

    def lookup(self, name: str) -> Callable[..., Any] | None:
        """Return a proxy function for the tool `name`, or None. Implements `ToolSource`."""
        return self._lookup_resolver.resolve(name)

    def notify_subscribers(self) -> None:
        """Notify each subscribed chain that this source's tools changed."""
        with _subscribers_lock:
            chains = list(self._subscribers)
        for chain in chains:
            chain.handle_source_change()

    def add_subscriber(self, chain: SourceChain) -> None:
        """Subscribe `chain` to changes of this source, by weak reference."""
        with _subscribers_lock:
            self._subscribers.add(chain)

    @cached_property
    def _subscribers(self) -> WeakSet[SourceChain]:
        return WeakSet()

    @cached_property
    def _lookup_resolver(self) -> ToolResolver:
        return self.resolver_callbacks.create_resolver(self)


class StaticSource(BaseSource):
    """Provides a fixed set of tools."""

    is_exposed_by_default = True

    def __init__(self, name: str, tools: Iterable[ToolDefinition]) -> None:
        self.name = name
        self._tools = {tool.name: tool for tool in tools}

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        return self._tools.get(name)

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return list(self._tools.values())


class CustomSourceAdapter(BaseSource):
    """Adapts a user-defined `ToolSource` to `BaseSource`. Its tools can be found by name, but not listed."""

    def __init__(self, source: ToolSource) -> None:
        from toolrun_runtimes.host_functions.functions import HostFunctionRegistry

        self.name = source.name
        self._source = source
        self._lookup_results: dict[str, ToolDefinition | None] = {}
        self._functions = HostFunctionRegistry()

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        if name not in self._lookup_results:
            try:
                function = self._source.lookup(name)
            except Exception as error:
                raise SourceLookupError(
                    f"the source {self.name!r} failed: {type(error).__name__}: {error}", tool=name
                ) from error
            self._lookup_results[name] = None if function is None else self._build_definition(name, function)
        return self._lookup_results[name]

    @override
    def invalidate_cache(self, name: str | None) -> None:
        for tool_name in [name] if name else list(self._lookup_results):
            self._lookup_results.pop(tool_name, None)
            self._functions.remove_function(tool_name)

    def _build_definition(self, name: str, function: Callable[..., Any]) -> ToolDefinition:
        from toolrun_runtimes.host_functions.functions import HostFunction

        try:
            return self.resolver_callbacks.find_proxied_tool(function) or self._functions.add_function(
                HostFunction(name, function)
            )
        except SetupFailure as error:
            raise SetupError(str(error), tool=name) from None


class RemoteSource(BaseSource):
    """Provides the tools of the package registry at `url`. The client is created on first use."""

    name = "registry"
    is_exposed_by_default = True

    def __init__(self, url: str) -> None:
        self._url = url
        self._problems: list[str] = []

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        return self._registry.find_tool(name)

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        self._problems = []
        try:
            return [*self._registry.list_definitions()]
        except SetupError as error:
            self._problems = [str(error)]
            return []

    @override
    def list_names(self) -> Collection[str]:
        return ()

    @override
    def list_problems(self) -> list[str]:
        return self._problems

    @override
    def invalidate_cache(self, name: str | None) -> None:
        vars(self).pop("_registry", None)

    @cached_property
    def _registry(self) -> RegistrySource:
        from toolrun.registry.source import RegistrySource

        return RegistrySource(self._url)


def adapt_source(source: ToolSource) -> BaseSource:
    """Return `source`, wrapped in a `CustomSourceAdapter` unless it is already a `BaseSource`."""
    return source if isinstance(source, BaseSource) else CustomSourceAdapter(source)
