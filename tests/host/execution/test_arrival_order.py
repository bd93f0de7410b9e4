"""The synchronous calls of one worker run in order of arrival, through every interface."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

from toolrun.adapters.model_calls import call_tool_redacted_async
from toolrun.execution.lease import WorkerLease

TOOLS = """
import os, time
values = []

def append_first(value):
    values.append(value)

def append_second(value):
    values.append(value)

def get_values():
    return values

def append_line(line: str):
    while line == "slow" and not os.path.exists("data/done"):
        time.sleep(0.005)
    with open("data/lines", "a") as file:
        file.write(line + " ")
"""


@pytest.mark.parametrize("is_model_call", [False, True])
def test_call_does_not_overtake_earlier_call_whose_name_is_being_resolved(
    create_executor, write_file, monkeypatch, is_model_call
):
    write_file("tools/other.py", "def get_one(): return 1")
    executor = create_executor(TOOLS, options={"tools": ["tools.py", "tools"]})
    resolve_handle, may_resolve = executor._get_tool_handle, threading.Event()

    def resolve_slowly(name):
        assert name != "append_first" or may_resolve.wait(20)
        return resolve_handle(name)

    def start_call(name, value):
        call = call_tool_redacted_async if is_model_call else type(executor).arun
        return asyncio.create_task(call(executor, name, {"value": value}))

    async def main():
        await start_call("append_second", 0)
        calls = [start_call("append_first" if value in (1, 4) else "append_second", value) for value in range(1, 7)]
        await asyncio.sleep(0)
        calls.pop(1).cancel()
        assert await executor.arun("get_one") == 1
        may_resolve.set()
        await asyncio.gather(*calls)

    monkeypatch.setattr(executor, "_get_tool_handle", resolve_slowly)
    asyncio.run(main())
    assert executor.run("get_values") == [0, 1, 3, 4, 5, 6] and not executor._arrivals_by_loop


def test_call_does_not_overtake_queued_call_that_has_not_resumed(create_executor):
    executor = create_executor(TOOLS + "async def append_async(value): values.append(value)")

    async def main():
        await executor.arun("append_first", {"value": 0})
        await executor.arun("append_async", {"value": 1})
        pool, lease = executor._get_tool_handle("append_first").pool, WorkerLease("append_first")
        pool.acquire_worker(lease)
        queued_call = asyncio.create_task(executor.arun("append_async", {"value": 2}))
        await asyncio.sleep(0)
        pool.release_worker(lease)
        await executor.arun("append_first", {"value": 3})
        await queued_call

    asyncio.run(main())
    assert executor.run("get_values") == [0, 1, 2, 3]


def test_order_is_kept_when_replaced_grant_restarts_worker(create_executor, write_file):
    write_file("data/lines", ""), write_file("input.txt", "")
    executor = create_executor(TOOLS, read="input.txt", write="data/", workers=1)

    async def main():
        await executor.arun("append_line", {"line": "0"})
        os.replace(write_file("new.txt", ""), "input.txt")
        await asyncio.gather(*(executor.arun("append_line", {"line": line}) for line in "1234"))

    asyncio.run(main())
    assert Path("data/lines").read_text() == "0 1 2 3 4 "


@pytest.mark.parametrize("interface", ["run", "handle"])
def test_blocking_call_in_event_loop_waits_for_running_call_of_that_loop(create_executor, write_file, interface):
    write_file("data/lines", "")
    executor = create_executor(TOOLS, write="data/", workers=1)
    model_calls = [{"type": "tool_use", "id": "1", "name": "append_line", "input": {"line": "blocking"}}]

    async def main():
        await asyncio.to_thread(executor.handle, model_calls)
        calls = [asyncio.create_task(executor.arun("append_line", {"line": line})) for line in ("slow", "1", "2")]
        await asyncio.sleep(0)
        write_file("data/done", "")
        executor.run("append_line", {"line": "blocking"}) if interface == "run" else executor.handle(model_calls)
        await asyncio.gather(*calls)

    asyncio.run(main())
    assert Path("data/lines").read_text() == "blocking slow blocking 1 2 "
