"""Toolsets (named groups of tools), and the tool and toolset references in a PraisonAI `agents.yaml`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from toolrun.errors import InvalidArguments
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import read_source

_CONFIG_SECTION_KEYS = ("roles", "agents", "tasks")


class _Toolset(Struct, frozen=True):
    tools: tuple[str, ...] = ()
    includes: tuple[str, ...] = ()
    description: str = ""


# The initial entries are PraisonAI's toolsets. Their tools resolve if `praisonaiagents` is installed, or if another
# source provides the same names.
_toolsets = {
    "web": _Toolset(("internet_search", "duckduckgo", "searxng_search", "tavily_search", "exa_search")),
    "files": _Toolset(
        ("read_file", "write_file", "list_files", "get_file_info", "copy_file", "move_file", "delete_file")
    ),
    "code": _Toolset(("execute_code", "analyze_code", "format_code", "lint_code")),
    "system": _Toolset(
        ("execute_command", "get_command_output", "stop_command", "list_processes", "kill_process", "get_system_info")
    ),
    "scraping": _Toolset(("scrape_page", "extract_links", "crawl", "extract_text")),
    "research": _Toolset(includes=("web", "files", "scraping")),
    "development": _Toolset(includes=("code", "files", "system")),
    "safe": _Toolset(("internet_search", "read_file", "tavily_search")),
    "coding": _Toolset(
        (
            "read_file",
            "edit_file",
            "apply_patch",
            "grep",
            "glob",
            "execute_command",
            "todo_add",
            "todo_list",
            "todo_update",
        )
    ),
}


def register_toolset(
    name: str,
    tools: Iterable[str] | None = None,
    includes: Iterable[str] | None = None,
    description: str = "",
    overwrite: bool = False,
) -> None:
    """Define a toolset for all resolvers in this process.

    Args:
        name: The toolset name.
        tools: The names of its tools.
        includes: The names of other toolsets whose tools it also contains.
        description: A description of the toolset.
        overwrite: Whether to replace an existing toolset of the same name. If false, the existing one is kept.
    """
    if overwrite or name not in _toolsets:
        _toolsets[name] = _Toolset(tuple(tools or ()), tuple(includes or ()), description)


def has_toolset(name: str) -> bool:
    """Return whether the toolset `name` is defined."""
    return name in _toolsets


def expand_toolsets(names: Iterable[str], _ancestors: tuple[str, ...] = ()) -> list[str]:
    """Return the tool names of each toolset, followed by those of its includes, without duplicates.

    Raises:
        ValueError: A toolset is not defined, or the includes form a cycle.
    """
    tool_names: list[str] = []
    for name in names:
        if name in _ancestors:
            raise ValueError(f"toolset includes form a cycle: {' -> '.join((*_ancestors, name))}")
        if name not in _toolsets:
            raise ValueError(f"no toolset is named {name!r}; available toolsets: {', '.join(sorted(_toolsets))}")
        tool_names += (*_toolsets[name].tools, *expand_toolsets(_toolsets[name].includes, (*_ancestors, name)))
    return list(dict.fromkeys(tool_names))


def read_agent_config(path: str) -> Mapping[str, Any]:
    """Parse the `agents.yaml` at `path`. Raise `InvalidArguments` if it is unreadable or not a YAML mapping."""
    # Deferred to reduce start-up time: the other functions do not need PyYAML.
    import yaml

    try:
        config = yaml.safe_load(read_source(os.path.realpath(path)))
    except SetupFailure as error:
        raise InvalidArguments(str(error)) from None
    except RecursionError:
        raise InvalidArguments(f"{path} is nested too deeply to parse") from None
    except (yaml.YAMLError, ValueError) as error:
        # PyYAML's message quotes the file's content, which could leak a secret if `path` is a symlink.
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise InvalidArguments(f"{path}{f', line {mark.line + 1}' if mark else ''}: {reason}") from None
    if not isinstance(config, dict):
        raise InvalidArguments(f"{path} must be a mapping with the key `roles`, `agents` or `tools`")
    return config


def collect_tool_references(config: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the tool names and the toolset names in `config`, at the top level and in every agent or task."""
    if not isinstance(config, Mapping):
        raise InvalidArguments(f"expected the mapping that `yaml.safe_load` returns, got {type(config).__name__}")
    # YAML aliases can repeat a node any number of times, so each node is visited once, by identity.
    visited_nodes: dict[int, Any] = {id(config): config}
    mappings: list[Mapping[str, Any]] = [config]
    for mapping in mappings:
        for section in _visit_new_nodes((mapping.get(key) for key in _CONFIG_SECTION_KEYS), visited_nodes):
            entries = section.values() if isinstance(section, Mapping) else section if isinstance(section, list) else ()
            mappings += (entry for entry in _visit_new_nodes(entries, visited_nodes) if isinstance(entry, Mapping))
    return _collect_names(mappings, "tools"), _collect_names(mappings, "toolsets")


def expand_tool_references(config: Mapping[str, Any]) -> list[str]:
    """Return the tool names in `config`, and then those of its toolsets. An unknown toolset is logged and omitted."""
    tool_names, toolset_names = collect_tool_references(config)
    for name in toolset_names:
        if not has_toolset(name):
            log_warning(f"No toolset is named {name!r}")
    return [*tool_names, *expand_toolsets(filter(has_toolset, toolset_names))]


def _visit_new_nodes(nodes: Iterable[Any], visited_nodes: dict[int, Any]) -> list[Any]:
    """Return the `nodes` that are not yet in `visited_nodes`, and add them to it."""
    return [visited_nodes.setdefault(id(node), node) for node in nodes if id(node) not in visited_nodes]


def _collect_names(mappings: list[Mapping[str, Any]], key: str) -> list[str]:
    values = _visit_new_nodes((mapping.get(key) for mapping in mappings), {})
    # A value is a list of names or a single name.
    names = (name for value in values for name in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(name.strip() for name in names if isinstance(name, str) and name.strip()))
