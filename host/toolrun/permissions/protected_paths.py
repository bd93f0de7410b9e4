"""Resolves the *protected paths* of a worker: those of `Policy.deny`, and the `.git` of a workspace's directory.

A mount over a protected path covers one name of it. The path's other hard links therefore get the same mount, and
the directories and symlinks that lead to it are *pinned*, so that the tool cannot move it away from that name.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from toolrun.errors import InvalidPolicy
from toolrun.permissions.credentials import SecretFilePath
from toolrun.permissions.git_directories import find_linked_git_directory
from toolrun.permissions.hard_links import find_hard_links
from toolrun.policy import Policy
from toolrun_worker.paths import KERNEL_DIRECTORIES, is_under_any, remove_nested_paths, resolve_symlinks
from toolrun_worker.protocol.control import PathProtection
from toolrun_worker.protocol.database_files import SQLITE_EXTENSIONS, SQLITE_JOURNAL_SUFFIXES

# Each takes a mount in the sandbox and a file descriptor in the host process.
_MAX_MOUNT_POINTS = 500


class ProtectedPaths:
    """The protected paths of `policy`, whose relative paths are resolved against `cwd`.

    Attributes:
        denied_paths: The real paths of `deny`, and the names that SQLite would give to the journals of its files.
        secret_paths: Those of `denied_paths` that are denied because they contain the value of a secret.
        database_paths: The SQLite databases among `denied_paths`.
        watched_paths: The paths whose resolution must not change while a worker runs. A journal may not exist.
        git_path: The `.git` that is read-only, or will be once it exists.
        read_only_paths: The real paths that `git_path` protects.
        writable_subpaths: The paths below `read_only_paths` that have their own write grant.

    Raises:
        InvalidPolicy: A path of `deny` does not exist or cannot be protected, or `isolate` is False.
    """

    def __init__(self, policy: Policy, cwd: str) -> None:
        self.denied_paths: list[str] = []
        self.secret_paths = [path for path in policy.get_paths("deny") if isinstance(path, SecretFilePath)]
        self.database_paths: list[str] = []
        self.watched_paths: list[str] = []
        self.git_path: str | None = None
        self.read_only_paths: list[str] = []
        self.writable_subpaths: list[str] = []
        # The directories and symlinks that the protected paths are resolved through.
        self._traversed_paths: set[str] = set()
        for path in policy.get_paths("deny"):
            if not policy.isolate:
                raise InvalidPolicy(
                    f"Cannot deny {path}: only the sandbox enforces `deny`. Remove `isolate=False` or `--no-isolate`."
                )
            self._add_denied_path(path, os.path.join(cwd, os.path.expanduser(path)))

    def protect_git_directory(self, directory: str, named_paths: list[str], writable_paths: list[str]) -> list[str]:
        """Make the `.git` of `directory` read-only, except for the write grants in `named_paths` at or below it.

        Returns the paths outside `writable_paths` that git must be able to read.
        """
        git_path = f"{directory}/.git"
        try:
            real_path = resolve_symlinks(git_path, {})
        except OSError as error:
            raise InvalidPolicy(f"Cannot make {git_path} read-only: {error.strerror}.") from None
        linked_directory, readable_paths = find_linked_git_directory(directory, writable_paths)
        if real_path not in named_paths and not is_under_any(real_path, self.denied_paths):
            self.git_path = git_path
            self.read_only_paths.append(self._resolve_path(git_path))
            if linked_directory and linked_directory not in named_paths:
                self.read_only_paths.append(self._resolve_path(linked_directory))
            self.writable_subpaths = remove_nested_paths(
                path for path in named_paths if is_under_any(path, self.read_only_paths)
            )
        return [path for path in readable_paths if not is_under_any(path, self.denied_paths)]

    def build_protection(
        self,
        data_paths: list[str],
        writable_paths: list[str],
        runtime_paths: list[str],
        includes_hard_links: bool = True,
    ) -> PathProtection:
        """Return the mounts for a sandbox that can read `data_paths` and `runtime_paths`, and write `writable_paths`.

        `runtime_paths` belong to the system, the interpreter or the venv, and are not searched for hard links. If
        `includes_hard_links` is false, no path is.
        """
        data_paths = [*data_paths, *writable_paths]
        denied_paths = [
            *self.denied_paths,
            *find_hard_links(self.denied_paths, data_paths if includes_hard_links else [], []),
        ]
        masked_paths = remove_nested_paths(
            path for path in denied_paths if is_under_any(path, [*data_paths, *runtime_paths]) and os.path.lexists(path)
        )
        read_only_paths = [
            *filter(os.path.lexists, self.read_only_paths),
            *find_hard_links(
                self.read_only_paths,
                writable_paths if includes_hard_links else [],
                [*self.writable_subpaths, *denied_paths],
            ),
        ]
        read_only_mounts = remove_nested_paths(path for path in read_only_paths if is_under_any(path, writable_paths))
        writable_mounts = [
            path for path in self.writable_subpaths if is_under_any(path, read_only_mounts) and os.path.lexists(path)
        ]
        mount_points = {*masked_paths, *read_only_mounts, *writable_mounts}
        ancestors = {
            str(parent) for path in (*mount_points, *self._traversed_paths) for parent in PurePath(path).parents
        }
        pinned_paths = sorted(
            path
            for path in (ancestors | self._traversed_paths) - mount_points
            if is_under_any(os.path.dirname(path), writable_paths) and os.path.lexists(path)
        )
        if (mount_count := len(mount_points) + len(pinned_paths)) > _MAX_MOUNT_POINTS:
            raise InvalidPolicy(
                f"`deny` and `.git` need {mount_count:,} mounts for their paths, hard links and ancestors, and the "
                f"limit is {_MAX_MOUNT_POINTS}. Deny the directories that contain them, or grant narrower paths."
            )
        return PathProtection(
            denied_paths,
            read_only_paths,
            self.writable_subpaths,
            masked_paths,
            read_only_mounts,
            writable_mounts,
            pinned_paths,
        )

    def _add_denied_path(self, path: str, absolute_path: str) -> None:
        try:
            os.stat(absolute_path)
            real_path = self._resolve_path(absolute_path)
        except FileNotFoundError:
            raise InvalidPolicy(
                f"Cannot deny {path}: {absolute_path} does not exist. Create it, or remove it from `deny`."
            ) from None
        except OSError as error:
            raise InvalidPolicy(
                f"Cannot deny {path}: {error.strerror}. Correct it, or remove it from `deny`."
            ) from None
        except UnicodeEncodeError:
            raise InvalidPolicy(f"Cannot deny {path!a}: it is not a valid file name.") from None
        if is_under_any(real_path, KERNEL_DIRECTORIES):
            raise InvalidPolicy(f"Cannot deny {path}: the sandbox has its own /proc and /dev.")
        self.denied_paths.append(real_path)
        self.watched_paths.append(absolute_path)
        if os.path.isfile(real_path):
            journal_paths = [real_path + suffix for suffix in SQLITE_JOURNAL_SUFFIXES]
            if real_path.endswith(SQLITE_EXTENSIONS):
                self.database_paths.append(real_path)
            self.denied_paths += journal_paths
            self.watched_paths += journal_paths

    def _resolve_path(self, path: str) -> str:
        """Return the real path of the absolute `path`, and add what it depends on to `_traversed_paths`."""
        symlinks: dict[str, str] = {}
        real_path = resolve_symlinks(path, symlinks)
        targets = [os.path.join(os.path.dirname(symlink), target) for symlink, target in symlinks.items()]
        self._traversed_paths.update(symlinks, _resolve_parent_references([path, *targets]))
        return real_path


def find_denied_paths(policy: Policy, cwd: str, source_paths: list[str]) -> list[str]:
    """Return the paths that the host must not copy into a sandbox from the real paths `source_paths`."""
    # With a cluster, a path of `deny` may exist only on the node.
    local_paths = [
        path for path in policy.get_paths("deny") if os.path.exists(os.path.join(cwd, os.path.expanduser(path)))
    ]
    if not local_paths:
        return []
    return ProtectedPaths(replace(policy, deny=local_paths), cwd).build_protection(source_paths, [], []).denied_paths


def _resolve_parent_references(paths: Iterable[str]) -> list[str]:
    """Return each directory that a `..` in `paths` leaves. A symlink that replaced it would redirect the rest."""
    return [
        resolve_symlinks("/".join(names[:index]), {})
        for names in (path.split("/") for path in paths)
        for index, name in enumerate(names)
        if name == ".."
    ]
