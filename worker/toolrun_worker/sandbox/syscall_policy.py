"""The system calls that a tool may make, with the reason for each rule. The first matching rule applies.

This is an allow list, so a system call that a later kernel adds is denied. An unlisted call fails with ENOSYS, which
makes libraries fall back to older calls. These are omitted deliberately:

- io_uring and aio: their operations bypass seccomp
- clone3 and openat2: their flags are in memory, which a filter cannot read
- ptrace, process_vm_readv, process_vm_writev, pidfd_getfd and kcmp: they access other processes
- the calls for mounts, namespaces, file handles, keyrings, bpf, perf and userfaultfd
- System V IPC, message queues and memfd: they hold memory that the host cannot measure
- Landlock: a rule keeps a deleted file on the disk, and /proc does not show it
"""

from __future__ import annotations

import functools
import os
import socket
from errno import EACCES, EAFNOSUPPORT, EINVAL, ENOMEM, ENOSYS, ENOTSUP, ENOTTY, EPERM, EPROTONOSUPPORT
from socket import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, IPPROTO_TCP, MSG_FASTOPEN, SOCK_STREAM
from stat import S_ISGID, S_ISUID

from toolrun_worker.protocol.control import SandboxMode
from toolrun_worker.sandbox import landlock
from toolrun_worker.sandbox.seccomp import (
    ALLOW,
    FLAG_NEW_LISTENER,
    USER_NOTIFY,
    ArgumentCondition,
    SyscallRule,
    build_errno_action,
    compile_filter,
)
from toolrun_worker.sandbox.syscalls import PR_SET_DUMPABLE

# These affect only the calling process, its file descriptors, or paths that Landlock or the new root restricts.
# They are allowed unless one of the rules below matches first.
_ORDINARY_SYSCALLS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile splice tee
    copy_file_range close close_range dup dup2 dup3 pipe pipe2 flock fsync fdatasync sync_file_range
    fadvise64 readahead open openat creat truncate ftruncate getdents getdents64 getcwd chdir fchdir umask
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    mkdir mkdirat mknod mknodat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat
    brk mmap munmap mremap mprotect msync mincore madvise mlock mlock2 munlock mlockall munlockall membarrier
    mbind get_mempolicy set_mempolicy pkey_alloc pkey_free pkey_mprotect
    fork vfork execve execveat exit exit_group wait4 waitid pidfd_open prctl arch_prctl seccomp
    set_tid_address set_robust_list rseq futex futex_waitv restart_syscall
    getpid getppid gettid getpgid getpgrp getsid getuid geteuid getgid getegid getresuid getresgid getgroups
    setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capget capset
    getrlimit setrlimit getrusage getpriority getcpu sched_yield sched_getaffinity sched_getparam
    sched_getscheduler sched_getattr sched_get_priority_max sched_get_priority_min sched_rr_get_interval
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack pause
    signalfd signalfd4 poll ppoll select pselect6 eventfd eventfd2
    epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    inotify_init inotify_init1 inotify_rm_watch
    time times gettimeofday clock_gettime clock_getres clock_nanosleep nanosleep alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_getoverrun timer_delete
    timerfd_create timerfd_settime timerfd_gettime uname sysinfo getrandom
    sendto sendmsg sendmmsg recvfrom recvmsg recvmmsg shutdown getsockname getpeername getsockopt setsockopt
    accept accept4
