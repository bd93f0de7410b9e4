"""Concurrent calls in a `WorkerPool`. Tests prove concurrency with barriers, never with elapsed time."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun.execution.lease import WorkerLease
from toolrun.supervisor import async_wait

TOOLS = Path(__file__).with_name("sample_tools.py").read_text()


def test_synchronous_tool_runs_concurrently_from_threads_and_tasks(create_executor):
    executor = create_executor(TOOLS, timeout=20, workers=8)
    with ThreadPoolExecutor(3) as threads:
        assert list(
            threads.map(lambda name: executor.run("wait_at_barrier", {"name": name, "count": 3}), "abc")
        ) == list("abc")

    async def main():
        return await asyncio.gather(*(executor.arun("wait_at_barrier", {"name": name, "count": 8}) for name in "defgh"))

    assert asyncio.run(main()) == list("defgh")
    assert executor.stats()["wait_at_barrier"].workers == 5


def test_single_async_call_starts_one_worker(create_executor):
    executor = create_executor(TOOLS)
    asyncio.run(executor.arun("wait_at_barrier", {"name": "a", "count": 1}))
    with pytest.raises(TimeoutError):
        wait_until(lambda: executor.stats()["wait_at_barrier"].workers != 1, timeout=0.3)


def test_thousand_async_calls_share_one_worker_without_thread_per_call(create_executor):
    executor = create_executor(TOOLS)

    async def main():
        results = await asyncio.gather(
            *(executor.arun("wait_for_release", {"n": n, "count": 1000}) for n in range(1000))
        )
        return results, threading.active_count()

    initial_thread_count = threading.active_count()
    results, thread_count = asyncio.run(main())
    assert results == list(range(1000)) and thread_count < initial_thread_count + 40


def test_threads_and_event_loops_share_one_worker(create_executor):
    executor = create_executor(TOOLS, timeout=20)

    def call_tool(n):
        arguments = {"n": n, "count": 8}
        return (
            asyncio.run(executor.arun("wait_for_release", arguments))
            if n % 2
            else executor.run("wait_for_release", arguments)
        )

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call_tool, range(80))) == list(range(80))


def test_cancelling_async_tool_preserves_worker_state(create_executor):
    executor = create_executor(TOOLS)

    async def main():
        await executor.arun("record_value", {"n": 7})
        calls = [asyncio.create_task(executor.arun("wait_for_release", {"n": n, "count": 99})) for n in range(2)]
        while await executor.arun("count_waiting") < 2:
            await asyncio.sleep(0.01)
        calls[0].cancel()
        with pytest.raises(asyncio.CancelledError):
            await calls[0]
        # A synchronous call shares the worker with the pending call, even if it blocks the event loop's thread.
        return executor.run("release_waiters"), await calls[1]

    assert asyncio.run(main()) == ([7, 2], 1)


def test_cancelling_synchronous_tool_kills_its_processes(create_executor):
    executor, argv = create_executor(TOOLS), build_unique_sleep_argv()

    async def main():
        call = asyncio.create_task(executor.arun("run_command", {"argv": argv}))
        assert await asyncio.to_thread(wait_until, lambda: find_processes(argv))
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        return await executor.arun("run_command", {"argv": ["true"]})

    assert asyncio.run(main()) is None
    assert wait_until(lambda: not find_processes(argv))


def test_cancelling_queued_calls_does_not_search_the_queue(create_executor, monkeypatch):
    executor, comparisons = create_executor(TOOLS, workers=1), []
    monkeypatch.setattr(WorkerLease, "__eq__", lambda lease, other: comparisons.append(None) or lease is other)

    async def main():
        await executor.arun("run_command", {"argv": ["true"]})
        calls = [asyncio.create_task(executor.arun("run_command", {"argv": ["sleep", "20"]})) for _ in range(200)]
        await asyncio.sleep(0)
        assert len(executor._get_tool_handle("run_command").pool._waiters) == 199
        for call in reversed(calls):
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(main())
    assert len(comparisons) < 200


def test_event_loop_runs_during_worker_start_and_fast_calls(create_executor):
    executor = create_executor("import time\ntime.sleep(0.3)\ndef get_one(): return 1")

    async def main():
        iteration_count = 0

        async def count_iterations():
            nonlocal iteration_count
            while True:
                iteration_count += 1
                await asyncio.sleep(0)

        async with executor:
            counter_task = asyncio.create_task(count_iterations())
            await executor.arun("get_one")
            startup_iterations = iteration_count
            for _ in range(200):
                await executor.arun("get_one")
            counter_task.cancel()
        return startup_iterations, iteration_count - startup_iterations

    assert min(asyncio.run(main())) > 10


@pytest.mark.parametrize("previous_call_count", [0, async_wait._CALLS_PER_SUSPENSION - 1])
def test_call_duration_excludes_time_for_which_event_loop_was_blocked(create_executor, previous_call_count):
    executor = create_executor("import time\ndef sleep(seconds):\n    time.sleep(seconds)", workers=1)
    executor.add("sleep")
    for _ in range(previous_call_count):
        executor.run("sleep", {"seconds": 0})
    worker = executor._get_tool_handle("sleep").pool.workers[0].handle

    async def main():
        started_at = time.monotonic()
        task = asyncio.create_task(executor.acall("sleep", {"seconds": 0.05}))
        await asyncio.sleep(0)
        # The watchdog reads the response.
        wait_until(lambda: worker.request_count > previous_call_count and not worker.pending_call_count)
        max_seconds = time.monotonic() - started_at
        time.sleep(0.1)
        assert (await task).seconds <= max_seconds

    asyncio.run(main())
