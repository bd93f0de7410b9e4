"""`ServerConnection`: the session with one MCP server.

The worker exits when the server does, with the same status. The host therefore reports the crash and the lost state as
it does for any tool. The session declares no capability, so the SDK refuses sampling, elicitation and roots.
"""

from __future__ import annotations

import asyncio
import hashlib
import re
import sys
from contextlib import suppress
from typing import Any

import mcp_types as types
from mcp.client.session import ClientSession
from mcp.client.subscriptions import listen
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from toolrun_worker.attribution import current_call
from toolrun_worker.cleanup import propagate_exit
from toolrun_worker.denial_tracking import dns
from toolrun_worker.errors import ErrorResult, InvalidArgumentsError, LimitExceededError, ServerStartError, WorkerError
from toolrun_worker.mcp_client.dispatcher import ToolCallDispatcher
from toolrun_worker.mcp_client.transport import ServerTransport
from toolrun_worker.protocol.load_specs import McpServerSpec
from toolrun_worker.protocol.mcp_servers import MAX_NAME_LENGTH, MAX_TOOL_COUNT, NAME_SEPARATOR
from toolrun_worker.subprocesses import SpawnError

# A shorter message is parsed even if it exceeds `Policy.output`, so that only its own call fails.
_MIN_LINE_LIMIT_BYTES = 2**24
_MAX_CALL_ROUNDS = 10
# The time in which the calls that have a result or an error send it, before the worker exits.
_RESPONSE_DELAY_SECONDS = 0.05
_HASH_LENGTH = 8
_MAX_ERROR_LENGTH = 300


