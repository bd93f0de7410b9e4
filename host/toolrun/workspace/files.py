"""Reads, writes and lists files in a directory that untrusted code can change at any time.

Each path is resolved one component at a time, relative to a descriptor and without following symlinks. A file is
opened for I/O only after an `O_PATH` descriptor has shown that it is a regular file.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from toolrun.errors import InvalidArguments, LimitExceeded
from toolrun_runtimes.formatting import format_size

MAX_LISTED_FILES = 1_000_000
_MAX_PATH_LENGTH = 4096
_DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class WorkspaceFileNotFound(InvalidArguments, FileNotFoundError):
    """The workspace has no file or directory at a path."""


class WorkspaceDirectory:
    """A directory whose own `path` is trusted, and whose contents are not."""

    def __init__(self, path: str) -> None:
        self.path = path

    def read_file(self, path: str, max_bytes: int) -> bytes:
        """Return the content of the regular file at `path`, which may have at most `max_bytes`."""
        *parent_names, name = self._split_path(path) or ["."]
        with _convert_os_error("read", path), self._open_directory(parent_names) as parent_fd, ExitStack() as cleanup:
            path_fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent_fd)
            cleanup.callback(os.close, path_fd)
            status = os.fstat(path_fd)
            if not stat.S_ISREG(status.st_mode):
                file_type = {stat.S_IFLNK: "symlink", stat.S_IFDIR: "directory"}.get(stat.S_IFMT(status.st_mode))
                raise InvalidArguments(
                    f"Cannot read {path!r}: it is a {file_type or 'special file'}, not a regular file."
                )
            if status.st_size > max_bytes:
                raise LimitExceeded(
                    f"Cannot read {path!r}: it has {format_size(status.st_size)}, and the limit is "
                    f"{format_size(max_bytes)}. Raise it with `Policy(output=...)`.",
                    limit="output",
                )
            # Without O_NONBLOCK, a lease on the file would block the open.
            with open(os.open(f"/proc/self/fd/{path_fd}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(status.st_size)

    def write_file(self, path: str, data: bytes) -> None:
        """Replace whatever is at `path` with a regular file, atomically. Create any missing parent directories."""
        *parent_names, name = self._split_path(path) or ["."]
        temporary_name = f".{os.urandom(8).hex()}.part"
        with _convert_os_error("write", path), self._open_directory(parent_names, should_create=True) as parent_fd:
            try:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(temporary_name, flags, 0o666, dir_fd=parent_fd), "wb") as file:
                    with suppress(FileNotFoundError):
                        mode = os.lstat(name, dir_fd=parent_fd).st_mode
                        if stat.S_ISDIR(mode):
                            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
                        if stat.S_ISREG(mode):
                            os.fchmod(file.fileno(), mode & 0o777)
                    file.write(data)
                os.rename(temporary_name, name, src_dir_fd=parent_fd, dst_dir_fd=parent_fd)
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary_name, dir_fd=parent_fd)
                raise

    def list_files(self, path: str) -> list[str]:
        """Return the sorted paths of the regular files below the directory `path`, relative to this directory."""
        names = self._split_path(path)
        with _convert_os_error("list", path), self._open_directory(names):
            paths: list[str] = []
            for prefix, _, file_names in self.walk_directories("".join(f"{name}/" for name in names)):
                paths += (prefix + name for name in file_names)
                if len(paths) > MAX_LISTED_FILES:
                    message = f"Cannot list {path!r}: it has over {MAX_LISTED_FILES:,} files. List a subdirectory."
                    raise LimitExceeded(message, limit="output")
        return sorted(paths)

    def walk_directories(self, prefix: str = "") -> Iterator[tuple[str, int, Iterator[str]]]:
        """Yield the prefix, a descriptor and the names of the regular files of each directory at or below `prefix`.

        A *prefix* is a relative path with a trailing slash, or an empty string for this directory. A directory is read
        after it has been yielded. One that cannot be opened, or whose path is too long to use, is skipped.
        """
        pending_prefixes = [prefix]

        def iterate_file_names(prefix: str, fd: int) -> Iterator[str]:
            with os.scandir(fd) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):
                        yield entry.name
                    elif entry.is_dir(follow_symlinks=False) and len(prefix) < _MAX_PATH_LENGTH:
                        pending_prefixes.append(f"{prefix}{entry.name}/")

        while pending_prefixes:
            prefix = pending_prefixes.pop()
            try:
                with self._open_directory(prefix.split("/")[:-1]) as path_fd:
                    fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=path_fd)
            except FileNotFoundError, NotADirectoryError, PermissionError:
                continue
            try:
                file_names = iterate_file_names(prefix, fd)
                yield prefix, fd, file_names
                for _ in file_names:
                    pass
            finally:
                os.close(fd)

    def get_file_status(self, path: str) -> os.stat_result | None:
        """Return the status of the regular file at the normalized relative `path`, or None if there is none."""
        *parent_names, name = path.split("/")
        with suppress(OSError), self._open_directory(parent_names) as parent_fd:
            status = os.lstat(name, dir_fd=parent_fd)
            return status if stat.S_ISREG(status.st_mode) else None
        return None

    def measure_size(self) -> int:
        """Return the bytes that the regular files occupy."""
        total_bytes = 0
        for _, fd, file_names in self.walk_directories():
            for name in file_names:
                with suppress(OSError):
                    total_bytes += os.lstat(name, dir_fd=fd).st_blocks * 512
        return total_bytes

    def restore_directory_access(self) -> None:
        """Make each unreadable subdirectory accessible to its owner. No untrusted process may be running."""
        for _, fd, _ in self.walk_directories():
            with os.scandir(fd) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False) and ~entry.stat().st_mode & (stat.S_IRUSR | stat.S_IXUSR):
                        os.chmod(entry.name, stat.S_IRWXU, dir_fd=fd)

    def normalize_path(self, path: str) -> str:
        """Return `path` relative to this directory. Raise `InvalidArguments` if it is outside."""
        return "/".join(self._split_path(path))

    def _split_path(self, path: str) -> list[str]:
        """Return the components of `path`, which is relative, or absolute and below this directory."""
        relative_path = f"{path}/".removeprefix(f"{self.path}/")
        names = [name for name in relative_path.split("/") if name not in ("", ".")]
        if not path or relative_path.startswith("/") or ".." in names or "\0" in path:
            raise InvalidArguments(
                f"{path!r} is not a path inside the workspace. Use a path relative to its directory, without `..`."
            )
        return names

    @contextmanager
    def _open_directory(self, names: list[str], should_create: bool = False) -> Iterator[int]:
        fd = os.open(self.path, _DIRECTORY_FLAGS)
        try:
            for name in names:
                if should_create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=fd)
                parent_fd, fd = fd, os.open(name, _DIRECTORY_FLAGS, dir_fd=fd)
                os.close(parent_fd)
            yield fd
        finally:
            os.close(fd)


@contextmanager
def _convert_os_error(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise WorkspaceFileNotFound(f"Cannot {action} {path!r}: it does not exist in the workspace.") from None
    except NotADirectoryError:
        message = f"Cannot {action} {path!r}: a directory in that path is a symlink or a file. Use the real path."
        raise InvalidArguments(message) from None
    except OSError as error:
        raise InvalidArguments(f"Cannot {action} {path!r}: {error.strerror}.") from None
    except UnicodeEncodeError:
        raise InvalidArguments(f"Cannot {action} {path!r}: it is not a valid file name.") from None
