"""Parses the MCP server configurations that Claude Desktop, Cursor and VS Code save.

A configuration is untrusted. Parsing it reads no other file and no environment variable, and grants nothing.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct, field

from toolrun.errors import InvalidPolicy
from toolrun.permissions.config_files import read_config_file
from toolrun_runtimes.file_io import StrPath

_MAX_SERVER_COUNT = 256
# Half of the length that model APIs allow for a tool name.
_MAX_NAME_LENGTH = 32
_EDITOR_DIRECTORY_NAMES = (".vscode", ".cursor")
_REMOTE_KEYS = ("url", "serverUrl", "httpUrl")
_EXPECTED_FORM = '{"mcpServers": {"NAME": {"command": "...", "args": [...]}}}'


class ServerEntry(Struct, frozen=True):
    """The settings of one stdio server, before their variables are expanded. Other keys are ignored."""

    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    env_file: str | None = field(default=None, name="envFile")

    def list_values(self) -> list[str]:
        """Return every string that may contain a variable."""
        return [self.command, *self.args, *self.env.values(), self.cwd or "", self.env_file or ""]


class ServerConfig(Struct):
    """A parsed configuration. The keys of its dicts are results of `normalize_server_name`.

    Attributes:
        path: The real path of the file, or None for a mapping or a pipe.
        workspace_directory: The value of `${workspaceFolder}`.
        entries: The usable servers.
        original_names: The name of each server as the configuration spells it.
        skip_reasons: For each server that is neither usable nor disabled, a sentence that says why.
    """

    path: str | None
    workspace_directory: str
    entries: dict[str, ServerEntry] = {}
    original_names: dict[str, str] = {}
    skip_reasons: dict[str, str] = {}


def load_server_config(source: Mapping[str, Any] | StrPath) -> ServerConfig:
    """Parse a mapping, or the file at a path. An invalid entry is skipped, unless that leaves no server.

    Raises:
        InvalidPolicy: The configuration is unreadable or malformed.
    """
    if isinstance(source, Mapping):
        label, document, config = "`mcp_servers`", source, ServerConfig(None, os.getcwd())
    elif isinstance(source, str | os.PathLike) and "\0" not in (label := os.path.expanduser(source)):
        document = _parse_json(read_config_file(label, "MCP configuration"), label)
        config = _create_file_config(label)
    else:
        raise InvalidPolicy(f"`mcp_servers` must be a mapping or the path of a file, not {type(source).__name__}.")
    errors = []
    # A name that needs no change comes first, so that it wins a collision.
    for original_name, settings in sorted(_find_servers(document, label), key=lambda item: not _is_normalized(item[0])):
        if isinstance(settings, Mapping) and (settings.get("disabled") is True or settings.get("enabled") is False):
            continue
        name = normalize_server_name(original_name)
        description = f"The MCP server {original_name!r:.100} in {label}"
        if config.original_names.setdefault(name, original_name) != original_name:
            config.skip_reasons[original_name] = f"{description} would have the prefix of another, `{name}`. Rename it."
            continue
        try:
            config.entries[name] = _parse_entry(settings)
        except _UnsupportedEntry as reason:
            config.skip_reasons[name] = f"{description} {reason}"
        except ValueError as error:
            config.skip_reasons[name] = f"{description} is invalid: {error}."
            errors.append(config.skip_reasons[name])
    if errors and not config.entries:
        raise InvalidPolicy(errors[0])
    return config


def normalize_server_name(name: str) -> str:
    """Return the prefix of a server's tools: a name that model APIs accept, with no `__` and no final `_`."""
    name = re.sub("[^A-Za-z0-9-]+", "_", name)
    return re.sub("^(?![A-Za-z_])", "_", name)[:_MAX_NAME_LENGTH].rstrip("_") or "server"


class _UnsupportedEntry(Exception):
    """An entry is valid for other clients. The message is a predicate and a remedy."""


def _is_normalized(name: str) -> bool:
    return normalize_server_name(name) == name


