"""Runs the `before_call` and `after_call` hooks, starts spans, and counts calls for `Executor.stats`."""

import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from toolrun.errors import CallRefused, ToolrunError
from toolrun.results import CallRecord, Denial, ToolStats
from toolrun_runtimes.formatting import log_exception

if TYPE_CHECKING:
    from toolrun.execution.binding import ToolBinding
    from toolrun.execution.interfaces import ToolHandle
    from toolrun.execution.tracing import CallSpan
    from toolrun.supervisor.protocol import PendingCall

BeforeCallHook = Callable[[str, dict[str, Any]], object]
AfterCallHook = Callable[[CallRecord], object]

# The ID that a model gave to the call that is about to start, for its span.
model_call_id: ContextVar[object] = ContextVar("model_call_id", default=None)


def is_tracing_enabled() -> bool:
    """Return whether the program has set an OpenTelemetry tracer provider, which it may do at any time.

    The public `get_tracer_provider` would import the library, and read the environment in every call.
    """
    return (
        "opentelemetry.trace" in sys.modules
        and getattr(sys.modules["opentelemetry.trace"], "_TRACER_PROVIDER", None) is not None
    )


class CallObserver:
    """The hooks of one executor, and its call and failure counts by tool name."""

    def __init__(self, before_call: BeforeCallHook | None, after_call: AfterCallHook | None) -> None:
        self.has_hooks = bool(before_call or after_call)
        self.call_counts: defaultdict[str, int] = defaultdict(int)
        self.failure_counts: defaultdict[str, int] = defaultdict(int)
        self._before_call = before_call
        self._after_call = after_call

    def run_before_hook(self, binding: ToolBinding, arguments: dict[str, Any]) -> None:
        """Run `before_call`, and raise `CallRefused` if it returns False."""
        result = self._before_call(binding.name, arguments) if self._before_call else None
        if isinstance(result, Awaitable):
            raise TypeError("`before_call` must be a synchronous function: an `async def` cannot reject a call.")
        if result is False:
            raise CallRefused(f"`{binding.name}` was not run: the `before_call` hook rejected it.", tool=binding.name)

    def record_batch(
        self,
        binding: ToolBinding,
        item_arguments: list[dict[str, Any]],
        values: list[Any],
        errors: list[ToolrunError],
        elapsed_seconds: float,
        denials: tuple[Denial, ...],
    ) -> None:
        """Record one call for each of `values` and then `errors`, with an equal share of `elapsed_seconds`."""
        is_traced = is_tracing_enabled()
        if not self.has_hooks and not is_traced:
            self.call_counts[binding.name] += len(values) + len(errors)
            self.failure_counts[binding.name] += len(errors)
            return
        item_errors = [*[None] * len(values), *errors]
        for index, error in enumerate(item_errors):
            # The arguments are missing if tracing began during the batch.
            arguments = item_arguments[index] if index < len(item_arguments) else {}
            item_seconds = elapsed_seconds / len(item_errors)
            if is_traced:
                span = _start_span(binding, arguments, None, item_seconds)
                if error is None:
                    span.record_result(values[index])
                span.end(error)
            self.record_call(binding, arguments, error, item_seconds, denials)

    def record_call(
        self,
        binding: ToolBinding,
        arguments: dict[str, Any],
        error: BaseException | None,
        elapsed_seconds: float,
        denials: tuple[Denial, ...],
    ) -> None:
        """Count a completed call, and run `after_call`."""
        self.call_counts[binding.name] += 1
        if error is not None:
            self.failure_counts[binding.name] += 1
        if self._after_call:
            content_hash, start_time = binding.content_hash, time.time() - elapsed_seconds
            record = CallRecord(binding.name, content_hash, arguments, start_time, elapsed_seconds, error, denials)
            try:
                self._after_call(record)
            except Exception:
                # The tool has already run, so its result must still reach the caller.
                log_exception("The `after_call` hook failed.")

    def get_stats(self, tool_handles: Iterable[ToolHandle]) -> dict[str, ToolStats]:
        """Return the counts for each name, with the statistics of its pools. `run_code` can have several handles."""
        pool_stats: defaultdict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for handle in tool_handles:
            pool_stats[handle.binding.name].append(handle.get_stats())
        return {
            name: ToolStats(self.call_counts[name], self.failure_counts[name], *map(sum, zip(*stats, strict=True)))
            for name, stats in pool_stats.items()
        }


class CallHookContext:
    """Runs the hooks around one call or stream. The body adds its denials to the list that `__enter__` returns.

    The span of a stream does not become the current one, because the consumer's code runs between the items.
    """

    __slots__ = ("_arguments", "_binding", "_denials", "_is_stream", "_observer", "_span", "_started_at")

    def __init__(
        self, observer: CallObserver, binding: ToolBinding, arguments: dict[str, Any], is_stream: bool = False
    ) -> None:
        self._is_stream = is_stream
        self._span: CallSpan | None = None
        self._observer, self._binding, self._arguments = observer, binding, arguments
        self._denials: list[Denial] = []
        self._started_at = time.monotonic()

    def record_result(self, call: PendingCall) -> None:
        """Record the denials and the value of the successful `call`."""
        self._denials += call.denials
        if self._span:
            self._span.record_result(call.value, call.redactor.credentials)

    def __enter__(self) -> list[Denial]:
        if is_tracing_enabled():
            self._span = _start_span(self._binding, self._arguments, model_call_id.get(), 0)
            if not self._is_stream:
                # The ID does not belong to the nested calls of this one.
                model_call_id.set(None)
                self._span.make_current()
        if self._observer.has_hooks:
            try:
                self._observer.run_before_hook(self._binding, self._arguments)
            except BaseException as error:
                self.__exit__(None, error, None)
                raise
        return self._denials

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._denials += error.denied if isinstance(error, ToolrunError) else ()
            # Closing a stream early is not a failure.
            error = None if isinstance(error, GeneratorExit) else error
        elapsed_seconds = time.monotonic() - self._started_at
        if self._span:
            self._span.end(error)
        self._observer.record_call(self._binding, self._arguments, error, elapsed_seconds, tuple(self._denials))


def _start_span(binding: ToolBinding, arguments: dict[str, Any], call_id: object, elapsed_seconds: float) -> CallSpan:
    from toolrun.execution.tracing import CallSpan

    return CallSpan(binding, arguments, call_id, elapsed_seconds)
