"""The Ray actor on each node. It acts as a host process: tool code runs only in its sandboxed workers.

The driver refers to the actor's methods by name. A `ToolrunError` is returned instead of raised, so that Ray neither
wraps nor records it.
"""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from importlib.metadata import version
from time import monotonic
from types import AsyncGeneratorType
from typing import Any, override

import ray
from msgspec import Struct
from msgspec.structs import replace

from toolrun.errors import ToolrunError, WorkerCrashed
from toolrun.execution.batch_sender import LocalBatchSender
from toolrun.execution.binding import ToolBinding
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.interfaces import BatchProgress
from toolrun.execution.launcher import ExecutorSettings, launch_worker
from toolrun.execution.lease import WorkerLease
from toolrun.execution.pool import WorkerPool
from toolrun.execution.pool_config import PoolConfig
from toolrun.execution.pool_manager import PoolManager
from toolrun.execution.preparation import build_environment
from toolrun.execution.streaming import iterate_stream_async
from toolrun.ray.code_bundle import BundledTool, CodeBundle
from toolrun.ray.live_relay import LiveRelay, PollResult
from toolrun.ray.nested_relay import NestedRelay, NestedRelayRegistry, NestedRequests
from toolrun.results import Denial
from toolrun.supervisor.homes import HomeRequest
from toolrun.supervisor.protocol import PendingCall
from toolrun.workspace.interfaces import WORKSPACE_CLOSED_MESSAGE
from toolrun.workspace.provider import LocalSandboxProvider
from toolrun.workspace.sandbox import LocalSandbox
from toolrun_runtimes.base import MAX_REPLICA_LIMIT
from toolrun_runtimes.directories import ensure_private_directory
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME
from toolrun_worker.protocol.messages import Request
from toolrun_worker.protocol.nested_calls import NestedError
from toolrun_worker.serialization import decode_value

_MAX_BUFFERED_WARNINGS = 100


class RemotePoolConfig(Struct, frozen=True):
    """What a node needs to create one pool.

    It contains secrets, so it must not be an argument of the actor's constructor, which Ray stores.
    """

    bundle: CodeBundle
    # Ray does not fetch a reference inside a struct, so a node that has cached the bundle does not download it.
    files_ref: ray.ObjectRef[bytes]
    settings: ExecutorSettings
    encoded_parameters: bytes
    pool_config: PoolConfig
    home_request: HomeRequest
    is_workspace: bool = False
    # The `directory` argument of a workspace.
    workspace_directory: str | None = None


class RemoteToolAddress(Struct, frozen=True):
    """Identifies a tool on a node. The driver assigns `pool_id`, and the names are as in `ToolBinding`."""

    pool_id: int
    name: str
    tool_name: str
    # How many workers the pool may have on this node. It grows as the driver places replicas.
    max_workers: int


