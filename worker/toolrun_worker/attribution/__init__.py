"""Determines the call that running code works for, so that its output and its denials reach that call's caller.

That call is the code's *owner*. Output whose owner has already returned goes to the host's log. Code that has no
owner, such as a thread of a native library, writes descriptor output (see `protocol.output_records`).

- `streams`: `sys.stdout` and `sys.stderr`, which label each write with its owner
- `propagation`: passes the owner to threads, thread pools and the consumers of queues
- `child_processes`: labels the output of the children of `subprocess` and `os.system`
- `progress`: sends progress reports
"""

from __future__ import annotations

from _thread import _local
from contextvars import ContextVar

from msgspec import Struct

from toolrun_worker.protocol.output_records import NO_REQUEST_ID


class CallContext(Struct, eq=False, gc=False):
    """One call, batch or stream, or the import of the tools."""

    # For a stream, the ID of its latest request.
    request_id: int
    # The time for which the output of that request was blocked because the host was not reading.
    stalled_seconds: float = 0
    # Set by each write. A batch resets it between its items.
    has_output: bool = False


class _ThreadState(_local):
    # The owner of the code that started this thread. A new thread does not inherit context variables.
    starting_call: CallContext | None = None


# The owner of code that may be working for either of two calls.
AMBIGUOUS_CALL = CallContext(NO_REQUEST_ID)

current_call: ContextVar[CallContext | None] = ContextVar("current_call")
thread_state = _ThreadState()
# The requests that have started and have no response yet.
running_request_ids: set[int] = set()


def get_current_call() -> CallContext | None:
    """Return the owner of the calling code."""
    return current_call.get(thread_state.starting_call)


def is_running(call: CallContext | None) -> bool:
    """Return whether `call` has a request in progress."""
    return call is not None and call.request_id in running_request_ids
