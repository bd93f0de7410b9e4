"""The tool list of the MCP server, and the detection of edits to tool files.

Tools are described in the background, at startup and after each edit. Edits are detected by polling, which works on
every file system and with every editor. The tool list of each sandboxed MCP server is polled too.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from time import monotonic
from typing import NamedTuple

from mcp.server.subscriptions import InMemorySubscriptionBus, ToolsListChanged

from toolrun.adapters.tool_selection import (
    ExposedSpec,
    describe_exposed_tools,
    log_omitted_server,
    resolve_exposed_name,
    select_exposed_tools,
)
from toolrun.errors import ToolrunError
from toolrun.executor import Executor
from toolrun.supervisor.async_wait import create_wakeup_future
from toolrun_runtimes.formatting import log_info, log_warning

_MAX_DIRECTORY_ENTRIES = 5000
_WATCHED_SUFFIXES = (".py", "requirements.txt", "pyproject.toml", "spec.json", "tool.md")
_POLL_INTERVAL_SECONDS = 1.0
_DEBOUNCE_INTERVAL_SECONDS = 0.25
# After this many debounce intervals, an empty, missing or still changing file is accepted as it is.
_MAX_DEBOUNCE_POLLS = 20

# How long after a scan `list_specs` waits for slow installs. A tool that is ready later causes a change notification.
_LIST_TIMEOUT_SECONDS = 10.0
# How long `list_specs` waits for a running MCP server to confirm its list.
_SERVER_LIST_TIMEOUT_SECONDS = 2.0
_MAX_CONCURRENT_FILES = 16
_MAX_SCAN_ATTEMPTS = 5


class FileFingerprint(NamedTuple):
    """The `stat` fields that change when a file is written or replaced."""

    inode: int
    size: int
    ctime_ns: int


FingerprintsByPath = dict[str, FileFingerprint]


class EditWatcher:
    """Reports an edit once it is complete. Editors save by truncating or deleting a file, and then writing it.

    Create it before the first scan of `paths`, so that no edit can fall between that scan and the baseline.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._baseline = compute_fingerprints(paths)
        self._is_edit_pending = False

    async def has_changed(self) -> bool:
        """Return whether a file changed after the last completed edit. If so, `wait_for_edit` reports it too."""
        # The flag outlasts a change that is reverted, such as a directory that is renamed and renamed back.
        if await self._poll_files() != self._baseline:
            self._is_edit_pending = True
        return self._is_edit_pending

    async def wait_for_edit(self) -> None:
        """Wait until the files have changed and the save is complete, and make that state the baseline."""
        while not await self.has_changed():
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        fingerprints = await self._poll_files()
        for _ in range(_MAX_DEBOUNCE_POLLS):
            await asyncio.sleep(_DEBOUNCE_INTERVAL_SECONDS)
            previous_fingerprints, fingerprints = fingerprints, await self._poll_files()
            if fingerprints == previous_fingerprints and not self._has_emptied_file(fingerprints):
                break
        self._baseline, self._is_edit_pending = fingerprints, False

    async def _poll_files(self) -> FingerprintsByPath:
        return await asyncio.to_thread(compute_fingerprints, self._paths)

    def _has_emptied_file(self, fingerprints: FingerprintsByPath) -> bool:
        """Return whether a file that had content in the baseline is empty or missing in `fingerprints`."""
        return any(
            old_fingerprint.size and not (path in fingerprints and fingerprints[path].size)
            for path, old_fingerprint in self._baseline.items()
        )


