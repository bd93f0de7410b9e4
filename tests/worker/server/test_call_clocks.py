"""A timeout fails only its own call, and counts only the time from that call's start."""

import asyncio
import ctypes

import pytest

from toolrun import LimitExceeded, WorkerCrashed

SOURCE = """
import asyncio, contextlib, os, time
EVENTS = []
RELEASED, HANGING = asyncio.Event(), asyncio.Event()

async def wait_for_release():
    EVENTS.append("waiting")
    await RELEASED.wait()
    return "released"

async def wait_for_hang():
    await HANGING.wait()

async def release():
    RELEASED.set()

async def wait_for_event(name: str):
    while name not in EVENTS:
        await asyncio.sleep(0.001)

async def hang(path: str = "", on_cancel: str = "raise"):
    print("before timeout")
    HANGING.set()
    with contextlib.suppress(OSError):
        open(path)
    while True:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            EVENTS.append("cancelled")
            if on_cancel == "raise":
                raise
            if on_cancel == "return":
                return "late"

def call_hang():
    return hang()

async def generate():
    yield 1
    await hang()

async def sleep_async(seconds: float):
    await asyncio.sleep(seconds)
    return seconds

async def block_loop(seconds: float):
    time.sleep(seconds)
    EVENTS.append("unblocked")

async def crash_async():
    os._exit(1)

async def record_event(name: str):
    EVENTS.append(name)

def block(seconds: float):
    time.sleep(seconds)
    EVENTS.append("unblocked")

async def continue_after_block():
    EVENTS.append("waiting")
    await wait_for_event("unblocked")
    await asyncio.sleep(0.01)

async def fill_stdout():
    print("x" * 2**18)
    await asyncio.sleep(0.01)
    return "done"

def poll_file(path: str, should_crash: bool):
    print("polling")
    with contextlib.suppress(OSError):
        open(path)
    os._exit(1) if should_crash else time.sleep(60)

def get_events():
    return EVENTS
"""


@pytest.fixture
def executor(create_executor):
    executor = create_executor(SOURCE, workers=1)
    executor.run("get_events")
    return executor


@pytest.fixture
def denied_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("denied") / "ready.txt"
    path.touch()
    return str(path)


@pytest.mark.parametrize("on_cancel", ["raise", "return"])
def test_coroutine_is_cancelled_and_other_calls_survive(executor, denied_path, on_cancel):
    async def run_calls():
        other_call = asyncio.create_task(executor.arun("wait_for_release"))
        await executor.arun("wait_for_event", {"name": "waiting"})
        with pytest.raises(LimitExceeded, match=r"timeout limit is 0\.3 s") as caught:
            await executor.arun("hang", {"path": denied_path, "on_cancel": on_cancel}, timeout=0.3)
        await executor.arun("release")
        assert await other_call == "released"
        return caught.value

    error = asyncio.run(run_calls())
    assert (error.limit, error.state_lost, error.stdout) == ("timeout", False, "before timeout\n")
    assert [denial.target for denial in error.denied] == [denied_path]
    assert executor.run("get_events") == ["waiting", "cancelled"]


def test_state_survives_timeouts_of_map_stream_and_returned_coroutine(executor):
    items = [{"seconds": seconds} for seconds in (0, 0, 60, 0)]
    results = executor.map("sleep_async", items, timeout=0.5, return_exceptions=True)
    assert [getattr(result, "limit", result) for result in results] == [0, 0, "timeout", 0]
    with pytest.raises(LimitExceeded):
        list(executor.stream("generate", timeout=0.3))
    with pytest.raises(LimitExceeded):
        executor.run("call_hang", timeout=0.3)
    assert executor.run("get_events") == ["cancelled", "cancelled"]


@pytest.mark.parametrize(("name", "arguments"), [("hang", {"on_cancel": "ignore"}), ("block_loop", {"seconds": 60})])
def test_worker_is_killed_if_cancellation_fails(executor, name, arguments):
    async def run_calls():
        other_call = asyncio.create_task(executor.arun("wait_for_release", timeout=60))
        await executor.arun("wait_for_event", {"name": "waiting"})
        with pytest.raises(LimitExceeded, match=r"timeout limit is 0\.3 s") as caught:
            await executor.arun(name, arguments, timeout=0.3)
        assert caught.value.state_lost
        with pytest.raises(WorkerCrashed):
            await other_call

    asyncio.run(run_calls())


@pytest.mark.parametrize(("name", "arguments"), [("block_loop", {"seconds": 60}), ("crash_async", {})])
def test_calls_that_are_queued_in_a_killed_worker_run_in_the_new_one(executor, name, arguments):
    async def run_calls():
        await executor.arun("record_event", {"name": "lost"})
        calls = [executor.arun("record_event", {"name": event_name}) for event_name in "abc"]
        return await asyncio.gather(executor.arun(name, arguments, timeout=0.3), *calls, return_exceptions=True)

    error, *results = asyncio.run(run_calls())
    assert error.state_lost and results == [None] * 3
    assert executor.run("get_events") == ["a", "b", "c"]


def test_clock_does_not_run_while_call_is_queued_in_worker(executor):
    async def run_calls():
        calls = [executor.acall("block_loop", {"seconds": 1.6}), executor.acall("release", timeout=0.3)]
        return await asyncio.gather(*calls)

    blocking_result, queued_result = asyncio.run(run_calls())
    assert queued_result.seconds < blocking_result.seconds


@pytest.mark.parametrize("blocking_tool", ["block", "block_loop"])
def test_call_that_blocks_the_worker_is_not_affected_by_shorter_timeouts(executor, blocking_tool):
    async def run_calls():
        hanging_call = asyncio.create_task(executor.arun("hang", timeout=0.7))
        delayed_call = asyncio.create_task(executor.arun("continue_after_block", timeout=0.7))
        await executor.arun("wait_for_event", {"name": "waiting"})
        await executor.arun(blocking_tool, {"seconds": 1.9})
        await delayed_call
        with pytest.raises(LimitExceeded):
            await hanging_call

    asyncio.run(run_calls())
    assert executor.run("get_events") == ["waiting", "unblocked", "cancelled"]


def test_cancellation_waits_for_call_that_blocks_the_worker(executor):
    async def run_calls():
        cancelled_call = asyncio.create_task(executor.arun("hang"))
        await executor.arun("wait_for_hang")
        blocking_call = asyncio.create_task(executor.arun("block", {"seconds": 1.3}))
        await asyncio.sleep(0)
        cancelled_call.cancel()
        await blocking_call
        await executor.arun("wait_for_event", {"name": "cancelled"})

    asyncio.run(run_calls())


def test_coroutine_is_not_cancelled_for_the_time_that_the_host_stalls(executor):
    async def run_calls():
        call = asyncio.create_task(executor.arun("fill_stdout", timeout=0.7))
        await asyncio.sleep(0)
        # Holds the GIL, so that no thread of the host reads the output.
        ctypes.PyDLL(None).usleep(1_000_000)
        assert await call == "done"

    asyncio.run(run_calls())


@pytest.mark.parametrize(("should_crash", "timeout"), [(False, 1), (True, 30)])
def test_error_without_response_has_denials_and_output(executor, denied_path, should_crash, timeout):
    with pytest.raises(WorkerCrashed if should_crash else LimitExceeded, match="--allow-read") as caught:
        executor.run("poll_file", {"path": denied_path, "should_crash": should_crash}, timeout=timeout)
    assert ([denial.target for denial in caught.value.denied], caught.value.stdout) == ([denied_path], "polling\n")
