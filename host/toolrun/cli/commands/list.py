"""List the available tools. Nothing is installed or run."""

import argparse

from toolrun.cli.options import add_source_options, create_executor
from toolrun.cli.output import print_json, print_labeled, print_stderr


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun list`."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "-s",
        "--source",
        choices=["local", "registered", "builtin", "external"],
        help="list only tools from this source",
    )
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Print the name, source and description of each tool."""
    with create_executor(options) as executor:
        tools = [tool for tool in executor.list() if options.source in (None, tool.source)]
        for problem in executor.resolver.problems():
            print_stderr(f"toolrun: {problem}")
        for server in executor.resolver.mcp_source.servers.values() if executor.resolver.mcp_source else ():
            if server.summaries is None:
                print_stderr(
                    f"toolrun: The MCP server `{server.name}` has not run yet, so its tools are unknown. "
                    f"`toolrun info {server.name}` with the same options starts it."
                )
    if options.json:
        print_json(tools, indent=2)
        return 0
    name_width = max((len(tool.name) for tool in tools), default=0)
    for tool in tools:
        print_labeled(f"{tool.name:<{name_width}}  {tool.source:<10}  ", tool.description.partition("\n")[0])
    return 0
