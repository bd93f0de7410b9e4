"""Decides whether a worker can be a *template*: a process that has finished its imports, and is forked for each call.

A fork must be equivalent to a new process that repeats the imports.
"""

from __future__ import annotations

import os
import signal
import stat
import time
import warnings
from _thread import _count
from collections.abc import Callable
from contextlib import suppress

from toolrun_worker.cleanup import clear_directory
from toolrun_worker.sandbox.setup import SCRATCH_SUBDIRECTORIES
from toolrun_worker.server.random_generators import RandomnessTracker

# pyarrow's allocator starts this thread. It only returns memory to the kernel, and is disabled in a fork.
_OPTIONAL_THREAD_NAME = b"jemalloc_bg_thd\n"
_THREAD_EXIT_POLL_SECONDS = (0.0002, 0.001, 0.004, 0.02)
# The most that the imports may leave in the scratch directory, such as matplotlib's font cache.
_MAX_SCRATCH_BYTES = 2**21
_MAX_SCRATCH_ENTRIES = 32


class ImportSideEffectDetector:
    """Detects state that an import creates and that forks would share or lose, such as open files and threads.

    Create it before the import, and call `is_fork_safe` afterwards.
    """

    def __init__(self, scratch_directory: str) -> None:
        self.randomness = RandomnessTracker()
        self._scratch_directory = scratch_directory
        # The subdirectories are created with the same mode.
        self._directory_mode = os.stat(scratch_directory).st_mode
        self._initial_snapshot = _take_snapshot()
        # The path, the mode and the content of each entry, with parents first. A directory has no content.
        self._scratch_entries: list[tuple[str, int, bytes | None]] = []

    def is_fork_safe(self) -> bool:
        """Return whether a fork is equivalent to a new process that repeats the import."""
        with suppress(Exception):
            if self.randomness.finish_import() and os.path.isdir("/proc/self"):
                return _stop_threads() and _take_snapshot() == self._initial_snapshot and self._save_scratch()
        return False

    def reset_scratch(self) -> None:
        """Make the scratch directory as the import left it. No process of a call may still be running."""
        root = self._scratch_directory
        if os.stat(root).st_mode != self._directory_mode:
            os.chmod(root, stat.S_IMODE(self._directory_mode))
        mode_by_name = {entry.name: entry.stat(follow_symlinks=False).st_mode for entry in os.scandir(root)}
        if mode_by_name == dict.fromkeys(SCRATCH_SUBDIRECTORIES, self._directory_mode):
            for name in SCRATCH_SUBDIRECTORIES:
                clear_directory(f"{root}/{name}")
        else:
            clear_directory(root)
            for name in SCRATCH_SUBDIRECTORIES:
                os.mkdir(f"{root}/{name}", 0o700)
        for path, mode, content in self._scratch_entries:
            if content is None:
                os.mkdir(path, mode)
            else:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    file.write(content)

    def _save_scratch(self) -> bool:
        """Copy the entries of the scratch directory to memory, and return whether `reset_scratch` can recreate them."""
        directories, total_bytes = [f"{self._scratch_directory}/{name}" for name in SCRATCH_SUBDIRECTORIES], 0
        for directory in directories:
            for entry in list(os.scandir(directory)):
                status, content = entry.stat(follow_symlinks=False), None
                total_bytes += status.st_size
                if total_bytes > _MAX_SCRATCH_BYTES or len(self._scratch_entries) == _MAX_SCRATCH_ENTRIES:
                    return False
                if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                    with open(entry.path, "rb") as file:
                        content = file.read()
                elif stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IRWXU == stat.S_IRWXU:
                    directories.append(entry.path)
                else:
                    return False
                self._scratch_entries.append((entry.path, stat.S_IMODE(status.st_mode), content))
        return True


def _take_snapshot() -> object:
    """Return the children, file descriptors, shared mappings and SIGCHLD handler, or None without /proc."""
    if not os.path.isdir("/proc/self"):
        return None
    with open(f"/proc/self/task/{os.getpid()}/children", "rb") as children_file:
        resources = children_file.read(), os.listdir("/proc/self/fd")
    with open("/proc/self/maps", "rb") as maps_file:
        # All forks would see the same writable shared mappings. A parent that handles or ignores SIGCHLD could not wait
        # for its forks.
        return resources, maps_file.read().count(b" rw-s "), signal.getsignal(signal.SIGCHLD)


def _stop_threads() -> bool:
    """Return whether the process has no thread that a fork would miss.

    A fork-safe thread pool, such as that of OpenBLAS, stops before a fork and restarts when it is next used. So one
    fork distinguishes it from other threads.
    """
    if _is_single_threaded():
        return True
    if not _wait_until(lambda: not _count()):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child_pid := os.fork()):
            os._exit(0)
    os.waitpid(child_pid, 0)
    return _wait_until(_is_single_threaded)


def _is_single_threaded() -> bool:
    for thread_id in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        # A thread may exit at any time.
        with suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/self/task/{thread_id}/comm", "rb") as file:
            if file.read() != _OPTIONAL_THREAD_NAME:
                return False
    return True


def _wait_until(condition: Callable[[], bool]) -> bool:
    """Return whether `condition` becomes true in the time that a thread needs to exit."""
    for delay_seconds in _THREAD_EXIT_POLL_SECONDS:
        if condition():
            return True
        time.sleep(delay_seconds)
    return condition()
