"""Tracks the nodes of a cluster. Each executor has one actor on every node that has CPUs.

Ray reports which nodes exist and when one dies. Unless a docstring says otherwise, everything in this module runs in
the driver's event loop.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from importlib.metadata import version
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from toolrun.errors import InvalidPolicy, SandboxUnavailable, SetupError, ToolrunError
from toolrun.execution.pool_registry import EXECUTOR_CLOSED_MESSAGE
from toolrun.ray import event_loop
from toolrun.ray.live_relay import relay_request
from toolrun.ray.node_actor import NodeActor
from toolrun.supervisor.live_output import CallListener
from toolrun_runtimes.formatting import log_warning

_REFRESH_INTERVAL_SECONDS = 1.0
_STARTUP_RETRY_SECONDS = 60.0
_ACTOR_START_TIMEOUT_SECONDS = 120.0
_BROADCAST_TIMEOUT_SECONDS = 10.0
# Effectively unlimited, because the driver bounds the requests in flight.
_MAX_ACTOR_CONCURRENCY = 1_000_000

# An actor reserves no CPU, which Ray would hold for the executor's lifetime. Ray must never retry a request.
_RemoteNodeActor: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(NodeActor)


class NodeLostError(Exception):
    """The node will not respond. It may have executed the request."""


class Node:
    """The driver's handle to the actor on one node.

    Attributes:
        is_ready: Whether the actor has passed the version check and has not been lost since.
        startup_error: Why the node cannot run tools, if it cannot.
        replica_count: How many replicas of pools with a fixed worker count have been placed on this node.
    """

    def __init__(self, node_info: dict[str, Any], max_workers: int, listener: CallListener | None) -> None:
        self._listener = listener
        self.name = f"{node_info['NodeName']} ({node_info['NodeID'][:8]})"
        self.cpu_count = int(node_info["Resources"]["CPU"])
        self.is_ready = False
        self.is_lost = False
        self.startup_error: ToolrunError | None = None
        self.last_response_at = monotonic()
        self.replica_count = 0
        strategy = NodeAffinitySchedulingStrategy(node_info["NodeID"], soft=False)
        actor_class = _RemoteNodeActor.options(scheduling_strategy=strategy, max_concurrency=_MAX_ACTOR_CONCURRENCY)
        self._actor = actor_class.remote(
            max_workers, bool(listener and listener.on_output), bool(listener and listener.on_progress)
        )

    async def send_request(self, method_name: str, *arguments: Any) -> Any:
        """Call a method of the `NodeActor`, and return its value or raise its error.

        Raises:
            NodeLostError: The actor has died or is unreachable.
        """
        if self._listener:
            return await relay_request(self._call_actor, self._listener, method_name, *arguments)
        return await self._call_actor(method_name, *arguments)

    async def _call_actor(self, method_name: str, *arguments: Any) -> Any:
        if self.is_lost or not ray.is_initialized():
            self.kill_actor()
            raise NodeLostError
        response_ref = self._actor.dispatch_request.remote(method_name, *arguments)
        try:
            value, error, warnings = await response_ref
        except asyncio.CancelledError:
            if ray.is_initialized():
                ray.cancel(response_ref)
            raise
        except RayTaskError:
            raise
        except RayError as ray_error:
            self.kill_actor()
            raise NodeLostError(str(ray_error)) from None
        self.last_response_at = monotonic()
        for warning in warnings:
            log_warning(f"On the node {self.name}: {warning}")
        if isinstance(error, InvalidPolicy | SetupError | SandboxUnavailable):
            error.args = (f"On the node {self.name}: {error}",)
        if error:
            raise error
        return value

    def kill_actor(self, startup_error: ToolrunError | None = None) -> None:
        """Mark the node as lost. Also kill its actor, which may be only unreachable and still have workers."""
        if not self.is_lost and ray.is_initialized():
            ray.kill(self._actor)
        self.is_ready, self.is_lost, self.startup_error = False, True, startup_error or self.startup_error


async def broadcast_request(nodes: Iterable[Node], method_name: str, *arguments: Any) -> list[Any]:
    """Send a request to all `nodes`, and return the values from those that respond in time."""

    async def send_to_node(node: Node) -> list[Any]:
        with suppress(NodeLostError, TimeoutError):
            return [await asyncio.wait_for(node.send_request(method_name, *arguments), _BROADCAST_TIMEOUT_SECONDS)]
        return []

    return [value for values in await asyncio.gather(*map(send_to_node, nodes)) for value in values]


class Cluster:
    """The nodes that one executor uses. Actors are created on first use, and for each node that joins later."""

    def __init__(self, max_workers_per_node: int, listener: CallListener | None) -> None:
        self._listener = listener
        self._max_workers_per_node = max_workers_per_node
        self._is_closed = False
        # The key is Ray's node ID.
        self._nodes: dict[str, Node] = {}
        self._handshake_tasks: dict[Node, asyncio.Task[None]] = {}
        self._refreshed_at = -_REFRESH_INTERVAL_SECONDS
        self._change_event = asyncio.Event()

    @property
    def ready_nodes(self) -> list[Node]:
        """The nodes that are known to accept requests. May be read from any thread."""
        return [node for node in self._nodes.copy().values() if node.is_ready]

    @property
    def has_starting_nodes(self) -> bool:
        """Whether the actor of some node has not completed its handshake."""
        return bool(self._handshake_tasks)

    def get_available_nodes(self) -> list[Node]:
        """Refresh the membership if it is due, and return `ready_nodes`. Raise if no node is ready or starting."""
        # If it is not initialized, `ray.nodes` would start a new local cluster.
        if self._is_closed or not ray.is_initialized():
            raise ToolrunError(EXECUTOR_CLOSED_MESSAGE)
        if not (ready_nodes := self.ready_nodes) or monotonic() > self._refreshed_at + _REFRESH_INTERVAL_SECONDS:
            self._refresh_nodes()
            ready_nodes = self.ready_nodes
        if not ready_nodes and not self._handshake_tasks:
            error = next((node.startup_error for node in self._nodes.values() if node.startup_error), None)
            raise copy(error) or SetupError("The Ray cluster has no node with a CPU. Add one with `ray start`.")
        return ready_nodes

    async def wait_for_change(self) -> None:
        """Wait until `notify_change` is called or a membership refresh is due."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH_INTERVAL_SECONDS):
                await self._change_event.wait()

    def notify_change(self) -> None:
        """Wake the tasks in `wait_for_change`, because a node may have free capacity."""
        self._change_event.set()
        self._change_event.clear()

    def close(self, wait: bool) -> None:
        """Stop all workers and actors. May be called from any thread, but in the event loop only without `wait`."""
        self._is_closed = True
        (event_loop.run_coroutine if wait else event_loop.submit_coroutine)(self._stop_actors())

    def _refresh_nodes(self) -> None:
        self._refreshed_at = now = monotonic()
        node_infos = ray.nodes()  # type: ignore[no-untyped-call]
        live_nodes = {info["NodeID"]: info for info in node_infos if info["Alive"] and info["Resources"].get("CPU")}
        for node_id in self._nodes.keys() - live_nodes.keys():
            self._nodes.pop(node_id).kill_actor()
        for node_id, node_info in live_nodes.items():
            node = self._nodes.get(node_id)
            is_backing_off = node and node.startup_error and now <= node.last_response_at + _STARTUP_RETRY_SECONDS
            if not node or (node.is_lost and not is_backing_off):
                node = self._nodes[node_id] = Node(node_info, self._max_workers_per_node, self._listener)
                self._handshake_tasks[node] = asyncio.create_task(self._run_handshake(node))

    async def _run_handshake(self, node: Node) -> None:
        try:
            node_version = await asyncio.wait_for(node.send_request("get_version"), _ACTOR_START_TIMEOUT_SECONDS)
            driver_version = version("toolrun")
            if node_version != driver_version:
                raise NodeLostError(f"it has version {node_version}, and the driver has {driver_version}")
            node.is_ready = not node.is_lost
        except Exception as error:
            suggestion = "Each node needs the driver's version of toolrun, in the environment that runs Ray."
            reason = str(error) or "it did not respond"
            node.kill_actor(SetupError(f"toolrun did not start on the node {node.name}: {reason}\n{suggestion}"))
        finally:
            del self._handshake_tasks[node]
            self.notify_change()

    async def _stop_actors(self) -> None:
        await broadcast_request(self.ready_nodes, "close")
        for node in self._nodes.values():
            node.kill_actor()
