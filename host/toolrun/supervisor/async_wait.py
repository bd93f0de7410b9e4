"""Waits for a worker's response in an event loop, without a helper thread.

This is a separate module so that a synchronous call does not import `asyncio`.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport

# A call whose response arrives during the busy poll does not suspend. One call in this many first suspends for
# one iteration of the event loop, so that its other tasks can run.
_CALLS_PER_SUSPENSION = 16

# The number of tasks that share each `add_reader` registration.
_waiter_counts: dict[tuple[asyncio.AbstractEventLoop, WorkerTransport], int] = {}


def create_wakeup_future() -> tuple[asyncio.Future[None], Callable[[], None]]:
    """Return a future of the running event loop, and a function that resolves it from any thread."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[None] = loop.create_future()

    def resolve_future() -> None:
        if not future.done():
            future.set_result(None)

    def wake_waiter() -> None:
        if asyncio._get_running_loop() is loop:
            resolve_future()
        else:
            # The loop may have been closed while the future was pending.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(resolve_future)

    return future, wake_waiter


async def wait_for_response(transport: WorkerTransport, call: PendingCall) -> None:
    """Dispatch the events of `call` in the current task until it is done."""
    if not call.id % _CALLS_PER_SUSPENSION:
        # If another task blocks the event loop, the watchdog reads only for a call that has this callback.
        with transport.lock:
            call.wake_caller = call.wake_caller or (lambda: None)
        await asyncio.sleep(0)
    if not (call.events or call.is_done):
        transport.poll_for_response(call)
    call.dispatch_events()
    while not call.is_done:
        future, wake_caller = create_wakeup_future()
        with transport.lock:
            call.wake_caller = wake_caller
        if not call.events:
            loop = future.get_loop()
            key, epoll_fd = (loop, transport), transport.epoll.fileno()
            if key not in _waiter_counts:
                loop.add_reader(epoll_fd, transport.process_io)
            _waiter_counts[key] = _waiter_counts.get(key, 0) + 1
            try:
                await future
            finally:
                _waiter_counts[key] -= 1
                if not _waiter_counts[key]:
                    del _waiter_counts[key]
                    loop.remove_reader(epoll_fd)
        call.dispatch_events()


async def wait_with_timeout(transport: WorkerTransport, call: PendingCall, timeout_seconds: float) -> None:
    """Like `wait_for_response`, but return after `timeout_seconds` even if `call` is not done."""
    with suppress(TimeoutError):
        await asyncio.wait_for(wait_for_response(transport, call), timeout_seconds)