class _WarningBuffer(logging.Handler):
    """Keeps the node's latest warnings, such as a loss of state, until a response takes them to the driver."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: deque[str] = deque(maxlen=_MAX_BUFFERED_WARNINGS)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self._messages.append(record.getMessage())

    def take_messages(self) -> list[str]:
        return [self._messages.popleft() for _ in range(len(self._messages))]


class NodeActor:
    """The worker pools and open streams of one executor on one node."""

    def __init__(self, max_workers: int, has_output_callback: bool, has_progress_callback: bool) -> None:
        self._live_relay = LiveRelay(has_output_callback, has_progress_callback)
        self._pool_manager = PoolManager(max_workers, self._live_relay.listener)
        self._pools: dict[int, tuple[WorkerPool, RemotePoolConfig]] = {}
        # By pool ID, and by working directory.
        self._sandboxes: dict[int, LocalSandbox] = {}
        self._sandbox_providers: dict[str, LocalSandboxProvider] = {}
        self._streams: dict[int, tuple[AsyncGenerator[Any], list[Denial]]] = {}
        self._nested_relays = NestedRelayRegistry()
        self._batch_threads = ThreadPoolExecutor(max_workers)
        self._warnings = _WarningBuffer()
        logging.getLogger("toolrun").addHandler(self._warnings)

    async def dispatch_request(self, method_name: str, *arguments: Any) -> tuple[Any, ToolrunError | None, list[str]]:
        """Call another method, and return its value, its error and new warnings. The driver calls only this method."""
        try:
            return await getattr(self, method_name)(*arguments), None, self._warnings.take_messages()
        except ToolrunError as error:
            return None, error, self._warnings.take_messages()

    async def poll_live_request(self, relay_id: int, method_name: str | None = None, *arguments: Any) -> PollResult:
        """Start the method `method_name` if there is one, and return its next output and progress, or its value."""
        coroutine = getattr(self, method_name)(*arguments) if method_name else None
        return await self._live_relay.poll_request(relay_id, coroutine)

    async def cancel_live_request(self, relay_id: int) -> None:
        """Cancel a method that `poll_live_request` has started."""
        self._live_relay.cancel_request(relay_id)

    async def get_version(self) -> str:
        """Return the version of toolrun on this node."""
        return version("toolrun")

    async def ping(self) -> None:
        """Do nothing. The response shows that the node is alive."""

    async def prepare_pool(self, address: RemoteToolAddress, config: RemotePoolConfig) -> frozenset[str]:
        """Create the pool if necessary and start a worker. Return the names of its `async def` tools."""
        if address.pool_id not in self._pools and config.is_workspace:
            sandbox = self._sandboxes[address.pool_id] = self._create_sandbox(config)
            self._pools[address.pool_id] = sandbox.pool, config
        elif address.pool_id not in self._pools:
            tool = _create_bundled_tool(address, config)
            settings = replace(config.settings, cwd=_select_working_directory(config.settings))
            parameters = decode_value(config.encoded_parameters)
            # Only the driver's policy grants access, so the node's stored grants are ignored.
            worker_factory = partial(
                launch_worker, settings, None, tool, settings.policy, parameters, home_request=config.home_request
            )
            pool_config = replace(config.pool_config, max_workers=address.max_workers)
            create_pool = partial(WorkerPool, self._pool_manager, worker_factory, pool_config)
            pool = self._pool_manager.registry.get_or_create_pool(address.pool_id, create_pool)
            self._pools[address.pool_id] = pool, config
        pool, _ = self._pools[address.pool_id]
        lease = WorkerLease(address.tool_name)
        try:
            return (await pool.acquire_worker_async(lease)).handle.async_tool_names
        finally:
            pool.release_worker(lease, wait=False)

    async def build_environment(self, address: RemoteToolAddress, config: RemotePoolConfig) -> None:
        """Install and compile the requirements of a tool, without starting a worker for it."""
        settings, tool = config.settings, _create_bundled_tool(address, config)
        await asyncio.to_thread(build_environment, settings, tool, settings.policy, address.name, self._pool_manager)

    async def run_request(
        self,
        address: RemoteToolAddress,
        request_type: type[Request],
        payload: bytes,
        timeout_seconds: float,
        relay: NestedRelay | None = None,
    ) -> PendingCall:
        """Run one request, and return the completed call in a form that can be pickled."""
        with self._nested_relays.attach_relay(payload, relay) as payload:
            call = await self._create_runner(address).run_request_async(request_type, payload, timeout_seconds)
        return replace(call, events=[], wake_caller=None, receive_nested_request=None)

    async def read_nested_requests(self, relay_id: int) -> NestedRequests:
        """Return the next nested calls and cancellations of a `run_request`."""
        return await self._nested_relays.read_requests(relay_id)

    async def send_nested_reply(self, relay_id: int, call_id: int, value: bytes, error: NestedError | None) -> None:
        """Answer a nested call, unless its code has ended."""
        self._nested_relays.send_reply(relay_id, call_id, value, error)

    async def run_batch(
        self, address: RemoteToolAddress, payloads: list[bytes], timeout_seconds: float, budget_seconds: float
    ) -> tuple[BatchProgress, float]:
        """Run a prefix of `payloads`. Also return the time that this would have taken on a dedicated core."""
        load_factor = _get_load_factor()
        runner = self._create_runner(address)
        sender, started_at = LocalBatchSender(runner, timeout_seconds), monotonic()
        future = self._batch_threads.submit(
            copy_context().run, _run_items, sender, runner.pool, payloads, budget_seconds * load_factor
        )
        try:
            progress = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            sender.cancel_batches()
            raise
        return progress, (monotonic() - started_at) / load_factor

    async def open_stream(
        self, address: RemoteToolAddress, stream_id: int, payload: bytes, timeout_seconds: float
    ) -> tuple[list[Any], list[Denial]]:
        """Open a stream, and return its first item as `read_stream_item` does."""
        denials: list[Denial] = []
        stream = iterate_stream_async(self._create_runner(address), decode_value(payload), timeout_seconds, denials)
        self._streams[stream_id] = stream, denials
        return await self.read_stream_item(stream_id)

    async def read_stream_item(self, stream_id: int) -> tuple[list[Any], list[Denial]]:
        """Return a list with the next item, or an empty list at the end, and all denials so far."""
        stream, denials = self._streams[stream_id]
        try:
            item = await anext(stream)
        except BaseException as error:
            self._streams.pop(stream_id, None)
            if isinstance(error, StopAsyncIteration):
                return [], denials
            raise
        if stream_id not in self._streams:
            await stream.aclose()
        return [item], denials

    async def close_stream(self, stream_id: int) -> None:
        """Close a stream. Ray does not order requests, so `read_stream_item` may be running, and then closes it."""
        stream, _ = self._streams.pop(stream_id, (None, None))
        if isinstance(stream, AsyncGeneratorType) and not stream.ag_running:
            await stream.aclose()

    async def call_sandbox_method(self, address: RemoteToolAddress, method_name: str, *arguments: Any) -> Any:
        """Call a method of a workspace's `LocalSandbox`."""
        if address.pool_id not in self._sandboxes:
            raise ToolrunError(WORKSPACE_CLOSED_MESSAGE)
        return await asyncio.to_thread(getattr(self._sandboxes[address.pool_id], method_name), *arguments)

    async def get_pool_stats(self, pool_id: int) -> tuple[int, int, int]:
        """Return the result of `ToolPool.get_stats`, or zeros if the pool does not exist."""
        return self._pools[pool_id][0].get_stats() if pool_id in self._pools else (0, 0, 0)

    async def stop_pool(self, pool_id: int) -> None:
        """Stop the workers of a pool, and remove it."""
        if pool_id in self._pools:
            pool, _ = self._pools.pop(pool_id)
            sandbox = self._sandboxes.pop(pool_id, None)
            await asyncio.to_thread(sandbox.close if sandbox else pool.stop_workers)
            self._pool_manager.registry.drain_pools({pool})

    async def close(self) -> None:
        """Stop all workers."""
        await asyncio.to_thread(self._pool_manager.close)

    def _create_sandbox(self, config: RemotePoolConfig) -> LocalSandbox:
        settings = replace(config.settings, cwd=_select_working_directory(config.settings))
        if settings.cwd not in self._sandbox_providers:
            self._sandbox_providers[settings.cwd] = LocalSandboxProvider(self._pool_manager, settings, None)
        return self._sandbox_providers[settings.cwd].create_sandbox(settings.policy, config.workspace_directory)

    def _create_runner(self, address: RemoteToolAddress) -> CallRunner:
        if sandbox := self._sandboxes.get(address.pool_id):
            return sandbox.command_runner if address.tool_name == COMMAND_TOOL_NAME else sandbox.runner
        if address.pool_id not in self._pools:
            raise WorkerCrashed(f"`{address.name}` was not run: it was stopped by its caller.", tool=address.name)
        pool, config = self._pools[address.pool_id]
        pool.max_workers = max(pool.max_workers, address.max_workers)
        tool = _create_bundled_tool(address, config)
        return CallRunner(ToolBinding(address.name, tool, tool, config.settings.policy), pool)


