"""Builds a shared cache (see `shared_cache`), for `toolrun prepare --shared`.

Entries are built at their final paths, because a venv contains its own path. Each stays private until the end of the
build. Everything that may contain credentials, such as uv's cache, goes to a staging directory that is then deleted.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from toolrun_runtimes import directories, shared_cache
from toolrun_runtimes.environments.interpreters import find_installed_pythons
from toolrun_runtimes.file_io import delete_tree, open_atomic_writer
from toolrun_runtimes.formatting import log_warning_once
from toolrun_runtimes.launch import SetupFailure


@contextmanager
def publish_cache(prune_private_cache: Callable[[], object]) -> Iterator[Path]:
    """Yield `TOOLRUN_CACHE_DIR`, and publish the entries that the block builds in it, even if the block raises.

    `prune_private_cache` is called if the directory is a private cache. This changes the umask and the cache directory
    of the whole process. Raise `SetupFailure` if the directory is unsafe, has other content, or cannot be written.
    """
    directory = directories.get_configured_cache_directory()
    if directory is None:
        raise SetupFailure("Set TOOLRUN_CACHE_DIR to the directory of the shared cache, such as /opt/toolrun-cache.")
    try:
        with ExitStack() as cleanup:
            cleanup.callback(os.umask, os.umask(0o022))
            directory.mkdir(parents=True, exist_ok=True)
            shared_cache.validate_ancestors(directory)
            if not directories.find_shared_cache_directory():
                _clear_private_cache(directory, prune_private_cache)
                _write_manifest(directory, shared_cache.SharedManifest())
            cleanup.enter_context(_lock_staging_directory(directory))
            directories.publishing_directory = directory
            cleanup.callback(setattr, directories, "publishing_directory", None)
            cleanup.callback(_publish_entries, directory)
            yield directory
    except OSError as error:
        raise SetupFailure(
            f"Cannot write to the shared cache in {directory}: {error.strerror or error}. "
            "Run the command as the cache's owner, and check the free disk space."
        ) from None


def _clear_private_cache(directory: Path, prune_private_cache: Callable[[], object]) -> None:
    """Empty `directory`, whose entries may contain credentials. Each subdirectory of a private cache has mode 0700."""
    paths = [path for path in directory.iterdir() if path.name != "lost+found"]
    if all(path.lstat().st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700 for path in paths):
        prune_private_cache()
        for path in paths:
            with suppress(OSError):
                path.rmdir()
    if remaining_path := next(filter(os.path.lexists, paths), None):
        raise SetupFailure(
            f"{directory} cannot become a shared cache, because {remaining_path.name} is in use or is not part of a "
            "cache. Set TOOLRUN_CACHE_DIR to an empty directory."
        )


@contextmanager
def _lock_staging_directory(directory: Path) -> Iterator[None]:
    """Create the staging directory, hold an exclusive flock on it during the block, and then delete it."""
    path = directory / directories.STAGING_DIRECTORY_NAME
    path.mkdir(0o700, exist_ok=True)
    with ExitStack() as cleanup:
        cleanup.callback(os.close, lock_fd := os.open(path, os.O_RDONLY))
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.fstat(lock_fd).st_nlink > 0
        except BlockingIOError:
            is_locked = False
        if not is_locked:
            raise SetupFailure(f"Another process is building the shared cache in {directory}. Retry when it is done.")
        cleanup.callback(delete_tree, path)
        yield


def _publish_entries(directory: Path) -> None:
    """Make the complete entries readable for all users, delete the others, and update the manifest."""
    _write_manifest(directory, shared_cache.SharedManifest(tuple(dict.fromkeys(find_installed_pythons()))))
    for kind in shared_cache.SHARED_KINDS:
        for entry_path in list((directory / kind).glob("*")):
            if not (entry_path / "ready").is_dir():
                delete_tree(entry_path)
                continue
            # These record the URL of a package, whose query may be a credential.
            for path in entry_path.glob("ready/venv/lib/*/site-packages/*.dist-info/direct_url.json"):
                path.unlink()
            _make_tree_readable(entry_path)
    directory.chmod(0o755)
    _warn_if_inaccessible(directory)
    for python_path in directory.glob("venvs/*/ready/venv/bin/python"):
        _warn_if_inaccessible(python_path.resolve())


def _make_tree_readable(directory: Path) -> None:
    """Let all users read `directory`, and only its owner write it. Its own mode changes last."""
    for parent, _, file_names in directory.walk(top_down=False):
        for path in (parent / name for name in file_names):
            if stat.S_ISREG(mode := path.lstat().st_mode):
                _change_mode(path, 0o755 if mode & stat.S_IXUSR else 0o644)
        _change_mode(parent, 0o755)


def _change_mode(path: Path, mode: int) -> None:
    # On an overlay file system, even a redundant `chmod` copies the file to the top layer.
    if stat.S_IMODE(path.lstat().st_mode) != mode:
        path.chmod(mode)


def _warn_if_inaccessible(path: Path) -> None:
    for parent in reversed(path.parents):
        if parent.exists() and not parent.stat().st_mode & stat.S_IXOTH:
            log_warning_once(f"Other users cannot access {path}. Move it out of {parent}, or run `chmod o+x` on that.")
            return


def _write_manifest(directory: Path, manifest: shared_cache.SharedManifest) -> None:
    with open_atomic_writer(directory / directories.SHARED_MANIFEST_NAME) as file:
        file.write(msgspec.json.encode(manifest))
        os.fchmod(file.fileno(), 0o644)
