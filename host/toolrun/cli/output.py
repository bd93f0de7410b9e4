"""Terminal output. Any string that a tool can influence is printed here, with its control characters escaped."""

import os
import re
import sys
from typing import Any

from toolrun.errors import ToolError, ToolrunError
from toolrun.results import Result
from toolrun_runtimes.formatting import UNSAFE_CHARACTER_PATTERN, escape_control_characters
from toolrun_worker.serialization.json_codec import format_json

_MIN_COLUMN_WIDTH = 30
# Paths and flags are never split across lines, so that they can be copied.
_WRAP_OPTIONS: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}


def print_json(value: object, indent: int = 0) -> None:
    """Print `value` to stdout as JSON, with unsafe characters as `\\u` escapes."""
    text = format_json(value, indent)
    if not text.isprintable():
        text = re.sub(UNSAFE_CHARACTER_PATTERN, lambda match: f"\\u{ord(match[0]):04x}", text)
    _write_line(text.encode())


def print_stdout(text: str) -> None:
    """Print `text` and a newline to stdout."""
    _write_line(escape_control_characters(text).encode(sys.stdout.encoding, "backslashreplace"))


def print_labeled(label: str, text: str) -> None:
    """Print `label` and `text` to stdout, wrapped to the terminal width."""
    print_stdout(format_labeled(label, text, get_terminal_width()))


def get_terminal_width() -> int | None:
    """Return the number of columns, or None if stdout is not a terminal: piped output must not be wrapped."""
    from shutil import get_terminal_size

    return get_terminal_size().columns if sys.stdout.isatty() else None


def format_labeled(label: str, text: str, width: int | None) -> str:
    """Return `text` wrapped to `width`, to the right of the padded `label`, or below it if the column is too narrow.

    Every continuation line is indented, so untrusted text cannot imitate a label.
    """
    from textwrap import wrap

    lines, indent = escape_control_characters(text).split("\n"), len(label)
    if width and label and width - indent < _MIN_COLUMN_WIDTH:
        label, indent = f"{label.rstrip()}\n    ", 4
    if width:
        column_width = max(width - indent, 1)
        lines = [part for line in lines for part in wrap(line, column_width, **_WRAP_OPTIONS) or [""]]
    return (label + f"\n{' ' * indent}".join(lines)).rstrip()


def print_stderr(text: str) -> None:
    """Print `text` to stderr, unless it is empty."""
    if text:
        print(escape_control_characters(text).removesuffix("\n"), file=sys.stderr, flush=True)


def print_result(result: Result) -> None:
    """Print the denials of a call to stderr, and its value to stdout. A `LivePrinter` has printed its output."""
    for denial in result.denied:
        print_stderr(f"toolrun: {denial}")
    print_json(result.value)


def print_error(error: ToolrunError) -> None:
    """Print the captured output, the tool's traceback and the message of `error` to stderr."""
    # The message of a failed binary includes the tail of its output, which must not be printed twice.
    for captured_output in (error.stdout, error.stderr):
        if escape_control_characters(captured_output).strip() not in error.quoted_output:
            print_stderr(captured_output)
    if isinstance(error, ToolError):
        print_stderr(error.traceback)
    print_stderr(f"toolrun: {error}")


def _write_line(line: bytes) -> None:
    try:
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Redirect stdout, so that the flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        raise ToolrunError(f"Cannot write the result: {error.strerror}.") from None
