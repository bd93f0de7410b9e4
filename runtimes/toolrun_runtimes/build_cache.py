"""Cache directories that are built once, published atomically, and protected from removal while a host uses them.

    directory = get_or_build_entry("archives", digest, lambda directory: unpack(archive, directory))

The layout of an entry, relative to the cache directory:

    KIND/KEY/           each process that uses the entry holds a shared flock on this directory until it exits
    KIND/KEY/lock       the process that builds the entry holds an exclusive flock on this file
    KIND/KEY/a1b2c3d4/  the directory of one build. It is never moved, so its files may contain their own paths
    KIND/KEY/ready      a symlink to the directory of the completed build

If a host is killed during a build, the kernel releases its locks. Its child processes may continue to write, but only
to a build directory that `ready` never points to.

An entry in the shared cache, if there is one, takes precedence (see `shared_cache`).
"""

import atexit
import fcntl
import os
import time

# This is `hashlib.blake2b`, without the 2 ms that `hashlib` takes to load OpenSSL.
from _blake2 import blake2b
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from toolrun_runtimes import directories
from toolrun_runtimes.directories import ensure_private_directory, get_cache_directory, get_cache_variable_name
from toolrun_runtimes.file_io import delete_tree
from toolrun_runtimes.launch import CANCELLATION_POLL_SECONDS, SetupCancellation, SetupFailure
from toolrun_runtimes.shared_cache import SHARED_KINDS, find_shared_entry

# Maps the path of each entry that this process uses to the file descriptor that holds its shared lock.
_shared_lock_fds: dict[str, int] = {}
# The entries that were built outside the cache, by kind and key.
_temporary_entries: dict[tuple[str, str], Path] = {}


class CacheEntry(Struct, frozen=True):
    """A snapshot of one entry, from `iter_entries`."""

    kind: str
    key: str
    # The `KIND/KEY` directory, which contains all of the entry's files.
    path: Path
    # The result of `get_or_build_entry`. None if the build is in progress or never completed.
    content_directory: Path | None
    # When a host last acquired the entry's shared lock, in seconds since the epoch.
    last_used_timestamp: float


def get_or_build_entry(
    kind: str,
    key: str,
    build: Callable[[Path], None],
    timeout: float = 600,
    cancellation: SetupCancellation | None = None,
) -> Path:
    """Return the content directory of an entry, and build it first if no process has.

    Args:
        kind: The category of the entry. It must be a single path component.
        key: The entry's name within `kind`. It must be a single path component.
        build: Populates the empty directory that it receives. If it raises, the directory is deleted.
        timeout: The maximum number of seconds to wait for another process's build.
        cancellation: Ends that wait early.

    Raises:
        SetupFailure: The wait timed out or was cancelled, the cache or `build` raised an `OSError`, or the shared
            cache is unsafe.
    """
    if shared_directory := find_shared_entry(kind, key):
        return shared_directory
    cache_directory = _get_writable_directory(kind)
    entry_path = f"{cache_directory}/{kind}/{key}"
    try:
        if not _holds_shared_lock(entry_path):
            if cache_directory != directories.publishing_directory:
                ensure_private_directory(kind)
            _acquire_shared_lock(entry_path, timeout)
        return _find_content_directory(entry_path) or _build_entry(entry_path, build, timeout, cancellation)
    except OSError as error:
        sharing_hint = " To use another user's cache, that user must build it with `toolrun prepare --shared`."
        raise SetupFailure(
            f"Cannot write to the cache in {cache_directory}: {error.strerror or error}. "
            f"Free disk space, or set {get_cache_variable_name()} to a writable directory."
            + sharing_hint
            * isinstance(error, PermissionError)
        ) from error


def find_entry(kind: str, key: str) -> Path | None:
    """Return the content directory of a complete entry, or None. Unlike `get_or_build_entry`, this creates nothing."""
    if shared_directory := find_shared_entry(kind, key):
        return shared_directory
    if not os.path.isdir(f"{_get_writable_directory(kind)}/{kind}/{key}/ready"):
        return None

    def reject_build(directory: Path) -> None:
        raise SetupFailure(f"{directory.parent} was removed.")

    with suppress(SetupFailure):
        return get_or_build_entry(kind, key, reject_build)
    return None


