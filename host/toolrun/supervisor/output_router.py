"""`OutputRouter`: delivers the contents of a worker's stdout and stderr pipes to the calls that they belong to.

It does no I/O. The records are untrusted, but a forged one can affect only the calls that are pending in that worker.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from toolrun.permissions.redaction import OUTPUT_TRUNCATION_MARKER, Redactor
from toolrun.supervisor.denial_attribution import record_background_denial, record_proxy_denial
from toolrun.supervisor.output_log import OutputLog
from toolrun.supervisor.overlap_deadlines import OverlapDeadlines
from toolrun_worker.protocol import output_records
from toolrun_worker.protocol.messages import MAX_DENIED_ACCESSES, START_REQUEST_ID, DeniedAccess
from toolrun_worker.protocol.output_records import DEADLINE_PAYLOAD, RecordParser

if TYPE_CHECKING:
    from toolrun.supervisor.protocol import PendingCall

MAX_CAPTURED_BYTES = 2**20

_decode_denied_access = msgspec.msgpack.Decoder(DeniedAccess).decode
_decode_progress = msgspec.msgpack.Decoder(tuple[float | None, float | None, str | None]).decode


class CapturedOutput:
    """The stdout, stderr and denied accesses of one call, each bounded in size."""

    __slots__ = ("_buffers", "denied_accesses", "early_denials", "proxy_denials", "unattributed_denials")

    def __init__(self) -> None:
        self._buffers = {1: bytearray(), 2: bytearray()}
        # An ordered set.
        self.denied_accesses: dict[DeniedAccess, None] = {}
        # The latest denials that were reported while the call ran. They are used only if it gets no response.
        self.early_denials: list[DeniedAccess] = []
        # Ordered sets that `denial_attribution` maintains. The second may hold the denials of other callers.
        self.proxy_denials: dict[DeniedAccess, None] = {}
        self.unattributed_denials: dict[DeniedAccess, None] = {}

    def record_denied_accesses(self, denied_accesses: list[DeniedAccess]) -> None:
        """Add `denied_accesses`, unless the maximum number has been reached."""
        if len(self.denied_accesses) < 2 * MAX_DENIED_ACCESSES:
            self.denied_accesses.update(dict.fromkeys(denied_accesses))

    def record_early_denial(self, denied_access: DeniedAccess) -> None:
        """Append `denied_access` to `early_denials`, and evict the oldest if there are too many."""
        self.early_denials.append(denied_access)
        del self.early_denials[:-MAX_DENIED_ACCESSES]

    def clear_output(self, fd: int) -> None:
        """Discard the contents of stream `fd` (1 or 2)."""
        self._buffers[fd].clear()

    def append_output(self, fd: int, data: bytes) -> None:
        """Append `data` to stream `fd` (1 or 2). One byte beyond the limit is stored, to detect truncation."""
        buffer = self._buffers[fd]
        buffer += data[: MAX_CAPTURED_BYTES + 1 - len(buffer)]

    def get_text(self, fd: int) -> str:
        """Return stream `fd` (1 or 2) as a string, with a marker at the end if it was truncated."""
        buffer = self._buffers[fd]
        text = buffer[:MAX_CAPTURED_BYTES].decode(errors="replace")
        return text + OUTPUT_TRUNCATION_MARKER if len(buffer) > MAX_CAPTURED_BYTES else text


class OutputRouter:
    """Applies the records of one worker to its `pending_calls`. Output of any other request goes to `log`."""

    def __init__(self, pending_calls: dict[int, PendingCall], overlap_deadlines: OverlapDeadlines) -> None:
        self.marker = output_records.create_marker()
        self.log = OutputLog("", Redactor())
        # The latest request that was sent while no other was pending. It owns the descriptor output, until the worker
        # reports another owner.
        self.exclusive_request_id = START_REQUEST_ID
        # Called after each denial, and must not block.
        self.on_denial: Callable[[], object] = lambda: None
        # The running commands of a workspace. They have their own pipes, but share the egress proxy.
        self.command_calls: set[PendingCall] = set()
        self._pending_calls = pending_calls
        self._overlap_deadlines = overlap_deadlines
        self._parsers = {fd: RecordParser(self.marker) for fd in (1, 2)}
        # For each pipe, the reported owner, and the value of `exclusive_request_id` for which that report is valid.
        self._descriptor_owners = dict.fromkeys((1, 2), (START_REQUEST_ID, START_REQUEST_ID))

    def receive_output(self, fd: int, data: bytes, is_pipe_empty: bool) -> None:
        """Process the result of one read from the worker's stdout (`fd` 1) or stderr (`fd` 2)."""
        for record_type, request_id, payload in self._parsers[fd].parse_records(data, is_pipe_empty):
            call = self._pending_calls.get(request_id)
            match record_type:
                case output_records.TEXT:
                    self._deliver_output(call, fd, payload)
                case output_records.DESCRIPTOR_OUTPUT:
                    self._deliver_output(self._get_descriptor_owner(fd), fd, payload)
                case output_records.DESCRIPTOR_OWNER:
                    self._descriptor_owners[fd] = request_id, self.exclusive_request_id
                case output_records.NEXT_BATCH_ITEM if call and call.captured_output:
                    call.captured_output.clear_output(fd)
                case output_records.DENIAL:
                    self._record_denial(request_id, call, payload)
                case output_records.PROGRESS if call:
                    self._deliver_progress(call, payload)
                case output_records.DEADLINE if call and len(payload) == DEADLINE_PAYLOAD.size:
                    self._overlap_deadlines.apply_report(call, *DEADLINE_PAYLOAD.unpack(payload))

    def record_denied_host(self, target: str) -> None:
        """Record that the egress proxy denied a connection to `target`."""
        record_proxy_denial(self.list_running_calls(), self.log, DeniedAccess("network", target.encode()))
        self.on_denial()

    def list_running_calls(self) -> list[PendingCall]:
        """Return the calls that can have opened a connection to the egress proxy."""
        return [*self._pending_calls.values(), *self.command_calls]

    def _get_descriptor_owner(self, fd: int) -> PendingCall | None:
        owner_id, exclusive_request_id = self._descriptor_owners[fd]
        is_current = exclusive_request_id == self.exclusive_request_id
        return self._pending_calls.get(owner_id if is_current else self.exclusive_request_id)

    def _deliver_output(self, call: PendingCall | None, fd: int, data: bytes) -> None:
        (call.ensure_captured_output() if call else self.log).append_output(fd, data)
        if call and call.live_output:
            call.live_output.append_output(fd, data)

    def _deliver_progress(self, call: PendingCall, payload: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            progress, total, message = _decode_progress(payload)
            if call.live_output and math.isfinite(progress or 0) and math.isfinite(total or 0):
                call.live_output.append_progress(progress, total, message)

    def _record_denial(self, request_id: int, call: PendingCall | None, payload: bytes) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            denied_access = _decode_denied_access(payload)
            if call:
                call.ensure_captured_output().record_early_denial(denied_access)
                self.on_denial()
            elif request_id == output_records.NO_REQUEST_ID and denied_access.access_type != "warning":
                record_background_denial(self._pending_calls.values(), self.log, denied_access)
