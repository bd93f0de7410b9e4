"""New user, mount, PID, IPC, UTS and network namespaces, with a root file system that starts empty.

The worker first mounts the paths that all tools can read, while the host's root is still accessible at `_OLD_ROOT`. It
then mounts the paths of its own tools, and detaches `_OLD_ROOT`. The directories that are created as parents of mount
points can be traversed, but not listed or written.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import signal
import socket
import stat
import struct
from contextlib import suppress

from toolrun_worker.paths import (
    DEVICE_PATHS,
    HOSTS_FILE,
    ZERO_DEVICE_PATH,
    is_under_any,
    open_without_symlinks,
    remove_nested_paths,
)
from toolrun_worker.protocol.control import RELOCATION_PREFIX, SandboxConfig
from toolrun_worker.sandbox.syscalls import syscall

# The tmpfs is this much larger than the disk limit, so that the host measures a full one as exceeding the limit.
SCRATCH_HEADROOM_BYTES = 65536

_CLONE_NEWNET = 0x40000000
# CLONE_NEWUSER, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWIPC, CLONE_NEWUTS
_CLONE_BASE_NAMESPACES = 0x10000000 | 0x00020000 | 0x20000000 | 0x08000000 | 0x04000000

# These four flags have the same values for `mount`, `mount_setattr` and `statvfs`.
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC = 1, 2, 4, 8
_MS_REMOUNT, _MS_BIND, _MS_MOVE, _MS_REC, _MS_PRIVATE = 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_MNT_DETACH = 2
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_OLD_ROOT = "/.old"
_HOST_NAME = "toolrun"
_TRAVERSE_ONLY_MODE = 0o111
_EMPTY_TMPFS_OPTIONS = "size=1m,nr_inodes=65536,mode=0111"
_DEVICE_SYMLINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
}


def fork_into_namespaces(has_network_namespace: bool) -> int:
    """Like `os.fork`, but the child is in new namespaces, as PID 1. With `unshare`, that would take a second fork.

    The raw `clone` bypasses libc's fork handlers. That is safe because neither process ever has a second thread.
    """
    return syscall("clone", _CLONE_BASE_NAMESPACES | (_CLONE_NEWNET if has_network_namespace else 0) | signal.SIGCHLD)


def configure_identity(uid: int, gid: int) -> None:
    """Map `uid` and `gid` to themselves in the user namespace, and set the hostname."""
    # The kernel lets an unprivileged process write `gid_map` only after `setgroups` has been denied.
    contents_by_file = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for filename, content in contents_by_file.items():
        with open(f"/proc/self/{filename}", "wb", buffering=0) as file:
            file.write(content.encode())
    socket.sethostname(_HOST_NAME)


def enable_loopback() -> None:
    """Bring up the loopback interface, which is down in a new network namespace."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as ioctl_socket:
        fcntl.ioctl(ioctl_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def bind_dns_socket() -> socket.socket:
    """Return a UDP socket on the DNS port of the private loopback interface. That port requires a capability."""
    dns_socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    dns_socket.bind(("127.0.0.1", 53))
    return dns_socket


def create_root(readable_paths: list[str], symlinks: dict[str, str], has_landlock: bool) -> None:
    """Switch to an empty tmpfs root, and add /proc, `readable_paths`, the allowed devices and `symlinks` to it."""
    # Stop mount events from propagating between the host and this namespace.
    _mount(None, "/", flags=_MS_REC | _MS_PRIVATE)
    # /dev is only a mount point that is certain to exist. `pivot_root` moves the tmpfs away from it again.
    _mount("tmpfs", "/dev", "tmpfs", _MS_NOSUID | _MS_NODEV, _EMPTY_TMPFS_OPTIONS)
    os.mkdir("/dev" + _OLD_ROOT)
    syscall("pivot_root", "/dev", "/dev" + _OLD_ROOT)
    os.chdir("/")
    os.mkdir("/proc", _TRAVERSE_ONLY_MODE)
    # Read-only, because UID 0 can write to /proc/sys without any capability.
    _mount("proc", "/proc", "proc", _MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    for path in readable_paths:
        _bind_mount(path, _MS_RDONLY | _MS_NODEV)
    # A read-only mount protects a device's mode and owner. It does not prevent writes to the device.
    for path in DEVICE_PATHS:
        _bind_mount(path, _MS_RDONLY)
    if has_landlock:
        _bind_mount(ZERO_DEVICE_PATH, _MS_RDONLY)
    else:
        # Only Landlock can make a device read-only. /dev/full also returns zeros, and cannot be mapped.
        os.symlink("/dev/full", ZERO_DEVICE_PATH)
    # /proc/keys lists the names of the host user's kernel keys, which no namespace isolates.
    if os.access("/proc/keys", os.F_OK):
        _mount("/dev/null", "/proc/keys", flags=_MS_BIND)
    _create_symlinks({**symlinks, **_DEVICE_SYMLINKS})


def write_hosts_file() -> None:
    """Make `localhost` and the hostname resolve to the loopback interface of the private network namespace."""
    _create_directories(os.path.dirname(HOSTS_FILE))
    with open(HOSTS_FILE, "xb", buffering=0) as file:
        file.write(f"127.0.0.1 localhost\n127.0.0.1 {_HOST_NAME}\n".encode())


def hide_paths(hidden_paths: list[str], unhidden_paths: list[str]) -> list[int]:
    """Mask each of `hidden_paths` with an empty tmpfs or /dev/null, then mount the `unhidden_paths` below them again.

    Returns file descriptors for the tmpfs masks, which stay writable for further mount points until `finalize_root`.
    """
    mask_fds = []
    for path in hidden_paths:
        if os.path.isdir(path):
            _mount("tmpfs", path, "tmpfs", _MS_NOSUID | _MS_NODEV, _EMPTY_TMPFS_OPTIONS)
            mask_fds.append(os.open(path, os.O_PATH))
        elif os.access(path, os.F_OK):
            _mount("/dev/null", path, flags=_MS_BIND)
            # Opening a device on a `nodev` mount fails with EACCES.
            _add_mount_flags(path, _MS_NODEV)
    for path in unhidden_paths:
        _bind_mount(path, _MS_RDONLY | _MS_NODEV)
    return mask_fds


def hide_own_memory() -> None:
    """Mask the files in /proc through which a child could read this process's memory, while it has only one thread."""
    pid = os.getpid()
    for path in (f"/proc/{pid}/mem", f"/proc/{pid}/task/{pid}/mem"):
        _mount("/dev/null", path, flags=_MS_BIND)
        _add_mount_flags(path, _MS_RDONLY | _MS_NODEV)


def mount_scratch(config: SandboxConfig) -> None:
    """Mount a size-limited tmpfs as the scratch directory, and link /dev/shm into it."""
    os.mkdir(config.scratch_directory)
    size_bytes = config.max_disk_bytes + SCRATCH_HEADROOM_BYTES
    _mount(
        "tmpfs",
        config.scratch_directory,
        "tmpfs",
        _MS_NOSUID | _MS_NODEV,
        f"size={size_bytes},nr_inodes={size_bytes // 4096},mode=0700",
    )
    os.symlink(f"{config.scratch_directory}/shm", "/dev/shm")


def mount_granted_paths(config: SandboxConfig) -> None:
    """Mount the readable and writable paths of `config`, and create its symlinks and its working directory."""
    # Parents are mounted first, so that a tool's code stays read-only inside a writable directory.
    for path in sorted({*config.readable_paths, *config.writable_paths}):
        _bind_mount(path, _MS_NODEV if path in config.writable_paths else _MS_RDONLY | _MS_NODEV)
    _create_symlinks(config.symlinks)
    _create_directories(config.cwd)
    if config.private_tmp_directory:
        _create_directories("/tmp")


def relocate_mounts(paths: list[str], writable_paths: list[str]) -> None:
    """Move the mount at each of `paths` below `RELOCATION_PREFIX`, and leave a symlink to it or to its parent.

    The Landlock rule of a private /tmp also covers the mounts below it, and a read-only mount does not protect a FIFO.
    `find` and `cp` do not follow a symlink that is their argument, so the parent is moved if that moves no write grant.
    """
    parents = {os.path.dirname(path) for path in paths} - {"/tmp"}
    parents -= {parent for parent in parents for path in writable_paths if is_under_any(path, [parent])}
    for index, path in enumerate(remove_nested_paths([*paths, *parents])):
        target = RELOCATION_PREFIX + path
        _create_mount_point(target, os.path.isdir(path))
        if path in parents:
            os.rename(path, target)
        else:
            _mount(path, target, flags=_MS_MOVE)
            # The mount point may contain the interpreter's mounts, so it cannot be deleted.
            os.rename(path, f"{RELOCATION_PREFIX}/{index}")
        os.symlink(target, path)


def mount_host_path(path: str, is_writable: bool) -> None:
    """Mount the host's `path` again, over a granted path that contains it."""
    _bind_mount(path, _MS_NODEV if is_writable else _MS_RDONLY | _MS_NODEV)


def copy_mount(source: str, target: str) -> None:
    """Mount `source` of the new root at `target` as well, with its submounts and its flags."""
    _mount(source, target, flags=_MS_BIND | _MS_REC)


def make_read_only(path: str) -> None:
    """Turn the directory `path` of the new root into a read-only mount."""
    copy_mount(path, path)
    _add_mount_flags(path, _MS_RDONLY)


def finalize_root(mask_fds: list[int], keep_proc: bool) -> None:
    """Detach the host's root, and /proc unless `keep_proc` is true. Make the masks and the new root read-only."""
    for fd in mask_fds:
        # The mask is addressed by descriptor, because a grant may have been mounted over it at the same path.
        _mount(None, f"/proc/self/fd/{fd}", flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV)
        os.close(fd)
    syscall("umount2", _OLD_ROOT, _MNT_DETACH)
    os.rmdir(_OLD_ROOT)
    if not keep_proc:
        syscall("umount2", "/proc", _MNT_DETACH)
    _mount(None, "/", flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY | _MS_NOSUID | _MS_NODEV)


def mount_private_tmp(directory: str) -> list[str]:
    """Mount `directory` at /tmp, after `finalize_root`. Return the mount points that keep the old entries visible.

    Each of those mounts copies the flags of its source, so whatever was read-only below /tmp stays read-only.
    """
    # The working directory still refers to the old /tmp after the mount.
    os.chdir("/tmp")
    names = os.listdir()
    _mount(directory, "/tmp", flags=_MS_BIND)
    for name in names:
        path, mode = f"/tmp/{name}", os.lstat(name).st_mode
        # An earlier worker of the workspace may have left anything at `path`, including a symlink.
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                os.unlink(path)
            elif not stat.S_ISDIR(mode):
                os.rename(path, f"{path}.{os.urandom(4).hex()}")
        if stat.S_ISLNK(mode):
            os.symlink(os.readlink(name), path)
            continue
        if stat.S_ISDIR(mode):
            os.makedirs(path, 0o700, exist_ok=True)
        else:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        _mount(name, path, flags=_MS_BIND | _MS_REC)
    return [f"/tmp/{name}" for name in names]


def _mount(source: str | None, target: str, fs_type: str | None = None, flags: int = 0, options: str = "") -> None:
    syscall("mount", source, target, fs_type, flags, options, filename=target)


def _create_directories(path: str) -> None:
    if not os.access(path, os.F_OK):
        _create_directories(path.rpartition("/")[0] or "/")
        os.mkdir(path, _TRAVERSE_ONLY_MODE)


def _create_mount_point(path: str, is_directory: bool) -> None:
    if is_directory:
        _create_directories(path)
    elif not os.access(path, os.F_OK):
        _create_directories(os.path.dirname(path))
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0))


