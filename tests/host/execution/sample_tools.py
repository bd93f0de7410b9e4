"""Tools for the pool, batching and streaming tests, which copy this file and never import it."""

import asyncio
import os
import subprocess
import time

waiters, history = [], []


def wait_at_barrier(name: str, count: int):
    open(os.path.expanduser(f"~/{name}"), "w").close()
    while len(os.listdir(os.path.expanduser("~"))) < count:
        time.sleep(0.005)
    return name


async def wait_for_release(n: int, count: int):
    waiters.append(future := asyncio.get_running_loop().create_future())
    if len(waiters) >= count:
        release_waiters()
    await future
    return n


def release_waiters():
    history.append(len(waiters))
    while waiters:
        if not (future := waiters.pop()).done():
            future.set_result(None)
    return history


def count_waiting():
    return len(waiters)


def run_command(argv):
    subprocess.run(argv)


def invert(n: int):
    if n == -1:
        os._exit(1)
    time.sleep(20 if n == -2 else 0)
    return 1 / n


async def invert_async(n: int):
    await asyncio.sleep(0)
    return 1 / n


def record_value(n: int):
    history.append(n)
    return history


def yield_integers(stop: int = 10**9):
    try:
        for n in range(stop):
            history.append(n)
            yield n
    finally:
        history.append("closed")


async def yield_inverses_async(stop: int):
    for n in range(stop):
        await asyncio.sleep(0)
        yield 1 / (2 - n)


def yield_letters():
    yield from "abc"
