"""`ChangeTracker`: finds the regular files that were created or changed during a call.

inotify names the changed paths, so a call that changes nothing costs two system calls, whatever the size of the
directory. If events were lost, or a directory cannot be watched, a scan compares each file's change time instead.
"""

import os
import time
from contextlib import suppress

from toolrun.workspace.files import WorkspaceDirectory
from toolrun.workspace.inotify import (
    IN_CLOSE_WRITE,
    IN_CREATE,
    IN_ISDIR,
    IN_MODIFY,
    IN_MOVED_TO,
    IN_Q_OVERFLOW,
    get_inotify,
)

# Code must not use up the watches of the user's other programs, or the host's memory.
_MAX_WATCHES = 50_000
_MAX_RECORDED_PATHS = 20_000
MAX_REPORTED_FILES = 100_000
# File times come from a clock that can lag by one tick of the kernel.
_CLOCK_TICK_NANOSECONDS = 10_000_000


class ChangeTracker:
    """Tracks one directory. Calls must not overlap."""

    def __init__(self, directory: WorkspaceDirectory) -> None:
        self._directory = directory
        self._inotify = get_inotify()
        self._watch_ids: dict[str, int] = {}
        # The events since `start_call` or `finish_call`: the union of the masks for each path.
        self._event_masks: dict[str, int] = {}
        # Whether `_watch_ids` may be outdated and `_event_masks` incomplete.
        self._needs_scan = True
        self._has_failed_watch = False
        self._started_at_ns = 0
        # The change times of the files that were reported in the last clock tick, so that none is reported twice.
        self._recent_change_times: dict[str, int] = {}

    def start_call(self) -> None:
        """Discard the changes so far."""
        # In this order, because another thread may be dispatching events that it has already read.
        if self._inotify.poll_events(0, 1) or self._has_events():
            self._collect_changes(is_reported=False)
        self._started_at_ns = time.time_ns()

    def finish_call(self) -> tuple[str, ...]:
        """Return the sorted paths of the files that have been created or changed since `start_call`."""
        if self._inotify.poll_events(0, 1) or self._has_events() or self._has_failed_watch:
            return self._collect_changes(is_reported=True)
        return ()

    def handle_event(self, path: str, mask: int) -> None:
        """Record an inotify event."""
        if mask & IN_Q_OVERFLOW or len(self._event_masks) > _MAX_RECORDED_PATHS:
            self._needs_scan = True
        else:
            key = f"{path}/" if mask & IN_ISDIR else path
            self._event_masks[key] = self._event_masks.get(key, 0) | mask

    def close(self) -> None:
        """Remove all watches, and add no more."""
        with self._inotify.lock:
            self._has_failed_watch = True
            self._remove_watches(("",))
            # Each removal queues an event, which the next call in any workspace would otherwise have to read.
            self._inotify.dispatch_events()

    def _has_events(self) -> bool:
        with self._inotify.lock:
            return self._needs_scan or bool(self._event_masks)

    def _collect_changes(self, is_reported: bool) -> tuple[str, ...]:
        with self._inotify.lock:
            self._inotify.dispatch_events()
            event_masks, self._event_masks = self._event_masks, {}
            needs_scan, self._needs_scan = self._needs_scan, False
            prefixes = ("",) if needs_scan else tuple(path for path in event_masks if path.endswith("/"))
            if prefixes:
                self._remove_watches(prefixes)
        change_times: dict[str, int] = {}
        try:
            if needs_scan or (is_reported and self._has_failed_watch):
                self._scan_directories("", change_times if is_reported else None, is_new=False)
            if needs_scan:
                prefixes = tuple(path for path in event_masks if path.endswith("/") and is_reported)
            for prefix in prefixes:
                self._scan_directories(prefix, change_times if is_reported else None, is_new=True)
        except BaseException:
            self._needs_scan = True
            raise
        for path, mask in event_masks.items():
            if status := not path.endswith("/") and self._directory.get_file_status(path):
                # A write through a mapping causes only IN_CLOSE_WRITE, but so does an open without a write.
                is_written = mask & IN_CLOSE_WRITE and self._is_changed(path, status)
                if is_written or mask & (IN_CREATE | IN_MODIFY | IN_MOVED_TO):
                    change_times[path] = status.st_ctime_ns
        oldest_time = time.time_ns() - _CLOCK_TICK_NANOSECONDS
        self._recent_change_times = {
            path: change_time
            for path, change_time in (self._recent_change_times | change_times).items()
            if change_time >= oldest_time
        }
        return tuple(sorted(change_times))[:MAX_REPORTED_FILES]

    def _scan_directories(self, root_prefix: str, change_times: dict[str, int] | None, is_new: bool) -> None:
        """Watch the directories at or below `root_prefix`, and add their changed files, or all if they are new."""
        for prefix, fd, file_names in self._directory.walk_directories(root_prefix):
            self._add_watch(prefix, fd)
            for name in file_names if change_times is not None else ():
                assert change_times is not None
                with suppress(OSError):
                    status = os.lstat(name, dir_fd=fd)
                    if len(change_times) < MAX_REPORTED_FILES and (is_new or self._is_changed(prefix + name, status)):
                        change_times[prefix + name] = status.st_ctime_ns

    def _is_changed(self, path: str, status: os.stat_result) -> bool:
        is_recent = status.st_ctime_ns >= self._started_at_ns - _CLOCK_TICK_NANOSECONDS
        return is_recent and status.st_ctime_ns != self._recent_change_times.get(path)

    def _add_watch(self, prefix: str, directory_fd: int) -> None:
        with self._inotify.lock:
            if self._has_failed_watch:
                return
            watch_id = len(self._watch_ids) < _MAX_WATCHES and self._inotify.add_watch(self, directory_fd, prefix)
            if watch_id:
                self._watch_ids[prefix] = watch_id
            else:
                self._has_failed_watch = True

    def _remove_watches(self, root_prefixes: tuple[str, ...]) -> None:
        watched_prefixes = tuple(prefix for prefix in root_prefixes if not prefix or prefix in self._watch_ids)
        if watched_prefixes:
            for prefix in [prefix for prefix in self._watch_ids if prefix.startswith(watched_prefixes)]:
                self._inotify.remove_watch(self, self._watch_ids.pop(prefix), prefix)
