"""Extracts an untrusted zip or tar archive, with limits on its size, entry count and depth.

All entries are validated before any is written. Only directories, regular files and links that stay inside the output
directory are created, and the archive's permission bits are ignored. Links are created last, so that no file is
written through a link.
"""

import bz2
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages.layout import is_os_metadata_file

MAX_UNPACKED_BYTES = 1 << 30
MAX_ENTRIES = 50_000
MAX_DIRECTORY_DEPTH = 64

_MAX_ZIP_INDEX_BYTES = 16 << 20
_MAX_TAR_HEADER_BYTES = 32 << 10
_ZIP_ENCRYPTED_FLAG = 1
_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,
)


def extract_archive(archive: IO[bytes], output_directory: Path, display_name: str) -> None:
    """Extract `archive` into the empty `output_directory`, or raise a `SetupFailure` that names `display_name`.

    The format is detected from the content.
    """
    archive.seek(0)
    header = archive.read(512)
    archive.seek(0)
    try:
        if header.lstrip().startswith(b"<"):
            raise _ArchiveRejected("it is a web page, not a zip or tar file. Use the direct download URL")
        entries = _iter_zip_entries(archive) if header.startswith(b"PK\x03\x04") else _iter_tar_entries(archive, header)
        _write_entries(_validate_entries(entries), output_directory)
    except _ArchiveRejected as error:
        raise SetupFailure(f"cannot extract the archive {display_name}: {error}.") from None
    except FileExistsError, NotADirectoryError, IsADirectoryError:
        raise SetupFailure(
            f"cannot extract the archive {display_name}: the path of a file or link is also used as a directory."
        ) from None
    except (*_CORRUPTION_ERRORS, OSError) as error:
        # The decompressors report corrupt data as an `OSError` without an errno.
        if isinstance(error, OSError) and error.errno:
            raise SetupFailure(f"cannot extract {display_name} into the cache: {error.strerror}") from None
        raise SetupFailure(
            f"{display_name} is corrupt, or is not a zip or tar file ({ascii(str(error))[1:-1]:.200}). "
            "Recreate the archive."
        ) from None


class _ArchiveRejected(Exception):
    """The archive violates a rule or a limit. `extract_archive` prefixes the message with the archive's name."""


class _Entry(NamedTuple):
    name: str
    kind: Literal["directory", "file", "symlink", "hardlink", "special"]
    size: int
    open_content: Callable[[], Any]
    link_target: str = ""


