"""Landlock, which restricts access to files and, on newer kernels, to processes and Unix sockets."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from toolrun_worker.paths import is_under_any, open_without_symlinks
from toolrun_worker.sandbox.syscalls import syscall

# The ABI version that added each feature. With an older ABI, seccomp rules deny what Landlock cannot restrict.
ABI_REFER, ABI_TRUNCATE, ABI_DEVICE_IOCTL, ABI_SCOPES, ABI_SOCKET_PATHS = 2, 3, 5, 6, 9

# File system access rights (LANDLOCK_ACCESS_FS_*).
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICES = 1 << 6 | 1 << 11  # MAKE_CHAR, MAKE_BLOCK
_REFER, _TRUNCATE, _IOCTL_DEV, _CONNECT_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_RIGHTS_ADDED_BY_ABI = {
    1: _REFER - 1,
    ABI_REFER: _REFER,
    ABI_TRUNCATE: _TRUNCATE,
    ABI_DEVICE_IOCTL: _IOCTL_DEV,
    ABI_SOCKET_PATHS: _CONNECT_UNIX,
}
# The kernel accepts only these rights in a rule for a file that is not a directory.
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _CONNECT_UNIX
# Denies connections to abstract Unix sockets, and signals, if their target is outside the sandbox.
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 1 | 2
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1

READ_RIGHTS = _EXECUTE | _READ_FILE | _READ_DIR
WRITE_RIGHTS = ~(_MAKE_DEVICES | _IOCTL_DEV | _CONNECT_UNIX)
SCRATCH_RIGHTS = WRITE_RIGHTS | _CONNECT_UNIX


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is missing or disabled."""
    try:
        return syscall("landlock_create_ruleset", None, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0


class Ruleset:
    """Denies every file access that ABI version `abi` can restrict, except for what the `allow_*` methods add."""

    def __init__(self, abi: int) -> None:
        self._handled_rights = sum(rights for min_abi, rights in _RIGHTS_ADDED_BY_ABI.items() if abi >= min_abi)
        scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if abi >= ABI_SCOPES else 0
        # struct landlock_ruleset_attr: handled_access_fs, handled_access_net, scoped
        self._fd = syscall("landlock_create_ruleset", struct.pack("3Q", self._handled_rights, 0, scopes), 24)

    def allow_paths(self, paths: Iterable[str], rights: int) -> None:
        """Allow `rights` at and below each of `paths`, which must not contain symlinks."""
        for path in paths:
            fd = open_without_symlinks(path)
            try:
                valid_rights = (
                    self._handled_rights if stat.S_ISDIR(os.fstat(fd).st_mode) else self._handled_rights & _FILE_RIGHTS
                )
                self._add_rule(fd, rights & valid_rights, path)
            finally:
                os.close(fd)

    def allow_reading_except(self, paths: Iterable[str], hidden_paths: list[str]) -> None:
        """Allow reading `paths`, except for the content of the files at or below `hidden_paths`.

        Landlock has no deny rules, so each ancestor directory of a hidden path gets one rule for each of its other
        entries. Imports must be able to list those directories, and subdirectories inherit that right. The names of
        hidden files can therefore still be listed.
        """
        for path in paths:
            if not any(is_under_any(hidden_path, [path]) for hidden_path in hidden_paths):
                self.allow_paths([path], READ_RIGHTS)
            elif path not in hidden_paths:
                self._allow_reading_entries(path, hidden_paths)

    def restrict_self(self) -> None:
        """Enforce the ruleset on the calling thread and its future descendants. This cannot be undone."""
        syscall("landlock_restrict_self", self._fd)
        os.close(self._fd)

    def _allow_reading_entries(self, directory: str, hidden_paths: list[str]) -> None:
        prefix = f"{directory}/"
        excluded_names = {path[len(prefix) :].partition("/")[0] for path in hidden_paths if path.startswith(prefix)}
        self.allow_paths([directory], _READ_DIR)
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name in excluded_names:
                    self.allow_reading_except([entry.path], hidden_paths)
                elif not entry.is_symlink():
                    # A package manager may delete an entry at any time.
                    with suppress(FileNotFoundError):
                        fd = os.open(entry.path, os.O_PATH | os.O_NOFOLLOW)
                        try:
                            self._add_rule(fd, READ_RIGHTS & _FILE_RIGHTS, entry.path)
                        finally:
                            os.close(fd)

    def _add_rule(self, path_fd: int, rights: int, path: str) -> None:
        syscall("landlock_add_rule", self._fd, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, path_fd), filename=path)
