"""Measures the disk usage of a worker's HOME and scratch directory.

Deleted files that are still in use count too. They are found through /proc.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from stat import S_ISSOCK
from time import monotonic
from typing import TYPE_CHECKING

from toolrun_worker.monitor.hidden_files import DiskSnapshot, HiddenFileEstimator, measure_written_bytes
from toolrun_worker.monitor.procfs import count_descriptors_in_flight, read_proc_file

if TYPE_CHECKING:
    from toolrun_worker.monitor.process_tree import ProcessTreeSampler

# Even an empty file uses an inode and a directory entry.
_MIN_ENTRY_BYTES = 4096
_LARGE_FILE_BYTES = 2**20
# A scan runs in slices of this length. The pause until the next scan is a multiple of the time that it took.
_SCAN_SLICE_SECONDS = 0.003
_MIN_SCAN_INTERVAL = 0.25
_SCAN_INTERVAL_MULTIPLIER = 20
# These errors come from the state of the measuring process, not from what the tool has stored.
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class MeasurementError(Exception):
    """A directory or process is unreadable, or a path is too long, so it could hide any amount of data."""


def measure_directory_size(directory: str) -> int:
    """Return the bytes that the tree under `directory` occupies. Raise `MeasurementError` if it is unreadable."""
    return sum(_iterate_entry_sizes([directory]))


class DiskUsageSampler:
    """Measures one worker. A tmpfs reports its own usage, and directories on the host's disks must be scanned.

    A scan normally runs in short slices, so that the monitor still meets the deadlines of other workers. It runs to
    completion if the free space has dropped enough for the limit to have been exceeded.

    `tmpfs_fd` is the scratch directory, if it is a tmpfs. The socket with `handshake_inode` receives only pipes from
    the host, so its descriptors in flight hide no file.
    """

    def __init__(
        self,
        directories: list[str],
        initial_bytes: int,
        is_sandboxed: bool,
        tmpfs_fd: int | None = None,
        handshake_inode: int = 0,
    ) -> None:
        self._tmpfs_fd = tmpfs_fd
        self._handshake_inode = handshake_inode
        self._directories = directories
        self._is_sandboxed = is_sandboxed
        # The result of the last complete scan, and the free space when that scan began.
        self._last_scan_bytes = initial_bytes
        self._last_scan_free_bytes = self._measure_free_space()
        self._proc_directories: list[str] = []
        self._tree_version = 0
        self._hidden_files = HiddenFileEstimator(DiskSnapshot(self._last_scan_free_bytes, 0, 1, initial_bytes))
        # The scan in progress.
        self._scan: Iterator[int] | None = None
        self._scan_bytes = self._scan_free_bytes = 0
        self._scan_seconds = 0.0
        self._next_scan_at = monotonic() + _MIN_SCAN_INTERVAL
        self._has_run_since_scan_start = False

    @property
    def is_stale(self) -> bool:
        """Whether the worker has run since the last complete scan began, even if it is now sleeping."""
        return self._has_run_since_scan_start or self._scan is not None or self._hidden_files.is_provisional

    def mark_stale(self) -> None:
        """Record that the worker has run."""
        self._has_run_since_scan_start = bool(self._directories)

    def close(self) -> None:
        """Discard the scan in progress, which holds a directory open and is in a reference cycle with this object."""
        self._scan = None

    def measure_usage(self, process_tree: ProcessTreeSampler, limit_bytes: int, exact: bool) -> int:
        """Advance the scan, and return the best known usage in bytes. `exact` forces a new, complete scan.

        Raises:
            MeasurementError: The tool has made part of its data unreadable.
            OSError: This process is out of file descriptors or memory. The next call starts the scan again.
        """
        try:
            return self._advance_scan(process_tree, limit_bytes, exact)
        except OSError:
            # A generator that has raised is exhausted, which would look like a complete scan.
            self._scan, self._has_run_since_scan_start, self._next_scan_at = None, True, 0.0
            raise

    def _advance_scan(self, process_tree: ProcessTreeSampler, limit_bytes: int, exact: bool) -> int:
        if (proc_directories := process_tree.proc_directories) != self._proc_directories:
            self._proc_directories, self._tree_version = proc_directories, self._tree_version + 1
        tmpfs_bytes = self._measure_tmpfs()
        free_bytes, now = self._measure_free_space(), monotonic()
        estimated_bytes = tmpfs_bytes + self._last_scan_bytes + self._last_scan_free_bytes - free_bytes
        is_urgent = exact or estimated_bytes > limit_bytes
        if is_urgent or (self._scan is None and now >= self._next_scan_at):
            self._scan, self._has_run_since_scan_start = self._iterate_sizes(process_tree), False
            self._scan_bytes, self._scan_seconds, self._scan_free_bytes = 0, 0.0, free_bytes
        if self._scan:
            for size in self._scan:
                self._scan_bytes += size
                if tmpfs_bytes + self._scan_bytes > 2 * limit_bytes:
                    break
                if not is_urgent and monotonic() > now + _SCAN_SLICE_SECONDS:
                    break
            else:
                self._scan = None
                self._last_scan_bytes, self._last_scan_free_bytes = self._scan_bytes, self._scan_free_bytes
            self._scan_seconds += monotonic() - now
            self._next_scan_at = now + max(_MIN_SCAN_INTERVAL, _SCAN_INTERVAL_MULTIPLIER * self._scan_seconds)
        return tmpfs_bytes + max(self._last_scan_bytes, self._scan_bytes)

    def _iterate_sizes(self, process_tree: ProcessTreeSampler) -> Iterator[int]:
        if self._directories:
            written_bytes = measure_written_bytes(self._proc_directories, self._directories)
            snapshot = DiskSnapshot(self._scan_free_bytes, written_bytes, self._tree_version)
            yield from _iterate_entry_sizes(self._directories)
            yield from _iterate_deleted_file_sizes(
                process_tree, self._directories, self._is_sandboxed, snapshot, self._handshake_inode
            )
            snapshot.visible_bytes = self._scan_bytes
            yield self._hidden_files.estimate_hidden_bytes(snapshot)

    def _measure_tmpfs(self) -> int:
        if self._tmpfs_fd is None:
            return 0
        stats = os.statvfs(self._tmpfs_fd)
        entry_count = stats.f_files - stats.f_ffree
        return max((stats.f_blocks - stats.f_bfree) * stats.f_frsize, entry_count * _MIN_ENTRY_BYTES)

    def _measure_free_space(self) -> int:
        """Return the free bytes of the directories' file systems, with `_MIN_ENTRY_BYTES` for each free inode."""
        free_bytes_by_fsid = {}
        for directory in self._directories:
            with suppress(OSError):
                stats = os.statvfs(directory)
                free_bytes_by_fsid[stats.f_fsid] = stats.f_bfree * stats.f_frsize + stats.f_ffree * _MIN_ENTRY_BYTES
        return sum(free_bytes_by_fsid.values())


