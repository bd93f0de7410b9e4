"""The one thread that kills workers whose calls have timed out, and does the I/O of workers that no caller reads from.

It checks active workers on every tick, and all workers in a less frequent full scan. The thread exists only while
there are workers. The monitor process only suspends a worker at its deadline, so every timeout error depends on this
thread: no exception may end it, and no `KeyboardInterrupt` in another thread may leave it blocked.
"""

import atexit
import select
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.supervisor.worker_state import KillCause, KillReason, WorkerState
from toolrun_worker.protocol.control import CHECK_TICK_SECONDS, compute_scan_interval

if TYPE_CHECKING:
    from toolrun.supervisor.worker_handle import WorkerHandle


class Watchdog:
    """Calls `WorkerHandle.run_watchdog_check` for every registered worker, from a daemon thread."""

    def __init__(self) -> None:
        # Called with the current time after each full scan.
        self.periodic_tasks: list[Callable[[float], object]] = []
        self._lock = InterruptSafeLock()
        self._workers: set[WorkerHandle] = set()
        self._active_workers: set[WorkerHandle] = set()
        # Released to wake the thread. A `KeyboardInterrupt` in `Event.set` could leave the event's own lock acquired.
        self._wakeup_lock = threading.Lock()
        self._is_idle = False
        self._thread: threading.Thread | None = None

    def register_worker(self, worker: WorkerHandle) -> None:
        """Check `worker` until it is closed. Raise `OSError` if the thread cannot start."""
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run_loop, name="toolrun-watchdog", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise OSError(error) from None
                self._thread = thread
            self._workers.add(worker)
        worker.close_callbacks.append(lambda: self._unregister_worker(worker))
        worker.enable_fast_polling()

    def add_active_worker(self, worker: WorkerHandle) -> None:
        """Check `worker` on every tick."""
        self._active_workers.add(worker)
        if self._is_idle:
            self._wake_thread()

    def remove_active_worker(self, worker: WorkerHandle) -> None:
        """Check `worker` only in full scans."""
        self._active_workers.discard(worker)

    def wait_for_stopping_workers(self) -> None:
        """Wait for the workers that were stopped without waiting. The host's exit would kill them."""
        for worker in self._workers.copy():
            if worker.is_detached and worker.state is not WorkerState.RUNNING:
                worker.wait_for_exit()
                worker.close()

    def reset_after_fork(self) -> None:
        """Forget the parent's workers and thread, in the child process after a fork."""
        for worker in self._workers:
            worker.reset_after_fork()
        self._lock, self._wakeup_lock = InterruptSafeLock(), threading.Lock()
        self._workers, self._active_workers, self._thread = set(), set(), None

    def _unregister_worker(self, worker: WorkerHandle) -> None:
        with self._lock:
            self._workers.discard(worker)
            self._active_workers.discard(worker)
            if not self._workers:
                self._wake_thread()

    def _wake_thread(self) -> None:
        with suppress(RuntimeError):
            self._wakeup_lock.release()

    def _run_loop(self) -> None:
        next_scan_at = 0.0
        while True:
            # Set before the test, so that a concurrent `add_active_worker` is either seen or wakes this thread.
            self._is_idle = True
            if self._active_workers:
                self._is_idle = False
            scan_interval = compute_scan_interval(len(self._workers))
            self._wakeup_lock.acquire(timeout=scan_interval if self._is_idle else CHECK_TICK_SECONDS)
            now = monotonic()
            is_full_scan = now >= next_scan_at
            with self._lock:
                if not self._workers:
                    self._thread = None
                    return
                workers = self._active_workers.copy()
                idle_workers = self._workers - workers if is_full_scan else ()
            for worker in (*workers, *_find_readable_workers(idle_workers)):
                self._check_worker(worker)
            if is_full_scan:
                next_scan_at = now + scan_interval - CHECK_TICK_SECONDS
                for task in self.periodic_tasks:
                    # A task that fails runs again after the next scan.
                    with suppress(Exception):
                        task(now)

    def _check_worker(self, worker: WorkerHandle) -> None:
        try:
            is_active = worker.run_watchdog_check()
        except Exception as error:
            description = f"was stopped because its deadlines could not be checked ({error!r})."
            worker.kill(KillReason(KillCause.HOST_FAILURE, description))
            is_active = True
        worker.update_polling_rate(is_active)


def _find_readable_workers(workers: Collection[WorkerHandle]) -> Collection[WorkerHandle]:
    """Return the workers that have sent data or have exited, with one system call."""
    if not workers:
        return ()
    poller = select.poll()
    for worker in workers:
        poller.register(worker.epoll_fd, select.POLLIN)
    try:
        ready_fds = dict(poller.poll(0))
    except OSError:
        # `poll` rejects more file descriptors than `RLIMIT_NOFILE` allows.
        return workers
    return [worker for worker in workers if worker.epoll_fd in ready_fds] if ready_fds else ()


watchdog = Watchdog()
atexit.register(watchdog.wait_for_stopping_workers)
