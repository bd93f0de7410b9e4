"""Takes a snapshot of a package below the project root.

The project chooses the path, and the tool can read whatever the build puts in the wheel. So a snapshot has only Python
sources, manifests, the README and licenses, and never the project's data or secrets.
"""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path, PurePosixPath

import msgspec

from toolrun_runtimes.environments.manifests import get_nested_value
from toolrun_runtimes.environments.requirements import PathSource
from toolrun_runtimes.environments.workspaces import Project
from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.launch import SetupFailure

MAX_SOURCE_FILES = 20_000
MAX_SOURCE_BYTES = 100 * 1024 * 1024
ARCHIVE_SUFFIXES = (".whl", ".tar.gz")

_DOCUMENT_PATTERN = r"(?i:(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS)([-_][\w.-]+)?(\.(md|rst|txt|markdown))?)"
# These match a path relative to the package's directory.
_SOURCE_PATH_PATTERN = re.compile(
    rf"(.*/)?([^/.][^/]*\.pyi?|py\.typed)|pyproject\.toml|setup\.cfg|requirements\.txt|{_DOCUMENT_PATTERN}"
    r"|LICENSES/[^/.][^/]*\.txt"
)
_SKIPPED_DIRECTORY_PATTERN = re.compile(r"\..*|__pycache__|node_modules")
_URL_LINE_PATTERN = re.compile(rb"(?m)^.*://.*$")


def snapshot_directory(project: Project, root: Path) -> PathSource:
    """Read the files that the build of `project` may use. Raise `SetupFailure` if they exceed the limits."""
    files: dict[str, bytes] = {}
    remaining_bytes = MAX_SOURCE_BYTES
    for relative_path, real_path in _iter_source_files(project.directory, root):
        content = read_regular_file(real_path, MAX_SOURCE_BYTES, os.O_NOFOLLOW)
        # An index URL may contain credentials.
        files[relative_path] = _URL_LINE_PATTERN.sub(b"", content) if relative_path == "requirements.txt" else content
        remaining_bytes -= len(content)
        if remaining_bytes < 0 or len(files) > MAX_SOURCE_FILES:
            raise SetupFailure(
                f"The path source {project.directory} exceeds the limit of {MAX_SOURCE_FILES} files or "
                f"{MAX_SOURCE_BYTES >> 20} MiB. Move unrelated files out of it."
            )
    # A backend fails if a document that the manifest names is missing, so an excluded one is replaced by an empty file.
    return _build_path_source(project.directory, dict.fromkeys(_iter_document_paths(project), b"") | files)


def snapshot_archive(path: Path) -> PathSource:
    """Read the wheel or source distribution at the real path `path`."""
    files = {path.name: read_regular_file(path, MAX_SOURCE_BYTES, os.O_NOFOLLOW)}
    return _build_path_source(path, files, is_archive=True)


def _build_path_source(path: Path, files: dict[str, bytes], *, is_archive: bool = False) -> PathSource:
    items = tuple(sorted(files.items()))
    digest = sha256(msgspec.msgpack.encode([(os.fsencode(name), content) for name, content in items])).hexdigest()
    return PathSource(str(path), items, digest, is_archive)


def _iter_source_files(directory: Path, root: Path) -> Iterator[tuple[str, Path]]:
    """Yield the relative and the real path of each file. A symlink must resolve to an allowed name below `root`."""
    for parent, directory_names, file_names in directory.walk():
        if "pyvenv.cfg" in file_names:
            directory_names.clear()
            continue
        directory_names[:] = [name for name in directory_names if not _SKIPPED_DIRECTORY_PATTERN.fullmatch(name)]
        prefix = "" if parent == directory else f"{parent.relative_to(directory)}/"
        for name in file_names:
            if not _SOURCE_PATH_PATTERN.fullmatch(prefix + name):
                continue
            path = parent / name
            if path.is_symlink():
                path = Path(os.path.realpath(path))
                if not (path.is_relative_to(root) and _SOURCE_PATH_PATTERN.fullmatch(path.name)):
                    continue
            if path.is_file():
                yield prefix + name, path


def _iter_document_paths(project: Project) -> Iterator[str]:
    """Yield the README and license files that the manifest names, if they are inside the package's directory."""
    for keys in (
        *(("project", "readme"), ("project", "readme", "file"), ("tool", "poetry", "readme")),
        *(("project", "license", "file"), ("project", "license-files")),
    ):
        value = get_nested_value(project.document, *keys)
        for text in value if isinstance(value, list) else [value]:
            is_relative_path = isinstance(text, str) and re.fullmatch(r"\w[\w. /-]*", text) and ".." not in text
            if is_relative_path and os.path.isfile(project.directory / text):
                yield str(PurePosixPath(text))
