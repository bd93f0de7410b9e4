"""`ServerToolLists`: asks the MCP servers of one executor for their current tools.

A request for a list goes to the server's worker like any other, but is not a call: it passes no hook, and leaves the
report of a lost state to the next call.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from toolrun.errors import ToolrunError, WorkerCrashed
from toolrun.mcp_servers.source import SERVER_SUFFIX, McpSource
from toolrun_runtimes.formatting import log_warning, log_warning_once
from toolrun_worker.protocol.mcp_servers import LIST_COMMAND, NAME_SEPARATOR, ToolList
from toolrun_worker.protocol.messages import CommandRequest

if TYPE_CHECKING:
    from toolrun.executor import Executor

_MAX_CONCURRENT_STARTS = 16
# An agent asks for the tools in every turn, so a server that took this long to fail is not asked again at once.
_SLOW_FAILURE_SECONDS = 10
_RETRY_DELAY_SECONDS = 300


class ServerToolLists:
    """The tool lists that the servers of `source` have sent to one executor. Thread-safe.

    Attributes:
        versions: The version of the latest list of each server that has sent one.
    """

    def __init__(self, source: McpSource) -> None:
        self.source = source
        self.versions: dict[str, str] = {}
        self._locks = {name: threading.Lock() for name in source.servers}
        # For each server: when it may be asked again, and its error.
        self._slow_failures: dict[str, tuple[float, ToolrunError]] = {}

    def list_names(self, executor: Executor) -> list[str]:
        """Return the tools in the latest lists, except those that another source shadows."""
        names = [
            name
            for server in self.source.servers.values()
            if server.name in self.versions
            for name in server.tool_names[1:]
        ]
        return [name for name in names if self.find_server_name(executor, name)]

    def expand_server_names(self, executor: Executor, names: list[str]) -> list[str]:
        """Return `names`, with the name of each server replaced by those of its items of `list_names`."""
        expanded_names = []
        for name in names:
            server_name = self.find_server_name(executor, name)
            if server_name and name in (server_name, server_name + SERVER_SUFFIX):
                prefix = server_name + NAME_SEPARATOR
                expanded_names += [tool_name for tool_name in self.list_names(executor) if tool_name.startswith(prefix)]
            else:
                expanded_names.append(name)
        return list(dict.fromkeys(expanded_names))

    def find_server_name(self, executor: Executor, tool_name: object) -> str | None:
        """Return the server to which the unvalidated `tool_name` resolves, if any."""
        if not isinstance(tool_name, str) or tool_name.partition(NAME_SEPARATOR)[0] not in self.source.servers:
            return None
        try:
            return executor.resolver.find_tool(tool_name).server_name
        except ToolrunError:
            return None

    def select_server_names(self, executor: Executor, tool_names: Iterable[object] | None) -> list[str]:
        """Return the servers of `tool_names`, or all servers if that is None."""
        if tool_names is None:
            return list(self.source.servers)
        return list(filter(None, dict.fromkeys(self.find_server_name(executor, name) for name in tool_names)))

    def update_lists(self, executor: Executor, tool_names: Iterable[object] | None) -> dict[str, ToolrunError]:
        """Ask the servers of `tool_names`, or else all, in parallel. Return the error of each one that has no list."""
        for problem in self.source.list_problems() if tool_names is None else ():
            log_warning_once(f"Skipped: {problem}")
        server_names = self.select_server_names(executor, tool_names)
        if len(server_names) <= 1:
            errors = [self.update_list(executor, name) for name in server_names]
        else:
            thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_STARTS)
            try:
                errors = list(thread_pool.map(lambda name: self.update_list(executor, name), server_names))
            finally:
                # After a `KeyboardInterrupt`, closing the executor ends the starts.
                thread_pool.shutdown(wait=False, cancel_futures=True)
        return {name: error for name, error in zip(server_names, errors, strict=True) if error}

    def update_list(self, executor: Executor, server_name: str) -> ToolrunError | None:
        """Ask one server, and start it if necessary. Return its error, unless an earlier list remains usable."""
        with self._locks[server_name]:
            retry_at, error = self._slow_failures.get(server_name, (0, None))
            if (started_at := monotonic()) >= retry_at:
                try:
                    self._fetch_list(executor, server_name)
                    return None
                except ToolrunError as failure:
                    error = failure
                if monotonic() - started_at >= _SLOW_FAILURE_SECONDS:
                    self._slow_failures[server_name] = monotonic() + _RETRY_DELAY_SECONDS, error
            return None if server_name in self.versions else error

    def is_server_idle(self, executor: Executor, server_name: str) -> bool:
        """Return whether the server is running and has no call, so that `update_list` neither starts nor delays it."""
        handle = executor._get_router().handles.get(server_name + SERVER_SUFFIX)
        return bool(handle and handle.pool.is_running and not handle.pool.is_busy)

    def _fetch_list(self, executor: Executor, server_name: str) -> None:
        server, version = self.source.servers[server_name], self.versions.get(server_name)
        handle = executor._get_tool_handle(server_name + SERVER_SUFFIX)
        if version and not handle.pool.is_running:
            # The next call starts the server again. Until then, its tools are known.
            return
        arguments = {"command": LIST_COMMAND, "data": version}
        try:
            call = handle.send_request(CommandRequest, arguments)
        except ToolrunError as error:
            if version or not error.state_lost:
                handle.pool.requeue_state_loss(error)
                raise
            # The server has exited since a call, and this executor has no list yet.
            log_warning(str(error))
            call = handle.send_request(CommandRequest, arguments)
        try:
            tool_list = msgspec.convert(call.value, ToolList)
        except msgspec.ValidationError:
            raise WorkerCrashed(
                f"The worker of `{server_name}` sent a malformed tool list.", tool=server_name
            ) from None
        if tool_list.summaries is not None:
            server.record_tool_summaries(call.redactor.redact_value(tool_list.summaries))
            executor._discard_descriptions(server_name + NAME_SEPARATOR)
            self.versions[server_name] = tool_list.version
