"""The syscall broker, which handles the system calls that a seccomp filter cannot decide. It runs in the reaper.

A tool can modify its memory after the broker has read it, so the broker never lets a system call with a path argument
continue. It copies the path once, opens it, validates the opened file, and performs the operation itself through that
file descriptor.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int
from stat import S_ISGID, S_ISUID

from toolrun_worker.paths import is_under_any, open_without_symlinks
from toolrun_worker.protocol.control import RELOCATION_PREFIX, PathProtection
from toolrun_worker.sandbox.egress import EgressRedirector
from toolrun_worker.sandbox.seccomp_notify import SeccompNotification
from toolrun_worker.sandbox.shared_mappings import SharedMappingLedger
from toolrun_worker.sandbox.syscalls import SYSCALL_NUMBERS, syscall

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_PATH_MAX = 4096
_PROC_SELF_FD = "/proc/self/fd/"

# Takes the notification, a path to the validated file, and the system call's value arguments.
_MetadataHandler = Callable[[SeccompNotification, str, list[int]], object]


class SyscallBroker:
    """Handles the seccomp notifications of one worker: metadata changes, shared mappings, signals and `connect`.

    The reaper sets `writable_paths`, `private_tmp_directory`, `protection` and `egress` from the `ReaperConfig`. Until
    then, no path is writable and every `connect` fails.
    """

    def __init__(self, listener_fd: int, worker_pid: int) -> None:
        self.listener_fd = listener_fd
        self.writable_paths: list[str] = []
        self.private_tmp_directory: str | None = None
        self.protection: PathProtection | None = None
        self.egress: EgressRedirector | None = None
        self.shared_mappings = SharedMappingLedger()
        self._process_group_id = worker_pid

    def handle_notification(self) -> None:
        """Receive one notification from `listener_fd` and handle it. An error becomes the system call's errno."""
        # The calling thread can be killed or interrupted at any point. The ioctls then fail, and no response is needed.
        with suppress(OSError):
            notification = SeccompNotification(self.listener_fd)
            try:
                if notification.syscall_number in _METADATA_SYSCALLS_BY_NUMBER:
                    self._handle_metadata_change(notification)
                elif notification.syscall_number == SYSCALL_NUMBERS["mmap"]:
                    # The length is a register argument, which the tool cannot change after it is recorded.
                    self.shared_mappings.record_request(notification.thread_id, notification.arguments[1])
                    notification.continue_syscall()
                elif notification.syscall_number != SYSCALL_NUMBERS["connect"]:
                    self._handle_signal(notification)
                elif self.egress:
                    self.egress.handle_connect(notification)
                else:
                    notification.send_response(errno.ENETUNREACH)
            except OSError as error:
                notification.send_response(error.errno or errno.EPERM)
            except (OverflowError, ValueError):
                notification.send_response(errno.EFAULT)

    def _handle_signal(self, notification: SeccompNotification) -> None:
        """Allow a signal only within the tool's process group."""
        target_pid = c_int(notification.arguments[0]).value
        is_in_process_group = (
            os.getpgid(target_pid) == self._process_group_id
            if target_pid > 0
            else target_pid in (0, -self._process_group_id)
        )
        if not is_in_process_group:
            raise PermissionError(errno.EPERM, "the signal's target is outside the tool's process group")
        # The PID is a register argument, which the tool cannot change after this check.
        notification.continue_syscall()

    def _handle_metadata_change(self, notification: SeccompNotification) -> None:
        """Change a file's mode, owner or timestamps on behalf of the tool, if the file is under `writable_paths`."""
        roles, handler = _METADATA_SYSCALLS_BY_NUMBER[notification.syscall_number]
        role_argument_pairs = list(zip(roles, notification.arguments, strict=False))
        target_fd = _open_target(notification, dict(role_argument_pairs))
        try:
            fd_path = f"{_PROC_SELF_FD}{target_fd}"
            real_path, stat_result = os.readlink(fd_path), os.fstat(target_fd)
            if self.private_tmp_directory and is_under_any(real_path, ["/tmp"]):
                private_path = self.private_tmp_directory + real_path.removeprefix("/tmp")
                # This is false for a file that is only mounted below the private /tmp.
                if _is_file_at(private_path, stat_result):
                    real_path = private_path
            elif self.private_tmp_directory and real_path.startswith(f"{RELOCATION_PREFIX}/"):
                real_path = real_path.removeprefix(RELOCATION_PREFIX)
            # The second condition rejects a different file that has the same path in another mount namespace.
            if not is_under_any(real_path, self.writable_paths) or (
                stat_result.st_nlink and not os.path.samestat(stat_result, os.lstat(real_path))
            ):
                raise PermissionError(errno.EPERM, "the file is outside the writable paths")
            if self.protection and self.protection.is_protected(real_path, is_write=True):
                raise OSError(errno.EROFS, "the file is under a protected path")
            notification.validate_id()
            handler(notification, fd_path, [argument for role, argument in role_argument_pairs if role == "v"])
        finally:
            os.close(target_fd)
        notification.send_response()


