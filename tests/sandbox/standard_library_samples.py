"""Uses of the standard library that depend on the operating system or on the interpreter's data files.

`test_standard_library.py` runs this file both as a tool and without a sandbox. It needs `attrs` in the venv.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

__all__ = ["run_samples"]


def run_samples(group: str) -> dict[str, str]:
    results = {}
    for sample in {"portable": PORTABLE_SAMPLES, "with_namespaces": NAMESPACE_SAMPLES}[group]:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            results[sample.__name__] = repr(sample())
    return results


def describe_venv():
    import attrs

    return sys.prefix, attrs.__version__, exit.name, callable(help), bool(str(copyright))


def describe_venv_in_nested_interpreter():
    from concurrent import interpreters

    with contextlib.closing(interpreters.create()) as interpreter:
        return interpreter.call(describe_venv)


def use_subinterpreters():
    from concurrent.futures import InterpreterPoolExecutor

    with InterpreterPoolExecutor(1) as pool:
        return [pool.submit(task).result() for task in (describe_venv, describe_venv_in_nested_interpreter)]


def copy_and_move_paths():
    Path("tree/inner").mkdir(parents=True)
    Path("tree/inner/file").write_text("content")
    Path("tree/inner/file").chmod(0o640)
    os.utime("tree/inner/file", (5, 5))
    Path("tree/link").symlink_to("inner/file")
    Path("tree").copy("copy", follow_symlinks=False, preserve_metadata=True)
    Path(os.__file__).copy_into("copy")
    with tempfile.TemporaryDirectory(dir=Path.home()) as home_directory:
        moved = Path("copy").move_into(home_directory)
        stat = (moved / "link").stat()
        return sorted(os.listdir(moved)), (moved / "link").read_text(), stat.st_mode, stat.st_mtime


def round_trip_archives():
    import shutil

    Path("tree").mkdir()
    Path("tree/file").write_text("content")
    for name, _ in shutil.get_archive_formats():
        shutil.unpack_archive(shutil.make_archive("archive", name, "tree"), name)
    return {str(path): path.read_text() for path in sorted(Path().glob("*/file"))}


def use_databases():
    import shelve
    import sqlite3

    with shelve.open("shelf") as shelf:
        shelf["key"] = [1]
    with shelve.open("shelf") as shelf, contextlib.closing(sqlite3.connect("data.db")) as database:
        return shelf["key"], database.execute("pragma journal_mode=wal").fetchall()


def use_file_descriptors():
    import fcntl
    import mmap

    with open("source", "w+b") as source, open("target", "w+b") as target:
        os.posix_fallocate(source.fileno(), 0, 8192)
        fcntl.lockf(source, fcntl.LOCK_EX)
        with mmap.mmap(source.fileno(), 0) as memory:
            memory[:4] = b"data"
        os.pwritev(target.fileno(), [b"d", b"a"], 0)
        target.seek(2)
        os.sendfile(target.fileno(), source.fileno(), 2, 2)
        buffer = bytearray(4)
        target.seek(0)
        return os.readinto(target.fileno(), buffer), buffer, os.fstat(source.fileno()).st_size


def read_openssl_data():
    import hashlib
    import ssl

    context = ssl.create_default_context()
    ciphers = [cipher["name"] for cipher in context.get_ciphers()]
    return context.cert_store_stats(), context.minimum_version, ciphers, sorted(hashlib.algorithms_available)


def read_time_zones():
    import datetime
    import zoneinfo

    zones = [zoneinfo.ZoneInfo(name) for name in ("Asia/Kolkata", "America/Sao_Paulo", "UTC")]
    return [datetime.datetime(2018, 1, 1, tzinfo=zone).isoformat() for zone in zones]


def read_terminfo():
    import curses

    curses.setupterm("xterm", sys.__stderr__.fileno())
    return curses.tigetstr("bold"), curses.tigetnum("colors")


def read_tcl_library():
    try:
        import tkinter
    except ImportError:
        return None
    tcl = tkinter.Tcl()
    return tcl.eval("clock format 0 -timezone :UTC -format %B"), tcl.eval("encoding convertto koi8-r \u044f")


def read_system_tables():
    import locale
    import mimetypes
    import platform
    import pwd
    import socket
    import sysconfig

    return (
        mimetypes.guess_file_type("a.odt"),
        socket.getservbyname("https"),
        pwd.getpwuid(0).pw_name,
        platform.libc_ver(),
        locale.getencoding(),
        os.process_cpu_count(),
        sysconfig.get_path("purelib"),
        os.path.exists(sysconfig.get_config_h_filename()),
    )


def inspect_modules():
    import ctypes.util
    import importlib.metadata
    import inspect
    import json
    import pkgutil
    import pydoc

    return (
        len(inspect.getsource(json.dumps)),
        [module.name for module in pkgutil.iter_modules(json.__path__)],
        importlib.metadata.version("attrs"),
        len(pydoc.render_doc(json.loads)),
        ctypes.util.find_library("m"),
        str(inspect.signature(os.stat)),
        os.stat.__doc__,
    )


def resolve_localhost():
    import socket
    import subprocess

    child_output = subprocess.check_output(["getent", "hosts", "127.0.0.1"], text=True)
    return socket.gethostbyname("localhost"), child_output.split()[:2]


def serve_on_localhost():
    import http.server
    import threading
    import urllib.request

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    Path("file").write_text("content")
    with http.server.HTTPServer(("localhost", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with urllib.request.urlopen(f"http://localhost:{server.server_port}/file") as response:
            return response.read()


def use_start_methods():
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    results = []
    for method in ("spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            results.append(pool.submit(describe_venv).result())
    return results


def use_shared_memory():
    from multiprocessing.shared_memory import SharedMemory

    with contextlib.closing(SharedMemory(create=True, size=16, track=False)) as memory:
        memory.buf[0] = 7
        with contextlib.closing(SharedMemory(memory.name, track=False)) as attached:
            memory.unlink()
            return attached.buf[0]


PORTABLE_SAMPLES = (
    describe_venv,
    use_subinterpreters,
    copy_and_move_paths,
    round_trip_archives,
    use_databases,
    use_file_descriptors,
    read_openssl_data,
    read_time_zones,
    read_terminfo,
    read_tcl_library,
    read_system_tables,
    inspect_modules,
)
NAMESPACE_SAMPLES = (resolve_localhost, serve_on_localhost, use_start_methods, use_shared_memory)
