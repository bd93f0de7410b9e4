"""Validates a package's *record*, the JSON object in its `spec.json` or in a registry, and derives its input schema.

A record may contain credentials, so no error message quotes one of its values.
"""

__lazy_modules__ = ["toolrun_worker.serialization", "toolrun_worker.serialization.normalization"]

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.errors import SerializationError
from toolrun_worker.protocol.load_specs import CREDENTIALS_FIELD, SETTINGS_FIELDS
from toolrun_worker.serialization import from_json
from toolrun_worker.serialization.normalization import is_deeper_than

PackageRecord = dict[str, Any]
JsonSchema = dict[str, Any]

MAX_RECORD_BYTES = 4 << 20
MAX_RECORD_DEPTH = 64

# A registry response always has these fields, so published tools assume that they exist.
_STANDARD_FIELD_TYPES: dict[str, type] = {
    "tool_id": str,
    "tool_search_description": str,
    "tool_type": str,
    "tool_man_page_doc": str,
    "tool_execution_mode": str,
    "tool_policy_rule_uri": str,
    "tool_source_code_link": str,
    "tool_service_url": str,
    "tool_system_function_rpc_id": str,
    "tool_validation_policy_rule_uri": str,
    "tool_validation_mode": str,
    "tool_runtime_type": str,
    "tool_tags": list,
    "tool_metadata": dict,
    "tool_api_spec": dict,
    "tool_custom_actions_dsl_map": dict,
    "tool_settings": dict,
    "tool_parameters": dict,
    CREDENTIALS_FIELD: dict,
}
_FIELD_TYPES: dict[str, type] = _STANDARD_FIELD_TYPES | {"tools_api_spec": dict, "tool_data": dict, "permissions": dict}
_TYPE_DESCRIPTIONS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
_TOOL_ID_PATTERN = re.compile(r"\w[\w .:@+-]{0,199}")

_JSON_SCHEMA_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_SCHEMA_KEYWORDS_BY_RULE_KEY = {
    "description": "description",
    "default": "default",
    "min": "minimum",
    "max": "maximum",
    "choices": "enum",
}


def read_record(path: Path, default_id: str) -> PackageRecord:
    """Read the `spec.json` at `path`, and validate it with `validate_record`."""
    try:
        return validate_record(from_json(read_regular_file(path, MAX_RECORD_BYTES)), str(path), default_id)
    except SerializationError as error:
        raise SetupFailure(f"cannot read {path}: {error}") from None


def validate_record(fields: object, origin: str, default_id: str = "") -> PackageRecord:
    """Return `fields` with an empty value for each missing standard field, and `default_id` for a missing `tool_id`.

    Raise a `SetupFailure` that names `origin` if a field has the wrong type or the `tool_id` is invalid.
    """
    if not isinstance(fields, dict):
        raise SetupFailure(f'{origin} must contain one JSON object, such as {{"tool_id": "my-tool"}}')
    if is_deeper_than(fields, MAX_RECORD_DEPTH):
        raise SetupFailure(f"{origin} is nested more than {MAX_RECORD_DEPTH} levels deep. Flatten it.")
    record = {name: field_type() for name, field_type in _STANDARD_FIELD_TYPES.items()}
    record |= {name: value for name, value in fields.items() if value is not None or name not in _FIELD_TYPES}
    for name, field_type in _FIELD_TYPES.items():
        if name in record and not isinstance(record[name], field_type):
            raise SetupFailure(f"`{name}` in {origin} must be {_TYPE_DESCRIPTIONS[field_type]}")
    record["tool_id"] = record["tool_id"] or default_id
    if not is_tool_id(record["tool_id"]):
        raise SetupFailure(
            f"{origin} needs a `tool_id` of at most 200 letters, digits, spaces and `_-.:@+`, "
            "starting with a letter or a digit"
        )
    return record


def is_tool_id(text: str) -> bool:
    """Return whether `text` is a valid tool ID. A valid ID is safe in a file name, a URL path and terminal output."""
    return _TOOL_ID_PATTERN.fullmatch(text) is not None


def derive_tool_id(file_name: str) -> str:
    """Convert `file_name` to a valid tool ID. For example, `stats (1)` becomes `stats-1`."""
    return file_name if is_tool_id(file_name) else "-".join(re.findall(r"\w+", file_name))[:200] or "package"


