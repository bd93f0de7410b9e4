"""The event loop, on a daemon thread, from which a driver sends all requests to its nodes.

Because there is only one, scheduling needs no locks and no separate synchronous implementation.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from toolrun.errors import ToolrunError

_loop = asyncio.new_event_loop()
_thread = threading.Thread(target=_loop.run_forever, name="toolrun-ray", daemon=True)
_thread.start()


def submit_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Schedule `coroutine` from any thread, without waiting for it."""
    if not is_loop_running():
        coroutine.close()
        raise ToolrunError("Ray cannot be used after a fork. Start the process with `spawn`.")
    return asyncio.run_coroutine_threadsafe(coroutine, _loop)


def is_loop_running() -> bool:
    """Return False in a forked child, which does not inherit the thread."""
    return _thread.is_alive()


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Block until `coroutine` returns. Must be called from another thread. An interrupt cancels the coroutine."""
    future = submit_coroutine(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()


async def await_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Await `coroutine` from a task in another event loop."""
    return await asyncio.wrap_future(submit_coroutine(coroutine))
