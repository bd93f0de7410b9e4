"""Finds the tools that can reach the same mutable state, and therefore must share a worker.

The top-level symbols of a set of modules form a directed graph, with an edge for each reference. A symbol is *state*
if its value is mutable and some reference may mutate it. If the analysis cannot decide, the symbol is state.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping

from toolrun_runtimes.graphs import find_reachable_nodes
from toolrun_runtimes.source_files.ast_parsing import parse_source
from toolrun_runtimes.source_files.import_graph import ImportGraph, is_package
from toolrun_runtimes.source_files.mutability import OPAQUE_DEPTH, READ_ONLY_METHODS
from toolrun_runtimes.source_files.symbols import WILDCARD_NAME, SymbolReference, SymbolTable

# A module path and a top-level name in that module.
SymbolKey = tuple[str, str]
# `("a", "b", "c")` for `a.b.c`.
AttributeChain = tuple[str, ...]


class StateGraph:
    """The reference graph of `module_paths`, which must include every project module that they import."""

    def __init__(self, import_graph: ImportGraph, module_paths: list[str]) -> None:
        self._import_graph = import_graph
        self._edges: dict[SymbolKey, list[SymbolKey]] = defaultdict(list)
        # Has a key for each symbol that is state.
        self._state_descriptions: dict[SymbolKey, str] = {}
        # One synthetic node for each top-level statement with side effects.
        self._side_effect_nodes: list[SymbolKey] = []
        self._resolution_cache: dict[tuple[str, AttributeChain], list[tuple[SymbolKey, AttributeChain]]] = {}
        self._symbol_tables = {path: self._build_symbol_table(path) for path in module_paths}
        self._import_bindings = {path: self._find_import_bindings(path) for path in module_paths}
        for path, symbol_table in self._symbol_tables.items():
            self._add_module(path, symbol_table)

    def compute_groups(
        self, tool_states: Mapping[SymbolKey, str | None]
    ) -> dict[SymbolKey, tuple[SymbolKey, tuple[str, ...]]]:
        """Map each tool that reaches state to a group ID and the descriptions of that group's state.

        `tool_states` maps every tool to the description of its instance state, or to None if it has none. The ID of
        a group is its first tool.
        """
        for tool, description in tool_states.items():
            self._edges[tool] += (target for target, _ in self._resolve_chain(tool[0], (tool[1],)))
            if description:
                self._state_descriptions[tool] = description
        live_nodes = find_reachable_nodes([*tool_states, *self._side_effect_nodes], self._edges.__getitem__)
        referrers: dict[SymbolKey, list[SymbolKey]] = defaultdict(list)
        for node in live_nodes:
            for target in self._edges.get(node, ()):
                referrers[target].append(node)
        # A node is stateful if it can reach state. Each connected component of the stateful nodes is one group, so a
        # common helper function joins two tools only if the helper is stateful.
        stateful_nodes = set(
            find_reachable_nodes(
                (node for node in live_nodes if node in self._state_descriptions), referrers.__getitem__
            )
        )
        neighbors = {
            node: [*referrers[node], *stateful_nodes.intersection(self._edges[node])] for node in stateful_nodes
        }
        groups: dict[SymbolKey, tuple[SymbolKey, tuple[str, ...]]] = {}
        for tool in tool_states:
            if tool in stateful_nodes and tool not in groups:
                component = find_reachable_nodes([tool], neighbors.__getitem__)
                descriptions = sorted(
                    self._describe_state(node, tool[0]) for node in component if node in self._state_descriptions
                )
                groups.update(dict.fromkeys(component, (tool, tuple(descriptions))))
        return {tool: groups[tool] for tool in tool_states if tool in groups}

    def _describe_state(self, node: SymbolKey, tool_path: str) -> str:
        suffix = "" if node[0] == tool_path else f" in {os.path.relpath(node[0], self._import_graph.root)}"
        return self._state_descriptions[node] + suffix

    def _build_symbol_table(self, path: str) -> SymbolTable:
        module = self._import_graph.get_module(path)
        return SymbolTable(parse_source(b"" if module.error_message else module.source), module.scan_result.imports)

    def _find_import_bindings(self, path: str) -> dict[str, list[tuple[str, AttributeChain]]]:
        """Map each name that `path` imports from the project to its (module path, member) pairs."""
        bindings: dict[str, list[tuple[str, AttributeChain]]] = defaultdict(list)
        for statement, resolved in self._import_graph.resolve_imports(path).items():
            if resolved and (module_path := resolved.target_path if statement.alias else resolved.module_paths[0]):
                bindings[statement.bound_name].append((module_path, (statement.member,) if statement.member else ()))
        return bindings

    def _add_module(self, path: str, symbol_table: SymbolTable) -> None:
        for name, symbol in symbol_table.by_name.items():
            if symbol.container_depth == OPAQUE_DEPTH:
                self._state_descriptions[path, name] = symbol.description
            self._add_references((path, name), symbol.references)
        for index, references in enumerate(symbol_table.side_effect_references):
            self._side_effect_nodes.append((path, f"<statement {index}>"))
            self._add_references(self._side_effect_nodes[-1], references)

    def _add_references(self, referrer: SymbolKey, references: list[SymbolReference]) -> None:
        """Add an edge for each reference, and mark its target as state if the reference may mutate it."""
        for reference in dict.fromkeys(references):
            for target, attributes in self._resolve_chain(referrer[0], reference.attribute_chain):
                self._edges[referrer].append(target)
                if target[1] == WILDCARD_NAME:
                    self._mark_namespace_as_state(target[0])
                    continue
                symbol = self._symbol_tables[target[0]].by_name.get(target[1])
                is_read = not attributes or (len(attributes) == 1 and attributes[0] in READ_ONLY_METHODS)
                # Setting an attribute of a library does not count as the tool's state.
                is_write = reference.is_write and (symbol or not attributes)
                if is_write or (symbol and symbol.container_depth > (reference.max_safe_depth if is_read else 0)):
                    self._state_descriptions.setdefault(
                        target, symbol.description if symbol else f"the variable `{target[1]}`"
                    )

    def _mark_namespace_as_state(self, module_path: str) -> None:
        """Handle a module that is used as a value: any of its names may be read or assigned."""
        queue = [module_path]
        for path in queue:
            namespace = (path, WILDCARD_NAME)
            if namespace in self._state_descriptions:
                continue
            self._state_descriptions[namespace] = "the module's variables"
            for name in (*self._symbol_tables[path].by_name, *self._import_bindings[path]):
                for target, _ in self._resolve_chain(path, (name,)):
                    self._edges[namespace].append(target)
                    self._edges[target].append(namespace)
                    queue += [target[0]] if target[1] == WILDCARD_NAME else []

    def _resolve_chain(self, path: str, chain: AttributeChain) -> list[tuple[SymbolKey, AttributeChain]]:
        """Return each symbol that `chain` may refer to in the module `path`, with the remaining attributes."""
        if (path, chain) not in self._resolution_cache:
            lookups = find_reachable_nodes([(path, chain)], self._follow_imports)
            self._resolution_cache[path, chain] = [
                ((module_path, names[0] if names else WILDCARD_NAME), names[1:])
                for module_path, names in lookups
                # A name that no top-level statement assigns is included, because a function may create it.
                if len(names) < 2
                or names[0] in self._symbol_tables[module_path].by_name
                or not self._is_import_or_submodule(module_path, names[0])
            ]
        return self._resolution_cache[path, chain]

    def _follow_imports(self, lookup: tuple[str, AttributeChain]) -> Iterator[tuple[str, AttributeChain]]:
        """Yield the equivalent lookups in other modules. A chain never grows, so import cycles terminate."""
        path, chain = lookup
        if chain and chain[0] != WILDCARD_NAME:
            name, attributes = chain[0], chain[1:]
            yield from (
                (module_path, (*member, *attributes))
                for module_path, member in self._import_bindings[path].get(name, ())
            )
            yield from ((module_path, chain) for module_path, _ in self._import_bindings[path].get("*", ()))
            if submodule_path := self._find_submodule(path, name):
                yield submodule_path, attributes

    def _is_import_or_submodule(self, path: str, name: str) -> bool:
        return name in self._import_bindings[path] or self._find_submodule(path, name) is not None

    def _find_submodule(self, path: str, name: str) -> str | None:
        child_path = self._import_graph.find_child_module(os.path.dirname(path), name) if is_package(path) else None
        return child_path if child_path in self._symbol_tables else None
