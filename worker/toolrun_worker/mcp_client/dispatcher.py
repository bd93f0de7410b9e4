"""`ToolCallDispatcher`: the SDK's dispatcher, with a shorter path for `tools/call`.

The SDK creates a tracing span, a timeout scope and a memory stream for each request. Those take more than half of the
client's time, and a worker needs none of them. `ClientSession` still builds each request and validates its result.
"""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import Mapping
from typing import Any, cast

import mcp_types as types
from mcp.shared.dispatcher import CallOptions, coerce_request_id
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher

from toolrun_worker.attribution import CallContext, current_call, get_current_call
from toolrun_worker.attribution.progress import send_progress
from toolrun_worker.mcp_client.transport import ServerTransport

# The base class counts from 1. Not every server accepts a string or a 64-bit integer as an ID.
_FIRST_CALL_ID = 2**30


class ToolCallDispatcher(JSONRPCDispatcher[Any]):
    """Matches the responses and the progress reports of calls itself, and leaves all other messages to the SDK."""

    def __init__(self, transport: ServerTransport) -> None:
        super().__init__(cast(Any, transport), cast(Any, transport))
        self._transport = transport
        self._call_ids = itertools.count(_FIRST_CALL_ID)
        self._pending_calls: dict[int, tuple[asyncio.Future[dict[str, Any] | None], CallContext | None]] = {}
        transport.intercept_message = self._intercept_message

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None, **options: Any
    ) -> dict[str, Any]:
        if method != "tools/call" or params is None:
            page = await super().send_raw_request(method, params, opts, **options)
            return _repair_tool_list(page) if method == "tools/list" else page
        call_id, future = next(self._call_ids), asyncio.get_running_loop().create_future()
        params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": call_id}}
        self._pending_calls[call_id] = future, get_current_call()
        try:
            self._transport.write_message({"jsonrpc": "2.0", "id": call_id, "method": method, "params": params})
            response = await future
        except asyncio.CancelledError:
            await self.notify("notifications/cancelled", {"requestId": call_id})
            raise
        finally:
            del self._pending_calls[call_id]
        if response is None:
            raise ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed")
        if response.get("error") is not None:
            raise MCPError.from_error_data(types.ErrorData.model_validate(response["error"]))
        if not isinstance(result := response.get("result"), dict):
            raise MCPError(types.PARSE_ERROR, "its response has no result")
        # Some servers send null for an optional field, such as `isError`.
        return {name: value for name, value in result.items() if value is not None}

    def abort_calls(self) -> None:
        """Make each pending call raise `ConnectionClosedError`."""
        for future, _ in self._pending_calls.values():
            if not future.done():
                future.set_result(None)

    def _intercept_message(self, fields: dict[str, Any]) -> bool:
        """Return whether `fields` is a response or a progress report for a pending call."""
        is_progress = fields.get("method") == "notifications/progress"
        if is_progress and isinstance(params := fields.get("params"), dict):
            call_id = params.get("progressToken")
        else:
            call_id = None if "method" in fields else fields.get("id")
        if isinstance(call_id, str):
            call_id = coerce_request_id(call_id)
        if type(call_id) is not int or call_id not in self._pending_calls:
            return False
        future, call = self._pending_calls[call_id]
        if is_progress:
            token = current_call.set(call)
            send_progress(*map(fields["params"].get, ("progress", "total", "message")))
            current_call.reset(token)
        elif not future.done():
            future.set_result(fields)
        return True


def _repair_tool_list(page: dict[str, Any]) -> dict[str, Any]:
    """Correct two faults of one tool for which the SDK would reject all tools of the server.

    A JavaScript server that truncates a description can leave a lone surrogate, and a tool without parameters often has
    no input schema, or one without a type.
    """
    page = dict(json.loads(json.dumps(page, ensure_ascii=False).encode(errors="replace")))
    for tool in page["tools"] if isinstance(page.get("tools"), list) else ():
        if isinstance(tool, dict) and isinstance(schema := tool.get("inputSchema") or {}, dict):
            tool["inputSchema"] = {"type": "object", **schema}
    return page
