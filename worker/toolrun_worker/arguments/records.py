"""Converters for classes with named fields: dataclasses, attrs classes, msgspec structs, `TypedDict` and `NamedTuple`.

Each category is detected by a class attribute, so attrs is never imported. The caller passes the `ConverterFactory`
that builds the converters of the fields.
"""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from toolrun_worker.arguments.annotations import AnnotationScope, get_declared_annotations, get_special_form_name
from toolrun_worker.arguments.containers import NO_DEFAULT, RecordConverter, RecordField, TupleConverter
from toolrun_worker.arguments.converters import (
    ANY_CONVERTER,
    NEVER_CONVERTER,
    Converter,
    EnumConverter,
    FactoryConverter,
    JsonSchema,
    SchemaDefinitions,
    unwrap_named_converter,
)

if TYPE_CHECKING:
    from toolrun_worker.arguments.converter_factory import ConverterFactory

# Maps a field's name to its annotation and the scope in which that was written.
ScopedAnnotations = dict[str, tuple[Any, AnnotationScope]]


def find_record_builder(record_class: type) -> Callable[[Any, ConverterFactory, AnnotationScope], Converter] | None:
    """Return the function that builds the converter for `record_class`, or None if it is not a record class."""
    for marker_attribute, build_record in _RECORD_BUILDERS.items():
        if hasattr(record_class, marker_attribute) and (
            marker_attribute != "_fields" or issubclass(record_class, tuple)
        ):
            return build_record
    return None


def _bind_bases(
    record_class: Any, bases: Sequence[Any], factory: ConverterFactory, scope: AnnotationScope
) -> Iterator[tuple[Any, dict[Any, Converter]]]:
    """Yield `bases` in reverse order, each with its type variables bound to the arguments from `record_class`."""
    generic_bases = {typing.get_origin(base): base for base in vars(record_class).get("__orig_bases__", ())}
    for base in reversed(bases):
        yield base, factory.bind_type_variables(base, typing.get_args(generic_bases.get(base)), scope)


