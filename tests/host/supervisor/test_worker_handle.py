"""The states of a `WorkerHandle`, and the thread on which it dispatches events."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolrun.supervisor.protocol import CallSucceeded
from toolrun.supervisor.transport import WorkerUnavailableError
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER, WorkerState
from toolrun_worker.protocol.messages import CallRequest

TOOLS = """
import asyncio

async def echo(value):
    await asyncio.sleep(0.001)
    return value
"""


@pytest.fixture
def executor(create_executor):
    return create_executor(TOOLS, workers=1)


@pytest.fixture
def worker(executor):
    executor.add("echo")
    return executor._get_tool_handle("echo").pool.workers[0].handle


def test_killed_worker_passes_through_each_state(worker):
    assert (worker.state, worker.kill_reason, worker.accepts_calls) == (WorkerState.RUNNING, None, True)
    # The lock keeps the watchdog from advancing the state.
    with worker._lock:
        worker.kill(STOPPED_BY_CALLER)
        assert (worker.state, worker.accepts_calls) == (WorkerState.STOPPING, False)
        with pytest.raises(WorkerUnavailableError):
            worker.send_request(CallRequest, "echo", b"\x80", 1)
        worker.wait_for_exit()
        assert (worker.state, worker.kill_reason) == (WorkerState.EXITED, STOPPED_BY_CALLER)
    worker.close()
    assert worker.state is WorkerState.CLOSED


def test_caller_thread_dispatches_its_events_without_transport_lock(executor, worker, monkeypatch):
    original_dispatch, dispatches = CallSucceeded.dispatch, []

    def record_dispatch(event):
        dispatches.append((event.value == threading.get_ident(), worker._transport.lock._is_owned()))
        original_dispatch(event)

    monkeypatch.setattr(CallSucceeded, "dispatch", record_dispatch)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: executor.run("echo", {"value": threading.get_ident()}), range(100)))
    assert dispatches == [(True, False)] * 100
