"""A worker that was taken from a task of a blocked event loop, whose reader callback is still registered."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from support.waiting import wait_until
from toolrun import Executor, Policy


def test_blocking_call_returns_if_resumed_loop_reads_its_response(write_file):
    write_file("tools.py", "import time\ndef echo(value):\n    time.sleep(0.05)\n    return value")

    async def block_loop_during_call():
        task = None
        while task is None or task.done():
            task = asyncio.create_task(executor.arun("echo", {"value": 1}))
            await asyncio.sleep(0)
        return executor.run("echo", {"value": 2}), await task

    def read_like_resumed_loop(poll):
        wait_until(lambda: transport.process_io() or not transport.protocol.pending_calls)
        return []

    with ThreadPoolExecutor() as thread_pool, Executor(policy=Policy(workers=1)) as executor:
        executor.run("echo", {"value": 0})
        assert asyncio.run(block_loop_during_call()) == (2, 1)
        [pool] = executor._get_router().backend.registry.pools.values()
        transport = pool.workers[0].handle._transport
        transport.busy_poller = SimpleNamespace(poll_events=read_like_resumed_loop)
        assert thread_pool.submit(executor.run, "echo", {"value": 3}).result(timeout=10) == 3
