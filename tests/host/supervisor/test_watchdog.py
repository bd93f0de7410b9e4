"""The watchdog thread, and the limit checks between calls."""

import os
import signal

import psutil
import pytest

from support.waiting import wait_until
from toolrun import ToolrunError, WorkerCrashed
from toolrun.supervisor.watchdog import watchdog

pytestmark = pytest.mark.timeout(60)

TOOLS = """
import asyncio, signal
buffers = []

async def sleep_async(seconds: float):
    await asyncio.sleep(seconds)

def allocate_on_signal():
    signal.signal(signal.SIGUSR1, lambda *_: buffers.append(b"x" * 90 * 2**20))
"""


def test_watchdog_enforces_timeouts_after_periodic_task_fails(create_executor, monkeypatch):
    task_runs = []
    monkeypatch.setattr(watchdog, "periodic_tasks", [lambda now: task_runs.append(now) or 1 / 0])
    executor = create_executor(TOOLS)
    executor.add("sleep_async")
    assert wait_until(lambda: task_runs)
    with pytest.raises(ToolrunError, match="timeout"):
        executor.run("sleep_async", {"seconds": 5}, timeout=0.05)


def test_measurement_does_not_hide_violation_of_sleeping_worker(create_executor):
    executor = create_executor(TOOLS, memory="64MiB")
    executor.run("allocate_on_signal")
    worker = executor._get_tool_handle("allocate_on_signal").pool.workers[0].handle
    [process] = psutil.Process(worker.sandbox_report.reaper_pid).children()
    os.kill(process.pid, signal.SIGUSR1)
    # Continuous requests take the samples, so no periodic check sees that the worker has run.
    while worker.measure_memory_bytes():
        pass
    wait_until(lambda: not process.is_running())
    with pytest.raises(WorkerCrashed, match="memory limit"):
        executor.run("allocate_on_signal")
