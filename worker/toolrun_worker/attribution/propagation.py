"""Passes the owner of running code to the threads and tasks that it starts or gives work to.

asyncio does this for tasks and callbacks by copying context variables. The patches here cover `threading.Thread`,
`ThreadPoolExecutor`, and the items of a queue. Each is applied only if the tool imports the module.
"""

from __future__ import annotations

import functools
import os
import sys
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from toolrun_worker.attribution import (
    AMBIGUOUS_CALL,
    CallContext,
    current_call,
    get_current_call,
    is_running,
    thread_state,
)
from toolrun_worker.attribution.progress import configure_progress_logger
from toolrun_worker.import_hooks import register_post_import_hook

_STDLIB_DIRECTORY = os.path.dirname(os.__file__)
_MAIN_THREAD_ID = get_ident()
_OWNER_ATTRIBUTE = "_toolrun_owner"


class _ReceivedItem(NamedTuple):
    """The latest item that a thread or task took from a queue."""

    item_id: int
    # The owner of the consumer before it took any item, and its owner since this one.
    original_call: CallContext | None
    adopted_call: CallContext | None


_received_item: ContextVar[_ReceivedItem | None] = ContextVar("received_item", default=None)
# The thread ID while a `ThreadPoolExecutor` runs a function, whose owner is therefore certain.
_executor_thread_id: ContextVar[int | None] = ContextVar("executor_thread_id", default=None)
# The tasks that run the coroutines of calls, by request ID.
request_tasks: dict[int, Any] = {}


def install_propagation_hooks() -> None:
    """Patch each module when it is imported."""
    register_stdlib_patch("threading", _patch_thread)
    register_stdlib_patch("concurrent.futures.thread", _patch_thread_pool)
    register_stdlib_patch("logging", configure_progress_logger)
    register_stdlib_patch("queue", _patch_thread_queues)
    register_stdlib_patch("asyncio.queues", lambda module: _patch_queue_classes(module, "qsize"))
    register_stdlib_patch("concurrent.futures.process", lambda module: _patch_pool_process(module, "_process_worker"))
    register_stdlib_patch("multiprocessing.pool", lambda module: _patch_pool_process(module, "worker"))


def register_stdlib_patch(module_name: str, patch: Callable[[Any], None]) -> None:
    """Like `register_post_import_hook`, but skip a module of the tool that shadows that of the standard library."""

    def patch_if_stdlib(module: Any) -> None:
        if str(module.__file__).startswith(_STDLIB_DIRECTORY):
            patch(module)

    register_post_import_hook(module_name, patch_if_stdlib)


def _patch_thread(threading: Any) -> None:
    start, bootstrap = threading.Thread.start, threading.Thread._bootstrap_inner

    @functools.wraps(start)
    def start_with_owner(self: Any) -> None:
        vars(self)[_OWNER_ATTRIBUTE] = get_current_call()
        start(self)

    def bootstrap_with_owner(self: Any) -> None:
        thread_state.starting_call = vars(self).pop(_OWNER_ATTRIBUTE, None)
        bootstrap(self)

    threading.Thread.start, threading.Thread._bootstrap_inner = start_with_owner, bootstrap_with_owner


def _patch_thread_pool(module: Any) -> None:
    initialize, run = module._WorkItem.__init__, module._WorkItem.run

    def initialize_with_owner(self: Any, *args: Any) -> None:
        initialize(self, *args)
        self.owner = get_current_call()

    def run_with_owner(self: Any, *args: Any) -> None:
        current_call.set(self.owner)
        _executor_thread_id.set(get_ident())
        run(self, *args)

    module._WorkItem.__init__, module._WorkItem.run = initialize_with_owner, run_with_owner


def _patch_pool_process(module: Any, function_name: str) -> None:
    """A forked process of a pool also works for later calls, so it writes descriptor output."""
    run_pool_worker, parent_pid = getattr(module, function_name), os.getpid()

    @functools.wraps(run_pool_worker)
    def run_without_owner(*args: Any, **kwargs: Any) -> Any:
        # `multiprocessing.pool.ThreadPool` runs the same function in threads.
        if os.getpid() != parent_pid and sys.modules["threading"].current_thread().name == "MainThread":
            current_call.set(None)
        return run_pool_worker(*args, **kwargs)

    setattr(module, function_name, run_without_owner)


