"""The part of the broker that charges anonymous shared mappings to the memory limit.

The kernel keeps every page of such a mapping until its last part is unmapped in all processes. After `MADV_DONTNEED`,
a partial `munmap` or the exit of a child, /proc shows neither those pages nor the original length. The broker therefore
records the length that `mmap` requests, and charges it for as long as any process maps the resulting inode.

The broker does not learn the inode from `mmap`. A *recount* finds new inodes in /proc, and charges each the largest
length that was requested since the previous recount. Before a request of a different length, the broker recounts.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from toolrun_worker.sandbox.syscalls import SYSCALL_NUMBERS

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Lengths that differ by at most this much need no recount between them. It bounds the overcharge of one mapping.
_LENGTH_TOLERANCE_BYTES = 2**16
_MAX_UNMAPPED_INODES = 256
_MAX_TRACKED_THREADS = 256
_MMAP_TIMEOUT_SECONDS = 1
_MMAP_POLL_SECONDS = 0.0001
# The groups are the start address, end address, offset and inode. `PR_SET_VMA` can replace the name.
_MAPS_ROW_PATTERN = rb"(?m)^(\w+)-(\w+) ...s (\w+) \S+ (\d+) +(?:/dev/zero \(deleted\)$|\[anon_shmem:)"
# Indexes into the fields of /proc/<pid>/stat that follow the command name.
_STATE, _MINFLT, _UTIME, _STIME = 0, 7, 11, 12


class SharedMappingLedger:
    """The anonymous shared mappings of the calling process's descendants.

    Attributes:
        charged_bytes: The total length of the mappings that existed at the last recount, and of all later requests.
    """

    def __init__(self) -> None:
        self.charged_bytes = 0
        self._lengths_by_inode: dict[int, int] = {}
        # A recount is not atomic, so it can miss an inode that a later recount finds again.
        self._unmapped_lengths_by_inode: dict[int, int] = {}
        # The lengths of the requests since the last recount.
        self._requested_lengths: set[int] = set()
        # For each thread that may still be in `mmap`: the length, and its counters if they have been read.
        self._requests_by_thread: dict[int, tuple[int, list[bytes]]] = {}
        self._largest_length = 0

    def record_request(self, thread_id: int, length: int) -> None:
        """Charge `length` bytes for an `mmap` call in which `thread_id` is blocked."""
        length += -length % _PAGE_BYTES
        self._requests_by_thread.pop(thread_id, None)
        if len(self._requests_by_thread) >= _MAX_TRACKED_THREADS or any(
            abs(length - other_length) > _LENGTH_TOLERANCE_BYTES for other_length in self._requested_lengths
        ):
            self.recount_mappings()
        # Reading the counters now doubles the cost of the call, but a later recount then rarely has to wait.
        counters = _read_thread_progress(thread_id)[1] if length > _LENGTH_TOLERANCE_BYTES else []
        self._requests_by_thread[thread_id] = length, counters
        self._requested_lengths.add(length)
        self._largest_length = max(self._largest_length, length)
        self.charged_bytes += length

    def recount_mappings(self) -> None:
        """Assign a length to each new mapping, and release the charges of the mappings that no longer exist."""
        deadline = time.monotonic() + _MMAP_TIMEOUT_SECONDS
        self._requests_by_thread = {
            thread_id: (length, counters)
            for thread_id, (length, counters) in self._requests_by_thread.items()
            if not _wait_for_mmap(thread_id, counters, deadline)
        }
        new_length = max(self._requested_lengths, default=self._largest_length)
        known_lengths = self._unmapped_lengths_by_inode | self._lengths_by_inode
        self._lengths_by_inode = {
            inode: max(extent, known_lengths.pop(inode, new_length))
            for inode, extent in _read_extents_by_inode().items()
        }
        self._unmapped_lengths_by_inode = dict(list(known_lengths.items())[-_MAX_UNMAPPED_INODES:])
        unfinished_lengths = [length for length, _ in self._requests_by_thread.values()]
        self._requested_lengths = set(unfinished_lengths)
        self.charged_bytes = sum(self._lengths_by_inode.values()) + sum(unfinished_lengths)


def _wait_for_mmap(thread_id: int, counters_at_request: list[bytes], deadline: float) -> bool:
    """Wait until the kernel has executed a thread's `mmap` call. Return false if `deadline` passes first.

    Until then, the thread is runnable or waits uninterruptibly in that call, and its counters do not advance.
    """
    while True:
        state, counters = _read_thread_progress(thread_id)
        counters_at_request = counters_at_request or counters
        if state not in (b"R", b"D") or counters != counters_at_request:
            return True
        if state == b"D":
            syscall_number = _read_proc_file(f"/proc/{thread_id}/syscall").partition(b" ")[0]
            if syscall_number.isdigit() and int(syscall_number) != SYSCALL_NUMBERS["mmap"]:
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(_MMAP_POLL_SECONDS)


def _read_thread_progress(thread_id: int) -> tuple[bytes, list[bytes]]:
    """Return a thread's state, and its counters of page faults and of CPU time in clock ticks."""
    fields = _read_proc_file(f"/proc/{thread_id}/task/{thread_id}/stat").rpartition(b") ")[2].split()
    return (fields[_STATE], [fields[_MINFLT], fields[_UTIME], fields[_STIME]]) if fields else (b"X", [])


def _read_extents_by_inode() -> dict[int, int]:
    """Map the inode of each anonymous shared mapping to the highest offset that any descendant maps."""
    extents_by_inode: dict[int, int] = {}
    for maps in _iterate_descendant_maps():
        if b"/dev/zero" in maps or b"[anon_shmem:" in maps:
            for start, end, offset, inode in re.findall(_MAPS_ROW_PATTERN, maps):
                extent = int(offset, 16) + int(end, 16) - int(start, 16)
                extents_by_inode[int(inode)] = max(extent, extents_by_inode.get(int(inode), 0))
    return extents_by_inode


def _iterate_descendant_maps() -> Iterator[bytes]:
    pending_pids = [own_pid := os.getpid()]
    while pending_pids:
        pid, maps, thread_ids = pending_pids.pop(), b"", []
        with suppress(FileNotFoundError, ProcessLookupError):
            thread_ids = [str(pid)] if pid == own_pid else os.listdir(f"/proc/{pid}/task")
        # The file is empty for a main thread that has exited. Children are listed last, to include a concurrent fork.
        for thread_id in thread_ids if pid != own_pid else ():
            if maps := _read_proc_file(f"/proc/{pid}/task/{thread_id}/maps"):
                break
        for thread_id in thread_ids:
            pending_pids += map(int, _read_proc_file(f"/proc/{pid}/task/{thread_id}/children").split())
        yield maps


def _read_proc_file(path: str) -> bytes:
    """Return no bytes if the process has exited or is not dumpable. The disk check kills a process that is not."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
