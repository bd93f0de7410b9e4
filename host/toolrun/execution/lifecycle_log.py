"""Logs the start and exit of each worker to the `toolrun` logger."""

from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun_runtimes.formatting import log_info, log_warning


def log_worker_lifecycle(tool_name: str, worker: WorkerHandle, startup_seconds: float) -> None:
    """Log that `worker` has loaded its tool, and log its exit when it is closed."""
    log_info(f"Started a worker for `{tool_name}` in {startup_seconds:.3f} s.")
    worker.close_callbacks.append(lambda: _log_worker_exit(tool_name, worker))


def _log_worker_exit(tool_name: str, worker: WorkerHandle) -> None:
    """A limit violation that no caller has received as an error is a warning."""
    message = f"A worker of `{tool_name}` {worker.describe_exit()}"
    if worker.kill_reason and worker.kill_reason.violation and not worker.is_exit_reported:
        log_warning(message)
    else:
        log_info(message)