class _LimitedReader:
    """Limits reads from `file` to `remaining_bytes`. `zipfile` and `tarfile` load an index or header of any size."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.remaining_bytes: float = 0
        self.last_chunk = b""

    def read(self, size: int = -1) -> bytes:
        if size > self.remaining_bytes:
            raise _ArchiveRejected(f"its index or an entry header is too large. The limit is {MAX_ENTRIES:,} entries")
        self.last_chunk = self.file.read(size)
        self.remaining_bytes -= len(self.last_chunk)
        return self.last_chunk

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)


def _iter_zip_entries(file: IO[bytes]) -> Iterator[_Entry]:
    reader: Any = _LimitedReader(file)
    reader.remaining_bytes = _MAX_ZIP_INDEX_BYTES
    archive = zipfile.ZipFile(reader)
    reader.remaining_bytes = float("inf")
    for info in archive.infolist():
        # `zipfile` bounds its memory usage only for these two compression methods.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise _ArchiveRejected(
                "it is encrypted or uses an unsupported compression method. Create an unencrypted zip with deflate"
            )
        # Windows PowerShell uses backslashes as path separators.
        name, open_content = info.filename.replace("\\", "/"), partial(archive.open, info)
        if stat.S_ISLNK(info.external_attr >> 16):
            with open_content() as link_file:
                yield _Entry(name, "symlink", 0, open_content, os.fsdecode(link_file.read(4096)))
        else:
            yield _Entry(name, "directory" if name.endswith("/") else "file", info.file_size, open_content)


def _iter_tar_entries(file: IO[bytes], header: bytes) -> Iterator[_Entry]:
    decompressor = next((opener for magic, opener in _DECOMPRESSORS_BY_MAGIC.items() if header.startswith(magic)), None)
    reader: Any = _LimitedReader(decompressor(file) if decompressor else file)
    reader.remaining_bytes = _MAX_TAR_HEADER_BYTES
    archive = tarfile.TarFile(fileobj=reader)
    for info in archive:
        open_content = partial(archive.extractfile, info)
        if info.isreg() and not info.issparse() and info.size >= 0:
            yield _Entry(info.name, "file", info.size, open_content)
        elif info.issym() or info.islnk():
            yield _Entry(info.name, "symlink" if info.issym() else "hardlink", 0, open_content, info.linkname)
        else:
            yield _Entry(info.name, "directory" if info.isdir() else "special", 0, open_content)
        reader.remaining_bytes = _MAX_TAR_HEADER_BYTES
    # `tarfile` treats a corrupt header as the end of the archive, so check for the end-of-archive block.
    if reader.last_chunk != bytes(tarfile.BLOCKSIZE):
        raise EOFError("missing end-of-archive block")
    # `tarfile` also stops before the compressed stream's checksum. Reading further makes the decompressor verify it.
    reader.remaining_bytes = float("inf")
    reader.read(1 << 20)


def _validate_entries(entries: Iterable[_Entry]) -> dict[str, _Entry]:
    """Return the entries to write, by normalized path, or raise `_ArchiveRejected`."""
    entries_by_path: dict[str, _Entry] = {}
    directories: set[str] = set()
    total_bytes = 0
    for entry_count, entry in enumerate(entries, 1):
        path = _normalize_path(entry.name, entry)
        if entry.kind == "special":
            raise _ArchiveRejected(f"{entry.name!r:.200} is a device, a pipe or a sparse file. Remove that entry")
        if entry.kind == "symlink":
            _normalize_path(posixpath.join(posixpath.dirname(path), entry.link_target), entry)
        parts = path.split("/")
        if len(parts) > MAX_DIRECTORY_DEPTH:
            raise _ArchiveRejected(f"its directories are nested more than {MAX_DIRECTORY_DEPTH} levels deep")
        if path != "." and not any(map(is_os_metadata_file, parts)):
            entries_by_path[path] = entry
            # Parent directories are created even if they have no entry, so they count toward the limit.
            while (path := posixpath.dirname(path)) and path not in directories:
                directories.add(path)
        total_bytes += entry.size
        if total_bytes > MAX_UNPACKED_BYTES:
            raise _ArchiveRejected(f"its extracted size is more than {MAX_UNPACKED_BYTES >> 30} GiB")
        if max(entry_count, len(directories)) > MAX_ENTRIES:
            raise _ArchiveRejected(f"it has more than {MAX_ENTRIES:,} entries")
    return entries_by_path


def _normalize_path(path: str, entry: _Entry) -> str:
    """Return `path` normalized. Reject `entry` if `path` is absolute, starts with `..` or has a Windows drive."""
    normalized_path = posixpath.normpath(path)
    if normalized_path.partition("/")[0] in ("", "..") or normalized_path[1:3] == ":/":
        raise _build_traversal_error(entry)
    return normalized_path


def _build_traversal_error(entry: _Entry) -> _ArchiveRejected:
    return _ArchiveRejected(f"{entry.name!r:.200} resolves outside the output directory")


def _write_entries(entries: dict[str, _Entry], output_directory: Path) -> None:
    for name, entry in entries.items():
        path = output_directory / name
        (path if entry.kind == "directory" else path.parent).mkdir(parents=True, exist_ok=True)
        if entry.kind == "file":
            # Every file is made executable, because many zip programs do not preserve the execute bit.
            with entry.open_content() as content, open(path, "xb", opener=partial(os.open, mode=0o700)) as output_file:
                shutil.copyfileobj(content, output_file, 1 << 20)
    for name, entry in entries.items():
        if entry.kind == "hardlink":
            target_name = _normalize_path(entry.link_target, entry)
            if target_name not in entries or entries[target_name].kind != "file":
                raise _build_traversal_error(entry)
            os.link(output_directory / target_name, output_directory / name)
    symlinks = {output_directory / name: entry for name, entry in entries.items() if entry.kind == "symlink"}
    for path, entry in symlinks.items():
        path.symlink_to(entry.link_target)
    # A chain of symlinks can resolve outside the directory even if each target is lexically inside it.
    for path, entry in symlinks.items():
        try:
            if not Path(os.path.realpath(path, strict=True)).is_relative_to(output_directory):
                raise _build_traversal_error(entry)
        except OSError:
            raise _ArchiveRejected(f"the symlink {entry.name!r:.200} is dangling or forms a loop") from None
