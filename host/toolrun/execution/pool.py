"""`WorkerPool`: assigns the local workers of one tool group to callers.

A worker runs one synchronous call at a time, and any number of calls of `async def` tools. Calls share a worker only
if no more can start. Callers that must wait are served in order of arrival.

All state is guarded by the registry lock, which the private methods require unless they acquire it. Each step records
its result in the caller's `WorkerLease` before it updates the pool, so `release_worker` can undo a step that a
`KeyboardInterrupt` left incomplete.
"""

import copy
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, override

from toolrun.errors import LimitExceeded, ToolrunError
from toolrun.execution.interfaces import ToolPool
from toolrun.execution.lease import PooledWorker, WorkerLease
from toolrun.execution.pool_config import PoolConfig
from toolrun.execution.state_loss import StateLossReporter
from toolrun.execution.worker_starter import WorkerFactory, WorkerStarter
from toolrun.supervisor.startup import stop_workers
from toolrun.supervisor.transport import WorkerUnavailableError
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER, KillReason, WorkerState

if TYPE_CHECKING:
    from toolrun.execution.pool_manager import PoolManager

_IDLE_TIMEOUT_SECONDS = 30.0
_STREAM_STALL_SECONDS = 30.0


class WorkerPool(ToolPool):
    """A `ToolPool` whose workers run on this machine."""

    workers: list[PooledWorker]

    def __init__(self, manager: PoolManager, worker_factory: WorkerFactory, config: PoolConfig) -> None:
        self.config = config
        self.max_workers = config.max_workers
        self.state_names = config.state_names
        self.workers = []
        self.is_draining = False
        self.registry = manager.registry
        self._manager = manager
        self._restart_count = 0
        self._waiters = manager.get_wait_queue(config.split_key)
        self._starter = WorkerStarter(self, manager, self._waiters, worker_factory)
        self._state_loss = StateLossReporter(config)

    @property
    @override
    def is_running(self) -> bool:
        return bool(self.workers)

    @property
    @override
    def is_busy(self) -> bool:
        has_streams = any(worker.open_streams for worker in self.workers)
        return has_streams or self.has_active_leases or self in self._waiters.values()

    @property
    def has_active_leases(self) -> bool:
        """Whether a caller holds a worker, or a worker is starting."""
        return bool(self._starter.leases) or any(worker.leases for worker in self.workers)

    @property
    def idle_workers(self) -> list[PooledWorker]:
        """The workers that have no lease. A caller gets the first, so the last is the least used."""
        return [worker for worker in self.workers if not worker.leases]

    @property
    def evictable_worker(self) -> PooledWorker | None:
        """The least used worker that has no call, no open stream and no visible state."""
        worker = next((worker for worker in reversed(self.idle_workers) if not worker.open_streams), None)
        return worker if worker and not self.config.get_state_users() else None

    @override
    def get_stats(self) -> tuple[int, int, int]:
        workers = self.workers.copy()
        return self._restart_count, len(workers), sum(worker.handle.measure_memory_bytes() for worker in workers)

    @override
    def prestart_worker(self, tool_name: str) -> None:
        lease = WorkerLease(tool_name)
        try:
            self.acquire_worker(lease)
        finally:
            self.release_worker(lease)

    def acquire_worker(self, lease: WorkerLease) -> PooledWorker:
        """Block until `lease` has a worker. The caller must call `release_worker`, even if this raises.

        If `lease` already has a worker, it exchanges that for another, ahead of the callers that arrived later.
        """
        with self.registry.lock:
            if self._waiters or lease.worker:
                may_start = False
            elif worker := self._assign_existing_worker(lease):
                return worker
            else:
                may_start = not (lease.starts_in_background and self.workers) and self._starter.reserve_start(lease)
            if not may_start:
                self._require_no_deadlock(lease.tool_name)
                wakeup_lock = threading.Lock()
                wakeup_lock.acquire()
                self._enqueue_lease(lease, wakeup_lock.release)
                self.suspend_loop_leases()
        if may_start:
            return self._starter.start_worker(lease)
        wakeup_lock.acquire()
        return _get_assigned_worker(lease)

    async def acquire_worker_async(self, lease: WorkerLease) -> PooledWorker:
        """Like `acquire_worker`, for a task in an event loop. A background thread starts any new worker."""
        lease.loop_thread_id = threading.get_ident()
        with self.registry.lock:
            worker = None if self._waiters or lease.worker else self._assign_existing_worker(lease)
            if worker and lease.predecessor is None:
                return worker
            lease.is_task_waiting = True
        # A synchronous caller does not need these imports.
        import asyncio

        from toolrun.supervisor.async_wait import create_wakeup_future

        while True:
            if worker is None:
                wakeup_future, notify_waiter = create_wakeup_future()
                with self.registry.lock:
                    lease.is_task_waiting = True
                    self._enqueue_lease(lease, notify_waiter)
                await wakeup_future
            while (predecessor := lease.predecessor) and predecessor.is_task_waiting and predecessor.worker:
                await asyncio.sleep(0)
            worker, lease.predecessor, lease.is_task_waiting = None, None, False
            # `suspend_loop_leases` wakes a lease with neither.
            if lease.worker or lease.error:
                return _get_assigned_worker(lease)

    def release_worker(self, lease: WorkerLease, wait: bool = True) -> None:
        """Release whatever `lease` holds. Idempotent. With `wait`, a worker that this stops has exited on return."""
        with self.registry.lock:
            if (worker := lease.worker) is None:
                if self._starter.cancel_start(lease) or self._waiters.pop(lease, None) is self:
                    lease.notify_waiter = None
                    self._waiters.serve_waiters()
                return
            must_stop = self._remove_lease(worker, lease)
            if self._waiters:
                self._waiters.serve_waiters()
        if must_stop:
            stop_workers([worker.handle], wait)
        lease.worker = None

    def detach_lease(self, worker: PooledWorker, lease: WorkerLease) -> None:
        """Let other callers use `worker`, although `lease` still refers to it. Requires the registry lock."""
        self._remove_lease(worker, lease)
        self._waiters.serve_waiters()

    def serve_lease(self, lease: WorkerLease) -> bool:
        """Assign a worker to the queued `lease` and return True, or start workers. Requires the registry lock."""
        self.registry.require_open(lease.tool_name)
        if self._assign_existing_worker(lease):
            return True
        while not lease.required_worker and self._starter.start_worker_in_background(lease.tool_name):
            pass
        return False

    def retire_outdated_workers(self, lease: WorkerLease) -> bool:
        """Return whether a granted path of the worker of `lease` was replaced. If so, remove all such workers.

        Their running calls finish first. A worker that started after `lease` first found a replaced path is kept.
        Otherwise a path that changes continuously would cause endless restarts.
        """
        assert lease.worker and lease.worker.handle.grant_monitor
        grant_monitor = lease.worker.handle.grant_monitor
        if not (replaced_path := grant_monitor.find_replaced_path()):
            return False
        lease.outdated_at = lease.outdated_at or monotonic()
        if grant_monitor.created_at > lease.outdated_at:
            return False
        with self.registry.lock:
            for worker in self.workers.copy():
                monitor = worker.handle.grant_monitor
                if worker is lease.worker or (monitor and not worker.open_streams and monitor.find_replaced_path()):
                    worker.handle.replaced_path = replaced_path
                    self._retire_worker(worker, is_requested=False)
                    if not worker.leases:
                        stop_workers([worker.handle], wait=False)
        return True

    def cancel_lease(self, lease: WorkerLease, reason: KillReason) -> None:
        """From another thread, end the wait of `lease`, or kill its worker if that loses no state or other call."""
        with self.registry.lock:
            lease.error = ToolrunError(f"`{lease.tool_name}` {reason.description}", tool=lease.tool_name)
            if lease.notify_waiter:
                self._waiters.wake_waiter(lease)
                self._waiters.serve_waiters()
            elif (worker := lease.worker) and not self.state_names:
                is_shared = worker.open_streams or worker.leases.keys() != {lease}
                if not is_shared:
                    worker.handle.kill(reason)

    @override
    def suspend_loop_leases(self) -> None:
        if "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
            from toolrun.execution.blocked_loop import suspend_loop_leases

            with self.registry.lock:
                suspend_loop_leases(self._waiters)
                self._waiters.serve_waiters()

    @override
    def requeue_state_loss(self, error: ToolrunError) -> None:
        if error.state_lost:
            with self.registry.lock:
                self._state_loss.requeue_loss()

    @override
    def stop_workers(self) -> None:
        self._manager.stop_pools([self])

    @override
    def drain_workers(self) -> None:
        self.is_draining = True
        for worker in self.idle_workers:
            if not worker.open_streams:
                self._retire_worker(worker, is_requested=True)
                stop_workers([worker.handle], wait=False)

    def retire_workers(self) -> list[PooledWorker]:
        """Remove and return all workers, and kill the busy ones. Requires the registry lock.

        The caller must stop the workers that have no lease.
        """
        workers = self.workers.copy()
        self._starter.stop_generation += 1
        self._state_loss.is_pending = False
        for worker in workers:
            self.abort_worker(worker)
        self._waiters.serve_waiters()
        return workers

    def abort_worker(self, worker: PooledWorker) -> None:
        """Remove `worker` at the caller's request, and kill it if it is busy. Requires the registry lock."""
        self._retire_worker(worker, is_requested=True)
        if worker.leases:
            worker.handle.kill(STOPPED_BY_CALLER)

    def evict_worker(self, worker: PooledWorker) -> None:
        """Stop the `evictable_worker` for another pool, without waiting. Requires the registry lock."""
        self._retire_worker(worker, is_requested=True)
        self._state_loss.record_loss(worker.handle, was_evicted=True)
        stop_workers([worker.handle], wait=False)

    def evict_idle_workers(self, now: float) -> list[WorkerHandle]:
        """Remove and return the idle workers that have exited or timed out. Requires the registry lock.

        Only a stateless pool has an idle timeout.
        """
        for worker in self.workers:
            worker.update_idle_time(now)
        self._break_stream_deadlock(now)
        if self.is_draining:
            self.drain_workers()
        evicted_workers = []
        for worker in reversed(self.idle_workers):
            is_surplus = not self.state_names and len(self.workers) > self.config.retained_worker_count
            is_expired = is_surplus and not worker.open_streams and now > worker.idle_since + _IDLE_TIMEOUT_SECONDS
            if is_expired or worker.handle.has_exited:
                self._retire_worker(worker, is_requested=False)
                evicted_workers.append(worker.handle)
        return evicted_workers

    def reset_after_fork(self) -> None:
        """Forget the parent's workers and waiters, in the child process after a fork."""
        for worker in self.workers:
            worker.is_retired = True
        self.workers, self._state_loss = [], StateLossReporter(self.config)
        self._starter.reset_after_fork()
        self._waiters.reset_after_fork()

    def _assign_existing_worker(self, lease: WorkerLease) -> PooledWorker | None:
        if lease.error:
            raise lease.error
        if self._waiters.turn_holder is not self and not self._waiters.acquire_turn(self):
            return None
        if worker := lease.required_worker:
            if worker.is_retired:
                raise WorkerUnavailableError
            return None if worker.sync_lease else self.assign_worker(worker, lease)
        if self._state_loss.is_pending:
            self._state_loss.report_loss(lease.tool_name)
        # A call that crashes or times out would also end the streams of its worker.
        for worker in self.workers:
            if not (worker.leases or worker.open_streams):
                return self.assign_worker(worker, lease)
        if len(self.workers) < self.max_workers and (self._starter.leases or self._manager.has_capacity):
            return None
        # A synchronous call may join `async def` calls, which may be waiting for it.
        candidates = [worker for worker in self.workers if not worker.sync_lease]
        worker = min(candidates, key=lambda worker: len(worker.leases), default=None)
        return worker and self.assign_worker(worker, lease)

    def assign_worker(self, worker: PooledWorker, lease: WorkerLease) -> PooledWorker:
        """Give `worker` to `lease`. Requires the registry lock."""
        if worker.leases and (last_lease := next(reversed(worker.leases))).is_task_waiting:
            lease.predecessor = last_lease if last_lease.loop_thread_id == lease.loop_thread_id else None
        lease.worker = worker
        worker.leases[lease] = None
        if lease.tool_name not in worker.handle.async_tool_names:
            worker.sync_lease = lease
        return worker

    def _remove_lease(self, worker: PooledWorker, lease: WorkerLease) -> bool:
        """Return whether the caller must stop `worker`."""
        if worker.sync_lease is lease:
            worker.sync_lease = None
        worker.leases.pop(lease, None)
        if not worker.handle.accepts_calls:
            self._retire_worker(worker, is_requested=False)
        elif self.is_draining and not (worker.leases or worker.open_streams or self in self._waiters.values()):
            self._retire_worker(worker, is_requested=True)
        return worker.is_retired and not worker.leases

    def _enqueue_lease(self, lease: WorkerLease, notify_waiter: Callable[[], object]) -> None:
        lease.notify_waiter = notify_waiter
        if worker := lease.worker:
            self._waiters.add_retry(lease, self)
            if self._remove_lease(worker, lease):
                stop_workers([worker.handle], wait=False)
            lease.worker = None
        else:
            self._waiters[lease] = self
        self._waiters.serve_waiters()

    def _retire_worker(self, worker: PooledWorker, is_requested: bool) -> None:
        """Remove `worker` from the pool. Unless the caller requested that, a stateful pool reports a state loss."""
        if worker.is_retired:
            return
        worker.is_retired = True
        self._manager.worker_count -= 1
        self._restart_count += worker.handle.state is not WorkerState.RUNNING
        if not is_requested:
            self._state_loss.record_loss(worker.handle)
        if self.state_names:
            self._starter.previous_worker = worker.handle
        self.workers.remove(worker)

    def _require_no_deadlock(self, tool_name: str) -> None:
        """A tool with visible state must not overtake the calls that the current thread's event loop has made."""
        holder_thread_ids = {worker.sync_lease and worker.sync_lease.loop_thread_id for worker in self.workers}
        is_blocked = holder_thread_ids == {threading.get_ident()} and not self._starter.leases
        if is_blocked and tool_name in self.config.get_state_users():
            raise ToolrunError(
                f"This call of `{tool_name}` would deadlock: it blocks an event loop whose tasks hold all "
                "workers of the tool. In a coroutine, use `await executor.arun(...)`.",
                tool=tool_name,
            )

    def _break_stream_deadlock(self, now: float) -> None:
        """Fail the waiters if stalled streams hold all workers, because the waiters may be their consumers."""
        stall_flags = [
            worker.sync_lease and worker.sync_lease.is_exclusive and now > worker.idle_since + _STREAM_STALL_SECONDS
            for worker in self.workers
        ]
        if self._waiters and not self._starter.leases and stall_flags and all(stall_flags):
            tool_name = next(iter(self._waiters)).tool_name
            message = (
                f"`{tool_name}` needs a worker, but all {len(stall_flags)} are held by streams that have not "
                f"been read for {_STREAM_STALL_SECONDS:g} s. Close them, or raise `Policy(workers=...)`."
            )
            self._waiters.fail_waiters(self, LimitExceeded(message, limit="workers", tool=tool_name))


def _get_assigned_worker(lease: WorkerLease) -> PooledWorker:
    if lease.worker is not None:
        return lease.worker
    # Several waiters may share one error object, and each needs its own traceback.
    raise copy.copy(lease.error) or RuntimeError(
        f"The lease for {lease.tool_name!r} was signalled without a worker or an error."
    )
