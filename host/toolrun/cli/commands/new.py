"""Create a runnable package from a template."""

import argparse
import shlex
from pathlib import Path

from toolrun.cli.output import print_stderr
from toolrun.registry.errors import translate_setup_errors
from toolrun.registry.templates import create_package


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun new`."""
    parser.epilog = "examples:\n  toolrun new greeter\n  toolrun new tools/resize --binary"
    parser.add_argument(
        "directory", metavar="NAME", type=Path, help="the directory to create; its name becomes the tool's name"
    )
    parser.add_argument(
        "--binary", action="store_true", help="use the shell script template instead of the Python template"
    )


def run_command(options: argparse.Namespace) -> int:
    """Create the package and print an example call."""
    directory = options.directory
    with translate_setup_errors():
        create_package(directory, options.binary)
    example = shlex.join(["toolrun", "run", "--tools", str(directory), directory.name, "name=world"])
    print_stderr(f"Created {directory}. To call it:\n  {example}")
    return 0
