"""The order in which the monitor answers the host and checks its workers."""

import itertools
import socket
from contextlib import ExitStack
from unittest.mock import Mock

from toolrun_worker.monitor import main


def test_all_waiting_requests_are_answered_before_next_scan(monkeypatch):
    # Each scan appears to take longer than the interval between two scans.
    monkeypatch.setattr(main, "monotonic", itertools.count(1000, 1000).__next__)
    events = []

    def create_worker(config, fds):
        host_socket, reaper_socket = (stack.enter_context(socket.socket(fileno=fd)) for fd in fds[:2])
        return Mock(
            host_socket=host_socket,
            reaper_socket=reaper_socket,
            handle_host_request=lambda: host_socket.recv(1) and not events.append("request"),
            enforce_limits=lambda *_: events.append("check"),
        )

    monkeypatch.setattr(main, "MonitoredWorker", create_worker)
    monkeypatch.setattr(main, "_decode_config", bytes)
    monkeypatch.setattr(main, "_FDS_PER_REGISTRATION", 2)
    with ExitStack() as stack:
        registration_socket, monitor_socket = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        monitor = main._Monitor(monitor_socket)
        for _ in range(5):
            host_socket, host_peer, _, reaper_peer = map(stack.enter_context, socket.socketpair() + socket.socketpair())
            socket.send_fds(registration_socket, [b"C"], [host_peer.fileno(), reaper_peer.fileno()])
            monitor._register_worker()
            host_socket.send(b"R")
            host_socket.close()
        registration_socket.close()
        monitor.run_event_loop()
    assert events[:6] == [*["request"] * 5, "check"]
