"""Construction of the converter for an annotation.

An unsupported or unresolved type is never an error. It gets `ANY_CONVERTER`, and the factory records a warning.
"""

from __future__ import annotations

import os
import typing
from collections.abc import Callable, Sequence
from enum import Enum, Flag
from functools import partial
from types import UnionType
from typing import Any

from toolrun_worker.arguments.annotations import (
    AnnotationScope,
    UncheckedType,
    get_deferred_attribute,
    get_special_form_name,
    get_unpacked_type,
)
from toolrun_worker.arguments.collection_types import (
    BUILTIN_COLLECTION_TYPES,
    build_collection_converter,
    build_tuple_converter,
    build_tuple_items,
)
from toolrun_worker.arguments.constraints import (
    ConstrainedConverter,
    flatten_metadata,
    is_pydantic_field,
    requires_pydantic,
)
from toolrun_worker.arguments.containers import (
    NO_DEFAULT,
    RecordField,
    copy_default,
)
from toolrun_worker.arguments.converters import (
    ANY_CONVERTER,
    NEVER_CONVERTER,
    Converter,
    EnumConverter,
    FactoryConverter,
    NamedConverter,
    UnionConverter,
    unwrap_named_converter,
)
from toolrun_worker.arguments.scalars import INTEGER_CONVERTER, NULL_CONVERTER, SCALAR_CONVERTERS, STRING_CONVERTER
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import normalize_value
from toolrun_worker.serialization.sentinels import is_sentinel, is_sentinel_class

_TYPE_QUALIFIERS = ("Final", "NotRequired", "ReadOnly", "Required")
# Unsubscripted special forms. They are matched by name, because `typing_extensions` defines separate objects.
_SPECIAL_FORM_CONVERTERS = {
    "Any": ANY_CONVERTER,
    "Final": ANY_CONVERTER,
    "LiteralString": STRING_CONVERTER,
    "Never": NEVER_CONVERTER,
    "NoReturn": NEVER_CONVERTER,
}
_MAX_GENERIC_RECURSION_DEPTH = 3


