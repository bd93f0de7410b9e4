"""The records that a `WorkerPool` keeps for each worker and each caller. The registry lock guards them."""

from collections.abc import Callable
from time import monotonic

from msgspec import Struct

from toolrun.supervisor.worker_handle import WorkerHandle


class PooledWorker:
    """A worker in a pool, with the leases that hold it."""

    __slots__ = ("_last_request_count", "handle", "idle_since", "is_retired", "leases", "open_streams", "sync_lease")

    def __init__(self, handle: WorkerHandle) -> None:
        self.handle = handle
        # An ordered set.
        self.leases: dict[WorkerLease, None] = {}
        # The lease for a tool that is not an `async def`. A worker has at most one.
        self.sync_lease: WorkerLease | None = None
        # The streams whose generator is in the worker. They have a lease only during a request.
        self.open_streams: set[object] = set()
        # Whether it has been removed from the pool. The release of its last lease then stops it.
        self.is_retired = False
        self.idle_since = monotonic()
        self._last_request_count = 0

    def update_idle_time(self, now: float) -> None:
        """Reset `idle_since` if the worker has been used. Called periodically, so a call need not read the clock."""
        if self.handle.pending_call_count or self._last_request_count != self.handle.request_count:
            self._last_request_count, self.idle_since = self.handle.request_count, now


class WorkerLease(Struct, eq=False):
    """A claim on a `WorkerPool`: a queue entry, a reservation to start a worker, or an acquired worker.

    The caller creates the lease before it calls the pool, and `release_worker` is idempotent. A `KeyboardInterrupt`
    between any two steps therefore cannot leak what the lease holds.
    """

    tool_name: str
    # For a stream, the worker that has its generator.
    required_worker: PooledWorker | None = None
    # Whether a stream keeps the lease between its items.
    is_exclusive: bool = False
    # Whether a further worker starts in the background, so that the caller gets whichever worker is free first.
    starts_in_background: bool = False
    worker: PooledWorker | None = None
    # Why the lease will not get a worker.
    error: Exception | None = None
    # Set while the lease is in the wait queue.
    notify_waiter: Callable[[], object] | None = None
    # For an asynchronous caller, the thread that runs its event loop.
    loop_thread_id: int | None = None
    # Whether an asynchronous caller has been queued and its task has not resumed yet.
    is_task_waiting: bool = False
    # An earlier lease of the same worker and event loop, whose task must send its request first.
    predecessor: WorkerLease | None = None
    # When the lease first got a worker whose granted path had been replaced.
    outdated_at: float | None = None
