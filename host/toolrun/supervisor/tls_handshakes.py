"""Gives a call the outcome of the TLS handshakes that it has started with the egress proxy.

A client that rejects the proxy's certificate can end its call before the proxy has noticed. The call's denials are
therefore collected only when those handshakes have ended, or after a short timeout.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from toolrun.supervisor.denial_attribution import record_proxy_denial
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport
from toolrun_worker.protocol.messages import DeniedAccess

_TIMEOUT_SECONDS = 0.25
# For each handshake in progress, the event of its end, and the calls that were running when it started.
_waiting_calls: dict[threading.Event, list[PendingCall]] = {}


@contextmanager
def track_handshake(transport: WorkerTransport) -> Iterator[Callable[[str], None]]:
    """Make the running calls of `transport` wait for the body. Yield the function that records the body's report."""
    router, has_ended = transport.protocol.output_router, threading.Event()
    with transport.lock:
        _waiting_calls[has_ended] = calls = router.list_running_calls()
        for call in calls:
            # The denials of a successful call are collected only if it has this.
            call.ensure_captured_output()

    def record_report(report: str) -> None:
        with transport.lock:
            if len(calls) == 1 and has_ended in _waiting_calls:
                record_proxy_denial(calls, router.log, DeniedAccess("network", report.encode()))
                router.on_denial()
                return
        transport.record_denied_host(report)

    try:
        yield record_report
    finally:
        has_ended.set()
        _waiting_calls.pop(has_ended, None)


def wait_for_handshakes(call: PendingCall) -> None:
    """Block until the handshakes that started during `call` have ended. Must not be called on the proxy thread."""
    deadline = monotonic() + _TIMEOUT_SECONDS
    for has_ended, calls in _waiting_calls.copy().items():
        if any(waiting_call is call for waiting_call in calls) and not has_ended.wait(deadline - monotonic()):
            # A later report goes to the call that is running then, or to the log.
            _waiting_calls.pop(has_ended, None)
