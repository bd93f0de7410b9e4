"""Race conditions between calls and interrupts, garbage collection, forks, blocked event loops and `close`."""

import asyncio
import contextlib
import gc
import itertools
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import Executor, InvalidArguments, LimitExceeded, ToolrunError, WorkerCrashed
from toolrun.supervisor.watchdog import watchdog

pytestmark = pytest.mark.timeout(60)

TOOLS = """
import asyncio, os, subprocess, threading, time
notes = []

def add_note(text: str, seconds: float = 0):
    time.sleep(seconds)
    if text == "crash":
        os._exit(1)
    notes.append(text)
    return notes

def read_notes(crash_on_close: bool = False):
    try:
        yield from [*notes, "the end"]
    finally:
        if crash_on_close:
            os._exit(1)

def echo(value, argv=None):
    if argv:
        subprocess.run(argv)
    return value

async def sleep_async(seconds: float):
    await asyncio.sleep(seconds)
    return seconds

def exhaust_memory_later():
    threading.Timer(0.05, lambda: (b"x" * 90 * 2**20, time.sleep(20))).start()
"""


def get_pool(executor, name):
    return executor._get_tool_handle(name).pool


def wait_for_pending_calls(executor, name, call_count=1):
    workers = get_pool(executor, name).workers
    return wait_until(lambda: sum(worker.handle.pending_call_count for worker in workers) >= call_count)


def run_with_interrupt(action, step):
    """Raise `KeyboardInterrupt` at the `step`-th point where a signal handler can run. Return whether it was reached.

    Those points are the entry of a Python function and the return of a C function.
    """
    steps = itertools.count()

    def raise_at_step(frame, event, function):
        is_in_package = "/toolrun/execution/" in frame.f_code.co_filename
        # From Python 3.15, no handler runs between a C `__enter__` and its `with` block.
        if event == "c_return" and function.__name__ == "__enter__" and sys.version_info >= (3, 15):
            return
        if is_in_package and event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(raise_at_step)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("is_warm", [True, False])
def test_keyboard_interrupt_at_any_step_of_call_leaks_no_worker(create_executor, is_warm):
    executor = create_executor(TOOLS, options={"max_workers": 1})
    existing_workers = watchdog._workers.copy()
    for step in itertools.count():
        executor.add("add_note") if is_warm else executor.remove("add_note")
        if not run_with_interrupt(lambda: executor.run("add_note", {"text": "first"}), step):
            break
        try:
            assert executor.run("add_note", {"text": str(step)})[-1] == str(step)
        except WorkerCrashed as error:
            assert "was lost" in str(error) and error.state_lost
    assert step > 10
    executor.close()
    wait_until(lambda: watchdog._workers <= existing_workers)


def test_completed_call_does_not_time_out_while_event_loop_is_blocked(create_executor):
    executor = create_executor(TOOLS)

    async def main():
        await executor.arun("add_note", {"text": "a"})
        call = asyncio.create_task(executor.arun("add_note", {"text": "b", "seconds": 0.02}, timeout=1))
        await asyncio.sleep(0)
        time.sleep(1.2)
        return await call

    assert asyncio.run(main()) == ["a", "b"]


def test_blocking_call_that_would_deadlock_its_event_loop_raises(create_executor):
    executor = create_executor(TOOLS)

    async def main():
        await executor.arun("add_note", {"text": "a"})
        call = asyncio.create_task(executor.arun("add_note", {"text": "b", "seconds": 0.2}))
        await asyncio.sleep(0)
        with pytest.raises(ToolrunError, match=r"would deadlock.*arun"):
            executor.run("add_note", {"text": "c"})
        return await call

    assert asyncio.run(main()) == ["a", "b"]


def test_blocking_call_is_queued_ahead_of_tasks_of_its_event_loop(create_executor):
    executor = create_executor(TOOLS)

    async def main():
        call = asyncio.create_task(executor.arun("add_note", {"text": "c"}))
        await asyncio.sleep(0)
        executor.run("add_note", {"text": "b"})
        return await call

    with ThreadPoolExecutor() as threads:
        threads.submit(executor.run, "add_note", {"text": "a", "seconds": 0.5})
        assert wait_for_pending_calls(executor, "add_note")
        assert asyncio.run(main()) == ["a", "b", "c"]


@pytest.mark.parametrize("iterator_type", ["stream", "map"])
def test_garbage_collector_can_close_stream_or_map_while_pool_lock_is_held(create_executor, iterator_type):
    executor = create_executor(TOOLS)
    gc.disable()
    try:
        infinite_items = itertools.repeat({"text": "a", "seconds": 0.02})
        cycle = [
            executor.stream("read_notes") if iterator_type == "stream" else executor.map("add_note", infinite_items)
        ]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        with executor._router.backend.registry.lock:
            gc.collect()
    finally:
        gc.enable()
    assert executor.run("add_note", {"text": "b"})[-1] == "b"


