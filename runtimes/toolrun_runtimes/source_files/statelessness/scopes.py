"""Resolves a dotted name to every object that it may refer to, across modules and regardless of control flow."""

import ast
import builtins
import os
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from toolrun_runtimes.source_files.ast_parsing import DefinitionNode, Import, get_dotted_name, parse_source
from toolrun_runtimes.source_files.candidates import ToolMarkerDetector
from toolrun_runtimes.source_files.import_graph import ImportGraph, is_package


class UnprovedCode(Exception):
    """The line `line` may keep state. `reason` is a predicate, such as "uses `open`"."""

    def __init__(self, node: ast.AST, reason: str) -> None:
        self.line: int = getattr(node, "lineno", 1)
        self.reason = reason


class ModuleScope:
    """The top-level names of the module at `path`. An import counts as top-level wherever it is."""

    def __init__(self, import_graph: ImportGraph, path: str) -> None:
        self.path = path
        self.statements = list(_iter_executed_statements(parse_source(import_graph.get_module(path).source).body))
        self.resolved_imports = import_graph.resolve_imports(path)
        self.marker_detector = ToolMarkerDetector(self.resolved_imports)
        self.imports: dict[str, list[Import]] = defaultdict(list)
        for imported in self.resolved_imports:
            self.imports[imported.bound_name].append(imported)
        # The expressions that are assigned to each variable, and the `def` and `class` statements of each name.
        self.values: dict[str, list[ast.AST]] = defaultdict(list)
        for statement in self.statements:
            if isinstance(statement, DefinitionNode):
                self.values[statement.name].append(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) and statement.value:
                for name in get_assigned_names(statement):
                    self.values[name].append(statement.value)


class Target(Struct, frozen=True):
    """An object that a dotted name may refer to."""

    # The module that defines the variable `name`, or None if `name` is the qualified name of something else.
    scope: ModuleScope | None
    name: str
    # The attributes that the dotted name reads from the variable.
    attributes: tuple[str, ...] = ()


class ProjectScopes:
    """The scopes of a set of modules, which must include every project module that they import."""

    def __init__(self, import_graph: ImportGraph, scopes: list[ModuleScope]) -> None:
        self._import_graph = import_graph
        self._scopes = {scope.path: scope for scope in scopes}
        self._targets: dict[tuple[str, str], list[Target]] = {}
        # The methods and fields of the modules' classes.
        self.declared_attributes = {
            name
            for scope in scopes
            for statement in scope.statements
            if isinstance(statement, ast.ClassDef)
            for name in _iter_member_names(statement)
        }

    def resolve_name(self, scope: ModuleScope, dotted_name: str) -> list[Target]:
        """Return the targets of `dotted_name` in `scope`. The list is empty if its first name is not defined there."""
        if (scope.path, dotted_name) not in self._targets:
            chain = tuple(dotted_name.split("."))
            targets = list(self._iter_targets(scope.path, chain))
            # A module may use a builtin before it defines the same name, or define that name only conditionally.
            if chain[0] in vars(builtins):
                targets.append(Target(None, f"builtins.{dotted_name}"))
            elif not targets and chain[0] in scope.imports:
                targets.append(Target(None, f".{dotted_name}"))
            self._targets[scope.path, dotted_name] = targets
        return self._targets[scope.path, dotted_name]

    def get_library_name(self, scope: ModuleScope, node: ast.AST) -> str:
        """Return the qualified name of `node` if it can refer only to one name in a library, else `""`."""
        targets = set(self.resolve_name(scope, get_dotted_name(node)))
        return target.name if len(targets) == 1 and (target := targets.pop()).scope is None else ""

    def _iter_targets(self, start_path: str, start_chain: tuple[str, ...]) -> Iterator[Target]:
        """A chain never grows, so import cycles terminate. A name that starts with a dot is in no allow list."""
        stack: list[tuple[str | None, tuple[str, ...]]] = [(start_path, start_chain)]
        visited_lookups = set()
        while stack:
            path, chain = lookup = stack.pop()
            if lookup in visited_lookups:
                continue
            visited_lookups.add(lookup)
            if not chain or path is None or path not in self._scopes:
                yield Target(None, "." + ".".join(start_chain))
                continue
            scope, name, attributes = self._scopes[path], chain[0], chain[1:]
            if name in scope.values:
                yield Target(scope, name, attributes)
            for imported in scope.imports.get(name, ()):
                if resolved := scope.resolved_imports[imported]:
                    module_path = resolved.target_path if imported.alias else resolved.module_paths[0]
                    stack.append((module_path, (*filter(None, [imported.member]), *attributes)))
                else:
                    yield Target(None, ".".join((imported.qualified_name, *attributes)))
            for imported in scope.imports.get("*", ()):
                if resolved := scope.resolved_imports[imported]:
                    stack.append((resolved.target_path, chain))
            child_path = self._import_graph.find_child_module(os.path.dirname(path), name) if is_package(path) else None
            if child_path in self._scopes:
                stack.append((child_path, attributes))


def get_assigned_names(statement: ast.Assign | ast.AnnAssign | ast.AugAssign) -> list[str]:
    """Return the variables that `statement` binds, including those of an unpacking assignment."""
    return [
        node.id
        for target in (statement.targets if isinstance(statement, ast.Assign) else [statement.target])
        for node in ast.walk(target)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]


def _iter_executed_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Flatten `if` and `try` statements into their blocks, and into an `assert` for each of their expressions.

    Unlike `iter_statements`, this includes `if TYPE_CHECKING`, which a worker may run to convert an argument.
    """
    for statement in body:
        if isinstance(statement, ast.If):
            yield ast.copy_location(ast.Assert(statement.test), statement)
            match statement.test:
                case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                    yield from _iter_executed_statements(statement.orelse)
                case _:
                    yield from _iter_executed_statements([*statement.body, *statement.orelse])
        elif isinstance(statement, ast.Try) and not any(handler.name for handler in statement.handlers):
            yield from _iter_executed_statements(statement.body)
            for handler in statement.handlers:
                if handler.type:
                    yield ast.copy_location(ast.Assert(handler.type), handler)
                yield from _iter_executed_statements(handler.body)
            yield from _iter_executed_statements([*statement.orelse, *statement.finalbody])
        else:
            yield statement


def _iter_member_names(class_node: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(class_node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, DefinitionNode):
                    yield member.name
                elif isinstance(member, ast.Assign | ast.AnnAssign):
                    yield from get_assigned_names(member)
