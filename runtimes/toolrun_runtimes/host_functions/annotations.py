"""Converts the annotations of a registered function or class to a form that its worker can resolve.

The worker does not have the defining module. An annotation that the host cannot evaluate is therefore sent as a
forward reference with a namespace, which holds the module variables and the `TYPE_CHECKING` statements that the
annotation uses. The host never executes those statements.
"""

import ast
import inspect
import sys
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from toolrun_runtimes.host_functions.project_modules import resolve_import_names
from toolrun_runtimes.source_files.ast_parsing import get_callee_name, read_import_statement
from toolrun_worker.arguments.annotations import AnnotationScope, create_unchecked_type, get_declared_annotations
from toolrun_worker.arguments.sources import TYPE_CHECKING_KEY, find_type_checking_statements

# The variable in a forward reference's namespace that holds a partly evaluated annotation, such as `list["Path"]`.
_WRAPPED_ANNOTATION_NAME = "__toolrun_annotation__"


class PortableAnnotations:
    """Converts annotations for one pickle.

    The modules that their `TYPE_CHECKING` statements may import are added to `imports`. A value for which
    `find_pickling_error` returns a message is replaced by an unchecked type.
    """

    def __init__(self, imports: set[str], find_pickling_error: Callable[[object], str | None]) -> None:
        self._imports = imports
        self._find_pickling_error = find_pickling_error

    def get_annotations(self, owner: FunctionType | type) -> dict[str, Any]:
        """Return the annotations of `owner`: evaluated if all of them can be, else bound with `bind_annotation`."""
        with suppress(Exception):
            declared_annotations = inspect.get_annotations(owner)
            hints = typing.get_type_hints(owner, include_extras=True) if declared_annotations else {}
            return {name: self._replace_unpicklable(hints[name]) for name in declared_annotations}
        scope = AnnotationScope.from_owner(inspect.unwrap(owner) if isinstance(owner, FunctionType) else owner)
        return {
            name: self.bind_annotation(annotation, scope)
            for name, annotation in get_declared_annotations(owner).items()
        }

    def bind_annotation(self, annotation: Any, scope: AnnotationScope) -> Any:
        """Return a `ForwardRef` whose namespace has the names from `scope` that `annotation` needs.

        An annotation that contains no forward reference needs no namespace, and is not wrapped.
        """
        if isinstance(annotation, str | ForwardRef):
            expression, scope = scope.enter_reference(annotation)
            return _create_reference(expression, self._build_namespace([expression], scope))
        if expressions := list(_iter_forward_references(annotation)):
            names = self._build_namespace(expressions, scope)
            return _create_reference(
                _WRAPPED_ANNOTATION_NAME, names | {_WRAPPED_ANNOTATION_NAME: self._replace_unpicklable(annotation)}
            )
        return self._replace_unpicklable(annotation)

    def build_class_namespace(self, owner: type) -> dict[str, Any]:
        """Return the namespace that the annotations of `owner` need, for a library that evaluates them itself."""
        expressions = inspect.get_annotations(owner, format=Format.STRING).values()
        return self._build_namespace(list(expressions), AnnotationScope.from_owner(owner))

    def reduce_reference(self, reference: ForwardRef) -> tuple[Any, ...]:
        """Return the `__reduce__` value of `reference`, with only the names that it needs.

        The default would pickle the entire namespace of its module, or fail on its code object.
        """
        namespace, owner = getattr(reference, "__globals__", None), getattr(reference, "__owner__", None)
        if not (namespace and TYPE_CHECKING_KEY in namespace):
            module = sys.modules.get(reference.__forward_module__ or "")
            if namespace or owner or module:
                namespace = self.bind_annotation(reference, AnnotationScope.from_owner(owner)).__globals__
        return ForwardRef, (reference.__forward_arg__,), (None, {"__globals__": namespace})

    def _replace_unpicklable(self, value: Any) -> Any:
        if (error := self._find_pickling_error(value)) is None:
            return value
        return create_unchecked_type(
            f"its annotation cannot be sent to a worker ({error}). Create locks, connections and open files outside "
            "the annotated class, or use `Any`"
        )

    def _build_namespace(self, expressions: list[str], scope: AnnotationScope) -> dict[str, Any]:
        """Return the variables and `TYPE_CHECKING` statements from `scope` that `expressions` need, as a namespace."""
        type_parameters = {parameter.__name__: parameter for parameter in getattr(scope.owner, "__type_params__", ())}
        owner_binding = {scope.owner.__name__: scope.owner} if isinstance(scope.owner, type) else {}
        visible_names = scope.global_names | scope.local_names | owner_binding | type_parameters
        package = scope.global_names.get("__package__")
        names: dict[str, Any] = {"__name__": scope.global_names.get("__name__"), "__package__": package}
        statements: dict[str, None] = {}
        queue = list(dict.fromkeys(name for expression in expressions for name in _iter_variable_names(expression)))
        for name in queue:
            if name in visible_names:
                names[name] = self._replace_unpicklable(visible_names[name])
                continue
            for statement in find_type_checking_statements(scope.global_names, name):
                source = ast.unparse(statement)
                statements[source] = None
                imports = read_import_statement(statement)
                self._imports.update(
                    module for imported in imports for module in resolve_import_names(imported, package)
                )
                references = (node.id for node in ast.walk(statement) if isinstance(node, ast.Name))
                queue += [reference for reference in dict.fromkeys(references) if reference not in queue]
        return names | {TYPE_CHECKING_KEY: "\n".join(statements)}


def _create_reference(expression: str, namespace: dict[str, Any]) -> Any:
    reference: Any = ForwardRef(expression)
    reference.__globals__ = namespace
    return reference


def _iter_variable_names(expression: str) -> Iterator[str]:
    """Yield the variable names in the annotation `expression`, including those in nested string annotations."""
    try:
        queue: list[tuple[ast.AST, bool]] = [(ast.parse(f"({expression},)", mode="eval"), True)]
    except SyntaxError:
        return
    for node, is_type in queue:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name):
            yield node.id
        elif is_type and isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _iter_variable_names(node.value)
        # A string in a `Literal`, in the metadata of `Annotated` or in a call is a value, not a reference.
        special_form = get_callee_name(node).rpartition(".")[2] if isinstance(node, ast.Subscript) else ""
        if special_form == "Annotated" and isinstance(children[1], ast.Tuple):
            queue += ((annotated_type, is_type) for annotated_type in children[1].elts[:1])
        are_children_types = is_type and special_form not in ("Annotated", "Literal") and not isinstance(node, ast.Call)
        queue += ((child, are_children_types) for child in children)


def _iter_forward_references(annotation: Any) -> Iterator[str]:
    """Yield the source of each forward reference inside `annotation`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, str | ForwardRef):
        yield annotation if isinstance(annotation, str) else annotation.__forward_arg__
    elif origin is not typing.Literal:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from _iter_forward_references(argument)
