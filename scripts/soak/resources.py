"""The metrics that a leak would increase. The working directory contains toolrun's directories."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from toolrun.supervisor.fork_server_client import stop_fork_servers

# The growth that is not a leak, by metric. Python's allocator and malloc retain some freed memory. An open executor has
# a varying number of idle workers.
LEAK_TOLERANCES = {
    "host resident KiB": 32768,
    "host live blocks": 3000,
    "fork server resident KiB": 512,
    "monitor resident KiB": 2048,
    "live blocks before close": 20000,
    "descriptors before close": 300,
    "files before close": 100,
}
_EXIT_TIMEOUT_SECONDS = 30
# Its stdio, its epoll instance and its socket to the host.
_IDLE_MONITOR_DESCRIPTOR_COUNT = 5
# These threads last until the process exits.
_PERMANENT_THREAD_NAMES = {"MainThread", "toolrun-proxy"}


def wait_until(predicate: Callable[[], object], timeout_seconds: float) -> None:
    """Return once `predicate` is true, or after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate() and time.monotonic() < deadline:
        time.sleep(0.02)


def list_processes(ancestor: psutil.Process) -> list[psutil.Process]:
    """Return the descendants of `ancestor` except this process. A zombie counts unless `ancestor` has adopted it."""
    processes = []
    for process in ancestor.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            is_adopted_zombie = process.status() == psutil.STATUS_ZOMBIE and process.ppid() == ancestor.pid
            if process.pid != os.getpid() and not is_adopted_zombie:
                processes.append(process)
    return processes


def list_files(*directories: str) -> list[Path]:
    """Return the paths of all entries below `directories`."""
    return [path for directory in directories for path in Path(directory).rglob("*")]


def measure_open_executor() -> dict[str, int]:
    """Return the metrics for a leak that closing the executor would hide."""
    gc.collect()
    return {
        "live blocks before close": sys.getallocatedblocks(),
        "descriptors before close": psutil.Process().num_fds(),
        "files before close": len(list_files("tmp", "data")),
    }


def measure_resource_usage(subreaper: psutil.Process, timeout_seconds: float = _EXIT_TIMEOUT_SECONDS) -> dict[str, int]:
    """Measure the fork server and the monitor, stop them, and measure the host. All executors must be closed.

    `subreaper` is the ancestor that adopts orphans. Threads and processes have `timeout_seconds` to exit.
    """
    host, usage = psutil.Process(), {}
    [fork_server] = [child for child in host.children() if "boot.py" in " ".join(child.cmdline())]
    # The monitor is the oldest child without children. The other long-lived child is a preforked worker's reaper.
    monitor = min(
        (child for child in fork_server.children() if not _has_children(child)), key=psutil.Process.create_time
    )
    # The monitor closes the descriptors of a worker shortly after that worker has exited.
    wait_until(lambda: _count_descriptors(monitor) <= _IDLE_MONITOR_DESCRIPTOR_COUNT, timeout_seconds)
    for name, process in {"fork server": fork_server, "monitor": monitor}.items():
        usage[f"{name} resident KiB"] = process.memory_info().rss // 1024
        usage[f"{name} descriptors"] = _count_descriptors(process)
    stop_fork_servers()
    wait_until(lambda: not list_processes(subreaper), timeout_seconds)
    wait_until(lambda: {thread.name for thread in threading.enumerate()} <= _PERMANENT_THREAD_NAMES, timeout_seconds)
    # A thread's task exits shortly after Python has unregistered the thread.
    wait_until(lambda: host.num_threads() <= threading.active_count(), timeout_seconds)
    gc.collect()
    return usage | {
        "host resident KiB": host.memory_info().rss // 1024,
        "host live blocks": sys.getallocatedblocks(),
        "host descriptors": host.num_fds(),
        "host threads": host.num_threads(),
        "processes": len(list_processes(subreaper)),
        "files": len(list_files("tmp", "data")),
    }


def find_leaks(baseline: dict[str, int], usage: dict[str, int]) -> list[str]:
    """Return the names of the metrics that have grown by more than their tolerance. No process may remain at all."""
    limits = {name: value + LEAK_TOLERANCES.get(name, 0) for name, value in baseline.items()} | {"processes": 0}
    return [name for name, limit in limits.items() if usage[name] > limit]


def find_remnants(timeout_seconds: float = _EXIT_TIMEOUT_SECONDS) -> list[psutil.Process | Path]:
    """Return the descendants of this process and the temporary files that still exist after `timeout_seconds`."""

    def list_remnants() -> list[psutil.Process | Path]:
        return [*list_processes(psutil.Process()), *list_files("tmp")]

    wait_until(lambda: not list_remnants(), timeout_seconds)
    return list_remnants()


def _count_descriptors(process: psutil.Process) -> int:
    try:
        return process.num_fds()
    except psutil.AccessDenied:
        # The monitor is not dumpable. Since Linux 6.2, the size of this directory is the number of its entries.
        return os.stat(f"/proc/{process.pid}/fd").st_size


def _has_children(process: psutil.Process) -> bool:
    try:
        return bool(process.children())
    except psutil.NoSuchProcess:
        return True
