"""The monitor process: its failure, and deadlines that change or that the host delays."""

import math
import time
from contextlib import suppress

import psutil
import pytest

from support.waiting import wait_until
from toolrun import WorkerCrashed
from toolrun.supervisor.fork_server_client import stop_fork_servers
from toolrun.supervisor.request_writer import RequestWriter
from toolrun_worker.protocol.messages import CallRequest
from toolrun_worker.serialization import encode_value

pytestmark = pytest.mark.timeout(60)

TOOLS = """
import time
notes = []

def count_characters(text: str = ""):
    notes.append(1)
    return len(text)

def sleep_for(seconds: float):
    time.sleep(seconds)
"""


def get_worker(executor, name):
    executor.add(name)
    return executor._get_tool_handle(name).pool.workers[0].handle


def get_worker_process(worker):
    return psutil.Process(worker.sandbox_report.reaper_pid).children()[0]


def test_workers_exit_with_monitor_and_new_worker_gets_new_monitor(create_executor):
    stop_fork_servers()
    executor = create_executor(TOOLS)
    worker = get_worker(executor, "count_characters")
    executor.run("count_characters")
    process = get_worker_process(worker)
    [monitor] = [child for child in process.parent().parent().children() if child.pid != process.ppid()]
    monitor.kill()
    wait_until(lambda: not process.is_running())
    with pytest.raises(WorkerCrashed, match="the monitor process exited"):
        executor.run("count_characters")
    assert get_worker(executor, "count_characters").measure_memory_bytes() > 0


def test_moved_deadline_suspends_and_resumes_worker(create_executor):
    worker = get_worker(create_executor(TOOLS), "sleep_for")
    process = get_worker_process(worker)
    # The lock keeps the watchdog from killing the worker.
    with worker._lock:
        call = worker.send_request(CallRequest, "sleep_for", encode_value({"seconds": 0}), 30)
        worker.set_deadline(call, time.monotonic())
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        worker.set_deadline(call, math.inf)
    wait_until(lambda: process.status() != psutil.STATUS_STOPPED)
    worker.wait_for_response(call)
    assert not call.is_aborted


def test_worker_that_keeps_running_after_deadline_is_killed_without_watchdog(create_executor):
    worker = get_worker(create_executor(TOOLS), "sleep_for")
    process = get_worker_process(worker)

    def resume_until_exit():
        with suppress(psutil.NoSuchProcess):
            process.resume()
        return not process.is_running()

    with worker._lock:
        call = worker.send_request(CallRequest, "sleep_for", encode_value({"seconds": 20}), 0.01)
        wait_until(resume_until_exit)
        worker.wait_for_response(call)
    assert worker.kill_reason.violation.limit == "timeout"


@pytest.mark.parametrize(
    ("text_length", "method_name"), [(1, "write_frame"), (3_000_000, "write_unsent_buffers")], ids=["before", "during"]
)
def test_stall_of_request_does_not_count_against_timeout(create_executor, monkeypatch, text_length, method_name):
    executor = create_executor(TOOLS)
    process = get_worker_process(get_worker(executor, "count_characters"))
    original_method, write_indexes = getattr(RequestWriter, method_name), iter(range(10_000))

    def write_after_stall(writer, *arguments):
        # The caller holds the transport lock, which also blocks the watchdog.
        if next(write_indexes) == 0:
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        return original_method(writer, *arguments)

    monkeypatch.setattr(RequestWriter, method_name, write_after_stall)
    assert executor.run("count_characters", {"text": "x" * text_length}, timeout=1.5) == text_length
