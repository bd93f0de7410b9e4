"""Call a tool in the sandbox, and print its result as JSON."""

import argparse
from contextlib import suppress
from typing import Any

from toolrun.cli.input import read_input
from toolrun.cli.live_printer import LivePrinter
from toolrun.cli.options import add_execution_options, add_source_options, create_executor
from toolrun.cli.output import print_result
from toolrun.errors import InvalidArguments
from toolrun.results import Denial
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.json_codec import from_json

_EXAMPLES = """\
examples:
  toolrun text-stats '{"text": "to be or not to be"}'
  toolrun text-stats text="to be or not to be" --param top_n=1
  echo '{"text": "to be"}' | toolrun text-stats -
  toolrun --tools my_tools.py --with pandas --allow-read data/ report
"""


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun run`."""
    parser.usage = "toolrun [run] [OPTIONS] TOOL [JSON | KEY=VALUE... | -]"
    parser.epilog = _EXAMPLES
    parser.add_argument("tool", metavar="TOOL", help="a name from `toolrun list`")
    parser.add_argument(
        "arguments", nargs="*", metavar="ARGUMENTS", help="one JSON object, key=value pairs, or - for JSON on stdin"
    )
    parser.add_argument("--param", action="append", default=[], metavar="KEY=VALUE", help="set a package parameter")
    parser.add_argument(
        "--ask", action="store_true", help="on a terminal, offer the grant for each denial, and offer to run again"
    )
    add_source_options(parser)
    add_execution_options(parser)


def run_command(options: argparse.Namespace) -> int:
    """Call the tool and print its result."""
    raw_arguments = options.arguments
    is_json = len(raw_arguments) == 1 and (raw_arguments[0] == "-" or raw_arguments[0].lstrip().startswith(("{", "[")))
    arguments = _parse_json_arguments(raw_arguments[0]) if is_json else _parse_key_value_pairs(raw_arguments)
    parameters = {key: _parse_json_or_string(value) for key, value in _parse_key_value_pairs(options.param).items()}

    def call_tool() -> tuple[Denial, ...]:
        printer = LivePrinter()
        with create_executor(options, on_output=printer.print_output, on_progress=printer.print_progress) as executor:
            if parameters:
                executor.add(options.tool, parameters)
            with printer:
                result = (executor.call if is_json else executor.call_with_words)(options.tool, arguments)
            print_result(result)
            return result.denied

    if options.ask:
        from toolrun.cli.interactive_grants import run_with_prompts

        return run_with_prompts(options, call_tool)
    call_tool()
    return 0


def _parse_json_arguments(argument: str) -> dict[str, Any]:
    try:
        arguments = from_json(read_input(argument) if argument == "-" else argument)
    except SerializationError as error:
        raise InvalidArguments(
            f"""Cannot parse the arguments: {error}. Pass '{{"key": "value"}}', or key=value pairs."""
        ) from None
    if not isinstance(arguments, dict):
        raise InvalidArguments("""The arguments must be one JSON object, such as '{"key": "value"}'.""")
    return arguments


def _parse_key_value_pairs(raw_arguments: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in raw_arguments:
        key, separator, value = argument.partition("=")
        if not separator or not key or key.startswith("{"):
            raise InvalidArguments(
                f"{argument[:200]!r} is not a key=value pair. Pass pairs, or one quoted JSON object."
            )
        if key in pairs:
            raise InvalidArguments(f'`{key}` was passed twice. For a list, write {key}=\'["a", "b"]\'.')
        pairs[key] = value
    return pairs


def _parse_json_or_string(string: str) -> Any:
    with suppress(SerializationError):
        return from_json(string)
    return string
