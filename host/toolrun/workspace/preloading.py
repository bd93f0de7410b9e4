"""`PreloadingHandle`: the handle of a sandbox whose interpreter may have done some imports in advance.

The imports are kept only if the first call starts with them. Otherwise the interpreter restarts before that call, so
the code cannot observe them.
"""

import os
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, override

from toolrun.execution.binding import ToolBinding
from toolrun.execution.call_runner import CallRunner
from toolrun.execution.local_handle import LocalToolHandle
from toolrun.execution.pool import WorkerPool
from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.protocol.leading_imports import find_leading_imports
from toolrun_worker.protocol.messages import Request

_MAX_CHECKED_ENTRIES = 1000


class _Usage:
    is_unused = True


class PreloadingHandle(LocalToolHandle):
    """Runs code in the working directory `directory`.

    Attributes:
        preloaded_imports: The imports that the running interpreter did when it started.
    """

    def __init__(self, binding: ToolBinding, pool: WorkerPool, runner: CallRunner, directory: str) -> None:
        super().__init__(binding, pool, runner)
        self.preloaded_imports: tuple[str, ...] = ()
        self._directory = directory
        # An object, because the copies that `bind_nested_handler` makes must share it.
        self._usage = _Usage()
        self._lock = InterruptSafeLock()

    @override
    def send_request(self, request_type: type[Request], value: Any, timeout: float | None = None) -> PendingCall:
        if self._usage.is_unused:
            self.prepare_first_call(value["source"])
        return LocalToolHandle.send_request(self, request_type, value, timeout)

    @override
    def send_request_async(
        self, request_type: type[Request], value: Any, timeout: float | None = None
    ) -> Coroutine[Any, Any, PendingCall]:
        if self._usage.is_unused:
            self.prepare_first_call(value["source"])
        return LocalToolHandle.send_request_async(self, request_type, value, timeout)

    def prepare_first_call(self, source: str) -> None:
        """Restart the interpreter if this is the first call, and `source` does not start with the imports."""
        with self._lock:
            if not self._usage.is_unused:
                return
            imports, preloaded_imports = find_leading_imports(source), self.preloaded_imports
            if imports or preloaded_imports:
                self.pool.registry.recent_imports = imports
            if preloaded_imports and (imports[: len(preloaded_imports)] != preloaded_imports or self._has_code_files()):
                self.pool.stop_workers()
            self._usage.is_unused = False

    def _has_code_files(self) -> bool:
        """Return whether the working directory has an entry that could replace a module or configure one."""
        with suppress(OSError), os.scandir(self._directory) as entries:
            return any(
                index == _MAX_CHECKED_ENTRIES
                or entry.name.endswith((".py", ".pyc", ".so", "rc", ".env"))
                or os.path.lexists(f"{entry.path}/__init__.py")
                for index, entry in enumerate(entries)
            )
        return True
