"""The symbol table of one module: for each top-level name, the names that it references and its mutability.

`mutability` defines the terms "container depth" and "safe depth".
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct, field

from toolrun_runtimes.source_files.ast_parsing import (
    DefinitionNode,
    FunctionNode,
    Import,
    get_assignments,
    get_dotted_name,
    get_header_nodes,
    iter_statements,
    read_dynamic_import,
)
from toolrun_runtimes.source_files.candidates import ToolMarkerDetector
from toolrun_runtimes.source_files.mutability import OPAQUE_DEPTH, MutabilityAnalyzer, compute_max_safe_depth
from toolrun_worker.frameworks import find_framework_adapter

# Represents a module's entire namespace, which code can access through `globals()`, for example.
WILDCARD_NAME = "*"


class SymbolReference(Struct, frozen=True):
    """One occurrence of `a.b.c`, where `a` is not a local variable."""

    attribute_chain: tuple[str, ...]
    is_write: bool = False
    # The reference neither mutates a value of at most this container depth, nor lets a container in it escape.
    max_safe_depth: float = 0


class Symbol(Struct):
    """A top-level variable, function or class."""

    # The references in its value or definition.
    references: list[SymbolReference] = field(default_factory=list)
    # 0 for a constant, the nesting depth for lists, dicts and sets, and `OPAQUE_DEPTH` for any other object.
    container_depth: float = 0
    # Shown to the user if the symbol is state, for example "the variable `notes`".
    description: str = ""


class SymbolTable:
    """The top-level symbols of the module `tree`, excluding imported names."""

    def __init__(self, tree: ast.Module, imports: tuple[Import, ...]) -> None:
        self.by_name: dict[str, Symbol] = defaultdict(Symbol)
        # The references of each top-level statement with side effects. Such a statement may store one of the
        # referenced objects in another.
        self.side_effect_references: list[list[SymbolReference]] = []
        self._marker_detector = ToolMarkerDetector(imports)
        self._mutability_analyzer = MutabilityAnalyzer(self._marker_detector)
        for node in iter_statements(tree.body):
            if isinstance(node, DefinitionNode):
                self._add_definition(node)
            elif not isinstance(node, ast.Import | ast.ImportFrom):
                self._add_statement(node)

    def _add_definition(self, node: DefinitionNode) -> None:
        symbol = self.by_name[node.name]
        references = list(self._iter_references(node))
        symbol.references += references
        symbol.description = f"the {'class' if isinstance(node, ast.ClassDef) else 'function'} `{node.name}`"
        if state_description := self._mutability_analyzer.describe_definition_state(node):
            symbol.container_depth, symbol.description = OPAQUE_DEPTH, state_description
        # A decorator or a base class may add the definition to a registry.
        has_base_class = isinstance(node, ast.ClassDef) and bool(node.bases)
        if has_base_class or not all(map(self._mutability_analyzer.is_stateless_decorator, node.decorator_list)):
            self.side_effect_references.append([SymbolReference((node.name,))])

    def _add_statement(self, node: ast.AST) -> None:
        header_nodes = get_header_nodes(node)
        references = [
            reference for header in header_nodes for reference in self._iter_references(header, is_top_level=True)
        ]
        assigned_values = dict(get_assignments(node))
        bound_names = [
            child.id for header in header_nodes for child in _iter_same_scope_nodes(header)
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)
        ]  # fmt: skip
        for index, name in enumerate(bound_names):
            symbol = self.by_name[name]
            # Names bound by one statement may alias one object. Referencing the first name and the next one makes
            # all of them reachable from each other, with a linear number of edges.
            symbol.references += (
                *references,
                *(
                    SymbolReference((linked_name,))
                    for linked_name in (bound_names[0], *bound_names[index + 1 : index + 2])
                    if linked_name != name
                ),
            )
            value = assigned_values.get(name, getattr(node, "value", None))
            is_declaration = isinstance(node, ast.AnnAssign) and value is None
            if value:
                depth = self._mutability_analyzer.compute_container_depth(value)
            else:
                depth = 0 if is_declaration else OPAQUE_DEPTH
            symbol.container_depth = max(symbol.container_depth, depth)
            symbol.description = symbol.description or f"the variable `{name}`"
        if self._may_have_side_effects(node) or any(reference.is_write for reference in references):
            self.side_effect_references.append(references)

    def _may_have_side_effects(self, node: ast.AST) -> bool:
        """`register(f)` may store `f` where other tools can reach it. Passing a tool to a framework does not."""
        value = getattr(node, "value", None)
        if isinstance(value, ast.Call):
            return not (
                self._marker_detector.is_tool_builder(value)
                or find_framework_adapter(self._marker_detector.get_qualified_name(value))
            )
        return not get_assignments(node)

    def _iter_references(self, root: ast.AST, *, is_top_level: bool = False) -> Iterator[SymbolReference]:
        """Yield the references to non-local names under `root`. With `is_top_level`, omit assignment targets."""
        parents: dict[ast.AST, ast.AST] = {}
        stack: list[tuple[ast.AST, frozenset[str]]] = [(root, frozenset())]
        while stack:
            node, local_names = stack.pop()
            if isinstance(node, ast.Name) and node.id not in local_names:
                if not (is_top_level and isinstance(node.ctx, ast.Store)):
                    yield self._build_reference(node, parents)
                continue
            if statement := read_dynamic_import(node):
                yield SymbolReference((statement.bound_name,))
            body_local_names = local_names
            if isinstance(node, FunctionNode | ast.Lambda):
                global_names, bound_names = _find_scope_names(node)
                body_local_names = (local_names | bound_names) - global_names
                yield from (SymbolReference((name,), is_write=True) for name in global_names & bound_names)
            for child in self._iter_children(node):
                parents[child] = node
                is_in_body = isinstance(child, ast.stmt) or child is getattr(node, "body", None)
                stack.append((child, body_local_names if is_in_body else local_names))

    def _iter_children(self, node: ast.AST) -> Iterator[ast.AST]:
        """Return the child nodes, except tool markers: `@server.tool` does not make a function reference `server`."""
        if isinstance(node, ast.Call) and self._marker_detector.is_tool_builder(node):
            return iter((*node.args, *node.keywords, *([node.func] if isinstance(node.func, ast.Call) else [])))
        tool_decorators = [
            decorator
            for decorator in getattr(node, "decorator_list", ())
            if self._marker_detector.is_tool_decorator(decorator) and get_dotted_name(decorator)
        ]
        return (child for child in ast.iter_child_nodes(node) if child not in tool_decorators)

    def _build_reference(self, name_node: ast.Name, parents: dict[ast.AST, ast.AST]) -> SymbolReference:
        attribute_chain = [name_node.id]
        node: ast.Name | ast.Attribute = name_node
        while isinstance(parent := parents.get(node), ast.Attribute):
            attribute_chain.append(parent.attr)
            node = parent
        if name_node.id in ("globals", "eval", "exec") or self._marker_detector.get_qualified_name(node).startswith(
            "sys.modules"
        ):
            has_namespace_argument = len(getattr(parents.get(node), "args", ())) > 1
            return SymbolReference((name_node.id,) if has_namespace_argument else (WILDCARD_NAME,))
        is_first_argument = getattr(parent, "args", [None])[:1] == [node] if isinstance(parent, ast.Call) else False
        is_setattr_target = is_first_argument and get_dotted_name(getattr(parent, "func", None)) in (
            "setattr",
            "delattr",
        )
        # Assigning to a bare name writes a module variable only after `global`, which `_iter_references` handles.
        # Any other such assignment binds a class attribute or a loop variable.
        is_write = is_setattr_target or (len(attribute_chain) > 1 and not isinstance(node.ctx, ast.Load))
        return SymbolReference(tuple(attribute_chain), is_write, compute_max_safe_depth(node, parents))


def _iter_same_scope_nodes(root: ast.AST) -> Iterator[ast.AST]:
    """Yield `root` and those of its descendants that can bind a name in the scope that contains `root`."""
    stack = [root]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.comprehension):
            stack += (node.iter, *node.ifs)
        elif not isinstance(node, DefinitionNode | ast.Lambda):
            stack += ast.iter_child_nodes(node)


def _find_scope_names(function: FunctionNode | ast.Lambda) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names that `function` declares `global`, and the names that it binds."""
    global_names: set[str] = set()
    bound_names = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    body = function.body if isinstance(function.body, list) else [function.body]
    for node in (child for statement in body for child in _iter_same_scope_nodes(statement)):
        if isinstance(node, ast.Global):
            global_names.update(node.names)
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            bound_names.add(node.id)
        elif isinstance(node, DefinitionNode):
            bound_names.add(node.name)
    return frozenset(global_names), frozenset(bound_names)
