"""Builds upload bundles and static registries. The output is reproducible: identical files give identical bytes."""

import hashlib
import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from io import BufferedRandom, BytesIO
from pathlib import Path
from typing import IO, NamedTuple

from toolrun.registry import INDEX_FILENAME
from toolrun_runtimes.file_io import is_secret_file_name, open_atomic_writer, open_regular_file
from toolrun_runtimes.formatting import decode_text
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import archives, is_package, layout, load_package_tool
from toolrun_runtimes.packages.package import translate_read_errors
from toolrun_runtimes.packages.spec_file import PackageRecord, extract_secrets, read_record
from toolrun_worker.serialization import to_json
from toolrun_worker.serialization.json_codec import format_json

# The default output directory of `toolrun pack`.
OUTPUT_DIRECTORY = "dist"

_EXCLUDED_PATTERNS = ("__pycache__", "*.pyc", ".*_cache", ".cache", ".hypothesis", ".tox", ".git", ".hg", ".svn")


class BundleContents(NamedTuple):
    """The record and the code files of a package."""

    record: PackageRecord
    # Maps each entry name in the code archive to the path of its source file.
    files: dict[str, Path]


def collect_bundle_contents(path: Path) -> BundleContents:
    """Validate the package at `path` as a call would, and return the contents of its bundle."""
    if not is_package(path):
        raise SetupFailure(f"{path} is not a package: it needs spec.json and code/. Create one with `toolrun new`.")
    package = load_package_tool(path, "local")
    with translate_read_errors(str(path)):
        directory, code_directory = package.get_directory(), package.get_code_directory()
        is_python = layout.is_python_package(package.record["tool_runtime_type"], code_directory)
        (layout.validate_function_file if is_python else layout.find_binary)(code_directory, str(path))
        non_code_names = (
            (layout.SPEC_FILE_NAME, layout.MANUAL_FILE_NAME, OUTPUT_DIRECTORY) if code_directory == directory else ()
        )
        files = {
            f"code/{file.relative_to(code_directory)}": _resolve_source_file(file, code_directory)
            for file in _iter_included_files(code_directory, non_code_names)
        }
        total_bytes = sum(file.stat().st_size for file in files.values())
        if len(files) > archives.MAX_ENTRIES or total_bytes > archives.MAX_UNPACKED_BYTES:
            raise SetupFailure(f"{path} exceeds the extraction limit of {archives.MAX_ENTRIES:,} files or 1 GiB")
        record = package.record | {
            "tool_runtime_type": "python" if is_python else "binary",
            "tool_source_code_link": "",
            # A registry discards the legacy keys `tools_api_spec` and `tool_data`.
            "tool_api_spec": package.record["tool_api_spec"] or package.record.get("tools_api_spec", {}),
            "tool_parameters": package.record.get("tool_data", {}) | package.record["tool_parameters"],
        }
        if os.path.lexists(directory / layout.MANUAL_FILE_NAME):
            with open_regular_file(_resolve_source_file(directory / layout.MANUAL_FILE_NAME, directory)) as manual:
                record["tool_man_page_doc"] = decode_text(manual.read())
    return BundleContents(record, files)


@contextmanager
def create_temporary_bundle(contents: BundleContents) -> Iterator[IO[bytes]]:
    """Yield a temporary zip file that contains `spec.json`, `tool.md` and `tool.zip`."""
    manual = contents.record["tool_man_page_doc"].encode(errors="replace")
    with tempfile.TemporaryFile() as file, _create_code_archive(contents) as code_archive:
        with zipfile.ZipFile(file, "w") as bundle:
            _add_zip_entry(
                bundle, layout.SPEC_FILE_NAME, BytesIO(_format_record(contents.record | {"tool_man_page_doc": ""}))
            )
            _add_zip_entry(bundle, layout.MANUAL_FILE_NAME, BytesIO(manual))
            _add_zip_entry(bundle, layout.CODE_ARCHIVE_NAME, code_archive)
        file.seek(0)
        yield file


def write_bundle(contents: BundleContents, path: Path) -> None:
    """Write the bundle to `path`, readable only by its owner if the record contains credentials."""
    with create_temporary_bundle(contents) as bundle:
        _write_atomically(path, bundle, 0o600 if extract_secrets(contents.record) else 0o644)


def add_to_static_registry(contents: BundleContents, registry_directory: Path) -> Path:
    """Write `archives/SHA256.zip`, `tools/ID` and the index, and return the path of `tools/ID`.

    The archive is written first, so a published record never links to a missing archive.
    """
    if extract_secrets(contents.record):
        raise SetupFailure(
            "spec.json contains a credential, and anyone can read a static registry. "
            'Set its value to "", and let callers pass it as a parameter.'
        )
    with _create_code_archive(contents) as code_archive:
        link = f"archives/{hashlib.file_digest(code_archive, 'sha256').hexdigest()}.zip"
        code_archive.seek(0)
        _write_atomically(registry_directory / link, code_archive)
    record = contents.record | {"tool_source_code_link": link}
    record_path: Path = registry_directory / "tools" / record["tool_id"]
    _write_atomically(record_path, BytesIO(_format_record(record)))
    records = [read_record(path, "") for path in sorted((registry_directory / "tools").glob("[!.]*"))]
    _write_atomically(
        registry_directory / INDEX_FILENAME,
        BytesIO(to_json([index_record | {"tool_man_page_doc": ""} for index_record in records])),
    )
    return record_path


def _iter_included_files(directory: Path, excluded_names: tuple[str, ...] = ()) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name in excluded_names or _is_excluded(path.name) or os.path.exists(path / "pyvenv.cfg"):
            continue
        yield from _iter_included_files(path) if path.is_dir() and not path.is_symlink() else [path]


def _is_excluded(name: str) -> bool:
    return (
        layout.is_os_metadata_file(name)
        or is_secret_file_name(name)
        or any(fnmatch(name, pattern) for pattern in _EXCLUDED_PATTERNS)
    )


def _resolve_source_file(path: Path, directory: Path) -> Path:
    """Return the file to pack for `path`. The target of a symlink must be a file that is not excluded."""
    real_path = layout.resolve_package_path(path, directory)
    if not real_path.is_file() or any(map(_is_excluded, real_path.relative_to(directory).parts)):
        raise SetupFailure(f"{path} cannot be packed: it is neither a regular file nor a symlink to an included file")
    return real_path


@contextmanager
def _create_code_archive(contents: BundleContents) -> Iterator[BufferedRandom]:
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in contents.files.items():
                with path.open("rb") as content:
                    _add_zip_entry(archive, name, content, 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)
        file.seek(0)
        yield file


def _add_zip_entry(archive: zipfile.ZipFile, name: str, content: IO[bytes], mode: int = 0o644) -> None:
    info = zipfile.ZipInfo(name)  # The timestamp defaults to 1980, independent of the file's mtime.
    info.compress_type = archive.compression
    info.external_attr = (stat.S_IFREG | mode) << 16
    with archive.open(info, "w") as entry:
        shutil.copyfileobj(content, entry, 1 << 20)


def _format_record(record: PackageRecord) -> bytes:
    return format_json(record, indent=2).encode() + b"\n"


def _write_atomically(path: Path, content: IO[bytes], mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic_writer(path, mode) as file:
        shutil.copyfileobj(content, file, 1 << 20)
