"""Samples the task count, CPU time and memory of one worker's process tree.

The monitor samples each active worker every 10 ms. A sample of two processes takes about 120 µs, and a test of whether
they have run takes 2 µs.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from toolrun_worker.monitor.procfs import read_cpu_clock, read_proc_file
from toolrun_worker.sandbox.syscalls import syscall

_CLOCK_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# A `vfork` child causes fewer page faults than this before it calls `exec`.
_MAX_VFORK_PAGE_FAULTS = 200
_KCMP_VM = 1
_MAX_EXEMPT_TEMPLATE_BYTES = 2**27

# Indexes into the fields of /proc/<pid>/stat that follow the command name.
_STATE, _PPID, _MINFLT, _UTIME, _STIME, _CUTIME, _CSTIME, _NUM_THREADS, _VSIZE, _RSS = (
    0,
    1,
    7,
    11,
    12,
    13,
    14,
    17,
    20,
    21,
)


class _ProcessSample(Struct):
    pid: int
    # The /proc directory of a live thread, because the main thread may have exited.
    proc_directory: str
    cpu_clock_ns: int | None
    is_running: bool
    # Whether a SIGSTOP has nothing to do: the process is stopped, has exited or is in an uninterruptible wait.
    is_stopped: bool
    parent_pid: int
    page_fault_count: int
    cpu_seconds: float
    # The CPU time of the children that it has waited for.
    reaped_cpu_seconds: float
    thread_ids: list[int]
    virtual_bytes: int
    page_table_bytes: int
    swap_bytes: int
    # The resident set, plus the page tables and swap, which the kernel does not include in it.
    memory_bytes: int
    child_pids: list[int]


class ProcessTreeSampler:
    """Samples a reaper and its descendants. The reaper's CPU time counts, because it brokers the tool's syscalls.

    Attributes:
        task_count: The processes and threads in the last sample, less `overhead_process_count`.
        shared_memory_bytes: The part of the last exact memory measurement that is in shared mappings.
    """

    def __init__(self, reaper_pid: int, overhead_process_count: int) -> None:
        self.task_count = self.shared_memory_bytes = 0
        self._reaper_pid = reaper_pid
        self._overhead_process_count = overhead_process_count
        self._samples: dict[int, _ProcessSample] = {}
        self._sampled_at = time.monotonic()
        self._sampled_cpu_seconds = self._reaped_cpu_seconds = self._estimated_child_cpu_seconds = 0.0
        self._memory_upper_bound = 0

    @property
    def cpu_seconds(self) -> float:
        """The total CPU time of the tree, as of the last sample."""
        # The kernel discards the CPU time of a child that no process waits for. That time is estimated from how often
        # a sample finds a new process running.
        return self._sampled_cpu_seconds + max(self._reaped_cpu_seconds, self._estimated_child_cpu_seconds)

    @property
    def proc_directories(self) -> list[str]:
        """The /proc directory of each process in the last sample, except the reaper."""
        return [process.proc_directory for process in self._get_tool_processes()]

    @property
    def is_tool_stopped(self) -> bool:
        """Whether the last sample found no process of the tool running or in an interruptible sleep."""
        return all(process.is_stopped for process in self._get_tool_processes())

    def has_run_since_sample(self) -> bool:
        """Return whether any process has run since the last sample. A new process implies that its parent ran."""
        for pid, process in self._samples.items():
            if process.cpu_clock_ns is None or read_cpu_clock(pid) != process.cpu_clock_ns:
                return True
        return not self._samples

    def has_tool_run_since_sample(self) -> bool:
        """Like `has_run_since_sample`, but ignore the reaper."""
        for pid, process in self._samples.items():
            if pid != self._reaper_pid and (
                process.cpu_clock_ns is None or read_cpu_clock(pid) != process.cpu_clock_ns
            ):
                return True
        return len(self._samples) < 2

    def sample_processes(self, max_tasks: int) -> None:
        """Take a sample, which stops after `max_tasks` tasks."""
        previous_samples, now = self._samples, time.monotonic()
        samples: dict[int, _ProcessSample] = {}
        pending_pids, self.task_count = [self._reaper_pid], -self._overhead_process_count
        while pending_pids and self.task_count <= max_tasks:
            pid = pending_pids.pop()
            if pid not in samples and (process := _sample_process(pid, previous_samples.get(pid))):
                samples[pid] = process
                self.task_count += len(process.thread_ids)
                pending_pids += process.child_pids
        self.task_count += len(pending_pids)

        # The time of an exited process moves to its parent's `reaped_cpu_seconds`, and must not be counted twice.
        reaped_seconds = -sum(
            process.cpu_seconds + process.reaped_cpu_seconds
            for pid, process in previous_samples.items()
            if pid not in samples
        )
        for pid, process in samples.items():
            previous = previous_samples.get(pid)
            self._sampled_cpu_seconds += max(process.cpu_seconds - (previous.cpu_seconds if previous else 0), 0)
            reaped_seconds += process.reaped_cpu_seconds - (previous.reaped_cpu_seconds if previous else 0)
            if previous:
                # A copy-on-write fault uses more memory without increasing the resident set.
                faulted_bytes = (process.page_fault_count - previous.page_fault_count) * _PAGE_BYTES
                self._memory_upper_bound += max(process.memory_bytes - previous.memory_bytes, faulted_bytes, 0)
            else:
                self._memory_upper_bound += process.memory_bytes
                if process.is_running and previous_samples:
                    self._estimated_child_cpu_seconds += min(now - self._sampled_at, 2 * _CLOCK_TICK_SECONDS)
        self._reaped_cpu_seconds += max(reaped_seconds, 0)
        self._samples, self._sampled_at = samples, now

    def measure_memory(self, limit_bytes: int) -> int:
        """Return the physical memory in bytes if it exceeds `limit_bytes`, or else an upper bound within that limit.

        The exact measurement is slow, so it runs only if two cheaper upper bounds both exceed the limit.
        """
        if self._memory_upper_bound > limit_bytes:
            processes = self._get_tool_processes()
            self._memory_upper_bound = sum(process.memory_bytes for process in processes)
            if self._memory_upper_bound > limit_bytes:
                sizes = [
                    _measure_proportional_memory(process) for process in processes if not self._is_vfork_child(process)
                ]
                self._memory_upper_bound = sum(total_bytes for total_bytes, _ in sizes)
                self.shared_memory_bytes = sum(shared_bytes for _, shared_bytes in sizes)
                # Only a worker with a template has more than two overhead processes.
                if self._memory_upper_bound > limit_bytes > 0 and self._overhead_process_count > 2:
                    return self._subtract_template_memory(processes, limit_bytes)
        return self._memory_upper_bound

    def _subtract_template_memory(self, processes: list[_ProcessSample], limit_bytes: int) -> int:
        """A page of the template that a call writes to exists twice, and a new process would have it once.

        A template runs tool code, so the exemption is bounded, and each process must also be within the limit alone.
        """
        sizes = {process.pid: _measure_anonymous_memory(process) for process in processes}
        template_bytes = next((sizes[other.pid] for other in processes if other.parent_pid == self._reaper_pid), 0)
        exempt_bytes = min(template_bytes, limit_bytes // 2, _MAX_EXEMPT_TEMPLATE_BYTES)
        return min(max([self._memory_upper_bound - exempt_bytes, *sizes.values()]), self._memory_upper_bound)

    def _get_tool_processes(self) -> list[_ProcessSample]:
        return [process for pid, process in self._samples.items() if pid != self._reaper_pid]

    def _is_vfork_child(self, process: _ProcessSample) -> bool:
        """A `vfork` child shares its parent's address space, and /proc reports that memory for both."""
        parent = self._samples.get(process.parent_pid)
        if parent is None or parent.pid == self._reaper_pid or process.page_fault_count >= _MAX_VFORK_PAGE_FAULTS:
            return False
        with suppress(OSError):
            return not syscall("kcmp", process.pid, parent.pid, _KCMP_VM)
        # Where `kcmp` is not permitted, a new `fork` child may be mistaken for one.
        return (process.virtual_bytes, process.memory_bytes) == (parent.virtual_bytes, parent.memory_bytes)


