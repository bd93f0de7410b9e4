"""Transfers a tool's code to a node: only the files that its worker may read, identified by their hash.

The driver packs a tool group once, so every node runs the same code. A node caches the files under the paths that they
have on the driver, and builds its own venv.
"""

import os
import stat
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import override

from msgspec import Struct, msgpack

from toolrun_runtimes import build_cache
from toolrun_runtimes.base import ExportedCode, ToolDefinition, ToolGroup
from toolrun_runtimes.file_io import open_regular_file
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions
from toolrun_runtimes.packages import layout


class BundleFile(Struct, frozen=True):
    """A regular file, directory or symlink in a bundle."""

    # The absolute path on the driver.
    path: bytes
    mode: int
    # For a symlink, its target.
    content: bytes


class CodeBundle(Struct, frozen=True):
    """Describes a bundle, without the content of its files."""

    code: ExportedCode
    # The SHA-256 of the packed files.
    digest: str


def pack_bundle(tool_group: ToolGroup) -> tuple[CodeBundle, bytes]:
    """Return the bundle, and the packed files, which a node fetches unless it has cached them."""
    code = tool_group.export_code()
    packed_files = msgpack.encode(_read_exported_files(code))
    return CodeBundle(code, sha256(packed_files).hexdigest()), packed_files


def unpack_bundle(fetch_files: Callable[[], bytes], bundle_directory: Path) -> None:
    """Write the packed files from `fetch_files` under `bundle_directory`."""
    # Symlinks are created last, so that no file is written through one.
    for file in sorted(msgpack.decode(fetch_files(), type=list[BundleFile]), key=lambda file: stat.S_ISLNK(file.mode)):
        path = Path(f"{bundle_directory}{os.fsdecode(file.path)}")
        layout.resolve_package_path(path.parent, bundle_directory).mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(file.mode):
            path.symlink_to(os.fsdecode(file.content))
        elif stat.S_ISDIR(file.mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISREG(file.mode):
            path.write_bytes(file.content)
            path.chmod(0o755 if file.mode & stat.S_IXUSR else 0o644)


class BundledTool(ToolDefinition, ToolGroup):
    """A bundle as a tool on a node. It is unpacked when its first worker starts."""

    def __init__(self, name: str, bundle: CodeBundle, fetch_files: Callable[[], bytes]) -> None:
        self.name = name
        self._bundle = bundle
        self._fetch_files = fetch_files

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        return self

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        bundle_directory = build_cache.get_or_build_entry(
            "shipped", self._bundle.digest, partial(unpack_bundle, self._fetch_files), options.timeout_seconds
        )
        return self._bundle.code.build_launch_spec(str(bundle_directory), options)

    @override
    def compute_content_hash(self) -> str:
        return self._bundle.digest


def _read_exported_files(code: ExportedCode) -> list[BundleFile]:
    files = [_read_regular_file(path) for path in sorted(set(code.file_paths))]
    for directory in code.directory_paths:
        paths = [directory, *(entry.path for _, entry in layout.walk_directory(directory))]
        files += [_read_package_entry(path, directory) for path in paths]
    return files


def _read_regular_file(path: str) -> BundleFile:
    if os.path.realpath(path) != path:
        raise SetupFailure(f"{path} has been replaced by a symlink since it was found. Create a new executor.")
    with open_regular_file(path, os.O_NOFOLLOW) as file:
        return BundleFile(os.fsencode(path), os.fstat(file.fileno()).st_mode, file.read())


def _read_package_entry(path: str, package_directory: str) -> BundleFile:
    """A symlink is not followed, so that it cannot add a file from outside the package to the bundle."""
    mode, target = os.lstat(path).st_mode, ""
    if stat.S_ISREG(mode):
        return _read_regular_file(path)
    if stat.S_ISLNK(mode):
        target = os.readlink(path)
        if Path(target).is_relative_to(package_directory):
            target = os.path.relpath(target, os.path.dirname(path))
    return BundleFile(os.fsencode(path), mode, os.fsencode(target))
