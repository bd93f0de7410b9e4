"""Ends a tool as the interpreter's exit would: joins its threads, runs `atexit` handlers and finalizes its objects.

`Py_Finalize` is not used. It would trigger copy-on-write of every page inherited from the fork server, no response
could be sent after it, and it may close a file before the `GzipFile` or `ZipFile` that still has to write to it.
"""

from __future__ import annotations

import atexit
import errno
import gc
import io
import sys
from _io import _IOBase, _RawIOBase
from _thread import _count, get_ident
from collections.abc import Iterable, Sequence
from contextlib import suppress
from socket import socket
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from toolrun_worker.sandbox.syscalls import libc

# The errors that mean that buffered data did not reach its file.
_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
_BUFFERED_FILE_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# Nearly every object is reachable through these, so their references do not indicate ownership.
_SHARED_TYPES = (type, ModuleType, FunctionType, FrameType)

_flush_c_streams = libc.fflush


def finalize_tool(frozen_objects: Sequence[object] = ()) -> OSError | None:
    """Run the exit sequence, and return the first error that lost buffered data.

    `frozen_objects` is the result of `find_finalizable_objects` from before a call of `gc.freeze`.
    """
    if threading := sys.modules.get("threading"):
        with suppress(Exception):
            # This also shuts down the executors of `concurrent.futures`. It would add 2% to a call in a new fork.
            if _count() or threading._threading_atexits:
                threading._shutdown()
    atexit._run_exitfuncs()
    instances = [*frozen_objects, *find_finalizable_objects()]
    # Flush first, because a finalizer may block until the host kills the worker.
    errors = [_call_method(instance, "flush") for instance in instances if type(instance) in _BUFFERED_FILE_TYPES]
    errors += [
        _call_method(instance, "close" if issubclass(type(instance), _IOBase) else "__del__")
        for instance in _sort_owners_first([*filter(_needs_finalization, instances)])
    ]
    _flush_c_streams(None)
    return next(filter(None, errors), None)


def find_finalizable_objects() -> list[object]:
    """Return the objects that have a `__del__` method, which includes all files, unless they are frozen."""
    instances = gc.get_objects()
    # Keyed by ID, because a metaclass can make a class unhashable.
    classes = {id(cls): cls for cls in map(type, instances)}
    class_ids = {class_id for class_id, cls in classes.items() if _has_finalizer(cls)}
    return [instance for instance in instances if id(type(instance)) in class_ids and not _is_inert_file(instance)]


def _is_inert_file(instance: Any) -> bool:
    """Detect the closed sockets of the sandbox setup, and unbuffered readers such as that of the request pipe.

    Without them, most calls with `scope="call"` have no object to finalize.
    """
    if type(instance) is io.FileIO:
        return instance.closed or not instance.writable()
    return type(instance) is socket and instance.fileno() < 0


def _has_finalizer(cls: type) -> bool:
    try:
        return hasattr(cls, "__del__") and cls not in (CoroutineType, AsyncGeneratorType)
    except Exception:
        return False


def _needs_finalization(instance: Any) -> bool:
    if type(instance) is GeneratorType:
        return not instance.gi_running
    if not issubclass(type(instance), _IOBase):
        return True
    # Closing a reader saves nothing, and blocks if a daemon thread is reading from it.
    try:
        return not instance.closed and bool(instance.writable())
    except Exception:
        return False


def _call_method(instance: object, method_name: str) -> OSError | None:
    """Return the method's error if it lost data. Like the interpreter, continue after any error."""
    try:
        getattr(instance, method_name)()
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in _WRITE_ERRNOS:
            return error
    return None


def _sort_owners_first(instances: list[object]) -> list[object]:
    """Sort `instances` topologically by their references, and omit those that a daemon thread's frames refer to."""
    if not instances:
        return []
    visited: dict[int, object] = {}
    _traverse_references(_get_daemon_thread_locals(), visited)
    instance_ids = set(map(id, instances))
    post_order = _traverse_references(sorted(instances, key=_get_traversal_rank), visited)
    return [instance for instance in reversed(post_order) if id(instance) in instance_ids]


def _get_traversal_rank(instance: object) -> tuple[bool, bool, bool]:
    """A higher rank is finalized earlier, so the tool's own `__del__` can still write to a global file or archive.

    The exception is a reference cycle, which starts at its lowest rank: a `GzipFile` precedes its internal buffer.
    """
    cls = type(instance)
    is_file = issubclass(cls, _IOBase)
    is_tool_class = not is_file and str(cls.__module__).partition(".")[0] not in sys.stdlib_module_names
    return is_tool_class, not is_file, issubclass(cls, (_RawIOBase, io.BufferedWriter))


def _get_daemon_thread_locals() -> list[object]:
    values: list[object] = []
    frame: FrameType | None
    frames = sys._current_frames()
    # A reference to this frame would be a cycle that keeps every visited object alive, such as the statements that
    # prevent an SQLite connection from closing.
    del frames[get_ident()]
    for frame in frames.values():
        while frame:
            if frame.f_locals is not frame.f_globals:
                values += frame.f_locals.values()
            frame = frame.f_back
    return values


def _traverse_references(roots: Iterable[object], visited: dict[int, object]) -> list[object]:
    """Return the objects reachable from `roots` in depth-first post-order, and add them to `visited` by ID."""
    post_order: list[object] = []
    stack: list[tuple[object, Iterable[object]]] = [(None, iter(roots))]
    while stack:
        for instance in stack[-1][1]:
            is_namespace = type(instance) is dict and "__builtins__" in instance
            if not (id(instance) in visited or is_namespace or issubclass(type(instance), _SHARED_TYPES)):
                visited[id(instance)] = instance
                stack.append((instance, filter(gc.is_tracked, gc.get_referents(instance))))
                break
        else:
            post_order.append(stack.pop()[0])
    return post_order[:-1]
