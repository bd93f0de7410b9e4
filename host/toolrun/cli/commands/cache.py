"""Show toolrun's disk usage, and free space. Files that a running process uses are never removed.

The cache can be rebuilt. A tool's home directory contains its data, so it is removed only by name.
"""

import argparse
import fcntl
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from toolrun.cli.output import print_json, print_stderr, print_stdout
from toolrun.errors import InvalidArguments, SetupError
from toolrun.supervisor.homes import get_homes_directory
from toolrun_runtimes import build_cache
from toolrun_runtimes.directories import (
    MCP_CACHE_DIRECTORY,
    find_shared_cache_directory,
    get_cache_directory,
    prune_cache_files,
)
from toolrun_runtimes.environments.requirement_parser import PARSE_CACHE_DIRECTORY
from toolrun_runtimes.file_io import delete_tree
from toolrun_runtimes.formatting import format_size
from toolrun_runtimes.packages import response_cache
from toolrun_runtimes.shared_cache import SHARED_KINDS
from toolrun_runtimes.source_files import scanner
from toolrun_worker.monitor.disk_usage import MeasurementError, measure_directory_size

# The cache subdirectories that contain individual files instead of `build_cache` entries.
_FILE_CACHE_DIRECTORIES = (
    response_cache.RESPONSE_DIRECTORY_NAME,
    scanner.SCAN_DIRECTORY_NAME,
    PARSE_CACHE_DIRECTORY,
    MCP_CACHE_DIRECTORY,
)


def configure_parser(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `toolrun cache`."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    prune = actions.add_parser("prune", help="remove cache entries that are not in use")
    prune.add_argument(
        "--older-than", type=float, default=0, metavar="DAYS", help="remove only entries unused for at least DAYS"
    )
    remove = actions.add_parser("remove-home", help="remove one tool's home directory")
    remove.add_argument("name", metavar="NAME", help="a name from `toolrun cache`; the hash suffix is optional")


def run_command(options: argparse.Namespace) -> int:
    """Print the disk usage, or run the `prune` or `remove-home` action."""
    if options.action == "prune":
        freed_bytes, in_use_count = prune_cache(options.older_than * 86400)
        print_stderr(
            f"Freed {format_size(freed_bytes)}."
            + (f" Skipped entries that are in use: {in_use_count}." if in_use_count else "")
        )
        if shared_directory := find_shared_cache_directory():
            print_stderr(f"The shared cache in {shared_directory} is read-only. Its owner can delete the directory.")
    elif options.action == "remove-home":
        print_stderr(f"Removed {remove_home(options.name)}.")
    else:
        _print_sizes(options.json)
    return 0


def measure_cache_sizes() -> dict[str, int]:
    """Return the size of the cache in bytes, by kind of entry."""
    sizes: Counter[str] = Counter()
    for entry in build_cache.iter_entries():
        sizes[entry.kind] += _measure_size(entry.path) or 0
    for directory in _FILE_CACHE_DIRECTORIES:
        if any((get_cache_directory() / directory).glob("*")):
            sizes[directory] = _measure_size(get_cache_directory() / directory) or 0
    return dict(sizes)


def prune_cache(min_idle_seconds: float) -> tuple[int, int]:
    """Remove the entries unused for `min_idle_seconds`. Return the bytes freed and the number of entries in use."""
    cutoff_timestamp = time.time() - min_idle_seconds
    freed_bytes = in_use_count = 0
    for entry in build_cache.iter_entries():
        if entry.last_used_timestamp <= cutoff_timestamp:
            size = _measure_size(entry.path) or 0
            if build_cache.remove_entry(entry):
                freed_bytes += size
            else:
                in_use_count += 1
    for directory in _FILE_CACHE_DIRECTORIES:
        prune_cache_files(directory, cutoff_timestamp)
    return freed_bytes, in_use_count


def measure_home_sizes() -> dict[str, int | None]:
    """Return the size in bytes of each home directory by name, or None if it has an inaccessible subdirectory."""
    return {home.name: _measure_size(home) for home in sorted(get_homes_directory().glob("[!.]*"))}


def remove_home(name: str) -> Path:
    """Delete the home directory `name`, whose hash suffix is optional, and return its path."""
    homes = [home for home in get_homes_directory().glob("[!.]*") if name in (home.name, home.name.rpartition("-")[0])]
    if not homes:
        raise InvalidArguments(f"No home directory is named {name!r}. `toolrun cache` lists them.")
    if len(homes) > 1:
        raise InvalidArguments(
            f"Several home directories match {name!r}. Specify one of: {', '.join(home.name for home in homes)}"
        )
    (home,) = homes
    lock_fd = os.open(home, os.O_RDONLY)
    try:
        # The host process of each running worker holds a shared lock on the directory.
        fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        delete_tree(home)
    except BlockingIOError:
        raise SetupError(f"The tool that owns {home.name} is running. Stop it, and try again.") from None
    finally:
        os.close(lock_fd)
    if home.exists():
        raise SetupError(f"Part of {home} could not be removed. Remove it manually.")
    return home


def _measure_size(directory: Path) -> int | None:
    with suppress(MeasurementError):
        return measure_directory_size(str(directory))
    return None


def _print_sizes(as_json: bool) -> None:
    sections: dict[str, tuple[str, Mapping[str, int | None]]] = {}
    if shared_directory := find_shared_cache_directory():
        kinds = sorted(kind for kind in SHARED_KINDS if os.path.isdir(shared_directory / kind))
        shared_sizes = {kind: _measure_size(shared_directory / kind) for kind in kinds}
        sections["shared"] = f"Shared cache (read-only), in {shared_directory}", shared_sizes
    sections["cache"] = f"Cache, in {get_cache_directory()}", measure_cache_sizes()
    sections["homes"] = f"Homes, in {get_homes_directory()}", measure_home_sizes()
    if as_json:
        print_json({key: sizes for key, (_, sizes) in sections.items()}, indent=2)
        return
    for title, sizes in sections.values():
        print_stdout(title + ("" if sizes else ": empty"))
        for name, size in sizes.items():
            print_stdout(f"  {'unknown' if size is None else format_size(size):>11}  {name}")