def _read_stat_fields(proc_directory: str) -> list[bytes]:
    return read_proc_file(f"{proc_directory}/stat").rpartition(b") ")[2].split()


def _sample_process(pid: int, previous: _ProcessSample | None) -> _ProcessSample | None:
    cpu_clock_ns = read_cpu_clock(pid)
    if previous and cpu_clock_ns is not None and cpu_clock_ns == previous.cpu_clock_ns:
        # The process has not run, but orphans may have been reparented to it.
        return replace(previous, is_running=False, child_pids=_read_child_pids(pid, previous.thread_ids))
    proc_directory = f"/proc/{pid}"
    fields = memory_fields = _read_stat_fields(proc_directory)
    if not fields:
        return None
    thread_ids = _list_thread_ids(pid, int(fields[_NUM_THREADS]))
    if fields[_STATE] == b"Z" and len(thread_ids) > 1:
        proc_directory = f"/proc/{pid}/task/{thread_ids[-1]}"
        memory_fields = _read_stat_fields(proc_directory) or fields
    page_fault_count = int(fields[_MINFLT])
    if previous and previous.page_fault_count == page_fault_count:
        page_table_bytes, swap_bytes = previous.page_table_bytes, previous.swap_bytes
    else:
        page_table_bytes, swap_bytes = _read_page_table_and_swap_bytes(proc_directory)
    return _ProcessSample(
        pid,
        proc_directory,
        cpu_clock_ns,
        is_running=fields[_STATE] == b"R",
        is_stopped=memory_fields[_STATE] not in (b"R", b"S"),
        parent_pid=int(fields[_PPID]),
        page_fault_count=page_fault_count,
        cpu_seconds=(int(fields[_UTIME]) + int(fields[_STIME])) * _CLOCK_TICK_SECONDS,
        reaped_cpu_seconds=(int(fields[_CUTIME]) + int(fields[_CSTIME])) * _CLOCK_TICK_SECONDS,
        thread_ids=thread_ids,
        virtual_bytes=int(memory_fields[_VSIZE]),
        page_table_bytes=page_table_bytes,
        swap_bytes=swap_bytes,
        memory_bytes=int(memory_fields[_RSS]) * _PAGE_BYTES + page_table_bytes + swap_bytes,
        child_pids=_read_child_pids(pid, thread_ids),
    )