def test_waiter_fails_when_stalled_streams_hold_all_workers(create_executor, monkeypatch):
    monkeypatch.setattr("toolrun.execution.pool._STREAM_STALL_SECONDS", 0.1)
    executor = create_executor(TOOLS, workers=2, scope="call")
    streams = [executor.stream("echo", {"value": n}) for n in range(3)]
    assert [next(stream) for stream in streams[:2]] == [0, 1]
    with pytest.raises(LimitExceeded, match="held by streams"):
        next(streams[2])
    assert list(streams[0]) == [] and executor.run("echo", {"value": 3}) == 3


def test_close_stops_importing_worker_and_fails_its_waiters(create_executor):
    argv = build_unique_sleep_argv()
    executor = create_executor(f"import subprocess\nsubprocess.run({argv})\ndef get_one(): return 1")
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(executor.run, "get_one") for _ in range(3)]
        assert wait_until(lambda: find_processes(argv))
        executor.close()
        assert not find_processes(argv)
        assert all(isinstance(call.exception(10), ToolrunError) for call in calls)


def test_close_waits_for_worker_that_is_already_stopping(create_executor):
    source = "import atexit, time\natexit.register(time.sleep, 0.5)\ndef get_one(): return 1\ndef get_two(): return 2"
    executor = create_executor(source, options={"max_workers": 1}, scope="tool")
    executor.add("get_one")
    reaper = psutil.Process(get_pool(executor, "get_one").workers[0].handle.sandbox_report.reaper_pid)
    [evicted_process] = reaper.children()
    with ThreadPoolExecutor() as threads:
        threads.submit(executor.add, "get_two")
        assert wait_until(lambda: not get_pool(executor, "get_one").workers)
        executor.close()
        assert not evicted_process.is_running()


def test_close_and_remove_are_safe_during_every_call_type(create_executor):
    def call_until_closed(executor, call):
        for n in itertools.count():
            try:
                assert call(executor, n) == [n]
            except ToolrunError as error:
                if "is closed" in str(error):
                    return
                assert "stopped by its caller" in str(error) or "is lost" in str(error)

    call_functions = [
        lambda executor, n: [executor.run("echo", {"value": n})],
        lambda executor, n: [asyncio.run(executor.arun("echo", {"value": n}))],
        lambda executor, n: list(executor.map("echo", [{"value": n}])),
        lambda executor, n: list(executor.stream("echo", {"value": n})),
    ]
    for delay_seconds in (0, 0.002, 0.01, 0.03, 0.1):
        executor = create_executor(TOOLS, workers=2)
        with ThreadPoolExecutor(len(call_functions)) as threads:
            callers = [threads.submit(call_until_closed, executor, call) for call in call_functions]
            for stop in (lambda executor: executor.remove("echo"), Executor.close):
                time.sleep(delay_seconds)
                stop(executor)
        assert [caller.result() for caller in callers] == [None] * len(call_functions)
        assert wait_until(lambda manager=executor._router.backend: manager.worker_count == 0)


def test_closing_map_does_not_kill_worker_shared_with_another_call(create_executor):
    executor = create_executor(TOOLS, workers=1)
    with ThreadPoolExecutor() as threads:
        concurrent_call = threads.submit(executor.run, "sleep_async", {"seconds": 1})
        assert wait_for_pending_calls(executor, "sleep_async")
        results = executor.map("sleep_async", [{"seconds": 0}, {"seconds": 0.3}])
        next(results)
        assert wait_for_pending_calls(executor, "sleep_async", call_count=2)
        results.close()
        assert concurrent_call.result() == 1


def test_closing_map_does_not_wait_for_worker_held_by_another_caller(create_executor):
    executor, argv = create_executor(TOOLS, workers=1), build_unique_sleep_argv()
    with ThreadPoolExecutor() as threads:

        def generate_items():
            yield {"value": 1}
            assert wait_until(lambda: executor.stats()["echo"].calls)
            threads.submit(executor.run, "echo", {"value": 0, "argv": argv})
            assert wait_until(lambda: find_processes(argv))
            yield {"value": 2}

        results = executor.map("echo", generate_items())
        assert next(results) == 1 and wait_until(lambda: get_pool(executor, "echo")._waiters)
        results.close()
        assert find_processes(argv)
        executor.close()


def test_unobserved_state_loss_is_reported_by_next_call(create_executor):
    executor = create_executor(TOOLS)
    for _ in executor.stream("read_notes", {"crash_on_close": True}):
        break
    with pytest.raises(WorkerCrashed, match="was lost"):
        executor.run("add_note", {"text": "a"})
    results = executor.map("add_note", [{"text": "b"}, {"text": "crash"}])
    assert next(results) == ["b"] and wait_until(lambda: executor.stats()["add_note"].restarts == 2)
    results.close()
    with pytest.raises(WorkerCrashed, match="was lost"):
        executor.run("add_note", {"text": "c"})
    with pytest.raises(WorkerCrashed, match="was lost"):
        list(executor.map("add_note", [{"text": "crash"}]))
    assert executor.run("add_note", {"text": "d"}) == ["d"]


