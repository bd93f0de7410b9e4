"""`GrantedFile`: the file of a write grant, for which an empty *placeholder* is created if it does not exist.

A bind mount and a Landlock rule both require an existing file. A placeholder has an mtime of zero until a tool writes
to it. Workers of any number of host processes can share one, and the last of them deletes it if it is still unwritten.

They coordinate through two bytes of the parent directory, chosen by the file's name, on which they take open file
description locks. A lock on the file itself would conflict with the tool's own locks. A directory allows only read
locks, so each side first locks its own byte and then tests the other's: at least one of the two sees the other.
"""

import fcntl
import os
import struct
import time
import zlib
from contextlib import suppress

_IN_USE_BYTE, _DELETING_BYTE = 0, 1
# `struct flock`: type, whence, start, length and PID.
_FLOCK_STRUCT = struct.Struct("hhqqi4x")
# Any process that can read the directory can hold a lock, so the wait is bounded.
_MAX_WAIT_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.001


class GrantedFile:
    """Keeps other workers from deleting the placeholder at `path`, from its construction until `release_lock`."""

    def __init__(self, path: str) -> None:
        self._path = path
        directory, self._name = os.path.split(path)
        self._lock_offset = 2 * zlib.crc32(os.fsencode(self._name))
        self._directory_fd: int | None = None
        # If the directory is unreadable or does not support these locks, the placeholder is never deleted.
        with suppress(PermissionError):
            self._directory_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            with suppress(OSError):
                self._set_lock(fcntl.F_RDLCK, _IN_USE_BYTE)
                deadline = time.monotonic() + _MAX_WAIT_SECONDS
                while self._is_locked_by_other(_DELETING_BYTE) and time.monotonic() < deadline:
                    time.sleep(_POLL_INTERVAL_SECONDS)

    def create_if_missing(self) -> None:
        """Create the placeholder, unless the file exists."""
        with suppress(FileExistsError):
            fd = os.open(self._path, os.O_CREAT | os.O_EXCL, 0o666)
            try:
                os.utime(fd, ns=(0, 0))
            finally:
                os.close(fd)

    def release_lock(self) -> None:
        """Delete the file if it is an unwritten placeholder that no other worker uses. Idempotent."""
        if self._directory_fd is None:
            return
        try:
            with suppress(OSError):
                self._set_lock(fcntl.F_RDLCK, _DELETING_BYTE)
                self._set_lock(fcntl.F_UNLCK, _IN_USE_BYTE)
                if not self._is_locked_by_other(_IN_USE_BYTE):
                    self._delete_if_unwritten()
        finally:
            # Closing is not enough, because a forked child of the host shares the open file description.
            with suppress(OSError):
                self._set_lock(fcntl.F_UNLCK, _DELETING_BYTE)
            directory_fd, self._directory_fd = self._directory_fd, None
            os.close(directory_fd)

    def _delete_if_unwritten(self) -> None:
        status = os.lstat(self._name, dir_fd=self._directory_fd)
        if not status.st_size and not status.st_mtime_ns:
            os.unlink(self._name, dir_fd=self._directory_fd)

    def _set_lock(self, lock_type: int, byte_index: int) -> None:
        self._run_lock_command(fcntl.F_OFD_SETLK, lock_type, byte_index)

    def _is_locked_by_other(self, byte_index: int) -> bool:
        return self._run_lock_command(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte_index) != fcntl.F_UNLCK

    def _run_lock_command(self, command: int, lock_type: int, byte_index: int) -> int:
        """Return the lock type in the kernel's response."""
        assert self._directory_fd is not None
        request = _FLOCK_STRUCT.pack(lock_type, os.SEEK_SET, self._lock_offset + byte_index, 1, 0)
        return int(_FLOCK_STRUCT.unpack(fcntl.fcntl(self._directory_fd, command, request))[0])
