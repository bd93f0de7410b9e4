"""Locates the MCP SDK and its dependencies for a worker, without importing them.

A worker can read only these paths, and no other package of the host.
"""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.metadata import Distribution, distributions
from importlib.util import cache_from_source

from msgspec.structs import replace
from packaging.requirements import Requirement

from toolrun_runtimes.environments import RequirementSet, get_host_interpreter, prepare_environment
from toolrun_runtimes.host_functions.host_environment import get_site_directories
from toolrun_runtimes.launch import Interpreter, SetupFailure, SetupOptions

_MISSING_SDK_MESSAGE = "MCP servers need version 2 of the MCP SDK. Install toolrun with its `mcp` extra."
_IMPORT_TIMEOUT_SECONDS = 120

# Servers start in parallel, and the first one does the work for all.
_lock = threading.Lock()


def find_sdk_paths(interpreter: Interpreter, options: SetupOptions) -> tuple[str, ...]:
    """Return the top-level packages, modules and `.dist-info` directories of an SDK that `interpreter` can import.

    That is the host's copy, unless `interpreter` has another version. The same release is then installed for it.

    Raises:
        SetupFailure: The host has no SDK, or the installation fails.
    """
    with _lock:
        version, paths = _find_host_sdk(get_site_directories())
    if interpreter.abi_name == get_host_interpreter().abi_name:
        return paths
    options = replace(
        options, requirements=(f"mcp=={version}",), python=interpreter.executable, venv=None, install=True
    )
    _, venv = prepare_environment(RequirementSet(), options)
    return tuple(entry.path for directory in venv.site_packages for entry in os.scandir(directory))


@cache
def _find_host_sdk(site_directories: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """Return the SDK's version and its paths."""
    sdk = _find_distribution("mcp", site_directories)
    if sdk is None or _find_distribution("mcp-types", site_directories) is None:
        raise SetupFailure(_MISSING_SDK_MESSAGE)
    paths: dict[str, None] = {}
    requirements = [Requirement("mcp")]
    for requirement in requirements:
        if distribution := _find_distribution(requirement.name, site_directories):
            paths.update(dict.fromkeys(_list_top_level_paths(distribution)))
            for dependency in map(Requirement, distribution.requires or ()):
                marker, extras = dependency.marker, ("", *requirement.extras)
                if dependency not in requirements and (
                    not marker or any(marker.evaluate({"extra": e}) for e in extras)
                ):
                    requirements.append(dependency)
    _write_missing_bytecode(str(sdk.locate_file("mcp/client/session.py")))
    return sdk.version, tuple(paths)


def _find_distribution(name: str, site_directories: tuple[str, ...]) -> Distribution | None:
    return next(iter(distributions(name=name, path=list(site_directories))), None)


def _list_top_level_paths(distribution: Distribution) -> list[str]:
    """`Distribution.files` would call `stat` for each of several thousand files."""
    lines = (distribution.read_text("RECORD") or "").splitlines()
    names = {line.partition(",")[0].partition("/")[0] for line in lines} - {"", "..", "__pycache__"}
    paths = [str(distribution.locate_file(name)) for name in sorted(names)]
    return [path for path in paths if os.path.exists(path)]


def _write_missing_bytecode(module_path: str) -> None:
    """uv installs no bytecode, and a worker cannot write any, so each start would compile the SDK for seconds."""
    if not os.path.exists(cache_from_source(module_path)) and os.access(os.path.dirname(module_path), os.W_OK):
        with suppress(OSError, subprocess.SubprocessError):
            argv = [sys.executable, "-I", "-c", "import mcp"]
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_IMPORT_TIMEOUT_SECONDS)
