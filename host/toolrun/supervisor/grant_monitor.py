"""`GrantMonitor`: detects that a granted path no longer refers to the file or directory that a worker was given.

A bind mount and a Landlock rule apply to an inode. After an editor or `git checkout` replaces a granted path, the
worker would read stale data and write to an unlinked file, so it must be replaced as well.

A check is one `lstat` for each path. For a frequently called worker, inotify indicates when that can be skipped.
"""

import _thread
import os
import select
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import PurePath
from time import monotonic

from toolrun.supervisor.locks import InterruptSafeLock

# inotify instances are limited to 128 for each user by default.
_CHECKS_BEFORE_INOTIFY = 200
_MAX_INOTIFY_INSTANCES = 16
# inotify reports neither mounts nor changes made by other clients of a network file system.
_MAX_SKIP_SECONDS = 0.01
# IN_MOVED_FROM | IN_MOVED_TO | IN_DELETE
_INOTIFY_MASK = 0x40 | 0x80 | 0x200

_inotify_fds: set[int] = set()


class GrantMonitor:
    """Watches the resolved `paths` of one worker, and the `symlinks` that lead to them. Thread-safe.

    Create it before the worker opens the paths. The worker then keeps their inode numbers from being reused.
    """

    def __init__(self, paths: Iterable[str], symlinks: Iterable[str]) -> None:
        self.created_at = monotonic()
        self._inodes = {path: _get_inode(path) for path in paths}
        self._symlink_targets = {path: _read_symlink(path) for path in symlinks}
        self._lock = InterruptSafeLock()
        self._check_count = 0
        self._inotify_fd: int | None = None
        self._epoll: select.epoll | None = None
        self._skip_until = 0.0
        self._cleanup = ExitStack()

    def find_replaced_path(self) -> str | None:
        """Return a path that has been replaced or deleted, or None."""
        # `_skip_until` is read last, because another thread resets it before it consumes the events.
        if self._epoll and not self._epoll.poll(0, 1) and monotonic() < self._skip_until:
            return None
        with self._lock:
            self._skip_until = 0.0
            self._check_count += 1
            if self._check_count == _CHECKS_BEFORE_INOTIFY and len(_inotify_fds) < _MAX_INOTIFY_INSTANCES:
                with suppress(OSError):
                    self._start_inotify()
            if self._inotify_fd is not None:
                # Events that do not fit cause another check.
                with suppress(BlockingIOError):
                    os.read(self._inotify_fd, 2**16)
            for path, inode in self._inodes.items():
                if _get_inode(path) != inode:
                    return path
            for path, target in self._symlink_targets.items():
                if _read_symlink(path) != target:
                    return path
            self._skip_until = monotonic() + _MAX_SKIP_SECONDS
        return None

    def close(self) -> None:
        """Close the file descriptors. Idempotent."""
        self._epoll = self._inotify_fd = None
        self._cleanup.close()

    def _start_inotify(self) -> None:
        """Watch every ancestor of the paths. If one cannot be watched, no check is skipped."""
        from toolrun_worker.sandbox.syscalls import libc

        if (inotify_fd := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            return
        with ExitStack() as cleanup:
            cleanup.callback(_close_in_background, inotify_fd)
            cleanup.callback(_inotify_fds.discard, inotify_fd)
            _inotify_fds.add(inotify_fd)
            paths = [*self._inodes, *self._symlink_targets]
            for directory in {parent for path in paths for parent in PurePath(path).parents}:
                if libc.inotify_add_watch(inotify_fd, os.fsencode(directory), _INOTIFY_MASK) < 0:
                    return
            epoll = cleanup.enter_context(select.epoll())
            epoll.register(inotify_fd, select.EPOLLIN)
            self._cleanup = cleanup.pop_all()
            self._inotify_fd, self._epoll = inotify_fd, epoll


def _close_in_background(inotify_fd: int) -> None:
    """Closing an inotify instance blocks for milliseconds, which would delay `close` or the watchdog."""
    try:
        _thread.start_new_thread(os.close, (inotify_fd,))
    except RuntimeError:
        os.close(inotify_fd)


def _get_inode(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _read_symlink(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
