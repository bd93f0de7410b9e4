"""Searches a list of tool sources in order.

The first source that provides a name shadows all later ones. Listing applies the same rule as lookup, so each listed
tool is the one that its name resolves to.
"""

import threading
from collections.abc import Iterator

from toolrun.discovery.sources import BaseSource, SourceLookupError
from toolrun.errors import SetupError, ToolNotFound
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.formatting import log_info, log_warning

_MAX_REPORTED_PROBLEMS = 5


class SourceChain:
    """An ordered list of sources with a cache of resolved tools. Thread-safe.

    Attributes:
        generation: A counter that is incremented whenever a name may resolve to a different tool than before.
    """

    def __init__(self, sources: list[BaseSource]) -> None:
        self._sources = sources
        self._lock = threading.RLock()
        self._resolved_tools: dict[str, ToolDefinition] = {}
        self.generation = 0
        for source in sources:
            source.add_subscriber(self)

    def find_tool(self, name: str) -> ToolDefinition:
        """Look up the definition of a tool.

        Args:
            name: The tool name. Surrounding whitespace is ignored.

        Returns:
            The definition from the first source that provides `name`.

        Raises:
            ToolNotFound: No source provides `name`.
            SetupError: The tool exists but cannot be read, or a source failed and no other provides `name`.
        """
        if tool := self._resolved_tools.get(name) or self._search_sources(name):
            return tool
        raise ToolNotFound(self._build_not_found_message(name), tool=name)

    def has_tool(self, name: str) -> bool:
        """Check whether a tool can be resolved.

        Args:
            name: The tool name.

        Returns:
            False if the tool does not exist, or cannot be read, which is also logged.
        """
        return (self._resolved_tools.get(name) or self._find_usable_tool(name)) is not None

    def list_available(self) -> dict[str, str]:
        """Return the first line of each tool's description, by tool name."""
        return {tool.name: tool.get_summary() for tool in self.list_definitions()}

    def list_available_sources(self) -> dict[str, str]:
        """Return each tool's source label ("local", "registered", "builtin" or "external"), by tool name."""
        return {tool.name: tool.source for tool in self.list_definitions()}

    def list_definitions(self) -> list[ToolDefinition]:
        """Return the tools of all sources that can be listed, except shadowed tools."""
        return [tool for _, tools, _ in self.list_tools_by_source() for tool in tools]

    def list_exposed_definitions(self) -> list[ToolDefinition]:
        """Return the tools that are exposed to a model by default, which excludes those of installed libraries."""
        with self._lock:
            listings = zip(self._sources, self.list_tools_by_source(), strict=False)
            return [tool for source, (_, tools, _) in listings if source.is_exposed_by_default for tool in tools]

    def list_tools_by_source(self) -> list[tuple[str, list[ToolDefinition], list[str]]]:
        """List the tools of each source, in search order.

        Returns:
            A `(source_name, tools, shadowed_names)` tuple for each source that a lookup can reach. `tools` excludes
            the shadowed tools.
        """
        listings = []
        seen_names: set[str] = set()
        with self._lock:
            for source in self._sources:
                tools = source.list_definitions()
                shadowed_names = [tool.name for tool in tools if tool.name in seen_names]
                listings.append((source.name, [tool for tool in tools if tool.name not in seen_names], shadowed_names))
                seen_names.update(source.list_names())
                if source.is_blocking_fallback():
                    break
        return listings

    def problems(self) -> list[str]:
        """Return a message, with the reason, for each file or tool that was skipped."""
        with self._lock:
            return [problem for source in self._sources for problem in source.list_problems()]

    def list_read_errors(self) -> list[str]:
        """Return the `problems` that are errors in reading a file or a package, whose tools are therefore unknown."""
        with self._lock:
            return [error for source in self._sources for error in source.list_read_errors()]

    def list_providers(self, name: str) -> list[str]:
        """List the sources that provide a tool, without contacting a registry or starting a worker.

        Args:
            name: The tool name.

        Returns:
            The source names in search order. The first shadows the others.
        """
        with self._lock:
            return [source.name for source in self._sources if name in source.list_names()]

    def invalidate(self, name: str | None = None) -> None:
        """Discard cached lookups, so that the next call of an edited tool runs the new code.

        Args:
            name: The tool to look up again, or None for all tools.
        """
        with self._lock:
            for source in self._sources:
                source.invalidate_cache(name)
            self.handle_source_change()

    def invalidate_local_tools_dir(self) -> None:
        """Discard all cached lookups. This is PraisonAI's name for `invalidate()`."""
        self.invalidate()

    def clear_cache(self) -> None:
        """Discard all cached lookups. This is PraisonAI's name for `invalidate()`."""
        self.invalidate()

    def handle_source_change(self) -> None:
        """Clear the cache of resolved tools. A source calls this when its tools change."""
        with self._lock:
            self._resolved_tools = {}
            self.generation += 1

    def _find_usable_tool(self, name: str) -> ToolDefinition | None:
        try:
            return self._search_sources(name)
        except SetupError as error:
            log_warning(f"Tool {name!r} cannot be used: {error}")
            return None

    def _iter_source_definitions(self, source_name: str) -> Iterator[ToolDefinition]:
        for source in self._sources:
            if source.name == source_name:
                for problem in source.list_problems():
                    log_warning(f"Skipped: {problem}")
                yield from source.list_definitions()

    def _search_sources(self, name: str) -> ToolDefinition | None:
        if not isinstance(name, str):
            raise TypeError(
                f"A tool's name must be a string, not {type(name).__name__}. "
                "To run a function, give it a name with `ToolRegistry.register_function`."
            )
        first_error = None
        read_errors: list[str] = []
        with self._lock:
            for source in self._sources:
                try:
                    tool = source.find_tool(name.strip())
                except SourceLookupError as error:
                    first_error = first_error or error
                    continue
                if tool:
                    log_info(f"Resolved {name!r} from source {source.name!r}")
                    if first_error:
                        log_warning(f"Using {name!r} from {source.name!r}, but an earlier source failed: {first_error}")
                        # Not cached, so that the next lookup retries the source that failed.
                        return tool
                    if read_errors:
                        log_warning(
                            f"Using {name!r} from {source.name!r}, but an earlier source skipped a path: "
                            f"{read_errors[0]}"
                        )
                    self._resolved_tools[name] = tool
                    return tool
                read_errors += source.list_read_errors()
        if first_error:
            raise first_error
        return None

    def _build_not_found_message(self, name: str) -> str:
        # Deferred to reduce start-up time.
        from difflib import get_close_matches

        with self._lock:
            names_by_lowercase = {
                tool_name.lower(): tool_name for source in self._sources for tool_name in source.list_names()
            }
        suggestions = [
            repr(names_by_lowercase[match]) for match in get_close_matches(name.lower()[:200], names_by_lowercase)
        ]
        hint = f"Did you mean {' or '.join(suggestions)}?" if suggestions else "`toolrun list` shows all tools."
        problems = self.problems()
        lines = [f"Skipped: {problem}" for problem in problems[:_MAX_REPORTED_PROBLEMS]]
        if len(problems) > len(lines):
            lines.append(f"`toolrun list` shows {len(problems) - len(lines)} more skipped files or tools.")
        return "\n".join([f"No tool is named {name[:200]!r}. {hint}", *lines])
