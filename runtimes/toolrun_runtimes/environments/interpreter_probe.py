"""Prints the probed fields of `Interpreter` as JSON. Run it with `python -I -S` in an empty environment.

Each library reports its own data paths, because they depend on how the interpreter was built. A path that does not
exist is reported too: the result is cached, and the path may be created later. Optional modules are
imported inside functions, because an interpreter may be built without them.
"""

from __future__ import annotations

import gc
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress

_OPENSSL_INFO_MODULES_DIR = 1003


def describe_interpreter() -> dict[str, object]:
    """Return the probed `Interpreter` fields of the running interpreter."""
    stdlib_directory = os.path.dirname(os.__file__)
    data_paths = (sysconfig.get_config_var("TZPATH") or "").split(os.pathsep)
    for find_paths in (_find_openssl_paths, _find_terminfo_paths, _find_tcl_paths):
        # The interpreter may lack the module. A statically linked library exports no symbols to ctypes.
        with suppress(ImportError, AttributeError, OSError):
            data_paths.extend(find_paths())
    return {
        "executable": os.path.realpath(sys.executable),
        "version": tuple(sys.version_info[:3]),
        "stdlib_directory": stdlib_directory,
        "extension_directories": [path for path in sys.path if path.endswith("/lib-dynload") and os.path.isdir(path)],
        "include_directory": os.path.join(sys.base_prefix, "include", os.path.basename(stdlib_directory)),
        "data_paths": sorted(set(filter(os.path.isabs, data_paths))),
        "site_packages": site.getsitepackages(),
        "ca_stores": _get_ca_stores(),
    }


def _get_ca_stores() -> list[tuple[str, str]]:
    try:
        import _ssl
    except ImportError:
        return []
    file_variable, ca_file, directory_variable, ca_directory = _ssl.get_default_verify_paths()
    return [(file_variable, ca_file), (directory_variable, ca_directory)]


def _find_openssl_paths() -> Iterator[str]:
    """Yield OpenSSL's configuration files and provider directory, but not its base directory, which has `private/`."""
    import _ssl

    base_directory = os.path.dirname(_ssl.get_default_verify_paths()[1])
    config_paths = [os.path.join(base_directory, "openssl.cnf")]
    for path in config_paths:
        yield path
        with suppress(OSError):
            config_paths += [include for include in _list_config_includes(path) if include not in config_paths]

    import ctypes

    get_info = ctypes.CDLL(_ssl.__file__).OPENSSL_info
    get_info.restype = ctypes.c_char_p
    yield os.fsdecode(get_info(_OPENSSL_INFO_MODULES_DIR) or b"")


def _list_config_includes(path: str) -> list[str]:
    """Return the files and directories that OpenSSL reads because its configuration includes `path`."""
    if os.path.isdir(path):
        return [os.path.join(path, name) for name in os.listdir(path) if name.endswith((".cnf", ".conf"))]
    with open(path, "rb") as file:
        return [os.fsdecode(match) for match in re.findall(rb"(?m)^\s*\.include[\s=]+(/[^\s#]+)", file.read())]


def _find_terminfo_paths() -> Iterator[str]:
    """Yield the search path of ncurses, which `infocmp -D` prints through the same two functions."""
    import _curses
    import ctypes

    ncurses = ctypes.CDLL(_curses.__file__)
    ncurses._nc_next_db.restype = ctypes.c_char_p
    iterator_state = ctypes.byref(ctypes.c_int()), ctypes.byref(ctypes.c_int())
    ncurses._nc_first_db(*iterator_state)
    while path := ncurses._nc_next_db(*iterator_state):
        yield os.fsdecode(path)


def _find_tcl_paths() -> Iterator[str]:
    """Yield the script libraries of Tcl and Tk, and Tcl's module directories."""
    import tkinter

    with suppress(tkinter.TclError):
        tcl = tkinter.Tcl()
        tcl_library = tcl.eval("info library")
        yield tcl_library
        yield os.path.join(os.path.dirname(tcl_library), f"tk{tkinter.TkVersion}")
        yield from map(os.path.dirname, tcl.splitlist(tcl.eval("tcl::tm::path list")))


if __name__ == "__main__":
    # The first call of a tool waits for this script, so it skips garbage collection and interpreter finalization.
    gc.disable()
    print(json.dumps(describe_interpreter()), flush=True)
    os._exit(0)
