"""Measures by how much a tool exceeds each limit before it is killed.

Each workload consumes one resource as fast as it can, up to a fixed bound. It writes its usage to a granted file, so
the figure is the actual usage and not the monitor's last sample.
"""

import logging
import os
import shutil
import struct
import time
from functools import partial
from pathlib import Path

from rows import IS_QUICK, run_row, run_suite, write_report_row

from toolrun import Executor, LimitExceeded, Policy, WorkerCrashed

TOOLS_SOURCE = """
import contextlib, ctypes, fcntl, mmap, os, random, resource, socket, struct, tempfile, threading, time

def exhaust_resource(workload: str, between_calls: bool = False):
    with open("usage", "r+b") as file:
        usage_buffer = mmap.mmap(file.fileno(), 8)
    report_usage = lambda usage: struct.pack_into("d", usage_buffer, 0, usage)
    if between_calls:
        threading.Timer(1 + random.random(), WORKLOADS[workload], [report_usage]).start()
    else:
        WORKLOADS[workload](report_usage)
        time.sleep(5)

def _consume_time(report_usage, clock=time.monotonic):
    start_time = clock()
    while (elapsed_seconds := clock() - start_time) < 10:
        report_usage(elapsed_seconds)

def _consume_memory(report_usage):
    blocks = []
    for count in range(1, 2049):
        blocks.append(b"x" * 2**20)
        report_usage(count)

def _consume_disk(report_usage, variable):
    block = bytes(2**20)
    for count in range(1, 2049):
        with open(f"{os.environ[variable]}/{count // 16}", "ab") as file:
            file.write(block)
        report_usage(count)

def _consume_shared_mappings(report_usage):
    mappings = []
    for count in range(1, 2049):
        mappings.append(mapping := mmap.mmap(-1, 2**20))
        mapping.write(bytes(2**20))
        mapping.madvise(mmap.MADV_DONTNEED)
        report_usage(count)

def _consume_buffers(report_usage, create_writer):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    block, byte_count = bytes(2**16), 0
    for _ in range(2000):
        os.set_blocking(fd := create_writer(), False)
        with contextlib.suppress(BlockingIOError):
            while byte_count < 2**31:
                byte_count += os.write(fd, block)
                report_usage(byte_count / 2**20)

def _create_socket():
    return [endpoint.detach() for endpoint in socket.socketpair()][0]

def _create_pipe():
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(fd := os.pipe()[1], fcntl.F_SETPIPE_SZ, 2**20)
    return fd

def _consume_deleted_files(report_usage):
    block = bytes(2**20)
    for count in range(1, 2049):
        with tempfile.TemporaryFile(dir=os.environ["HOME"], buffering=0) as file:
            file.write(block)
            ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), None)
        report_usage(count)

def _start_tasks(report_usage, start_task):
    for count in range(2, 502):
        start_task()
        report_usage(count)

def _start_process():
    os.posix_spawn("/bin/sleep", ["sleep", "5"], {})

def _start_thread():
    threading.Thread(target=time.sleep, args=[5]).start()

WORKLOADS = {
    "timeout": _consume_time,
    "cpu": lambda report_usage: _consume_time(report_usage, time.process_time),
    "memory": _consume_memory,
    "mappings": _consume_shared_mappings,
    "sockets": lambda report_usage: _consume_buffers(report_usage, _create_socket),
    "pipes": lambda report_usage: _consume_buffers(report_usage, _create_pipe),
    "deleted": _consume_deleted_files,
    "HOME": lambda report_usage: _consume_disk(report_usage, "HOME"),
    "TMPDIR": lambda report_usage: _consume_disk(report_usage, "TMPDIR"),
    "children": lambda report_usage: _start_tasks(report_usage, _start_process),
    "threads": lambda report_usage: _start_tasks(report_usage, _start_thread),
}
"""
ROUND_COUNT = 1 if IS_QUICK else 10
# The workload, its `Policy` field, the limit in the workload's unit, the factor from that unit to the field's unit,
# the factor to the printed unit, and the printed unit.
CASES = [
    ("timeout", "timeout", 0.3, 1, 1000, "ms"),
    ("cpu", "cpu", 0.3, 1, 1000, "ms"),
    ("memory", "memory", 256, 2**20, 1, "MiB"),
    ("mappings", "memory", 256, 2**20, 1, "MiB"),
    ("sockets", "memory", 128, 2**20, 1, "MiB"),
    # The kernel shrinks a user's new pipes beyond `fs.pipe-user-pages-soft`, which is 64 MiB by default.
    ("pipes", "memory", 32, 2**20, 1, "MiB"),
    ("deleted", "disk", 256, 2**20, 1, "MiB"),
    ("HOME", "disk", 256, 2**20, 1, "MiB"),
    ("TMPDIR", "disk", 256, 2**20, 1, "MiB"),
    ("children", "processes", 128, 1, 1, "processes"),
    ("threads", "processes", 128, 1, 1, "threads"),
]


def measure_final_usage(workload: str, between_calls: bool, **limits: float) -> float:
    """Run `workload` until a limit kills it, and return the last usage that it recorded."""
    Path("usage").write_bytes(bytes(8))
    with Executor(policy=Policy(write=["usage"], scope="file", **limits)) as executor:
        try:
            executor.run("exhaust_resource", {"workload": workload, "between_calls": between_calls})
            while between_calls and executor.stats()["exhaust_resource"].workers:
                time.sleep(0.5)
            executor.run("exhaust_resource", {"workload": workload})
        except LimitExceeded, WorkerCrashed:
            pass
        else:
            raise AssertionError(f"no limit stopped the {workload} workload")
    shutil.rmtree(Path(os.environ["XDG_DATA_HOME"], "toolrun/homes"))
    return struct.unpack("d", Path("usage").read_bytes())[0]


def report_overshoot(title: str, case: tuple, between_calls: bool = False) -> None:
    """Report the largest overshoot of one of `CASES` in `ROUND_COUNT` runs."""
    workload, field, limit, field_scale, display_scale, unit = case
    limits = {field: limit * field_scale}
    max_usage = max(measure_final_usage(workload, between_calls, **limits) for _ in range(ROUND_COUNT))
    write_report_row(title, f"{limit * display_scale:g} {unit}", f"{(max_usage - limit) * display_scale:.0f} {unit}")


def report_idle_cpu_time(title: str) -> None:
    """Report the longest time in `ROUND_COUNT` runs for which a worker can use a core between calls."""
    seconds = max(measure_final_usage("timeout", True) for _ in range(ROUND_COUNT))
    write_report_row(title, "", f"Killed after {seconds:.2f} s")


def main() -> None:
    """Report the suite's rows."""
    logging.disable()
    Path("tools.py").write_text(TOOLS_SOURCE)
    for case in CASES:
        workload, field, *_ = case
        run_row(title := f"`{field}`, by the workload {workload}", partial(report_overshoot, title, case))
        if workload == "memory":
            run_row(title := "`memory` between calls", partial(report_overshoot, title, case, between_calls=True))
    run_row(title := "CPU use between calls", partial(report_idle_cpu_time, title))


if __name__ == "__main__":
    run_suite(main, ("Limit", "Setting", "Largest overshoot"))
