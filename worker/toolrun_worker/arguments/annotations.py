"""Reading and resolution of annotations.

Each annotation, and each name in it, is resolved separately. A name that cannot be resolved becomes an `UncheckedType`
and affects nothing else.
"""

from __future__ import annotations

import builtins
import collections.abc
import sys
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from toolrun_worker.serialization.sentinels import is_sentinel

if TYPE_CHECKING:
    import ast

_TYPING_NAMES = ("Annotated", "Any", "Literal", "NotRequired", "Optional", "Required", "Union")
# The list of the innermost active `skip_type_checking` context, or None outside of one.
_skipped_statements: ContextVar[list[ast.stmt] | None] = ContextVar("skipped_statements", default=None)


class SkippedStatementError(Exception):
    """A name is bound by a `TYPE_CHECKING` statement that was skipped because of `skip_type_checking`."""


@contextmanager
def skip_type_checking() -> Iterator[list[ast.stmt]]:
    """Skip all `TYPE_CHECKING` statements in this context. Yields a list that collects the skipped statements."""
    statements: list[ast.stmt] = []
    token = _skipped_statements.set(statements)
    try:
        yield statements
    finally:
        _skipped_statements.reset(token)


def get_declared_annotations(owner: Any) -> dict[str, Any]:
    """Return the annotations of a function, or of a class without its bases. They may contain forward references."""
    if sys.version_info >= (3, 14):
        try:
            return dict(owner.__annotations__)
        except Exception:
            from annotationlib import Format, get_annotations

            return get_annotations(owner, format=Format.FORWARDREF) if hasattr(owner, "__annotate__") else {}
    return dict(vars(owner).get("__annotations__", {}) if isinstance(owner, type) else owner.__annotations__)


def get_deferred_attribute(owner: Any, name: str) -> Any:
    """Return the lazily evaluated attribute `__{name}__` of a type alias or a type variable.

    `name` is "value", "bound", "constraints" or "default". If the evaluation fails, the result contains forward
    references or is an `UncheckedType`.
    """
    try:
        return getattr(owner, f"__{name}__")
    except Exception as error:
        if sys.version_info >= (3, 14):
            from annotationlib import Format, call_evaluate_function

            with suppress(Exception):
                return call_evaluate_function(getattr(owner, f"evaluate_{name}"), Format.FORWARDREF, owner=owner)
        return _create_unresolved_type(owner.__name__, error)


def get_special_form_name(annotation: object) -> str:
    """Return the name of a subscripted special form, such as "Literal", from `typing` or `typing_extensions`."""
    return str(getattr(typing.get_origin(annotation), "_name", ""))


def get_unpacked_type(annotation: Any) -> Any:
    """Return the `X` of `*X` or `Unpack[X]`, or None for any other annotation."""
    if get_special_form_name(annotation) == "Unpack":
        return typing.get_args(annotation)[0]
    if getattr(annotation, "__unpacked__", False):
        return annotation.__origin__[annotation.__args__]
    return None


def is_lazy_import(value: object) -> bool:
    """Return whether `value` is the proxy that a `lazy import` binds until the name is first used."""
    return type(value) is getattr(types, "LazyImportType", None)


class UncheckedType(type):
    """The metaclass of placeholders for types that cannot be checked.

    A placeholder is a class, so it is valid inside other annotations. Attribute access, subscription, calls and
    unpacking all yield the placeholder itself, so the rest of an annotation's expression can still be evaluated.
    """

    reason: str

    def __getattr__(cls, name: str) -> UncheckedType:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: object) -> UncheckedType:
        return cls

    def __call__(cls, *arguments: object, **keywords: object) -> UncheckedType:
        return cls

    def __iter__(cls) -> Iterator[UncheckedType]:
        yield cls


def create_unchecked_type(reason: str) -> UncheckedType:
    """Create a placeholder type. `reason` states the cause and the remedy, and is shown in a warning."""
    return UncheckedType("Unchecked", (), {"reason": reason})


