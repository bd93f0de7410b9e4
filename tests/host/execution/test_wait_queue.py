"""The workers into which grants split one stateful file share its HOME, and take turns."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolrun import Policy, SetupError

TOOLS = """
import os, time

def _append(text):
    path = os.path.expanduser("~/text")
    old_text = open(path).read() if os.path.exists(path) else ""
    time.sleep(0.002)
    with open(path, "w") as file:
        file.write(old_text + text)
    return old_text + text

def append_plain(text: str):
    return _append(text)

async def append_granted(text: str):
    return _append(text)

def append_each(text: str):
    yield from map(_append, text)
"""
NAMES = ["append_plain", "append_granted"]


@pytest.fixture
def executor(create_executor):
    return create_executor(TOOLS, options={"policies": {"append_granted": Policy(env={"REGION": "north"})}})


def test_split_workers_run_calls_in_order_of_arrival_and_warn_once(executor, caplog):
    async def main():
        calls = (executor.arun(NAMES[index % 2], {"text": letter}) for index, letter in enumerate("abcdefgh"))
        return await asyncio.gather(*calls)

    assert asyncio.run(main())[-1] == "abcdefgh"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: executor.run(name, {"text": "x"}), NAMES * 10))
    for _ in executor.stream("append_each", {"text": "12"}):
        text = executor.run("append_granted", {"text": "-"})
    assert text == "abcdefgh" + "x" * 20 + "1-2-"
    (record,) = caplog.records
    assert all(name in record.message for name in NAMES)


def test_failed_start_of_one_worker_passes_on_the_turn(create_executor):
    source = TOOLS + "assert 'REGION' not in os.environ"
    executor = create_executor(source, options={"policies": {"append_granted": Policy(env={"REGION": "north"})}})

    async def main():
        calls = (executor.arun(name, {"text": "a"}) for name in reversed(NAMES))
        return await asyncio.gather(*calls, return_exceptions=True)

    error, text = asyncio.run(main())
    assert isinstance(error, SetupError) and text == "a"
