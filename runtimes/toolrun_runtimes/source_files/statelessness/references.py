"""Checks that code uses only allowed names and attributes, and only reads the containers of its modules.

A container of a module can be modified only through a reference to it. So if no reference is stored, returned or passed
to unknown code, every object that the code can modify was created by the current call.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress

from toolrun_runtimes.source_files.ast_parsing import FunctionNode, Import, get_dotted_name, read_import_statement
from toolrun_runtimes.source_files.statelessness import allow_list
from toolrun_runtimes.source_files.statelessness.import_time import (
    INITIALIZER_NAMES,
    SERVER_DEPTH,
    TOOL_DEPTH,
    ImportTimeChecker,
    has_single_argument,
)
from toolrun_runtimes.source_files.statelessness.scopes import ModuleScope, ProjectScopes, Target, UnprovedCode
from toolrun_worker.frameworks import find_framework_adapter

_COMPREHENSION_TYPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MODULE_CONSTANT_NAMES = ("__all__", "__doc__", "__file__", "__name__", "__version__")

# The following uses of a container do not modify it. The first of each pair keeps no reference to any part of it. The
# second may return its items.
_INSPECTING_FUNCTIONS = frozenset((
    "builtins.bool", "builtins.isinstance", "builtins.len", "builtins.print", "builtins.repr", "builtins.str",
    "json.dumps",
))  # fmt: skip
_ITERATING_FUNCTIONS = frozenset(
    f"builtins.{name}"
    for name in ("all", "any", "dict", "enumerate", "frozenset", "list", "max", "min", "reversed", "set", "sorted",
                 "sum", "tuple", "zip")
)  # fmt: skip
_INSPECTING_METHODS = ("count", "index", "isdisjoint", "issubset", "issuperset", "keys")
_ITERATING_METHODS = ("copy", "difference", "intersection", "items", "union", "values")
# Methods of strings and sets that only read their argument.
_ARGUMENT_READING_METHODS = ("difference", "intersection", "isdisjoint", "issubset", "join", "translate", "union")


class ReferenceChecker:
    """Checks the top-level statements of the module `scope`, after `import_checker` has checked them."""

    def __init__(self, project: ProjectScopes, import_checker: ImportTimeChecker, scope: ModuleScope) -> None:
        self._project = project
        self._import_checker = import_checker
        self._scope = scope
        self._parents: dict[ast.AST, ast.AST] = {}
        self._local_names: frozenset[str] = frozenset()

    def iter_failures(self, statement: ast.stmt) -> Iterator[UnprovedCode]:
        """Yield an error for each part of `statement` that may keep state, in no particular order."""
        self._parents = parents = {}
        stack: list[tuple[ast.AST, frozenset[str]]] = [(statement, frozenset())]
        while stack:
            node, self._local_names = stack.pop()
            try:
                for child, local_names in self._check_node(node):
                    parents[child] = node
                    stack.append((child, local_names))
            except UnprovedCode as failure:
                yield failure

    def _check_node(self, node: ast.AST) -> Iterator[tuple[ast.AST, frozenset[str]]]:
        """Check `node` itself. Yield each child that remains to be checked, with the local variables that it sees."""
        local_names = inner_names = self._local_names
        if isinstance(node, ast.Constant | ast.expr_context):
            return
        if isinstance(node, ast.Attribute):
            self._check_attribute_write(node)
        if isinstance(node, ast.Name | ast.Attribute) and (dotted_name := get_dotted_name(node)):
            self._check_reference(node, dotted_name)
            return
        if isinstance(node, ast.Attribute):
            if not (node.attr == "__init__" and self._get_callee_name(node.value) == "builtins.super"):
                self._check_attributes(node, [node.attr])
        elif isinstance(node, ast.MatchClass):
            self._check_attributes(node, node.kwd_attrs)
        elif isinstance(node, ast.Global):
            raise UnprovedCode(node, f"declares `global {node.names[0]}`")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for imported in read_import_statement(node):
                self._check_import(node, imported)
        elif isinstance(node, ast.ClassDef) and not isinstance(self._parents.get(node), ast.ClassDef | None):
            raise UnprovedCode(node, "defines a class in a function")
        elif isinstance(node, FunctionNode | ast.Lambda):
            inner_names = _find_local_names(node, local_names)
        elif isinstance(node, _COMPREHENSION_TYPES):
            yield from _iter_comprehension_children(node, local_names)
            return
        elif isinstance(node, ast.comprehension):
            yield from ((child, local_names) for child in (node.target, *node.ifs))
            return
        for child in ast.iter_child_nodes(node):
            is_in_body = isinstance(child, ast.stmt) or child is getattr(node, "body", None)
            if child is getattr(node, "annotation", None):
                child = _parse_string_annotation(child)
            yield child, inner_names if is_in_body else local_names

    def _check_import(self, node: ast.stmt, imported: Import) -> None:
        name = ".".join(filter(None, (imported.module, imported.member)))
        if resolved := self._scope.resolved_imports.get(imported):
            # An installed library takes precedence over a fallback module.
            is_allowed = not (resolved.is_fallback and imported.module in allow_list.IMPORTABLE_NAMES)
        elif imported.level or imported not in self._scope.resolved_imports:
            is_allowed = False
        elif find_framework_adapter(name):
            is_allowed = (
                not imported.member
                or imported.member in allow_list.SERVER_CLASS_NAMES
                or self._scope.marker_detector.is_tool_decorator(ast.Name(imported.bound_name))
                or _is_framework_type(name)
            )
        else:
            is_allowed = name in allow_list.IMPORTABLE_NAMES
        if not is_allowed:
            raise UnprovedCode(node, f"imports `{name}`")

    def _check_reference(self, node: ast.Name | ast.Attribute, dotted_name: str) -> None:
        variable, *attributes = dotted_name.split(".")
        if (not attributes and not isinstance(node.ctx, ast.Load)) or node in self._import_checker.approved_nodes:
            return
        self._check_attributes(node, [name for name in attributes if allow_list.is_special_name(name)])
        # In a class, a name with this prefix is mangled and refers to another variable.
        if variable.startswith("__") and variable not in _MODULE_CONSTANT_NAMES:
            raise UnprovedCode(node, f"uses `{variable}`")
        is_resolvable = variable not in self._local_names and variable not in ("__doc__", "__name__")
        targets = self._project.resolve_name(self._scope, dotted_name) if is_resolvable else []
        if not targets:
            self._check_attributes(node, attributes)
        for target in targets:
            if target.scope:
                depth = self._import_checker.get_variable_depth(target, node)
                is_tool = TOOL_DEPTH <= depth < SERVER_DEPTH and not target.attributes
                if is_tool and self._is_called_or_collected(node):
                    continue
                if depth and not self._is_read_only(node, target.attributes, depth):
                    raise UnprovedCode(node, f"may modify `{target.name}`")
                self._check_attributes(node, target.attributes)
            elif not self._is_allowed_library_use(node, target):
                raise UnprovedCode(node, f"uses `{target.name.removeprefix('builtins').lstrip('.')}`")

    def _is_allowed_library_use(self, node: ast.expr, target: Target) -> bool:
        name, parent = target.name, self._parents.get(node)
        if name == allow_list.TYPE_NAME:
            if isinstance(parent, ast.Call) and parent.func is node and has_single_argument(parent):
                # The result is `type` itself if the argument is a class.
                node, parent = parent, self._parents.get(parent)
            return (
                self._is_inspected(node)
                or (isinstance(parent, ast.Attribute) and parent.attr == "__name__")
                or (parent is not None and self._get_callee_name(parent) == "builtins.isinstance")
            )
        if allow_list.is_allowed_library_name(name):
            return True
        if f"{name}.".startswith(f"{allow_list.ENVIRONMENT_NAME}."):
            return self._is_read_only(node, tuple(name.split(".")[2:]), 1)
        if name in allow_list.STREAM_NAMES:
            return isinstance(parent, ast.keyword) and self._get_callee_name(self._parents[parent]) == "builtins.print"
        if name == allow_list.URLOPEN_NAME:
            # Without `data`, it sends a GET request.
            return (
                isinstance(parent, ast.Call)
                and parent.func is node
                and has_single_argument(parent)
                and all(keyword.arg == "timeout" for keyword in parent.keywords)
            )
        return _is_framework_type(name)

    def _check_attributes(self, node: ast.AST, names: list[str] | tuple[str, ...]) -> None:
        for name in names:
            is_declared = name in self._project.declared_attributes and not allow_list.is_special_name(name)
            if name in allow_list.RESERVED_ATTRIBUTE_NAMES or not (is_declared or name in allow_list.ATTRIBUTE_NAMES):
                raise UnprovedCode(node, f"uses the attribute `{name}`")

    def _check_attribute_write(self, node: ast.Attribute) -> None:
        """Only an initializer may assign an attribute, and only of its own instance."""
        if isinstance(node.ctx, ast.Load):
            return
        function: ast.AST | None = node
        while function and not isinstance(function, FunctionNode):
            function = self._parents.get(function)
        if not (
            isinstance(function, FunctionNode)
            and function.name in INITIALIZER_NAMES
            and not function.decorator_list
            and isinstance(self._parents.get(function), ast.ClassDef)
            and isinstance(node.value, ast.Name)
            and [node.value.id]
            == [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)][:1]
            and [_get_bound_name(child) for child in ast.walk(function)].count(node.value.id) == 1
        ):
            raise UnprovedCode(node, f"assigns `{get_dotted_name(node) or node.attr}`")

    def _is_read_only(self, node: ast.AST, attributes: tuple[str, ...], depth: int) -> bool:
        """Return whether `node`, which is a container of `depth` followed by `attributes`, only reads the container."""
        if depth >= SERVER_DEPTH or len(attributes) > 1:
            return False
        method = attributes[0] if attributes else None
        while depth:
            parent = self._parents.get(node)
            if method:
                if not (isinstance(parent, ast.Call) and parent.func is node):
                    return False
                if method != "get":
                    return method in _INSPECTING_METHODS or (depth == 1 and method in _ITERATING_METHODS)
                node, depth, method = parent, depth - 1, None
            elif isinstance(parent, ast.Attribute):
                node, method = parent, parent.attr
            elif isinstance(parent, ast.Subscript) and parent.value is node:
                if not isinstance(parent.ctx, ast.Load) or (isinstance(parent.slice, ast.Slice) and depth > 1):
                    return False
                node, depth = parent, depth - 1
            else:
                return self._is_inspected(node) or (depth == 1 and self._is_iterated(node))
        return True

    def _is_called_or_collected(self, node: ast.AST) -> bool:
        """Return whether the tool object `node` is called, or only stored in a top-level variable or a server."""
        parent = self._parents.get(node)
        if isinstance(parent, ast.Call) and parent.func is node:
            return True
        while isinstance(parent, ast.List | ast.Tuple | ast.Dict | ast.Starred | ast.BinOp | ast.keyword):
            parent = self._parents.get(parent)
        if isinstance(parent, ast.Call):
            return parent.func in self._import_checker.approved_nodes
        return isinstance(parent, ast.Assign | ast.AnnAssign) and parent not in self._parents

    def _is_inspected(self, node: ast.AST) -> bool:
        """Return whether the parent of `node` keeps no reference to `node` or to its items."""
        match parent := self._parents.get(node):
            case ast.Compare() | ast.FormattedValue() | ast.UnaryOp(ast.Not()):
                return True
            case ast.If() | ast.IfExp() | ast.While():
                return parent.test is node
            case ast.Call(ast.Attribute(ast.Constant(), "join")):
                return True
            case ast.Call() if parent.args[:1] == [node]:
                if (callee_name := self._get_callee_name(parent)) == "copy.deepcopy":
                    # `memo` receives a reference to the original.
                    return len(parent.args) == 1 and not parent.keywords
                has_callback = any(keyword.arg in (None, "cls", "default") for keyword in parent.keywords)
                return callee_name in _INSPECTING_FUNCTIONS and not has_callback
        return False

    def _is_iterated(self, node: ast.AST) -> bool:
        """Return whether the parent of `node` keeps no reference to `node`, although it may keep its items."""
        match parent := self._parents.get(node):
            case ast.BinOp() | ast.Starred() | ast.YieldFrom() | ast.keyword(None):
                return True
            case ast.For() | ast.AugAssign():
                return node is not parent.target
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return any(generator.iter is node for generator in parent.generators)
            case ast.Dict():
                return any(key is None and value is node for key, value in zip(parent.keys, parent.values, strict=True))
            case ast.keyword("headers" | "params"):
                return self._get_callee_name(self._parents[parent]) in allow_list.HTTP_FUNCTIONS
            case ast.Call() if self._get_callee_name(parent) in _ITERATING_FUNCTIONS:
                # With several arguments, `max`, `min` and `sum` may return one of them.
                return len(parent.args) == 1 or self._get_callee_name(parent) in allow_list.ITERATOR_FUNCTIONS
            case ast.Call(ast.Attribute(attr=method) as callee) if method in _ARGUMENT_READING_METHODS:
                targets = self._project.resolve_name(self._scope, get_dotted_name(callee))
                return method not in self._project.declared_attributes and all(target.attributes for target in targets)
        return False

    def _get_callee_name(self, node: ast.AST) -> str:
        """Return the qualified name of the library function that `node` calls, or `""`."""
        if not isinstance(node, ast.Call) or get_dotted_name(node.func).partition(".")[0] in self._local_names:
            return ""
        return self._project.get_library_name(self._scope, node.func)


def _is_framework_type(qualified_name: str) -> bool:
    """Return whether the name is a framework's exception class, or the class of the context that it injects."""
    adapter, name = find_framework_adapter(qualified_name), qualified_name.rpartition(".")[2]
    return adapter is not None and (
        ("Context" in name and name in adapter.injected_parameters) or name.endswith(("Error", "Exception"))
    )


