"""Converters for lists, sets, tuples, dicts and records.

When an item is invalid, its container appends the item's index or key to `ConversionError.path`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

from toolrun_worker.arguments.converters import (
    ConversionError,
    Converter,
    DiscriminatorError,
    EnumConverter,
    JsonSchema,
    SchemaDefinitions,
    UnionConverter,
    convert_to_json_value,
    format_short_repr,
)
from toolrun_worker.errors import SerializationError

NO_DEFAULT: Any = object()
_MIN_SECRET_LENGTH = 8


class ListConverter(Converter):
    """Converts each item of a list with `item_converter`."""

    expected_description = "a list"

    def __init__(self, item_converter: Converter) -> None:
        self.item_converter = item_converter

    def is_passthrough_container(self, value: Any) -> bool:
        """Return whether `value` is a list whose items need neither validation nor conversion."""
        return type(value) is list and self.item_converter.passthrough_types.issuperset(map(type, value))

    def convert_value(self, value: Any, lenient: bool) -> Any:
        items = self.coerce_container(value, lenient, list)
        if self.is_passthrough_container(items):
            return items
        return _convert_items(repeat(self.item_converter), items, lenient)

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return {"type": "array", "items": self.item_converter.build_schema(definitions)}


class SetConverter(ListConverter):
    """Converts a list to a set."""

    def convert_value(self, value: Any, lenient: bool) -> Any:
        items = super().convert_value(value, lenient)
        try:
            return set(items)
        except TypeError as error:
            raise ConversionError(f"expected hashable set items, got {format_short_repr(value)}: {error}") from None

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return super().build_schema(definitions) | {"uniqueItems": True}


class TupleConverter(Converter):
    """Converts a list to a tuple, with one converter for each position.

    `leading_converters` apply to the first items. If there is a `variadic_converter`, it applies to any number of
    further items, and `trailing_converters` apply to the last items.
    """

    def __init__(
        self,
        leading_converters: list[Converter],
        min_length: int,
        variadic_converter: Converter | None = None,
        trailing_converters: Iterable[Converter] = (),
    ):
        self.leading_converters = leading_converters
        self.min_length = min_length
        self.variadic_converter = variadic_converter
        self.trailing_converters = list(trailing_converters)
        if variadic_converter:
            self.expected_description = f"a list of at least {min_length} items"
        elif min_length == len(leading_converters):
            self.expected_description = f"a list of {min_length} items"
        else:
            self.expected_description = f"a list of {min_length} to {len(leading_converters)} items"

    def convert_value(self, value: Any, lenient: bool) -> Any:
        items = self.coerce_container(value, lenient, list)
        if len(items) < self.min_length or (len(items) > len(self.leading_converters) and not self.variadic_converter):
            raise self.build_type_error(value)
        converters = self.leading_converters
        if self.variadic_converter:
            converters = [
                *converters,
                *repeat(self.variadic_converter, len(items) - self.min_length),
                *self.trailing_converters,
            ]
        return tuple(_convert_items(converters, items, lenient))

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        schema: JsonSchema = {"type": "array", "minItems": self.min_length}
        if self.variadic_converter:
            # JSON Schema cannot index from the end, so the trailing types are allowed at every non-leading position.
            schema["items"] = (
                UnionConverter([self.variadic_converter, *self.trailing_converters])
                if self.trailing_converters
                else self.variadic_converter
            ).build_schema(definitions)
        else:
            schema["maxItems"] = len(self.leading_converters)
        if self.leading_converters:
            schema["prefixItems"] = [converter.build_schema(definitions) for converter in self.leading_converters]
        return schema


class DictConverter(Converter):
    """Converts the keys of a dict with `key_converter`, and its values with `value_converter`."""

    expected_description = "an object"

    def __init__(self, key_converter: Converter, value_converter: Converter) -> None:
        self.key_converter = key_converter
        self.value_converter = value_converter

    def is_passthrough_container(self, value: Any) -> bool:
        """Return whether `value` is a dict whose keys and values need neither validation nor conversion."""
        return (
            type(value) is dict
            and self.key_converter.passthrough_types.issuperset(map(type, value))
            and self.value_converter.passthrough_types.issuperset(map(type, value.values()))
        )

    def convert_value(self, value: Any, lenient: bool) -> Any:
        mapping = self.coerce_container(value, lenient, dict)
        if self.is_passthrough_container(mapping):
            return mapping
        converted_mapping = {}
        for key, item in mapping.items():
            try:
                # Keys are always converted in lenient mode, because JSON has only string keys.
                converted_key = self.key_converter.convert_value(key, True)
                if converted_key in converted_mapping:
                    raise ConversionError(f"duplicate key {format_short_repr(converted_key)} after conversion")
                converted_mapping[converted_key] = self.value_converter.convert_value(item, lenient)
            except ConversionError as error:
                error.path.append(key)
                raise
        return converted_mapping

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        schema = {"type": "object", "additionalProperties": self.value_converter.build_schema(definitions) or True}
        key_schema = self.key_converter.build_schema(definitions)
        if key_schema.get("type") == "string" and len(key_schema) > 1:
            schema["propertyNames"] = key_schema
        elif "enum" in key_schema:
            schema["propertyNames"] = {"enum": list(convert_to_json_value(dict.fromkeys(key_schema["enum"])))}
        elif key_schema.get("type") == "integer":
            schema["propertyNames"] = {"pattern": "^-?(0|[1-9][0-9]*)$"}
        return schema


class RecordField:
    """A field of a record, or a parameter of a function.

    `default` is used only in the schema. Conversion fills in an omitted field only if it has a `default_factory`.
    """

    def __init__(
        self,
        converter: Converter,
        is_required: bool,
        default: object = NO_DEFAULT,
        default_factory: Callable[[], object] | None = None,
    ) -> None:
        self.converter = converter
        self.is_required = is_required
        self.default = default
        self.default_factory = default_factory

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        """Return the field's schema, with `default` unless that is not serializable or may be a secret."""
        schema = self.converter.build_schema(definitions)
        # Schemas are cached and shown to language models, and `key: str = os.environ["KEY"]` is common.
        is_secret = (
            type(self.default) is str
            and len(self.default) >= _MIN_SECRET_LENGTH
            and self.default in os.environ.values()
        )
        if self.default is not NO_DEFAULT and not is_secret:
            with suppress(SerializationError):
                schema = schema | {"default": convert_to_json_value(self.default)}
        return schema


