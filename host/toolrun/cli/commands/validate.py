"""Check that every tool and toolset in an agents.yaml resolves. No tool is installed or run.

The exit code is 2 if any name does not resolve.
"""

import argparse

from toolrun.cli.options import add_source_options, create_executor
from toolrun.cli.output import print_json, print_stderr, print_stdout
from toolrun.errors import SetupError, ToolNotFound
from toolrun.resolver.toolsets import collect_tool_references, expand_toolsets, read_agent_config


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun validate`."""
    parser.add_argument("file", nargs="?", default="agents.yaml", help="the file to check (default: agents.yaml)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_source_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Print which tools and toolsets resolve. Return 2 if any does not."""
    tools, toolsets = collect_tool_references(read_agent_config(options.file))
    source_by_name, error_by_name = {}, {}
    for toolset in toolsets:
        try:
            tools += expand_toolsets([toolset])
        except ValueError as error:
            error_by_name[f"toolset:{toolset}"] = str(error)
    with create_executor(options) as executor:
        for name in dict.fromkeys(tools):
            try:
                source_by_name[name] = executor.resolver.find_tool(name).source
            except ToolNotFound as error:
                # The remaining lines list the skipped files, which are printed once below.
                error_by_name[name] = str(error).partition("\n")[0]
            except SetupError as error:
                error_by_name[name] = str(error)
        for problem in executor.resolver.problems():
            print_stderr(f"toolrun: {problem}")
    if options.json:
        print_json({"valid": not error_by_name, "found": source_by_name, "missing": error_by_name}, indent=2)
    else:
        for name, source in source_by_name.items():
            print_stdout(f"ok       {name} ({source})")
        for name, message in error_by_name.items():
            print_stdout(f"missing  {name}: {message}")
        print_stdout(f"{options.file}: {len(source_by_name)} found, {len(error_by_name)} missing")
    return ToolNotFound.exit_code if error_by_name else 0
