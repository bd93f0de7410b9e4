"""Delete a grant that `toolrun grant` stored. A running worker keeps its access until it exits."""

import argparse
from collections.abc import Callable

from toolrun.cli.options import add_source_options, create_executor
from toolrun.cli.output import print_stderr
from toolrun.errors import SetupError, ToolNotFound
from toolrun.permissions.approval import find_other_groups_in_file
from toolrun.permissions.grant_store import StoredGrant, edit_grants, read_grants
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.launch import SetupFailure


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun revoke`."""
    parser.add_argument("tool", metavar="TOOL", help="a name from `toolrun list` or `toolrun grant`")
    parser.add_argument(
        "--everywhere", action="store_true", help="revoke from all tools with this name, including deleted ones"
    )
    parser.add_argument("--whole-file", action="store_true", help="also revoke from the other tools of the tool's file")
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Delete the matching stored grants."""
    stored_grants = read_grants()
    granted_locations = [quote_shell_argument(grant.location) for grant in stored_grants if grant.tool == options.tool]
    is_selected = _build_grant_filter(options, has_grants_for_name=bool(granted_locations))
    if not any(map(is_selected, stored_grants)):
        if granted_locations:
            raise ToolNotFound(
                f"Nothing was revoked: the grants for `{options.tool}` belong to {', '.join(granted_locations)}. "
                "Select one with `--tools`, or pass `--everywhere`."
            )
        print_stderr(f"No grant is stored for {quote_shell_argument(options.tool)}.")
        return 0
    with edit_grants() as grants:
        revoked = list(filter(is_selected, grants))
        grants[:] = [grant for grant in grants if not is_selected(grant)]
    for grant in revoked:
        print_stderr(
            f"Revoked the grant for {quote_shell_argument(grant.tool)}, from {quote_shell_argument(grant.location)}"
        )
    return 0


def _build_grant_filter(options: argparse.Namespace, has_grants_for_name: bool) -> Callable[[StoredGrant], bool]:
    """Return a predicate that selects the grants to revoke."""
    if options.everywhere:
        return lambda grant: bool(grant.tool == options.tool)
    try:
        with create_executor(options) as executor:
            definition = executor.resolver.find_tool(options.tool)
            groups = [definition.get_group(group_by_file=False)]
            groups += find_other_groups_in_file(definition) if options.whole_file else ()
    except (ToolNotFound, SetupError, SetupFailure) as error:
        if has_grants_for_name:
            return lambda grant: False
        raise ToolNotFound(str(error), tool=options.tool) from None
    return lambda grant: any(map(grant.is_for_group, groups))
