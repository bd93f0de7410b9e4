"""`AuditLog`: a JSON Lines record of calls."""

import json
import os
from datetime import UTC, datetime

from toolrun.errors import InvalidArguments, LimitExceeded
from toolrun.results import CallRecord
from toolrun_runtimes.file_io import StrPath


class AuditLog:
    """An `after_call` hook that appends one JSON object for each call to a file.

    Each line has the keys `tool`, `content_hash`, `time`, `seconds`, `outcome`, `limit` and `denied`. Arguments,
    results and error messages are omitted, because they can contain secrets.

    Args:
        path: The log file. It is created with mode 0600 if necessary, and must not be a symlink.

    Raises:
        InvalidArguments: The file cannot be opened for writing.
    """

    def __init__(self, path: StrPath) -> None:
        self._path = os.path.abspath(path)
        try:
            self._append_line(b"")
        except OSError as error:
            raise InvalidArguments(f"Cannot write the audit log {self._path}: {error.strerror}.") from None

    def __call__(self, record: CallRecord) -> None:
        """Append the line for `record`."""
        entry = {
            "tool": record.tool,
            "content_hash": record.content_hash,
            "time": datetime.fromtimestamp(record.time, UTC).isoformat(),
            "seconds": round(record.seconds, 6),
            "outcome": type(record.error).__name__ if record.error else "ok",
            "limit": record.error.limit if isinstance(record.error, LimitExceeded) else None,
            "denied": [{"kind": denial.kind, "target": denial.target} for denial in record.denied],
        }
        self._append_line(json.dumps(entry).encode() + b"\n")

    def _append_line(self, line: bytes) -> None:
        """A single write keeps lines from interleaving, and reopening the file allows log rotation."""
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with open(fd, "wb", buffering=0) as log_file:
            log_file.write(line)
