"""Runs work on another thread from code that must neither block nor acquire a lock.

The cycle collector can close an abandoned stream or `map` at any point in any thread. That thread may hold the lock or
the worker that the cleanup needs, so cleanup during a collection runs on a new thread.
"""

import _thread
import gc
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable

# The last key is the latest phase of the collector. The callback is a C method, because a `KeyboardInterrupt` in a
# Python callback would be discarded.
_gc_phases = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(_gc_phases.move_to_end)  # type: ignore[arg-type]


def run_in_background(callback: Callable[[], object]) -> None:
    """Run `callback` on a new thread. Unlike `Thread.start`, this neither blocks nor acquires a lock."""
    _thread.start_new_thread(_start_daemon_thread, (callback,))


def run_cleanup(callback: Callable[[], object]) -> None:
    """Run `callback` immediately, or on a new thread during garbage collection.

    During interpreter shutdown this does nothing, because the workers have already been stopped.
    """
    if sys.is_finalizing():
        return
    if list(_gc_phases)[-1] == "start":
        run_in_background(callback)
    else:
        callback()


def _start_daemon_thread(callback: Callable[[], object]) -> None:
    """If a `_thread` thread logs or joins, it stays in `threading.enumerate()` as a dummy that cannot be joined."""
    try:
        threading.Thread(target=callback, name="toolrun-background", daemon=True).start()
    except RuntimeError:
        # The thread limit has been reached, and the caller depends on `callback` being run.
        callback()