class ConverterFactory:
    """Builds converters. It caches those of classes, aliases and forward references, so recursive types terminate."""

    def __init__(self) -> None:
        self._named_converters: dict[object, NamedConverter] = {}
        self._names_in_progress: list[str] = []
        self._warnings_by_cache_key: dict[object, list[str]] = {}
        # The cause and the remedy for each type encountered so far that cannot be checked.
        self.warnings: list[str] = []

    def build_field(
        self, annotation: Any, scope: AnnotationScope, default: object = NO_DEFAULT, is_optional: bool = False
    ) -> RecordField:
        """Build the field for a parameter or an attribute. It is required unless it has a default or `is_optional`."""
        annotation, scope = scope.resolve_annotation(annotation)
        default_factory = None
        if is_pydantic_field(default):
            annotation, default = typing.Annotated[annotation, default], NO_DEFAULT
        if default is NO_DEFAULT and not is_optional:
            for field_info in filter(is_pydantic_field, getattr(annotation, "__metadata__", ())):
                if field_info.default_factory:
                    default_factory = field_info.default_factory
                elif field_info.default is not ... and "Undefined" not in type(field_info.default).__name__:
                    default, default_factory = field_info.default, partial(copy_default, field_info.default)
        if default is not NO_DEFAULT and typing.get_origin(annotation) in (typing.Union, UnionType):
            annotation = _remove_placeholder_class(annotation, default)
        converter = self.build_converter(annotation, scope)
        if default is None and type(None) not in converter.passthrough_types:
            converter = _make_nullable(converter)
        is_required = default is NO_DEFAULT and not (is_optional or default_factory)
        # Copy a mutable default, so that the schema shows its initial value even after calls have modified it.
        return RecordField(converter, is_required, copy_default(default), default_factory)

    def build_converter(self, annotation: Any, scope: AnnotationScope) -> Converter:
        """Build the converter for `annotation`, resolving its forward references and type variables in `scope`."""
        if type(annotation) is type and annotation in SCALAR_CONVERTERS:
            return SCALAR_CONVERTERS[annotation]
        if annotation is Any:
            return ANY_CONVERTER
        if annotation is None:
            return NULL_CONVERTER
        if isinstance(annotation, UncheckedType):
            return self.report_unchecked(annotation.reason)
        if isinstance(annotation, (str, typing.ForwardRef)):
            return self._build_reference(annotation, scope)
        if isinstance(annotation, typing.TypeVar):
            return self._build_type_variable(annotation, scope)

        origin, type_arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return self._build_annotated(annotation, scope)
        if origin in (typing.Union, UnionType):
            return self._build_union(annotation, scope)
        if get_special_form_name(annotation) == "Literal":
            return self._build_literal(_list_literal_values(type_arguments, scope))
        if get_special_form_name(annotation) in _TYPE_QUALIFIERS:
            return self.build_converter(type_arguments[0], scope)

        origin = origin or annotation
        if hasattr(origin, "__supertype__"):
            return self.build_converter(origin.__supertype__, scope)
        if type(origin).__name__ == "InitVar":
            return self.build_converter(origin.type, scope)
        if type(origin).__name__ == "TypeAliasType" and origin.__name__ != "NDArray":
            return self._build_generic(origin, type_arguments, scope, partial(self._build_alias, origin))
        if origin is tuple and (type_arguments or annotation in (tuple[()], typing.Tuple[()])):  # noqa: UP006
            return build_tuple_converter(self, type_arguments, scope)
        if origin in BUILTIN_COLLECTION_TYPES:
            return build_collection_converter(self, origin, type_arguments, scope) or ANY_CONVERTER
        return self._build_special_form(annotation, scope) or self._build_class(annotation, origin, scope)

    def bind_type_variables(
        self, generic_type: Any, type_arguments: Sequence[Any], scope: AnnotationScope
    ) -> dict[Any, Converter]:
        """Map the type parameters of `generic_type` to converters. A `TypeVarTuple` takes the surplus arguments."""
        parameters = [
            get_unpacked_type(parameter) or parameter for parameter in getattr(generic_type, "__parameters__", ())
        ]
        type_variables: dict[Any, Converter] = {}
        remaining_arguments = list(type_arguments)
        for index, parameter in enumerate(parameters):
            if not remaining_arguments:
                break
            if type(parameter).__name__ == "TypeVarTuple":
                surplus_count = len(remaining_arguments) - (len(parameters) - index - 1)
                type_variables[parameter] = build_tuple_items(self, remaining_arguments[:surplus_count], scope)
                del remaining_arguments[:surplus_count]
            else:
                argument = remaining_arguments.pop(0)
                is_param_spec = isinstance(parameter, typing.ParamSpec)
                type_variables[parameter] = ANY_CONVERTER if is_param_spec else self.build_converter(argument, scope)
        return type_variables

    def report_unchecked(self, reason: str) -> Converter:
        """Record the warning `reason`, and return the converter that accepts any value."""
        self.warnings.append(reason)
        return ANY_CONVERTER

    def report_unsupported(self, annotation: Any) -> Converter:
        """Like `report_unchecked`, for an `annotation` that has no converter."""
        name = annotation.__qualname__ if isinstance(annotation, type) else repr(annotation)
        return self.report_unchecked(
            f"the annotation `{name}` is not supported. Use a type that can be built from JSON values, or `Any`"
        )

    def _build_special_form(self, annotation: Any, scope: AnnotationScope) -> Converter | None:
        """Handle `object`, sentinels and unsubscripted special forms. Return None for any other annotation."""
        if annotation is object or isinstance(annotation, (typing.ParamSpecArgs, typing.ParamSpecKwargs)):
            return ANY_CONVERTER
        if is_sentinel(annotation) or (isinstance(annotation, type) and is_sentinel_class(annotation)):
            return NEVER_CONVERTER
        if getattr(annotation, "__module__", None) not in ("typing", "typing_extensions"):
            return None
        name = getattr(annotation, "_name", None) or getattr(annotation, "__name__", "")
        if name == "Self" and isinstance(scope.owner, type):
            return self.build_converter(scope.owner, scope)
        return _SPECIAL_FORM_CONVERTERS.get(name)

    def _build_literal(self, options: Sequence[Any]) -> Converter:
        for option in options:
            if isinstance(option, UncheckedType):
                return self.report_unchecked(option.reason)
        options = [option for option in options if not is_sentinel(option)]
        for option in options:
            if not isinstance(option, Enum) and not _is_serializable(option):
                return self.report_unsupported(option)
        return _build_enum(options) if options else NEVER_CONVERTER

    def _build_class(self, annotation: Any, origin: Any, scope: AnnotationScope) -> Converter:
        from toolrun_worker.arguments.records import find_record_builder
        from toolrun_worker.arguments.third_party import build_third_party_converter

        type_arguments = typing.get_args(annotation)
        if converter := build_third_party_converter(annotation, origin):
            return converter
        if not isinstance(origin, type):
            return self.report_unsupported(annotation)
        if issubclass(origin, Enum):
            return (
                FactoryConverter(INTEGER_CONVERTER, origin) if issubclass(origin, Flag) else _build_enum(list(origin))
            )
        if build_record := find_record_builder(origin):
            return self._build_generic(origin, type_arguments, scope, partial(build_record, origin, self))
        if issubclass(origin, os.PathLike):
            from pathlib import Path

            return FactoryConverter(STRING_CONVERTER, Path if origin is os.PathLike else origin)
        if origin is bytearray:
            return FactoryConverter(SCALAR_CONVERTERS[bytes], bytearray)
        for scalar_type in (str, int, float, bytes):
            if issubclass(origin, scalar_type):
                return FactoryConverter(SCALAR_CONVERTERS[scalar_type], origin)
        warning_count = len(self.warnings)
        if converter := build_collection_converter(self, origin, type_arguments, scope):
            return converter
        # Report only the unsupported class, not its type arguments as well.
        del self.warnings[warning_count:]
        return self.report_unsupported(annotation)

    def _build_union(self, annotation: Any, scope: AnnotationScope) -> Converter:
        members = typing.get_args(annotation)
        # A pydantic model ignores unknown fields, so the first model that accepts a value may not be the best match.
        if sum("model_validate" in dir(member) for member in members) > 1:
            from toolrun_worker.arguments.third_party import build_pydantic_converter

            if pydantic_converter := build_pydantic_converter(annotation):
                return pydantic_converter
        converters = [self.build_converter(member, scope) for member in members]
        converters = [converter for converter in converters if unwrap_named_converter(converter) is not NEVER_CONVERTER]
        if not converters:
            return NEVER_CONVERTER
        return UnionConverter(converters) if len(converters) > 1 else converters[0]

    def _build_annotated(self, annotation: Any, scope: AnnotationScope) -> Converter:
        metadata = [scope.resolve_value(item) for item in annotation.__metadata__]
        if any(isinstance(item, typing.ForwardRef) for item in annotation.__metadata__):
            annotation = typing.Annotated[(annotation.__origin__, *metadata)]
        self.warnings += (item.reason for item in metadata if isinstance(item, UncheckedType))
        if any(map(requires_pydantic, flatten_metadata(metadata))):
            from toolrun_worker.arguments.third_party import build_pydantic_converter

            if pydantic_converter := build_pydantic_converter(annotation):
                return ConstrainedConverter(pydantic_converter, [item for item in metadata if isinstance(item, str)])
            self.report_unchecked(
                f"pydantic cannot build a validator for `{annotation}`. Use a type that pydantic 2 supports"
            )
            metadata = [item for item in metadata if not requires_pydantic(item)]
        return ConstrainedConverter(self.build_converter(annotation.__origin__, scope), metadata)

    def _build_reference(self, reference: str | typing.ForwardRef, scope: AnnotationScope) -> Converter:
        source, scope = scope.enter_reference(reference)
        annotation = scope.evaluate_expression(source)
        if isinstance(annotation, type) and not typing.get_args(annotation):
            return self.build_converter(annotation, scope)
        cache_key = (source, id(scope.global_names), id(scope.owner), *scope.type_variables.values())
        cache_key += tuple(map(id, scope.local_names.values()))
        return self._get_or_build_named(cache_key, source, lambda: self.build_converter(annotation, scope))

    def _build_type_variable(self, variable: Any, scope: AnnotationScope) -> Converter:
        if variable in scope.type_variables:
            return typing.cast(Converter, scope.type_variables[variable])
        # A default applies to an unsubscripted generic type. In a function, the argument determines the variable.
        if getattr(variable, "has_default", bool)() and variable in getattr(scope.owner, "__parameters__", ()):
            return self.build_converter(get_deferred_attribute(variable, "default"), scope)
        if constraints := get_deferred_attribute(variable, "constraints"):
            members, scope = scope.resolve_annotation(constraints)
            return UnionConverter([self.build_converter(member, scope) for member in members])
        return self.build_converter(get_deferred_attribute(variable, "bound") or Any, scope)

    def _build_alias(self, alias: Any, scope: AnnotationScope) -> Converter:
        return self.build_converter(get_deferred_attribute(alias, "value"), scope)

    def _build_generic(
        self,
        origin: Any,
        type_arguments: Sequence[Any],
        scope: AnnotationScope,
        build_target: Callable[[AnnotationScope], Converter],
    ) -> Converter:
        """Call `build_target` with the scope of the class or alias `origin`, in which `type_arguments` are bound."""
        type_variables = self.bind_type_variables(origin, type_arguments, scope)
        return self._get_or_build_named(
            (origin, *type_variables.values()),
            origin.__name__,
            lambda: build_target(AnnotationScope.from_owner(origin, type_variables)),
        )

    def _get_or_build_named(self, cache_key: object, name: str, build_target: Callable[[], Converter]) -> Converter:
        """Return the cached converter for `cache_key`, or build it. A cache hit repeats the type's warnings."""
        if cache_key not in self._named_converters:
            # If `Node[T]` contains `Node[list[T]]`, each level has a new cache key, so the depth must be limited.
            if self._names_in_progress.count(name) > _MAX_GENERIC_RECURSION_DEPTH:
                return ANY_CONVERTER
            converter = self._named_converters[cache_key] = NamedConverter(name)
            self._names_in_progress.append(name)
            warning_count = len(self.warnings)
            converter.set_target(build_target())
            self._warnings_by_cache_key[cache_key] = list(dict.fromkeys(self.warnings[warning_count:]))
            self._names_in_progress.pop()
        else:
            self.warnings += self._warnings_by_cache_key.get(cache_key, ())
        return self._named_converters[cache_key]


