"""`DenialReporter`: prints the denials of a command while it runs, since a server may never exit."""

import os
import re
from contextlib import suppress
from threading import Event, Thread

from toolrun.cli.passthrough.relays import write_all
from toolrun.permissions.denials import build_denials
from toolrun.results import Denial
from toolrun.supervisor.failures import collect_denials
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun_worker.protocol.messages import MAX_DENIED_ACCESSES, DeniedAccess

_MAX_STDERR_BYTES = 2**14
# Bounds the CPU time that a flood of output can cause.
_SCAN_INTERVAL_SECONDS = 0.1
_MISSING_VALUE_PATTERN = r"(?i)not (set|defined|found|provided)|unset|missing|required|KeyError|please set"
_VARIABLE_PATTERN = r"\b[A-Z][A-Z0-9]*+_[A-Z0-9_]++\b"


class DenialReporter:
    """Prints each denial of `call` once, to stderr."""

    def __init__(self, worker: WorkerHandle, call: PendingCall, tool_name: str) -> None:
        self._worker, self._call, self._tool_name = worker, call, tool_name
        self._denials: dict[tuple[str, str], Denial] = {}
        self._stderr_tail = b""
        self._is_at_line_start = True
        self._is_scan_due, self._is_finished = Event(), Event()
        self._thread = Thread(target=self._scan_until_finished, name="toolrun-denials", daemon=True)
        self._thread.start()

    def record_stderr(self, chunk: bytes) -> None:
        """Take note of a `chunk` that has been written to stderr."""
        self._stderr_tail = (self._stderr_tail + chunk[-_MAX_STDERR_BYTES:])[-_MAX_STDERR_BYTES:]
        self._is_at_line_start = chunk.endswith(b"\n")
        self.request_scan()

    def request_scan(self) -> None:
        """Look for new denials soon. Does not block."""
        self._is_scan_due.set()

    def finish_reporting(self, timeout_seconds: float | None) -> tuple[Denial, ...]:
        """Scan once more, wait at most `timeout_seconds` for stderr to accept the result, and return all denials."""
        self._is_finished.set()
        self._is_scan_due.set()
        self._thread.join(timeout_seconds)
        return tuple(self._denials.copy().values())

    def _scan_until_finished(self) -> None:
        is_last_scan = False
        while not is_last_scan:
            self._is_scan_due.wait()
            # An error message often consists of several writes.
            is_last_scan = self._is_finished.wait(_SCAN_INTERVAL_SECONDS)
            self._is_scan_due.clear()
            self._print_new_denials()
            if self._is_finished.is_set():
                self._is_scan_due.set()

    def _print_new_denials(self) -> None:
        output = self._call.ensure_captured_output()
        output.clear_output(2)
        output.append_output(2, self._stderr_tail)
        lines = []
        for denial in (*collect_denials(self._worker, self._call, self._tool_name), *self._find_variable_denials()):
            key = (denial.kind, denial.grant or f"{denial.target} {denial.reason}")
            if key not in self._denials and len(self._denials) < MAX_DENIED_ACCESSES:
                self._denials[key] = denial
                lines.append(f"toolrun: {denial}\n")
        if lines:
            with suppress(OSError):
                write_all(2, os.fsencode("\n" * (not self._is_at_line_start) + "".join(lines)))
            self._is_at_line_start = True

    def _find_variable_denials(self) -> tuple[Denial, ...]:
        """A client's `env` block sets the variables of this process, and the command gets only those with a grant."""
        worker = self._worker
        accesses = [
            DeniedAccess("env", name.encode())
            for line in self._call.get_output_text(2).splitlines()
            if worker.policy.isolate and "_" in line and re.search(_MISSING_VALUE_PATTERN, line)
            for name in re.findall(_VARIABLE_PATTERN, line)
        ]
        return build_denials(self._tool_name, accesses, worker.policy, worker.accessible_paths, "")
