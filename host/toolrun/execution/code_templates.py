"""`CodeTemplateHandle`: runs `run_code` in a fork of a *template*, a worker that has done the code's leading imports.

A call uses a template only if the template's imports are a prefix of its own. So it finds no module that a new process
would not have imported, and it cannot observe what other calls have imported.

The first call with given imports runs without a template, so a slow or failing import has the limits and the errors of
that call. Meanwhile a background thread starts the template, and rejects it unless it is fork-safe and silent.
"""

import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, override

from toolrun.errors import ToolrunError
from toolrun.execution.backend import ExecutionBackend
from toolrun.execution.background import run_in_background
from toolrun.execution.interfaces import BatchSender, ToolHandle, ToolPool
from toolrun.results import Denial
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.protocol.leading_imports import find_leading_imports
from toolrun_worker.protocol.messages import CallRequest, Request

type Imports = tuple[str, ...]

_MAX_TEMPLATE_COUNT = 4
_MAX_REJECTED_COUNT = 256
# How long after the start of a template a synchronous call still waits for it, instead of repeating its imports.
_MAX_WAIT_SECONDS = 5.0
_PROBE_ARGUMENTS = {
    "source": "from toolrun_worker.server.fork_per_call import is_using_template\nis_using_template",
    "inputs": {},
}


class CodeTemplateHandle(ToolHandle):
    """Sends each call to the template that has most of its imports, or else to `plain_handle`.

    `create_handle` returns a handle whose workers run the given imports when they start.
    """

    def __init__(
        self, plain_handle: ToolHandle, create_handle: Callable[[Imports], ToolHandle], backend: ExecutionBackend[Any]
    ) -> None:
        self.binding = plain_handle.binding
        self._plain_handle = plain_handle
        self._create_handle = create_handle
        self._backend = backend
        # The most recently used is last. These three are guarded by the registry lock.
        self._templates: dict[Imports, ToolHandle] = {}
        self._rejected_imports: set[Imports] = set()
        # For each template that is starting: the PID of the host, the deadline for waiting, and its completion.
        self._starts: dict[Imports, tuple[int, float, threading.Event]] = {}

    @property
    @override
    def pool(self) -> ToolPool:
        return self._plain_handle.pool

    @override
    def get_stats(self) -> tuple[int, int, int]:
        stats = [handle.get_stats() for handle in (self._plain_handle, *self._templates.copy().values())]
        restart_count, worker_count, memory_bytes = map(sum, zip(*stats, strict=True))
        return restart_count, worker_count, memory_bytes

    @override
    def send_request(self, request_type: type[Request], value: Any, timeout: float | None = None) -> PendingCall:
        handle = self._select_handle(value["source"], may_wait=True)
        return handle.bind_nested_handler(self.nested_handler).send_request(request_type, value, timeout)

    @override
    async def send_request_async(
        self, request_type: type[Request], value: Any, timeout: float | None = None
    ) -> PendingCall:
        handle = self._select_handle(value["source"], may_wait=False)
        return await handle.bind_nested_handler(self.nested_handler).send_request_async(request_type, value, timeout)

    @override
    def create_batch_sender(self, timeout: float | None) -> BatchSender:
        return self._plain_handle.create_batch_sender(timeout)

    @override
    def open_stream(self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]) -> Generator[Any]:
        return self._plain_handle.open_stream(arguments, timeout, denials)

    @override
    def open_stream_async(
        self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
    ) -> AsyncGenerator[Any]:
        return self._plain_handle.open_stream_async(arguments, timeout, denials)

    def _select_handle(self, source: str, may_wait: bool) -> ToolHandle:
        imports = find_leading_imports(source)
        while imports in self._rejected_imports:
            imports = imports[:-1]
        if not imports:
            return self._plain_handle
        if may_wait and (start := self._starts.get(imports)) and start[0] == os.getpid():
            start[2].wait(start[1] - monotonic())
        with self._backend.registry.lock:
            if imports not in self._templates:
                self._schedule_start(imports)
            while imports and imports not in self._templates:
                imports = imports[:-1]
            if not imports:
                return self._plain_handle
            self._templates[imports] = handle = self._templates.pop(imports)
            self._backend.registry.recent_imports = imports
            return handle

    def _schedule_start(self, imports: Imports) -> None:
        # After a fork of the host, the parent's threads do not exist.
        for key in [key for key, start in self._starts.items() if start[0] != os.getpid()]:
            del self._starts[key]
        is_known = imports in self._starts or imports in self._rejected_imports
        if not is_known and len(self._starts) < _MAX_TEMPLATE_COUNT and self._backend.has_capacity:
            with suppress(RuntimeError):
                run_in_background(partial(self._start_template, imports))
                self._starts[imports] = os.getpid(), monotonic() + _MAX_WAIT_SECONDS, threading.Event()

    def _start_template(self, imports: Imports) -> None:
        registry, handle, is_usable = self._backend.registry, None, False
        try:
            with suppress(ToolrunError):
                handle = self._create_handle(imports)
                # The first call of a worker receives the output of its imports.
                call = handle.send_request(CallRequest, _PROBE_ARGUMENTS)
                is_usable = call.value is True and not (call.get_output_text(1) or call.get_output_text(2))
        finally:
            with registry.lock:
                if handle and is_usable:
                    self._templates[imports], registry.recent_imports, handle = handle, imports, None
                    if len(self._templates) > _MAX_TEMPLATE_COUNT:
                        handle = self._templates.pop(next(iter(self._templates)))
                else:
                    if len(self._rejected_imports) == _MAX_REJECTED_COUNT:
                        self._rejected_imports.pop()
                    self._rejected_imports.add(imports)
                if handle:
                    registry.drain_pools({handle.pool})
                if start := self._starts.pop(imports, None):
                    start[2].set()
