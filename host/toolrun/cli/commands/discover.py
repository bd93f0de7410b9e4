"""Show the tool sources in lookup order, with the tools of each. Nothing is installed or run."""

import argparse

from toolrun.cli.options import add_source_options, create_executor
from toolrun.cli.output import print_json, print_stderr, print_stdout


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun discover`."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Print each source with its tools."""
    with create_executor(options) as executor:
        tools_by_source = [
            (source, [tool.name for tool in tools], shadowed)
            for source, tools, shadowed in executor.resolver.list_tools_by_source()
        ]
        problems = executor.resolver.problems()
    if options.json:
        sources = [
            {"name": source, "tools": names, "shadowed": shadowed} for source, names, shadowed in tools_by_source
        ]
        print_json({"sources": sources, "problems": problems}, indent=2)
        return 0
    for source, names, shadowed in tools_by_source:
        print_stdout(f"{source} ({len(names)})")
        for name in (*names, *(f"{name} (shadowed)" for name in shadowed)):
            print_stdout(f"  {name}")
    for problem in problems:
        print_stderr(f"toolrun: {problem}")
    return 0
