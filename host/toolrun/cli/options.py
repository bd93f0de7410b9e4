"""The options that several commands share, and the `Executor` that they configure."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from toolrun.cli.output import print_stderr
from toolrun.errors import InvalidPolicy, SetupError
from toolrun.executor import Executor
from toolrun.permissions.credentials import MIN_CREDENTIAL_LENGTH
from toolrun.permissions.permission import Permission, add_permissions
from toolrun.policy import Policy, validate_policy_field
from toolrun.results import PERMISSION_FLAGS, PermissionKind
from toolrun.supervisor.platform_support import platform_capabilities
from toolrun.supervisor.spawn import has_prestarted_server
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME

# The type, metavar and help text of each limit option, keyed by `Policy` field.
_LIMIT_OPTIONS = {
    "timeout": (float, "SECONDS", "wall-clock time per call (default: 30)"),
    "setup_timeout": (float, "SECONDS", "timeout for each of installation and import (default: 600)"),
    "cpu": (float, "SECONDS", "CPU time per call (default: no limit)"),
    "memory": (str, "SIZE", "physical memory, such as 512MiB (default: 1GiB)"),
    "processes": (int, "COUNT", "processes and threads (default: 128)"),
    "disk": (str, "SIZE", "total size of HOME and TMPDIR (default: 512MiB)"),
    "output": (str, "SIZE", "size of one result (default: 64MiB)"),
}
# The metavar and help text of each grant option.
_GRANT_OPTIONS: dict[PermissionKind, tuple[str, str]] = {
    "read": ("PATH", "allow reading a file or directory"),
    "write": ("PATH", "allow reading and writing a file or directory; end a new directory with /"),
    "network": (
        "HOST",
        "allow a host, host:port or *.domain, or a rule such as 'GET host/path/*'; `all` allows any connection",
    ),
    "env": ("NAME", "pass an environment variable to the tool, or set one with NAME=VALUE"),
    "secrets": ("NAME@HOST", "let the tool use the credential in variable NAME at HOST, without being able to read it"),
}


def add_source_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select where tools are found."""
    group = parser.add_argument_group("tools")
    group.add_argument(
        "--tools",
        action="append",
        metavar="PATH",
        help="a file, directory or package (default: ./tools.py, then ./tools/)",
    )
    group.add_argument("--root", metavar="DIR", help="the project root; its parent directories are not searched")
    group.add_argument("--registry", metavar="URL", help="the registry to query for a tool that is not found locally")
    group.add_argument(
        "--mcp-config",
        action="append",
        default=[],
        metavar="FILE",
        help="add the tools of the MCP servers in a JSON file",
    )
    group.add_argument(
        "--trust-mcp-server",
        action="append",
        default=[],
        metavar="SERVER",
        help="let its uvx or npx command name an index, a URL or a path",
    )


def add_execution_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for a tool's environment, sandbox and resource limits."""
    # `--ask` adds the permissions that the user approves.
    parser.set_defaults(approved_permissions=(), default_limits={})
    group = parser.add_argument_group("environment")
    group.add_argument(
        "--with",
        action="append",
        dest="requirements",
        default=[],
        metavar="REQUIREMENT",
        help="install an additional requirement",
    )
    group.add_argument("--python", metavar="VERSION", help="the interpreter, as a version or a path")
    group.add_argument("--venv", metavar="DIR", help="use this virtual environment, read-only, instead of building one")
    group.add_argument("--home", metavar="DIR", help="keep the HOME directories of the tools in DIR")
    group.add_argument("--ray", metavar="ADDRESS", help="run on the Ray cluster at HOST:PORT, or `auto`")

    group = parser.add_argument_group("sandbox")
    group.add_argument(
        "--isolate",
        action=argparse.BooleanOptionalAction,
        help="run with the sandbox (default) or without it",
    )
    add_grant_options(group)
    group.add_argument(
        "--deny", action="append", default=[], metavar="PATH", help="forbid reading and changing a path inside a grant"
    )
    for flag, help_text in (
        (
            "--env-file",
            "pass a .env file's variables (all, or those named by --allow-env) and the values of secrets",
        ),
        ("--policy", "limits and grants in TOML; flags override its limits and add to its grants"),
    ):
        group.add_argument(flag, action="append", default=[], metavar="FILE", help=help_text)
    group.add_argument(
        "--scope",
        choices=["tool", "file", "call"],
        help="use separate workers per tool, per file or per call (default: file)",
    )
    group.add_argument("--audit", metavar="FILE", help="append one JSON line per call to FILE")

    group = parser.add_argument_group("limits")
    for name, (value_type, metavar, help_text) in _LIMIT_OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=value_type, metavar=metavar, help=help_text)


def add_grant_options(group: argparse._ActionsContainer) -> None:
    """Add the `--allow-*` options to a parser or an argument group."""
    for kind, (metavar, help_text) in _GRANT_OPTIONS.items():
        group.add_argument(
            PERMISSION_FLAGS[kind], action="append", default=[], dest=f"allow_{kind}", metavar=metavar, help=help_text
        )


