"""Constraints from `Annotated` metadata and `Field(...)`: bounds, lengths, patterns and descriptions.

The metadata of annotated_types, msgspec and pydantic is read by attribute name, so none of them is imported here.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from toolrun_worker.arguments.converters import (
    ConversionError,
    Converter,
    JsonSchema,
    SchemaDefinitions,
    convert_to_json_value,
    format_short_repr,
)
from toolrun_worker.arguments.string_arguments import iter_schema_alternatives
from toolrun_worker.errors import SerializationError

# Maps a metadata attribute, whose name is the same in all libraries, to a predicate of the value and the operand, a
# template for the error message, and the JSON Schema keyword for each JSON type.
_CONSTRAINT_RULES: dict[str, tuple[Callable[[Any, Any], object], str, dict[str, str]]] = {
    "gt": (operator.gt, "more than {}", {"number": "exclusiveMinimum"}),
    "ge": (operator.ge, "at least {}", {"number": "minimum"}),
    "lt": (operator.lt, "less than {}", {"number": "exclusiveMaximum"}),
    "le": (operator.le, "at most {}", {"number": "maximum"}),
    "multiple_of": (lambda value, divisor: _is_multiple(value, divisor), "a multiple of {}", {"number": "multipleOf"}),
    "min_length": (
        lambda value, min_length: len(value) >= min_length,
        "a length of at least {}",
        {"string": "minLength", "array": "minItems", "object": "minProperties"},
    ),
    "max_length": (
        lambda value, max_length: len(value) <= max_length,
        "a length of at most {}",
        {"string": "maxLength", "array": "maxItems", "object": "maxProperties"},
    ),
    "pattern": (lambda value, pattern: re.search(pattern, value), "a match for {}", {"string": "pattern"}),
    "tz": (lambda value, is_aware: (value.tzinfo is not None) == bool(is_aware), "a time with tz={}", {}),
    "func": (lambda value, predicate: predicate(value), "a value that satisfies {}", {}),
}
_PYDANTIC_1_CONSTRAINT_NAMES = {"regex": "pattern", "min_items": "min_length", "max_items": "max_length"}
# Maps a metadata attribute that only documents a value to its JSON Schema keyword.
_DOCUMENTATION_KEYWORDS = {"description": "description", "documentation": "description", "examples": "examples"}
_METADATA_LIBRARIES = ("annotated_types", "msgspec", "pydantic", "typing_extensions")
_INFINITIES = (float("inf"), float("-inf"))


class ConstrainedConverter(Converter):
    """Converts a value with `inner_converter`, then checks the constraints in `metadata_items`. None is exempt."""

    def __init__(self, inner_converter: Converter, metadata_items: Iterable[Any]) -> None:
        self.inner_converter = inner_converter
        self.expected_description = inner_converter.expected_description
        # Pairs of a key of `_CONSTRAINT_RULES` and its operand, such as `("gt", 0)`.
        self.constraints: list[tuple[str, Any]] = []
        self.schema_keywords: JsonSchema = {}
        for metadata in flatten_metadata(metadata_items):
            if isinstance(metadata, str):
                self.schema_keywords["description"] = metadata
            elif _get_library_name(metadata) in _METADATA_LIBRARIES:
                self._add_metadata(metadata)
        self.passthrough_types = frozenset() if self.constraints else inner_converter.passthrough_types

    def convert_value(self, value: Any, lenient: bool) -> Any:
        converted_value = self.inner_converter.convert_value(value, lenient)
        for name, operand in self.constraints if converted_value is not None else ():
            predicate, message_template, _ = _CONSTRAINT_RULES[name]
            try:
                is_valid = predicate(converted_value, operand)
            except (TypeError, AttributeError):
                # As in JSON Schema, a constraint ignores other JSON types: `gt` accepts the strings of `int | str`.
                is_valid = type(converted_value) in (bool, int, float, str, list, dict)
            except (ValueError, ArithmeticError):
                is_valid = False
            if not is_valid:
                raise ConversionError(f"expected {message_template.format(operand)}, got {format_short_repr(value)}")
        return converted_value

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        schema = dict(self.inner_converter.build_schema(definitions))
        # A length constraint on bytes does not apply to their base64 encoding.
        json_types = {
            json_type
            for json_type, subschema in iter_schema_alternatives(schema, {})
            if "contentEncoding" not in subschema
        }
        json_types |= {"number"} if "integer" in json_types else set()
        for name, operand in self.constraints:
            operand = float(operand) if isinstance(operand, Decimal) else getattr(operand, "pattern", operand)
            for json_type, keyword in _CONSTRAINT_RULES[name][2].items():
                is_applicable = json_types & {json_type, "any"}
                if is_applicable and isinstance(operand, (int, float, str)) and operand not in _INFINITIES:
                    has_other_operand = schema.setdefault(keyword, operand) != operand
                    if has_other_operand:
                        schema["allOf"] = [*schema.get("allOf", ()), {keyword: operand}]
        with suppress(SerializationError):
            schema |= convert_to_json_value(self.schema_keywords)
        return schema

    def _add_metadata(self, metadata: object) -> None:
        for name in (*_CONSTRAINT_RULES, *_PYDANTIC_1_CONSTRAINT_NAMES):
            if (operand := getattr(metadata, name, None)) is not None:
                self.constraints.append((_PYDANTIC_1_CONSTRAINT_NAMES.get(name, name), operand))
        for name, keyword in _DOCUMENTATION_KEYWORDS.items():
            if documentation := getattr(metadata, name, None):
                self.schema_keywords[keyword] = documentation
        for name in ("extra_json_schema", "json_schema_extra"):
            if isinstance(extra_keywords := getattr(metadata, name, None), dict):
                self.schema_keywords |= extra_keywords


def is_pydantic_field(metadata: object) -> bool:
    """Return whether `metadata` is the result of `pydantic.Field(...)`."""
    return _get_library_name(metadata) == "pydantic" and hasattr(metadata, "default_factory")


def flatten_metadata(metadata_items: Iterable[Any]) -> Iterator[Any]:
    """Yield each of `metadata_items`, and after a pydantic field the constraints that it contains."""
    for metadata in metadata_items:
        yield metadata
        if is_pydantic_field(metadata):
            yield from getattr(metadata, "metadata", ())


def requires_pydantic(metadata: object) -> bool:
    """Return whether only pydantic can apply `metadata`, as for a validator, `strict` or `max_digits`."""
    if hasattr(metadata, "__get_pydantic_core_schema__"):
        return True
    if is_pydantic_field(metadata):
        return getattr(metadata, "discriminator", None) is not None
    return _get_library_name(metadata) == "pydantic" and getattr(metadata, "__dict__", {}).keys() != {"pattern"}


def _get_library_name(metadata: object) -> str:
    return type(metadata).__module__.partition(".")[0]


def _is_multiple(value: Any, divisor: Any) -> bool:
    from fractions import Fraction

    # Use the decimal representations, so that 0.3 is a multiple of 0.1.
    return Fraction(str(value)) % Fraction(str(divisor)) == 0
