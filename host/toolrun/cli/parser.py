"""Selects and runs the command, and converts errors to messages and exit codes."""

import argparse
import gc
import os
import sys
from importlib import import_module
from types import ModuleType
from typing import override

from toolrun.cli.commands import COMMANDS
from toolrun.cli.output import format_labeled, get_terminal_width, print_error
from toolrun.errors import ToolrunError

_MAIN_HELP = """\
usage: toolrun [OPTIONS] TOOL [ARGUMENTS]
       toolrun COMMAND [OPTIONS]

Run an AI agent's tools in a sandbox.

commands:
{commands}

examples:
  toolrun --isolate text-stats '{{"text": "to be or not to be"}}'
  toolrun text-stats text="to be or not to be" --param top_n=1
  toolrun --tools my_tools.py --allow-read data/ summarize path=data/a.csv
  toolrun sandbox --allow-read data.json -- jq .name data.json
  toolrun list

`toolrun COMMAND --help` shows a command's options.

Exit codes: 1 tool error; 2 invalid name, arguments or policy; 3 limit exceeded; 4 worker crash; 5 setup failed or
sandbox unavailable.
"""


def dispatch_command(argv: list[str]) -> int:
    """Run the command in `argv`, which excludes the program name, and return its exit code."""
    if not argv or argv[0] in ("-h", "--help"):
        width = get_terminal_width() or 80
        commands = "\n".join(format_labeled(f"  {name:<10}", summary, width) for name, summary in COMMANDS.items())
        print(_wrap_paragraphs(_MAIN_HELP.format(commands=commands), width), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] == "--version":
        from importlib.metadata import version

        print("toolrun", version("toolrun"))
        return 0
    command, argv = _split_command(argv)
    module, parser = _build_parser(command)
    if hasattr(module, "parse_arguments"):
        options = module.parse_arguments(parser, argv)
    else:
        options = parser.parse_args(argv) if _has_subcommands(parser) else parser.parse_intermixed_args(argv)
    _configure_logging(options.verbose)
    gc.freeze()
    # The command imports more modules, and each collection would traverse their objects.
    gc.set_threshold(50_000)
    gc.enable()
    try:
        return int(module.run_command(options))
    except ToolrunError as error:
        print_error(error)
        return error.exit_code


class _HelpFormatter(argparse.HelpFormatter):
    def __init__(self, prog: str) -> None:
        # `add_argument` creates a formatter. Without `width`, that imports `shutil` and four compression libraries.
        columns = os.environ.get("COLUMNS", "")
        terminal_width = os.get_terminal_size(1).columns if os.isatty(1) else 0
        super().__init__(prog, width=((columns.isdecimal() and int(columns)) or terminal_width or 80) - 2)

    @override
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return _wrap_paragraphs(text, width)

    if sys.version_info < (3, 15):
        # `add_argument` creates a formatter, whose color theme takes 5 ms to import. Python 3.15 defers that itself.

        def _set_color(self, color: bool) -> None:
            self._uses_color = color

        def __getattr__(self, name: str) -> object:
            if name not in ("_theme", "_decolor"):
                raise AttributeError(name)
            super()._set_color(self._uses_color)  # type: ignore[misc]
            return vars(self)[name]


def _wrap_paragraphs(text: str, width: int) -> str:
    """Wrap each paragraph of `text`, except one with indented lines, which are commands and must stay verbatim."""
    paragraphs = text.strip().split("\n\n")
    return "\n\n".join(
        paragraph if "\n " in paragraph else format_labeled("", " ".join(paragraph.split()), width)
        for paragraph in paragraphs
    )


def _split_command(argv: list[str]) -> tuple[str, list[str]]:
    """Return the command and its arguments. The first positional argument is the command, or a tool name for `run`."""
    for index, argument in enumerate(argv):
        if argument in COMMANDS:
            if index == 0:
                return argument, argv[1:]
            if _build_parser("run")[1].parse_known_args(argv[: index + 1] + ["-"])[0].tool == argument:  # noqa: RUF005
                return argument, argv[:index] + argv[index + 1 :]
    return "run", argv


def _build_parser(command: str) -> tuple[ModuleType, argparse.ArgumentParser]:
    module = import_module(f"toolrun.cli.commands.{command}")
    parser = argparse.ArgumentParser(
        prog=f"toolrun {command}",
        description=module.__doc__,
        formatter_class=_HelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log progress to stderr")
    module.configure_parser(parser)
    return module, parser


def _has_subcommands(parser: argparse.ArgumentParser) -> bool:
    return parser._subparsers is not None


def _configure_logging(verbose: bool) -> None:
    """By default `logging` is not even imported: its last-resort handler prints warnings without configuration."""
    level = "INFO" if verbose else os.environ.get("LOGLEVEL", "").upper()
    if level in ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"):
        import logging

        logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
        logging.getLogger("toolrun").setLevel(level)
