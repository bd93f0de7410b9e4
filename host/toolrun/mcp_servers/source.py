"""`McpSource`: provides the tools of the servers in one configuration, without starting any of them."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, override

from toolrun.discovery.source_chain import SourceChain
from toolrun.discovery.sources import BaseSource
from toolrun.errors import InvalidPolicy, SetupError
from toolrun.mcp_servers.config import load_server_config, normalize_server_name
from toolrun.mcp_servers.definitions import McpServer, McpTool
from toolrun.mcp_servers.launch import ServerLauncher
from toolrun.permissions.credentials import ConfiguredValue, find_credentials
from toolrun.policy import Policy
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.file_io import StrPath
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.mcp_servers import MAX_NAME_LENGTH, NAME_SEPARATOR

# `SERVER__*` always resolves to the server. `SERVER` does too, unless an earlier source has a tool of that name.
SERVER_SUFFIX = f"{NAME_SEPARATOR}*"


class McpSource(BaseSource):
    """The arguments are `mcp_servers` and `trusted_mcp_servers` of `Executor`.

    Attributes:
        servers: The usable servers, by the prefix of their tools.
        credentials: The credentials that the `env` tables contain literally.

    Raises:
        InvalidPolicy: The configuration is unreadable or malformed, or has no server with one of `trusted_names`.
    """

    name = "mcp"

    def __init__(self, source: Mapping[str, Any] | StrPath, trusted_names: str | Iterable[str]) -> None:
        config, cwd = load_server_config(source), os.getcwd()
        names = [trusted_names] if isinstance(trusted_names, str) else list(trusted_names)
        if unknown_names := [name for name in names if normalize_server_name(str(name)) not in config.original_names]:
            raise InvalidPolicy(f"Cannot trust the MCP server {unknown_names[0]!r}: the configuration has none.")
        self._skip_reasons = config.skip_reasons
        literal_tables = (
            {name: value for name, value in entry.env.items() if "${" not in value} for entry in config.entries.values()
        )
        self.credentials = frozenset[str]().union(*map(find_credentials, literal_tables))
        self.servers: dict[str, McpServer] = {}
        for name, entry in config.entries.items():
            original_name = config.original_names[name]
            is_trusted = name in names or original_name in names
            launcher = ServerLauncher(name, entry, config.workspace_directory, cwd, is_trusted, config.path)
            self.servers[name] = McpServer(launcher, original_name)

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        server_name, separator, tool_name = name.partition(NAME_SEPARATOR)
        if separator and server_name in self._skip_reasons:
            raise SetupError(self._skip_reasons[server_name], tool=name)
        if (server := self.servers.get(server_name)) is None or name in (server_name, server_name + SERVER_SUFFIX):
            return server
        is_valid = len(name) <= MAX_NAME_LENGTH and re.fullmatch("[A-Za-z0-9_-]+", tool_name)
        return McpTool(name, server) if is_valid else None

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return [McpTool(name, server) for server in self.servers.values() for name in server.summaries or ()]

    @override
    def list_problems(self) -> list[str]:
        return list(self._skip_reasons.values())

    def list_server_patterns(self) -> list[str]:
        """Return the name `SERVER__*` of each server."""
        return [name + SERVER_SUFFIX for name in self.servers]

    def is_policy_name(self, name: str) -> bool:
        """Return whether `policies[name]` is for a server, or for a tool that a server may have."""
        server_name = name.partition(NAME_SEPARATOR)[0]
        return server_name in self.servers or any(server.original_name == name for server in self.servers.values())

    def add_secret_values(self, tool: ToolDefinition, policy: Policy) -> Policy:
        """Return `policy`, in which a secret without a value has the literal one from the `env` of the server."""
        server = self.servers[tool.server_name or ""]
        entry_env, granted_env = server.launcher.entry.env, policy.get_env_variables()
        values = {
            name: ConfiguredValue(entry_env[name])
            for name in server.add_stored_grants(policy).secrets.keys() & entry_env.keys()
            if "${" not in entry_env[name] and granted_env.get(name) is None and name not in os.environ
        }
        return replace(policy, env=granted_env | values) if values else policy

    def select_policy(
        self, tool: ToolDefinition, policies: Mapping[str, Policy], default_policy: Policy, chain: SourceChain
    ) -> Policy:
        """Return the policy of the server of `tool`, which is a result of `find_tool`.

        Raises:
            InvalidPolicy: The server's name is also that of a tool in `chain`, for which its policy may be meant.
        """
        server = self.servers[tool.server_name or ""]
        name = next((name for name in (server.original_name, server.name) if name in policies), None)
        if name is None:
            return default_policy
        if name in (CODE_TOOL_NAME, COMMAND_TOOL_NAME) or chain.list_providers(name):
            message = f"The policy for `{name}` would apply to both a tool and an MCP server. Rename the server."
            raise InvalidPolicy(message, tool=tool.name)
        return policies[name]
