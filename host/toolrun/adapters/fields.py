"""Uniform access to the fields of a model API's objects and of their dict forms."""

from collections.abc import Mapping
from typing import Any


def get_field(value: object, name: str) -> Any:
    """Return the key or attribute `name`, or None if `value` has none."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def list_fields(value: object) -> dict[str, Any]:
    """Return the public fields that are not None, including those that a pydantic model does not declare."""
    if not isinstance(value, Mapping):
        value = {**getattr(value, "__dict__", {}), **(getattr(value, "model_extra", None) or {})}
    return {name: field for name, field in value.items() if field is not None and not str(name).startswith("_")}


def is_explicit_null(value: object, name: str) -> bool:
    """Return whether the server sent the field `name` as null, as opposed to omitting it."""
    sent_fields = value if isinstance(value, Mapping) else getattr(value, "model_fields_set", ())
    return name in sent_fields and get_field(value, name) is None
