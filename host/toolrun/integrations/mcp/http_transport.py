"""The streamable HTTP transport, on a loopback address.

The SDK validates the `Host` and `Origin` headers. This module validates the bearer token.
"""

import asyncio
import socket
from contextlib import nullcontext
from hmac import compare_digest

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from toolrun.integrations.mcp.server import REQUEST_ENDED_KEY, ToolServer


async def serve_http(server: ToolServer, listener: socket.socket, token: str | None) -> None:
    """Serve MCP on the listening socket `listener`. Requests must have the bearer token `token`, unless it is None."""
    # asyncio sets `TCP_NODELAY` only on sockets that it created. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    # If `host` is a loopback address, the SDK accepts only loopback addresses in `Host` and `Origin`.
    app = _add_middleware(server.streamable_http_app(host=listener.getsockname()[0]), token)
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none")
    await _ServerWithoutSignalHandlers(config).serve([listener])


class _ServerWithoutSignalHandlers(uvicorn.Server):
    """Installs no signal handlers, because uvicorn's graceful shutdown would wait for streams that never close."""

    capture_signals = staticmethod(nullcontext)  # type: ignore[assignment]


def _add_middleware(app: ASGIApp, token: str | None) -> ASGIApp:
    """Wrap `app` to authenticate each request, and to add `REQUEST_ENDED_KEY` to its scope."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and token is not None and not _has_bearer_token(Headers(scope=scope), token):
            message = "Send the header `Authorization: Bearer TOKEN`, where TOKEN is the token of `toolrun serve`."
            return await PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        # For older protocol revisions, the SDK does not cancel a call when the client disconnects, although the
        # response is lost. The server cancels the call when this future completes.
        request_ended = scope[REQUEST_ENDED_KEY] = asyncio.get_running_loop().create_future()
        try:
            return await app(scope, receive, send)
        finally:
            request_ended.set_result(None)

    return handle_request


def _has_bearer_token(headers: Headers, token: str) -> bool:
    scheme, _, request_token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and compare_digest(request_token.strip().encode(), token.encode())
