"""Build the environments of the tools in advance, with all of their bytecode. No tool is loaded or called.

Pass the options with which the tools will run. The exit code is 5 if any requirement cannot be installed, even one
that a run would skip.
"""

import argparse
from contextlib import nullcontext

from toolrun.cli.commands.cache import prune_cache
from toolrun.cli.options import add_execution_options, add_source_options, create_executor
from toolrun.cli.output import print_stderr
from toolrun.errors import InvalidArguments, SetupError
from toolrun_runtimes.environments.cache_publishing import publish_cache
from toolrun_runtimes.launch import SetupFailure


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun prepare`."""
    parser.add_argument("names", nargs="*", metavar="TOOL", help="the tools to prepare (default: all listed tools)")
    parser.add_argument(
        "--shared", action="store_true", help="make TOOLRUN_CACHE_DIR a read-only cache that all users can use"
    )
    add_source_options(parser)
    add_execution_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Prepare the tools, in a shared cache if `options.shared` is set."""
    if options.shared and options.ray is not None:
        raise InvalidArguments("`--shared` cannot be combined with `--ray`. Run it in the image of the nodes.")
    try:
        with (
            publish_cache(lambda: prune_cache(0)) if options.shared else nullcontext() as shared_directory,
            create_executor(options) as executor,
        ):
            executor.prepare_tools(options.names or None)
            servers = executor.resolver.mcp_source.servers.values() if executor.resolver.mcp_source else ()
            unlisted_count = sum(server.summaries is None for server in servers)
            tool_count = len(set(options.names)) or len(executor.list()) + unlisted_count
            for problem in () if options.names else executor.resolver.problems():
                print_stderr(f"toolrun: {problem}")
    except SetupFailure as failure:
        raise SetupError(str(failure)) from None
    location = f" in the shared cache {shared_directory}" if shared_directory else ""
    print_stderr(f"Prepared {tool_count} tool{'s' * (tool_count != 1)}{location}.")
    return 0