class AnnotationScope:
    """The scope in which an annotation was written. It also serves as the `locals` mapping for `eval`.

    Attributes:
        global_names: The namespace of the module.
        owner: The function, class or type alias that has the annotation.
        type_variables: The converter that each type variable is bound to.
        local_names: The closure variables that a deferred annotation has captured.
    """

    def __init__(
        self,
        global_names: dict[str, Any],
        owner: object = None,
        type_variables: dict[Any, Any] | None = None,
        local_names: dict[str, Any] | None = None,
    ):
        self.global_names = global_names
        self.owner = owner
        self.type_variables = type_variables or {}
        self.local_names = local_names or {}

    @classmethod
    def from_owner(cls, owner: Any, type_variables: dict[Any, Any] | None = None) -> AnnotationScope:
        """Create the scope of the annotations of a function, a class or a type alias."""
        module = sys.modules.get(getattr(owner, "__module__", ""))
        global_names = getattr(owner, "__globals__", None) or getattr(module, "__dict__", {})
        return cls(global_names, owner, type_variables)

    def enter_reference(self, reference: str | typing.ForwardRef) -> tuple[str, AnnotationScope]:
        """Return the source of a forward reference, and the scope in which to evaluate it."""
        if isinstance(reference, str):
            return reference, self
        module = sys.modules.get(getattr(reference, "__forward_module__", None) or "")
        global_names = getattr(reference, "__globals__", None) or getattr(module, "__dict__", self.global_names)
        source, cells = reference.__forward_arg__, getattr(reference, "__cell__", None) or {}
        local_names = dict(getattr(reference, "__extra_names__", None) or {})
        for name, cell in (cells if isinstance(cells, dict) else {source: cells}).items():
            with suppress(ValueError):
                local_names[name] = cell.cell_contents
        return source, AnnotationScope(global_names, self.owner, self.type_variables, self.local_names | local_names)

    def resolve_annotation(self, annotation: Any) -> tuple[Any, AnnotationScope]:
        """Evaluate the outermost forward references. Return the result, and the scope of the references inside it."""
        scope = self
        # Under `from __future__ import annotations`, a quoted annotation evaluates to another string.
        for _ in range(3):
            if isinstance(annotation, (str, typing.ForwardRef)):
                source, scope = scope.enter_reference(annotation)
                annotation = scope.evaluate_expression(source)
        return annotation, scope

    def resolve_value(self, value: Any) -> Any:
        """Resolve an argument of `Literal` or a metadata item of `Annotated`, where a `str` is not a reference."""
        if not isinstance(value, typing.ForwardRef):
            return value
        source, scope = self.enter_reference(value)
        return scope.evaluate_expression(source)

    def evaluate_expression(self, source: str) -> Any:
        """Evaluate `source` in this scope, or return an `UncheckedType` if that fails.

        Like `typing.get_type_hints`, this executes the tool's code. The host must not call it for an untrusted tool.
        """
        expression = f"({source},)[0]" if source.startswith("*") else source
        try:
            return eval(expression, self.global_names, self)  # type: ignore[arg-type]
        except Exception as error:
            with suppress(Exception):
                return eval(expression, self.global_names, _SentinelFreeNames(self))  # type: ignore[arg-type]
            return _create_unresolved_type(source, error)

    def __getitem__(self, name: str) -> Any:
        """Return the value of `name`, or an `UncheckedType` if it cannot be resolved."""
        try:
            return self.get_value(name)
        except SkippedStatementError as error:
            return _create_unresolved_type(name, error)
        except (Exception, SystemExit) as error:
            # A standard name may have been imported inside an enclosing function that has already returned.
            if name in _TYPING_NAMES or name in collections.abc.__all__:
                return getattr(typing if name in _TYPING_NAMES else collections.abc, name)
            return _create_unresolved_type(name, error)

    def get_value(self, name: str) -> Any:
        """Return the value of `name`. Raises `NameError`, or the error of the statement that binds `name`."""
        for type_parameter in getattr(self.owner, "__type_params__", ()):
            if type_parameter.__name__ == name:
                return type_parameter
        if isinstance(self.owner, type):
            if name == self.owner.__name__:
                return self.owner
            class_attribute = vars(self.owner).get(name)
            if isinstance(class_attribute, type) or type(class_attribute).__name__ == "TypeAliasType":
                return class_attribute
        for namespace in (self.local_names, self.global_names, vars(builtins)):
            if name in namespace:
                return namespace[name].resolve() if is_lazy_import(namespace[name]) else namespace[name]
        from toolrun_worker.arguments.type_checking import load_type_checking_name

        return load_type_checking_name(self.global_names, name, _skip_statement)


class _SentinelFreeNames:
    """A view of a scope with `NoReturn` for each sentinel, because `int | MISSING` fails for a bare `object()`."""

    def __init__(self, scope: AnnotationScope) -> None:
        self._scope = scope

    def __getitem__(self, name: str) -> Any:
        value = self._scope[name]
        return typing.NoReturn if is_sentinel(value) else value


def _skip_statement(statement: ast.stmt, name: str) -> SkippedStatementError | None:
    """Inside `skip_type_checking`, record `statement` and return the error for `name`. Otherwise return None."""
    skipped_statements = _skipped_statements.get()
    if skipped_statements is None:
        return None
    skipped_statements.append(statement)
    return SkippedStatementError(name)


def _create_unresolved_type(source: str, error: BaseException) -> UncheckedType:
    suggestion = "Define or import it at module level"
    if isinstance(error, ImportError):
        suggestion = (
            "Import it outside `TYPE_CHECKING`, and declare its package as a requirement. "
            "For a project module that a stored grant does not cover, run `toolrun grant` again"
        )
    return create_unchecked_type(
        f"the annotation `{source}` cannot be resolved ({type(error).__name__}: {error}). {suggestion}"
    )
