"""Estimates the size of deleted files that only a memory mapping or a descriptor in flight keeps on the disk.

/proc shows that such a *hidden file* exists, but an unprivileged process cannot read its size. When the set of hidden
files changes, they are charged with the change in disk use that the visible files do not explain. That change is the
lower of two figures: the space that the file system has lost, which includes what other programs wrote, and the bytes
that the tool has written, which include files that it has since deleted.
"""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress

from msgspec import Struct

from toolrun_worker.monitor.procfs import read_proc_file

# The groups are the start address, end address, "s" or "p", offset, inode and path.
_DELETED_MAPPING_PATTERN = rb"(?m)^(\w+)-(\w+) ...(.) (\w+) \S+ (\d+) +(/.*) \(deleted\)$"


class DiskSnapshot(Struct):
    """The findings of one scan."""

    free_bytes: int
    # The tree's net writes, or None if the kernel does not count them.
    written_bytes: int | None
    # The number of changes in the set of processes. A process that exits can take its write count with it.
    tree_version: int
    visible_bytes: int = 0
    # The highest mapped offset of each hidden file, and 0 for the negated inode of each socket that has
    # descriptors in flight.
    extents_by_inode: dict[int, int] = {}
    # Whether a hidden file can grow, or can be replaced without a change in `extents_by_inode`.
    is_mutable: bool = False

    def add_mapped_files(self, proc_directory: str, prefixes: tuple[str, ...], open_inodes: set[int]) -> None:
        """Record the deleted files below `prefixes` that a process maps, except `open_inodes`."""
        maps = b""
        with suppress(PermissionError):
            maps = read_proc_file(f"{proc_directory}/maps")
        if b" (deleted)" not in maps:
            return
        escaped_prefixes = tuple(os.fsencode(prefix).replace(b"\n", b"\\012") for prefix in prefixes)
        for start, end, sharing, offset, inode, path in re.findall(_DELETED_MAPPING_PATTERN, maps):
            if path.startswith(escaped_prefixes) and int(inode) not in open_inodes:
                extent = int(offset, 16) + int(end, 16) - int(start, 16)
                self.extents_by_inode[int(inode)] = max(extent, self.extents_by_inode.get(int(inode), 0))
                self.is_mutable |= sharing == b"s"


class HiddenFileEstimator:
    """Follows the snapshots of one worker, starting with `initial_snapshot`.

    Attributes:
        is_provisional: Whether the last snapshot changed the set of hidden files, so that another one is needed.
    """

    def __init__(self, initial_snapshot: DiskSnapshot) -> None:
        self._previous = self._baseline = initial_snapshot
        self._hidden_bytes = self._baseline_hidden_bytes = 0
        self._has_shrunk = self.is_provisional = False

    def estimate_hidden_bytes(self, snapshot: DiskSnapshot) -> int:
        """Return the size of the hidden files in `snapshot`, which must follow the previous one."""
        inodes, previous_inodes = snapshot.extents_by_inode.keys(), self._previous.extents_by_inode.keys()
        is_changed = inodes != previous_inodes
        if is_changed:
            self._baseline, self._baseline_hidden_bytes = self._previous, self._hidden_bytes
            self._has_shrunk = bool(previous_inodes - inodes)
        if not inodes:
            self._hidden_bytes = 0
        # A file that is deleted during a scan can still count as visible, so the next scan also updates the estimate.
        elif is_changed or self.is_provisional or snapshot.is_mutable:
            growth_bytes = _compute_unexplained_growth(self._baseline, snapshot)
            # Other programs free space too, so a decrease needs a hidden file that is gone.
            self._hidden_bytes = max(
                self._baseline_hidden_bytes + (growth_bytes if self._has_shrunk else max(growth_bytes, 0)), 0
            )
        self._previous, self.is_provisional = snapshot, is_changed
        # A file that is opened during a scan appears hidden once, and may be sparse.
        return max(self._hidden_bytes, sum(snapshot.extents_by_inode[inode] for inode in inodes & previous_inodes))


def measure_written_bytes(proc_directories: list[str], directories: list[str]) -> int | None:
    """Return the bytes that the processes have written, less those that they deleted before writeback.

    Return None unless all `directories` are on block devices. The kernel does not count writes to a tmpfs, for example.
    """
    total_bytes = 0
    try:
        if not all(os.major(os.stat(directory).st_dev) for directory in directories):
            return None
        for proc_directory in proc_directories:
            written, cancelled = re.findall(rb"write_bytes: (\d+)", read_proc_file(f"{proc_directory}/io"))
            total_bytes += int(written) - int(cancelled)
    except (OSError, ValueError):
        return None
    return total_bytes


def _compute_unexplained_growth(start: DiskSnapshot, end: DiskSnapshot) -> int:
    written_bytes = math.inf
    if start.written_bytes is not None and end.written_bytes is not None and start.tree_version == end.tree_version:
        written_bytes = end.written_bytes - start.written_bytes
    return int(min(start.free_bytes - end.free_bytes, written_bytes)) - (end.visible_bytes - start.visible_bytes)