def parse_permission_options(options: argparse.Namespace) -> list[Permission]:
    """Return the permissions that the `--allow-*` options grant."""
    targets = {kind: getattr(options, f"allow_{kind}") for kind in PERMISSION_FLAGS}
    targets["network"] = [host for host_list in targets["network"] for host in _split_host_list(host_list)]
    targets["secrets"] = [grant for argument in targets["secrets"] for grant in _split_secret_argument(argument)]
    return [Permission(kind, target) for kind in PERMISSION_FLAGS for target in targets[kind]]


def _split_host_list(host_list: str) -> list[str]:
    """Split at commas, except inside the path of a rule, which ends only before an item that has a space.

    A denial suggests a rule for a path that the tool chose, and that path must not be able to add a host.
    """
    hosts: list[str] = []
    for item in host_list.split(","):
        if hosts and "/" in hosts[-1] and " " not in item:
            hosts[-1] += f",{item}"
        else:
            hosts.append(item.strip())
    return hosts


def _split_secret_argument(argument: str) -> list[str]:
    """Return one `NAME@HOST` for each host of `NAME@HOST,HOST`. No error quotes `argument`, which may have a value."""
    name, separator, hosts = argument.partition("@")
    grants = [f"{name}{separator}{host}" for host in _split_host_list(hosts)]
    if name not in os.environ and len(name) >= MIN_CREDENTIAL_LENGTH and name in os.environ.values():
        raise InvalidPolicy("`--allow-secret` received the value of a variable. Pass its name, without `$`.")
    validate_policy_field("secrets", grants)
    return grants


def build_policies(options: argparse.Namespace) -> tuple[Policy, dict[str, Policy]]:
    """Return the default policy and the per-tool policies.

    Flags apply to every table of a policy file: they override its limits and add to its grants.
    """
    policy, policies = Policy(**options.default_limits), dict[str, Policy]()
    if len(options.policy) > 1:
        raise InvalidPolicy("`--policy` was passed more than once. Put all tables in one file.")
    if options.policy:
        from toolrun.permissions.policy_file import load_policies_with_defaults

        policy, policies = load_policies_with_defaults(options.policy[0], options.default_limits)
    overrides = {name: getattr(options, name) for name in (*_LIMIT_OPTIONS, "scope", "isolate")}
    overrides["workers"] = getattr(options, "workers", None)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    permissions = parse_permission_options(options)

    def apply_flags(policy: Policy) -> Policy:
        policy = replace(policy, deny=(*policy.get_paths("deny"), *options.deny))
        return add_permissions(replace(policy, **overrides), [*permissions, *options.approved_permissions])

    all_policies = list(map(apply_flags, (policy, *policies.values())))
    if options.env_file:
        from toolrun.permissions.env_file import apply_env_files

        all_policies = apply_env_files(all_policies, options.env_file, permissions)
    return all_policies[0], dict(zip(policies, all_policies[1:], strict=True))


def create_executor(options: argparse.Namespace, **executor_arguments: Any) -> Executor:
    """Create the executor for `options`, which has the source options and optionally the execution options."""
    if "isolate" in options:
        executor_arguments |= {name: getattr(options, name) for name in ("requirements", "python", "venv", "home")}
        executor_arguments["policy"], executor_arguments["policies"] = build_policies(options)
        if has_prestarted_server() and not (options.python or options.venv or options.ray):
            _prefork_worker(executor_arguments["policy"])
        if options.audit:
            from toolrun.execution.audit_log import AuditLog

            executor_arguments["after_call"] = AuditLog(options.audit)
    if mcp_configs := getattr(options, "mcp_config", None):
        if len(mcp_configs) > 1:
            raise InvalidPolicy("`--mcp-config` was passed more than once. Put all servers in one file.")
        executor_arguments |= {"mcp_servers": mcp_configs[0], "trusted_mcp_servers": options.trust_mcp_server}
    executor_factory = Executor if getattr(options, "ray", None) is None else _get_ray_executor_factory(options.ray)
    executor = executor_factory(options.tools, root=options.root, registry_url=options.registry, **executor_arguments)
    if executor.policies:
        # With a misspelled table name, the tool would silently get the default policy, which may be more permissive.
        known_names = {CODE_TOOL_NAME, COMMAND_TOOL_NAME, *(tool.name for tool in executor.list())}
        for name in sorted(executor.policies.keys() - known_names):
            if executor.resolver.mcp_source and executor.resolver.mcp_source.is_policy_name(name):
                continue
            print_stderr(f"toolrun: {options.policy[0]} configures the unknown tool {name!r}. See `toolrun list`.")
    return executor


def _prefork_worker(policy: Policy) -> None:
    """Let the sandbox setup run in parallel with the imports of `Executor.__init__`, and with the tool's lookup."""
    # Only Linux can import this module.
    from toolrun.supervisor.fork_server_client import prefork_host_worker

    prefork_host_worker(platform_capabilities.select_sandbox_mode(policy))


def _get_ray_executor_factory(address: str) -> Callable[..., Executor]:
    try:
        from toolrun.ray import RayExecutor
    except ModuleNotFoundError as error:
        raise SetupError(str(error)) from None
    return partial(RayExecutor, address=address)
