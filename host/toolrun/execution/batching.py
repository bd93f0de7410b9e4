"""`Executor.map`: reads items lazily, runs them in concurrent batches, and yields the results in order.

Only a bounded number of batches run ahead of the consumer, so an infinite iterable uses constant memory. Each batch
blocks a thread of its own. That is cheap relative to a batch, and responses are read even while the consumer is busy.
"""

import copy
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, Self

from toolrun.errors import ToolrunError
from toolrun.execution.arguments import normalize_arguments
from toolrun.execution.background import run_cleanup
from toolrun.execution.hooks import CallObserver, is_tracing_enabled
from toolrun.execution.interfaces import ToolHandle
from toolrun_worker.serialization.msgpack_codec import encode_normalized_values

_MAX_BATCH_BYTES = 2**18
# Advancing these runs no code of the caller, which could modify an earlier item.
_SEQUENCE_ITERATOR_TYPES: tuple[type, ...] = (type(iter([])), type(iter(())))

# For each item, its encoded arguments or the error that rejected it before it was sent.
_Batch = list[bytes | ToolrunError]
# For each item its value or error, and whether there is any error.
_BatchOutcome = tuple[list[Any], bool]


class MapIterator(itertools.chain[Any]):
    """The results of `Executor.map`, in input order.

    As with the built-in `map`, iteration can continue after an item has raised. Closing the iterator or dropping the
    last reference to it cancels the remaining items.
    """

    _batches: Generator[Iterable[Any]]
    # Keeps the executor alive, because it closes when it is garbage-collected.
    _owner: object

    @classmethod
    def from_batches(cls, batches: Generator[Iterable[Any]], owner: object) -> Self:
        """Return an iterator over the results in `batches`, which holds a reference to `owner`."""
        results = cls.from_iterable(batches)
        assert isinstance(results, cls)
        results._batches, results._owner = batches, owner
        return results

    def close(self) -> None:
        """Cancel the remaining items and discard the unread results."""
        self._batches.close()
        with suppress(ToolrunError):
            deque(self, maxlen=0)


