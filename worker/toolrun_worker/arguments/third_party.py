"""Converters for the types of pydantic, numpy, pandas and polars.

These libraries are never imported here. A tool that uses one of their types has already imported the library, so it
is taken from `sys.modules`.
"""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain
from typing import Any

from toolrun_worker.arguments.annotations import AnnotationScope, UncheckedType
from toolrun_worker.arguments.containers import DictConverter, ListConverter
from toolrun_worker.arguments.converters import (
    ANY_CONVERTER,
    ConversionError,
    Converter,
    FactoryConverter,
    JsonSchema,
    NamedConverter,
    SchemaDefinitions,
    UnionConverter,
    convert_to_json_value,
    format_short_repr,
)
from toolrun_worker.arguments.scalars import (
    BOOLEAN_CONVERTER,
    INTEGER_CONVERTER,
    NUMBER_CONVERTER,
    SCALAR_CONVERTERS,
    STRING_CONVERTER,
)
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import to_json
from toolrun_worker.serialization.type_conversions import get_mro_names

Validator = Callable[[Any], object]

_NUMPY_SCALAR_CONVERTERS = {
    "numpy.bool": BOOLEAN_CONVERTER,
    "numpy.bool_": BOOLEAN_CONVERTER,
    "numpy.integer": INTEGER_CONVERTER,
    "numpy.floating": NUMBER_CONVERTER,
    "numpy.str_": STRING_CONVERTER,
}
# The input for a data frame: a list of rows, or a dict of columns.
_TABLE_CONVERTER = UnionConverter(
    [
        ListConverter(DictConverter(ANY_CONVERTER, ANY_CONVERTER)),
        DictConverter(ANY_CONVERTER, ListConverter(ANY_CONVERTER)),
    ]
)


class PydanticConverter(Converter):
    """Delegates validation and schema generation to pydantic."""

    def __init__(
        self,
        expected_description: str,
        validate_python: Validator,
        validate_json: Validator,
        schema_factory: Callable[[], JsonSchema],
    ) -> None:
        self.expected_description = expected_description
        self.validate_python = validate_python
        self.validate_json = validate_json
        self.schema_factory = schema_factory

    def convert_value(self, value: Any, lenient: bool) -> Any:
        try:
            return self.validate_python(value)
        except ValueError as error:
            if not hasattr(error, "errors"):
                raise
            errors = error.errors()
        # A strict model accepts a string for a type such as `date` only in JSON mode.
        with suppress(ValueError, SerializationError):
            if convert_to_json_value(value) == value:
                return self.validate_json(to_json(value))
        # In a union, prefer the error of the member whose discriminator matched.
        mismatched_members = {error["loc"][:-1] for error in errors if error["type"] == "literal_error"}
        best_error = next((error for error in errors if error["loc"][:-1] not in mismatched_members), errors[0])
        if not best_error["loc"] and best_error["type"] == "model_type":
            if lenient and type(value) is str:
                return self.convert_value(self.coerce_container(value, lenient, dict), lenient)
            raise self.build_type_error(value)
        has_input = "input" in best_error and best_error["type"] != "missing"
        input_suffix = f", got {format_short_repr(best_error['input'])}" if has_input else ""
        raise ConversionError(best_error["msg"] + input_suffix, *reversed(best_error["loc"]))

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        try:
            root_schema = convert_to_json_value(self.schema_factory())
        except Exception:
            # pydantic cannot generate a schema for a model that contains an arbitrary class.
            return {}
        named_schemas = root_schema.pop("$defs", None) or root_schema.pop("definitions", {})

        def inline_references(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(inline_references, node))
            if not isinstance(node, dict):
                return node
            schema: JsonSchema = {}
            for keyword, content in node.items():
                if keyword in ("properties", "patternProperties"):
                    schema[keyword] = {name: inline_references(subschema) for name, subschema in content.items()}
                elif keyword in ("default", "const", "enum", "examples"):
                    schema[keyword] = content
                # A title only repeats a name, and a discriminator refers to definitions that are being inlined.
                elif keyword not in ("title", "discriminator"):
                    schema[keyword] = inline_references(content)
            name = schema.get("$ref", "").rpartition("/")[2]
            if name not in named_schemas:
                return schema
            del schema["$ref"]
            target = definitions.build_named_schema((self, name), name, lambda: inline_references(named_schemas[name]))
            return target | schema

        return dict(inline_references(root_schema))


class _NestedListConverter(ListConverter):
    """Converts the rows of an array. It checks a whole array at once if none of its scalars needs a conversion."""

    def convert_value(self, value: Any, lenient: bool) -> Any:
        items = rows = self.coerce_container(value, lenient, list)
        while (item_types := set(map(type, items))) == {list}:
            items = list(chain.from_iterable(items))
        return rows if item_types <= self.item_converter.passthrough_types else super().convert_value(rows, lenient)


