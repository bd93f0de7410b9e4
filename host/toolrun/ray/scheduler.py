"""`NodeScheduler`: selects the node for each request of one tool group, and handles the loss of a node.

Ray cannot report whether a request to a dead actor had started, so such a request is never retried. To minimize those
failures, a node receives only as many requests as it has workers for. The rest wait in the driver, and can go to any
node.

Coroutines and private methods run in the driver's event loop, so they need no lock.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import monotonic
from typing import Any, override

from toolrun.errors import SandboxUnavailable, SetupError, ToolrunError, WorkerCrashed
from toolrun.execution.binding import ToolBinding
from toolrun.execution.interfaces import ToolPool
from toolrun.execution.pool_config import PoolConfig
from toolrun.ray import event_loop
from toolrun.ray.cluster import Cluster, Node, NodeLostError, broadcast_request
from toolrun.ray.nested_relay import DriverRelay
from toolrun.ray.node_actor import RemotePoolConfig, RemoteToolAddress
from toolrun.ray.placement import Placement
from toolrun.supervisor.failures import build_worker_lost_error
from toolrun_runtimes.base import MAX_REPLICA_LIMIT

# For one tool, across all nodes.
_MAX_CLUSTER_WORKERS = 4096
# A node that has not responded for this long is pinged first, so that a call is not sent to one that is already dead.
_PING_AFTER_SECONDS = 0.02
_MAX_NODE_LOSSES = 20
_TARGET_BATCHES_PER_SECOND = 500
_MIN_BATCH_SECONDS, _MAX_BATCH_SECONDS = 0.1, 2.0

_pool_ids = itertools.count()


class NodeScheduler(ToolPool):
    """A `ToolPool` whose workers are in a `WorkerPool` on each node that it uses."""

    def __init__(
        self,
        cluster: Cluster,
        get_pool_config: Callable[[], RemotePoolConfig],
        config: PoolConfig,
        placement: Placement,
    ) -> None:
        self.max_workers = _MAX_CLUSTER_WORKERS if config.has_automatic_replicas else config.max_workers
        self.state_names = config.state_names
        self.is_draining = False
        self.workers = ()
        self._cluster = cluster
        self._get_pool_config = get_pool_config
        self._placement = placement
        self._is_split = config.split_key is not None
        # A pinned pool assigns each of its `max_workers` replicas to a node when a call first needs it.
        self._is_pinned = not config.has_automatic_replicas
        self._replica_counts: Counter[Node] = Counter()
        self._pool_id = next(_pool_ids)
        # The nodes that have been sent `prepare_pool`, and those that have completed it.
        self._contacted_nodes: set[Node] = set()
        self._prepared_nodes: set[Node] = set()
        self._async_tool_names: frozenset[str] = frozenset()
        # For each node, the number of requests in flight by tool name.
        self._in_flight_counts: defaultdict[Node, Counter[str]] = defaultdict(Counter)
        self._caller_count = 0
        self._node_loss_count = 0
        self._has_unreported_state_loss = False

    @property
    @override
    def is_running(self) -> bool:
        return bool(self._prepared_nodes)

    @property
    @override
    def is_busy(self) -> bool:
        return bool(self._caller_count)

    @property
    def target_batch_seconds(self) -> float:
        """The target duration of a `map` batch. It grows with the cluster, as each batch costs the driver 1 ms."""
        cpu_count = self.max_workers if self._is_pinned else sum(node.cpu_count for node in self._cluster.ready_nodes)
        return min(max(_MIN_BATCH_SECONDS, cpu_count / _TARGET_BATCHES_PER_SECOND), _MAX_BATCH_SECONDS)

    def get_concurrency(self, has_fast_items: bool) -> int:
        """Return how many batches keep the nodes busy. Fast items are assumed to be CPU-bound."""
        if self._is_pinned:
            return self.max_workers
        nodes = self._cluster.ready_nodes
        capacity = sum(node.cpu_count if has_fast_items else self._get_worker_limit(node) for node in nodes)
        return max(1, min(capacity, self.max_workers))

    @asynccontextmanager
    async def acquire_node(self, name: str, tool_name: str) -> AsyncIterator[tuple[Node, RemoteToolAddress]]:
        """Reserve capacity for one request on a prepared node. Yield the node and the tool's address on it."""
        self._caller_count += 1
        try:
            loss_count = 0
            while loss_count < _MAX_NODE_LOSSES:
                node = await self._reserve_node(name, tool_name)
                try:
                    address = RemoteToolAddress(self._pool_id, name, tool_name, self._get_worker_limit(node))
                    if await self._ensure_node_ready(node, address):
                        with self.report_node_loss(node, name):
                            yield node, address
                        return
                finally:
                    self._in_flight_counts[node][tool_name] -= 1
                    self._cluster.notify_change()
                loss_count += node.startup_error is None
            raise WorkerCrashed(f"{loss_count} nodes died before they could receive the call of `{name}`.", tool=name)
        finally:
            self._caller_count -= 1
            await self._stop_if_drained()

    async def send_request(
        self, binding: ToolBinding, method_name: str, *arguments: Any, relay: DriverRelay | None = None
    ) -> Any:
        """Call a `NodeActor` method on the best node, with the tool's address as its first argument."""
        async with self.acquire_node(binding.name, binding.tool_name) as (node, address):
            if relay:
                return await relay.send_request(node, method_name, address, *arguments)
            return await node.send_request(method_name, address, *arguments)

    async def send_unqueued_request(self, binding: ToolBinding, method_name: str, *arguments: Any) -> Any:
        """Like `send_request` for a pool with one replica, but without waiting for the call that occupies it."""
        while self._caller_count and not self._prepared_nodes:
            await self._cluster.wait_for_change()
        node = next((node for node in self._prepared_nodes if not node.is_lost), None)
        if node is None:
            return await self.send_request(binding, method_name, *arguments)
        with self.report_node_loss(node, binding.name):
            address = RemoteToolAddress(self._pool_id, binding.name, binding.tool_name, 1)
            return await node.send_request(method_name, address, *arguments)

    @contextmanager
    def report_node_loss(self, node: Node, name: str) -> Iterator[None]:
        """Convert `NodeLostError` to `WorkerCrashed`, for a request that may have started and must not be retried."""
        try:
            yield
        except NodeLostError:
            self._remove_lost_node(node)
            message = f"`{name}` did not respond, and may have run: the node {node.name} was lost."
            raise build_worker_lost_error(message, name, self.state_names) from None

    @override
    def prestart_worker(self, tool_name: str) -> None:
        async def prepare_any_node() -> None:
            async with self.acquire_node(tool_name, tool_name) as (node, address):
                await self._prepare_node(node, address)

        event_loop.run_coroutine(prepare_any_node())

    def build_environments(self, binding: ToolBinding) -> None:
        """Build the tool's environment on every node that can run tools, and block until that is done."""
        config, address = self._get_pool_config(), RemoteToolAddress(self._pool_id, binding.name, binding.tool_name, 0)

        async def build_on_node(node: Node) -> None:
            try:
                await node.send_request("build_environment", address, config)
            except NodeLostError:
                message = f"`{binding.name}` cannot be prepared: the node {node.name} was lost. Try again."
                raise SetupError(message, tool=binding.name) from None

        async def build_on_all_nodes() -> None:
            while not (nodes := self._cluster.get_available_nodes()) or self._cluster.has_starting_nodes:
                await self._cluster.wait_for_change()
            for error in await asyncio.gather(*map(build_on_node, nodes), return_exceptions=True):
                if error:
                    raise error

        event_loop.run_coroutine(build_on_all_nodes())

    @override
    def get_stats(self) -> tuple[int, int, int]:
        request = broadcast_request(self._contacted_nodes.copy(), "get_pool_stats", self._pool_id)
        node_stats = event_loop.run_coroutine(request)
        restart_count, worker_count, memory_bytes = map(sum, zip((0, 0, 0), *node_stats, strict=True))
        return restart_count + self._node_loss_count, worker_count, memory_bytes

    @override
    def suspend_loop_leases(self) -> None:
        """Do nothing, because requests run in the driver's own event loop."""

    @override
    def requeue_state_loss(self, error: ToolrunError) -> None:
        if error.state_lost:
            self._has_unreported_state_loss = True

    @override
    def stop_workers(self) -> None:
        event_loop.run_coroutine(self._stop_node_pools())

    @override
    def drain_workers(self) -> None:
        self.is_draining = True
        event_loop.submit_coroutine(self._stop_if_drained())

    async def _stop_if_drained(self) -> None:
        if self.is_draining and not self._caller_count:
            await self._stop_node_pools()

    async def _stop_node_pools(self) -> None:
        """Later calls use a new pool ID, so they cannot reach a pool that is being stopped."""
        pool_id, nodes = self._pool_id, self._contacted_nodes
        self._pool_id, self._replica_counts = next(_pool_ids), Counter()
        self._contacted_nodes, self._prepared_nodes = set(), set()
        self._has_unreported_state_loss = False
        await broadcast_request(nodes, "stop_pool", pool_id)

    async def _reserve_node(self, name: str, tool_name: str) -> Node:
        async with self._placement.queue_lock:
            while not (node := self._select_node(name)):
                await self._cluster.wait_for_change()
            self._in_flight_counts[node][tool_name] += 1
            self._placement.turn_holder = self
            return node

    def _select_node(self, name: str) -> Node | None:
        """Return the node for the next request, or None if it must wait. Raise an unreported state loss."""
        nodes, turn_holder = self._cluster.get_available_nodes(), self._placement.turn_holder
        if self._has_unreported_state_loss:
            self._has_unreported_state_loss = False
            message = f"`{name}` lost its worker in a `map` whose iterator was closed."
            raise build_worker_lost_error(message, name, self.state_names)
        if turn_holder and turn_holder is not self and any(map(Counter.total, turn_holder._in_flight_counts.values())):
            return None
        if self._is_pinned:
            self._report_lost_replicas(name)
            has_idle_replica = any(
                self._in_flight_counts[node].total() < count for node, count in self._replica_counts.items()
            )
            if not has_idle_replica and self._replica_counts.total() < self.max_workers:
                return self._place_replica(nodes)
            nodes = list(self._replica_counts)
        free_nodes = [node for node in nodes if not node.is_lost and self._has_capacity(node)]
        return min(free_nodes, key=self._compute_request_cost, default=None)

    def _report_lost_replicas(self, name: str) -> None:
        """If calls are in flight on a lost node, they report its loss."""
        for node in list(self._replica_counts):
            is_unreported = node.is_lost and not self._in_flight_counts[node].total()
            if is_unreported and self._remove_lost_node(node) and self.state_names:
                message = f"Since the last call of `{name}`, the node {node.name} was lost."
                raise build_worker_lost_error(message, name, self.state_names)

    def _place_replica(self, nodes: list[Node]) -> Node | None:
        """Prefer the node with the fewest replicas of this pool per CPU, then with the fewest of all pools."""
        node = self._placement.home_node
        if node is None or node.is_lost:
            node = min(
                nodes, key=lambda node: (self._replica_counts[node] / node.cpu_count, node.replica_count), default=None
            )
            # A replica never moves, so a second one on a node waits for the nodes that are about to be ready.
            if node is None or (self._replica_counts[node] and self._cluster.has_starting_nodes):
                return None
            self._placement.home_node = node if self._is_split else None
        self._replica_counts[node] += 1
        node.replica_count += 1
        return node

    def _compute_request_cost(self, node: Node) -> tuple[float, ...]:
        """Prefer the lowest load per replica, or else per CPU and then a prepared node."""
        if self._is_pinned:
            # Equal loads select the oldest replica, so sequential calls see the same state.
            return (self._in_flight_counts[node].total() / self._replica_counts[node],)
        load = self._in_flight_counts[node].total() / node.cpu_count
        return load, node not in self._prepared_nodes, node.replica_count

    def _has_capacity(self, node: Node) -> bool:
        """Calls of an `async def` tool share a worker, so only synchronous calls count."""
        counts = self._in_flight_counts[node]
        sync_count = sum(count for tool_name, count in counts.items() if tool_name not in self._async_tool_names)
        return sync_count < self._get_worker_limit(node)

    def _get_worker_limit(self, node: Node) -> int:
        return self._replica_counts[node] if self._is_pinned else max(MAX_REPLICA_LIMIT, node.cpu_count)

    async def _ensure_node_ready(self, node: Node, address: RemoteToolAddress) -> bool:
        """Return False if the node has failed. The call has not started, so another node can run it."""
        try:
            if node not in self._prepared_nodes:
                await self._prepare_node(node, address)
            elif monotonic() > node.last_response_at + _PING_AFTER_SECONDS:
                await node.send_request("ping")
        except SandboxUnavailable as error:
            node.kill_actor(error)
        except NodeLostError:
            pass
        return not node.is_lost

    async def _prepare_node(self, node: Node, address: RemoteToolAddress) -> None:
        """The pool may be stopped during either `await`, which changes `_pool_id`."""
        config = await asyncio.to_thread(self._get_pool_config)
        if address.pool_id == self._pool_id:
            self._contacted_nodes.add(node)
            self._async_tool_names = await node.send_request("prepare_pool", address, config)
        if address.pool_id == self._pool_id:
            self._prepared_nodes.add(node)
            self._cluster.notify_change()

    def _remove_lost_node(self, node: Node) -> bool:
        """Return whether the tool was running on `node`."""
        was_running = node in self._prepared_nodes
        self._node_loss_count += was_running
        self._prepared_nodes.discard(node)
        self._replica_counts.pop(node, None)
        return was_running