class BatchMapper:
    """The state of one `map`. The handle's `BatchSender` decides the batch size and where a batch runs."""

    def __init__(
        self, tool_handle: ToolHandle, observer: CallObserver, timeout: float | None, return_exceptions: bool
    ) -> None:
        self._binding = tool_handle.binding
        self._pool = tool_handle.pool
        self._sender = tool_handle.create_batch_sender(timeout)
        self._observer = observer
        self._return_exceptions = return_exceptions
        self._items: Iterator[Any] = iter(())

    def iterate_batches(self, items: Iterator[Any]) -> Generator[Iterable[Any]]:
        """Yield iterables of results. An exception from `items` is raised after the results that precede it."""
        self._items = items
        futures: deque[Future[_BatchOutcome]] = deque()
        threads = ThreadPoolExecutor(self._pool.max_workers, thread_name_prefix="toolrun-map")
        next_index, is_exhausted, input_error = 0, False, None
        try:
            while futures or not is_exhausted:
                while not is_exhausted and len(futures) <= self._sender.concurrency:
                    batch: _Batch = []
                    item_arguments: list[Any] = []
                    try:
                        is_exhausted = self._fill_batch(batch, item_arguments)
                    except Exception as error:
                        is_exhausted, input_error = True, error
                    if batch:
                        futures.append(
                            threads.submit(copy_context().run, self._run_batch, batch, item_arguments, next_index)
                        )
                        next_index += len(batch)
                if futures:
                    if (seconds := self._sender.slow_batch_seconds) and wait([futures[0]], seconds).not_done:
                        self._sender.handle_slow_batch()
                        continue
                    results, has_errors = futures[0].result()
                    if has_errors:
                        yield from _iterate_results(results, self._return_exceptions)
                    else:
                        yield results
                    futures.popleft()
            if input_error:
                raise input_error
        finally:
            run_cleanup(lambda: self._cancel_unread_batches(threads, futures))

    def _cancel_unread_batches(self, threads: ThreadPoolExecutor, futures: Iterable[Future[_BatchOutcome]]) -> None:
        self._sender.cancel_batches()
        threads.shutdown(cancel_futures=True)
        for future in futures:
            if not future.cancelled() and not future.exception():
                for error in filter(ToolrunError.__instancecheck__, future.result()[0]):
                    self._pool.requeue_state_loss(error)

    def _fill_batch(self, batch: _Batch, item_arguments: list[Any]) -> bool:
        """Append the next items to `batch`, and their arguments for the hooks. Return whether there are no more."""
        binding, observer, batch_size, batch_bytes = self._binding, self._observer, self._sender.batch_size, 0
        is_observed = observer.has_hooks or is_tracing_enabled()
        if not is_observed and type(self._items) in _SEQUENCE_ITERATOR_TYPES and self._fill_with_plain_items(batch):
            return False
        for item in itertools.islice(self._items, batch_size):
            try:
                arguments = item if type(item) is dict else normalize_arguments(binding.name, item)
                if is_observed:
                    item_arguments.append(arguments)
                    observer.run_before_hook(binding, arguments)
                batch.append(payload := binding.encode_payload(arguments))
            except ToolrunError as error:
                batch.append(error)
                item_arguments += [{}] * (len(batch) - len(item_arguments))
                continue
            batch_bytes += len(payload)
            if batch_bytes > _MAX_BATCH_BYTES:
                return False
        return len(batch) < batch_size

    def _fill_with_plain_items(self, batch: _Batch) -> bool:
        """Append the next items and return True, unless one needs conversion or is invalid, or there are none."""
        next_items = itertools.islice(self._items, self._sender.batch_size)
        items, payloads = encode_normalized_values(next_items, _MAX_BATCH_BYTES)
        if payloads and set(map(type, items)) == {dict} and max(map(len, payloads)) <= self._binding.max_payload_bytes:
            batch += payloads
            return True
        self._items = itertools.chain(items, self._items)
        return False

    def _run_batch(self, batch: _Batch, item_arguments: list[Any], start_index: int) -> _BatchOutcome:
        """Send `batch` until every item has a result. A send may complete only a prefix."""
        results: list[Any] = []
        has_errors = False
        while len(results) < len(batch) and not self._sender.is_cancelled:
            offset, started_at = len(results), monotonic()
            payloads: list[Any] = list(itertools.takewhile(bytes.__instancecheck__, batch[offset:]))
            # Without payloads, the next item was rejected before it could be sent.
            rejected: list[Any] = batch[offset : offset + 1]
            values, errors, denials = self._sender.send_batch(payloads) if payloads else ([], rejected, ())
            first_error_index = start_index + offset + len(values)
            error_indexes = range(first_error_index, first_error_index + len(errors))
            errors = [_copy_with_index(error, error_indexes[i], error_indexes) for i, error in enumerate(errors)]
            elapsed_seconds = monotonic() - started_at
            self._observer.record_batch(
                self._binding, item_arguments[offset:], values, errors, elapsed_seconds, denials
            )
            results += values + errors
            has_errors = has_errors or bool(errors)
        return results, has_errors


def _iterate_results(results: list[Any], return_exceptions: bool) -> Iterator[Iterable[Any]]:
    """Remove each result from `results` as it is yielded, so that the list holds only the unread ones."""
    results.reverse()
    while results:
        result = results.pop()
        yield _raise_on_iteration(result) if isinstance(result, ToolrunError) and not return_exceptions else [result]


def _raise_on_iteration(error: BaseException) -> Iterator[Any]:
    raise error
    yield


def _copy_with_index(error: ToolrunError, index: int, failed_indexes: range) -> ToolrunError:
    """Return a copy of `error` for the item at `index`. The items at `failed_indexes` failed together."""
    label = f"Item {index}"
    if len(failed_indexes) > 1:
        label += f" (items {failed_indexes[0]} to {failed_indexes[-1]} were in one batch, and any may be the cause)"
    item_error = copy.copy(error)
    item_error.args, item_error.index = (f"{label}: {error}",), index
    return item_error
