"""Locates the host's installed packages and project modules, and builds the `LaunchSpec` of a worker that uses them.

The worker gets read access to the site directories, but not to the directories that editable installs point to. A
module in such a directory is a project module, and the worker can read only the files that it imports.
"""

import importlib.util
import os
import sys
from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from toolrun_runtimes.launch import LaunchSpec, get_validator_directory
from toolrun_runtimes.source_files.ast_parsing import INIT_FILE_NAME
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.load_specs import ToolLocator
from toolrun_worker.protocol.messages import Venv

# Every worker has already imported these.
_PRELOADED_MODULE_NAMES = ("__main__", "toolrun_worker", "msgspec")


def get_site_directories() -> tuple[str, ...]:
    """Return the real paths of the `site-packages` and `dist-packages` directories in `sys.path`.

    Relative entries are ignored, so that files in the working directory never count as installed.
    """
    return _find_site_directories(tuple(sys.path))


def is_project_module(module_name: str) -> bool:
    """Return whether the top-level package of `module_name` is a project module."""
    return _find_top_level_path(module_name.partition(".")[0], tuple(sys.path)) is not None


def build_host_launch_spec(
    tool_locators: dict[str, ToolLocator], imported_modules: Iterable[str], pickled_functions: bytes = b""
) -> LaunchSpec:
    """Return the `LaunchSpec` of a worker that uses the host's interpreter and installed packages.

    `imported_modules` names the modules that the worker will import. Any project modules among them become readable.
    """
    # Imported on demand, because listing imports this module and does not need these.
    from toolrun_runtimes.environments import get_host_interpreter
    from toolrun_runtimes.host_functions.project_modules import collect_project_modules

    interpreter, site_directories = get_host_interpreter(), get_site_directories()
    load_spec = replace(
        collect_project_modules(imported_modules, _find_project_module_path),
        tool_locators=tool_locators,
        uses_host_packages=True,
        pickled_functions=pickled_functions,
        validator_directory=get_validator_directory(),
    )
    # Only the site directories are readable, not all of `sys.prefix`: a project directory may itself be the venv, and
    # `activate` scripts often contain secrets.
    venv = Venv(sys.prefix, interpreter.executable, site_directories, site_directories)
    return LaunchSpec(load_spec, load_spec.get_readable_paths(), interpreter, venv)


@lru_cache(maxsize=1)
def _find_site_directories(search_path: tuple[str, ...]) -> tuple[str, ...]:
    directories = (entry for entry in search_path if os.path.basename(entry) in ("site-packages", "dist-packages"))
    return tuple(dict.fromkeys(map(os.path.realpath, filter(os.path.isdir, filter(os.path.isabs, directories)))))


def _find_project_module_path(module_name: str) -> str | None:
    """Return the path of a project module without importing it, or None if `module_name` is not one.

    The path of a package is that of its `__init__.py`, even if it is a namespace package and has none.
    """
    top_level_name, *parts = module_name.split(".")
    path = _find_top_level_path(top_level_name, tuple(sys.path))
    if path is None or not parts:
        return path
    stem = os.path.join(os.path.dirname(path), *parts)
    if os.path.basename(path) != INIT_FILE_NAME:
        return None
    if os.path.isfile(f"{stem}.py") and not os.path.isfile(f"{stem}/{INIT_FILE_NAME}"):
        return f"{stem}.py"
    return f"{stem}/{INIT_FILE_NAME}" if os.path.isdir(stem) else None


@lru_cache(maxsize=1024)
def _find_top_level_path(name: str, search_path: tuple[str, ...]) -> str | None:
    """Return the path of the top-level project module `name`, or None. `search_path` is only a cache key."""
    if not name or name in _PRELOADED_MODULE_NAMES or name in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        return None
    if spec is None:
        return None
    directories = list(spec.submodule_search_locations or ())
    path = spec.origin if spec.has_location else f"{directories[0]}/{INIT_FILE_NAME}" if directories else None
    if path is None or is_under_any(os.path.realpath(os.path.dirname(path)), get_site_directories()):
        return None
    return os.path.abspath(path)
