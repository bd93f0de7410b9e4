"""`ServerLauncher`: builds the `LaunchSpec` of a server's worker, on this machine or on a node of a cluster."""

import os

from msgspec import Struct
from msgspec.structs import replace

from toolrun.mcp_servers.config import ServerEntry
from toolrun.mcp_servers.variables import expand_entry
from toolrun.permissions.credentials import find_policy_credentials
from toolrun.permissions.redaction import Redactor
from toolrun.policy import Policy
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions, get_validator_directory
from toolrun_worker.protocol.load_specs import McpServerSpec

# A server that never answers would otherwise delay every tool list for the whole `setup_timeout`.
_MIN_START_TIMEOUT_SECONDS = 30


class ServerLauncher(Struct, frozen=True):
    """One server, and what the caller's executor knows about it.

    Attributes:
        name: The prefix of the server's tools.
        entry: Its untrusted settings.
        workspace_directory: The value of `${workspaceFolder}`.
        cwd: The working directory of the executor.
        is_trusted: Whether the caller consents to the indexes, URLs and paths in a `uvx` or `npx` command.
        config_path: The real path of the configuration file, if there is one.
    """

    name: str
    entry: ServerEntry
    workspace_directory: str
    cwd: str
    is_trusted: bool
    config_path: str | None

    def build_launch_spec(self, options: SetupOptions, policy: Policy) -> LaunchSpec:
        """Find or install the server's program. Only the server's own process gets the `env` and `cwd` of `entry`."""
        # Imported here for start-up time: listing tools needs neither.
        from toolrun.mcp_servers.sdk_paths import find_sdk_paths
        from toolrun_runtimes.programs import ConsentRequired, prepare_program

        entry = expand_entry(self.entry, self.workspace_directory, policy, self.cwd)
        command = os.path.join(entry.cwd or self.cwd, entry.command) if "/" in entry.command else entry.command
        # An argument with a secret is an argument of the server, and `prepare_program` rejects its NUL characters.
        arguments_by_label = {argument.replace("\0", "%"): argument for argument in entry.args}
        argv = [command, *(argument.replace("\0", "%") for argument in entry.args)]
        try:
            cwd = entry.cwd if entry.cwd and self.is_trusted else self.cwd
            program = prepare_program(argv, options, cwd=cwd, is_trusted=self.is_trusted)
        except SetupFailure as failure:
            message = Redactor(find_policy_credentials(policy)).redact_text(str(failure))
            if isinstance(failure, ConsentRequired):
                message += (
                    f" If you trust its configuration, pass `--trust-mcp-server {self.name}`, or "
                    f"`trusted_mcp_servers=[{self.name!r}]`."
                )
            raise SetupFailure(message) from None
        load_spec = McpServerSpec(
            name=self.name,
            argv=tuple(arguments_by_label.get(argument, argument) for argument in program.argv),
            env=entry.env,
            cwd=entry.cwd,
            start_timeout_seconds=max(policy.timeout, _MIN_START_TIMEOUT_SECONDS),
            validator_directory=get_validator_directory(),
        )
        launch_spec = program.build_launch_spec(load_spec)
        sdk_paths = tuple(map(os.path.realpath, find_sdk_paths(launch_spec.interpreter, options)))
        return replace(
            launch_spec,
            load_spec=replace(load_spec, sdk_paths=sdk_paths),
            readable_paths=(*launch_spec.readable_paths, *sdk_paths, load_spec.validator_directory),
            config_paths=tuple(filter(None, (self.config_path, entry.env_file))),
        )

    def build_exported_launch_spec(self, root_directory: str, options: SetupOptions) -> LaunchSpec:
        """Implement `ExportedCode.build_launch_spec`. A node finds or installs the program itself."""
        return self.build_launch_spec(options, options.policy)
