"""Show a tool's source, requirements, grants and schema, the tools that share its worker, and its replicas.

To obtain the schema, the tool's requirements are installed, and it is imported in its sandbox but not called.
"""

import argparse
from typing import Any

from toolrun.cli.options import add_execution_options, add_source_options, create_executor
from toolrun.cli.output import print_error, print_json, print_labeled
from toolrun.errors import SetupError, ToolrunError
from toolrun.executor import Executor
from toolrun.permissions.approval import get_permission_summary
from toolrun.policy import Policy
from toolrun.secret import list_secret_grants
from toolrun_runtimes.base import MAX_REPLICA_LIMIT, ToolGroup
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.serialization.json_codec import format_json


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun info`."""
    parser.add_argument("tool", help="the tool's name")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)
    add_execution_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Print the tool's details. If it fails to load, print the static details and then the error."""
    load_error = None
    with create_executor(options) as executor:
        try:
            details = _collect_static_details(executor, options)
        except SetupFailure as error:
            raise SetupError(str(error), tool=options.tool) from None
        try:
            spec = executor.describe(options.tool)
            details |= {"description": spec.description, "input_schema": spec.input_schema}
        except ToolrunError as error:
            # Print the static details first: they help to diagnose a tool that fails to load.
            load_error = error
        if server_name := executor.resolver.find_tool(options.tool).server_name:
            # The tools of an MCP server are known only once it has started.
            tool_names = executor.resolver.find_tool(options.tool).get_group(group_by_file=True).tool_names
            details["shares_with"] = [name for name in tool_names if name not in (server_name, options.tool)]
    if options.json:
        print_json(details, indent=2)
    else:
        for name, value in details.items():
            print_labeled(f"{name.replace('_', ' ') + ':':<14}", _format_detail(name, value))
    if load_error:
        print_error(load_error)
    return load_error.exit_code if load_error else 0


def _collect_static_details(executor: Executor, options: argparse.Namespace) -> dict[str, Any]:
    """Return the details that are available without running the tool's code."""
    tool = executor.resolver.find_tool(options.tool)
    policy = executor.policies.get(tool.name, executor.policy)
    try:
        binding = executor._get_tool_handle(tool.name).binding
        tool_group, policy = binding.tool_group, binding.policy
    except ToolrunError:
        # `describe` raises the error again.
        tool_group = tool.get_group(group_by_file=policy.scope == "file")
    requirements = tool_group.get_requirement_strings()
    # Only the names of environment variables are shown, because their values may be secrets.
    grants = {"read": policy.read, "write": policy.write, "env": list(policy.env), "network": policy.network}
    grants["secrets"] = list_secret_grants(policy.secrets)
    return {
        "name": tool.name,
        "description": tool.description,
        "source": tool.source,
        "location": tool_group.location,
        "shadows": executor.resolver.list_providers(tool.name)[1:],
        "requirements": [*requirements, *options.requirements],
        "grants": {name: granted for name, granted in grants.items() if granted},
        **({"deny": list(denied_paths)} if (denied_paths := policy.get_paths("deny")) else {}),
        **get_permission_summary(tool),
        "isolated": policy.isolate,
        "shares_with": [] if policy.scope == "call" else [name for name in tool_group.tool_names if name != tool.name],
        "state": [] if policy.scope == "call" else list(tool_group.state_descriptions),
        "workers": _describe_replicas(tool_group, policy),
        "input_schema": None,
    }


def _describe_replicas(tool_group: ToolGroup, policy: Policy) -> str:
    """Return the maximum number of workers, with its reason and any setting that would raise it."""
    if policy.workers or policy.scope == "call":
        return f"up to {policy.workers or MAX_REPLICA_LIMIT}, set by the policy"
    if tool_group.replica_limit > 1:
        reason = "set by its file" if tool_group.proof_failure else "because it is proved stateless"
        return f"up to {tool_group.replica_limit}, {reason}"
    if not tool_group.proof_failure:
        return "1. `Policy(workers=N)` allows replicas."
    return (
        f"1, because it is not proved stateless ({tool_group.proof_failure}). `Policy(workers=N)`, or `workers = N` in "
        "the file's `[tool.toolrun]`, allows replicas, each with its own state."
    )


def _format_detail(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not value:
        return "unknown" if value is None else "none"
    if isinstance(value, dict):
        return format_json(value, indent=2 if name == "input_schema" else 0)
    return ", ".join(value) if isinstance(value, list) else str(value)
