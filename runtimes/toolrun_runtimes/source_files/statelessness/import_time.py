"""Checks that importing a module has no side effect, and creates the same values in every worker.

Such an import calls no function of the project, so no closure, instance or iterator outlives it. The only mutable
objects that it creates are lists, dicts and sets in top-level variables, and `references` checks that those are only
read. `mutability` defines the term "container depth".
"""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress

from toolrun_runtimes.source_files.ast_parsing import DefinitionNode, FunctionNode, get_dotted_name
from toolrun_runtimes.source_files.statelessness import allow_list
from toolrun_runtimes.source_files.statelessness.scopes import (
    ModuleScope,
    ProjectScopes,
    Target,
    UnprovedCode,
    get_assigned_names,
)
from toolrun_worker.frameworks import find_framework_adapter

# The container depth of a framework's server or agent, for which no use counts as a read.
SERVER_DEPTH = 10**6
# The container depth of a framework's tool object, whose attributes are mutable at any depth.
TOOL_DEPTH = 10**3
INITIALIZER_NAMES = ("__init__", "__post_init__")

# The container depth of each method's result, if the receiver and the arguments have only immutable items.
_RESULT_DEPTHS_BY_METHOD = {
    **dict.fromkeys(("encode", "format", "get", "join", "lower", "lstrip", "replace", "rstrip", "strip", "upper"), 0),
    **dict.fromkeys(("copy", "split", "splitlines", "union"), 1),
}
_VIEW_METHODS = ("items", "keys", "values")
# These may return one of their arguments.
_SELECTING_FUNCTIONS = ("builtins.max", "builtins.min", "builtins.sum", "builtins.dict.fromkeys")
_COPYING_FUNCTIONS = ("builtins.", "collections.")
# Keyword arguments that only a schema uses.
_METADATA_KEYWORDS = ("examples", "json_schema_extra")
# A tool decorator's keyword that contains one of these words makes the framework keep results or count calls.
_STATEFUL_KEYWORD_PATTERN = re.compile("cache|usage")
# pydantic treats a member with one of these annotations as a class attribute.
_CLASS_ATTRIBUTE_ANNOTATION_PATTERN = re.compile("ClassVar|Final")
_LOGGING_SETUP_KEYWORDS = ("datefmt", "format", "level", "style")


