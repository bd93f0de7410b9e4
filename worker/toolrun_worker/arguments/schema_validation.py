"""Validation of arguments against a JSON Schema that a tool or its package declares.

The schema is untrusted, and can be crafted to run indefinitely or to overflow the stack. It is therefore evaluated
here, in the tool's sandbox and under the call's timeout, and never in the host.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from toolrun_worker.errors import InvalidArgumentsError, ToolLoadError
from toolrun_worker.protocol.load_specs import MODEL_INPUT_FIELD
from toolrun_worker.serialization import from_json, to_json

# These keywords do not affect validation.
_ANNOTATION_KEYWORDS = {"description", "title", "default", "examples"}
_PYTHON_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


class SchemaValidator:
    """A callable that validates arguments against `schema`, with the `jsonschema_rs` in `validator_directory`.

    Importing that library takes longer than starting a worker. A fast path therefore accepts valid arguments without
    it, if the schema specifies only the type of each property and which properties are required.
    """

    def __init__(self, schema: dict[str, Any], validator_directory: str) -> None:
        self._schema = schema
        self._validator_directory = validator_directory
        self._fast_path_fields = _list_fast_path_fields(schema)
        self._validator: Any = None

    def __call__(self, arguments: Any) -> None:
        """Raise `InvalidArgumentsError` for invalid `arguments`, or `ToolLoadError` if the schema is unusable."""
        if not self._passes_fast_path(arguments):
            self._validate_with_library(arguments)

    def _passes_fast_path(self, arguments: Any) -> bool:
        if self._fast_path_fields is None or type(arguments) is not dict:
            return False
        for name, allowed_types, is_required in self._fast_path_fields:
            if (type(arguments[name]) not in allowed_types) if name in arguments else is_required:
                return False
        return True

    def _validate_with_library(self, arguments: Any) -> None:
        with _activate_validator_library(self._validator_directory) as library:
            if self._validator is None:
                try:
                    self._validator = library.validator_for(self._schema, offline=True, mask="the value")
                except (ValueError, library.ReferencingError) as error:
                    raise ToolLoadError(
                        "the declared schema must be valid JSON Schema that has no external references: "
                        f"{getattr(error, 'message', error)}"
                    ) from None
            instance = from_json(to_json(arguments))
            if isinstance(instance, dict) and MODEL_INPUT_FIELD not in self._schema.get("properties", ()):
                instance.pop(MODEL_INPUT_FIELD, None)
            try:
                self._validator.validate(instance)
            except library.ValidationError as error:
                field_path = ".".join(map(str, error.instance_path))
                raise InvalidArgumentsError(
                    f"`{field_path}`: {error.message}" if field_path else error.message
                ) from None


def _list_fast_path_fields(schema: dict[str, Any]) -> list[tuple[str, tuple[type, ...], bool]] | None:
    """Return `(name, allowed_types, is_required)` for each property, or None if `schema` has other constraints."""
    properties, required_names = schema.get("properties", {}), schema.get("required", [])
    if (
        schema.keys() - _ANNOTATION_KEYWORDS - {"type", "properties", "required"}
        or schema.get("type", "object") != "object"
        or not isinstance(properties, dict)
        or not isinstance(required_names, list)
        or not all(isinstance(name, str) and name in properties for name in required_names)
    ):
        return None
    fields = []
    for name, subschema in properties.items():
        if not isinstance(subschema, dict) or subschema.keys() - _ANNOTATION_KEYWORDS != {"type"}:
            return None
        if (allowed_types := _PYTHON_TYPES.get(str(subschema["type"]))) is None:
            return None
        fields.append((name, allowed_types, name in required_names))
    return fields


@contextmanager
def _activate_validator_library(directory: str) -> Iterator[Any]:
    """Yield the host's copy of `jsonschema_rs`, imported from `directory` under a private name.

    The library must be in `sys.modules` under its public name while it runs. A tool may depend on another version, so
    the previous entry is restored on exit.
    """
    private_name, public_name = "toolrun_jsonschema_rs", "jsonschema_rs"
    if private_name not in sys.modules:
        import importlib.util

        spec = importlib.util.spec_from_file_location(private_name, f"{directory}/__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[private_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[private_name])
        except ImportError as error:
            del sys.modules[private_name]
            raise ToolLoadError(
                f"the tool's Python interpreter cannot import the schema validator ({error}). Use another interpreter."
            ) from None
    previous_module = sys.modules.get(public_name)
    sys.modules[public_name] = sys.modules[private_name]
    try:
        yield sys.modules[private_name]
    finally:
        if previous_module is None:
            del sys.modules[public_name]
        else:
            sys.modules[public_name] = previous_module
