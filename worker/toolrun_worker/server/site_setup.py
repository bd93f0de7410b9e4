"""Activates a venv as the `site` module would, in the worker's main interpreter and in each subinterpreter.

The fork server starts with `-I -S` and without a venv, and a subinterpreter inherits that configuration. Each new
subinterpreter therefore first executes the source of this module, which may import only the standard library.
"""

from __future__ import annotations

import site
import sys
from collections.abc import Callable, Sequence
from typing import Any


def add_site_builtins() -> None:
    """Define `exit`, `quit`, `help`, `copyright`, `credits` and `license`."""
    site.setquit()
    site.setcopyright()
    site.sethelper()


def activate_venv(prefix: str, executable: str, site_packages: Sequence[str]) -> None:
    """Set `sys.prefix` and `sys.executable`, add `site_packages` to `sys.path`, and process their `.pth` files."""
    sys.prefix = sys.exec_prefix = prefix
    sys.executable = executable
    site.PREFIXES[:] = [prefix]
    site.ENABLE_USER_SITE = False
    if print_error := vars(site).get("_print_error"):
        # Python 3.15 prints an error for each inaccessible `.pth` entry, such as the source of an editable install.
        def print_unless_path_is_missing(message: str, *args: Any, **kwargs: Any) -> None:
            if not message.endswith("skipping sys.path append"):
                print_error(message, *args, **kwargs)

        vars(site)["_print_error"] = print_unless_path_is_missing
    for directory in site_packages:
        site.addsitedir(directory)


def patch_interpreters(interpreters: Any, site_packages: Sequence[str], get_path: Callable[[], list[str]]) -> None:
    """Make `_interpreters.create` activate this venv in the new interpreter, with `get_path()` as its `sys.path`."""
    create_interpreter = interpreters.create

    def create_with_venv(*args: Any, **kwargs: Any) -> Any:
        with open(__file__, encoding="utf-8") as file:
            settings = (sys.prefix, sys.executable, site_packages, list(map(str, get_path())))
            source = f"{file.read()}\n_initialize_subinterpreter(*{settings!r})"
        interpreter_id = create_interpreter(*args, **kwargs)
        # The source gets separate globals, so that `__main__` stays empty.
        if failure := interpreters.exec(interpreter_id, f"exec({source!r}, {{'__file__': {__file__!r}}})"):
            interpreters.destroy(interpreter_id)
            raise interpreters.InterpreterError(f"could not activate the venv {sys.prefix}: {failure.formatted}")
        return interpreter_id

    interpreters.create = create_with_venv


def patch_subprocess(subprocess: Any) -> None:
    """Remove `-I -S` from the command lines of `multiprocessing`'s child interpreters, so that they run `site`."""
    get_flags = subprocess._args_from_interpreter_flags
    subprocess._args_from_interpreter_flags = lambda: [flag for flag in get_flags() if flag not in ("-I", "-S")]


def _initialize_subinterpreter(prefix: str, executable: str, site_packages: Sequence[str], path: list[str]) -> None:
    """Run in each new subinterpreter, from the source that `patch_interpreters` generates."""
    # Python 3.12 and earlier do not have this module.
    import _interpreters

    sys.dont_write_bytecode = True
    sys.path[:] = path
    add_site_builtins()
    patch_interpreters(_interpreters, site_packages, lambda: sys.path)
    activate_venv(prefix, executable, site_packages)
