"""Sends a tool's progress reports to the host, which passes them to `on_progress`.

Framework adapters call `send_progress`. Any other code logs to the logger `toolrun.progress`, so it needs no import
from toolrun and runs unchanged outside a worker.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import msgspec

from toolrun_worker.attribution import get_current_call
from toolrun_worker.attribution.streams import send_record
from toolrun_worker.protocol.output_records import PROGRESS

_LOGGER_NAME = "toolrun.progress"
# A record holds this many characters of four bytes each.
_MAX_MESSAGE_LENGTH = 1000
# The host redacts the start of a credential before this marker.
_TRUNCATION_MARKER = "\n[...]\n"


def send_progress(progress: object = None, total: object = None, message: object = None) -> None:
    """Report the progress of the current call. A `progress` or `total` that is not a finite number is omitted."""
    if (call := get_current_call()) is None:
        return
    text = None if message is None else str(message).encode(errors="backslashreplace").decode()
    if text and len(text) > _MAX_MESSAGE_LENGTH:
        text = text[:_MAX_MESSAGE_LENGTH] + _TRUNCATION_MARKER
    send_record(PROGRESS, call.request_id, msgspec.msgpack.encode((_to_float(progress), _to_float(total), text)))


def configure_progress_logger(logging: Any) -> None:
    """Make the logger `toolrun.progress` send each record as progress, and not to the tool's log handlers."""

    def send_log_record(record: Any) -> None:
        send_progress(getattr(record, "progress", None), getattr(record, "total", None), record.getMessage() or None)

    handler, logger = logging.Handler(), logging.getLogger(_LOGGER_NAME)
    handler.emit = send_log_record
    logger.addHandler(handler)
    logger.level, logger.propagate = logging.DEBUG, False


def _to_float(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if value is not None and math.isfinite(value):
            return float(value)
    return None
