"""Checks that do not concern the kernel: uv, the cache directory, the grants file, and whether tools load."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from packaging.version import Version

from toolrun.doctor.check_result import CheckResult
from toolrun.errors import InvalidPolicy, ToolrunError
from toolrun.executor import Executor
from toolrun.permissions.grant_store import get_grant_store_path, read_grants
from toolrun_runtimes import shared_cache
from toolrun_runtimes.directories import find_shared_cache_directory, get_cache_directory
from toolrun_runtimes.formatting import format_size
from toolrun_runtimes.launch import SetupFailure

# Earlier versions could write a package's entry point script outside its venv.
_MIN_UV_VERSION = Version("0.11.15")
_LOW_DISK_SPACE_BYTES = 2**30


def check_uv() -> CheckResult:
    """Check that uv runs and is at least `_MIN_UV_VERSION`."""
    remedy = f"Reinstall toolrun with uv {_MIN_UV_VERSION} or later."
    try:
        # Imported here so that a missing package is reported as a failed check.
        from uv import find_uv_bin

        version = Version(subprocess.check_output([find_uv_bin(), "-V"], text=True, timeout=30).split()[1])
    except (ImportError, OSError, subprocess.SubprocessError, IndexError, ValueError) as error:
        return CheckResult("uv", "failed", f"failed to run: {error}", remedy)
    if version < _MIN_UV_VERSION:
        return CheckResult("uv", "failed", f"{version} is too old", remedy)
    return CheckResult("uv", "ok", str(version))


def check_cache() -> CheckResult:
    """Check that the cache directory is writable, allows native code, and has free space."""
    if shared_directory := find_shared_cache_directory():
        return _check_shared_cache(shared_directory)
    cache_directory = get_cache_directory()
    remedy = "Set TOOLRUN_CACHE_DIR to another directory."
    try:
        cache_directory.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=cache_directory, buffering=0) as file:
            file.write(b"canary")
    except OSError as error:
        return CheckResult("cache", "failed", f"{cache_directory} is not writable: {error.strerror}", remedy)
    if os.statvfs(cache_directory).f_flag & os.ST_NOEXEC:
        detail = f"{cache_directory} is mounted noexec, so native code cannot load"
        return CheckResult("cache", "failed", detail, remedy)
    free_bytes = shutil.disk_usage(cache_directory).free
    detail = f"{cache_directory}, with {format_size(free_bytes)} free"
    if free_bytes < _LOW_DISK_SPACE_BYTES:
        return CheckResult("cache", "note", detail, "Free disk space with `toolrun cache prune`.")
    return CheckResult("cache", "ok", detail)


def check_grants() -> CheckResult:
    """Check that the stored grants can be read."""
    try:
        return CheckResult("grants", "ok", f"{len(read_grants())} in {get_grant_store_path()}")
    except InvalidPolicy as error:
        return CheckResult("grants", "failed", "stored grants are ignored", str(error))


def check_tools(executor: Executor) -> list[CheckResult]:
    """Check that the local and registered tools load. A failure is only a "note": it is not a platform problem."""
    failures = collect_load_failures(executor)
    tool_count = sum(tool.source in ("local", "registered") for tool in executor.list())
    loaded_count = tool_count - sum(name is not None for name, _ in failures)
    return [
        CheckResult("local tools", "note" if failures else "ok", f"{loaded_count} of {tool_count} loaded"),
        *(CheckResult(name or "skipped", "note", reason) for name, reason in failures),
    ]


def collect_load_failures(executor: Executor) -> list[tuple[str | None, str]]:
    """Return `(name, reason)` for each local or registered tool that fails to load. A skipped file's name is None.

    This installs each tool's requirements, imports it in a worker and stops that worker, so pass an unused `executor`.
    """
    failures: list[tuple[str | None, str]] = [(None, problem) for problem in executor.resolver.problems()]
    for tool in executor.resolver.list_definitions():
        if tool.source in ("local", "registered"):
            try:
                executor.describe(tool.name)
                # Stop the worker, because the workers of all tools may not fit in memory together.
                executor.remove(tool.name)
            except ToolrunError as error:
                failures.append((tool.name, str(error)))
    return failures


def _check_shared_cache(directory: Path) -> CheckResult:
    """Check that the shared cache is readable, allows native code, and cannot be modified by another user."""
    try:
        shared_cache.read_manifest(directory)
        for ready_link in directory.glob("*/*/ready"):
            shared_cache.find_shared_entry(*ready_link.parts[-3:-1])
    except SetupFailure as failure:
        return CheckResult("cache", "failed", f"{directory} is shared, but cannot be used", str(failure))
    if os.statvfs(directory).f_flag & os.ST_NOEXEC:
        detail = f"{directory} is mounted noexec, so native code cannot load"
        return CheckResult("cache", "failed", detail, "Mount it without that option.")
    return CheckResult("cache", "ok", f"{directory}, shared and read-only")
