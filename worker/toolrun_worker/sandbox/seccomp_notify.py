"""The kernel's seccomp user notification interface, described in seccomp_unotify(2)."""

from __future__ import annotations

import errno
import fcntl
import os
import struct

# SECCOMP_IOCTL_NOTIF_*. ID_VALID has its original value, which all kernels accept. Linux 5.9 added a second value.
_IOCTL_RECV, _IOCTL_SEND, _IOCTL_ID_VALID, _IOCTL_ADDFD = 0xC0502100, 0xC0182101, 0x80082102, 0x40182103
# struct seccomp_notif: id, pid, flags, nr, arch, instruction_pointer, args[6]
_NOTIFICATION_STRUCT = struct.Struct("QIIiIQ6Q")
# struct seccomp_notif_resp: id, val, error, flags
_RESPONSE_STRUCT = struct.Struct("QqiI")
_RESPONSE_FLAG_CONTINUE = 1
_ADDFD_FLAG_SETFD = 1


class SeccompNotification:
    """A system call that is blocked until the broker responds. The constructor receives it from `listener_fd`."""

    def __init__(self, listener_fd: int) -> None:
        buffer = bytearray(_NOTIFICATION_STRUCT.size)
        fcntl.ioctl(listener_fd, _IOCTL_RECV, buffer)
        self._listener_fd = listener_fd
        self.id, self.thread_id, _, self.syscall_number, _, _, *self.arguments = _NOTIFICATION_STRUCT.unpack(buffer)

    def read_memory(self, address: int, size: int) -> bytes:
        """Read up to `size` bytes at `address` in the calling thread's memory. Raise `EFAULT` if it is unmapped."""
        with open(f"/proc/{self.thread_id}/mem", "rb", buffering=0) as memory_file:
            try:
                return os.pread(memory_file.fileno(), size, address)
            except OSError:
                raise OSError(errno.EFAULT, "the address is not mapped") from None

    def validate_id(self) -> None:
        """Raise `OSError` unless the system call is still blocked, which proves that `thread_id` was not reused."""
        fcntl.ioctl(self._listener_fd, _IOCTL_ID_VALID, struct.pack("Q", self.id))

    def replace_fd(self, target_fd: int, source_fd: int, flags: int) -> None:
        """Duplicate the broker's `source_fd` onto `target_fd` in the calling process. `flags` is 0 or `O_CLOEXEC`."""
        request = struct.pack("Q4I", self.id, _ADDFD_FLAG_SETFD, source_fd, target_fd & 0xFFFFFFFF, flags)
        fcntl.ioctl(self._listener_fd, _IOCTL_ADDFD, request)

    def send_response(self, error_code: int = 0) -> None:
        """Make the system call return 0, or fail with `error_code`, without executing it."""
        fcntl.ioctl(self._listener_fd, _IOCTL_SEND, _RESPONSE_STRUCT.pack(self.id, 0, -error_code, 0))

    def continue_syscall(self) -> None:
        """Let the kernel execute the system call. It must be safe even if the tool changes the memory it points to."""
        fcntl.ioctl(self._listener_fd, _IOCTL_SEND, _RESPONSE_STRUCT.pack(self.id, 0, 0, _RESPONSE_FLAG_CONTINUE))