class ToolCatalog:
    """The exposed tools and their specs, which `run_refresh_loop` keeps up to date.

    Attributes:
        exposed_tools: Maps each exposed name to the executor's tool name. It is limited to `selected_names`, unless
            that is None.
        change_bus: Publishes `ToolsListChanged` when clients should list the tools again.
    """

    def __init__(self, executor: Executor, selected_names: Sequence[str] | None, watcher: EditWatcher) -> None:
        self.change_bus = InMemorySubscriptionBus()
        self._executor = executor
        self._selected_names = selected_names
        self._watcher = watcher
        # Held during a rescan, when `exposed_tools` and the resolver may reflect a partly saved file.
        self._scan_lock = asyncio.Lock()
        # By exposed name. After an edit, each entry remains until its tool has been described again.
        self._specs: dict[str, ExposedSpec] = {}
        self._all_described = asyncio.Event()
        self._list_deadline = monotonic() + _LIST_TIMEOUT_SECONDS
        self._server_lists = lists = executor._server_lists
        server_names = lists.select_server_names(executor, selected_names) if lists else ()
        # For each MCP server with an exposed tool: its latest update, and the version of the list that `_specs` has.
        self._server_updates: dict[str, asyncio.Task[None] | None] = dict.fromkeys(server_names)
        self._server_versions: dict[str, str] = {}
        self._scan_tools()
        self._log_problems()

    async def list_specs(self) -> list[ExposedSpec]:
        """Return the available specs, once all tools are described or `_list_deadline` has passed."""
        try:
            async with asyncio.timeout(self._list_deadline - monotonic()):
                await self._all_described.wait()
        except TimeoutError:
            log_info("Some tools are still being installed or loaded. Clients will be notified when they are ready.")
        if updates := self._update_idle_servers():
            await asyncio.wait(updates, timeout=_SERVER_LIST_TIMEOUT_SECONDS)
        async with self._scan_lock:
            return [self._specs[name] for name in self.exposed_tools if name in self._specs]

    async def resolve_name(self, name: str) -> str:
        """Return the executor's name for a listed tool, or raise `ToolNotFound`."""
        if name not in self.exposed_tools and self._server_lists:
            server_name = await asyncio.to_thread(self._server_lists.find_server_name, self._executor, name)
            if server_name in self._server_updates:
                await asyncio.wait([self._start_server_update(server_name)])
        async with self._scan_lock:
            return resolve_exposed_name(self._executor, self.exposed_tools, name)

    async def stop_workers_if_edited(self, tool_names: Iterable[str]) -> bool:
        """If an edit is pending, stop the workers of `tool_names`, which failed to load, and return True.

        Such a worker may have imported a partly saved file. A save that restores the content would not replace it.
        """
        if not await self._watcher.has_changed():
            return False
        for tool_name in tool_names:
            with suppress(ToolrunError):
                await asyncio.to_thread(self._executor.remove, tool_name)
        return True

    def get_input_schema(self, name: str) -> dict[str, object] | None:
        """Return the input schema for an exposed name, or None if the tool has not been described."""
        return self._specs[name].input_schema if name in self._specs else None

    async def run_refresh_loop(self) -> None:
        """Describe the tools. After each edit, rescan, notify clients and repeat. Runs until it is cancelled."""
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._watch_files())
            while self._server_updates:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                self._update_idle_servers()

    async def _watch_files(self) -> None:
        while True:
            describe_task = asyncio.create_task(self._describe_all_tools())
            try:
                await self._watcher.wait_for_edit()
            finally:
                describe_task.cancel()
            await asyncio.wait([describe_task])
            self._all_described.clear()
            self._list_deadline = monotonic() + _LIST_TIMEOUT_SECONDS
            async with self._scan_lock:
                await self._rescan_files()
            await self.change_bus.publish(ToolsListChanged())

    def _scan_tools(self) -> None:
        self.exposed_tools = select_exposed_tools(self._executor, self._selected_names)
        source_paths = {tool.name: tool.get_source_path() for tool in self._executor.resolver.list_definitions()}
        # The tools of one file wait for the same install, so they share one of the `_MAX_CONCURRENT_FILES` slots.
        self._tools_by_file: dict[str, dict[str, str]] = {}
        self._tools_by_server: dict[str, dict[str, str]] = {}
        for exposed_name, tool_name in self.exposed_tools.items():
            if self._server_lists and (server_name := self._server_lists.find_server_name(self._executor, tool_name)):
                self._tools_by_server.setdefault(server_name, {})[exposed_name] = tool_name
            else:
                self._tools_by_file.setdefault(source_paths.get(tool_name) or tool_name, {})[exposed_name] = tool_name

    def _log_problems(self) -> None:
        for problem in self._executor.resolver.problems():
            log_warning(f"Skipped: {problem}")

    async def _rescan_files(self) -> None:
        """Scan again, and repeat a scan that lost tools while a file was changing."""
        previous_names = set(self.exposed_tools)
        for remaining_attempts in reversed(range(_MAX_SCAN_ATTEMPTS)):
            await asyncio.to_thread(self._executor.resolver.invalidate)
            await asyncio.to_thread(self._scan_tools)
            await asyncio.to_thread(self._log_problems)
            if (
                not remaining_attempts
                or previous_names <= self.exposed_tools.keys()
                or not await self._watcher.has_changed()
            ):
                return
            await self._watcher.wait_for_edit()

    async def _describe_all_tools(self) -> None:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_FILES)
        coroutines = (self._describe_file_tools(file_tools, semaphore) for file_tools in self._tools_by_file.values())
        server_updates = list(map(self._start_server_update, self._server_updates))
        is_complete = all(await asyncio.gather(*coroutines))
        if server_updates:
            await asyncio.wait(server_updates)
        if is_complete:
            self._all_described.set()

    def _update_idle_servers(self) -> list[asyncio.Task[None]]:
        lists = self._server_lists
        names = [name for name in self._server_updates if lists and lists.is_server_idle(self._executor, name)]
        return list(map(self._start_server_update, names))

    def _start_server_update(self, server_name: str) -> asyncio.Task[None]:
        if (task := self._server_updates[server_name]) is None or task.done():
            task = self._server_updates[server_name] = asyncio.create_task(self._update_server(server_name))
        return task

    async def _update_server(self, server_name: str) -> None:
        """Ask an MCP server for its list. If that has changed, describe its tools and notify the clients."""
        lists, executor = self._server_lists, self._executor
        assert lists
        if error := await _run_in_daemon_thread(lambda: lists.update_list(executor, server_name)):
            log_omitted_server(server_name, error)
        if (version := lists.versions.get(server_name)) in (None, self._server_versions.get(server_name)):
            return
        async with self._scan_lock:
            await asyncio.to_thread(self._scan_tools)
            tools = self._tools_by_server.get(server_name, {})
        specs = await _run_in_daemon_thread(lambda: describe_exposed_tools(executor, tools)) or []
        self._specs = {
            name: spec for name, spec in self._specs.items() if name in self.exposed_tools and name not in tools
        }
        self._specs.update((spec.name, spec) for spec in specs)
        is_first_list = server_name not in self._server_versions
        self._server_versions[server_name] = version or ""
        if not is_first_list or self._all_described.is_set() or monotonic() > self._list_deadline:
            await self.change_bus.publish(ToolsListChanged())

    async def _describe_file_tools(self, file_tools: dict[str, str], semaphore: asyncio.Semaphore) -> bool:
        """Update the specs of `file_tools`. Return False if a pending edit may have caused a failure."""
        async with semaphore:
            specs = await _run_in_daemon_thread(lambda: describe_exposed_tools(self._executor, file_tools)) or []
        self._specs.update((spec.name, spec) for spec in specs)
        failed_names = file_tools.keys() - {spec.name for spec in specs}
        if failed_names and await self.stop_workers_if_edited(file_tools[name] for name in failed_names):
            return False
        removed_specs = [self._specs.pop(name) for name in failed_names & self._specs.keys()]
        if (specs or removed_specs) and monotonic() > self._list_deadline:
            await self.change_bus.publish(ToolsListChanged())
        return True


