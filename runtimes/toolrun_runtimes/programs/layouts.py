"""The installation prefixes whose directories a program may read.

A prefix is never readable as a whole. Its root and `etc` hold `pip.conf`, `.condarc` and `npmrc`, and conda keeps other
environments and their variables there. Anyone can create the files that identify a layout, so only fixed subdirectories
are listed, and no symlink among them is followed.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec import Struct

from toolrun_runtimes.file_io import is_secret_file_name
from toolrun_runtimes.programs.search import is_pyenv_root

# Users add `export TOKEN=...` to a venv's activation scripts.
_CREDENTIAL_FILE_PATTERN = r"npmrc|pip\.conf|uv\.toml|\.?(conda|mamba)rc|(pre|post)(de)?activate|activate(\.\w+)?"
# The directories, relative to a prefix, in which a credential file is looked for. Deeper ones hold only package data.
_INSPECTED_DIRECTORY_PATTERN = r"bin|lib|share|lib/node_modules(/@[^/]+)?(/[^/]+)?"
_STANDARD_PATHS = ("bin", "include", "lib", "lib64", "libexec", "share")
_VERSIONED_PYTHON_PATTERN = r"(python|pypy)3\.\d+t?"


class Layout(Struct, frozen=True):
    """One kind of installation prefix.

    Attributes:
        name: The tool that creates it.
        matches_prefix: Returns whether a real path is such a prefix.
        relative_paths: The files and directories in it that its programs may read.
    """

    name: str
    matches_prefix: Callable[[str], object]
    relative_paths: tuple[str, ...] = _STANDARD_PATHS


def _is_venv(prefix: str) -> bool:
    return os.path.isfile(f"{prefix}/pyvenv.cfg") and bool(list_python_directories(prefix, "site-packages"))


def _is_pyenv_version(prefix: str) -> bool:
    root, _, version = prefix.rpartition("/versions/")
    if root and "/" not in version and is_pyenv_root(root):
        return True
    # A version may be a symlink to an installation elsewhere.
    versions_directory = os.path.expanduser(f"{os.environ.get('PYENV_ROOT') or '~/.pyenv'}/versions")
    with suppress(OSError), os.scandir(versions_directory) as entries:
        return any(entry.is_symlink() and os.path.realpath(entry) == prefix for entry in entries)
    return False


VENV_LAYOUT = Layout("venv", _is_venv, ("pyvenv.cfg", *_STANDARD_PATHS))
_LAYOUTS = (
    VENV_LAYOUT,
    Layout(
        "conda",
        lambda prefix: os.path.isdir(f"{prefix}/conda-meta"),
        (*_STANDARD_PATHS, "etc/fonts", "ssl/cacert.pem", "ssl/cert.pem", "ssl/openssl.cnf"),
    ),
    Layout("nvm", lambda prefix: re.search(r"/versions/node/v\d[^/]*$", prefix)),
    Layout("pyenv", _is_pyenv_version),
    Layout("uv", lambda prefix: re.search(r"/(cpython|pypy|graalpy)-\d[^/]*-linux-[^/]+$", prefix)),
)


def find_layout(path: str) -> tuple[str, Layout] | None:
    """Return the prefix and the layout that contain the file `path`, whose directory is a real path, or None."""
    for match in reversed([*re.finditer(r"/(bin|lib|libexec)(?=/)", path)]):
        prefix = path[: match.start()]
        if layout := next((layout for layout in _LAYOUTS if layout.matches_prefix(prefix)), None):
            return prefix, layout
    return None


def list_python_directories(prefix: str, entry_name: str) -> list[str]:
    """Return the directories such as `lib/python3.13` in `prefix` that contain `entry_name`."""
    with suppress(OSError):
        names = [name for name in os.listdir(f"{prefix}/lib") if re.fullmatch(_VERSIONED_PYTHON_PATTERN, name)]
        return [f"{prefix}/lib/{name}" for name in names if os.path.exists(f"{prefix}/lib/{name}/{entry_name}")]
    return []


def iter_prefix_paths(prefix: str, layout: Layout, inspected_paths: list[str]) -> Iterator[str]:
    """Yield the paths to expose in `prefix`. Their last component may be a symlink, and no other is.

    Each directory whose entries determine the result is appended to `inspected_paths`.
    """
    inspected_paths.append(prefix)
    for relative_path in layout.relative_paths:
        parent = os.path.dirname(path := f"{prefix}/{relative_path}")
        if os.path.lexists(path) and os.path.realpath(parent) == parent:
            yield from _exclude_credentials(prefix, path, inspected_paths)


def _exclude_credentials(prefix: str, path: str, inspected_paths: list[str]) -> list[str]:
    """Return `[path]` if it has no credential file. Otherwise, return the paths that cover the rest of it."""
    if not re.fullmatch(_INSPECTED_DIRECTORY_PATTERN, path[len(prefix) + 1 :]) or os.path.islink(path):
        return [path]
    try:
        entries = list(os.scandir(path))
    except OSError:
        return [path] if os.path.isfile(path) else []
    inspected_paths.append(path)
    paths = [
        exposed_path
        for entry in entries
        if not _is_credential_file(entry)
        for exposed_path in (
            _exclude_credentials(prefix, entry.path, inspected_paths) if entry.is_dir() else [entry.path]
        )
    ]
    return [path] if paths == [entry.path for entry in entries] else paths


def _is_credential_file(entry: os.DirEntry[str]) -> bool:
    # npm ships an empty `.npmrc`.
    has_credential_name = is_secret_file_name(entry.name) or re.fullmatch(_CREDENTIAL_FILE_PATTERN, entry.name)
    return bool(has_credential_name) and entry.stat(follow_symlinks=False).st_size > 0
