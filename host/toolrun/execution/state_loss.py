"""`StateLossReporter`: reports that a stateful worker stopped while no call was running in it.

After a crash or an exceeded limit, the next call fails. If the host stopped the worker, because a call was cancelled,
a granted path was replaced or `max_workers` was reached, only a tool that visibly uses state fails. Any other tool
runs in a new worker, and the loss is logged.
"""

from toolrun.execution.pool_config import PoolConfig
from toolrun.supervisor.failures import build_worker_lost_error
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import KillCause
from toolrun_runtimes.formatting import log_warning

_EVICTION_DESCRIPTION = "was stopped because another tool needed a worker and `max_workers` was reached."


class StateLossReporter:
    """The last state loss of one pool. The registry lock guards it.

    Attributes:
        is_pending: Whether a call must invoke `report_loss` before it runs.
    """

    def __init__(self, config: PoolConfig) -> None:
        self.is_pending = False
        self._config = config
        self._worker: WorkerHandle | None = None
        self._was_evicted = False
        self._is_logged = False

    def record_loss(self, worker: WorkerHandle, was_evicted: bool = False) -> None:
        """Take note that `worker` has left the pool. This does nothing in a stateless pool."""
        if self._config.state_names:
            self._worker, self._was_evicted, self._is_logged, self.is_pending = worker, was_evicted, False, True

    def requeue_loss(self) -> None:
        """Report the last loss again, because the error that reported it reached no caller."""
        if self._worker:
            self._worker.is_exit_reported, self.is_pending = False, True

    def report_loss(self, tool_name: str) -> None:
        """Raise `WorkerCrashed` or log a warning, unless a caller has already received an error for the loss."""
        worker, config = self._worker, self._config
        if worker is None or worker.is_exit_reported:
            self.is_pending = False
        elif not self._is_stopped_by_host(worker) or tool_name in config.get_state_users():
            worker.is_exit_reported, self.is_pending = True, False
            raise build_worker_lost_error(self._describe_loss(worker, tool_name), tool_name, config.state_names)
        elif not self._is_logged:
            self._is_logged, self.is_pending = True, bool(config.get_state_users())
            log_warning(
                f"{self._describe_loss(worker, tool_name)} Its state ({', '.join(config.state_names)}) was lost, and "
                "this call runs in a new worker."
            )

    def _is_stopped_by_host(self, worker: WorkerHandle) -> bool:
        is_cancelled = worker.kill_reason and worker.kill_reason.cause is KillCause.CALLER_REQUEST
        return bool(self._was_evicted or worker.replaced_path or is_cancelled)

    def _describe_loss(self, worker: WorkerHandle, tool_name: str) -> str:
        description = _EVICTION_DESCRIPTION if self._was_evicted else worker.describe_exit()
        return f"Since the last call, the worker of `{tool_name}` {description}"
