"""Forwards the progress of a call to the MCP client that requested it."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any

# If the client reads more slowly than the tool reports, it receives only the latest reports.
_MAX_QUEUED_REPORTS = 1000

_current_forwarder: ContextVar[ProgressForwarder | None] = ContextVar("current_forwarder", default=None)


def forward_progress(tool: str, progress: float, total: float | None, message: str | None) -> None:
    """The `on_progress` callback of the server's executor."""
    if forwarder := _current_forwarder.get():
        forwarder.queue_report(progress, total, message)


class ProgressForwarder:
    """Passes the progress reports of one request to `send_report`, in order and before the response."""

    def __init__(self, send_report: Callable[[float, float | None, str | None], Awaitable[None]]) -> None:
        self._send_report = send_report
        self._loop = asyncio.get_running_loop()
        self._reports: deque[tuple[float, float | None, str | None]] = deque(maxlen=_MAX_QUEUED_REPORTS)
        self._last_progress = -math.inf
        self._sender_task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def run_call[T](self, call: Coroutine[Any, Any, T]) -> T:
        """Await `call` in a task that runs nothing else, and forward what it reports."""
        _current_forwarder.set(self)
        try:
            outcome = await call
            self._start_sender()
            if self._sender_task:
                await self._sender_task
            return outcome
        finally:
            self._is_closed = True
            if self._sender_task:
                self._sender_task.cancel()

    def queue_report(self, progress: float, total: float | None, message: str | None) -> None:
        """Queue a report from any thread. MCP requires that the progress increases, so any other report is dropped."""
        if progress > self._last_progress:
            self._last_progress = progress
            self._reports.append((progress, total, message))
            self._loop.call_soon_threadsafe(self._start_sender)

    def _start_sender(self) -> None:
        if self._reports and not self._is_closed and (self._sender_task is None or self._sender_task.done()):
            self._sender_task = asyncio.create_task(self._send_reports())

    async def _send_reports(self) -> None:
        while self._reports:
            await self._send_report(*self._reports.popleft())