def test_state_survives_concurrent_resolver_invalidation(create_executor):
    executor = create_executor(TOOLS)

    def invalidate_and_call(name):
        for n in range(150):
            executor.resolver.invalidate()
            executor.run("add_note", {"text": f"{name}{n}"})

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(invalidate_and_call, "abcd"))
    finally:
        sys.setswitchinterval(interval)
    assert len(executor.run("add_note", {"text": "last"})) == 601


def test_forked_child_neither_holds_home_lock_nor_closes_parent_stream(write_file):
    write_file("tools.py", TOOLS + "def save_file(): open(os.path.expanduser('~/saved'), 'a').write('x')")
    program = """if True:
        import os, toolrun
        executor = toolrun.Executor()
        executor.run("save_file")
        executor.run("add_note", {"text": "a"})
        items = executor.stream("read_notes")
        next(items)
        read_fd, write_fd = os.pipe()
        if not os.fork():
            os.close(write_fd)
            items.close()
            os.read(read_fd, 1)
        else:
            print(list(items))
            executor.remove("save_file"), executor.remove("add_note")
            print(executor.run("echo", {"value": 1}))
    """
    process = subprocess.run([sys.executable, "-Wignore", "-c", program], capture_output=True, text=True, timeout=30)
    assert (process.stdout, process.stderr) == ("['the end']\n1\n", "")


def test_thread_start_failure_raises_and_next_call_succeeds(create_executor, monkeypatch):
    def fail_to_start_thread(*arguments, **options):
        raise RuntimeError("can't start new thread")

    executor = create_executor(TOOLS)
    executor.remove("add_note")

    async def main():
        with monkeypatch.context() as patch, pytest.raises(ToolrunError, match="can't start new thread"):
            patch.setattr("_thread.start_new_thread", fail_to_start_thread)
            patch.setattr(threading.Thread, "start", fail_to_start_thread)
            await executor.arun("add_note", {"text": "a"})
        return await executor.arun("add_note", {"text": "b"})

    assert asyncio.run(main()) == ["b"]


def test_worker_lifecycle_is_logged_and_unreported_violation_is_warning(create_executor, caplog):
    def get_worker_records():
        return [(record.levelname, record.message) for record in caplog.records if "worker" in record.message]

    caplog.set_level(logging.INFO, "toolrun")
    executor = create_executor(TOOLS, memory="64MiB", scope="tool")
    executor.run("exhaust_memory_later")
    assert wait_until(lambda: len(get_worker_records()) == 2)
    with contextlib.suppress(ToolrunError):
        executor.run("add_note", {"text": "a", "seconds": 5}, timeout=0.01)
    assert [level for level, _ in get_worker_records()] == ["INFO", "WARNING", "INFO", "INFO"]
    assert (
        "Started a worker for `exhaust_memory_later`" in get_worker_records()[0][1]
        and "memory limit" in get_worker_records()[1][1]
    )


def test_call_does_not_import_logging(write_file):
    write_file("tools.py", "def get_one(): return 1")
    program = "import sys, toolrun\nwith toolrun.Executor() as executor: executor.run('get_one')\n"
    program += "print('logging' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_rejected_parameters_do_not_restart_tool(create_executor):
    executor = create_executor(TOOLS)
    executor.run("add_note", {"text": "a"})
    with pytest.raises(InvalidArguments, match="takes no parameters"):
        executor.add("add_note", {"size": 1})
    assert executor.run("add_note", {"text": "b"}) == ["a", "b"]


def test_tool_error_that_imitates_state_loss_message_is_not_requeued(create_executor):
    executor = create_executor(TOOLS + "def fail(message: str):\n    notes.append(1)\n    raise ValueError(message)")
    with pytest.raises(WorkerCrashed) as caught:
        executor.run("add_note", {"text": "crash"})
    results = executor.map("fail", [{"message": str(caught.value)}] * 2, return_exceptions=True)
    assert not next(results).state_lost
    wait_until(lambda: executor.stats()["fail"].failures == 2)
    results.close()
    assert executor.run("add_note", {"text": "a"}) == [1, 1, "a"]


def test_cancelling_call_whose_response_is_queued_keeps_state(create_executor):
    async def cancel_after_response():
        assert await executor.arun("add_note", {"text": "a"}) == ["a"]
        (worker,) = get_pool(executor, "add_note").workers
        task = asyncio.create_task(executor.arun("add_note", {"text": "b", "seconds": 0.2}))
        await asyncio.sleep(0)
        # While the event loop is blocked, the watchdog reads the response and queues its event.
        wait_until(lambda: worker.handle.request_count == 2 and not worker.handle.pending_call_count)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return await executor.arun("add_note", {"text": "c"})

    executor = create_executor(TOOLS)
    assert asyncio.run(cancel_after_response()) == ["a", "b", "c"]