def _create_symlinks(symlinks: dict[str, str]) -> None:
    for path, target in symlinks.items():
        if not os.access(path, os.F_OK, follow_symlinks=False):
            _create_directories(os.path.dirname(path))
            os.symlink(target, path)


def _bind_mount(path: str, flags: int) -> None:
    """Mount the host's `path` and its submounts at the same path in the new root, with `flags` and `nosuid`."""
    # Mounting by descriptor ensures that the source is the file that was checked for symlinks.
    source_fd = open_without_symlinks(_OLD_ROOT + path)
    try:
        _create_mount_point(path, stat.S_ISDIR(os.fstat(source_fd).st_mode))
        _mount(f"/proc/self/fd/{source_fd}", path, flags=_MS_BIND | _MS_REC)
    finally:
        os.close(source_fd)
    # The kernel ignores these flags when it creates a bind mount, so they need a separate call.
    _add_mount_flags(path, flags | _MS_NOSUID)


def _add_mount_flags(path: str, flags: int) -> None:
    """Add `flags` to the mount at `path` and to all of its submounts."""
    try:
        syscall("mount_setattr", _AT_FDCWD, path, _AT_RECURSIVE, struct.pack("4Q", flags, 0, 0, 0), 32, filename=path)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        # Before Linux 5.12, remount each mount. A user namespace may not clear existing flags, so they are repeated.
        for mount_point in _list_mount_tree(path):
            locked_flags = os.statvfs(mount_point).f_flag & (_MS_RDONLY | _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
            _mount(None, mount_point, flags=_MS_REMOUNT | _MS_BIND | flags | locked_flags)


def _list_mount_tree(path: str) -> list[str]:
    """Return the mount points of the newest mount at `path` and of its submounts. mountinfo lists them last."""
    with open("/proc/self/mountinfo", "rb") as mountinfo_file:
        escaped_paths = [line.split(b" ")[4] for line in mountinfo_file]
    mount_points = [
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda octal_match: bytes([int(octal_match[1], 8)]), escaped_path))
        for escaped_path in escaped_paths
    ]
    newest_index = max(index for index, mount_point in enumerate(mount_points) if mount_point == path)
    return [mount_point for mount_point in mount_points[newest_index:] if is_under_any(mount_point, [path])]
