"""Finds the git directory that the `.git` file of a worktree or a submodule refers to.

That file is untrusted: it could name any directory. The reference is *verified* if its target is a git directory that
the tool cannot write, and that refers back to the working tree. A checkout can contain files that pass this test, but
none below a `.git`. Of any other directory, such as a bare repository, only git's own entries are therefore readable.
"""

import os
import re
import stat
from contextlib import suppress

from toolrun_worker.paths import is_under_any, resolve_symlinks

_MAX_FILE_BYTES = 2**16
_GIT_FILES = ("HEAD", "config", "index", "info/attributes", "info/exclude", "packed-refs", "shallow")
_GIT_SUBDIRECTORIES = ("lfs", "objects", "refs", "reftable")


def find_linked_git_directory(directory: str, writable_paths: list[str]) -> tuple[str | None, list[str]]:
    """Return the real path of the git directory of `directory` if its `.git` is a file, and the paths to make readable.

    For a worktree, this is the main repository's git directory, which contains the worktree's own. No path is readable
    unless the reference is verified.
    """
    if not (match := re.fullmatch(r"gitdir: ([^\0\r\n]+)\s*", _read_text(f"{directory}/.git"))):
        return None, []
    git_directory = common_directory = os.path.realpath(os.path.join(directory, match[1]))
    if os.path.basename(os.path.dirname(git_directory)) == "worktrees":
        common_directory = os.path.dirname(os.path.dirname(git_directory))
        back_reference = os.path.dirname(_read_text(f"{git_directory}/gitdir").rstrip("\r\n"))
    else:
        setting = re.search(r'^\s*worktree = "?(.+?)"?$', _read_text(f"{git_directory}/config"), re.MULTILINE)
        back_reference = setting[1] if setting else ""
    if not (os.path.isfile(f"{common_directory}/HEAD") and os.path.isdir(f"{common_directory}/objects")):
        return None, []
    if is_under_any(git_directory, writable_paths) or directory != _resolve_back_reference(
        os.path.join(git_directory, back_reference), writable_paths
    ):
        return common_directory, []
    if ".git" in common_directory.split("/") and not is_under_any(directory, [common_directory]):
        return common_directory, [common_directory]
    readable_paths = [
        *filter(os.path.isfile, (f"{common_directory}/{name}" for name in _GIT_FILES)),
        *filter(os.path.isdir, (f"{common_directory}/{name}" for name in _GIT_SUBDIRECTORIES)),
        *{git_directory} - {common_directory},
    ]
    return common_directory, [
        path for path in readable_paths if os.path.realpath(path) == path and not is_under_any(directory, [path])
    ]


def _resolve_back_reference(path: str, writable_paths: list[str]) -> str | None:
    """Return the real path of `path`, or None if it is invalid or has a symlink that the tool could have created."""
    symlinks: dict[str, str] = {}
    with suppress(OSError, ValueError):
        real_path = resolve_symlinks(path, symlinks)
        if not any(is_under_any(symlink, writable_paths) for symlink in symlinks):
            return real_path
    return None


def _read_text(path: str) -> str:
    """Return the start of the regular file at `path`, or an empty string if there is none."""
    with suppress(OSError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
                return os.fsdecode(file.read(_MAX_FILE_BYTES) or b"")
    return ""
