"""Prevents a deadlock when a blocking call is made in a thread whose event loop has unfinished calls.

The tasks of that loop cannot run until the blocking call returns, so they cannot release the worker that it needs.
"""

import asyncio
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from toolrun.execution.background import run_in_background
from toolrun.execution.lease import PooledWorker, WorkerLease
from toolrun.execution.wait_queue import WaitQueue

if TYPE_CHECKING:
    from toolrun.execution.pool import WorkerPool

_RESPONSE_POLL_SECONDS = 0.002


def suspend_loop_leases(queue: WaitQueue) -> None:
    """Make the leases of the current thread's event loop give way to other callers. Requires the registry lock.

    A lease whose request has not been sent is woken without a worker, so its task queues it again when the loop
    resumes. Any other lease is released as soon as its response has arrived.
    """
    loop, thread_id, pool = asyncio.get_running_loop(), threading.get_ident(), queue.turn_holder
    for waiter in [waiter for waiter in queue if waiter.loop_thread_id == thread_id]:
        # A lease that another thread has just served is woken by a callback too, and must resume first.
        waiter.notify_waiter = waiter.notify_waiter and partial(loop.call_soon, waiter.notify_waiter)
        queue.wake_waiter(waiter)
    if pool is None:
        return
    for worker in pool.workers.copy():
        leases = [lease for lease in worker.leases if lease.loop_thread_id == thread_id]
        if sent_leases := [lease for lease in leases if not (lease.is_task_waiting or lease.is_exclusive)]:
            run_in_background(partial(_release_completed_leases, pool, worker, sent_leases))
        for lease in leases:
            if lease.is_task_waiting:
                pool.release_worker(lease, wait=False)


def _release_completed_leases(pool: WorkerPool, worker: PooledWorker, leases: list[WorkerLease]) -> None:
    """The watchdog reads the responses while the event loop is blocked."""
    while leases:
        time.sleep(_RESPONSE_POLL_SECONDS)
        with pool.registry.lock:
            leases = [lease for lease in leases if lease in worker.leases]
            pending_count = worker.handle.pending_call_count
            for lease in leases:
                if not pending_count or (lease is worker.sync_lease and pending_count < len(worker.leases)):
                    # When the loop resumes, its reader callback may consume the response of the worker's next caller.
                    worker.handle.allow_concurrent_readers()
                    pool.detach_lease(worker, lease)
