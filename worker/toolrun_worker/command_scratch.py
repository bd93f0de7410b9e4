"""The scratch directories of a worker that runs commands in namespaces, including its private /tmp.

Programs may use /tmp for temporary files. It is emptied after each command, so a write of a result must not appear to
succeed there.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from toolrun_worker.cleanup import clear_directory
from toolrun_worker.denial_tracking import record_denial
from toolrun_worker.protocol.commands import COMMAND_TMP_PATH, iter_path_arguments
from toolrun_worker.protocol.control import SCRATCH_MOUNT_PATH
from toolrun_worker.protocol.messages import DeniedAccess
from toolrun_worker.sandbox.namespaces import SCRATCH_HEADROOM_BYTES
from toolrun_worker.sandbox.setup import SCRATCH_SUBDIRECTORIES

_TMP_MODE, _READ_ONLY_TMP_MODE = 0o700, 0o500


@contextmanager
def guard_private_tmp(argv: Sequence[bytes]) -> Iterator[None]:
    """Run the block of a command with `argv`, and record a denial for each entry that it leaves in a private /tmp.

    If an argument is /tmp or a path that would be created in it, /tmp is read-only, so that the command itself fails.
    """
    if not os.access(COMMAND_TMP_PATH, os.F_OK):
        yield
        return
    # These lead to grants, or to the working directory.
    mounted_names = set(os.listdir(COMMAND_TMP_PATH))
    paths = (os.path.abspath(path).lstrip("/").split("/") for path in iter_path_arguments(map(os.fsdecode, argv[1:])))
    is_read_only = any(components[0] == "tmp" and mounted_names.isdisjoint(components[1:2]) for components in paths)
    if is_read_only:
        _set_tmp_mode(_READ_ONLY_TMP_MODE)
    try:
        yield
    finally:
        if is_read_only:
            with suppress(OSError):
                _set_tmp_mode(_TMP_MODE)
    with suppress(OSError):
        for name in sorted(set(os.listdir(COMMAND_TMP_PATH)) - mounted_names):
            record_denial(DeniedAccess("write", os.fsencode(f"/tmp/{name}")))


def _set_tmp_mode(mode: int) -> None:
    """The broker cannot read a path from this process's memory, so the change is made through a descriptor."""
    fd = os.open(COMMAND_TMP_PATH, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.fchmod(fd, mode)
    finally:
        os.close(fd)


def is_scratch_full() -> bool:
    """Return whether the scratch directory exceeds the disk limit or has no free inode. False without namespaces."""
    with suppress(OSError):
        status = os.statvfs(SCRATCH_MOUNT_PATH)
        return status.f_bavail * status.f_frsize < SCRATCH_HEADROOM_BYTES or not status.f_favail
    return False


class ScratchCleaner:
    """Restores the state that the scratch directories had at its creation."""

    def __init__(self) -> None:
        self._mounted_names = os.listdir(COMMAND_TMP_PATH) if os.access(COMMAND_TMP_PATH, os.F_OK) else None
        self._initial_snapshot = self._take_snapshot()

    def reset_scratch(self) -> bool:
        """Delete what a command has left, and return whether that succeeded. None of its processes may be running."""
        try:
            # The check comes first, because a directory that was replaced with a symlink must not be followed.
            if self._take_snapshot() != self._initial_snapshot:
                return False
            if self._mounted_names is not None:
                for name in set(os.listdir(COMMAND_TMP_PATH)).difference(self._mounted_names):
                    os.rename(f"{COMMAND_TMP_PATH}/{name}", f"{SCRATCH_MOUNT_PATH}/tmp/{os.urandom(8).hex()}")
            for name in SCRATCH_SUBDIRECTORIES:
                clear_directory(f"{SCRATCH_MOUNT_PATH}/{name}")
        except OSError:
            return False
        return True

    def _take_snapshot(self) -> list[object]:
        """Return the state that `reset_scratch` does not restore. A tmpfs directory's size grows with each entry."""
        snapshot: list[object] = [os.lstat(SCRATCH_MOUNT_PATH).st_mode]
        snapshot += sorted(
            (entry.name, entry.stat(follow_symlinks=False).st_mode) for entry in os.scandir(SCRATCH_MOUNT_PATH)
        )
        for name in self._mounted_names or ():
            status = os.lstat(f"{COMMAND_TMP_PATH}/{name}")
            snapshot.append((status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns))
        return snapshot