def _list_literal_values(type_arguments: Sequence[Any], scope: AnnotationScope) -> list[Any]:
    """Return the values of `Literal[*type_arguments]`. A deferred argument may resolve to another `Literal`."""
    values: list[Any] = []
    for value in map(scope.resolve_value, type_arguments):
        values += typing.get_args(value) if get_special_form_name(value) == "Literal" else [value]
    return values


def _is_serializable(value: object) -> bool:
    try:
        normalize_value(value)
    except SerializationError:
        return False
    return True


def _remove_placeholder_class(union: Any, default: object) -> Any:
    """Remove the member of `union` that exists only to admit a placeholder default, as in `int | object = object()`."""
    default_class, members = type(default), typing.get_args(union)
    if default_class in SCALAR_CONVERTERS or default_class not in members or _is_serializable(default):
        return union
    from toolrun_worker.arguments.records import find_record_builder

    other_members = tuple(member for member in members if member is not default_class)
    # In `Client | None = Client()`, the class is the parameter's actual type.
    if find_record_builder(default_class) or isinstance(default, Enum) or other_members == (type(None),):
        return union
    return typing.Union[other_members]  # noqa: UP007


def _build_enum(options: list[Any]) -> Converter:
    try:
        return EnumConverter(options)
    except SerializationError:
        # If the values of an enum are not serializable, its members are selected by name.
        members_by_name = {option.name: option for option in options}
        return FactoryConverter(EnumConverter(list(members_by_name)), members_by_name.__getitem__)


def _make_nullable(converter: Converter) -> Converter:
    """Return a converter that also accepts None, for a parameter such as `name: str = None`."""
    if isinstance(converter, ConstrainedConverter):
        converter.inner_converter = _make_nullable(converter.inner_converter)
        return converter
    members = converter.members if isinstance(converter, UnionConverter) else [converter]
    return converter if NULL_CONVERTER in members else UnionConverter([*members, NULL_CONVERTER])
