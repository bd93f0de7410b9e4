"""`Executor.stream` and `Executor.astream`."""

import asyncio
from pathlib import Path

import pytest

from toolrun import ToolError, WorkerCrashed

TOOLS = Path(__file__).with_name("sample_tools.py").read_text()


def test_stream_advances_on_demand_and_shares_stateful_worker(create_executor):
    executor = create_executor(TOOLS)
    for n in executor.stream("yield_integers"):
        executor.run("record_value", {"n": -1})
        if n == 1:
            break
    assert executor.run("record_value", {"n": 9}) == [0, -1, 1, -1, "closed", 9]


@pytest.mark.parametrize("scope", ["tool", "call"])
def test_stream_supports_sync_async_and_non_generator_tools(create_executor, scope):
    executor = create_executor(TOOLS, scope=scope)

    async def collect_items(name, args=None):
        return [item async for item in executor.astream(name, args)]

    assert (
        list(executor.stream("yield_letters"))
        == executor.run("yield_letters")
        == asyncio.run(collect_items("yield_letters"))
        == list("abc")
    )
    assert (
        asyncio.run(collect_items("yield_inverses_async", {"stop": 2}))
        == executor.run("yield_inverses_async", {"stop": 2})
        == [0.5, 1]
    )
    assert list(executor.stream("invert", {"n": 2})) == [0.5]
    failing_stream = executor.stream("yield_inverses_async", {"stop": 3})
    assert [next(failing_stream), next(failing_stream)] == [0.5, 1]
    with pytest.raises(ToolError, match="ZeroDivisionError"):
        next(failing_stream)


def test_stream_raises_after_its_worker_is_stopped(create_executor):
    executor = create_executor(TOOLS)
    for name in ("yield_integers", "yield_letters"):
        items = executor.stream(name)
        next(items)
        executor.remove(name)
        with pytest.raises(WorkerCrashed, match="is lost"):
            next(items)


@pytest.mark.parametrize("workers", [None, 1, 2])
@pytest.mark.parametrize("prologue", ["", "visits = []\n"])
def test_open_streams_never_block_other_calls(create_executor, workers, prologue):
    body = "visits.append(start); " if prologue else ""
    executor = create_executor(f"{prologue}def count(start):\n    {body}yield from (start, start + 1)", workers=workers)
    streams = [executor.stream("count", {"start": start}) for start in range(10)]
    assert [next(stream) for stream in streams] == list(range(10))
    assert executor.run("count", {"start": 0}) == [0, 1]
    assert list(executor.map("count", [{"start": 1}])) == [[1, 2]]
    assert [list(stream) for stream in streams] == [[start + 1] for start in range(10)]


def test_open_stream_outlives_replacement_of_its_tool(create_executor, write_file):
    executor = create_executor("def count(): yield from (1, 2)")
    items = executor.stream("count")
    assert next(items) == 1
    write_file("tools.py", "def count(): yield 'edited'")
    executor.resolver.invalidate()
    assert (executor.run("count"), list(items)) == (["edited"], [2])
