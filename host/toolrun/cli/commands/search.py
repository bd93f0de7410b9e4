"""Rank tools by their names, descriptions and tags. Nothing is installed or run, and no model is called."""

import argparse

from toolrun.cli.options import add_source_options, create_executor
from toolrun.cli.output import print_json, print_labeled, print_stderr
from toolrun.discovery.search import ToolIndex
from toolrun.results import ToolInfo


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun search`."""
    parser.epilog = "example:\n  toolrun search count words"
    parser.add_argument("query", metavar="QUERY", nargs="+", help="keywords that describe the tool")
    parser.add_argument(
        "--limit", type=int, default=10, metavar="COUNT", help="the maximum number of results (default: 10)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Print the matching tools, best match first."""
    with create_executor(options) as executor:
        matches = ToolIndex(executor.resolver.list_definitions()).search_tools(
            " ".join(options.query), max(options.limit, 1)
        )
        for problem in executor.resolver.problems():
            print_stderr(f"toolrun: {problem}")
    if options.json:
        print_json([ToolInfo(tool.name, tool.description, tool.source) for tool in matches], indent=2)
    elif matches:
        for tool in matches:
            print_labeled(f"{tool.name}  ", " ".join(tool.description.split())[:200])
    else:
        print_stderr("No tool matches the query. `toolrun list` shows all tools.")
    return 0
