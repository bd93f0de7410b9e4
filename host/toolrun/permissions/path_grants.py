"""Converts a `Policy` to the resolved paths that a worker may access."""

import os
import stat
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, Self

from toolrun.errors import InvalidPolicy
from toolrun.policy import Policy
from toolrun_runtimes.directories import (
    find_shared_cache_directory,
    get_cache_directory,
    get_config_directory,
    get_data_directory,
)
from toolrun_worker.paths import (
    KERNEL_DIRECTORIES,
    is_under_any,
    remove_nested_paths,
    resolve_existing_paths,
    resolve_symlinks,
)
from toolrun_worker.protocol.database_files import SQLITE_EXTENSIONS, SQLITE_JOURNAL_SUFFIXES

if TYPE_CHECKING:
    from toolrun.permissions.protected_paths import ProtectedPaths


class ApprovedPath(str):
    """A path in a policy that may resolve only to `real_path`, which is what the user approved."""

    real_path: str

    def __new__(cls, path: str, real_path: str) -> Self:
        approved_path = super().__new__(cls, path)
        approved_path.real_path = os.path.normpath(real_path)
        return approved_path


class PathGrants:
    """The resolved and validated paths of a policy. The constructor creates the write paths that do not exist.

    The caller must call `remove_unused_placeholders` once no worker uses the paths. A grant at or below a path of
    `deny` is ignored. If `workspace_directory` is set, its `.git` is protected.

    Attributes:
        readable_paths: The resolved read paths that are not under another granted path.
        writable_paths: The resolved write paths that are not under another write path.
        symlinks: The target of each symlink that a granted path goes through.
        has_directories: Whether any granted path is a directory.
        named_paths: The resolved write paths, nested ones included, that no symlink of a tool can have redirected.
        protected_paths: None if there is neither a `deny` nor a `workspace_directory`.
        denied_paths: The resolved paths of `deny`.
        git_paths: The git directory that is readable because `workspace_directory` is its worktree or submodule.
    """

    def __init__(self, policy: Policy, cwd: str, workspace_directory: str | None = None) -> None:
        self.protected_paths: ProtectedPaths | None = None
        if policy.deny or workspace_directory:
            # Imported here for start-up time.
            from toolrun.permissions import protected_paths

            self.protected_paths = protected_paths.ProtectedPaths(policy, cwd)
        self.denied_paths = self.protected_paths.denied_paths if self.protected_paths else []
        self.symlinks: dict[str, str] = {}
        # These dicts are keyed by the path as the policy spells it.
        resolutions = {
            path: _resolve_grant_path(path, cwd) for path in (*policy.get_paths("read"), *policy.get_paths("write"))
        }
        real_paths = {path: resolution.real_path for path, resolution in resolutions.items()}
        write_paths = {path: real_paths[path] for path in policy.get_paths("write")}
        # An untrusted repository can contain `data -> .env`, and a tool can create a symlink wherever it can write.
        untrusted_paths = [*write_paths.values(), *([cwd] if cwd != "/" else [])]
        trusted_paths = {
            path
            for path, resolution in resolutions.items()
            if not any(is_under_any(symlink, untrusted_paths) for symlink in resolution.symlinks)
        }
        for path, resolution in resolutions.items():
            # A path through an untrusted symlink must resolve into a trusted path with at least the same access.
            covering_paths = trusted_paths.intersection(write_paths) if path in write_paths else trusted_paths
            if path not in trusted_paths and not is_under_any(
                resolution.real_path, [real_paths[covering_path] for covering_path in covering_paths]
            ):
                raise InvalidPolicy(
                    f"Cannot grant {path}: it resolves to {resolution.real_path!r} through a symlink that a tool or "
                    "its author could have created. To allow this, also grant the resolved path."
                )
            self.symlinks.update(resolution.symlinks)
        write_paths = {
            path: real_path for path, real_path in write_paths.items() if not is_under_any(real_path, self.denied_paths)
        }
        self.named_paths = [real_path for path, real_path in write_paths.items() if path in trusted_paths]
        for path, real_path in write_paths.items():
            _reject_toolrun_directories(path, real_path)
        for path in policy.get_paths("read"):
            if not os.path.exists(real_paths[path]) and not is_under_any(
                real_paths[path], [*write_paths.values(), *self.denied_paths]
            ):
                raise InvalidPolicy(f"Cannot grant read access to {path}: {real_paths[path]} does not exist.")
        self.writable_paths = remove_nested_paths(write_paths.values())
        with ExitStack() as cleanup:
            for path, real_path in write_paths.items():
                if real_path in self.writable_paths or path.endswith("/"):
                    _create_write_path(path, real_path, cleanup)
            self.writable_paths += [
                path + suffix
                for path in self.writable_paths
                if _is_database(path)
                for suffix in SQLITE_JOURNAL_SUFFIXES
                if path + suffix not in self.denied_paths
            ]
            for path in self.protected_paths.database_paths if self.protected_paths else ():
                # SQLite would apply a journal that the tool creates, and only an existing file can be masked.
                if is_under_any(path, self.writable_paths):
                    _create_write_path(path, path, cleanup)
            self.git_paths: list[str] = []
            if self.protected_paths and workspace_directory:
                self.git_paths = self.protected_paths.protect_git_directory(
                    workspace_directory, self.named_paths, self.writable_paths
                )
            self._placeholder_cleanup = cleanup.pop_all()
        read_paths = [
            real_path
            for path in policy.get_paths("read")
            for real_path in _expand_root_path(real_paths[path], self.symlinks)
        ]
        self.readable_paths = remove_nested_paths(
            path
            for path in (*read_paths, *self.git_paths)
            if not is_under_any(path, [*self.writable_paths, *self.denied_paths])
        )
        self.has_directories = any(map(os.path.isdir, self.readable_paths + self.writable_paths))

    def remove_unused_placeholders(self) -> None:
        """Delete each placeholder file that has never been written to, unless another worker uses it."""
        self._placeholder_cleanup.close()


