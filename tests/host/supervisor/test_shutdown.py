"""An orderly stop, and the end of a `scope="call"` call, end a tool as the interpreter's exit would."""

import asyncio
import gzip
import lzma
import shelve
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from toolrun import ToolrunError

WRITER_SOURCE = """
import asyncio, atexit, gzip, lzma, os, shelve, threading, zipfile
from concurrent.futures import ThreadPoolExecutor

OBJECTS = []

class Journal:
    def __del__(self):
        OBJECTS[0].write(" journal")

JOURNAL = Journal()

def _write_after_main_thread():
    threading.main_thread().join()
    OBJECTS[0].write(" thread")

def _write_on_close():
    try:
        yield
    finally:
        OBJECTS[0].write(" generator")

async def _write_on_cancel():
    try:
        await asyncio.Event().wait()
    finally:
        OBJECTS[0].write(" task")

async def write_files():
    OBJECTS.extend([gzip.open("out/a.gz", "wt"), lzma.open("out/a.xz", "wb"), zipfile.ZipFile("out/a.zip", "w")])
    OBJECTS.extend([OBJECTS[2].open("member", "w"), os.fdopen(os.pipe()[0]), asyncio.create_task(_write_on_cancel())])
    OBJECTS[0].write("call")
    OBJECTS[1].write(b"xz")
    OBJECTS[3].write(b"zip")
    threading.Thread(target=lambda: OBJECTS[4].read(), daemon=True).start()
    threading.Thread(target=_write_after_main_thread).start()
    atexit.register(OBJECTS[0].write, " atexit")
    OBJECTS.append(_write_on_close())
    next(OBJECTS[-1])
    OBJECTS.append(ThreadPoolExecutor())
    OBJECTS[-1].submit(int)
    OBJECTS.append(shelve.open("out/shelf", writeback=True))
    OBJECTS[-1].setdefault("items", []).append(1)
    await asyncio.sleep(0)
"""

THREAD_SOURCE = """
import threading, time

def start_thread(statement: str):
    threading.Thread(target=lambda: (threading.main_thread().join(), exec(statement))).start()
"""


def assert_files_are_complete():
    assert gzip.decompress(Path("out/a.gz").read_bytes()) == b"call task thread atexit journal generator"
    assert lzma.decompress(Path("out/a.xz").read_bytes()) == b"xz"
    with zipfile.ZipFile("out/a.zip") as archive:
        assert archive.read("member") == b"zip"
    with shelve.open("out/shelf", "r") as shelf:
        assert shelf["items"] == [1]


def test_close_joins_threads_and_finalizes_files(create_executor, caplog):
    with create_executor(WRITER_SOURCE, write=["out/"]) as executor:
        executor.run("write_files")
    assert_files_are_complete()
    assert not caplog.records


@pytest.mark.parametrize("import_statement", ["", "os.urandom(1)"], ids=["forked", "not_fork_safe"])
def test_call_scope_finalizes_files_before_the_call_returns(create_executor, import_statement):
    executor = create_executor(WRITER_SOURCE + import_statement, write=["out/"], scope="call")
    asyncio.run(executor.arun("write_files"))
    assert_files_are_complete()


def test_host_exit_waits_for_slow_shutdown_of_collected_executor(write_file):
    write_file("tools.py", THREAD_SOURCE)
    host_source = """if True:
        import time, toolrun
        from toolrun.execution.backend import open_backends
        executor = toolrun.Executor(policy=toolrun.Policy(write=["out/"]))
        executor.run("start_thread", {"statement": "time.sleep(1.2); open('out/late', 'w').close()"})
        del executor
        while open_backends:
            time.sleep(0.01)
    """
    subprocess.run([sys.executable, "-c", host_source], check=True, timeout=30)
    assert Path("out/late").exists()


@pytest.mark.parametrize(
    ("statement", "policy", "expected_text"),
    [
        ("time.sleep(60)", {"timeout": 0.5}, "its timeout limit is 0.5 s"),
        ("while True: pass", {"cpu": 0.2}, "its cpu limit is 0.2 s"),
        ("[threading.Timer(60, int).start() for _ in range(6)]", {"processes": 4}, "its processes limit is 4"),
        ("import os; os._exit(3)", {}, "exited with code 3"),
    ],
)
def test_incomplete_shutdown_logs_warning(create_executor, caplog, statement, policy, expected_text):
    with create_executor(THREAD_SOURCE, **policy) as executor:
        executor.run("start_thread", {"statement": statement}, timeout=30)
    (message,) = caplog.messages
    assert "The shutdown of `start_thread` did not complete" in message and expected_text in message


def test_failed_flush_is_reported(create_executor, caplog):
    source = """
    import os, resource, tempfile
    FILES = []
    def write_file():
        FILES.append(tempfile.TemporaryFile())
        FILES[0].write(b"data")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    """
    with create_executor(source) as executor:
        executor.run("write_file")
    assert "could not write the buffered data" in caplog.text
    with pytest.raises(ToolrunError, match=r"too large|disk"):
        create_executor(source, scope="call").run("write_file")
