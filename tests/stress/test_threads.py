"""A program that uses toolrun can join every thread that `threading.enumerate()` returns."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, gc, logging, threading, toolrun

def garbage_collect_running_map(executor):
    reference_cycle = [executor.map("sleep", [{"seconds": 0.01}] * 50)]
    reference_cycle.append(reference_cycle)
    next(reference_cycle[0])
    del reference_cycle
    gc.collect()

def start_workers_with_logging(executor):
    async def run_concurrently():
        await asyncio.gather(*(executor.arun("sleep", {"seconds": 0.2}) for _ in range(3)))

    logging.basicConfig(level=logging.INFO, handlers=[logging.NullHandler()])
    asyncio.run(run_concurrently())

with toolrun.Executor() as executor:
    SCENARIO(executor)
    executor.run("sleep", {"seconds": 0.2})
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join(0)
"""


@pytest.mark.parametrize("scenario", ["garbage_collect_running_map", "start_workers_with_logging"])
def test_background_work_leaves_no_unjoinable_thread(write_file, scenario):
    write_file("tools.py", "import time\ndef sleep(seconds: float): time.sleep(seconds)")
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM.replace("SCENARIO", scenario)], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
