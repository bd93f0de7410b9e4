"""The result type of all checks. It is a separate module so that the CLI can import it on any platform."""

from typing import Literal

from msgspec import Struct


class CheckResult(Struct, frozen=True):
    """One line of the report. The field names are keys of `toolrun doctor --json`."""

    name: str
    # Only "failed" changes the exit code.
    status: Literal["ok", "note", "failed"]
    detail: str
    remedy: str = ""