def _run_items(
    sender: LocalBatchSender, pool: WorkerPool, payloads: list[bytes], budget_seconds: float
) -> BatchProgress:
    """Run items until one fails or `budget_seconds` have elapsed. The driver sends the remaining items again.

    A worker receives them in small batches, as in a local `map`, so a crash fails only one of those.
    """
    values: list[Any] = []
    errors: list[ToolrunError] = []
    denials: dict[Denial, None] = {}
    deadline = monotonic() + budget_seconds
    while len(values) < len(payloads) and not errors and not sender.is_cancelled and monotonic() < deadline:
        batch_values, errors, batch_denials = sender.send_batch(payloads[len(values) : len(values) + sender.batch_size])
        values += batch_values
        denials.update(dict.fromkeys(batch_denials))
    if errors and sender.is_cancelled:
        pool.requeue_state_loss(errors[0])
    return values, errors, tuple(denials)


def _get_load_factor() -> float:
    """Return the runnable tasks per core. Without this correction, batches would keep shrinking on a busy node."""
    # psutil reports only the load averages, which lag by a minute.
    with open("/proc/loadavg") as file:
        runnable_count = int(file.read().split()[3].partition("/")[0])
    return min(max(1, runnable_count / (os.cpu_count() or 1)), MAX_REPLICA_LIMIT)


def _create_bundled_tool(address: RemoteToolAddress, config: RemotePoolConfig) -> BundledTool:
    return BundledTool(address.tool_name, config.bundle, lambda: ray.get(config.files_ref))


def _select_working_directory(settings: ExecutorSettings) -> str:
    """Return the driver's working directory, or an empty one if it does not exist here and no grant depends on it."""
    cwd, policy = settings.cwd, settings.policy
    granted_paths = [
        os.path.expanduser(path)
        for path in (*policy.get_paths("read"), *policy.get_paths("write"), *policy.get_paths("deny"))
    ]
    if os.path.isdir(cwd) or any(not os.path.isabs(path) or is_under_any(path, [cwd]) for path in granted_paths):
        return cwd
    return str(ensure_private_directory("nowhere"))
