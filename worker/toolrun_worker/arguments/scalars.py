"""Converters for scalar types. They reject a value that would lose information, such as 5.5 for an integer."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from math import isinf
from typing import Any
from uuid import UUID

from msgspec import ValidationError
from msgspec import convert as msgspec_convert

from toolrun_worker.arguments.converters import Converter, JsonSchema, SchemaDefinitions

# Maps the type of an input value to the function that converts it.
ParserTable = dict[type, Callable[[Any], object]]

# Without this limit, a short string such as "1e999999999" would allocate a huge integer.
_MAX_INTEGER_EXPONENT = 4000
_BOOLEAN_STRINGS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEAN_STRINGS |= {"false": False, "no": False, "off": False, "0": False}


class ScalarConverter(Converter):
    """Converts values to `scalar_type`.

    `parsers` handle the input types that `schema` allows. `lenient_parsers` handle further types in lenient mode.
    """

    def __init__(
        self,
        scalar_type: type,
        expected_description: str,
        schema: JsonSchema,
        parsers: ParserTable,
        lenient_parsers: ParserTable,
    ) -> None:
        self.passthrough_types = frozenset({scalar_type})
        self.expected_description = expected_description
        self._schema = schema
        # Indexed by the `lenient` flag.
        self._parser_tables = (parsers, parsers | lenient_parsers)

    def convert_value(self, value: Any, lenient: bool) -> Any:
        if type(value) in self.passthrough_types:
            return value
        try:
            return self._parser_tables[lenient][type(value)](value)
        except (KeyError, ValueError, ArithmeticError, ValidationError):
            raise self.build_type_error(value) from None

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        return dict(self._schema)


def _parse_integer(value: float | str) -> int:
    exact_value = Decimal(value)
    if exact_value.adjusted() > _MAX_INTEGER_EXPONENT or exact_value != int(exact_value):
        raise ValueError
    return int(exact_value)


def _convert_to_float_if_exact(value: int) -> float:
    """Return `value` unchanged if no float represents it exactly. Python accepts an `int` for a `float` parameter."""
    return float(value) if value.bit_length() < 1024 and float(value) == value else value


def _parse_float(string: str) -> float:
    if string.strip().lstrip("+-").isdigit():
        return _convert_to_float_if_exact(int(string))
    value = float(string)
    # Reject overflow to infinity and underflow to zero.
    if (isinf(value) or value == 0) and Decimal(string) != Decimal(value):
        raise ValueError
    return value


def _parse_boolean(value: object) -> bool:
    return _BOOLEAN_STRINGS[str(value).lower()]


def _convert_seconds_to_duration(seconds: float) -> timedelta:
    return timedelta(seconds=seconds)


def _parse_duration(string: str) -> timedelta:
    return msgspec_convert(string, timedelta, strict=False)


def _build_string_schema(**keywords: str) -> JsonSchema:
    return {"type": "string", **keywords}


def _build_temporal_converter(temporal_type: Any, expected_description: str, format_name: str) -> ScalarConverter:
    def parse_iso_string(string: str) -> object:
        # msgspec parses RFC 3339 on every Python version. `fromisoformat` adds shorter forms, such as "09:30".
        try:
            return msgspec_convert(string, temporal_type)
        except ValidationError:
            return temporal_type.fromisoformat(string)

    return ScalarConverter(
        temporal_type, expected_description, _build_string_schema(format=format_name), {str: parse_iso_string}, {}
    )


NULL_CONVERTER = ScalarConverter(type(None), "null", {"type": "null"}, {}, {})
BOOLEAN_CONVERTER = ScalarConverter(
    bool, "true or false", {"type": "boolean"}, {}, {str: _parse_boolean, int: _parse_boolean}
)
INTEGER_CONVERTER = ScalarConverter(
    int, "an integer", {"type": "integer"}, {float: _parse_integer}, {str: _parse_integer}
)
NUMBER_CONVERTER = ScalarConverter(
    float, "a number", {"type": "number"}, {int: _convert_to_float_if_exact}, {str: _parse_float}
)
STRING_CONVERTER = ScalarConverter(str, "a string", _build_string_schema(), {}, {})

SCALAR_CONVERTERS: dict[type, Converter] = {
    type(None): NULL_CONVERTER,
    bool: BOOLEAN_CONVERTER,
    int: INTEGER_CONVERTER,
    float: NUMBER_CONVERTER,
    str: STRING_CONVERTER,
    bytes: ScalarConverter(
        bytes,
        "bytes or a base64 string",
        _build_string_schema(contentEncoding="base64"),
        {str: lambda string: b64decode(string, validate=True)},
        {},
    ),
    datetime: _build_temporal_converter(datetime, "a date and time such as 2030-01-31T09:30:00Z", "date-time"),
    date: _build_temporal_converter(date, "a date such as 2030-01-31", "date"),
    time: _build_temporal_converter(time, "a time such as 09:30:00", "time"),
    timedelta: ScalarConverter(
        timedelta,
        "a duration such as PT1H30M, or a number of seconds",
        _build_string_schema(format="duration"),
        {str: _parse_duration},
        {int: _convert_seconds_to_duration, float: _convert_seconds_to_duration},
    ),
    Decimal: ScalarConverter(
        Decimal,
        "a decimal number",
        {"anyOf": [{"type": "number"}, _build_string_schema(format="decimal")]},
        {str: Decimal, int: Decimal, float: lambda value: Decimal(repr(value))},
        {},
    ),
    UUID: ScalarConverter(UUID, "a UUID", _build_string_schema(format="uuid"), {str: UUID}, {}),
}
