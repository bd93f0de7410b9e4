"""`ExecutionBackend`, and the process-wide handlers that close backends at exit and reset them after a fork."""

import atexit
import os
from collections.abc import Mapping
from typing import Any, Protocol

from toolrun.execution.binding import ToolBinding
from toolrun.execution.interfaces import ToolHandle, ToolPool
from toolrun.execution.launcher import ExecutorSettings
from toolrun.execution.pool_registry import PoolRegistry
from toolrun.supervisor import fork_server_client
from toolrun.supervisor.watchdog import watchdog

# A backend adds itself when it is created, and removes itself when it is closed.
open_backends: set[ExecutionBackend[Any]] = set()


class ExecutionBackend[PoolT: ToolPool](Protocol):
    """Creates and owns the pools of one executor, either on this machine or on a cluster."""

    registry: PoolRegistry[PoolT]
    # The directory of the stored grants. None if the backend does not apply them.
    config_directory: str | None = None

    @property
    def has_capacity(self) -> bool:
        """Whether another worker can start without evicting one."""
        return True

    def prestart_fork_server(self) -> None:
        """Start the fork server for the host's interpreter, if this backend runs workers on this machine."""
        return

    def create_pool(
        self,
        binding: ToolBinding,
        settings: ExecutorSettings,
        parameters: Mapping[str, Any] | None,
        state_names: tuple[str, ...],
    ) -> PoolT:
        """Return a new pool for the tool group and policy of `binding`. Starts no worker."""

    def create_handle(self, binding: ToolBinding, pool: PoolT) -> ToolHandle:
        """Return a handle that runs the tool of `binding` in `pool`."""

    def run_maintenance(self, now: float) -> None:
        """Release unused resources, and close the backend if its executor has been garbage-collected."""

    def close(self, wait: bool = True) -> None:
        """Stop all workers and reject further calls. With `wait`, block until the workers have exited."""

    def reset_after_fork(self) -> None:
        """Forget the parent's workers and locks, in the child process after a fork."""


def _run_maintenance(now: float) -> None:
    for backend in open_backends.copy():
        backend.run_maintenance(now)


def _close_backends() -> None:
    for backend in open_backends.copy():
        backend.close()
    fork_server_client.stop_fork_servers()


def _reset_after_fork() -> None:
    """The parent keeps its workers. The child starts its own on demand."""
    watchdog.reset_after_fork()
    fork_server_client.reset_after_fork()
    for backend in open_backends:
        backend.reset_after_fork()


watchdog.periodic_tasks.append(_run_maintenance)
atexit.register(_close_backends)
os.register_at_fork(after_in_child=_reset_after_fork)
