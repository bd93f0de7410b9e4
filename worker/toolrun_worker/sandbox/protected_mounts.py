"""The mounts that enforce a `PathProtection`. Without namespaces, the host does not start a worker that needs one.

A *mask* is a file or directory with mode 0 on a read-only mount. A process without capabilities can neither open it
nor change that mode, so a denied path never appears to be empty.
"""

from __future__ import annotations

import os
import stat

from toolrun_worker.paths import is_under_any, open_without_symlinks
from toolrun_worker.protocol.control import PathProtection
from toolrun_worker.sandbox import namespaces

_MASKS_DIRECTORY = "/.masks"
_DIRECTORY_MASK, _FILE_MASK = f"{_MASKS_DIRECTORY}/directory", f"{_MASKS_DIRECTORY}/file"
_PINS_DIRECTORY = f"{_MASKS_DIRECTORY}/pins"


def mount_protected_paths(protection: PathProtection, writable_paths: list[str]) -> None:
    """Pin the ancestors, then mount the read-only paths, their writable subpaths and the masks over the grants."""
    if protection.pinned_paths or protection.masked_paths:
        _create_masks()
    for writable_path in writable_paths:
        if paths := [path for path in protection.pinned_paths if is_under_any(os.path.dirname(path), [writable_path])]:
            _pin_paths(paths, writable_path)
    for path in protection.read_only_mounts:
        namespaces.mount_host_path(path, is_writable=False)
    for path in protection.writable_mounts:
        namespaces.mount_host_path(path, is_writable=True)
    for path in protection.masked_paths:
        _mount_mask(path)


def _pin_paths(paths: list[str], writable_path: str) -> None:
    """Make `paths`, which are below `writable_path`, impossible to rename or delete.

    The kernel refuses both for an entry that is a mount point anywhere in the namespace. These mount points are in a
    second, masked mount of `writable_path`, so the tool sees no mount boundary, across which `rename` would fail.
    """
    namespaces.copy_mount(writable_path, _PINS_DIRECTORY)
    # Children first, because a mask hides them.
    for path in sorted(paths, reverse=True):
        _mount_mask(_PINS_DIRECTORY + path.removeprefix(writable_path))
    _mount_mask(_PINS_DIRECTORY)


def _create_masks() -> None:
    os.mkdir(_MASKS_DIRECTORY, 0o311)
    os.mkdir(_DIRECTORY_MASK, 0)
    os.mkdir(_PINS_DIRECTORY, 0)
    fd = os.open(_FILE_MASK, os.O_CREAT | os.O_WRONLY, 0)
    # Programs such as git do not open a file of size 0, and would report it as empty.
    os.ftruncate(fd, 1)
    os.close(fd)
    # Each bind mount of a mask inherits this flag.
    namespaces.make_read_only(_MASKS_DIRECTORY)


def _mount_mask(path: str) -> None:
    """Mount a mask on `path` itself, even if it is a symlink."""
    parent_fd = open_without_symlinks(os.path.dirname(path))
    try:
        fd = os.open(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)
    finally:
        os.close(parent_fd)
    try:
        namespaces.copy_mount(
            _DIRECTORY_MASK if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_MASK, f"/proc/self/fd/{fd}"
        )
    finally:
        os.close(fd)