def _iterate_entry_sizes(directories: list[str]) -> Iterator[int]:
    counted_inodes: set[int] = set()
    pending_directories = list(directories)
    while pending_directories:
        directory = pending_directories.pop()
        try:
            with os.scandir(directory) as entries:
                for entry in entries:
                    with suppress(FileNotFoundError):
                        stats = entry.stat(follow_symlinks=False)
                        yield max(0 if stats.st_ino in counted_inodes else stats.st_blocks * 512, _MIN_ENTRY_BYTES)
                        if entry.is_dir(follow_symlinks=False):
                            pending_directories.append(entry.path)
                        # Count a file once if it has hard links, or if it is large and is moved during the scan.
                        elif stats.st_nlink > 1 or stats.st_size > _LARGE_FILE_BYTES:
                            counted_inodes.add(stats.st_ino)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if error.errno in _RESOURCE_ERRNOS:
                raise
            raise MeasurementError(f"{error.strerror}: {directory[:300]}") from None


def _iterate_deleted_file_sizes(
    process_tree: ProcessTreeSampler,
    directories: list[str],
    is_sandboxed: bool,
    snapshot: DiskSnapshot,
    handshake_inode: int,
) -> Iterator[int]:
    """Yield a size for every file descriptor, even if it is 0, so that the scan can pause after any of them.

    Record in `snapshot` what holds the deleted files that no descriptor refers to.
    """
    prefixes = tuple(f"{directory}/" for directory in directories)
    counted_inodes: set[int] = set()
    for proc_directory in process_tree.proc_directories:
        for link in (*_list_fd_links(proc_directory, is_sandboxed), f"{proc_directory}/exe"):
            size = 0
            with suppress(OSError):
                stats = os.stat(link)
                if not stats.st_nlink and stats.st_ino not in counted_inodes and os.readlink(link).startswith(prefixes):
                    counted_inodes.add(stats.st_ino)
                    size = stats.st_blocks * 512
                elif S_ISSOCK(stats.st_mode) and stats.st_ino != handshake_inode and count_descriptors_in_flight(link):
                    snapshot.extents_by_inode[-stats.st_ino], snapshot.is_mutable = 0, True
            yield size
    for proc_directory in process_tree.proc_directories:
        snapshot.add_mapped_files(proc_directory, prefixes, counted_inodes)
        yield 0


def _list_fd_links(proc_directory: str, is_sandboxed: bool) -> list[str]:
    try:
        return [f"{proc_directory}/fd/{name}" for name in os.listdir(f"{proc_directory}/fd")]
    except (FileNotFoundError, ProcessLookupError):
        return []
    except PermissionError:
        # The kernel denies access if the process runs an unreadable executable, and also while it exits.
        if is_sandboxed and _has_address_space(proc_directory):
            raise MeasurementError("a process whose executable is not readable") from None
        return []


def _has_address_space(proc_directory: str) -> bool:
    """Return False if the process or thread is exiting or has exited."""
    try:
        return read_proc_file(f"{proc_directory}/statm").partition(b" ")[0] not in (b"", b"0")
    except PermissionError:
        return True
