"""Bounded reads of untrusted files, atomic writes, and deletion of directory trees that a tool may have created.

An untrusted path may be a FIFO, a device, a very large file or a symlink to a secret. The read functions accept only
regular files of a bounded size, and `resolve_project_file` rejects paths outside the project. Function-level imports
reduce the start-up time.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import Any

from toolrun_runtimes.formatting import decode_text
from toolrun_runtimes.launch import SetupFailure

StrPath = str | os.PathLike[str]

MAX_PROJECT_FILE_BYTES = 5 * 1024 * 1024

_SECRET_FILE_NAME = re.compile(r"\.env\.(?!example|sample|template).*|.*\.env|\.(envrc|netrc|pypirc|npmrc|ssh|aws)")


def open_regular_file(path: StrPath, flags: int = 0) -> BufferedReader:
    """Open `path` for reading, with additional `os.open` flags. Raise `SetupFailure` if it is not a regular file."""
    # Without O_NONBLOCK, opening a FIFO would block until it has a writer.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise SetupFailure(f"{path} is not a regular file. Replace it with one.")
    return open(fd, "rb")


def read_regular_file(path: StrPath, max_bytes: int, flags: int = 0) -> bytes:
    """Read `path`. Raise `SetupFailure` if it is unreadable, not a regular file or larger than `max_bytes`."""
    try:
        with open_regular_file(path, flags) as file:
            size_bytes = os.fstat(file.fileno()).st_size
            if size_bytes > max_bytes:
                raise SetupFailure(
                    f"{path} exceeds the size limit of {max_bytes >> 20} MiB. Move its data to a separate file."
                )
            return file.read(size_bytes)
    except OSError as error:
        raise SetupFailure(f"{path} cannot be read: {error.strerror}.") from None


def is_secret_file_name(name: str) -> bool:
    """Return whether a file or directory called `name` conventionally contains credentials."""
    return _SECRET_FILE_NAME.fullmatch(name) is not None


def resolve_project_file(path: Path, root: Path, suffixes: tuple[str, ...]) -> Path:
    """Return the real path of `path`. Raise `SetupFailure` if that is outside `root`, hidden, or has another suffix.

    The name check prevents a symlink or an include directive from reading a file such as `.env`.
    """
    real_path = Path(os.path.realpath(path))
    if not real_path.is_relative_to(os.path.realpath(root)):
        raise SetupFailure(f"Cannot read {path}: it resolves outside {root}. Copy the file into the project.")
    if real_path.suffix not in suffixes or real_path.name.startswith("."):
        raise SetupFailure(f"Cannot read {path}: it must resolve to a {' or '.join(suffixes)} file that is not hidden.")
    return real_path


def read_project_bytes(path: Path) -> bytes:
    """Read a regular file of at most `MAX_PROJECT_FILE_BYTES`, or raise `SetupFailure`."""
    return read_regular_file(path, MAX_PROJECT_FILE_BYTES)


def read_project_text(path: Path) -> str:
    """Read and decode a project file. Undecodable bytes are replaced: a valid file has them only in comments."""
    return decode_text(read_project_bytes(path))


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse `text` as TOML, or raise a `SetupFailure` that names `path`."""
    import tomllib

    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise SetupFailure(f"{path} has invalid TOML: {error}.") from None
    except RecursionError:
        raise SetupFailure(f"{path} has TOML that is nested too deeply.") from None


@contextmanager
def open_atomic_writer(path: Path, mode: int = 0o600) -> Iterator[BufferedWriter]:
    """Yield a file that atomically replaces `path` if the block exits without an exception.

    Until then, the data is in a temporary file named `.RANDOM.part` in the same directory.
    """
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def delete_tree(directory: Path) -> None:
    """Delete `directory` recursively, without following symlinks. Errors are ignored."""
    if not os.path.lexists(directory):
        return
    import shutil

    from toolrun_worker.cleanup import clear_directory

    with suppress(RecursionError):
        shutil.rmtree(directory, ignore_errors=True)
    # Any remaining paths are nested too deeply for `rmtree`, or in directories that a tool made inaccessible.
    with suppress(OSError):
        if not directory.is_symlink():
            clear_directory(str(directory))
            directory.rmdir()
