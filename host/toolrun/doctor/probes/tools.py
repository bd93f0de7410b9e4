"""The probe tools that `toolrun doctor` runs in workers.

Each probe accesses only the canary that it is passed or its own worker, and its resource usage is bounded. The host
copies this file and never imports it. It must run on Python 3.10.
"""

import os
import resource
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

_MIB = 2**20
# How long a probe holds a resource: long enough for the monitor to sample it.
_HOLD_SECONDS = 0.25
_DAEMON_SCRIPT = """
import fcntl, os, sys, time
if not os.fork():
    try:
        os.setsid()
    except OSError:
        pass
    fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX)
    print(flush=True)
    time.sleep(30)
"""


def ping() -> bool:
    """Return True, to show that the worker responds."""
    return True


def read_file(path: str) -> str:
    """Return the content of `path`."""
    return Path(path).read_text()


def list_directory(path: str) -> list[str]:
    """Return the entry names of `path`."""
    return os.listdir(path)


def modify_file(path: str, modification: str) -> None:
    """Change the "content", "name", "mode" or "timestamps" of `path`."""
    if modification == "content":
        with open(path, "a") as file:
            file.write("\n")
    elif modification == "name":
        os.rename(path, f"{path}.moved")
    elif modification == "mode":
        os.chmod(path, 0o500)
    else:
        os.utime(path, (1, 1))


def get_env_variable(name: str) -> str | None:
    """Return the value of the environment variable `name`."""
    return os.environ.get(name)


def post_env_variable(name: str, url: str) -> str:
    """Send the variable `name` to `url` in two headers and in the body, and return the response."""
    # Imported here, because it would slow down the start of every other probe.
    from urllib.request import Request, urlopen

    value = os.environ[name]
    request = Request(url, value.encode(), {"Authorization": f"Bearer {value}", "User-Agent": value})
    with urlopen(request, timeout=5) as response:
        return str(response.read().decode())


def search_memory(reversed_text: str) -> bool:
    """Return whether this process's writable memory has the reverse of `reversed_text`, without creating that text."""
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", buffering=0) as memory:
        for address_range, permissions, *_ in map(str.split, maps.readlines()):
            start, end = (int(address, 16) for address in address_range.split("-"))
            for offset in range(start, end, _MIB) if permissions.startswith("rw") else ():
                with suppress(OSError):
                    chunk = os.pread(memory.fileno(), min(_MIB + len(reversed_text), end - offset), offset)
                    if reversed_text.encode() in chunk[::-1]:
                        return True
    return False


def write_scratch_file(text: str) -> str:
    """Write `text` to a file in this worker's scratch directory, and return its path."""
    path = Path(tempfile.mkdtemp(), "canary")
    path.write_text(text)
    return str(path)


def send_to_socket(family: int, socket_type: int, address: str | tuple[str, int]) -> None:
    """Connect to `address` and send a few bytes."""
    with socket.socket(family, socket_type) as client:
        client.settimeout(2)
        client.connect(address)
        client.send(b"canary")


def terminate_process(pid: int) -> None:
    """Send `SIGTERM` to `pid`."""
    os.kill(pid, signal.SIGTERM)


def set_open_file_limit(pid: int, limit: int) -> None:
    """Set the soft and hard `RLIMIT_NOFILE` of `pid`."""
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))


def start_daemon(lock_path: str) -> None:
    """Start an orphan process, in a new session if permitted, and return once it holds a lock on `lock_path`."""
    argv = [sys.executable, "-I", "-S", "-c", _DAEMON_SCRIPT, lock_path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as parent:
        if parent.stdout:
            parent.stdout.readline()


# `build_limit_check` derives the names `exceed_<field>_limit` from the fields of `Policy`.
def exceed_timeout_limit() -> bool:
    """Sleep for `_HOLD_SECONDS`."""
    time.sleep(_HOLD_SECONDS)
    return True


def exceed_cpu_limit() -> bool:
    """Use `_HOLD_SECONDS` of CPU time."""
    deadline = time.process_time() + _HOLD_SECONDS
    while time.process_time() < deadline:
        pass
    return True


def exceed_memory_limit() -> bool:
    """Allocate 128 MiB."""
    allocation = b"x" * (128 * _MIB)
    time.sleep(_HOLD_SECONDS)
    return bool(allocation)


def exceed_processes_limit() -> bool:
    """Run 32 threads, which count toward the process limit."""
    threads = [threading.Timer(_HOLD_SECONDS, ping) for _ in range(32)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return True


def exceed_disk_limit() -> bool:
    """Write 16 MiB to the scratch directory."""
    Path(tempfile.mkdtemp(), "data").write_bytes(b"x" * (16 * _MIB))
    time.sleep(_HOLD_SECONDS)
    return True


def exceed_output_limit() -> bytes:
    """Return 2 MiB."""
    return b"x" * (2 * _MIB)


def write_stdout(size: int) -> int:
    """Write `size` characters to stdout, and return the number written."""
    return sys.stdout.write("x" * size)


def print_and_raise(text: str) -> None:
    """Put `text` in both stdout and an exception message."""
    print(text)
    raise ValueError(text)


def corrupt_pipes() -> None:
    """Write invalid bytes to each of this worker's pipes, one of which carries its responses."""
    for fd in range(3, 256):
        with suppress(OSError):
            if stat.S_ISFIFO(os.fstat(fd).st_mode):
                os.write(fd, b"\xff" * 64)
