"""The interpreter of a workspace: runs each string of source in the same `__main__` module.

The host interrupts a call with SIGINT, and repeats the signal until the call ends. The handler raises
`KeyboardInterrupt` at most once in each call, and never between calls. It defers the exception during an import by
toolrun or of the standard library, and until toolrun's own code returns, unless that code is blocked.

Code with top-level `await` runs in one event loop, which lasts for the life of the interpreter and runs only during
such a call.
"""

from __future__ import annotations

# The wrappers in `signal` convert values to enums, which would take longer than the rest of a short call.
import _signal as signal  # type: ignore[import-not-found]
import linecache
import os
import sys
from contextlib import suppress
from time import monotonic
from types import CodeType, CoroutineType, FrameType
from typing import TYPE_CHECKING, Any

from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.display import discard_images
from toolrun_worker.loaders.inline_code import (
    FILE_NAME,
    VALUE_NAME,
    compile_source,
    convert_last_value,
    evaluate_code,
    install_code_hooks,
)
from toolrun_worker.loaders.interrupt_safety import find_own_frame, is_in_protected_import
from toolrun_worker.nested_calls.functions import NestedCallTool
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME, WorkspaceSpec

if TYPE_CHECKING:
    import asyncio

# Tracebacks show the lines of this many earlier calls that defined a function or a class.
_MAX_CACHED_SOURCES = 1000
# An expression and statements, so that the page faults of both compilation modes precede the first call.
_WARM_UP_SOURCES = ("0 + 0", "if 0: _ = 0\n0")
# Half of the grace period. Only the conversion of a large value runs this long, and it has no state to corrupt.
_MAX_DEFERRAL_SECONDS = 0.5


def load_tools(spec: WorkspaceSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the single tool `run_code`. As in a notebook, the code can import modules from its directory."""
    sys.path.insert(0, os.getcwd())
    install_code_hooks()
    tool = NestedCallTool(_Interpreter(), max_output_bytes)
    for source in _WARM_UP_SOURCES:
        tool.call_tool({"source": source, "inputs": {}})
    return {CODE_TOOL_NAME: tool}


class _Interpreter(LoadedTool):
    def __init__(self) -> None:
        self._namespace = vars(sys.modules["__main__"])
        self._is_interruptible = False
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._main_task: asyncio.Task[None] | None = None
        # The frame and instruction at the last deferred signal, and the time of the first.
        self._deferral: tuple[FrameType, int, float] | None = None
        self._source_number, self._file_name = 1, FILE_NAME
        self._interrupt_handler = self._handle_interrupt
        signal.signal(signal.SIGINT, self._interrupt_handler)

    def call_tool(self, arguments: dict[str, Any]) -> object:
        namespace = self._namespace
        namespace.update(arguments["inputs"])
        try:
            self._is_interruptible = True
            code = compile_source(arguments["source"], self._file_name)
            if CodeType in map(type, code.co_consts):
                self._advance_file_name()
            if coroutine := evaluate_code(code, namespace):
                self._run_coroutine(coroutine)
            return convert_last_value(namespace.get(VALUE_NAME))
        except BaseException:
            discard_images()
            raise
        finally:
            self._is_interruptible = False
            if self._deferral:
                self._deferral = None
                if sys.getprofile() == self._raise_on_return:
                    sys.setprofile(None)
            namespace.pop(VALUE_NAME, None)
            if signal.getsignal(signal.SIGINT) is not self._interrupt_handler:
                signal.signal(signal.SIGINT, self._interrupt_handler)

    def get_private_event_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._event_loop

    def _advance_file_name(self) -> None:
        """Keep the source under the current name, because a function that it defines may raise in a later call."""
        self._source_number += 1
        self._file_name = f"<code {self._source_number}>"
        linecache.cache.pop(f"<code {self._source_number - _MAX_CACHED_SOURCES}>", None)

    def _handle_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        if not self._is_interruptible or is_in_protected_import(frame):
            return
        task = self._main_task
        if task and not sys.modules["asyncio"].current_task(task.get_loop()):
            self._is_interruptible = False
            # An exception in the event loop's own code could lose a callback.
            task.get_loop().call_soon_threadsafe(task.cancel)
        elif not (own_frame := find_own_frame(frame)) or not self._defer_interrupt(own_frame):
            self._is_interruptible = False
            raise KeyboardInterrupt

    def _defer_interrupt(self, own_frame: FrameType) -> bool:
        """Return false if `own_frame` is blocked: two signals have found it at one instruction, as in a nested call."""
        last_frame, last_instruction, deferred_at = self._deferral or (None, 0, monotonic())
        self._deferral = own_frame, own_frame.f_lasti, deferred_at
        # A loop that prints spends most of its time in toolrun's code, so every repeated signal could miss it.
        if sys.getprofile() is None:
            sys.setprofile(self._raise_on_return)
        is_blocked = last_frame is own_frame and last_instruction == own_frame.f_lasti
        return not is_blocked and monotonic() < deferred_at + _MAX_DEFERRAL_SECONDS

    def _raise_on_return(self, frame: FrameType, event: str, argument: object) -> None:
        """A profile function that raises the deferred exception when toolrun's code returns to other code."""
        if not self._is_interruptible:
            sys.setprofile(None)
        elif event == "return" and not (find_own_frame(frame.f_back) or is_in_protected_import(frame)):
            self._is_interruptible = False
            raise KeyboardInterrupt

    def _run_coroutine(self, coroutine: CoroutineType[Any, Any, None]) -> None:
        self._is_interruptible = False
        import asyncio

        if self._event_loop is None or self._event_loop.is_closed():
            self._event_loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._event_loop)
        self._main_task = task = self._event_loop.create_task(coroutine)
        try:
            self._is_interruptible = True
            self._event_loop.run_until_complete(task)
        finally:
            # After a `KeyboardInterrupt` in another task, this one would otherwise resume in a later call.
            while task.cancel():
                with suppress(BaseException):
                    self._event_loop.run_until_complete(task)
            self._main_task = None