"""
_METADATA_SYSCALLS = "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utimensat"
_SIGNAL_SYSCALLS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_XATTR_SYSCALLS = """
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
"""

# All CLONE_NEW* flags that `clone` accepts.
_CLONE_NAMESPACE_FLAGS = 0x7E020000
_CLONE_FILES, _CLONE_THREAD, _CLOSE_RANGE_UNSHARE = 0x400, 0x10000, 2
# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, TIOCOUTQ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX, SIOCGIFNAME, SIOCGIFINDEX
_ALLOWED_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x5411, 0x541B, 0x5421, 0x5450, 0x5451, 0x8910, 0x8933)
# FICLONE, FICLONERANGE, FIDEDUPERANGE
_REFLINK_IOCTLS = (0x40049409, 0x4020940D, 0xC0189436)
_F_SETOWN, _F_SETOWN_EX = 8, 15
# These bits are 0 in the `fcntl` commands below 64, which manage file descriptors and locks.
_HIGH_FCNTL_MASK = 0xFFFFFFC0
# F_NOTIFY, F_DUPFD_QUERY, F_CREATED_QUERY, F_DUPFD_CLOEXEC, F_SETPIPE_SZ, F_GETPIPE_SZ
_ALLOWED_HIGH_FCNTLS = (1026, 1027, 1028, 1030, 1031, 1032)
# O_TMPFILE consists of this bit and O_DIRECTORY.
_O_TMPFILE_BIT = os.O_TMPFILE & ~os.O_DIRECTORY
# MAP_SHARED_VALIDATE includes the bit of MAP_SHARED.
_MAP_SHARED, _MAP_ANONYMOUS, _MAP_HUGETLB = 0x1, 0x20, 0x40000

_IS_IP_FAMILY = ArgumentCondition(0, (AF_INET, AF_INET6))
# The mask removes SOCK_NONBLOCK and SOCK_CLOEXEC.
_IS_STREAM_TYPE = ArgumentCondition(1, (SOCK_STREAM,), mask=0xF)
# ICMP is for `ping`, and the kernel itself denies a raw socket.
_IS_MEASURABLE_IP_SOCKET = (
    ArgumentCondition(1, (SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_RAW), mask=0xF),
    ArgumentCondition(2, (0, IPPROTO_TCP, socket.IPPROTO_UDP, socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6)),
)
_IS_FIRST_ARGUMENT_ZERO = ArgumentCondition(0, (0,))


@functools.cache
def build_allow_list_filter(mode: SandboxMode, landlock_abi: int, has_broker: bool, allow_unix_sockets: bool) -> bytes:
    """Return the BPF program that denies every system call that no rule allows."""
    rules = (
        _build_process_rules(mode, landlock_abi, has_broker)
        + _build_file_rules(mode, landlock_abi, has_broker)
        + _build_socket_rules(mode, has_broker, allow_unix_sockets)
    )
    return compile_filter(
        [*rules, *_COMMON_RULES, SyscallRule(_ORDINARY_SYSCALLS, ALLOW)], default_action=build_errno_action(ENOSYS)
    )


@functools.cache
def build_broker_filter(mode: SandboxMode, landlock_abi: int) -> bytes:
    """Return the BPF program that sends system calls to the broker.

    The kernel runs both filters and applies the more restrictive action. A call therefore reaches the broker only if
    the allow list allows it.
    """
    rules = [
        SyscallRule(_METADATA_SYSCALLS, USER_NOTIFY),
        SyscallRule("mmap", USER_NOTIFY, _match_flag(3, _MAP_SHARED | _MAP_ANONYMOUS)),
    ]
    if _needs_signal_broker(mode, landlock_abi):
        rules.append(SyscallRule(_SIGNAL_SYSCALLS, USER_NOTIFY))
    if mode.network == "hosts":
        rules.append(SyscallRule("connect", USER_NOTIFY))
    return compile_filter(rules, default_action=ALLOW)


def _match_flag(index: int, flag: int) -> tuple[ArgumentCondition]:
    return (ArgumentCondition(index, (flag,), mask=flag),)


def _match_either_flag(index: int, first_flag: int, second_flag: int) -> ArgumentCondition:
    return ArgumentCondition(index, (first_flag, second_flag, first_flag | second_flag), mask=first_flag | second_flag)


def _match_set_id_mode(index: int) -> ArgumentCondition:
    return _match_either_flag(index, S_ISUID, S_ISGID)


# The rules for every sandbox mode.
_COMMON_RULES = [
    # A thread with a separate file descriptor table could hide open, deleted files from the host's disk measurement.
    SyscallRule(
        "clone", build_errno_action(EPERM), (ArgumentCondition(0, (_CLONE_THREAD,), mask=_CLONE_THREAD | _CLONE_FILES),)
    ),
    SyscallRule("close_range", build_errno_action(EPERM), _match_flag(2, _CLOSE_RANGE_UNSHARE)),
    # A tool may create threads and processes, but no namespaces.
    SyscallRule("clone", ALLOW, (ArgumentCondition(0, (0,), mask=_CLONE_NAMESPACE_FLAGS),)),
    SyscallRule("clone", build_errno_action(EPERM)),
    # Other ioctls can inject input into a terminal, or change the inode flags of a file that is opened read-only.
    SyscallRule("ioctl", ALLOW, (ArgumentCondition(1, _ALLOWED_IOCTLS),)),
    # ENOTSUP is the error of a file system without reflinks, so `Path.copy` and `cp` fall back to copying the data.
    SyscallRule("ioctl", build_errno_action(ENOTSUP), (ArgumentCondition(1, _REFLINK_IOCTLS),)),
    SyscallRule("ioctl", build_errno_action(ENOTTY)),
    # The host cannot inspect the memory use or the open files of a non-dumpable process.
    SyscallRule("prctl", build_errno_action(EPERM), (ArgumentCondition(0, (PR_SET_DUMPABLE,)),)),
    # With its own seccomp listener, a tool could continue the system calls that the broker would deny.
    SyscallRule("seccomp", build_errno_action(EPERM), _match_flag(1, FLAG_NEW_LISTENER)),
    # Other `fcntl` commands can take a lease or a delegation on a file, which blocks the host's access to it.
    SyscallRule("fcntl", ALLOW, (ArgumentCondition(1, (0,), mask=_HIGH_FCNTL_MASK),)),
    SyscallRule("fcntl", ALLOW, (ArgumentCondition(1, _ALLOWED_HIGH_FCNTLS),)),
    SyscallRule("fcntl", build_errno_action(EINVAL)),
    # Anyone who executed a tool's set-ID file outside the sandbox would get the host's user ID or group ID.
    SyscallRule(
        "open", build_errno_action(EPERM), (_match_either_flag(1, os.O_CREAT, _O_TMPFILE_BIT), _match_set_id_mode(2))
    ),
    SyscallRule(
        "openat", build_errno_action(EPERM), (_match_either_flag(2, os.O_CREAT, _O_TMPFILE_BIT), _match_set_id_mode(3))
    ),
    SyscallRule("creat mknod", build_errno_action(EPERM), (_match_set_id_mode(1),)),
    SyscallRule("mknodat", build_errno_action(EPERM), (_match_set_id_mode(2),)),
    # Landlock does not restrict extended attributes. Programs handle ENOTSUP, as on a file system without them.
    SyscallRule(_XATTR_SYSCALLS, build_errno_action(ENOTSUP)),
    # `fallocate` could fill the disk between two checks by the host. After ENOTSUP, libc writes the blocks instead.
    SyscallRule("fallocate", build_errno_action(ENOTSUP)),
    # /proc omits reserved huge pages from a process's memory. ENOMEM is the error of a system that has reserved none.
    SyscallRule("mmap", build_errno_action(ENOMEM), _match_flag(3, _MAP_HUGETLB)),
    # The buffer of a closed socket cannot be measured, so it must not exceed the default size. The call succeeds,
    # as it does when the kernel caps the size. TCP still tunes its buffers.
    SyscallRule(
        "setsockopt",
        build_errno_action(0),
        (ArgumentCondition(1, (socket.SOL_SOCKET,)), ArgumentCondition(2, (socket.SO_SNDBUF, socket.SO_RCVBUF))),
    ),
    # These can modify any process of the same user, so only PID 0, the calling process, is allowed. The first two
    # arguments of `setpriority` must be PRIO_PROCESS, which is 0, and PID 0.
    SyscallRule(
        "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr", ALLOW, (_IS_FIRST_ARGUMENT_ZERO,)
    ),
    SyscallRule("setpriority", ALLOW, (_IS_FIRST_ARGUMENT_ZERO, ArgumentCondition(1, (0,)))),
    SyscallRule(
        "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr setpriority",
        build_errno_action(EPERM),
    ),
]


def _needs_signal_broker(mode: SandboxMode, landlock_abi: int) -> bool:
    """Return true if neither a PID namespace nor Landlock restricts the targets of signals."""
    return not mode.uses_namespaces and landlock_abi < landlock.ABI_SCOPES


def _build_process_rules(mode: SandboxMode, landlock_abi: int, has_broker: bool) -> list[SyscallRule]:
    if mode.uses_namespaces:
        # In a PID namespace, a tool cannot refer to the host's processes.
        return [SyscallRule(f"{_SIGNAL_SYSCALLS} pidfd_send_signal setsid setpgid sched_setaffinity", ALLOW)]
    # All of the tool's processes must stay in one process group, so that one `killpg` kills them. These two calls
    # return success without any effect, because an error would break `Popen`.
    rules = [SyscallRule("setsid setpgid", build_errno_action(0))]
    if not _needs_signal_broker(mode, landlock_abi):
        return [*rules, SyscallRule(f"{_SIGNAL_SYSCALLS} pidfd_send_signal", ALLOW)]
    return [
        *rules,
        SyscallRule(_SIGNAL_SYSCALLS, ALLOW if has_broker else build_errno_action(EPERM)),
        # The kernel signals the owner of a file descriptor when I/O is possible, which would bypass the broker.
        SyscallRule("fcntl", build_errno_action(EPERM), (ArgumentCondition(1, (_F_SETOWN, _F_SETOWN_EX)),)),
    ]


def _build_file_rules(mode: SandboxMode, landlock_abi: int, has_broker: bool) -> list[SyscallRule]:
    rules = []
    if not has_broker:
        # The broker allows set-ID bits on directories only. A filter cannot check the file type, so it denies all.
        rules.append(SyscallRule("chmod fchmod", build_errno_action(EPERM), (_match_set_id_mode(1),)))
        rules.append(SyscallRule("fchmodat fchmodat2", build_errno_action(EPERM), (_match_set_id_mode(2),)))
    # Landlock does not restrict changes of mode, owner or timestamps. The broker does, and so do the read-only mounts
    # of a new root without /proc (see `LinuxSandbox.apply_config`).
    rules.append(
        SyscallRule(_METADATA_SYSCALLS, ALLOW if has_broker or mode.uses_namespaces else build_errno_action(EPERM))
    )
    # inotify events reveal the names of the files in a directory, and Landlock does not restrict watches.
    rules.append(SyscallRule("inotify_add_watch", ALLOW if mode.uses_namespaces else build_errno_action(EACCES)))
    if not mode.uses_namespaces and landlock_abi < landlock.ABI_TRUNCATE:
        # This ABI does not restrict truncation. O_TRUNC truncates a file without write access if the access mode is
        # O_RDONLY (0), or 3, which opens it for neither reading nor writing.
        truncating_flags = (os.O_TRUNC, os.O_TRUNC | 3)
        rules.append(SyscallRule("truncate", build_errno_action(EACCES)))
        rules.append(
            SyscallRule(
                "open", build_errno_action(EACCES), (ArgumentCondition(1, truncating_flags, mask=os.O_TRUNC | 3),)
            )
        )
        rules.append(
            SyscallRule(
                "openat", build_errno_action(EACCES), (ArgumentCondition(2, truncating_flags, mask=os.O_TRUNC | 3),)
            )
        )
    return rules


def _build_socket_rules(mode: SandboxMode, has_broker: bool, allow_unix_sockets: bool) -> list[SyscallRule]:
    # asyncio needs a stream socket pair to wake its event loop. A socket of a datagram pair, unlike that of a stream
    # pair, can also send to the host's sockets, so it falls under the next rule.
    rules = [SyscallRule("socketpair", ALLOW, (ArgumentCondition(0, (AF_UNIX,)), _IS_STREAM_TYPE))]
    rules.append(
        SyscallRule(
            "socket socketpair",
            ALLOW if allow_unix_sockets else build_errno_action(EACCES),
            (ArgumentCondition(0, (AF_UNIX,)),),
        )
    )
    if mode.uses_namespaces or mode.network == "all":
        # Either the whole network is granted, or the tool has a private network namespace.
        rules.append(SyscallRule("socket", ALLOW, (_IS_IP_FAMILY, *_IS_MEASURABLE_IP_SOCKET)))
        # The buffers of other protocols, such as SCTP and MPTCP, are not measured. Go falls back from MPTCP to TCP.
        rules.append(SyscallRule("socket", build_errno_action(EPROTONOSUPPORT), (_IS_IP_FAMILY,)))
        # Protocol 0 is NETLINK_ROUTE, which is used to list the interface addresses.
        rules.append(SyscallRule("socket", ALLOW, (ArgumentCondition(0, (AF_NETLINK,)), ArgumentCondition(2, (0,)))))
        rules.append(SyscallRule("connect bind listen", ALLOW))
    else:
        # The tool shares the host's network. A TCP socket is allowed, because it cannot communicate until it connects
        # or listens.
        rules.append(
            SyscallRule("socket", ALLOW, (_IS_IP_FAMILY, _IS_STREAM_TYPE, ArgumentCondition(2, (0, IPPROTO_TCP))))
        )
        rules.append(SyscallRule("socket", build_errno_action(EACCES), (_IS_IP_FAMILY,)))
        rules.append(
            SyscallRule("connect", ALLOW if has_broker and mode.network == "hosts" else build_errno_action(EACCES))
        )
        rules.append(SyscallRule("bind listen", build_errno_action(EACCES)))
        # With MSG_FASTOPEN, sending establishes a connection without `connect`.
        rules.append(SyscallRule("sendto sendmmsg", build_errno_action(EACCES), _match_flag(3, MSG_FASTOPEN)))
        rules.append(SyscallRule("sendmsg", build_errno_action(EACCES), _match_flag(2, MSG_FASTOPEN)))
    return [*rules, SyscallRule("socket socketpair", build_errno_action(EAFNOSUPPORT))]
