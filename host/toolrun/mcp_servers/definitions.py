"""`McpServer` and `McpTool`, and the cache of the tools that each server listed last.

The cache only lets a listing name tools without starting their server. No call depends on it.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import override

import msgspec

from toolrun.mcp_servers.launch import ServerLauncher
from toolrun.mcp_servers.variables import find_env_file, list_required_variables
from toolrun.permissions.credentials import find_credentials
from toolrun.policy import Policy
from toolrun_runtimes.base import ExportedCode, ToolDefinition, ToolGroup
from toolrun_runtimes.directories import (
    MCP_CACHE_DIRECTORY,
    ensure_private_directory,
    get_config_directory,
    write_cache_file,
)
from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.formatting import escape_control_characters
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions
from toolrun_worker.protocol.mcp_servers import NAME_SEPARATOR

_MAX_CACHE_FILE_BYTES = 2**22


class McpServer(ToolDefinition, ToolGroup):
    """A server, which is the group of its tools. As a tool, it has their policy and their stored grants."""

    source = "external"
    state_descriptions = ("the memory of its MCP server",)

    def __init__(self, launcher: ServerLauncher, original_name: str) -> None:
        self.name = self.server_name = name = launcher.name
        self.original_name = original_name
        self.description = "An MCP server."
        self.launcher = launcher
        entry = launcher.entry
        # Without a file, the command identifies the server, and its credentials identify the tenant.
        identity = _compute_hash(launcher.cwd, entry.command, entry.args, sorted(find_credentials(entry.env)))
        self.location = f"{launcher.config_path or f'mcp-{identity[:24]}'}#{name}"
        self.key = f"{self.location}:{self.compute_content_hash()}"

    @property
    def tool_names(self) -> tuple[str, ...]:  # type: ignore[override]
        """The name of the server, and those of its last known tools."""
        return self.name, *(self.summaries or ())

    @cached_property
    def summaries(self) -> dict[str, str] | None:
        """The start of each last known tool's description, by tool name. None if the server has never run."""
        with suppress(OSError, SetupFailure, msgspec.DecodeError):
            path = ensure_private_directory(MCP_CACHE_DIRECTORY) / _compute_hash(self.key)
            content = read_regular_file(path, _MAX_CACHE_FILE_BYTES)
            return self._sanitize_summaries(msgspec.json.decode(content, type=dict[str, str]))
        return None

    @override
    def record_tool_summaries(self, summaries: Mapping[str, str]) -> None:
        if (summaries := self._sanitize_summaries(summaries)) != self.summaries:
            self.summaries = summaries
            with suppress(OSError, SetupFailure):
                write_cache_file(MCP_CACHE_DIRECTORY, _compute_hash(self.key), msgspec.json.encode(summaries))

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self

    @override
    def get_requested_permissions(self) -> object:
        entry = self.launcher.entry
        env_file = find_env_file(entry, self.launcher.workspace_directory)
        return {"env": list_required_variables(entry), "read": [env_file] if env_file else []}

    def add_stored_grants(self, policy: Policy) -> Policy:
        """Return `policy` with the permissions that are stored for this server."""
        if os.path.exists(get_config_directory()):
            from toolrun.permissions.stored_grants import apply_stored_grants

            if applied := apply_stored_grants(self, policy, self.launcher.cwd):
                return applied.policy
        return policy

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        # A stored grant is also consent to a variable or an `envFile`.
        return self.launcher.build_launch_spec(options, self.add_stored_grants(options.policy))

    @override
    def compute_content_hash(self) -> str:
        return _compute_hash(self.launcher.entry)

    @override
    def export_code(self) -> ExportedCode:
        return ExportedCode(self.launcher.build_exported_launch_spec)

    def _sanitize_summaries(self, summaries: Mapping[str, str]) -> dict[str, str]:
        """A worker is untrusted, so it could list a name of another server or of a local tool."""
        return {
            name: escape_control_characters(summary)
            for name, summary in summaries.items()
            if name.startswith(self.name + NAME_SEPARATOR) and re.fullmatch("[A-Za-z0-9_-]+", name)
        }


class McpTool(ToolDefinition):
    """The tool `name` of `server`. Only the server's worker can determine whether it exists."""

    source = "external"

    def __init__(self, name: str, server: McpServer) -> None:
        self.name = name
        self.server_name = server.name
        self._server = server

    @property
    def description(self) -> str:  # type: ignore[override]
        """The start of the last known description."""
        return (self._server.summaries or {}).get(self.name, "")

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self._server

    @override
    def get_requested_permissions(self) -> object:
        return self._server.get_requested_permissions()


def _compute_hash(*values: object) -> str:
    return sha256(ascii(values).encode()).hexdigest()
