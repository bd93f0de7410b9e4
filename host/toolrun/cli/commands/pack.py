"""Build a package's upload bundle, or add the package to a static registry.

The output is reproducible. `.env` files and caches are excluded.
"""

import argparse
from pathlib import Path

from toolrun.cli.output import print_stdout
from toolrun.registry import packing
from toolrun.registry.errors import translate_setup_errors


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun pack`."""
    parser.epilog = "examples:\n  toolrun pack greeter\n  toolrun pack greeter --into site"
    add_package_argument(parser)
    output_group = parser.add_mutually_exclusive_group()
    output_group.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="the path of the bundle (default: dist/ID.zip)"
    )
    output_group.add_argument("--into", metavar="DIR", type=Path, help="add the package to the static registry in DIR")


def add_package_argument(parser: argparse.ArgumentParser) -> None:
    """Add the optional PACKAGE argument, which `toolrun publish` also takes."""
    parser.add_argument(
        "package",
        metavar="PACKAGE",
        type=Path,
        nargs="?",
        default=Path(),
        help="a package directory or archive (default: .)",
    )


def run_command(options: argparse.Namespace) -> int:
    """Write the bundle or the static registry entry, and print its path."""
    with translate_setup_errors():
        contents = packing.collect_bundle_contents(options.package)
        if options.into:
            path = packing.add_to_static_registry(contents, options.into)
        else:
            path = options.output or Path(packing.OUTPUT_DIRECTORY, f"{contents.record['tool_id']}.zip")
            packing.write_bundle(contents, path)
    print_stdout(str(path))
    return 0