def _create_file_config(path: str) -> ServerConfig:
    if not os.path.isfile(path):
        return ServerConfig(None, os.getcwd())
    directory = os.path.dirname(os.path.abspath(path))
    if os.path.basename(directory) in _EDITOR_DIRECTORY_NAMES:
        directory = os.path.dirname(directory)
    return ServerConfig(os.path.realpath(path), directory)


def _parse_json(text: str, path: str) -> Any:
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            # It accepts comments and trailing commas, but is several hundred times slower.
            import json5

            return json5.loads(text)
    except RecursionError:
        raise InvalidPolicy(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise InvalidPolicy(f"{path} is not valid JSON: {str(error).replace('<string>:', 'line ')}.") from None


def _find_servers(document: Any, label: str) -> list[tuple[str, Any]]:
    """Return the name and the settings of each server. `document` may also be the table of servers itself."""
    tables = []
    if isinstance(document, Mapping):
        section = document.get("mcp")
        candidates = [document.get(key) for key in ("mcpServers", "servers", "mcp.servers")]
        candidates.append(section.get("servers") if isinstance(section, Mapping) else None)
        tables = [table for table in candidates if table is not None and not _is_entry(table)]
        if not tables and (not document or any(map(_is_entry, document.values()))):
            tables = [document]
    if not tables or not all(
        isinstance(table, Mapping) and all(type(name) is str for name in table) for table in tables
    ):
        raise InvalidPolicy(f"{label} has no table of MCP servers. The expected form is {_EXPECTED_FORM}.")
    servers = {name: settings for table in reversed(tables) for name, settings in table.items()}
    if len(servers) > _MAX_SERVER_COUNT:
        raise InvalidPolicy(f"{label} has {len(servers):,} MCP servers, and the limit is {_MAX_SERVER_COUNT}.")
    return list(servers.items())


def _is_entry(value: object) -> bool:
    return isinstance(value, Mapping) and any(
        isinstance(value.get(key), str | os.PathLike) for key in ("command", *_REMOTE_KEYS)
    )


def _parse_entry(settings: Any) -> ServerEntry:
    """Raise `ValueError` or `_UnsupportedEntry`. No message contains a value, which may be a credential."""
    if not isinstance(settings, Mapping):
        raise ValueError('it must be an object with a "command"')
    if not settings.get("command") and any(key in settings for key in _REMOTE_KEYS):
        raise _UnsupportedEntry("is remote, so it has no process to sandbox. Connect your client to it directly.")
    fields = {key: _convert_to_strings(value) for key, value in settings.items() if value is not None}
    entry = msgspec.convert(fields, ServerEntry)
    if not entry.command.strip():
        raise ValueError("`command` is empty")
    # Cursor saves a whole command line in `command`. The path of a program may also contain a space.
    first_word, *other_words = entry.command.split()
    if other_words and ("/" not in first_word or os.path.isfile(first_word)):
        program, *arguments = shlex.split(entry.command)
        entry = msgspec.structs.replace(entry, command=program, args=(*arguments, *entry.args))
    if any(not name or "=" in name for name in entry.env):
        raise ValueError("a name in `env` is empty or contains `=`")
    if any(re.search("[\0\ud800-\udfff]", value) for value in (*entry.list_values(), *entry.env)):
        raise ValueError("it contains a NUL character or a lone surrogate")
    for program, subcommand in pairwise([entry.command, *entry.args]):
        if os.path.basename(program) == "toolrun" and subcommand in ("sandbox", "serve", "exec"):
            raise _UnsupportedEntry(
                f"runs `toolrun {subcommand}`, whose options would let the file grant access. Name the server's own "
                "command, and pass its grants with `--policy` or `policies=`."
            )
    return entry


def _convert_to_strings(value: Any, is_nested: bool = False) -> Any:
    """Clients accept a number or a boolean in `args` and `env`, and null for a variable that is not set."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_nested:
        return json.dumps(value) if isinstance(value, int | float) else value
    if isinstance(value, Mapping):
        return {key: _convert_to_strings(item, True) for key, item in value.items() if item is not None}
    return [_convert_to_strings(item, True) for item in value] if isinstance(value, list | tuple) else value