def _is_file_at(path: str, stat_result: os.stat_result) -> bool:
    """Return whether `path` names the file of `stat_result`, with no symlink among its parents."""
    with suppress(OSError):
        parent_fd = open_without_symlinks(os.path.dirname(path))
        try:
            return os.path.samestat(stat_result, os.lstat(os.path.basename(path), dir_fd=parent_fd))
        finally:
            os.close(parent_fd)
    return False


def _open_target(notification: SeccompNotification, arguments_by_role: dict[str, int]) -> int:
    """Return an `O_PATH` descriptor for the file that the system call refers to, relative to the calling thread."""
    proc_directory = f"/proc/{notification.thread_id}"
    fd = c_int(arguments_by_role.get("d", _AT_FDCWD)).value
    base_path = f"{proc_directory}/cwd" if fd == _AT_FDCWD else f"{proc_directory}/fd/{fd}"
    path_address, flags = arguments_by_role.get("p") or arguments_by_role.get("l"), arguments_by_role.get("f", 0)
    path = os.fsdecode(notification.read_memory(path_address, _PATH_MAX).partition(b"\0")[0]) if path_address else ""
    if not path:
        if fd == _AT_FDCWD or (path_address and not flags & _AT_EMPTY_PATH):
            raise FileNotFoundError(errno.ENOENT, "the path is empty")
        try:
            return os.open(base_path, os.O_PATH)
        except FileNotFoundError:
            raise OSError(errno.EBADF, "the file descriptor is not open") from None
    if path.startswith((_PROC_SELF_FD, "/proc/thread-self/fd/", "/dev/fd/")):
        # Here these paths would refer to the broker's descriptors. libc uses one to `chmod` without following symlinks.
        path = f"{proc_directory}/fd/{path.partition('/fd/')[2]}"
    follows_symlinks = "l" not in arguments_by_role and not flags & _AT_SYMLINK_NOFOLLOW
    return os.open(os.path.join(base_path, path), os.O_PATH if follows_symlinks else os.O_PATH | os.O_NOFOLLOW)


def _set_mode(notification: SeccompNotification, path: str, values: list[int]) -> None:
    # On a directory, the set-ID bits are harmless: they only select the group of new files.
    if values[0] & (S_ISUID | S_ISGID) and not os.path.isdir(path):
        raise PermissionError(errno.EPERM, "set-user-ID and set-group-ID files are not allowed")
    os.chmod(path, values[0] & 0o7777)


def _set_owner(notification: SeccompNotification, path: str, values: list[int]) -> None:
    os.chown(path, c_int(values[0]).value, c_int(values[1]).value)


def _set_times(notification: SeccompNotification, path: str, values: list[int]) -> None:
    # The argument is NULL or points to two `timespec`s. A short read is padded with bytes that make them invalid.
    times = notification.read_memory(values[0], 32).ljust(32, b"\xff") if values[0] else None
    syscall("utimensat", _AT_FDCWD, path, times)


# The string gives the role of each argument, in order:
# d = file descriptor, p = path, l = path whose final symlink is not followed, v = value for the handler, f = flags.
_METADATA_SYSCALLS: dict[str, tuple[str, _MetadataHandler]] = {
    "chmod": ("pv", _set_mode),
    "fchmod": ("dv", _set_mode),
    "fchmodat": ("dpv", _set_mode),
    "fchmodat2": ("dpvf", _set_mode),
    "chown": ("pvv", _set_owner),
    "lchown": ("lvv", _set_owner),
    "fchown": ("dvv", _set_owner),
    "fchownat": ("dpvvf", _set_owner),
    "utimensat": ("dpvf", _set_times),
}
_METADATA_SYSCALLS_BY_NUMBER = {SYSCALL_NUMBERS[name]: entry for name, entry in _METADATA_SYSCALLS.items()}
