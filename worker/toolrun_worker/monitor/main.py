"""The monitor's event loop. It checks active workers on every tick, and all workers in a less frequent full scan."""

from __future__ import annotations

import os
import select
import socket
from time import monotonic
from typing import NoReturn

import msgspec

from toolrun_worker.monitor.monitored_worker import MonitoredWorker
from toolrun_worker.protocol.control import (
    CHECK_TICK_SECONDS,
    MAX_PACKET_BYTES,
    MonitorConfig,
    compute_scan_interval,
)
from toolrun_worker.sandbox.syscalls import PR_SET_DUMPABLE, prctl

_FDS_PER_REGISTRATION = 6

_decode_config = msgspec.msgpack.Decoder(MonitorConfig).decode


def run_monitor(registration_fd: int) -> NoReturn:
    """Monitor the workers that the host registers. Exit when it has closed `registration_fd` and all workers."""
    try:
        # Descriptors 0 to 2 are the fork server's socket. The host must get an error from it if the server exits.
        null_fd = os.open(os.devnull, os.O_RDWR)
        for stdio_fd in range(3):
            os.dup2(null_fd, stdio_fd)
        os.close(null_fd)
        prctl(PR_SET_DUMPABLE, 0)
        _Monitor(socket.socket(fileno=registration_fd)).run_event_loop()
    finally:
        os._exit(0)


class _Monitor:
    def __init__(self, registration_socket: socket.socket) -> None:
        self._registration_socket = registration_socket
        self._is_host_connected = True
        self._epoll = select.epoll()
        self._epoll.register(registration_socket, select.EPOLLIN)
        self._workers: set[MonitoredWorker] = set()
        self._active_workers: set[MonitoredWorker] = set()
        # The sockets that are registered in `_epoll`.
        self._workers_by_fd: dict[int, MonitoredWorker] = {}

    def run_event_loop(self) -> None:
        last_tick_at = last_scan_at = 0.0
        while self._is_host_connected or self._workers:
            next_scan_at = last_scan_at + compute_scan_interval(len(self._workers))
            next_tick_at = last_tick_at + CHECK_TICK_SECONDS if self._active_workers else next_scan_at
            timeout_seconds = max(next_tick_at - monotonic(), 0) if self._workers else None
            self._handle_ready_events(timeout_seconds)
            now = monotonic()
            if now < next_tick_at:
                continue
            last_tick_at = now
            if now >= next_scan_at:
                last_scan_at = now
            for worker in list(self._workers if now >= next_scan_at else self._active_workers):
                self._check_worker(worker)

    def _handle_ready_events(self, timeout_seconds: float | None) -> None:
        """Handle as many events as are ready at once. If a scan outlasts a tick, a request then waits for only one."""
        events = self._epoll.poll(timeout_seconds)
        for index in range(len(events)):
            # Handling an event can close a file descriptor that a later event refers to, so each is polled again.
            for fd, _ in self._epoll.poll(0, 1) if index else events[:1]:
                self._handle_event(fd)

    def _check_worker(self, worker: MonitoredWorker) -> None:
        try:
            if worker.enforce_limits(monotonic(), worker in self._active_workers):
                self._active_workers.add(worker)
            else:
                self._active_workers.discard(worker)
        except Exception as error:
            worker.handle_failure(error)

    def _handle_event(self, fd: int) -> None:
        if (worker := self._workers_by_fd.get(fd)) is None:
            self._register_worker()
            return
        self._active_workers.add(worker)
        try:
            if fd == worker.reaper_socket.fileno():
                if not worker.receive_sandbox_report():
                    self._unregister_socket(worker.reaper_socket)
            elif not worker.handle_host_request():
                self._remove_worker(worker)
        except Exception as error:
            worker.handle_failure(error)

    def _register_worker(self) -> None:
        packet, fds, _, _ = socket.recv_fds(self._registration_socket, MAX_PACKET_BYTES, _FDS_PER_REGISTRATION)
        if not packet:
            self._is_host_connected = False
            self._epoll.unregister(self._registration_socket)
        elif len(fds) < _FDS_PER_REGISTRATION:
            # The monitor is out of file descriptors. The reaper reads EOF, and kills the worker.
            for fd in fds:
                os.close(fd)
        else:
            worker = MonitoredWorker(_decode_config(packet), fds)
            self._workers.add(worker)
            for worker_socket in (worker.reaper_socket, worker.host_socket):
                self._epoll.register(worker_socket, select.EPOLLIN)
                self._workers_by_fd[worker_socket.fileno()] = worker

    def _unregister_socket(self, worker_socket: socket.socket) -> None:
        if self._workers_by_fd.pop(worker_socket.fileno(), None):
            self._epoll.unregister(worker_socket)

    def _remove_worker(self, worker: MonitoredWorker) -> None:
        self._unregister_socket(worker.reaper_socket)
        self._unregister_socket(worker.host_socket)
        self._workers.discard(worker)
        self._active_workers.discard(worker)
        worker.close()
