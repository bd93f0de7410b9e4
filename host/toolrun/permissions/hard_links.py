"""Finds the other names of protected files. The kernel records only their number, so this searches directories."""

import os
import stat
from collections import Counter
from collections.abc import Iterator

from toolrun.errors import InvalidPolicy
from toolrun_worker.paths import is_under_any, remove_nested_paths

_MAX_SEARCHED_ENTRIES = 1_000_000


def find_hard_links(protected_paths: list[str], search_paths: list[str], excluded_paths: list[str]) -> list[str]:
    """Return the paths under `search_paths` that are hard links to a file under `protected_paths`.

    `search_paths` are read only if such a file has a link outside `protected_paths`. `excluded_paths` are never read.

    Raises:
        InvalidPolicy: The search is incomplete, because a directory is unreadable or there are too many entries.
    """
    if not search_paths:
        return []
    missing_link_counts: Counter[tuple[int, int]] = Counter()
    for _, status in _iterate_linked_files(protected_paths, excluded_paths, must_list=False):
        inode = status.st_dev, status.st_ino
        missing_link_counts[inode] = missing_link_counts.get(inode, status.st_nlink) - 1
    if not (inodes := {inode for inode, link_count in missing_link_counts.items() if link_count}):
        return []
    linked_files = _iterate_linked_files(search_paths, [*protected_paths, *excluded_paths], must_list=True)
    return [path for path, status in linked_files if (status.st_dev, status.st_ino) in inodes]


def _iterate_linked_files(
    root_paths: list[str], excluded_paths: list[str], must_list: bool
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file under `root_paths` with several links. With `must_list`, an unreadable directory is an error."""
    pending_paths = [path for path in remove_nested_paths(root_paths) if not is_under_any(path, excluded_paths)]
    exclusions, entry_count = set(excluded_paths), 0
    while pending_paths:
        path = pending_paths.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                child_paths = [os.path.join(path, name) for name in os.listdir(path)]
                pending_paths += (child_path for child_path in child_paths if child_path not in exclusions)
                entry_count += len(child_paths)
            elif status.st_nlink > 1:
                yield path, status
        except FileNotFoundError, NotADirectoryError:
            continue
        except OSError as error:
            if must_list and not _is_inaccessible(path):
                raise InvalidPolicy(
                    f"Cannot search {path} for hard links to a file in `deny` or `.git`: {error.strerror}. "
                    "Make it readable, or grant narrower paths."
                ) from None
        if entry_count > _MAX_SEARCHED_ENTRIES:
            raise InvalidPolicy(
                f"Cannot search {', '.join(root_paths)} for hard links to a file in `deny` or `.git`: the limit is "
                f"{_MAX_SEARCHED_ENTRIES:,} entries. Name narrower paths."
            )


def _is_inaccessible(path: str) -> bool:
    """Return whether `path` is another user's directory that a tool can neither traverse nor make traversable."""
    try:
        return os.lstat(path).st_uid != os.geteuid() and not os.access(path, os.X_OK)
    except OSError:
        return False
