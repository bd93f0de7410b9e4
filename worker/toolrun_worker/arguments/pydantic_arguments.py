"""The converter for a pydantic 1 or 2 model that declares all of a tool's arguments."""

from __future__ import annotations

from typing import Any

from toolrun_worker.arguments.containers import build_unknown_name_error
from toolrun_worker.arguments.converters import Converter, JsonSchema, SchemaDefinitions
from toolrun_worker.arguments.third_party import build_model_converter


class ModelArgumentsConverter(Converter):
    """Validates arguments with `model`, and returns the model's fields as a dict, including defaults."""

    def __init__(self, model: Any) -> None:
        self.model_converter = build_model_converter(model)
        if hasattr(model, "model_fields"):
            fields, config = model.model_fields, model.model_config
        else:
            fields, config = model.__fields__, {"extra": model.__config__.extra}
        self.field_names = frozenset(fields)
        accepts_field_names = config.get("populate_by_name") or config.get("validate_by_name")
        aliases = [getattr(field, "validation_alias", None) or field.alias or name for name, field in fields.items()]
        # By default, pydantic silently ignores a misspelled name, so unknown names are rejected here.
        is_closed = config.get("extra") != "allow" and all(isinstance(alias, str) for alias in aliases)
        # None allows every name.
        self.allowed_names = dict.fromkeys([*aliases, *(fields if accepts_field_names else ())]) if is_closed else None

    def convert_value(self, value: Any, lenient: bool) -> Any:
        if self.allowed_names is not None:
            for name in value:
                if name not in self.allowed_names:
                    raise build_unknown_name_error("argument", name, self.allowed_names)
        return dict(iter(self.model_converter.convert_value(value, lenient)))

    def build_schema(self, definitions: SchemaDefinitions) -> JsonSchema:
        schema = self.model_converter.build_schema(definitions)
        if "$ref" in schema:
            # Callers expect an object schema at the top level, even for a recursive model.
            schema = definitions.schemas[schema["$ref"].rpartition("/")[2]]
        schema = {"type": "object", "properties": {}} | schema
        return schema if self.allowed_names is None else schema | {"additionalProperties": False}
