"""Runs coroutines on the thread of a blocking `run_code`, so that host functions can use that thread's objects.

Each thread keeps one event loop, because a client that an `async def` function reuses is bound to its first loop.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _ThreadLoops:
    """The idle event loops of one thread. A host function that calls `run_code` needs a second one."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.loops: list[asyncio.AbstractEventLoop] = []
        weakref.finalize(self, _close_loops, self.pid, self.loops)


_thread_state = threading.local()


def run_in_caller_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Block until `coroutine` returns. If the caller is interrupted, cancel it and wait for it to end."""
    thread_loops: _ThreadLoops | None = getattr(_thread_state, "loops", None)
    if thread_loops is None or thread_loops.pid != os.getpid():
        thread_loops = _thread_state.loops = _ThreadLoops()
    loop = thread_loops.loops.pop() if thread_loops.loops else asyncio.new_event_loop()
    task = loop.create_task(coroutine)
    with hide_running_loop():
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():
                with suppress(asyncio.CancelledError, Exception):
                    loop.run_until_complete(task)
            thread_loops.loops.append(loop)


@contextmanager
def hide_running_loop() -> Iterator[None]:
    """Let the body run another event loop, although it blocks the one that is running in this thread, if any."""
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if loop and task:
            asyncio._enter_task(loop, task)


def _close_loops(pid: int, loops: list[asyncio.AbstractEventLoop]) -> None:
    # In a forked child, closing a loop would modify the epoll instance that it shares with the parent.
    for loop in loops if pid == os.getpid() else ():
        loop.close()
