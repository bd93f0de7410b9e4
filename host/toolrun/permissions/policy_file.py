"""Parses policy files: TOML with a `[defaults]` table and `[tools.NAME]` tables, whose keys are `Policy` fields."""

import os
import re
import tomllib
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NoReturn

from toolrun.errors import InvalidPolicy
from toolrun.permissions.config_files import read_config_file
from toolrun.permissions.credentials import ConfiguredValue
from toolrun.policy import Policy, inherit_denied_paths, validate_policy_field
from toolrun_runtimes.file_io import StrPath

_FIELD_NAMES = [field.name for field in fields(Policy)]
_LINE_MARKER = "-at-line-"


def load_policies(path: StrPath) -> tuple[Policy, dict[str, Policy]]:
    """Read a TOML policy file.

    Each key of a `[tools.NAME]` table replaces the same key of `[defaults]`, except that `deny` adds to it. Relative
    paths are resolved against the file's directory.

    Args:
        path: The path of the file. A leading `~` is expanded.

    Returns:
        The default policy and a policy for each tool name: the `policy` and `policies` arguments of `Executor`.

    Raises:
        InvalidPolicy: The file is unreadable or is not valid TOML, or it has an unknown key or an invalid value.
    """
    return load_policies_with_defaults(path, {})


def load_policies_with_defaults(path: StrPath, default_fields: dict[str, Any]) -> tuple[Policy, dict[str, Policy]]:
    """Like `load_policies`, with `default_fields` in place of the defaults of `Policy`."""
    file = _PolicyFile(os.path.expanduser(path))
    document = file.parse_toml()
    for key in document:
        if key in _FIELD_NAMES:
            file.raise_error([key], f"`{key}` must be in a table. Put it under `[defaults]` or `[tools.NAME]`.")
        if key not in ("defaults", "tools"):
            file.raise_error([key], _describe_unknown_key(key, ["defaults", "tools"]))
    defaults = default_fields | file.parse_policy_fields(["defaults"], document.get("defaults", {}))
    tool_tables = file.require_table(["tools"], document.get("tools", {}))
    default_policy = file.create_policy(["defaults"], defaults)
    return default_policy, {
        name: inherit_denied_paths(
            file.create_policy(["tools", name], defaults | file.parse_policy_fields(["tools", name], table)),
            default_policy,
        )
        for name, table in tool_tables.items()
    }


class _PolicyFile:
    """The text of one policy file. A `key_path` locates a value in it, such as `["tools", "cat", "memory"]`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._directory = os.path.realpath(os.path.dirname(path))
        self._text = read_config_file(path, "policy file")

    def parse_toml(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise InvalidPolicy(f"{self._path} is not valid TOML: {error}.") from None

    def require_table(self, key_path: list[str], value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            self.raise_error(key_path, f"`{'.'.join(key_path)}` must be a table: write `[defaults]` or `[tools.NAME]`.")
        return value

    def parse_policy_fields(self, key_path: list[str], table: object) -> dict[str, Any]:
        field_values = {}
        for name, value in self.require_table(key_path, table).items():
            if name not in _FIELD_NAMES:
                self.raise_error([*key_path, name], _describe_unknown_key(name, _FIELD_NAMES))
            if isinstance(value, dict) and name not in ("env", "secrets"):
                self.raise_error([*key_path, name], f"`{name}` cannot be a table.")
            try:
                value = validate_policy_field(name, value)
            except InvalidPolicy as error:
                self.raise_error([*key_path, name], str(error))
            if name in ("read", "write", "deny"):
                value = [os.path.join(self._directory, os.path.expanduser(path)) for path in value]
            elif name == "env" and isinstance(value, dict):
                value = {variable_name: ConfiguredValue(text) for variable_name, text in value.items()}
            field_values[name] = value
        return field_values

    def create_policy(self, key_path: list[str], field_values: dict[str, Any]) -> Policy:
        try:
            return Policy(**field_values)
        except InvalidPolicy as error:
            self.raise_error(key_path, str(error))

    def raise_error(self, key_path: list[str], message: str) -> NoReturn:
        line_number = _find_line_number(key_path, self._text)
        raise InvalidPolicy(f"{self._path}{f', line {line_number}' if line_number else ''}: {message}") from None


def _describe_unknown_key(key: str, valid_keys: Iterable[str]) -> str:
    # Imported here for start-up time.
    from difflib import get_close_matches

    matches = get_close_matches(key, valid_keys, n=1)
    suggestion = f"Did you mean `{matches[0]}`?" if matches else f"The valid keys are {', '.join(valid_keys)}."
    return f"unknown key {key[:100]!r}. {suggestion}"


def _find_line_number(key_path: list[str], text: str) -> int | None:
    """Return the first line that defines `key_path`, or None if it cannot be determined.

    tomllib reports no positions. This appends the line number to each occurrence of the last key, and parses again.
    """
    key_pattern = re.compile(rf"""(?<![\w-]){re.escape(key_path[-1])}(?=["']?\s*[=.\]])""")
    marked_lines = (
        key_pattern.sub(rf"\g<0>{_LINE_MARKER}{line_number}", line)
        for line_number, line in enumerate(text.split("\n"), 1)
    )
    try:
        matches: list[tuple[str, Any]] = [("", tomllib.loads("\n".join(marked_lines)))]
    except ValueError:
        return None
    for key in key_path:
        entries = [entry for _, table in matches if isinstance(table, dict) for entry in table.items()]
        matches = [(name, value) for name, value in entries if name.partition(_LINE_MARKER)[0] == key]
    line_numbers = [name.partition(_LINE_MARKER)[2] for name, _ in matches]
    return min(map(int, filter(str.isdecimal, line_numbers)), default=None)
