"""A tool that executes source code from a test, and functions that observe processes from outside the sandbox."""

import os
import textwrap
import time

import psutil

from toolrun_worker.sandbox.landlock import get_abi_version

SNIPPET_TOOL_SOURCE = '''
import ctypes, errno, os, signal, socket, subprocess, sys, time

def attempt(source: str, names: dict):
    """Execute `source` with the variables in `names`, and return the value that it assigns to `result`."""
    scope = {"ctypes": ctypes, "errno": errno, "os": os, "signal": signal, "socket": socket}
    scope.update(subprocess=subprocess, sys=sys, time=time, libc=ctypes.CDLL(None, use_errno=True), **names)
    exec(source, scope)
    return scope.get("result")
'''
KERNEL_PROFILE = os.environ.get("TOOLRUN_TEST_KERNEL_PROFILE", "").split()
HAS_NAMESPACES = "no-namespaces" not in KERNEL_PROFILE
LANDLOCK_ABI = min(get_abi_version(), int(os.environ.get("TOOLRUN_LANDLOCK_ABI", 1000)))
HAS_BROKER = "no-listener" not in KERNEL_PROFILE
HAS_PROC = HAS_BROKER or not HAS_NAMESPACES


class SnippetRunner:
    def __init__(self, executor):
        self.executor = executor

    def call(self, source, timeout=None, **names):
        return self.executor.call("attempt", {"source": textwrap.dedent(source), "names": names}, timeout=timeout)

    def __call__(self, source, **names):
        return self.call(source, **names).value


def build_unique_sleep_argv():
    """Return a unique `sleep` command line, which exits after a minute."""
    return ["sleep", f"60.{time.time_ns()}"]


def find_processes(argv):
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == argv]