def _collect_annotations(record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> ScopedAnnotations:
    """Return the annotations of `record_class`, including inherited ones."""
    inherited_annotations: ScopedAnnotations = {}
    for base, type_variables in _bind_bases(record_class, record_class.__bases__, factory, scope):
        inherited_annotations |= _collect_annotations(base, factory, AnnotationScope.from_owner(base, type_variables))
    return inherited_annotations | {
        name: (annotation, scope) for name, annotation in get_declared_annotations(record_class).items()
    }


def _build_dataclass_converter(record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> Converter:
    annotations, fields = _collect_annotations(record_class, factory, scope), {}
    # `dataclasses.fields` is not used, because it omits `InitVar` fields as well as `ClassVar` fields.
    for name, field in record_class.__dataclass_fields__.items():
        if field.init and field._field_type.name != "_FIELD_CLASSVAR":
            default = NO_DEFAULT if field.default is dataclasses.MISSING else field.default
            has_default_factory = field.default_factory is not dataclasses.MISSING
            fields[name] = factory.build_field(*annotations.get(name, (Any, scope)), default, has_default_factory)
    return FactoryConverter(RecordConverter(fields), lambda field_values: record_class(**field_values))


def _build_attrs_converter(record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> Converter:
    annotations, fields = _collect_annotations(record_class, factory, scope), {}
    for field in record_class.__attrs_attrs__:
        if field.init:
            annotation, field_scope = annotations.get(field.name, (field.type or Any, scope))
            default = NO_DEFAULT if type(field.default).__name__ == "_Nothing" else field.default
            name = getattr(field, "alias", None) or field.name.lstrip("_")
            # The annotation of a field with an attrs converter describes that converter's output, not its input.
            fields[name] = factory.build_field(Any if field.converter else annotation, field_scope, default)
    return FactoryConverter(RecordConverter(fields), lambda field_values: record_class(**field_values))


def _build_struct_converter(record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> Converter:
    annotations, config = _collect_annotations(record_class, factory, scope), record_class.__struct_config__
    # Maps a field's encoded name, which `rename=` may change, to its attribute name.
    attribute_names = dict(zip(record_class.__struct_encode_fields__, record_class.__struct_fields__, strict=True))
    defaults = dict(zip(reversed(attribute_names), reversed(record_class.__struct_defaults__), strict=False))
    fields = (
        {} if config.tag is None else {config.tag_field: RecordField(EnumConverter([config.tag]), is_required=False)}
    )
    for name, attribute_name in attribute_names.items():
        default = defaults.get(name, NO_DEFAULT)
        default = NO_DEFAULT if type(default).__name__ == "NoDefaultType" else default
        fields[name] = factory.build_field(*annotations.get(attribute_name, (Any, scope)), default)

    def create_struct(field_values: dict[str, Any]) -> object:
        return record_class(
            **{attribute_names[name]: value for name, value in field_values.items() if name in attribute_names}
        )

    return FactoryConverter(RecordConverter(fields), create_struct)


def _build_typed_dict_converter(record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> Converter:
    hierarchy = _list_typed_dict_hierarchy(record_class, factory, scope)
    # A `TypedDict` copies the annotations of its bases. Each must be resolved in the scope of the declaring class.
    annotations: ScopedAnnotations = {}
    for typed_dict, class_scope in hierarchy:
        for name, annotation in get_declared_annotations(typed_dict).items():
            if name not in annotations or _format_annotation(annotations[name][0]) != _format_annotation(annotation):
                annotations[name] = (annotation, class_scope)
    fields = {}
    for name, (annotation, field_scope) in annotations.items():
        # With postponed annotations, `__required_keys__` does not reflect `Required` and `NotRequired`.
        qualified_type, _ = field_scope.resolve_annotation(annotation)
        while (
            typing.get_origin(qualified_type) is typing.Annotated or get_special_form_name(qualified_type) == "ReadOnly"
        ):
            qualified_type = typing.get_args(qualified_type)[0]
        is_optional_by_qualifier = {"Required": False, "NotRequired": True}
        is_optional = is_optional_by_qualifier.get(
            get_special_form_name(qualified_type), name not in record_class.__required_keys__
        )
        fields[name] = factory.build_field(annotation, field_scope, is_optional=is_optional)
    return RecordConverter(fields, _build_extra_items_converter(hierarchy, factory))


def _format_annotation(annotation: Any) -> str:
    return getattr(annotation, "__forward_arg__", None) or repr(annotation)


def _list_typed_dict_hierarchy(
    record_class: Any, factory: ConverterFactory, scope: AnnotationScope
) -> list[tuple[Any, AnnotationScope]]:
    """Return the ancestors of a `TypedDict` followed by the class itself, each with its scope."""
    origins = (typing.get_origin(base) or base for base in vars(record_class).get("__orig_bases__", ()))
    bases = [base for base in origins if hasattr(base, "__required_keys__")]
    ancestors = []
    for base, type_variables in _bind_bases(record_class, bases[::-1], factory, scope):
        ancestors += _list_typed_dict_hierarchy(base, factory, AnnotationScope.from_owner(base, type_variables))
    return [*ancestors, (record_class, scope)]


def _build_extra_items_converter(
    hierarchy: list[tuple[Any, AnnotationScope]], factory: ConverterFactory
) -> Converter | None:
    """Return the converter for the values of undeclared keys, or None if such keys are rejected.

    The most derived class that sets `extra_items=` or `closed=` determines the result.
    """
    for typed_dict, scope in reversed(hierarchy):
        extra_items = getattr(typed_dict, "__extra_items__", NO_DEFAULT)
        is_closed = getattr(typed_dict, "__closed__", None)
        if is_closed:
            return None
        # Before version 4.13, `typing_extensions` stores None for a class without `extra_items`.
        is_unset = extra_items is None and not hasattr(sys.modules.get(type(typed_dict).__module__), "NoExtraItems")
        if extra_items is not NO_DEFAULT and not is_unset and not repr(extra_items).endswith("NoExtraItems"):
            converter = factory.build_converter(extra_items, scope)
            return None if unwrap_named_converter(converter) is NEVER_CONVERTER else converter
        if is_closed is False and not is_unset:
            return ANY_CONVERTER
    return None


class _NamedTupleConverter(Converter):
    """Converts a list, which is the serialized form of a named tuple. In lenient mode it also accepts a dict."""

    def __init__(self, record_class: Any, factory: ConverterFactory, scope: AnnotationScope) -> None:
        self._record_class = record_class
        annotations = _collect_annotations(record_class, factory, scope)
        fields = {
            name: factory.build_field(
                *annotations.get(name, (Any, scope)), record_class._field_defaults.get(name, NO_DEFAULT)
            )
            for name in record_class._fields
        }
        self._record_converter = RecordConverter(fields)
        self._tuple_converter = TupleConverter(
            [field.converter for field in fields.values()], len(self._record_converter.required_names)
        )
        self.expected_description = f"a list of {', '.join(fields)}"

    def convert_value(self, value: Any, lenient: bool) -> Any:
        container = self.coerce_container(value, lenient, list, dict)
        if type(container) is dict and lenient:
            return self._record_class(**self._record_converter.convert_value(container, lenient))
        return self._record_class(*self._tuple_converter.convert_value(container, lenient))

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return self._tuple_converter.build_schema(definitions)


# Maps the class attribute that identifies each category of record to its builder.
_RECORD_BUILDERS: dict[str, Callable[[Any, ConverterFactory, AnnotationScope], Converter]] = {
    "__dataclass_fields__": _build_dataclass_converter,
    "__attrs_attrs__": _build_attrs_converter,
    "__struct_fields__": _build_struct_converter,
    "__required_keys__": _build_typed_dict_converter,
    "_fields": _NamedTupleConverter,
}
