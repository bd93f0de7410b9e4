"""A worker that stops loses the state of its whole file, and that is always reported."""

import asyncio
import os

import pytest

from support.waiting import wait_until
from toolrun import Executor, LimitExceeded, WorkerCrashed

TOOLS = """
import os, time
notes = []

def add_note(text: str):
    notes.append(text)
    return notes

def count_calls():
    os.environ["COUNT"] = os.environ.get("COUNT", "") + "1"
    return len(os.environ["COUNT"])

def read_input():
    return open("input.txt").read()

def crash():
    os._exit(1)

def block():
    time.sleep(20)
"""
LIBRARY_STATE_TOOL = "import random\ndef {}(): return random.random() < 1"


def test_queued_calls_run_in_new_worker_after_crash(create_executor, caplog):
    executor = create_executor(TOOLS)

    async def main():
        names = ["count_calls", "count_calls", "crash", "count_calls", "count_calls"]
        return await asyncio.gather(*map(executor.arun, names), return_exceptions=True)

    *before, error, first, second = asyncio.run(main())
    assert before == [first, second] == [1, 2] and not caplog.records
    assert isinstance(error, WorkerCrashed) and error.state_lost and "was lost" in str(error)


def test_replaced_grant_fails_only_tool_with_visible_state(create_executor, write_file, caplog):
    write_file("input.txt", "old")
    executor = create_executor(TOOLS, read="input.txt")
    assert (executor.run("add_note", {"text": "a"}), executor.run("read_input")) == (["a"], "old")
    os.replace(write_file("new.txt", "new"), "input.txt")
    assert [executor.run("read_input") for _ in range(2)] == ["new", "new"]
    (record,) = caplog.records
    assert "input.txt was replaced" in record.message and "was lost" in record.message
    with pytest.raises(WorkerCrashed, match=r"input\.txt was replaced") as raised:
        executor.run("add_note", {"text": "b"})
    assert raised.value.state_lost and executor.run("add_note", {"text": "c"}) == ["c"]


def test_call_after_cancellation_runs_and_logs_state_loss(create_executor, caplog):
    executor = create_executor(TOOLS)

    async def main():
        executor.add("block")
        assert await executor.arun("count_calls") == 1
        cancelled_call, queued_call = (asyncio.create_task(executor.arun(name)) for name in ("block", "count_calls"))
        await asyncio.sleep(0)
        cancelled_call.cancel()
        return await queued_call

    assert asyncio.run(main()) == 1
    (record,) = caplog.records
    assert "a call was cancelled" in record.message and "was lost" in record.message


def test_max_workers_evicts_stateless_and_then_assumed_state_but_never_visible_state(write_file, caplog):
    for name in ("first", "second"):
        write_file(f"tools/{name}.py", LIBRARY_STATE_TOOL.format(name))
        write_file(f"tools/{name}_notes.py", f"notes = []\ndef {name}_note(): notes.append(1)")
    write_file("tools/pure.py", "def get_one(): return 1")
    with Executor(max_workers=2) as executor:
        for name in ("first", "get_one", "second", "first"):
            executor.run(name)
        assert not caplog.records
        executor.run("first_note")
        assert executor.run("first") and executor.run("second")
        assert "`max_workers`" in caplog.text and "was lost" in caplog.text
        executor.run("second_note")
        with pytest.raises(LimitExceeded, match="hold state"):
            executor.run("first")


def test_every_idle_replica_is_retired_but_no_stateful_worker(write_file, monkeypatch):
    monkeypatch.setattr("toolrun.execution.pool._IDLE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("toolrun.execution.pool_manager._MAINTENANCE_INTERVAL_SECONDS", 0.01)
    write_file("tools/pure.py", "def count(): yield from (1, 2)")
    write_file("tools/stateful.py", LIBRARY_STATE_TOOL.format("draw"))
    with Executor() as executor:
        executor.run("draw")
        streams = [executor.stream("count") for _ in range(3)]
        assert [next(stream) for stream in streams] == [1] * 3 and executor.stats()["count"].workers == 3
        assert [list(stream) for stream in streams[1:]] == [[2]] * 2
        wait_until(lambda: executor.stats()["count"].workers == 1)
        assert list(streams[0]) == [2]
        wait_until(lambda: executor.stats()["count"].workers == 0)
        assert executor.stats()["draw"].workers == 1 and executor.run("count") == [1, 2]
