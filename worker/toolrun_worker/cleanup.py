"""Removes what a tool leaves behind: descendant processes, and the contents of a scratch directory.

A process that supervises another also exits through this module.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import NoReturn

# In characters. A character takes up to 4 bytes, and PATH_MAX is 4,096 bytes.
_MAX_PATH_LENGTH = 700
# __WALL: also wait for children that were cloned with an exit signal other than SIGCHLD.
_WAIT_ALL = 0x40000000
_NAMESPACE_WORKER_PID = 2
_REAP_POLL_SECONDS = 0.0002


def kill_descendants(excluded_pid: int | None = None) -> dict[int, int]:
    """Kill and reap all descendants except the child `excluded_pid`, and return their wait statuses by PID.

    The caller must be a subreaper or PID 1. For PID 1, `excluded_pid` is ignored.
    """
    statuses = {}
    if os.getpid() == 1:
        # The caller is the reaper of a PID namespace, in which every other process belongs to the tool.
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                pid, statuses[pid] = os.waitpid(-1, _WAIT_ALL)
        return statuses
    # The children of each killed process are reparented to this one, so the next iteration finds them.
    while child_pids := [pid for pid in list_child_pids() if pid != excluded_pid]:
        for pid in child_pids:
            os.kill(pid, signal.SIGKILL)
        statuses.update(os.waitpid(pid, _WAIT_ALL) for pid in child_pids)
    return statuses


def kill_namespace_processes() -> None:
    """Kill every process of the PID namespace except the caller and its parent, PID 1. Wait until none exists."""
    # In the host's PID namespace, -1 would mean every process of the user.
    if (os.getpid(), os.getppid()) != (_NAMESPACE_WORKER_PID, 1):
        raise RuntimeError("the worker has no PID namespace")
    with suppress(ProcessLookupError):
        while True:
            os.kill(-1, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(-1, _WAIT_ALL)
            time.sleep(_REAP_POLL_SECONDS)


def clear_directory(root_directory: str) -> None:
    """Delete the contents of `root_directory`. No tool process that could modify it may still be running.

    It works for any directory mode, and for any depth: a directory whose path exceeds `_MAX_PATH_LENGTH` is first
    moved directly below `root_directory`.
    """
    _make_accessible(root_directory)
    directories = [root_directory]
    for directory in directories:
        for entry in list(os.scandir(directory)):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
                continue
            _make_accessible(entry.path)
            directories.append(entry.path)
            if len(entry.path) > _MAX_PATH_LENGTH:
                directories[-1] = f"{root_directory}/{os.urandom(8).hex()}"
                os.rename(entry.path, directories[-1])
    for directory in reversed(directories[1:]):
        os.rmdir(directory)


def propagate_exit(exit_code: int) -> NoReturn:
    """Exit with `exit_code`. If it is negative, terminate this process with that signal."""
    if exit_code < 0:
        with suppress(OSError):
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code % 256)


def list_child_pids() -> list[int]:
    """Return the children of the main thread. Raise `OSError` if the sandbox hides /proc."""
    with open(f"/proc/self/task/{os.getpid()}/children", "rb", buffering=0) as children_file:
        return [int(pid) for pid in children_file.read().split()]


def _make_accessible(directory: str) -> None:
    # Check first, because a sandbox without a broker may deny every `chmod`.
    if not os.access(directory, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(directory, 0o700)
