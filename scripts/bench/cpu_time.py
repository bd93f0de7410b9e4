"""Counts the CPU time of the suite's process and all its descendants, with an inherited `perf_event_open` counter.

The sums in `/proc` and `getrusage` would be too low: they omit each process that dies with its PID namespace.
"""

import ctypes
import fcntl
import os
import platform
import struct
import sys

PERF_EVENT_OPEN_NUMBERS = {"x86_64": 298, "aarch64": 241}
PERF_TYPE_SOFTWARE = 1
PERF_COUNT_SW_TASK_CLOCK = 1
PERF_ATTR_SIZE_VER0 = 64
PERF_FLAG_FD_CLOEXEC = 8
PERF_EVENT_IOC_ENABLE = 0x2400
PERF_EVENT_IOC_DISABLE = 0x2401
DISABLED_FLAG = 1 << 0
INHERIT_FLAG = 1 << 1
# An unprivileged user must set this flag. The task clock includes the time in the kernel regardless.
EXCLUDE_KERNEL_FLAG = 1 << 5


def _open_counter() -> int:
    """Return the counter's descriptor, or -1 if the kernel does not allow it."""
    flags = DISABLED_FLAG | INHERIT_FLAG | EXCLUDE_KERNEL_FLAG
    attributes = struct.pack("=IIQ24xQ16x", PERF_TYPE_SOFTWARE, PERF_ATTR_SIZE_VER0, PERF_COUNT_SW_TASK_CLOCK, flags)
    syscall_number = PERF_EVENT_OPEN_NUMBERS[platform.machine()]
    # The arguments select this process, on any CPU, in no group.
    return ctypes.CDLL(None).syscall(syscall_number, attributes, 0, -1, -1, ctypes.c_ulong(PERF_FLAG_FD_CLOEXEC))


_counter_fd = _open_counter()
HAS_CPU_COUNTER = _counter_fd >= 0


def switch_cpu_counter(is_enabled: bool) -> float:
    """Start or stop the counter, and return its total in seconds, which is 0 if there is no counter.

    A running counter slows down each context switch slightly.
    """
    if not HAS_CPU_COUNTER:
        return 0
    fcntl.ioctl(_counter_fd, PERF_EVENT_IOC_ENABLE if is_enabled else PERF_EVENT_IOC_DISABLE)
    return int.from_bytes(os.read(_counter_fd, 8), sys.byteorder) / 1e9
