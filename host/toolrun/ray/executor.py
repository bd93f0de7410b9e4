"""`RayExecutor`: an `Executor` that uses a `RayBackend` in place of local worker pools."""

from collections.abc import Iterable
from typing import Any, cast, override

from toolrun.execution.interfaces import ToolHandle
from toolrun.execution.router import ToolRouter
from toolrun.executor import Executor
from toolrun.ray.backend import RayBackend
from toolrun.ray.connection import connect_to_cluster
from toolrun.ray.scheduler import NodeScheduler
from toolrun.ray.workspaces import RemoteSandboxProvider
from toolrun.supervisor.live_output import CallListener
from toolrun_runtimes.file_io import StrPath


class RayExecutor(Executor):
    """An `Executor` whose workers run on the nodes of a Ray cluster.

    A tool with `network=True` or `isolate=False` raises `InvalidPolicy`, because it could connect to Ray's ports.

    Args:
        tools: As for `Executor`.
        address: The `HOST:PORT` of the head node. The default is the cluster that this process has joined, then the
            one in `RAY_ADDRESS`, then the one that runs on this machine.
        **options: The keyword arguments of `Executor`. `max_workers` applies to each node.

    Raises:
        SetupError: The cluster is unreachable, or this process has already joined a different one.
    """

    def __init__(
        self, tools: StrPath | Iterable[StrPath] | None = None, *, address: str | None = None, **options: Any
    ) -> None:
        self._address = address
        super().__init__(tools, **options)

    @override
    def _create_backend(self, max_workers: int, listener: CallListener | None) -> RayBackend:
        connect_to_cluster(self._address)
        return RayBackend(max_workers, listener)

    @override
    def _create_sandbox_provider(self, router: ToolRouter) -> RemoteSandboxProvider:
        return RemoteSandboxProvider(cast(RayBackend, router.backend), router.settings)

    @override
    def _build_environment(self, handle: ToolHandle) -> None:
        cast(NodeScheduler, handle.pool).build_environments(handle.binding)
