"""Run any command in the sandbox. Its stdin, stdout, stderr, signals and exit code pass through."""

import argparse
import math
import signal

from toolrun.cli.options import add_execution_options, create_executor
from toolrun.cli.output import print_error
from toolrun.errors import InvalidArguments, ToolrunError

_EXAMPLES = """\
examples:
  toolrun sandbox --allow-read data.json -- jq .name data.json
  toolrun sandbox --with cowsay -- cowsay -t hello
  toolrun sandbox --allow-secret API_KEY@api.example.com -- uvx some-mcp-server

Exit codes: that of the command, or 125 toolrun failed or a limit was exceeded; 126 the program cannot be executed;
127 the program was not found.
"""
_FAILURE_EXIT_CODE = 125
_HELP_BY_OPTION = {
    "timeout": "wall-clock time (default: no limit)",
    "home": "keep the command's HOME in DIR (default: delete it afterwards)",
    # These have no meaning for one command whose streams are local and unbounded.
    **dict.fromkeys(["output", "scope", "ray"], argparse.SUPPRESS),
}


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun sandbox`."""
    parser.usage = "toolrun sandbox [OPTIONS] -- COMMAND..."
    parser.epilog = _EXAMPLES
    parser.add_argument("argv", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(tools=[], root=None, registry=None)
    add_execution_options(parser)
    parser.set_defaults(default_limits={"timeout": math.inf})
    for action in parser._actions:
        action.help = _HELP_BY_OPTION.get(action.dest, action.help)


def parse_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parse the options before the command. A usage error exits with a code that commands rarely use."""
    try:
        options = parser.parse_args(argv)
        if options.argv[:1] == ["--"]:
            del options.argv[0]
        if not options.argv:
            parser.error("the following arguments are required: COMMAND")
    except SystemExit as system_exit:
        raise SystemExit(system_exit.code and _FAILURE_EXIT_CODE) from None
    return options


def run_command(options: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    try:
        if options.ray is not None:
            raise InvalidArguments(
                "`toolrun sandbox` runs on this machine. Use `RayExecutor.run_command` for a cluster."
            )
        with create_executor(options) as executor:
            # Raises on a platform that cannot import the next module.
            executor._get_router()
            from toolrun.cli.passthrough.runner import run_with_passthrough

            return run_with_passthrough(executor, options.argv)
    except ToolrunError as error:
        print_error(error)
        return _select_exit_code(error)
    except KeyboardInterrupt:
        return -signal.SIGINT


def _select_exit_code(error: ToolrunError) -> int:
    from toolrun_runtimes.programs import ProgramUnavailable

    cause = error.__cause__ or error.__context__
    return cause.exit_code if isinstance(cause, ProgramUnavailable) else _FAILURE_EXIT_CODE
