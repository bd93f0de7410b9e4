"""`WaitQueue`: the callers that wait for a worker, in order of arrival.

The pools into which grants have split one stateful group share a queue. Only one of them, the turn holder, has running
calls at any time, so they cannot overwrite each other's changes to their common HOME. The registry lock guards a queue.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import islice
from typing import TYPE_CHECKING

from toolrun.errors import ToolrunError
from toolrun.execution.lease import WorkerLease
from toolrun.supervisor.transport import WorkerUnavailableError

if TYPE_CHECKING:
    from toolrun.execution.pool import WorkerPool


class WaitQueue(OrderedDict[WorkerLease, "WorkerPool"]):
    """Maps each waiting lease to its pool. A cancelled lease is removed in constant time."""

    def __init__(self) -> None:
        super().__init__()
        self.turn_holder: WorkerPool | None = None
        # The leases that are served first. An entry that has left the mapping is skipped.
        self._retry_leases: list[WorkerLease] = []

    def acquire_turn(self, pool: WorkerPool) -> bool:
        """Make `pool` the turn holder and return True, unless another pool has a running call or is starting."""
        if self.turn_holder is not pool and self.turn_holder and self.turn_holder.has_active_leases:
            return False
        self.turn_holder = pool
        return True

    def add_retry(self, lease: WorkerLease, pool: WorkerPool) -> None:
        """Queue `lease`, whose worker could not run its request, ahead of the leases that have not had a worker."""
        self[lease] = pool
        self._retry_leases.append(lease)

    def serve_waiters(self) -> None:
        """Give a worker or an error to each waiter, until one has to keep waiting."""
        while self._retry_leases:
            if not self._serve_waiter(self._retry_leases[0]):
                return
            del self._retry_leases[0]
        skipped_count = 0
        while waiter := next(islice(self, skipped_count, None), None):
            if not self._serve_waiter(waiter):
                pool = self[waiter]
                # A stream waits for one worker, which must not delay the calls that another replica can run.
                if not (waiter.required_worker and pool.max_workers > 1 and pool is self.turn_holder):
                    return
                skipped_count += 1

    def wake_waiter(self, waiter: WorkerLease) -> None:
        """Dequeue and notify `waiter`."""
        notify_waiter, waiter.notify_waiter = waiter.notify_waiter, None
        del self[waiter]
        if notify_waiter:
            notify_waiter()

    def fail_waiters(self, pool: WorkerPool, error: Exception) -> None:
        """Give `error` to every lease that waits for `pool`."""
        for waiter in [waiter for waiter, waiter_pool in self.items() if waiter_pool is pool]:
            waiter.error = error
            self.wake_waiter(waiter)

    def reset_after_fork(self) -> None:
        """Forget the parent's waiters, in the child process after a fork."""
        self.clear()
        self._retry_leases = []

    def _serve_waiter(self, waiter: WorkerLease) -> bool:
        """Return whether `waiter` has left the queue."""
        if pool := self.get(waiter):
            try:
                if not (waiter.worker or pool.serve_lease(waiter)):
                    return waiter not in self
            except (ToolrunError, WorkerUnavailableError) as error:
                waiter.error = error
            self.wake_waiter(waiter)
        return True