def _patch_thread_queues(module: Any) -> None:
    _patch_queue_classes(module, "_qsize")
    original_class = module.SimpleQueue

    class SimpleQueue(original_class):  # type: ignore[misc, valid-type]
        """Stores each item with its owner. Unlike those of `Queue`, its contents are not accessible otherwise."""

        __slots__ = ()
        __module__, __qualname__ = "queue", "SimpleQueue"

        def put(self, item: object, block: bool = True, timeout: float | None = None) -> None:
            original_class.put(self, (item, _get_item_owner(item)))

        def put_nowait(self, item: object) -> None:
            self.put(item)

        def get(self, block: bool = True, timeout: float | None = None) -> object:
            _restore_original_owner()
            item, owner = original_class.get(self, block, timeout)
            _adopt_owner(item, owner)
            return item

        def get_nowait(self) -> object:
            return self.get(False)

    module.SimpleQueue = SimpleQueue


def _patch_queue_classes(module: Any, size_method_name: str) -> None:
    """`LifoQueue` is omitted, because it typically holds resources, such as the connections of urllib3."""
    for queue_class in (module.Queue, module.PriorityQueue):
        _patch_queue_class(queue_class, size_method_name)
    if size_method_name == "_qsize":
        get = module.Queue.get

        @functools.wraps(get)
        def get_after_restoring_owner(self: Any, *args: Any, **kwargs: Any) -> Any:
            _restore_original_owner()
            return get(self, *args, **kwargs)

        module.Queue.get = get_after_restoring_owner


def _patch_queue_class(queue_class: Any, size_method_name: str) -> None:
    """Wrap `_put` and `_get`, which run under the queue's mutex. The owners are stored by the IDs of the items."""
    put, get = queue_class._put, queue_class._get

    def put_with_owner(self: Any, item: object) -> None:
        # Items that were removed without `_get` have left entries.
        if not getattr(self, size_method_name)() or _OWNER_ATTRIBUTE not in vars(self):
            vars(self)[_OWNER_ATTRIBUTE] = {}
        put(self, item)
        owners_by_item_id, owner = vars(self)[_OWNER_ATTRIBUTE], _get_item_owner(item)
        # Most items are queued once, and an empty deque takes 600 bytes.
        if id(item) not in owners_by_item_id:
            owners_by_item_id[id(item)] = owner
        elif isinstance(owners := owners_by_item_id[id(item)], deque):
            owners.append(owner)
        else:
            owners_by_item_id[id(item)] = deque([owners, owner])

    def get_with_owner(self: Any) -> object:
        item = get(self)
        owners_by_item_id = vars(self).get(_OWNER_ATTRIBUTE, {})
        if isinstance(owners := owners_by_item_id.pop(id(item), None), deque):
            if len(owners) > 1:
                owners_by_item_id[id(item)] = owners
            owners = owners.popleft()
        _restore_original_owner()
        _adopt_owner(item, owners)
        return item

    queue_class._put, queue_class._get = put_with_owner, get_with_owner


def _get_item_owner(item: object) -> CallContext | None:
    """A consumer that puts back the item that it took is returning a resource to a pool. That item has no owner."""
    received_item, call = _received_item.get(), get_current_call()
    if received_item and received_item.item_id == id(item) and is_running(received_item.original_call):
        _restore_original_owner()
        return None
    return call


def _restore_original_owner() -> None:
    """A consumer that requests the next item has finished its work on the previous one."""
    if received_item := _received_item.get():
        if get_current_call() is received_item.adopted_call:
            current_call.set(received_item.original_call)
        _received_item.set(None)


def _adopt_owner(item: object, item_owner: CallContext | None) -> None:
    """Attribute the calling thread or task to `item_owner`, unless it takes `item` for its own running call."""
    original_call = adopted_call = get_current_call()
    if item_owner is not None and item_owner is not original_call:
        if original_call is None or not is_running(original_call):
            adopted_call = item_owner
        elif not _has_certain_owner(original_call):
            is_stored_item = not is_running(item_owner) and item_owner.request_id < original_call.request_id
            adopted_call = original_call if is_stored_item else AMBIGUOUS_CALL
        current_call.set(adopted_call)
    _received_item.set(_ReceivedItem(id(item), original_call, adopted_call))


def _has_certain_owner(call: CallContext) -> bool:
    """Return whether the calling code is the function of `call` itself, or one that it submitted to a thread pool."""
    if get_ident() != _MAIN_THREAD_ID:
        return _executor_thread_id.get() == get_ident()
    task = request_tasks.get(call.request_id)
    return task is None or sys.modules["asyncio"].current_task(task.get_loop()) is task
