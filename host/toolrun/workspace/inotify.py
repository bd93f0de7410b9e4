"""The inotify instance that all workspaces of this process share. By default, a user may have only 128 instances."""

import os
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Protocol

from toolrun.supervisor.locks import InterruptSafeLock
from toolrun_worker.sandbox.syscalls import libc

IN_MODIFY, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE = 0x2, 0x8, 0x40, 0x80, 0x100, 0x200
IN_Q_OVERFLOW, IN_ISDIR = 0x4000, 0x40000000
_IN_EXCL_UNLINK = 0x4000000
_WATCH_MASK = IN_MODIFY | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE | _IN_EXCL_UNLINK
# The watch descriptor, mask, cookie and name length of a `struct inotify_event`.
_EVENT_HEADER = struct.Struct("iIII")
# Enough for the default queue of 16,384 events with names of the maximum length.
_READ_BYTES, _MAX_READS = 2**16, 80


class Subscriber(Protocol):
    """Receives the events of the directories that it watches."""

    def handle_event(self, path: str, mask: int) -> None:
        """Record an event without blocking. `path` starts with the prefix of its watch, or is empty for an overflow."""


class Inotify:
    """An inotify instance. Every method except `poll_events` requires `lock`.

    Attributes:
        poll_events: Takes a timeout and a maximum count, and returns a non-empty list if events are queued.
    """

    def __init__(self) -> None:
        self.lock = InterruptSafeLock()
        self._epoll = select.epoll()
        self.poll_events = self._epoll.poll
        # For each watch descriptor, the prefix that each subscriber has given to the directory.
        self._prefixes: dict[int, dict[Subscriber, str]] = {}
        # Negative if the limit on instances has been reached. `add_watch` then fails.
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd >= 0:
            self._epoll.register(self._fd, select.EPOLLIN)

    def add_watch(self, subscriber: Subscriber, directory_fd: int, prefix: str) -> int | None:
        """Watch a directory. Return the watch descriptor, or None if a limit has been reached."""
        watch_id: int = libc.inotify_add_watch(self._fd, b"/proc/self/fd/%d" % directory_fd, _WATCH_MASK)
        if watch_id < 0:
            return None
        self._prefixes.setdefault(watch_id, {})[subscriber] = prefix
        return watch_id

    def remove_watch(self, subscriber: Subscriber, watch_id: int, prefix: str) -> None:
        """Undo `add_watch`, unless `subscriber` has since given another prefix to the directory."""
        prefixes = self._prefixes.get(watch_id, {})
        if prefixes.get(subscriber) == prefix:
            del prefixes[subscriber]
            if not prefixes:
                del self._prefixes[watch_id]
                libc.inotify_rm_watch(self._fd, watch_id)

    def dispatch_events(self) -> None:
        """Pass the queued events to their subscribers."""
        for watch_id, mask, name in self._read_events():
            if mask & IN_Q_OVERFLOW:
                for subscriber in {subscriber for prefixes in self._prefixes.values() for subscriber in prefixes}:
                    subscriber.handle_event("", mask)
            elif name:
                for subscriber, prefix in self._prefixes.get(watch_id, {}).items():
                    subscriber.handle_event(prefix + name, mask)

    def _read_events(self) -> Iterator[tuple[int, int, str]]:
        """The reads are bounded, because a process may add events as fast as they are removed."""
        with suppress(OSError):
            for _ in range(_MAX_READS):
                data, offset = os.read(self._fd, _READ_BYTES), 0
                while offset < len(data):
                    watch_id, mask, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
                    offset += _EVENT_HEADER.size + name_length
                    yield watch_id, mask, os.fsdecode(data[offset - name_length : offset].rstrip(b"\0"))
            yield -1, IN_Q_OVERFLOW, ""


@cache
def get_inotify() -> Inotify:
    """Return the instance of this process."""
    return Inotify()


os.register_at_fork(after_in_child=get_inotify.cache_clear)
