"""Run a Python script in the sandbox, and print the value of its last expression as JSON."""

import argparse
import importlib.util
import os
import re
from contextlib import suppress
from typing import cast

from toolrun.cli.input import read_input
from toolrun.cli.live_printer import LivePrinter
from toolrun.cli.options import add_execution_options, create_executor
from toolrun.cli.output import print_result, print_stderr
from toolrun.errors import InvalidArguments, InvalidPolicy
from toolrun.execution.arguments import build_code_arguments
from toolrun.policy import validate_policy_field
from toolrun_runtimes.script import ScriptTool
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.messages import CallRequest

_EXAMPLES = """\
examples:
  echo 'sum(range(10))' | toolrun exec -
  toolrun exec --with pandas --allow-read data/ analysis.py data/a.csv --top 3
  toolrun exec -- download.py --timeout 5

Put toolrun's options before FILE. After `--`, no argument is read as one.
"""
_ARGUMENT_READER_PATTERN = (
    r"\b(argv|parse_\w*args|(import|from) +(arg|opt)parse)\b"
    r"|\b(import|from) +(absl|click|cyclopts|docopt|fileinput|fire|hydra|typer|tyro)\b"
)


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun exec`."""
    parser.usage = "toolrun exec [OPTIONS] [--] FILE|- [ARGUMENTS]"
    parser.epilog = _EXAMPLES
    parser.add_argument(
        "argv", nargs=argparse.REMAINDER, metavar="FILE", help="the script or - for stdin, and its arguments"
    )
    parser.set_defaults(tools=[], root=None, registry=None)
    add_execution_options(parser)


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse the options before FILE, and store the script's `sys.argv` in `argv`.

    If the arguments after FILE are valid options too, `alternative_options` is the result of parsing them as such.
    """
    parser.set_defaults(alternative_options=None)
    options = parser.parse_args(argv)
    if options.argv[:1] == ["--"]:
        del options.argv[0]
    # A lone `-v` and any request for help are meant for the script.
    elif (script_arguments := {*options.argv[1:]}) - {"-v", "--verbose"} and not script_arguments & {"-h", "--help"}:
        parser.exit_on_error = False
        with suppress(argparse.ArgumentError, InvalidPolicy):
            all_options = parser.parse_args([*argv[: -len(options.argv)], *options.argv[1:]])
            # `--output FILE` is a common option of scripts.
            if all_options.output:
                validate_policy_field("output", all_options.output)
            if not all_options.argv:
                options.alternative_options, all_options.argv = all_options, options.argv[:1]
    if not options.argv:
        parser.error("the following arguments are required: FILE")
    return options


def select_options(options: argparse.Namespace, source: str) -> argparse.Namespace:
    """Return the options that apply. Valid ones after FILE do, unless the script's `source` reads them.

    Raises:
        InvalidArguments: They are ambiguous. Either guess could add a grant or drop a limit.
    """
    if not options.alternative_options:
        return options
    # The values may be credentials.
    names = " ".join(argument.partition("=")[0] for argument in options.argv[1:] if argument.startswith("-"))
    suggestion = (
        f"Write `toolrun exec {names} ... FILE` for toolrun, or `toolrun exec -- FILE {names} ...` for the script."
    )
    if re.search(_ARGUMENT_READER_PATTERN, source):
        raise InvalidArguments(f"The options after FILE could be meant for toolrun or for the script. {suggestion}")
    # Any module that the script imports could read them.
    if "import" in source:
        print_stderr(f"toolrun: Applying {names} to the sandbox, although it follows FILE. {suggestion}")
    return cast(argparse.Namespace, options.alternative_options)


def run_command(options: argparse.Namespace) -> int:
    """Run the script and print its result."""
    try:
        source = importlib.util.decode_source(read_input(options.argv[0]))
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InvalidArguments(f"Cannot read {options.argv[0]}: {error}. Save it as UTF-8.") from None
    options = select_options(options, source)
    printer = LivePrinter()
    with create_executor(options, on_output=printer.print_output, on_progress=printer.print_progress) as executor:
        policy = executor.policies.get(CODE_TOOL_NAME) or executor.policy
        writable_paths = [os.path.realpath(os.path.expanduser(path)) for path in policy.get_paths("write")]
        handle = executor._get_router().create_code_handle(ScriptTool(options.argv, writable_paths))
        with printer:
            call = executor._send_request(handle, CallRequest, build_code_arguments(source, None), None)
        print_result(call.build_result())
    return 0
