"""`WorkerStarter`: reserves and runs the worker starts of one `WorkerPool`."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from toolrun.errors import SetupError
from toolrun.execution.background import run_in_background
from toolrun.execution.launcher import LaunchOwner
from toolrun.execution.lease import PooledWorker, WorkerLease
from toolrun.execution.lifecycle_log import log_worker_lifecycle
from toolrun.execution.wait_queue import WaitQueue
from toolrun.supervisor.startup import stop_workers
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import WorkerState

if TYPE_CHECKING:
    from toolrun.execution.pool import WorkerPool
    from toolrun.execution.pool_manager import PoolManager

# Starts a worker, given the tool name and the owner.
WorkerFactory = Callable[[str, LaunchOwner], WorkerHandle]


class WorkerStarter:
    """The starts of one pool. Every method except `start_worker` requires the registry lock.

    Attributes:
        leases: Maps each lease that has reserved a start to whether that start is for the waiters.
        stop_generation: Incremented when the pool is stopped, which also applies to workers that are still starting.
        previous_worker: The last stateful worker that left the pool. It flushes its files before another starts.
    """

    def __init__(
        self, pool: WorkerPool, manager: PoolManager, waiters: WaitQueue, worker_factory: WorkerFactory
    ) -> None:
        self.leases: dict[WorkerLease, bool] = {}
        self.stop_generation = 0
        self.previous_worker: WorkerHandle | None = None
        self._pool = pool
        self._manager = manager
        self._registry = manager.registry
        self._waiters = waiters
        self._worker_factory = worker_factory

    def reserve_start(self, lease: WorkerLease, is_for_waiters: bool = False) -> bool:
        """Return whether `lease` may start a worker. The first worker starts alone, because it may install."""
        self._registry.require_open(lease.tool_name)
        pool, starting_count = self._pool, len(self.leases)
        if lease.required_worker or self._waiters.turn_holder is not pool:
            return False
        if len(pool.workers) + starting_count >= pool.max_workers or (starting_count and not pool.workers):
            return False
        if not self._manager.reserve_worker_slot(pool, lease.tool_name):
            return False
        self.leases[lease] = is_for_waiters
        return True

    def cancel_start(self, lease: WorkerLease) -> bool:
        """Remove the reservation of `lease`, and return whether it had one."""
        if lease not in self.leases:
            return False
        del self.leases[lease]
        self._manager.worker_count -= 1
        return True

    def start_worker(self, lease: WorkerLease) -> PooledWorker:
        """Start the worker that `lease` has reserved. Must be called without the registry lock."""
        pool, stop_generation, started_at = self._pool, self.stop_generation, monotonic()
        try:
            if (previous_worker := self.previous_worker) and previous_worker.state is not WorkerState.RUNNING:
                previous_worker.wait_for_exit()
            if not pool.workers:
                pool.config.release_snapshot()
            handle = self._worker_factory(lease.tool_name, self._manager)
        except Exception as error:
            with self._registry.lock:
                self._handle_start_failure(lease, error)
                if not pool.workers:
                    # The pools that share the queue may take the turn.
                    self._waiters.serve_waiters()
            raise
        try:
            log_worker_lifecycle(lease.tool_name, handle, monotonic() - started_at)
            if self._manager.listener:
                handle.enable_live_output(self._manager.listener, pool.config.alias)
            worker = PooledWorker(handle)
            with self._registry.lock:
                was_pool_stopped = stop_generation != self.stop_generation
                # If `lease` held the worker even briefly, the waiters would start a second one.
                if not self.leases[lease] or was_pool_stopped or pool.is_draining:
                    pool.assign_worker(worker, lease)
                del self.leases[lease]
                pool.workers.append(worker)
                if was_pool_stopped:
                    pool.abort_worker(worker)
                self._waiters.serve_waiters()
        except BaseException:
            if lease.worker is None and lease in self.leases:
                # The worker is in neither the lease nor the pool, so `release_worker` cannot stop it.
                stop_workers([handle], wait=False)
            raise
        return worker

    def start_worker_in_background(self, tool_name: str) -> bool:
        """Return whether a start has begun. There is at most one start for each waiter."""
        lease = WorkerLease(tool_name)

        def start_and_release() -> None:
            try:
                with suppress(Exception):
                    self.start_worker(lease)
            finally:
                self._pool.release_worker(lease, wait=False)

        if sum(self.leases.values()) >= len(self._waiters) or not self.reserve_start(lease, is_for_waiters=True):
            return False
        try:
            # `Thread.start` blocks, and after an interrupt it would be unknown whether the thread had started.
            run_in_background(start_and_release)
        except RuntimeError as error:
            message = f"Could not start a worker for `{tool_name}`: {error}."
            self._handle_start_failure(lease, SetupError(message, tool=tool_name))
            return False
        return True

    def reset_after_fork(self) -> None:
        """Forget the parent's starts, in the child process after a fork."""
        self.leases, self.previous_worker = {}, None

    def _handle_start_failure(self, lease: WorkerLease, error: Exception) -> None:
        """If the pool has no worker, all its waiters get `error`, so that they do not repeat the failed setup."""
        self.cancel_start(lease)
        if not self._pool.workers:
            self._waiters.fail_waiters(self._pool, error)