def _list_thread_ids(pid: int, thread_count: int) -> list[int]:
    if thread_count > 1:
        with suppress(FileNotFoundError, ProcessLookupError):
            return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return [pid]


def _read_page_table_and_swap_bytes(proc_directory: str) -> tuple[int, int]:
    status = read_proc_file(f"{proc_directory}/status")
    page_table_kib, swap_kib = re.findall(rb"\nVm(?:PTE|Swap):\s+(\d+)", status) or (0, 0)
    return 1024 * int(page_table_kib), 1024 * int(swap_kib)


def _read_child_pids(pid: int, thread_ids: list[int]) -> list[int]:
    return [
        int(child_pid)
        for thread_id in thread_ids
        for child_pid in read_proc_file(f"/proc/{pid}/task/{thread_id}/children").split()
    ]


def _measure_anonymous_memory(process: _ProcessSample) -> int:
    """Return the process's resident anonymous pages, whether or not it shares them, plus its swap and page tables."""
    with suppress(OSError), open(f"{process.proc_directory}/status", "rb") as file:
        if match := re.search(rb"\nRssAnon:\s+(\d+)", file.read()):
            return 1024 * int(match[1]) + process.swap_bytes + process.page_table_bytes
    return process.memory_bytes


def _measure_proportional_memory(process: _ProcessSample) -> tuple[int, int]:
    """Return the process's total, and the part of it that is shared memory.

    The total is its proportional share of anonymous, shared and swapped pages, plus its page tables.
    """
    try:
        with open(f"{process.proc_directory}/smaps_rollup", "rb") as file:
            sizes_kib = re.findall(rb"(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", file.read())
    except (ProcessLookupError, FileNotFoundError):
        # Either the kernel has no `smaps_rollup`, or the process has exited.
        return process.memory_bytes if os.path.exists(f"{process.proc_directory}/exe") else 0, 0
    except OSError:
        return process.memory_bytes, 0
    if len(sizes_kib) != 3:
        return process.memory_bytes, 0
    return 1024 * sum(map(int, sizes_kib)) + process.page_table_bytes, 1024 * int(sizes_kib[1])
