"""Runs a command with some kernel features disabled, to emulate an older kernel or a container.

python scripts/run_with_kernel_profile.py [--user] [no-namespaces] [no-landlock] [no-listener] [abi=N] -- COMMAND...

    --user          run as the user `nobody`, if the caller is root
    no-namespaces   deny namespaces and mounts, as Docker's default seccomp profile does
    no-landlock     make the Landlock system calls fail with ENOSYS
    no-listener     deny seccomp notifications, which the broker needs, and mount_setattr
    abi=N           cap the Landlock ABI version that toolrun uses

The restrictions apply only to the command and its descendants.
"""

import ctypes
import errno
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from toolrun_worker.paths import resolve_symlinks

NOBODY_ID = 65534
IS_AARCH64 = os.uname().machine == "aarch64"
SYS_CLONE, SYS_SECCOMP = (220, 277) if IS_AARCH64 else (56, 317)
# unshare, setns, mount, umount2, pivot_root; then the new mount calls and pidfd_getfd, as in Docker's default profile.
DOCKER_DENIED_SYSCALLS = [
    *((97, 268, 40, 39, 41) if IS_AARCH64 else (272, 308, 165, 166, 155)),
    *range(428, 434),
    438,
    442,
]
SYS_CLONE3, SYS_MOUNT_SETATTR, LANDLOCK_SYSCALLS = 435, 442, (444, 445, 446)
CLONE_NAMESPACE_FLAGS = 0x7E020000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
SECCOMP_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER = 2, 8
SECCOMP_RET_ERRNO, SECCOMP_RET_ALLOW = 0x50000, 0x7FFF0000
BPF_LOAD, BPF_JUMP_IF_EQUAL, BPF_JUMP_IF_ANY_BIT, BPF_RETURN = 0x20, 0x15, 0x45, 0x06

libc = ctypes.CDLL(None, use_errno=True)


def check_libc_result(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def encode_bpf_instruction(opcode, value, if_true=0, if_false=0):
    return struct.pack("HBBI", opcode, if_true, if_false, value)


def build_deny_rule(syscall_number, error_number, argument_index=None, bit_mask=0):
    """Return BPF instructions that fail the system call: always, or if that argument has any bit of `bit_mask`."""
    argument_check = (
        []
        if argument_index is None
        else [
            encode_bpf_instruction(BPF_LOAD, 16 + 8 * argument_index),
            encode_bpf_instruction(BPF_JUMP_IF_ANY_BIT, bit_mask, 0, 1),
        ]
    )
    return [
        encode_bpf_instruction(BPF_LOAD, 0),
        encode_bpf_instruction(BPF_JUMP_IF_EQUAL, syscall_number, 0, len(argument_check) + 1),
        *argument_check,
        encode_bpf_instruction(BPF_RETURN, SECCOMP_RET_ERRNO | error_number),
    ]


def disable_kernel_features(profile_flags):
    instructions = []
    if "no-namespaces" in profile_flags:
        instructions += build_deny_rule(SYS_CLONE, errno.EPERM, 0, CLONE_NAMESPACE_FLAGS) + build_deny_rule(
            SYS_CLONE3, errno.ENOSYS
        )
        instructions += [
            instruction
            for syscall_number in DOCKER_DENIED_SYSCALLS
            for instruction in build_deny_rule(syscall_number, errno.EPERM)
        ]
    if "no-landlock" in profile_flags:
        instructions += [
            instruction
            for syscall_number in LANDLOCK_SYSCALLS
            for instruction in build_deny_rule(syscall_number, errno.ENOSYS)
        ]
    if "no-listener" in profile_flags:
        instructions += build_deny_rule(
            SYS_SECCOMP, errno.EINVAL, 1, SECCOMP_FILTER_FLAG_NEW_LISTENER
        ) + build_deny_rule(SYS_MOUNT_SETATTR, errno.ENOSYS)
    program = ctypes.create_string_buffer(
        b"".join([*instructions, encode_bpf_instruction(BPF_RETURN, SECCOMP_RET_ALLOW)])
    )
    check_libc_result(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    check_libc_result(
        libc.prctl(
            PR_SET_SECCOMP,
            SECCOMP_MODE_FILTER,
            struct.pack("HP", len(instructions) + 1, ctypes.addressof(program)),
            0,
            0,
        )
    )


def make_paths_accessible(paths):
    """Enter a new mount namespace in which any user can access `paths`, even if they are in root's home."""
    check_libc_result(libc.unshare(os.CLONE_NEWNS))
    check_libc_result(libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None))
    # A venv may reach its interpreter through symlinks in root's home, such as pyenv's.
    links = {}
    real_paths = {Path(resolve_symlinks(str(path), links)) for path in paths}
    directory_fds = {path: os.open(path, os.O_PATH) for path in sorted(real_paths) if path.is_dir()}
    for path in [*directory_fds, *map(Path, links)]:
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 1:
                check_libc_result(libc.mount(b"tmpfs", bytes(parent), b"tmpfs", 0, b"mode=0755"))
    for path, directory_fd in directory_fds.items():
        if not path.exists():
            path.mkdir(parents=True)
            check_libc_result(
                libc.mount(f"/proc/self/fd/{directory_fd}".encode(), bytes(path), None, MS_REC | MS_BIND, None)
            )
    for link, target in links.items():
        if not os.path.lexists(link):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)


def switch_to_nobody():
    os.setgroups([])
    os.setgid(NOBODY_ID)
    os.setuid(NOBODY_ID)


def build_command_prefix(*profile_flags):
    """Return the arguments that run the command after them under `profile_flags`."""
    return [sys.executable, __file__, *profile_flags, "--"]


def main():
    profile_flags, argv = sys.argv[1 : sys.argv.index("--")], sys.argv[sys.argv.index("--") + 1 :]
    env = {**os.environ, "TOOLRUN_TEST_KERNEL_PROFILE": " ".join(profile_flags)}
    for flag in profile_flags:
        if flag.startswith("abi="):
            env["TOOLRUN_LANDLOCK_ABI"] = flag.removeprefix("abi=")
    if "--user" not in profile_flags or os.geteuid():
        disable_kernel_features(profile_flags)
        os.execvpe(argv[0], argv, env)
    make_paths_accessible([sys.executable, sys.base_prefix, sys.prefix, Path(__file__).resolve().parent.parent])
    disable_kernel_features(profile_flags)
    home = tempfile.mkdtemp(prefix="nobody-")
    try:
        os.chown(home, NOBODY_ID, NOBODY_ID)
        for name in ("TOOLRUN_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
            env.pop(name, None)
        env |= {"HOME": home, "USER": "nobody", "LOGNAME": "nobody", "PYTEST_DEBUG_TEMPROOT": home}
        return subprocess.run(argv, env=env, preexec_fn=switch_to_nobody).returncode
    finally:
        shutil.rmtree(home)


if __name__ == "__main__":
    sys.exit(main())
