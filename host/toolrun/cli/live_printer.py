"""`LivePrinter`: prints the output and progress of a call to stderr while it runs."""

import sys
from typing import Self

from toolrun.errors import ToolError, ToolrunError
from toolrun_runtimes.formatting import escape_control_characters


class LivePrinter:
    """The callbacks for one call, which must run in its `with` block. Control characters are escaped.

    If that block raises, the output that has been printed is removed from the error, so that it is not printed again.
    """

    def __init__(self) -> None:
        self._has_printed_output = False
        # The stream whose text the current line holds, or None at the start of a line.
        self._line_stream: str | None = None
        # A carriage return is escaped unless a newline follows it, possibly in the next chunk.
        self._held_text = ""

    def print_output(self, tool: str, stream: str, text: str) -> None:
        """Print `text`. Text from different streams never shares a line."""
        if stream != self._line_stream:
            self._end_line()
        text, self._has_printed_output = self._held_text + text, True
        self._held_text = "\r" if text.endswith("\r") else ""
        self._line_stream = None if text.endswith("\n") else stream
        _write_stderr(text.removesuffix("\r"))

    def print_progress(self, tool: str, progress: float, total: float | None, message: str | None) -> None:
        """Print a line such as `[3/10] message`."""
        self._end_line()
        amount = f"{progress:.15g}" if total is None else f"{progress:.15g}/{total:.15g}"
        _write_stderr(f"[{amount}] {message or ''}".rstrip() + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._end_line()
        # The output of an import that fails is only in the error.
        if isinstance(error, ToolrunError) and self._has_printed_output:
            error.stdout = error.stderr = ""
            if isinstance(error, ToolError):
                error.args = (str(error).replace(f"\nIt printed: {error.quoted_output}", "", 1),)

    def _end_line(self) -> None:
        if self._line_stream:
            _write_stderr("\n")
        self._line_stream, self._held_text = None, ""


def _write_stderr(text: str) -> None:
    print(escape_control_characters(text), end="", file=sys.stderr, flush=True)