def build_third_party_converter(annotation: Any, origin: Any) -> Converter | None:
    """Build the converter for a supported library's type, or return None. `origin` is `annotation` unsubscripted."""
    mro_names = get_mro_names(origin) if isinstance(origin, type) else []
    if "pydantic.BaseModel" in mro_names:
        return build_model_converter(origin)
    if mro_names and (hasattr(origin, "__get_pydantic_core_schema__") or hasattr(origin, "__pydantic_validator__")):
        return build_pydantic_converter(annotation)
    if "numpy.ndarray" in mro_names or getattr(origin, "__name__", "") == "NDArray":
        return _build_array_converter(annotation)
    if scalar_converter := _find_numpy_scalar_converter(origin):
        return FactoryConverter(scalar_converter, origin)
    if "pandas.Timestamp" in mro_names:
        return FactoryConverter(SCALAR_CONVERTERS[datetime], origin)
    if "pandas.DataFrame" in mro_names:
        return FactoryConverter(_TABLE_CONVERTER, origin)
    if "polars.DataFrame" in mro_names:
        return FactoryConverter(
            _TABLE_CONVERTER, _translate_polars_errors(lambda table: origin(table, infer_schema_length=None))
        )
    if "pandas.Series" in mro_names:
        return FactoryConverter(
            UnionConverter([ListConverter(ANY_CONVERTER), DictConverter(ANY_CONVERTER, ANY_CONVERTER)]), origin
        )
    if "polars.Series" in mro_names:
        return FactoryConverter(ListConverter(ANY_CONVERTER), _translate_polars_errors(origin))
    return None


def build_model_converter(model: Any) -> Converter:
    """Build the converter for a model class of pydantic 1 or 2."""
    _complete_model(model)
    if hasattr(model, "model_validate"):
        return PydanticConverter("an object", model.model_validate, model.model_validate_json, model.model_json_schema)
    return PydanticConverter("an object", model.parse_obj, model.parse_raw, model.schema)


def build_pydantic_converter(annotation: Any) -> Converter | None:
    """Build a converter from a `pydantic.TypeAdapter`, or return None if pydantic cannot validate `annotation`."""
    try:
        adapter = sys.modules["pydantic"].TypeAdapter(annotation)
    except Exception:
        # The tool has not imported pydantic 2, or pydantic does not support the type.
        return None
    if not getattr(adapter, "pydantic_complete", True):
        return None
    return PydanticConverter("a valid value", adapter.validate_python, adapter.validate_json, adapter.json_schema)


def _complete_model(model: Any) -> None:
    """Rebuild an incomplete `model` with the `TYPE_CHECKING` names that it needs. Each attempt reveals one name."""
    loaded_names: dict[str, Any] = {}
    while not getattr(model, "__pydantic_complete__", True):
        try:
            model.model_rebuild(_types_namespace=loaded_names)
            return
        except NameError as error:
            name = error.name or ""
            # If the name cannot be loaded, pydantic reports it when the model is used.
            candidates = (scope[name] for scope in _iter_model_scopes([model, *loaded_names.values()]))
            value = next((candidate for candidate in candidates if not isinstance(candidate, UncheckedType)), None)
            if name in loaded_names or value is None:
                return
            loaded_names[name] = value


def _iter_model_scopes(annotations: list[Any]) -> Iterator[AnnotationScope]:
    """Yield the scopes of the incomplete models in `annotations`, and of those that they inherit from or contain."""
    from toolrun_worker.arguments.sources import PYDANTIC_NAMESPACE_ATTRIBUTE, TYPE_CHECKING_KEY

    queue, visited_classes = list(annotations), set()
    for annotation in queue:
        queue += typing.get_args(annotation)
        if isinstance(annotation, type) and annotation not in visited_classes:
            visited_classes.add(annotation)
            if not getattr(annotation, "__pydantic_complete__", True) and hasattr(annotation, "model_fields"):
                namespace = vars(annotation).get(PYDANTIC_NAMESPACE_ATTRIBUTE) or {}
                yield (
                    AnnotationScope(namespace, annotation)
                    if TYPE_CHECKING_KEY in namespace
                    else AnnotationScope.from_owner(annotation)
                )
                fields = getattr(annotation, "__pydantic_fields__", {}).values()
                queue += [*annotation.__bases__, *namespace.values(), *(field.annotation for field in fields)]


def _translate_polars_errors(factory: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wrap `factory` to raise `ValueError` for invalid data, because `FactoryConverter` handles that error."""

    def call_factory(data: object) -> object:
        try:
            return factory(data)
        except (TypeError, sys.modules["polars"].exceptions.PolarsError) as error:
            raise ValueError(error) from None

    return call_factory


def _find_numpy_scalar_converter(scalar_type: object) -> Converter | None:
    mro_names = get_mro_names(scalar_type) if isinstance(scalar_type, type) else []
    return next((_NUMPY_SCALAR_CONVERTERS[name] for name in mro_names if name in _NUMPY_SCALAR_CONVERTERS), None)


def _build_array_converter(annotation: Any) -> Converter:
    numpy = sys.modules["numpy"]
    # `NDArray[float64]` is `ndarray[shape, dtype[float64]]`, so the scalar type is the innermost last argument.
    scalar_type = annotation
    while typing.get_args(scalar_type):
        scalar_type = typing.get_args(scalar_type)[-1]
    scalar_converter = _find_numpy_scalar_converter(scalar_type)
    abstract_types = (numpy.integer, numpy.signedinteger, numpy.unsignedinteger, numpy.floating)
    dtype = scalar_type if scalar_converter and scalar_type not in abstract_types else None

    def create_array(rows: list[Any]) -> object:
        array = numpy.array(rows, dtype=dtype)
        if array.dtype.kind in "US" and array.tolist() != rows:
            raise ValueError("an array cannot mix strings with other types")
        return array

    # A recursive converter, for lists that are nested to any depth.
    rows_converter = NamedConverter("Array")
    rows_converter.expected_description = ListConverter.expected_description
    rows_converter.set_target(
        _NestedListConverter(UnionConverter([scalar_converter, rows_converter]) if scalar_converter else ANY_CONVERTER)
    )
    return FactoryConverter(rows_converter, create_array)