async def _run_in_daemon_thread[T](function: Callable[[], T]) -> T | None:
    """Return None if `function` raises. With a daemon thread, a tool that hangs cannot prevent the server's exit."""
    results: list[T] = []
    done_future, notify_done = create_wakeup_future()

    def run_function() -> None:
        try:
            results.append(function())
        finally:
            notify_done()

    threading.Thread(target=run_function, daemon=True).start()
    await done_future
    return results[0] if results else None


def compute_fingerprints(paths: Sequence[str]) -> FingerprintsByPath:
    """Fingerprint the files in `paths`, and the source files and manifests in their directory trees.

    For a file in `paths`, the tree is that of its parent directory. Only the first `_MAX_DIRECTORY_ENTRIES` entries of
    the trees are examined.
    """
    directories = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    entry_paths = islice(_walk_breadth_first(directories), _MAX_DIRECTORY_ENTRIES)
    # A package's `code/` directory may contain a binary with any name.
    watched_paths = [
        path for path in entry_paths if path.endswith(_WATCHED_SUFFIXES) or os.path.dirname(path).endswith("/code")
    ]
    fingerprints: FingerprintsByPath = {}
    for path in [*filter(os.path.isfile, paths), *watched_paths]:
        with suppress(OSError):
            stat_result = os.stat(path)
            fingerprints[path] = FileFingerprint(stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns)
    return fingerprints


def _walk_breadth_first(directories: list[str]) -> Iterator[str]:
    pending_directories = deque(dict.fromkeys(directories))
    while pending_directories:
        with suppress(OSError), os.scandir(pending_directories.popleft()) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in ("__pycache__", "node_modules", "site-packages"):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending_directories.append(entry.path)
                yield entry.path