def _create_write_path(path: str, real_path: str, cleanup: ExitStack) -> None:
    """Create the directory or the placeholder file at `real_path`, unless it exists."""
    try:
        if path.endswith("/"):
            if not os.path.exists(real_path):
                os.makedirs(real_path, exist_ok=True)
                # As with a placeholder, this mtime tells the worker that the tool has yet to create the directory.
                os.utime(real_path, ns=(0, 0))
        elif _is_database(real_path) or _may_be_placeholder(real_path):
            from toolrun.permissions.placeholders import GrantedFile
            from toolrun.permissions.sqlite_journals import GrantedDatabase

            os.makedirs(os.path.dirname(real_path), exist_ok=True)
            granted_file = (GrantedDatabase if _is_database(real_path) else GrantedFile)(real_path)
            cleanup.callback(granted_file.release_lock)
            granted_file.create_if_missing()
    except OSError as error:
        raise InvalidPolicy(f"Cannot grant write access to {path}: {error.strerror}: {error.filename}.") from None


def _is_database(real_path: str) -> bool:
    return real_path.endswith(SQLITE_EXTENSIONS) and not os.path.isdir(real_path)


def _may_be_placeholder(real_path: str) -> bool:
    """The mtime is not tested, because another host may have created the file and not yet reset it."""
    try:
        status = os.lstat(real_path)
    except OSError:
        return True
    return stat.S_ISREG(status.st_mode) and not status.st_size


class _PathResolution(NamedTuple):
    real_path: str
    symlinks: dict[str, str]


def _resolve_grant_path(path: str, cwd: str) -> _PathResolution:
    symlinks: dict[str, str] = {}
    try:
        real_path = resolve_symlinks(os.path.join(cwd, os.path.expanduser(path)), symlinks)
    except OSError as error:
        raise InvalidPolicy(f"Cannot grant {path}: {error.strerror}.") from None
    if isinstance(path, ApprovedPath) and real_path != path.real_path:
        raise InvalidPolicy(f"Cannot grant {path}: it has just been replaced by a symlink to {real_path!r}.")
    if is_under_any(real_path, KERNEL_DIRECTORIES):
        raise InvalidPolicy(f"Cannot grant {path}: the sandbox has its own /proc and /dev.")
    return _PathResolution(real_path, symlinks)


def _reject_toolrun_directories(path: str, real_path: str) -> None:
    directories = {
        "configuration": get_config_directory(),
        "data": get_data_directory(),
        "cache": get_cache_directory(),
        "shared cache": find_shared_cache_directory(),
    }
    for purpose, directory in directories.items():
        if directory and (is_under_any(real_path, [str(directory)]) or is_under_any(str(directory), [real_path])):
            raise InvalidPolicy(
                f"Cannot grant write access to {path}: it overlaps toolrun's {purpose} directory {directory}. "
                "Grant a narrower path."
            )


def _expand_root_path(path: str, symlinks: dict[str, str]) -> list[str]:
    """Replace `/` with its entries, except `KERNEL_DIRECTORIES`. Any other path is unchanged."""
    if path != "/":
        return [path]
    return resolve_existing_paths({f"/{name}" for name in os.listdir("/")}.difference(KERNEL_DIRECTORIES), symlinks)
