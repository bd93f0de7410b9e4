"""The cache, configuration and data directories, which follow the XDG Base Directory Specification.

Also the untrusted directories, from which no program may run outside the sandbox.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from toolrun_runtimes.file_io import open_atomic_writer
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.paths import SYSTEM_PATHS, is_under_any

_DEFAULT_BASE_DIRECTORIES = {"cache": ".cache", "config": ".config", "data": ".local/share"}
SHARED_MANIFEST_NAME = "shared.json"
STAGING_DIRECTORY_NAME = ".staging"
# The cache subdirectory with the last known tools of each MCP server.
MCP_CACHE_DIRECTORY = "mcp-tools"

# The shared cache that this process is building, if any.
publishing_directory: Path | None = None


def get_cache_directory() -> Path:
    """Return the real path of the private directory for data that can be rebuilt, such as venvs and packages.

    If `TOOLRUN_CACHE_DIR` is a shared cache, this is a different directory.
    """
    if publishing_directory:
        return publishing_directory / STAGING_DIRECTORY_NAME
    configured_directory = get_configured_cache_directory()
    if configured_directory and not _is_shared_cache(configured_directory):
        return configured_directory
    default_directory = get_user_directory("cache").resolve()
    is_shared = default_directory == configured_directory
    return default_directory.with_name("toolrun-private") if is_shared else default_directory


def get_configured_cache_directory() -> Path | None:
    """Return the real path of `TOOLRUN_CACHE_DIR`, or None if that is not set."""
    configured_path = os.environ.get("TOOLRUN_CACHE_DIR")
    return Path(os.path.realpath(configured_path)) if configured_path else None


def find_shared_cache_directory() -> Path | None:
    """Return the real path of `TOOLRUN_CACHE_DIR` if it is a shared cache. Its permissions are not checked."""
    return get_configured_cache_directory() if _is_shared_cache(os.environ.get("TOOLRUN_CACHE_DIR")) else None


def get_config_directory() -> Path:
    """Return the real path of the directory that contains the stored grants."""
    return get_user_directory("config").resolve()


def get_data_directory() -> Path:
    """Return the real path of the directory that contains the persistent `HOME` of each tool."""
    return get_user_directory("data").resolve()


def ensure_private_directory(name: str) -> Path:
    """Return the cache subdirectory `name`, creating it if necessary, and restrict it to the current user.

    Raise `SetupFailure` if another user owns it.
    """
    cache_directory = get_cache_directory()
    cache_directory.mkdir(0o700, parents=True, exist_ok=True)
    directory = cache_directory / name
    directory.mkdir(0o700, exist_ok=True)
    stat_result = directory.lstat()
    if stat_result.st_uid != os.geteuid():
        raise SetupFailure(
            f"{directory} is owned by another user. Set TOOLRUN_CACHE_DIR to a directory that you own, or build the "
            "cache with `toolrun prepare --shared`."
        )
    if stat_result.st_mode & 0o077:
        directory.chmod(0o700)
    return directory


def get_cache_variable_name() -> str:
    """Return the environment variable with which the user can change the result of `get_cache_directory`."""
    return "XDG_CACHE_HOME" if find_shared_cache_directory() and not publishing_directory else "TOOLRUN_CACHE_DIR"


def write_cache_file(directory_name: str, file_name: str, content: bytes) -> None:
    """Atomically write `content` to `file_name` in the private cache subdirectory `directory_name`."""
    with open_atomic_writer(ensure_private_directory(directory_name) / file_name) as file:
        file.write(content)


def prune_cache_files(directory_name: str, cutoff_timestamp: float) -> None:
    """Delete the files in the cache subdirectory `directory_name` that were not modified after `cutoff_timestamp`."""
    for path in (get_cache_directory() / directory_name).glob("*"):
        with suppress(OSError):
            if path.stat().st_mtime <= cutoff_timestamp:
                path.unlink()


def get_user_directory(category: Literal["cache", "config", "data"], application: str = "toolrun") -> Path:
    """Return the absolute XDG directory of `application`.

    platformdirs ignores an empty or relative XDG variable or `HOME`, so the working directory cannot supply grants.
    """
    default_directory = os.path.join(os.environ.get("HOME", ""), _DEFAULT_BASE_DIRECTORIES[category])
    base_directory = os.environ.get(f"XDG_{category.upper()}_HOME") or default_directory
    # The usual case avoids an import of 4 ms.
    if sys.platform == "linux" and os.path.isabs(base_directory):
        return Path(base_directory, application)
    import platformdirs

    try:
        return Path(getattr(platformdirs, f"user_{category}_dir")(application))
    except RuntimeError:
        # The user has neither `HOME` nor a passwd entry. A run that writes nothing to this directory still works.
        return Path("/nonexistent", category, application)


def _is_shared_cache(directory: str | Path | None) -> bool:
    return bool(directory) and os.path.lexists(f"{directory}/{SHARED_MANIFEST_NAME}")


def list_untrusted_directories(cwd: str | None = None) -> list[str]:
    """Return the working directory `cwd`, its real path, and the host's working directory.

    One that contains the home directory is omitted: desktop clients start servers there or in `/`.
    """
    home = os.path.realpath(os.path.expanduser("~"))
    directories = [cwd, os.path.realpath(cwd)] if cwd else []
    with suppress(FileNotFoundError):
        directories.append(os.getcwd())
    return [directory for directory in directories if not is_under_any(home, [os.path.realpath(directory)])]


def is_trusted_location(path: str, untrusted_directories: list[str]) -> bool:
    """Return whether `path` and its real path are each in a system directory or outside `untrusted_directories`."""
    return all(
        is_under_any(item, SYSTEM_PATHS) or not is_under_any(item, untrusted_directories)
        for item in (path, os.path.realpath(path))
    )