def apply_parameters(record: PackageRecord, parameters: Mapping[str, Any] | None) -> PackageRecord:
    """Return the record that the tool receives: a copy of `record` with the settings in `parameters` applied.

    Published tools read a setting from `tool_parameters`, from the top level or from the credentials, so it is copied
    to each of those. A setting never overwrites a field in `_FIELD_TYPES` at the top level.
    """
    tool_parameters = {**record["tool_parameters"], **(parameters or {})}
    settings = {**record.get("tool_data", {}), **tool_parameters}
    credentials = dict(record[CREDENTIALS_FIELD])
    credentials |= {name: value for name, value in (parameters or {}).items() if name in credentials}
    if isinstance(credential_overrides := settings.get(CREDENTIALS_FIELD), Mapping):
        credentials |= credential_overrides
    top_level_settings = {name: value for name, value in settings.items() if name not in _FIELD_TYPES}
    return {
        **record,
        **top_level_settings,
        "tool_parameters": tool_parameters,
        CREDENTIALS_FIELD: credentials,
        # The tool does not need its download URL, which may contain a password or a signature.
        "tool_source_code_link": "",
    }


def extract_secrets(record: PackageRecord) -> list[str]:
    """Return the values of the credentials in `record`, and of the settings that are named like one of them."""
    credentials = record.get(CREDENTIALS_FIELD)
    names = list(credentials) if isinstance(credentials, dict) else []
    sections = [section for section in (record, *map(record.get, SETTINGS_FIELDS)) if isinstance(section, dict)]
    return _flatten_to_strings([credentials, *(section.get(name) for section in sections for name in names)])


def build_input_schema(record: PackageRecord) -> JsonSchema:
    """Return the JSON Schema of the tool's input. The API spec in `record` can have one of three formats.

    1. `{"entrypoints": {"execute": {"input": schema}}}` contains a JSON Schema.
    2. `{"input": {field: rule}}` declares fields that are optional by default.
    3. `{field: rule}` declares fields that are required unless they have a default value.
    """
    api_spec = record["tool_api_spec"] or record.get("tools_api_spec", {})
    if _is_section(api_spec, "entrypoints"):
        return {
            "type": "object",
            **(_get_nested_object(api_spec, "entrypoints", "execute", "input") or {"properties": {}}),
        }
    if any(_is_section(api_spec, key) for key in ("input", "output", "management")):
        return _build_object_schema(_get_nested_object(api_spec, "input"), is_required_by_default=False)
    return _build_object_schema(api_spec, is_required_by_default=True)


def get_command_schemas(record: PackageRecord) -> dict[str, JsonSchema]:
    """Return the input schema of each management command that `record` declares."""
    commands = _get_nested_object(record, "tool_api_spec", "entrypoints", "execute_command", "commands")
    return {name: _get_nested_object(commands, name, "input") for name in commands}


def get_tool_description(record: PackageRecord) -> str:
    """Return the search description in `record`, or else the description of its `execute` entry point."""
    entrypoint = _get_nested_object(record, "tool_api_spec", "entrypoints", "execute")
    return str(record["tool_search_description"] or entrypoint.get("description") or "")


def _flatten_to_strings(value: object) -> list[str]:
    if isinstance(value, dict | list):
        return [
            string
            for item in (value.values() if isinstance(value, dict) else value)
            for string in _flatten_to_strings(item)
        ]
    return [str(value)] if value else []


def _is_section(api_spec: JsonSchema, key: str) -> bool:
    """Return whether `api_spec[key]` contains only objects, and so is not the rule for a field named `key`."""
    section = api_spec.get(key)
    return isinstance(section, dict) and all(isinstance(value, dict) for value in section.values())


def _get_nested_object(value: Any, *keys: str) -> JsonSchema:
    """Return a copy of the object at the path `keys` in `value`, or `{}` if there is none."""
    for key in keys:
        value = value.get(key)
        if not isinstance(value, dict):
            return {}
    return dict(value)


def _build_object_schema(rules: JsonSchema, is_required_by_default: bool) -> JsonSchema:
    """Convert `{field: {type, min, max, choices, properties}}` to a JSON Schema."""
    rules = {field: rule for field, rule in rules.items() if isinstance(rule, dict)}
    schema: JsonSchema = {
        "type": "object",
        "properties": {field: _build_field_schema(rule, is_required_by_default) for field, rule in rules.items()},
    }
    if required_fields := [
        field for field, rule in rules.items() if rule.get("required", is_required_by_default and "default" not in rule)
    ]:
        schema["required"] = required_fields
    return schema


def _build_field_schema(rule: JsonSchema, is_required_by_default: bool) -> JsonSchema:
    schema = {keyword: rule[key] for key, keyword in _SCHEMA_KEYWORDS_BY_RULE_KEY.items() if rule.get(key) is not None}
    if rule.get("type") in _JSON_SCHEMA_TYPES:
        schema["type"] = rule["type"]
    if rule.get("type") == "object":
        schema |= _build_object_schema(_get_nested_object(rule, "properties"), is_required_by_default)
    return schema
