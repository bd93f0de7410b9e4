"""Records the host names that a command without a network grant looks up, whatever it prints about the failure.

Without /etc/resolv.conf, a resolver sends its queries to port 53 of the loopback interface, where the worker listens.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress

from toolrun_worker.denial_tracking import record_denial
from toolrun_worker.protocol.messages import DeniedAccess

_HEADER_BYTES = 12
_MAX_QUERY_BYTES = 512
# The flags of a response with recursion and the error code SERVFAIL, then one question and no other records.
_FAILURE_HEADER = b"\x81\x82\x00\x01" + bytes(6)
# The record types A and AAAA, in the class IN.
_ADDRESS_QUESTIONS = (b"\x00\x01\x00\x01", b"\x00\x1c\x00\x01")

# The function that the worker must call when a descriptor is readable, while it waits for a command.
query_handlers: dict[int, Callable[[], bool]] = {}


def install_query_handler(server_socket: socket.socket) -> None:
    """Add the bound UDP `server_socket` to `query_handlers`."""
    server_socket.setblocking(False)
    query_handlers[server_socket.fileno()] = lambda: reject_query(server_socket, record_denial)


def reject_pending_queries() -> None:
    """Handle the queries that remain once all processes of a command have exited, so that no later call gets them."""
    for handle_query in query_handlers.values():
        while handle_query():
            pass


def reject_query(server_socket: socket.socket, on_denial: Callable[[DeniedAccess], object]) -> bool:
    """Answer one query with an error, and pass its name to `on_denial`. Return False if there was none."""
    try:
        query, client_address = server_socket.recvfrom(_MAX_QUERY_BYTES)
    except BlockingIOError:
        return False
    labels, offset = [], _HEADER_BYTES
    while offset < len(query) and (length := query[offset]):
        labels.append(query[offset + 1 : offset + 1 + length])
        offset += 1 + length
    if query[offset + 1 : offset + 5] in _ADDRESS_QUESTIONS:
        on_denial(DeniedAccess("network", b".".join(labels)))
    with suppress(OSError):
        server_socket.sendto(query[:2] + _FAILURE_HEADER + query[_HEADER_BYTES : offset + 5], client_address)
    return True
