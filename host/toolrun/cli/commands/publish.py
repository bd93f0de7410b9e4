"""Build a package's bundle and upload it to a registry."""

import argparse
import os

from toolrun.cli.commands.pack import add_package_argument
from toolrun.cli.output import print_stderr
from toolrun.errors import InvalidArguments
from toolrun.registry.client import ToolsRegistrySDK


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun publish`."""
    parser.epilog = "example:\n  toolrun publish greeter --registry http://localhost:6000"
    add_package_argument(parser)
    parser.add_argument("--registry", metavar="URL", help="the registry URL (default: $TOOLRUN_REGISTRY)")


def run_command(options: argparse.Namespace) -> int:
    """Upload the package to the registry."""
    if not (url := options.registry or os.environ.get("TOOLRUN_REGISTRY")):
        raise InvalidArguments("Specify the registry with `--registry URL` or TOOLRUN_REGISTRY.")
    client = ToolsRegistrySDK(url)
    print_stderr(f"Published {client.create_tool(options.package)['tool_id']} to {client.redacted_url}")
    return 0