class ImportTimeChecker:
    """Checks top-level statements, and computes the container depth of variables. Methods raise `UnprovedCode`.

    Attributes:
        approved_nodes: The decorators and callees that are allowed only where they were found.
    """

    def __init__(self, project: ProjectScopes) -> None:
        self.approved_nodes: set[ast.AST] = set()
        self._project = project
        # None while a variable's depth is being computed.
        self._variable_depths: dict[tuple[str, str], int | None] = {}

    def check_statement(self, scope: ModuleScope, statement: ast.stmt) -> None:
        """Check the part of the top-level `statement` that runs at import."""
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef() if not allow_list.is_special_name(statement.name):
                self._check_function(scope, statement)
            case ast.ClassDef():
                self._check_class(scope, statement)
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign() | ast.TypeAlias() | ast.Assert():
                self._compute_max_depth(scope, _get_child_expressions(statement))
            case ast.Expr(ast.Call() as call) if self._is_logging_setup(scope, call):
                self.approved_nodes.add(call.func)
                self._compute_max_depth(scope, (keyword.value for keyword in call.keywords))
            case ast.Expr():
                self._compute_depth(scope, statement.value)
            case ast.Import() | ast.ImportFrom() | ast.Pass() | ast.Raise():
                pass
            case _:
                raise UnprovedCode(statement, "runs code at import")

    def get_variable_depth(self, target: Target, reference: ast.AST) -> int:
        """Return the container depth of the variable `target`, which `reference` uses."""
        assert target.scope
        key = (target.scope.path, target.name)
        if key not in self._variable_depths:
            self._variable_depths[key] = None
            with suppress(UnprovedCode):
                self._variable_depths[key] = max(
                    self._compute_depth(target.scope, value)
                    if isinstance(value, ast.expr)
                    else TOOL_DEPTH * self._has_tool_decorator(target.scope, value)
                    for value in target.scope.values[target.name]
                )
        if (depth := self._variable_depths[key]) is None:
            raise UnprovedCode(reference, f"uses `{target.name}`, which is not a constant")
        return depth

    def _has_tool_decorator(self, scope: ModuleScope, definition: ast.AST) -> bool:
        """Return whether a decorator may replace `definition` with a framework's tool object."""
        return any(
            self._project.get_library_name(scope, getattr(decorator, "func", decorator)) not in allow_list.DECORATORS
            for decorator in getattr(definition, "decorator_list", ())
        )

    def _check_function(self, scope: ModuleScope, function: FunctionNode | ast.Lambda) -> None:
        parameters = function.args
        for default in filter(None, (*parameters.defaults, *parameters.kw_defaults)):
            if self._compute_depth(scope, default):
                raise UnprovedCode(default, "has a mutable default argument")
        if not isinstance(function, ast.Lambda):
            annotations = [node.annotation for node in ast.iter_child_nodes(parameters) if isinstance(node, ast.arg)]
            self._compute_max_depth(scope, filter(None, (*annotations, function.returns)))
            self._check_decorators(scope, function)

    def _check_decorators(self, scope: ModuleScope, definition: DefinitionNode) -> None:
        for decorator in definition.decorator_list:
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            if self._project.get_library_name(scope, callee) in allow_list.DECORATORS or self._is_tool_marker(
                scope, decorator
            ):
                self._approve_call(scope, decorator)
            else:
                raise UnprovedCode(decorator, f"uses the decorator `@{get_dotted_name(callee) or '...'}`")

    def _check_class(self, scope: ModuleScope, class_node: ast.ClassDef) -> None:
        self._check_decorators(scope, class_node)
        self._compute_max_depth(scope, class_node.bases)
        bases = [base.value if isinstance(base, ast.Subscript) else base for base in class_node.bases]
        base_names = [self._project.get_library_name(scope, base) for base in bases]
        # A project class as a mixin could add an initializer to an enum.
        if (len(bases) > 1 and not all(base_names)) or not all(
            isinstance(keyword.value, ast.Constant) for keyword in class_node.keywords
        ):
            raise UnprovedCode(class_node, f"gives `{class_node.name}` a mixin or a metaclass")
        # The members of an enum are instances that outlive a call.
        is_enum = any(self._may_be_enum(scope, base) for base in bases)
        if is_enum and any(
            self._project.get_library_name(scope, decorator) != "enum.unique" for decorator in class_node.decorator_list
        ):
            raise UnprovedCode(class_node, f"decorates the enum `{class_node.name}`")
        for member in class_node.body:
            if isinstance(member, DefinitionNode):
                names = [member.name]
                if isinstance(member, ast.ClassDef):
                    self._check_class(scope, member)
                else:
                    self._check_function(scope, member)
                if self._has_tool_decorator(scope, member):
                    raise UnprovedCode(member, "defines a tool object as a class attribute")
            elif isinstance(member, ast.Assign | ast.AnnAssign):
                names = get_assigned_names(member)
                self._compute_max_depth(scope, _get_child_expressions(member))
                # pydantic copies the default of a field for each instance. Code cannot read `model_config`.
                is_field = base_names == ["pydantic.BaseModel"] and self._is_pydantic_field(scope, member)
                is_unshared = is_field or names == ["model_config"]
                if member.value and self._compute_depth(scope, member.value) and not is_unshared:
                    raise UnprovedCode(member, "defines a mutable class attribute")
            elif isinstance(member, ast.Pass) or (
                isinstance(member, ast.Expr) and isinstance(member.value, ast.Constant)
            ):
                continue
            else:
                raise UnprovedCode(member, "runs code at import")
            # An enum calls this method at import, to create the values of its members.
            if "_generate_next_value_" in names:
                raise UnprovedCode(member, "runs code at import")
            for name in filter(allow_list.is_special_name, names):
                if name not in allow_list.SPECIAL_MEMBER_NAMES or (is_enum and name in INITIALIZER_NAMES):
                    raise UnprovedCode(member, f"defines `{class_node.name}.{name}`")

    def _is_pydantic_field(self, scope: ModuleScope, member: ast.Assign | ast.AnnAssign) -> bool:
        return isinstance(member, ast.AnnAssign) and not any(
            _CLASS_ATTRIBUTE_ANNOTATION_PATTERN.search(self._project.get_library_name(scope, node) or ast.unparse(node))
            for node in ast.walk(member.annotation)
            if isinstance(node, ast.expr)
        )

    def _may_be_enum(self, scope: ModuleScope, base: ast.AST) -> bool:
        targets = self._project.resolve_name(scope, get_dotted_name(base))
        return not targets or any(
            target.name.startswith("enum.")
            if target.scope is None
            else target.attributes
            or any(
                not isinstance(value, ast.ClassDef) or self._may_be_enum(target.scope, parent)
                for value in target.scope.values[target.name]
                for parent in getattr(value, "bases", [value])
            )
            for target in targets
        )

    def _compute_max_depth(self, scope: ModuleScope, nodes: Iterable[ast.expr], is_consumed: bool = False) -> int:
        return max((self._compute_depth(scope, node, is_consumed) for node in nodes), default=0)

    def _compute_depth(self, scope: ModuleScope, node: ast.expr, is_consumed: bool = False) -> int:
        """Return an upper bound of the container depth of `node`. It may be an iterator only if `is_consumed`."""
        match node:
            case ast.Constant():
                return 0
            case ast.Name() | ast.Attribute() if dotted_name := get_dotted_name(node):
                targets = self._project.resolve_name(scope, dotted_name) if isinstance(node.ctx, ast.Load) else []
                depths = (
                    self.get_variable_depth(target, node)
                    if target.scope
                    else target.name == allow_list.ENVIRONMENT_NAME
                    for target in targets
                )
                return max(depths, default=0)
            case ast.Call():
                return self._compute_call_depth(scope, node, is_consumed)
            case ast.Lambda():
                self._check_function(scope, node)
                return 0
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                for generator in node.generators:
                    self._compute_max_depth(scope, generator.ifs)
                    # The loop variables count as immutable.
                    if self._compute_depth(scope, generator.iter, is_consumed=True) > 1:
                        raise UnprovedCode(generator.iter, "iterates over mutable items at import")
                if isinstance(node, ast.GeneratorExp) and not is_consumed:
                    raise UnprovedCode(node, "keeps an iterator")
                return 1 + self._compute_max_depth(scope, _get_child_expressions(node))
            case ast.NamedExpr() | ast.TemplateStr() | ast.Await() | ast.Yield() | ast.YieldFrom():
                raise UnprovedCode(node, "runs code at import")
        depth = self._compute_max_depth(scope, _get_child_expressions(node))
        match node:
            case ast.List() | ast.Set() | ast.Dict():
                return depth + 1
            case ast.Tuple():
                return depth and depth + 1
            case ast.Starred():
                return max(depth - 1, 0)
            case ast.Subscript() if not isinstance(node.slice, ast.Slice):
                return max(self._compute_depth(scope, node.value) - 1, 0)
            case ast.Compare() | ast.JoinedStr():
                return 0
        return depth

    def _compute_call_depth(self, scope: ModuleScope, call: ast.Call, is_consumed: bool) -> int:
        name = self._project.get_library_name(scope, call.func)
        if self._is_tool_marker(scope, call):
            self._approve_call(scope, call)
            return TOOL_DEPTH
        if find_framework_adapter(name) and name.rpartition(".")[2] in allow_list.SERVER_CLASS_NAMES:
            self._approve_call(scope, call)
            return SERVER_DEPTH
        # The greatest container depth of a positional argument that the result cannot expose.
        max_argument_depth = 0
        if name in allow_list.CONSTANT_FUNCTIONS or name in allow_list.CONTAINER_FUNCTIONS:
            result_depth = int(name in allow_list.CONTAINER_FUNCTIONS)
            if name.startswith(_COPYING_FUNCTIONS) and (name not in _SELECTING_FUNCTIONS or has_single_argument(call)):
                max_argument_depth = 1
        elif name in allow_list.ITERATOR_FUNCTIONS and is_consumed:
            result_depth = max_argument_depth = 1
        elif method := self._get_builtin_method_name(scope, call.func, is_consumed):
            result_depth, max_argument_depth = _RESULT_DEPTHS_BY_METHOD.get(method, 1), int(method in ("join", "union"))
        else:
            raise UnprovedCode(call, f"calls `{get_dotted_name(call.func) or '...'}` at import")
        keywords = [keyword for keyword in call.keywords if keyword.arg not in _METADATA_KEYWORDS]
        keyword_depth = self._compute_max_depth(scope, (keyword.value for keyword in call.keywords))
        if not name.startswith("pydantic."):
            keywords = call.keywords
        if (
            self._compute_max_depth(scope, call.args, is_consumed=bool(max_argument_depth)) > max_argument_depth
            or (keyword_depth and self._compute_max_depth(scope, (keyword.value for keyword in keywords)))
            # `key` is a function that the callee calls.
            or any(keyword.arg == "key" for keyword in keywords)
        ):
            raise UnprovedCode(
                call, f"passes a mutable value or a function to `{get_dotted_name(call.func)}` at import"
            )
        return result_depth

    def _get_builtin_method_name(self, scope: ModuleScope, callee: ast.expr, is_consumed: bool) -> str | None:
        """Return the name of `callee` if it is a known method of a string, or of a container of immutable items."""
        if not isinstance(callee, ast.Attribute) or callee.attr in self._project.declared_attributes:
            return None
        is_known = callee.attr in _RESULT_DEPTHS_BY_METHOD or (is_consumed and callee.attr in _VIEW_METHODS)
        targets = self._project.resolve_name(scope, get_dotted_name(callee))
        # A target without attributes is a function of a module, such as `requests.get`.
        is_method = all(target.attributes for target in targets)
        return callee.attr if is_known and is_method and self._compute_depth(scope, callee.value) <= 1 else None

    def _is_tool_marker(self, scope: ModuleScope, node: ast.expr) -> bool:
        """Return whether `node` is a supported framework's tool decorator, or a call of one of its tool builders."""
        detector = scope.marker_detector
        if not (detector.is_tool_decorator(node) or detector.is_tool_builder(node)):
            return False
        if any(
            keyword.arg is None or _STATEFUL_KEYWORD_PATTERN.search(keyword.arg)
            for keyword in getattr(node, "keywords", ())
        ):
            return False
        targets = self._project.resolve_name(scope, get_dotted_name(node.func if isinstance(node, ast.Call) else node))
        return bool(targets) and all(
            self.get_variable_depth(target, node) == SERVER_DEPTH
            if target.scope
            else find_framework_adapter(target.name)
            for target in targets
        )

    def _is_logging_setup(self, scope: ModuleScope, call: ast.Call) -> bool:
        return (
            self._project.get_library_name(scope, call.func) == allow_list.LOGGING_SETUP_NAME
            and not call.args
            and all(keyword.arg in _LOGGING_SETUP_KEYWORDS for keyword in call.keywords)
        )

    def _approve_call(self, scope: ModuleScope, node: ast.expr) -> None:
        """Approve a decorator or the callee of a call, and check the arguments, which the code cannot reach again."""
        self.approved_nodes.add(node.func if isinstance(node, ast.Call) else node)
        if isinstance(node, ast.Call):
            self._compute_max_depth(scope, (*node.args, *(keyword.value for keyword in node.keywords)))


def has_single_argument(call: ast.Call) -> bool:
    """Return whether `call` passes exactly one positional argument."""
    return len(call.args) == 1 and not isinstance(call.args[0], ast.Starred)


def _get_child_expressions(node: ast.AST) -> list[ast.expr]:
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
