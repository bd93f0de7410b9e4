"""The `Converter` base class, and the converters that combine or wrap other converters.

A converter represents one type. In strict mode it accepts the values that its JSON Schema describes. In lenient mode
it also accepts values of other JSON types that convert without loss, such as `"5"` for an integer.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import from_json, normalize_value, to_json

JsonSchema = dict[str, Any]

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_OPTIONS_IN_MESSAGE = 30


class ConversionError(Exception):
    """A value is invalid for a converter.

    Attributes:
        reason: The message, without the path.
        path: The keys and indexes that lead to the value, innermost first. Each container converter appends one as the
            error propagates.
        is_type_mismatch: Whether the value has the wrong type, as opposed to the right type with invalid content.
    """

    def __init__(self, reason: str, *path: object, is_type_mismatch: bool = False) -> None:
        self.reason = reason
        self.path = list(path)
        self.is_type_mismatch = is_type_mismatch

    def __str__(self) -> str:
        segments = (f".{key}" if isinstance(key, str) else f"[{format_short_repr(key)}]" for key in reversed(self.path))
        location = "".join(segments).removeprefix(".")
        return f"argument {location[:200]!r}: {self.reason}" if location else self.reason


class DiscriminatorError(ConversionError):
    """A `Literal` or enum field of a record has an invalid value. In a union, another member was probably intended."""


class Converter:
    """Validates and converts the values of one type, and builds the JSON Schema of that type."""

    # Describes the valid values in error messages, for example "an integer".
    expected_description = "any value"
    # Values of exactly these types need neither validation nor conversion.
    passthrough_types: frozenset[type] = frozenset()

    def convert_value(self, value: Any, lenient: bool) -> Any:
        """Return the converted `value`, or raise `ConversionError`.

        If `lenient` is true, also accept JSON types that the schema does not list.
        """
        raise NotImplementedError

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        """Return the JSON Schema of this type, and add the schemas of recursive types to `definitions`."""
        raise NotImplementedError

    def build_type_error(self, value: object) -> ConversionError:
        """Return the error for a `value` of the wrong type."""
        actual_description = "null" if value is None else f"{type(value).__name__} {format_short_repr(value)}"
        return ConversionError(f"expected {self.expected_description}, got {actual_description}", is_type_mismatch=True)

    def coerce_container(self, value: Any, lenient: bool, *container_types: type) -> Any:
        """Return `value` as one of `container_types`, or raise `ConversionError`.

        If `lenient` is true, a string is parsed as JSON, because language models often send containers in that form.
        """
        if type(value) in container_types:
            return value
        if lenient and type(value) is str:
            with suppress(SerializationError):
                if type(parsed_value := from_json(value)) in container_types:
                    return parsed_value
        raise self.build_type_error(value)


class SchemaDefinitions:
    """Collects the `$defs` of a schema in `schemas`. Only recursive types are defined there; others are inlined."""

    def __init__(self) -> None:
        self.schemas: dict[str, JsonSchema] = {}
        self._keys_in_progress: set[object] = set()
        self._definition_names: dict[object, str] = {}

    def build_named_schema(self, type_key: object, name: str, schema_factory: Callable[[], JsonSchema]) -> JsonSchema:
        """Return `schema_factory()`, or a `$ref` to it if the type that `type_key` identifies is recursive."""
        if type_key in self._keys_in_progress and type_key not in self._definition_names:
            name = "".join(character if character.isascii() and character.isalnum() else "_" for character in name)
            while name in self._definition_names.values():
                name += "_"
            self._definition_names[type_key] = name
        if type_key not in self._definition_names:
            self._keys_in_progress.add(type_key)
            schema = schema_factory()
            self._keys_in_progress.remove(type_key)
            if type_key not in self._definition_names:
                return schema
            self.schemas[self._definition_names[type_key]] = schema
        return {"$ref": f"#/$defs/{self._definition_names[type_key]}"}


class AnyConverter(Converter):
    """Accepts every value unchanged."""

    passthrough_types = frozenset({type(None), bool, int, float, str, bytes, list, dict})

    def convert_value(self, value: Any, lenient: bool) -> Any:
        return value

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return {}


class NeverConverter(Converter):
    """Rejects every value. It represents `Never`, and sentinels, which a caller cannot send."""

    expected_description = "no value (omit it)"

    def convert_value(self, value: Any, lenient: bool) -> Any:
        raise self.build_type_error(value)

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return {"not": {}}


ANY_CONVERTER = AnyConverter()
NEVER_CONVERTER = NeverConverter()


class NamedConverter(Converter):
    """Represents a class or a type alias. It is created before its `target`, so that a recursive type can use it."""

    def __init__(self, name: str) -> None:
        self.name = self.expected_description = name
        self.target: Converter = ANY_CONVERTER

    def set_target(self, target: Converter) -> None:
        """Set the converter to which this one delegates."""
        self.target = target
        self.expected_description = target.expected_description
        self.passthrough_types = target.passthrough_types

    def convert_value(self, value: Any, lenient: bool) -> Any:
        return self.target.convert_value(value, lenient)

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return definitions.build_named_schema(self, self.name, lambda: self.target.build_schema(definitions))


class FactoryConverter(Converter):
    """Converts a value with `source_converter`, then passes the result to `factory`."""

    def __init__(self, source_converter: Converter, factory: Callable[[Any], object]) -> None:
        self.source_converter = source_converter
        self.factory = factory
        self.expected_description = source_converter.expected_description

    def convert_value(self, value: Any, lenient: bool) -> Any:
        converted_value = self.source_converter.convert_value(value, lenient)
        try:
            return self.factory(converted_value)
        except (ValueError, OverflowError, AssertionError) as error:
            raise ConversionError(f"invalid value {format_short_repr(value)}: {error}") from None

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return self.source_converter.build_schema(definitions)


class UnionConverter(Converter):
    """Uses the first of `members` that accepts a value. All are tried in strict mode before any in lenient mode."""

    def __init__(self, members: list[Converter]) -> None:
        self.members = members
        self.expected_description = " or ".join(dict.fromkeys(member.expected_description for member in members))
        self.passthrough_types = frozenset().union(*(member.passthrough_types for member in members))

    def convert_value(self, value: Any, lenient: bool) -> Any:
        if type(value) in self.passthrough_types:
            return value
        for is_lenient_pass in (False, True) if lenient else (False,):
            # The errors of the members that accept the value's type but not its content.
            content_errors = []
            for member in self.members:
                try:
                    return member.convert_value(value, is_lenient_pass)
                except ConversionError as error:
                    if error.path or not error.is_type_mismatch:
                        content_errors.append(error)
        # Prefer the error of a record whose discriminator matched, then the error with the longest path.
        content_errors.sort(key=lambda error: (isinstance(error, DiscriminatorError), -len(error.path)))
        raise content_errors[0] if content_errors else self.build_type_error(value)

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        schemas = [member.build_schema(definitions) for member in self.members]
        return {} if {} in schemas else {"anyOf": schemas}


class EnumConverter(Converter):
    """Represents a `Literal` or an enum. In lenient mode, it also accepts an option's JSON text or member name."""

    def __init__(self, options: list[Any]) -> None:
        # Pairs of the value that a caller sends and the option that the tool receives.
        self.options = [(normalize_value(option), option) for option in options]
        self.expected_description = "one of " + ", ".join(
            format_short_repr(wire_value) for wire_value, _ in self.options[:_MAX_OPTIONS_IN_MESSAGE]
        )
        self.expected_description += ", ..." if len(options) > _MAX_OPTIONS_IN_MESSAGE else ""

    def convert_value(self, value: Any, lenient: bool) -> Any:
        for wire_value, option in self.options:
            if wire_value == value and (type(wire_value) is bool) == (type(value) is bool):
                return option
        if lenient and type(value) is str:
            for wire_value, option in self.options:
                if value in (to_json(wire_value).decode().strip('"'), getattr(option, "name", None)):
                    return option
        raise self.build_type_error(value)

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        values = convert_to_json_value([wire_value for wire_value, _ in self.options])
        json_types = set(map(get_json_type, values))
        return {"type": json_types.pop(), "enum": values} if len(json_types) == 1 else {"enum": values}


def unwrap_named_converter(converter: Converter) -> Converter:
    """Follow the `target` of each `NamedConverter`, and return the converter at the end of the chain."""
    visited_converters: set[Converter] = set()
    while isinstance(converter, NamedConverter) and converter not in visited_converters:
        visited_converters.add(converter)
        converter = converter.target
    return converter


def format_short_repr(value: object) -> str:
    """Return a truncated `repr` of `value` for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:
        # `repr` fails for an integer with more digits than `sys.get_int_max_str_digits()`.
        return "a very long integer"


def convert_to_json_value(value: object) -> Any:
    """Return `value` after a round trip through JSON. Raises `SerializationError`."""
    return from_json(to_json(value))


def get_json_type(value: object) -> str:
    """Return the JSON Schema type of `value`. Types that JSON lacks are encoded as strings."""
    return _JSON_TYPES.get(type(value), "string")
