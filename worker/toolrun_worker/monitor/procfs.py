"""Reads the state of other processes from /proc and from their CPU clocks."""

from __future__ import annotations

import os
import time

_CPUCLOCK_SCHED = 2


def read_proc_file(path: str) -> bytes:
    """Return the content of a /proc file, or no bytes if its process has exited.

    Any other error, such as `EMFILE`, is raised, because it must not make a process tree appear empty.
    """
    content = b""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(fd, 4096):
                content += chunk
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError):
        return b""
    return content


def count_descriptors_in_flight(fd_link: str) -> int:
    """Return how many descriptors are queued in the Unix socket at `fd_link`, a path such as /proc/1/fd/3."""
    try:
        info = read_proc_file(fd_link.replace("/fd/", "/fdinfo/"))
    except PermissionError:
        return 0
    return int(info.partition(b"scm_fds:")[2].partition(b"\n")[0] or 0)


def read_cpu_clock(pid: int) -> int | None:
    """Return the CPU time of a process in nanoseconds, with the clock ID that `clock_getcpuclockid` would return."""
    try:
        return time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)
    except OSError:
        return None


def is_process_hidden(pid: int) -> bool:
    """Return whether /proc hides a running process, as `hidepid` does with a reaper even for its own user."""
    return not os.access(f"/proc/{pid}/stat", os.R_OK) and read_cpu_clock(pid) is not None
