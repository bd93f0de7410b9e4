"""Looks up entries in a *shared cache*: one that `toolrun prepare --shared` has built for all users to read.

A shared cache has the layout of `build_cache`, and a manifest. It contains code that runs outside the sandbox, so each
path is checked before its first use: only root and the current user may be able to modify it. Readers take no locks,
because a complete entry is never changed or removed.
"""

import os
import stat
from functools import cache
from pathlib import Path

import msgspec

from toolrun_runtimes import directories
from toolrun_runtimes.launch import SetupFailure

# The kinds of entries that a shared cache stores. The others may contain credentials, or are specific to one user.
SHARED_KINDS = frozenset({"archive-urls", "binaries", "packages", "plans", "pythons", "venvs", "wheels"})


class SharedManifest(msgspec.Struct, frozen=True):
    """The content of the file that marks a cache as shared."""

    # The real paths of the interpreters that the builder found. A reader may have another `PATH` and `HOME`.
    python_paths: tuple[str, ...] = ()


def find_shared_entry(kind: str, key: str) -> Path | None:
    """Return the content directory of an entry in the shared cache, or None. Raise `SetupFailure` if it is unsafe."""
    if kind not in SHARED_KINDS or not (shared_directory := directories.find_shared_cache_directory()):
        return None
    entry_path = shared_directory / kind / key
    try:
        read_manifest(shared_directory)
        if not os.path.isdir(entry_path / "ready"):
            return None
        if directories.publishing_directory and not entry_path.stat().st_mode & stat.S_IXOTH:
            # The entry is still private, and gets its final permissions when it is published.
            return None
        content_directory = (entry_path / "ready").resolve()
        _validate_tree(content_directory)
        validate_ancestors(entry_path)
    except OSError as error:
        raise _build_read_error(shared_directory, error) from None
    return content_directory


def read_manifest(shared_directory: Path) -> SharedManifest:
    """Return the manifest of `shared_directory`. Raise `SetupFailure` if it is invalid or another user can write it."""
    manifest_path = shared_directory / directories.SHARED_MANIFEST_NAME
    try:
        validate_ancestors(shared_directory)
        _validate_permissions(manifest_path, manifest_path.lstat())
        return msgspec.json.decode(manifest_path.read_bytes(), type=SharedManifest)
    except (OSError, msgspec.DecodeError) as error:
        raise _build_read_error(shared_directory, error) from None


def is_cache_read_only() -> bool:
    """Return whether a shared cache is in use, and this process is not building it."""
    return directories.publishing_directory is None and directories.find_shared_cache_directory() is not None


def require_writable_cache() -> None:
    """Raise `SetupFailure` if `is_cache_read_only`.

    The user's index may differ from the builder's, and would then supply other packages under the same names.
    """
    if is_cache_read_only():
        raise SetupFailure(
            f"The shared cache in {directories.find_shared_cache_directory()} is read-only, and has no environment for "
            "these requirements and options. Run `toolrun prepare --shared` with the same tools and options as the "
            "cache's owner, or unset TOOLRUN_CACHE_DIR to install into your own cache."
        )


def validate_ancestors(directory: Path) -> None:
    """Raise `SetupFailure` if another user can modify or replace `directory`, which is a real path."""
    for parent in reversed(directory.parents):
        stat_result = parent.lstat()
        # In a sticky directory such as /tmp, only the owner can rename an entry.
        _validate_permissions(parent, stat_result, allow_write=bool(stat_result.st_mode & stat.S_ISVTX))
    _validate_permissions(directory, directory.lstat())


@cache
def _validate_tree(directory: Path) -> None:
    """Once this has passed, only a trusted user can change the result, so it is cached."""
    validate_ancestors(directory)
    pending_paths = [str(directory)]
    while pending_paths:
        with os.scandir(pending_paths.pop()) as entries:
            for entry in entries:
                # A symlink has no permissions of its own.
                if not entry.is_symlink():
                    _validate_permissions(entry.path, entry.stat())
                    if entry.is_dir():
                        pending_paths.append(entry.path)


def _validate_permissions(path: str | Path, stat_result: os.stat_result, allow_write: bool = False) -> None:
    """With an access control list, the group bits are its mask, so they also cover the users that it names."""
    if stat_result.st_uid and stat_result.st_uid != os.geteuid():
        reason, suggestion = f"is owned by another user (UID {stat_result.st_uid})", "Make root its owner"
    elif stat_result.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not allow_write:
        reason, suggestion = "is writable by other users", "Run `chmod go-w` on it"
    else:
        return
    raise SetupFailure(
        f"The shared cache cannot be trusted, because {path} {reason}. "
        f"{suggestion} and rebuild the cache, or set TOOLRUN_CACHE_DIR to another directory."
    )


def _build_read_error(shared_directory: Path, error: Exception) -> SetupFailure:
    return SetupFailure(
        f"Cannot read the shared cache in {shared_directory}: {error}. "
        "Delete it, and run `toolrun prepare --shared` again."
    )
