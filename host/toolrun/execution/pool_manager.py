"""`PoolManager`: the backend that runs workers on this machine, and enforces `max_workers` across all its pools."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, override

from toolrun.errors import LimitExceeded
from toolrun.execution.backend import ExecutionBackend, open_backends
from toolrun.execution.binding import ToolBinding
from toolrun.execution.launcher import ExecutorSettings, launch_worker
from toolrun.execution.local_handle import LocalToolHandle
from toolrun.execution.pool import WorkerPool
from toolrun.execution.pool_config import build_pool_config
from toolrun.execution.pool_registry import PoolRegistry
from toolrun.execution.wait_queue import WaitQueue
from toolrun.policy import Policy
from toolrun.supervisor.fork_server_client import start_host_fork_server
from toolrun.supervisor.startup import stop_workers
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER
from toolrun_runtimes.directories import get_config_directory
from toolrun_runtimes.launch import Interpreter, SetupCancellation
from toolrun_worker.protocol.messages import Venv

if TYPE_CHECKING:
    from toolrun.execution.bytecode import BytecodeCompiler
    from toolrun.supervisor.live_output import CallListener

_MAINTENANCE_INTERVAL_SECONDS = 1.0
# How long `close` waits for requested bytecode. A later run requests the remainder again.
_BYTECODE_TIMEOUT_SECONDS = 10


class PoolManager(ExecutionBackend[WorkerPool]):
    """The local pools of one executor or one cluster node, and the `LaunchOwner` of all their workers."""

    def __init__(self, max_workers: int, listener: CallListener | None = None) -> None:
        self.listener = listener
        self.registry = PoolRegistry()
        self.setup_cancellation = SetupCancellation()
        # The workers that are in a pool or are starting for one.
        self.worker_count = 0
        # `close` calls each of these once with its `wait` argument, after it has stopped the workers.
        self.close_callbacks: list[Callable[[bool], object]] = []
        self._max_workers = max_workers
        self.config_directory = str(get_config_directory())
        self._last_maintenance_at = 0.0
        # Also includes the workers that are in no pool: those that are loading, building or stopping.
        self._open_workers: set[WorkerHandle] = set()
        self._bytecode_compilers: dict[Venv, BytecodeCompiler] = {}
        self._shared_queues: dict[str, WaitQueue] = {}
        open_backends.add(self)

    @property
    @override
    def has_capacity(self) -> bool:
        return self.worker_count < self._max_workers

    @override
    def prestart_fork_server(self) -> None:
        start_host_fork_server()

    @override
    def create_pool(
        self,
        binding: ToolBinding,
        settings: ExecutorSettings,
        parameters: Mapping[str, Any] | None,
        state_names: tuple[str, ...],
    ) -> WorkerPool:
        worker_factory = partial(
            launch_worker, settings, self.config_directory, binding.tool_group, binding.policy, parameters
        )
        return WorkerPool(self, worker_factory, build_pool_config(binding, state_names))

    @override
    def create_handle(self, binding: ToolBinding, pool: WorkerPool) -> LocalToolHandle:
        return LocalToolHandle(binding, pool)

    def get_wait_queue(self, split_key: str | None) -> WaitQueue:
        """Return the queue of the pools with `split_key`, or a new queue if it is None."""
        return WaitQueue() if split_key is None else self._shared_queues.setdefault(split_key, WaitQueue())

    def register_worker(self, worker: WorkerHandle) -> None:
        """Track `worker` until it is closed, so that `close` can stop it while it is still loading."""
        self._open_workers.add(worker)
        worker.close_callbacks.append(lambda: self._open_workers.discard(worker))
        if self.registry.is_closed:
            worker.kill(STOPPED_BY_CALLER)

    def request_bytecode(self, interpreter: Interpreter, venv: Venv, policy: Policy, relative_path: str) -> None:
        """Queue a worker's `BytecodeRequest`, unless `close` has been called."""
        # This import would slow the start-up of a tool whose bytecode is cached.
        from toolrun.execution.bytecode import BytecodeCompiler

        if venv not in self._bytecode_compilers:
            self._bytecode_compilers.setdefault(venv, BytecodeCompiler(interpreter, venv, policy))
        if not self.registry.is_closed:
            self._bytecode_compilers[venv].add_request(relative_path)

    def reserve_worker_slot(self, requesting_pool: WorkerPool, tool_name: str) -> bool:
        """Count one more worker, and return True. Requires the registry lock.

        At `max_workers`, return False if `requesting_pool` has a worker to wait for. Otherwise evict the worker
        that has been idle longest, preferably a stateless one, or raise `LimitExceeded` if none is evictable.
        """
        pools = self.registry.pools
        if requesting_pool.is_draining and requesting_pool not in pools.values():
            # The pool was removed while a `map` or a slow caller still referred to it. `close` must find it.
            pools[requesting_pool] = requesting_pool
        if not self.has_capacity:
            if requesting_pool.workers:
                return False
            candidates = [(worker, pool) for pool in pools.values() if (worker := pool.evictable_worker)]
            if not candidates:
                raise LimitExceeded(
                    f"`{tool_name}` needs a worker, but all {self._max_workers} are busy or hold state. "
                    "Stop one with `remove`, or raise `Executor(max_workers=...)`.",
                    limit="max_workers",
                    tool=tool_name,
                )
            worker, pool = min(candidates, key=lambda pair: (bool(pair[1].state_names), pair[0].idle_since))
            pool.evict_worker(worker)
        self.worker_count += 1
        return True

    def stop_pools(self, pools: list[WorkerPool], wait: bool = True) -> None:
        """Stop all workers of `pools`. With `wait`, block until their processes have exited."""
        with self.registry.lock:
            workers = [worker for pool in pools for worker in pool.retire_workers()]
            idle_handles = [worker.handle for worker in workers if not worker.leases]
        stop_workers(idle_handles, wait)
        for worker in workers if wait else ():
            # Its callers close it. Waiting for them could deadlock, because this thread may block their event loop.
            worker.handle.wait_for_exit()

    @override
    def close(self, wait: bool = True) -> None:
        self.registry.is_closed = self.setup_cancellation.is_cancelled = True
        self.stop_pools(list(self.registry.pools.values()), wait)
        workers = self._open_workers.copy()
        for worker in workers:
            worker.request_shutdown()
        for worker in workers if wait else ():
            worker.wait_for_exit()
            if worker.is_detached:
                worker.close()
        while self.close_callbacks:
            self.close_callbacks.pop()(wait)
        deadline = time.monotonic() + _BYTECODE_TIMEOUT_SECONDS if wait else None
        with ExitStack() as cleanup:
            for compiler in self._bytecode_compilers.copy().values():
                cleanup.callback(compiler.close, deadline)
        if wait:
            self.setup_cancellation.wait_for_subprocesses()
        open_backends.discard(self)

    @override
    def run_maintenance(self, now: float) -> None:
        registry = self.registry
        if registry.is_executor_collected:
            self.close(wait=False)
        elif now > self._last_maintenance_at + _MAINTENANCE_INTERVAL_SECONDS:
            self._last_maintenance_at = now
            with registry.lock:
                evicted_workers = [
                    worker for pool in registry.pools.values() for worker in pool.evict_idle_workers(now)
                ]
                registry.remove_drained_pools()
            stop_workers(evicted_workers, wait=False)

    @override
    def reset_after_fork(self) -> None:
        self.registry.reset_after_fork()
        self.setup_cancellation = SetupCancellation()
        self.close_callbacks = []
        self.worker_count, self._open_workers, self._bytecode_compilers = 0, set(), {}
        for pool in self.registry.pools.values():
            pool.reset_after_fork()