class ServerConnection:
    """Starts the server of `spec`, and keeps its tool list.

    Attributes:
        tools: The server's tools by their full names.
        version: A hash of `tools`.
        instructions: The server's description of itself.
        is_change_announced: Whether the server has reported that `tools` is outdated.
    """

    def __init__(self, spec: McpServerSpec, max_output_bytes: int) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.version = self.instructions = ""
        self._spec = spec
        self._max_line_bytes = max(2 * max_output_bytes, _MIN_LINE_LIMIT_BYTES)
        self.is_change_announced = self._has_call_ended = self._is_stopping = False
        self._pending_call_count = 0
        self._list_lock = asyncio.Lock()

    async def start_server(self) -> None:
        """Return once the server has listed its tools. Raise `WorkerError` if it does not."""
        started_future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._session_task = asyncio.create_task(self._run_session(started_future))
        await asyncio.wait([started_future, self._session_task], return_when=asyncio.FIRST_COMPLETED)
        if not started_future.done():
            self._session_task.result()

    async def refresh_tools(self, force: bool = False) -> None:
        """List the tools again if they may have changed. Not every server announces a change that a call makes."""
        async with self._list_lock:
            if force or self.is_change_announced or (self._has_call_ended and not self._pending_call_count):
                try:
                    await self._fetch_tools()
                except (MCPError, ValidationError) as error:
                    raise await self._convert_error(error) from None

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Call the tool that the server knows as `name`."""
        request_state = None
        if self._transport.closed_event.is_set():
            await _wait_for_worker_exit()
        self._pending_call_count += 1
        try:
            for _ in range(_MAX_CALL_ROUNDS):
                result = await self._session.call_tool(
                    name, arguments, request_state=request_state, allow_input_required=True
                )
                if isinstance(result, types.CallToolResult):
                    return result
                if methods := sorted({request.method for request in (result.input_requests or {}).values()}):
                    raise ErrorResult(f"the MCP server needs {', '.join(methods)}, which toolrun does not provide.")
                request_state = result.request_state
            raise ErrorResult(f"the MCP server had no result after {_MAX_CALL_ROUNDS} requests.")
        except (MCPError, ValidationError) as error:
            raise await self._convert_error(error) from None
        except asyncio.CancelledError:
            # A server that does not respond keeps this call pending beyond its grace period, so the host kills it.
            if not self._is_stopping:
                with suppress(MCPError, ValidationError):
                    await self._session.send_ping()
            raise
        finally:
            self._pending_call_count -= 1
            self._has_call_ended = True

    async def _run_session(self, started_future: asyncio.Future[None]) -> None:
        # The output of the server belongs to whichever call is running, and not to the start request.
        current_call.set(None)
        for fd, handle_query in dns.query_handlers.items():
            asyncio.get_running_loop().add_reader(fd, handle_query)
        spec = self._spec
        try:
            self._transport = transport = ServerTransport(spec.argv, spec.env, spec.cwd, self._max_line_bytes)
        except SpawnError as error:
            raise ServerStartError(f"the MCP server cannot be started: {error.filename}: {error.strerror}.") from None
        failure = ""
        try:
            dispatcher = ToolCallDispatcher(transport)
            session = ClientSession(
                dispatcher=dispatcher, message_handler=self._handle_message, validate_tool_results=False
            )
            async with session as self._session:
                if not (failure := await self._initialize_session()):
                    started_future.set_result(None)
                    subscription_task = asyncio.create_task(self._subscribe_to_changes())
                    await transport.closed_event.wait()
                    subscription_task.cancel()
                    dispatcher.abort_calls()
        finally:
            self._is_stopping = True
            has_closed = transport.closed_event.is_set()
            exit_code = await transport.stop_server()
        if not failure:
            await asyncio.sleep(_RESPONSE_DELAY_SECONDS)
            propagate_exit(exit_code)
        if transport.flood_description:
            raise LimitExceededError("output", transport.flood_description)
        if has_closed:
            failure = f"exited with code {exit_code}" if exit_code >= 0 else f"was terminated by signal {-exit_code}"
            failure += " before it had listed its tools."
        raise ServerStartError(f"the MCP server {failure}")

    async def _initialize_session(self) -> str:
        """Return an empty string, or a predicate that describes the server's failure."""
        timeout_seconds = self._spec.start_timeout_seconds
        try:
            await asyncio.wait_for(self._negotiate_and_list(), timeout_seconds)
        except asyncio.TimeoutError:
            return f"did not list its tools within {timeout_seconds:g} s. If it needs longer, increase `timeout`."
        except (MCPError, ValidationError, RuntimeError, WorkerError) as error:
            return f"did not list its tools: {_format_error(error)}"
        return ""

    async def _negotiate_and_list(self) -> None:
        # The SDK's own order is the reverse. Some older servers exit on `server/discover`, or never answer it.
        try:
            await self._session.initialize()
        except ConnectionClosedError:
            raise
        except MCPError as handshake_error:
            try:
                await self._session.discover()
            except MCPError:
                raise handshake_error from None
        self.instructions = self._session.instructions or ""
        await self._fetch_tools()

    async def _subscribe_to_changes(self) -> None:
        """From revision 2026-07-28, a server announces a change only to a subscriber."""
        if self._session.discover_result:
            with suppress(Exception):
                async with listen(self._session, tools_list_changed=True) as subscription:
                    async for _ in subscription:
                        self.is_change_announced = True

    async def _handle_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.is_change_announced = True
        elif isinstance(message, types.LoggingMessageNotification):
            sys.stderr.write(f"{message.params.level}: {message.params.data}\n")

    async def _fetch_tools(self) -> None:
        self.is_change_announced = self._has_call_ended = False
        tools: list[types.Tool] = []
        params = None
        for _ in range(MAX_TOOL_COUNT):
            try:
                page = await self._session.list_tools(params=params)
            except MCPError as error:
                # The server has only resources or prompts.
                if error.code != types.METHOD_NOT_FOUND:
                    raise
                page = types.ListToolsResult(tools=[])
            tools += page.tools
            if not page.next_cursor or len(tools) > MAX_TOOL_COUNT:
                break
            params = types.PaginatedRequestParams(cursor=page.next_cursor)
        if page.next_cursor or len(tools) > MAX_TOOL_COUNT:
            raise ErrorResult(f"its tool list exceeds the limit of {MAX_TOOL_COUNT:,} tools or pages.")
        self.tools = _assign_full_names(self._spec.name, tools)
        self.version = hashlib.sha256("".join(tool.model_dump_json() for tool in tools).encode()).hexdigest()

    async def _convert_error(self, error: Exception) -> WorkerError:
        if self._transport.flood_description:
            return LimitExceededError("output", self._transport.flood_description, is_fatal=True)
        if isinstance(error, ConnectionClosedError):
            await _wait_for_worker_exit()
        if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
            return InvalidArgumentsError(error.message)
        return ErrorResult(_format_error(error))


def _assign_full_names(server_name: str, tools: list[types.Tool]) -> dict[str, types.Tool]:
    """Return `tools` by names that every model API accepts. A name that is too long or not unique ends with a hash."""
    prefix, original_names = server_name + NAME_SEPARATOR, {tool.name for tool in tools}
    tools_by_name: dict[str, types.Tool] = {}
    for tool in tools:
        name = re.sub("[^A-Za-z0-9_-]", "_", tool.name)
        is_taken = name != tool.name and (name in original_names or prefix + name in tools_by_name)
        name = prefix + name
        if is_taken or name == prefix or len(name) > MAX_NAME_LENGTH:
            digest = hashlib.sha256(tool.name.encode()).hexdigest()[:_HASH_LENGTH]
            name = f"{name[: MAX_NAME_LENGTH - _HASH_LENGTH - 1]}_{digest}"
        tools_by_name.setdefault(name, tool)
    return tools_by_name


def _format_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        details = error.errors(include_input=False)[0]
        location = ".".join(map(str, details["loc"]))
        return f"its response is not valid MCP ({location:.{_MAX_ERROR_LENGTH}}: {details['msg']})."
    return f"{error.message} (MCP error {error.code})" if isinstance(error, MCPError) else str(error)


async def _wait_for_worker_exit() -> None:
    """Send no response, so that the host reports the exit that `_run_session` is about to cause."""
    await asyncio.Future()
