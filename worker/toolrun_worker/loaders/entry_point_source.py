"""Tool sources that are installed as entry points. Their `lookup` method is untrusted, so it runs in a worker."""

from __future__ import annotations

from importlib import import_module
from operator import attrgetter
from typing import Any


def create_tool_source(plugin: Any) -> Any:
    """Return the tool source for `plugin`, which is a source, a source class or a factory function."""
    return plugin() if isinstance(plugin, type) or not hasattr(plugin, "lookup") else plugin


def lookup_tool_description(module: str, attribute: str, name: str) -> str | None:
    """Return the description of the tool `name` in the source `module:attribute`, or None if there is no such tool."""
    tool = create_tool_source(attrgetter(attribute)(import_module(module))).lookup(name)
    return None if tool is None else str(getattr(tool, "description", None) or tool.__doc__ or "")