class RecordConverter(Converter):
    """Converts a dict of named `fields` to another dict.

    `extra_converter` converts the values of undeclared keys; if it is None, such keys are rejected. `field_label` is
    the term for a field in error messages: "field" or "argument".
    """

    expected_description = "an object"

    def __init__(
        self, fields: dict[str, RecordField], extra_converter: Converter | None = None, field_label: str = "field"
    ) -> None:
        self.fields = fields
        self.extra_converter = extra_converter
        self.field_label = field_label
        self.required_names = {name for name, field in fields.items() if field.is_required}
        self.default_factories = {
            name: field.default_factory for name, field in fields.items() if field.default_factory
        }
        self.discriminator_names = [name for name, field in fields.items() if type(field.converter) is EnumConverter]

    def convert_value(self, value: Any, lenient: bool) -> Any:
        mapping = self.coerce_container(value, lenient, dict)
        # Check the discriminators first, so that a union skips the other records without converting their fields.
        for name in self.discriminator_names:
            try:
                if name in mapping:
                    self.fields[name].converter.convert_value(mapping[name], lenient)
            except ConversionError as error:
                raise DiscriminatorError(error.reason, name) from None
        self.validate_field_names(mapping)
        converted_fields = {}
        for name, field_value in mapping.items():
            field = self.fields.get(name)
            converter = field.converter if field else self.extra_converter
            if converter is None or type(field_value) in converter.passthrough_types:
                converted_fields[name] = field_value
                continue
            try:
                converted_fields[name] = converter.convert_value(field_value, lenient)
            except ConversionError as error:
                error.path.append(name)
                raise
        for name, default_factory in self.default_factories.items():
            if name not in converted_fields:
                converted_fields[name] = default_factory()
        return converted_fields

    def validate_field_names(self, mapping: dict[Any, Any]) -> None:
        """Raise `ConversionError` if `mapping` has an unknown key or lacks a required field."""
        names = mapping.keys()
        if not names <= self.fields.keys():
            for name in names:
                if name not in self.fields and (self.extra_converter is None or type(name) is not str):
                    raise build_unknown_name_error(self.field_label, name, self.fields)
        if not names >= self.required_names:
            missing_fields = (
                f"{name!r} ({field.converter.expected_description})"
                for name, field in self.fields.items()
                if field.is_required and name not in mapping
            )
            raise ConversionError(f"missing {self.field_label} {', '.join(missing_fields)}")

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return {
            "type": "object",
            "properties": {name: field.build_schema(definitions) for name, field in self.fields.items()},
            "required": [name for name in self.fields if name in self.required_names],
            "additionalProperties": (self.extra_converter.build_schema(definitions) or True)
            if self.extra_converter
            else False,
        }


def build_unknown_name_error(field_label: str, name: object, known_names: Collection[str]) -> ConversionError:
    """Return the error for an unknown field or argument. It lists `known_names`, and suggests those like `name`."""
    from difflib import get_close_matches

    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = get_close_matches(name[:100].lower(), names_by_lowercase) if isinstance(name, str) else []
    suggestion = (
        f" Did you mean {' or '.join(repr(names_by_lowercase[match]) for match in matches)}?" if matches else ""
    )
    return ConversionError(
        f"unknown {field_label} {format_short_repr(name)}.{suggestion} "
        f"Valid {field_label}s: {', '.join(known_names) or 'none'}"
    )


def copy_default(default: Any) -> object:
    """Return a shallow copy of a list, dict or set, and any other `default` unchanged."""
    return default.copy() if type(default) in (list, dict, set) else default


def _convert_items(converters: Iterable[Converter], items: Iterable[Any], lenient: bool) -> list[Any]:
    converted_items: list[Any] = []
    try:
        for converter, item in zip(converters, items, strict=False):
            converted_items.append(converter.convert_value(item, lenient))
    except ConversionError as error:
        error.path.append(len(converted_items))
        raise
    return converted_items
