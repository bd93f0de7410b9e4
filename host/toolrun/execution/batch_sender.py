"""`LocalBatchSender`: sends the items of a `map` to local workers, in batches of about 10 ms of work."""

import os
from typing import Any, override

import msgspec

from toolrun.errors import ToolrunError
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.interfaces import BatchProgress, BatchSender
from toolrun.execution.lease import WorkerLease
from toolrun.supervisor.failures import build_worker_lost_error
from toolrun.supervisor.protocol import PendingCall, decode_denied_accesses
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import KillCause, KillReason
from toolrun_worker.protocol.framing import pack_array
from toolrun_worker.protocol.messages import MAX_BATCH_SECONDS, BatchRequest, ErrorResponse

# Items that are faster than this are assumed to be CPU-bound, so more workers than cores would not help.
FAST_ITEM_SECONDS = 200e-6
MAP_CLOSED = KillReason(KillCause.CALLER_REQUEST, "was stopped because its `map` iterator was closed.")

# For items that are faster than this, the host's own work for each item occupies a core.
_TRIVIAL_ITEM_SECONDS = 10e-6
# Slow items must have taken this long before more workers start. A shorter time may be only latency.
_MIN_SLOW_SECONDS = 0.004
_BATCH_GROWTH_FACTOR = 4
_MAX_BATCH_ITEMS = 4096
# Below the time at which a worker returns a partial batch, so that it usually completes all items.
_TARGET_BATCH_SECONDS = 0.8 * MAX_BATCH_SECONDS
_MAX_ERROR_BYTES = 2**20
_CPU_COUNT = len(os.sched_getaffinity(0))
_MALFORMED_BATCH = KillReason(KillCause.PROTOCOL_VIOLATION, "violated the protocol by sending a malformed batch.")

_decode_error_response = msgspec.msgpack.Decoder(ErrorResponse).decode


def compute_batch_size(current_size: int, item_seconds: float, target_seconds: float, max_size: int) -> int:
    """Return the number of items that take `target_seconds`, with bounded growth from `current_size`."""
    return max(1, min(int(target_seconds / item_seconds), _BATCH_GROWTH_FACTOR * current_size, max_size))


class LocalBatchSender(BatchSender):
    """Sends each batch as one `BatchRequest`. It starts many workers only once the items have proved to be slow."""

    def __init__(self, runner: CallRunner, timeout_seconds: float) -> None:
        self.batch_size = 1
        self.concurrency = max(len(runner.pool.workers) - 1, 1)
        self.slow_batch_seconds = _MIN_SLOW_SECONDS
        self.is_cancelled = False
        self._had_workers = bool(runner.pool.workers)
        self._slow_item_seconds = 0.0
        self._runner = runner
        self._timeout_seconds = timeout_seconds
        self._max_batch_size = 1 if runner.binding.policy.scope == "call" else _MAX_BATCH_ITEMS
        self._active_leases: set[WorkerLease] = set()

    @override
    def send_batch(self, payloads: list[bytes]) -> BatchProgress:
        lease = WorkerLease(self._runner.binding.tool_name, starts_in_background=True)
        # The last item may start as late as `MAX_BATCH_SECONDS` into the batch.
        timeout_seconds = self._timeout_seconds + (MAX_BATCH_SECONDS if len(payloads) > 1 else 0)
        self._active_leases.add(lease)
        try:
            if self.is_cancelled:
                return [], [], ()
            call = self._runner.acquire_and_send(lease, BatchRequest, pack_array(payloads), timeout_seconds)
            self._active_leases.discard(lease)
            assert lease.worker
            return *self._read_results(lease.worker.handle, call, len(payloads)), call.denials
        except ToolrunError as error:
            return [], [error] * len(payloads), error.denied
        finally:
            self._active_leases.discard(lease)
            self._runner.pool.release_worker(lease)

    @override
    def handle_slow_batch(self) -> None:
        # Without a worker at the start of the wait, the time was that of the setup.
        if self.slow_batch_seconds and self._had_workers:
            self._set_concurrency(self._runner.pool.max_workers)
        self._had_workers = bool(self._runner.pool.workers)

    @override
    def cancel_batches(self) -> None:
        self.is_cancelled = True
        for lease in self._active_leases.copy():
            self._runner.pool.cancel_lease(lease, MAP_CLOSED)

    def _read_results(
        self, worker: WorkerHandle, call: PendingCall, item_count: int
    ) -> tuple[list[Any], list[ToolrunError]]:
        """Return the values in the response, and the error of the next item if that failed."""
        values: list[Any] = []
        try:
            values = _unpack_response(call, item_count)
            if values:
                self._adapt_to_batch_time(call.elapsed_seconds, len(values))
            if call.error_response:
                denied_accesses = decode_denied_accesses(call.error_response.denied_accesses)
                call.ensure_captured_output().record_denied_accesses(denied_accesses)
                self._runner.finalize_call(worker, call)
        except ToolrunError as error:
            return values, [error]
        except ValueError, TypeError, msgspec.DecodeError:
            worker.kill(_MALFORMED_BATCH)
            worker.is_exit_reported = True
            name = self._runner.binding.name
            message = f"The worker of `{name}` {_MALFORMED_BATCH.description}"
            raise build_worker_lost_error(message, name, self._runner.pool.state_names) from None
        return values, []

    def _adapt_to_batch_time(self, elapsed_seconds: float, item_count: int) -> None:
        item_seconds = elapsed_seconds / item_count
        self.batch_size = compute_batch_size(self.batch_size, item_seconds, _TARGET_BATCH_SECONDS, self._max_batch_size)
        if item_seconds < FAST_ITEM_SECONDS:
            self._slow_item_seconds = 0
            self._set_concurrency(max(_CPU_COUNT - 1, 1) if item_seconds < _TRIVIAL_ITEM_SECONDS else _CPU_COUNT)
            return
        self._slow_item_seconds += elapsed_seconds
        if self._slow_item_seconds > _MIN_SLOW_SECONDS:
            self._set_concurrency(self._runner.pool.max_workers)

    def _set_concurrency(self, batch_count: int) -> None:
        self.concurrency, self.slow_batch_seconds = min(batch_count, self._runner.pool.max_workers), None


def _unpack_response(call: PendingCall, item_count: int) -> list[Any]:
    """Return the values of a batch, and store its trailing error in `call.error_response`."""
    *values, encoded_error = list[Any](call.unwrap_value())
    result_count = len(values) + (encoded_error is not None)
    if not 0 < result_count <= item_count or len(encoded_error or b"") > _MAX_ERROR_BYTES:
        raise ValueError(f"invalid response with {result_count} results for {item_count} items")
    if encoded_error is not None:
        call.set_error_response(_decode_error_response(encoded_error))
    return values
