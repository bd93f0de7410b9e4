"""Bounded reads of a command's input, which may be an endless stream."""

import sys

from toolrun.errors import InvalidArguments
from toolrun_runtimes.formatting import format_size

# Equal to the default `Policy.output`, so that one tool's result can be piped to another.
MAX_INPUT_BYTES = 64 * 2**20


def read_input(path: str) -> bytes:
    """Return the content of the file or pipe at `path`, or of stdin if `path` is `-`.

    Raises:
        InvalidArguments: The input is unreadable, or exceeds `MAX_INPUT_BYTES`.
    """
    name = "stdin" if path == "-" else path
    if path == "-" and sys.stdin is None:
        raise InvalidArguments("Cannot read stdin: it is closed.")
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise InvalidArguments(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > MAX_INPUT_BYTES:
        raise InvalidArguments(
            f"Cannot read {name}: it exceeds the size limit of {format_size(MAX_INPUT_BYTES)}. "
            "Put the data in a file, and grant it with --allow-read."
        )
    return content
