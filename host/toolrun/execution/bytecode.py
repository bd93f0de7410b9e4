"""Adds bytecode to a cached venv: for the modules that its workers import, or for all of them.

Compiling a whole venv takes longer than installing it, so by default a module is compiled when it is first imported:

    tool's worker --BytecodeRequest(path)--> BytecodeCompiler --"toolrun-background" thread--> build worker

Tools with different policies share a venv, so no bytecode ever comes from a tool. A tool chooses only which sources are
compiled. The build worker runs no code of a tool or a package, and can write only to the venv's `site-packages`.
A failure only makes imports slower, so it is ignored.
"""

import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import override

from toolrun.errors import ToolrunError
from toolrun.execution.background import run_in_background
from toolrun.execution.launcher import start_build_worker
from toolrun.policy import Policy
from toolrun.supervisor.startup import WorkerOwner, stop_workers
from toolrun.supervisor.transport import WorkerUnavailableError
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER
from toolrun_runtimes.environments.venv import get_bytecode_marker_path
from toolrun_runtimes.launch import CANCELLATION_POLL_SECONDS, Interpreter, LaunchSpec
from toolrun_worker.protocol.load_specs import BuildCommandSpec
from toolrun_worker.protocol.messages import CallRequest, Venv
from toolrun_worker.serialization import encode_value

# These bound the memory and the CPU time that a tool can consume outside of its own limits.
_MAX_REQUESTS = 100_000
_MAX_QUEUED_REQUESTS = 5000
_IDLE_TIMEOUT_SECONDS = 0.5
_THREAD_EXIT_TIMEOUT_SECONDS = 10


def compile_venv(interpreter: Interpreter, venv: Venv, policy: Policy, owner: WorkerOwner | None = None) -> bool:
    """Compile every module of `venv` now, unless that is done or it is read-only. Return False if it was aborted.

    `policy` supplies the limits of the build worker, but no grants.

    Raises:
        ToolrunError: The build worker could not start.
    """
    if venv.caches_bytecode and not get_bytecode_marker_path(venv).exists():
        worker = _start_compiler_worker(interpreter, venv, policy, owner)
        try:
            _compile_paths(worker, venv, [""], policy)
        finally:
            stop_workers([worker])
        return get_bytecode_marker_path(venv).exists()
    return True


class BytecodeCompiler(WorkerOwner):
    """Serves the bytecode requests for one venv, with a thread and a build worker that exist only while it is busy."""

    def __init__(self, interpreter: Interpreter, venv: Venv, policy: Policy) -> None:
        self._interpreter = interpreter
        self._venv = venv
        self._policy = policy
        # None wakes the thread, to make it exit.
        self._queue: SimpleQueue[str | None] = SimpleQueue()
        self._requested_path_hashes: set[int] = set()
        # Guards `_is_running` and `_requested_path_hashes`. `close` does not use it, because a signal handler may
        # close the executor.
        self._lock = threading.Lock()
        self._is_running = False
        self._is_closing = False
        self._is_cancelled = False
        self._worker: WorkerHandle | None = None

    def add_request(self, relative_path: str) -> None:
        """Queue the untrusted `path` of a `BytecodeRequest`, unless it is invalid or repeated. Does not block."""
        is_module_path = relative_path.endswith(".py") and {"", ".", ".."}.isdisjoint(relative_path.split("/"))
        if not (is_module_path and relative_path.isprintable()) and (
            relative_path or get_bytecode_marker_path(self._venv).exists()
        ):
            return
        with self._lock:
            if (
                self._is_closing
                or hash(relative_path) in self._requested_path_hashes
                or len(self._requested_path_hashes) >= _MAX_REQUESTS
                or self._queue.qsize() >= _MAX_QUEUED_REQUESTS
            ):
                return
            self._requested_path_hashes.add(hash(relative_path))
            self._queue.put(relative_path)
            if not self._is_running:
                # `RuntimeError` means that the thread limit is reached, or that the interpreter is exiting.
                with suppress(RuntimeError):
                    run_in_background(self._serve_requests)
                    self._is_running = True

    @override
    def register_worker(self, worker: WorkerHandle) -> None:
        """Track the build worker, so that `close` can kill it."""
        self._worker = worker
        if self._is_cancelled:
            worker.kill(STOPPED_BY_CALLER)

    def close(self, deadline: float | None) -> None:
        """Serve the queued requests until the `time.monotonic()` value `deadline`, then stop the build worker.

        If `deadline` is None, kill the worker at once, and do not wait for it to exit.
        """
        self._is_closing = True
        self._queue.put(None)
        try:
            self._wait_for_thread(deadline or 0)
        finally:
            self._is_cancelled = True
            if worker := self._worker:
                worker.kill(STOPPED_BY_CALLER)
        if deadline is not None:
            self._wait_for_thread(time.monotonic() + _THREAD_EXIT_TIMEOUT_SECONDS)

    def _wait_for_thread(self, deadline: float) -> None:
        while self._is_running and time.monotonic() < deadline:
            time.sleep(CANCELLATION_POLL_SECONDS / 10)

    def _serve_requests(self) -> None:
        has_requests = True
        try:
            while has_requests:
                if relative_paths := self._take_batch():
                    self._run_worker(relative_paths)
                with self._lock:
                    self._is_running = has_requests = not self._queue.empty()
        except ToolrunError, WorkerUnavailableError, OSError:
            # Every later request would start a worker that fails in the same way.
            self._is_closing = True
        finally:
            if has_requests:
                self._is_running = False

    def _run_worker(self, relative_paths: list[str]) -> None:
        """Compile `relative_paths` and the requests that follow in a new build worker, until the queue stays empty."""
        worker = _start_compiler_worker(self._interpreter, self._venv, self._policy, self)
        try:
            while relative_paths:
                _compile_paths(worker, self._venv, relative_paths, self._policy)
                relative_paths = self._take_batch()
        finally:
            stop_workers([worker])
            self._worker = None

    def _take_batch(self) -> list[str]:
        """Return all queued paths. If there are none, wait for one, unless this compiler is closing."""
        relative_paths: list[str] = []
        with suppress(Empty):
            while True:
                should_block = not (relative_paths or self._is_closing)
                if (relative_path := self._queue.get(should_block, _IDLE_TIMEOUT_SECONDS)) is not None:
                    relative_paths.append(relative_path)
        return relative_paths


def _start_compiler_worker(
    interpreter: Interpreter, venv: Venv, policy: Policy, owner: WorkerOwner | None
) -> WorkerHandle:
    # The venv is not activated, so its `.pth` files do not run and its modules cannot shadow the standard library.
    launch_spec = LaunchSpec(BuildCommandSpec(), (), interpreter, writable_paths=venv.site_packages)
    return start_build_worker(
        "compile_bytecode", launch_spec, policy, venv.site_packages[0], policy.setup_timeout, owner
    )


def _compile_paths(worker: WorkerHandle, venv: Venv, relative_paths: list[str], policy: Policy) -> None:
    """Compile `relative_paths` in `worker`. An empty path stands for the whole venv."""
    payload = encode_value({"paths": [f"{venv.site_packages[0]}/{path}" for path in relative_paths]})
    call = worker.send_request(CallRequest, "compile_bytecode", payload, policy.setup_timeout)
    worker.wait_for_response(call)
    if call.value is True and "" in relative_paths:
        with suppress(OSError):
            get_bytecode_marker_path(venv).touch()
