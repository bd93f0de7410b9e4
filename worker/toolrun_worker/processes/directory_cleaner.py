"""The directory cleaner: a trusted process that deletes the private directories of workspaces, even if the host dies.

File descriptor 0 is a packet socket to the host. Each packet carries a pidfd for the reaper of a sandbox that can write
to the directory. After EOF, the cleaner waits until those reapers have exited, and then deletes the directory.
"""

from __future__ import annotations

import os
import resource
import select
import socket

from toolrun_worker.cleanup import clear_directory


def run_cleaner(directory: str) -> None:
    """Delete `directory` once the host has disconnected and all of its sandboxes have exited."""
    os.chdir("/")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # An inherited pipe would not reach EOF while this process runs.
    for name in os.listdir("/proc/self/fd"):
        os.closerange(max(int(name), 3), int(name) + 1)
    host_socket = socket.socket(fileno=0)
    poller = select.poll()
    poller.register(0, select.POLLIN)
    registered_count = 1
    while registered_count:
        for fd, _ in poller.poll():
            if fd == 0 and (message := socket.recv_fds(host_socket, 1, 1))[0]:
                for pidfd in message[1]:
                    poller.register(pidfd, select.POLLIN)
                    registered_count += 1
            else:
                poller.unregister(fd)
                registered_count -= 1
                if fd:
                    os.close(fd)
    clear_directory(directory)
    os.rmdir(directory)
