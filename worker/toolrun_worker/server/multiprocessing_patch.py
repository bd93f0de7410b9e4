"""Adapts `multiprocessing` to a sandbox that denies named Unix sockets, and possibly /dev/shm."""

from __future__ import annotations

import ctypes
import importlib
import os
from types import ModuleType
from typing import Any, NoReturn

from toolrun_worker.loaders.start_method import make_fork_default
from toolrun_worker.sandbox.syscalls import libc

# The size of `sem_t`.
_SEMAPHORE_BYTES = 32


def patch_multiprocessing(multiprocessing: ModuleType, has_shared_memory: bool) -> None:
    """Make "fork" the default start method and disable `Manager`. Avoid /dev/shm unless `has_shared_memory` is true."""
    # The "forkserver" method, which is the default since Python 3.14, listens on a named socket.
    make_fork_default(multiprocessing)
    multiprocessing.context.BaseContext.Manager = vars(multiprocessing)["Manager"] = _reject_manager
    if not has_shared_memory:
        _patch_heap_and_semaphores()


def _reject_manager(*_: object) -> NoReturn:
    raise PermissionError(
        "multiprocessing.Manager needs a named Unix socket, which the sandbox cannot allow with this platform and "
        "policy: use a Queue or a Pipe"
    )


def _patch_heap_and_semaphores() -> None:
    """Make the shared heap use the temporary directory, and replace named semaphores with anonymous ones."""
    import mmap

    native_module: Any = importlib.import_module("_multiprocessing")
    heap_module: Any = importlib.import_module("multiprocessing.heap")
    heap_module.Arena._dir_candidates = []

    class AnonymousSemLock(native_module.SemLock):  # type: ignore[misc]
        """A semaphore in memory that is shared with forked children. libc stores named semaphores in /dev/shm."""

        def __new__(cls, kind: int, value: int, max_value: int, name: str, unlink: bool) -> Any:
            # `multiprocessing` sets `unlink` for the "fork" start method, in which no child opens the name.
            if not unlink:
                raise PermissionError(
                    'without user namespaces, the sandbox supports only get_context("fork") in multiprocessing'
                )
            memory = mmap.mmap(-1, _SEMAPHORE_BYTES)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            if libc.sem_init(ctypes.c_void_p(address), 1, value):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            semaphore = cls._rebuild(address, kind, max_value, None)
            # This reference keeps the memory mapped.
            semaphore.memory = memory
            return semaphore

    native_module.SemLock = AnonymousSemLock
