"""The protocols through which `Executor` uses tools, whether their workers are local or on a Ray cluster."""

import copy
from collections.abc import AsyncGenerator, Generator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

from toolrun.errors import ToolrunError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.lease import PooledWorker
from toolrun.results import Denial
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.protocol.messages import Request

if TYPE_CHECKING:
    from toolrun.supervisor.nested_channel import NestedCaller

# The values of the first items of a batch, the errors of the items directly after those, and the denials.
# Any remaining items have not started.
BatchProgress = tuple[list[Any], list[ToolrunError], tuple[Denial, ...]]


class ToolPool(Protocol):
    """The workers of one tool group under one policy.

    Attributes:
        max_workers: The maximum number of workers.
        state_names: Describes the in-memory state of the tools. Empty if they are stateless.
        is_draining: Whether no name maps to this pool any more, so it keeps no idle worker.
        workers: The workers that run on behalf of this process. A remote pool has none.
    """

    max_workers: int
    state_names: tuple[str, ...]
    is_draining: bool
    workers: Sequence[PooledWorker]

    @property
    def is_running(self) -> bool:
        """Whether the pool has a started worker."""

    @property
    def is_busy(self) -> bool:
        """Whether any caller is using or waiting for a worker."""

    def get_stats(self) -> tuple[int, int, int]:
        """Return the restart count, the worker count and the memory of the workers in bytes."""

    def prestart_worker(self, tool_name: str) -> None:
        """Block until a worker has loaded the tool."""

    def suspend_loop_leases(self) -> None:
        """Let other callers run ahead of the tasks of the current thread's event loop, which is about to be blocked."""

    def requeue_state_loss(self, error: ToolrunError) -> None:
        """Take back an `error` that no caller will receive. If it has `state_lost`, the next call reports the loss."""

    def drain_workers(self) -> None:
        """Set `is_draining` and stop the idle workers, without waiting. Requires the registry lock."""

    def stop_workers(self) -> None:
        """Stop all workers, which aborts their calls, and wait for them to exit. A later call starts a new one."""


class BatchSender(Protocol):
    """Sends the batches of one `map`, and adapts their size and concurrency to the measured time per item.

    Attributes:
        batch_size: The number of items to put in the next batch.
        concurrency: The number of batches to keep in flight after the one whose results are next.
        slow_batch_seconds: If set, `handle_slow_batch` must be called whenever a wait for results takes this long.
        is_cancelled: Whether `cancel_batches` has been called.
    """

    batch_size: int
    concurrency: int
    slow_batch_seconds: float | None = None
    is_cancelled: bool

    def send_batch(self, payloads: list[bytes]) -> BatchProgress:
        """Run a prefix of the encoded items, and block until it is done. May be called from several threads."""

    def handle_slow_batch(self) -> None:
        """Adapt `concurrency` to a batch that has not finished yet."""
        return

    def cancel_batches(self) -> None:
        """Stop the batches in flight where that loses no state, and send no more."""


class ToolHandle(Protocol):
    """A tool name bound to a policy and a pool. Every call goes through one of these methods.

    A `timeout` of None means the timeout of the policy.
    """

    binding: ToolBinding
    nested_handler: NestedCaller | None = None

    # Not defined at run time, so that a subclass can have a plain attribute, which is faster to load.
    if TYPE_CHECKING:

        @property
        def pool(self) -> ToolPool:
            """The pool that runs the tool."""

    def get_stats(self) -> tuple[int, int, int]:
        """Like `ToolPool.get_stats`, for all workers that run the tool."""
        return self.pool.get_stats()

    def bind_nested_handler(self, handler: NestedCaller | None) -> Self:
        """Return a copy whose `send_request` and `send_request_async` pass the nested calls of code to `handler`."""
        if handler is self.nested_handler:
            return self
        handle = copy.copy(self)
        handle.nested_handler = handler
        return handle

    def send_request(self, request_type: type[Request], value: object, timeout: float | None = None) -> PendingCall:
        """Send `value` to a worker and return the completed call. Raise `ToolrunError` if it failed."""

    async def send_request_async(
        self, request_type: type[Request], value: object, timeout: float | None = None
    ) -> PendingCall:
        """Like `send_request`, for a task in an event loop."""

    def create_batch_sender(self, timeout: float | None) -> BatchSender:
        """Return the sender for one `map`, with `timeout` for each item."""

    def open_stream(self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]) -> Generator[Any]:
        """Return the items of a generator tool, with `timeout` for each. Denials are added to `denials`."""

    def open_stream_async(
        self, arguments: dict[str, Any], timeout: float | None, denials: list[Denial]
    ) -> AsyncGenerator[Any]:
        """Like `open_stream`, for a task in an event loop."""