def _iter_comprehension_children(
    node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp, outer_names: frozenset[str]
) -> Iterator[tuple[ast.AST, frozenset[str]]]:
    """Yield the children and the iterables of `node`. The first iterable is evaluated in the enclosing scope."""
    inner_names = outer_names.union(
        filter(None, (_get_bound_name(child) for generator in node.generators for child in ast.walk(generator.target)))
    )
    yield from ((child, inner_names) for child in ast.iter_child_nodes(node))
    for index, generator in enumerate(node.generators):
        yield generator.iter, inner_names if index else outer_names


def _find_local_names(function: FunctionNode | ast.Lambda, outer_names: frozenset[str]) -> frozenset[str]:
    """Return the variables of `function` and of its enclosing functions, except those that an import binds."""
    names = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    imported_names: set[str] = set()
    stack: list[ast.AST] = [*function.body] if isinstance(function.body, list) else [function.body]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported_names.update(imported.bound_name for imported in read_import_statement(node))
        elif isinstance(node, ast.comprehension):
            stack += (node.iter, *node.ifs)
        else:
            names.add(_get_bound_name(node))
            if not isinstance(node, FunctionNode | ast.Lambda | ast.ClassDef | ast.Name | ast.Constant):
                stack += ast.iter_child_nodes(node)
    return (outer_names | names) - imported_names


def _get_bound_name(node: ast.AST) -> str:
    """Return the variable that `node` itself binds, or `""`."""
    if isinstance(node, ast.Name):
        return "" if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.arg):
        return node.arg
    if isinstance(node, ast.alias):
        return node.asname or node.name
    return getattr(node, "name", None) or getattr(node, "rest", None) or ""


def _parse_string_annotation(annotation: ast.AST) -> ast.AST:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        with suppress(SyntaxError, ValueError):
            return ast.increment_lineno(ast.parse(annotation.value, mode="eval").body, annotation.lineno - 1)
    return annotation
