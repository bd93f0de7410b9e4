"""Reads and writes the stored grants: a JSON file in the configuration directory, which no write grant may overlap.

The file is replaced atomically, so readers need no lock. A file that cannot be parsed is never overwritten.
"""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, Literal

import msgspec

from toolrun.errors import InvalidPolicy
from toolrun.permissions.permission import Permission
from toolrun.policy import is_http_rule
from toolrun_runtimes.base import ToolGroup
from toolrun_runtimes.directories import get_config_directory
from toolrun_runtimes.file_io import open_atomic_writer

# Version 2 adds secrets and HTTP rules. A store without them is written as version 1, which toolrun 0.1.0 can read.
FORMAT_VERSION: Final = 2
_LOCK_TIMEOUT_SECONDS = 30


class StoredGrant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The permissions that the user approved for one version of one tool. The field names are keys of the file."""

    tool: str
    location: str
    # The `compute_grant_hash` of the code that the user approved.
    content: str
    # Paths are absolute, and contained no symlink when they were approved.
    permissions: tuple[Permission, ...]
    # Maps each alias (an approved path that contains a symlink) to the path that it resolved to at approval.
    routes: dict[str, str]

    def is_for_group(self, tool_group: ToolGroup) -> bool:
        """Return whether this grant belongs to a tool of `tool_group`, regardless of the code's hash."""
        return self.location == tool_group.location and self.tool in tool_group.tool_names


class _GrantsFile(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]
    grants: list[StoredGrant]


def get_grant_store_path() -> Path:
    """Return the path of the grants file, which may not exist."""
    return get_config_directory() / "grants.json"


def read_grants() -> list[StoredGrant]:
    """Return all stored grants. Raise `InvalidPolicy` if the file is unreadable, corrupt or insecure."""
    path = get_grant_store_path()
    if os.path.islink(path):
        raise InvalidPolicy(f"{path} is a symlink, whose target a tool could modify. Replace it with a regular file.")
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise InvalidPolicy(
                    f"Another user could have modified {path}. Review it, make yourself its owner, and run `chmod 600` "
                    "on it."
                )
            # Unlike msgspec, `json` accepts the surrogate escapes of file names that are not valid UTF-8.
            document = json.load(file)
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InvalidPolicy(f"{path} has format version {version}, from a newer toolrun. Upgrade toolrun.")
        return msgspec.convert(document, _GrantsFile).grants
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidPolicy(f"Cannot read {path}: {error.strerror}.") from None
    except InvalidPolicy:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidPolicy(f"{path} is corrupt: {error}. Repair it, or delete it and grant again.") from None


@contextmanager
def edit_grants() -> Iterator[list[StoredGrant]]:
    """Yield the stored grants for in-place modification, then write them. An exclusive lock is held throughout."""
    # Imported here for start-up time: a worker start only reads the store.
    from filelock import FileLock, Timeout

    path = get_grant_store_path()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT_SECONDS, mode=0o600):
            grants = read_grants()
            yield grants
            document = _GrantsFile(FORMAT_VERSION if any(map(_needs_version_2, grants)) else 1, grants)
            _write_store(path, json.dumps(msgspec.to_builtins(document), indent=2) + "\n")
    except Timeout:
        raise InvalidPolicy(f"Timed out waiting for another process to finish writing {path}. Try again.") from None
    except OSError as error:
        raise InvalidPolicy(f"Cannot write {path}: {error.strerror}.") from None


def _needs_version_2(grant: StoredGrant) -> bool:
    return any(
        permission.kind == "secrets" or (permission.kind == "network" and is_http_rule(permission.target))
        for permission in grant.permissions
    )


def _write_store(path: Path, text: str) -> None:
    # A temporary file from a killed writer may contain the value of an environment variable that was later revoked.
    for temporary_path in path.parent.glob(".*.part"):
        temporary_path.unlink()
    with open_atomic_writer(path) as file:
        file.write(text.encode("ascii"))
        file.flush()
        os.fsync(file.fileno())