def get_or_build_with_fallback(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """Call `get_or_build_entry`, and fall back to a temporary directory that is deleted when this process exits.

    Use this for a small entry that every worker needs, so that tools still run with a read-only cache.
    """
    with suppress(SetupFailure):
        return get_or_build_entry(kind, key, build)
    directory = _temporary_entries.get((kind, key))
    if directory is None or not directory.is_dir():
        # This path is rare, and the import adds to the start-up time.
        import tempfile

        directory, owner_pid = Path(tempfile.mkdtemp(prefix="toolrun-")).resolve(), os.getpid()
        # A forked child inherits exit handlers.
        atexit.register(lambda: delete_tree(directory) if os.getpid() == owner_pid else None)
        build(directory)
        _temporary_entries[kind, key] = directory
    return directory


def compute_cache_key(*parts: object) -> str:
    """Return a hash of `parts`, whose `repr` must be the same in every process."""
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def iter_entries(kind: str = "*") -> Iterator[CacheEntry]:
    """Yield the entries of `kind`, by default of every kind, including incomplete ones."""
    for lock_path in sorted(get_cache_directory().glob(f"{kind}/*/lock")):
        path = lock_path.parent
        with suppress(FileNotFoundError):
            yield CacheEntry(
                path.parent.name, path.name, path, _find_content_directory(str(path)), path.stat().st_mtime
            )


def remove_entry(entry: CacheEntry) -> bool:
    """Delete `entry` unless a process (including this one) is using it. Return whether it no longer exists."""
    with suppress(FileNotFoundError), _try_exclusive_lock(entry.path) as is_unused:
        if not is_unused:
            return False
        (entry.path / "ready").unlink(missing_ok=True)
        delete_tree(entry.path)
    return not entry.path.exists()


def _get_writable_directory(kind: str) -> Path:
    """Return the cache in which this process builds the entries of `kind`."""
    return (directories.publishing_directory if kind in SHARED_KINDS else None) or get_cache_directory()


def _holds_shared_lock(entry_path: str) -> bool:
    return entry_path in _shared_lock_fds and _is_same_file(entry_path, _shared_lock_fds[entry_path])


def _is_same_file(path: str | Path, fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except FileNotFoundError:
        return False


def _acquire_shared_lock(entry_path: str, timeout: float) -> None:
    # Another process can remove the directory between any two of these steps, so retry until the lock is valid.
    while not _holds_shared_lock(entry_path):
        os.makedirs(entry_path, 0o700, exist_ok=True)
        with suppress(FileNotFoundError), _open_fd(entry_path, os.O_RDONLY) as fd:
            _wait_for_lock(fd, fcntl.LOCK_SH, entry_path, timeout)
            if entry_path in _shared_lock_fds:
                os.dup2(fd, _shared_lock_fds[entry_path], inheritable=False)
            else:
                _shared_lock_fds[entry_path] = os.dup(fd)
    with suppress(OSError):  # The existing entries of a read-only cache remain usable.
        os.utime(entry_path)


def _find_content_directory(entry_path: str) -> Path | None:
    try:
        directory = f"{entry_path}/{os.readlink(f'{entry_path}/ready')}"
    except FileNotFoundError:
        return None
    return Path(directory) if os.path.isdir(directory) else None


def _build_entry(
    entry_path: str, build: Callable[[Path], None], timeout: float, cancellation: SetupCancellation | None
) -> Path:
    """Run `build` under the entry's build lock, unless another thread or process completes the entry first."""
    with _open_fd(f"{entry_path}/lock", os.O_RDWR | os.O_CREAT) as lock_fd, ExitStack() as cleanup:
        _wait_for_lock(lock_fd, fcntl.LOCK_EX, entry_path, timeout, cancellation)
        # Unlock explicitly: a child that was forked during the build would keep the lock after `lock_fd` is closed.
        cleanup.callback(fcntl.flock, lock_fd, fcntl.LOCK_UN)
        if content_directory := _find_content_directory(entry_path):
            return content_directory
        ready_link = Path(entry_path, "ready")
        ready_link.unlink(missing_ok=True)
        for stale_path in Path(entry_path).iterdir():
            if stale_path.is_dir():
                delete_tree(stale_path)
        build_directory = Path(entry_path, os.urandom(4).hex())
        build_directory.mkdir()
        try:
            build(build_directory)
            ready_link.symlink_to(build_directory.name)
        except BaseException:
            delete_tree(build_directory)
            raise
        return build_directory


def _wait_for_lock(
    fd: int, lock_mode: int, entry_path: str, timeout: float, cancellation: SetupCancellation | None = None
) -> None:
    deadline = time.monotonic() + timeout
    while not _try_lock(fd, lock_mode):
        if cancellation:
            cancellation.raise_if_cancelled()
        if time.monotonic() > deadline:
            raise SetupFailure(
                f"Timed out after {timeout:g} s waiting for another process to build {entry_path}. "
                "Retry when it has finished, or increase Policy(setup_timeout=...)."
            )
        time.sleep(CANCELLATION_POLL_SECONDS)


def _try_lock(fd: int, lock_mode: int) -> bool:
    try:
        fcntl.flock(fd, lock_mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _try_exclusive_lock(path: Path) -> Iterator[bool]:
    """Yield whether the exclusive lock on `path` was acquired. It is held until the block exits."""
    with _open_fd(path, os.O_RDONLY) as fd:
        yield _try_lock(fd, fcntl.LOCK_EX) and _is_same_file(path, fd)


@contextmanager
def _open_fd(path: str | Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)
