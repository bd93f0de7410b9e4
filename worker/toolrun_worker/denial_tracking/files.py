"""Wraps `open` and the path functions of `os`, to record accesses to paths that are not granted.

The kernel's error for such a path depends on the sandbox mechanism: for example, `ENOENT` or `EROFS` in a mount
namespace, and `EACCES` under Landlock. The wrappers raise the same `PermissionError` on every platform.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import sys
from collections.abc import Callable
from stat import S_ISREG
from types import ModuleType
from typing import Any

from toolrun_worker import denial_tracking
from toolrun_worker.import_hooks import BuiltinFunctionWrapper, register_post_import_hook
from toolrun_worker.paths import is_system_path, is_under_any, resolve_symlinks
from toolrun_worker.protocol.control import PathProtection, remove_relocation_prefix
from toolrun_worker.protocol.messages import AccessType, DeniedAccess
from toolrun_worker.sandbox.setup import LinuxSandbox

_DENIAL_ERRNOS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EXDEV, errno.EBUSY)
# These modules probe `sys.path` for files that may not exist, and handle the errors.
_PROBING_MODULES = {
    "importlib",
    "importlib_metadata",
    "pkg_resources",
    "pkgutil",
    "linecache",
    "inspect",
    "site",
    "zipfile",
}
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_OS_FUNCTION_NAMES: dict[AccessType, str] = {
    "stat": "stat lstat",
    "read": "listdir scandir chdir",
    "write": "chmod utime truncate",
    "create_directory": "mkdir makedirs",
    "modify_directory": "remove unlink rmdir rename replace",
}

# Assigned by `install_file_hooks`.
_tracker: _FileAccessTracker


def install_file_hooks(
    sandbox: LinuxSandbox, readable_paths: list[str], writable_paths: list[str], protection: PathProtection | None
) -> None:
    """Replace `open` and the path functions of `os` with wrappers, and wrap `sqlite3.connect` when it is imported.

    `readable_paths` and `writable_paths` are this worker's paths, in addition to the shared paths of `sandbox`.
    """
    global _tracker
    _tracker = _FileAccessTracker(sandbox, readable_paths, writable_paths, protection)
    vars(os).update(_OS_WRAPPERS)
    builtins.open = io.open = _OPEN_WRAPPER
    register_post_import_hook("sqlite3", _patch_sqlite)


class _PathFunctionWrapper(BuiltinFunctionWrapper):
    """Wraps a function whose first argument is a path. `get_access_type` takes the same arguments as that function."""

    def __init__(self, module: ModuleType, name: str, get_access_type: Callable[..., AccessType]) -> None:
        super().__init__(module, name)
        self._get_access_type = get_access_type
        self.copy_parameter_support()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracker = _tracker
        if tracker.has_hidden_files and args:
            tracker.raise_if_hidden(args[0], lambda: self._get_access_type(*args, **kwargs))
        try:
            return self.__wrapped__(*args, **kwargs)
        except OSError as error:
            if error.errno == errno.EEXIST and self.__name__ == "mkdir" and tracker.claim_new_directory(error.filename):
                return None
            if error.errno not in _DENIAL_ERRNOS or any(
                value is not None for key, value in kwargs.items() if "dir_fd" in key
            ):
                raise
            access_type = self._get_access_type(*args, **kwargs)
            paths = [args[0] if args else error.filename or ".", error.filename2]
            denied_paths = [path for path in paths if tracker.record_if_denied(path, access_type, error)]
            # A failed `stat` keeps its error, because libraries treat anything but "not found" as fatal. The recorded
            # denial still reaches the caller.
            if not denied_paths or access_type == "stat":
                raise
        raise tracker.build_permission_error(denied_paths[0], access_type)


class _FileAccessTracker:
    """Decides from the worker's granted paths whether a failed access was a denial."""

    def __init__(
        self,
        sandbox: LinuxSandbox,
        readable_paths: list[str],
        writable_paths: list[str],
        protection: PathProtection | None,
    ) -> None:
        self._sandbox, self._protection = sandbox, protection
        self._readable_paths, self.writable_paths = readable_paths + writable_paths, writable_paths
        # Landlock does not restrict `stat`.
        self._can_stat_any_path = not sandbox.mode.uses_namespaces
        self._original_stat = os.stat
        self._placeholder_paths = [path for path in writable_paths if self._is_placeholder(path)]
        self.has_hidden_files = self._can_stat_any_path or bool(self._placeholder_paths)

    def raise_if_hidden(self, path: object, get_access_type: Callable[[], AccessType]) -> None:
        """Raise `FileNotFoundError` for an unwritten placeholder, or for `stat` of a denied `.env` file."""
        if not isinstance(path, str | os.PathLike):
            return
        filename = os.fsdecode(path)
        if self._placeholder_paths and (absolute_path := os.path.abspath(filename)) in self._placeholder_paths:
            is_hidden = get_access_type() in ("stat", "read") and self._is_placeholder(absolute_path)
        else:
            # Otherwise `load_dotenv()` would find the file, and then fail to open it.
            is_hidden = (
                self._can_stat_any_path
                and filename.endswith(".env")
                and get_access_type() == "stat"
                and self.record_if_denied(filename, "stat")
            )
        if is_hidden:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), filename)

    def claim_new_directory(self, path: Any) -> bool:
        """Return true once for a directory that the host created for a grant, so that the tool's `mkdir` succeeds."""
        absolute_path = os.path.abspath(os.fsdecode(path))
        is_granted_directory = absolute_path in self.writable_paths and os.path.isdir(absolute_path)
        if not is_granted_directory or self._original_stat(absolute_path).st_mtime_ns:
            return False
        # Without a broker, the mtime can only be changed by creating an entry.
        os.mkdir(entry_path := f"{absolute_path}/.{os.urandom(8).hex()}")
        os.rmdir(entry_path)
        return True

    def record_if_denied(self, path: object, access_type: AccessType, error: OSError | None = None) -> bool:
        """Record a denial and return true, unless `path` is granted or the access is a routine probe by a library."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return False
        absolute_path = remove_relocation_prefix(os.path.abspath(os.fsdecode(path)))
        if self._is_protected(absolute_path, access_type, error):
            denial_tracking.record_denial(DeniedAccess(access_type, os.fsencode(absolute_path)))
            return True
        if self._is_granted(absolute_path, access_type) or self._is_granted(
            resolve_symlinks(absolute_path, {}), access_type
        ):
            return False
        module, is_tool_code = denial_tracking.get_calling_module()
        if not is_tool_code and (
            is_system_path(absolute_path)
            or module == "site"
            or absolute_path in sys.path
            or (module in _PROBING_MODULES and is_under_any(absolute_path, sys.path))
        ):
            return False
        if not is_tool_code and access_type == "stat" and not absolute_path.endswith(".env") and "/." in absolute_path:
            return False
        # `makedirs` fails at the outermost directory that it cannot see, which may exist on the host. So this record
        # replaces that of the nested call which raised `error`.
        if nested_denial := getattr(error, "denied_access", None):
            denial_tracking.discard_denial(nested_denial)
        # The name of a temporary directory is random, so the grant must be for its parent.
        if module == "tempfile" and access_type == "create_directory":
            access_type = "modify_directory"
        denial_tracking.record_denial(DeniedAccess(access_type, os.fsencode(absolute_path)))
        return True

    def build_permission_error(self, path: Any, access_type: AccessType) -> PermissionError:
        """Return the error that tool code gets for a denied `path`."""
        message = "Permission denied by the sandbox"
        if self._protection and self._is_protected(os.path.abspath(os.fsdecode(path)), "read", None):
            message = "Permission denied by the sandbox's `deny` list"
        error = PermissionError(errno.EACCES, message, os.fspath(path))
        vars(error)["denied_access"] = DeniedAccess(access_type, os.fsencode(os.path.abspath(path)))
        return error

    def _is_placeholder(self, path: str) -> bool:
        """Detect the empty file with mtime 0 that the host creates for a write grant on a nonexistent file."""
        stat_result = self._original_stat(path)
        return S_ISREG(stat_result.st_mode) and not stat_result.st_size and not stat_result.st_mtime_ns

    def _is_protected(self, path: str, access_type: AccessType, error: OSError | None) -> bool:
        if not (protection := self._protection):
            return False
        is_write = access_type not in ("stat", "read")
        real_path = remove_relocation_prefix(resolve_symlinks(path, {}))
        if protection.is_protected(path, is_write) or protection.is_protected(real_path, is_write):
            return True
        directory, name = os.path.split(path)
        is_busy = error is not None and error.errno == errno.EBUSY
        return is_busy and f"{resolve_symlinks(directory, {})}/{name}" in protection.pinned_paths

    def _is_granted(self, path: str, access_type: AccessType) -> bool:
        shared_tmp_paths = self._sandbox.shared_tmp_paths
        if shared_tmp_paths is not None and is_under_any(path, ["/tmp"]) and not is_under_any(path, shared_tmp_paths):
            return True
        if access_type not in ("stat", "read"):
            return is_under_any(path, self.writable_paths)
        return is_under_any(path, self._readable_paths) or (
            is_under_any(path, self._sandbox.readable_paths) and not is_under_any(path, self._sandbox.hidden_paths)
        )


def _get_open_access_type(file: object = None, mode: str = "r", *_: object, **__: object) -> AccessType:
    return "modify_directory" if "x" in mode else "read" if set(mode) <= set("rbt") else "write"


def _get_os_open_access_type(path: object = None, flags: int = 0, *_: object, **__: object) -> AccessType:
    return "modify_directory" if flags & os.O_EXCL else "write" if flags & _WRITE_FLAGS else "read"


def _patch_sqlite(sqlite: Any) -> None:
    # Deferred: few tools use SQLite.
    from toolrun_worker.denial_tracking.sqlite import patch_sqlite

    patch_sqlite(sqlite, _tracker.writable_paths, _tracker.record_if_denied)


# The wrappers are created in the fork server, so that all workers share their memory.
_OPEN_WRAPPER = _PathFunctionWrapper(io, "open", _get_open_access_type)
_OS_WRAPPERS = {"open": _PathFunctionWrapper(os, "open", _get_os_open_access_type)} | {
    name: _PathFunctionWrapper(os, name, lambda *_, access_type=access_type, **__: access_type)
    for access_type, names in _OS_FUNCTION_NAMES.items()
    for name in names.split()
}
