"""Store permissions for a tool. The grant applies until it is revoked or the tool's code changes.

Without flags, prompt for each requested or outdated permission. Without TOOL, list all stored grants.
"""

import argparse

from toolrun.cli.options import add_grant_options, add_source_options, create_executor, parse_permission_options
from toolrun.cli.output import print_stderr, print_stdout
from toolrun.cli.prompts import confirm_permission, confirm_whole_file, has_terminal
from toolrun.errors import InvalidArguments
from toolrun.permissions.approval import GrantStatus, format_permission_with_warning, require_grantable
from toolrun.permissions.grant_store import read_grants
from toolrun.permissions.permission import Permission
from toolrun.permissions.risk_warnings import get_risk_warning
from toolrun_runtimes.formatting import quote_shell_argument

_EXAMPLES = """\
examples:
  toolrun grant forecast
  toolrun grant forecast --allow-secret WEATHER_KEY@api.example.com
  toolrun grant forecast --yes --whole-file
"""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun grant`."""
    parser.epilog = _EXAMPLES
    parser.add_argument("tool", nargs="?", metavar="TOOL", help="a name from `toolrun list`")
    group = parser.add_argument_group("permissions")
    group.add_argument(
        "-y",
        "--yes",
        action="store_true",
        help="approve all requested and outdated permissions, unless one is dangerous",
    )
    group.add_argument("--whole-file", action="store_true", help="grant the same to the other tools of the tool's file")
    add_grant_options(group)
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Store the approved permissions, or list all stored grants if no tool is named."""
    flag_permissions = parse_permission_options(options)
    if options.tool is None:
        if flag_permissions or options.yes or options.whole_file:
            raise InvalidArguments("Specify the tool: `toolrun grant TOOL ...`.")
        return _list_grants()
    with create_executor(options) as executor:
        status = GrantStatus(executor.resolver.find_tool(options.tool))
    # Validate the paths before resolving them, to detect a symlink that points outside the working directory.
    require_grantable(flag_permissions)
    approved = status.resolve_permission_paths(flag_permissions)
    print_stderr(f"{quote_shell_argument(status.tool_name)}, from {quote_shell_argument(status.tool_group.location)}")
    whole_file = options.whole_file
    if whole_file and not flag_permissions:
        approved += status.granted
    if options.yes:
        approved += _approve_without_prompt([permission for permission in status.pending if permission not in approved])
    elif not flag_permissions and (status.pending or not approved):
        print_stderr("\n".join(status.format_lines()))
        if not status.pending:
            print_stderr(
                "The tool has no pending requests. To grant a permission, use a flag such as `--allow-read PATH`."
            )
            return 0
        approved += _approve_interactively(status.pending)
        whole_file = whole_file or (bool(approved) and confirm_whole_file(status))
    if not approved:
        print_stderr("Nothing was stored.")
        return 0 if options.yes else 1
    status.approve_permissions(approved, whole_file)
    print_stderr("\n".join(status.format_lines()))
    if names := ", ".join(status.other_tool_names):
        print_stderr(
            f"Also granted to: {names}"
            if whole_file
            else f"Not granted to the other tools of its file: {names}. Tools with different grants run in separate "
            "workers. To include them, add `--whole-file`."
        )
    return 0


def _approve_without_prompt(pending: list[Permission]) -> list[Permission]:
    if dangerous_lines := [
        f"\n  {format_permission_with_warning(permission)}" for permission in pending if get_risk_warning(permission)
    ]:
        raise InvalidArguments(
            "Nothing was stored: `--yes` does not approve dangerous permissions. To grant them, pass their flags:"
            + "".join(dangerous_lines)
        )
    return pending


def _approve_interactively(pending: list[Permission]) -> list[Permission]:
    if not has_terminal():
        raise InvalidArguments(
            "Nothing was stored: there is no terminal for the prompt. Pass `--yes`, or the flags that you approve."
        )
    return list(filter(confirm_permission, pending))


def _list_grants() -> int:
    grants = read_grants()
    for grant in grants:
        print_stdout(f"{quote_shell_argument(grant.tool)}, from {quote_shell_argument(grant.location)}")
        for permission in grant.permissions:
            print_stdout(f"  {permission}")
    if not grants:
        print_stderr("No grants are stored.")
    return 0
