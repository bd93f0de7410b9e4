"""The scan of kernel buffers follows rapid growth without listing the worker's descriptors."""

import os
import socket
from contextlib import ExitStack, closing, suppress

from toolrun_worker.monitor import kernel_buffers
from toolrun_worker.monitor.socket_diagnostics import SocketDiagnostics


def test_rapid_growth_is_counted_before_the_next_complete_scan(monkeypatch):
    inodes = set()

    class PrivateDiagnostics(SocketDiagnostics):
        """Lists only the sockets of this test, as a worker's network namespace does."""

        def iterate_unix_sockets(self):
            self.is_namespace_private = True
            return (item for item in super().iterate_unix_sockets() if item.inode in inodes)

    def fill_sockets(min_bytes):
        while min_bytes > 0:
            sender, _ = map(resources.enter_context, socket.socketpair())
            inodes.add(os.fstat(sender.fileno()).st_ino)
            with suppress(BlockingIOError):
                while True:
                    min_bytes -= sender.send(bytes(2**16), socket.MSG_DONTWAIT)

    monkeypatch.setattr(kernel_buffers, "SocketDiagnostics", PrivateDiagnostics)
    with ExitStack() as resources, closing(kernel_buffers.KernelBufferSampler()) as sampler:
        fill_sockets(1)
        sampler.scan_buffers([f"/proc/{os.getpid()}"], exact=False)
        initial_bytes, sampler.is_stale = sampler.used_bytes, True
        fill_sockets(2**23)
        # Without a process directory, a complete scan finds no socket.
        sampler.scan_buffers([], exact=False)
        assert sampler.used_bytes >= initial_bytes + 2**23 and sampler.is_stale
        sampler.scan_buffers([], exact=False)
        assert sampler.used_bytes == 0 and not sampler.is_stale
