"""Relays the HTTP/1.1 messages of one intercepted connection. h11 parses each message and writes it again.

    tool --> `_forward_requests`  --> `RequestFilter`  --> server
    tool <-- `ResponseFilter` <-- `_forward_responses` <-- server

The two directions are separate tasks, so a response can start before its request has ended. A connection of the tool
has exactly one connection to the server, and they end together. The next request waits for the previous response.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from toolrun.network.rejections import RejectionError
from toolrun.network.request_filter import RequestFilter
from toolrun.network.request_parser import MAX_HEADER_BYTES
from toolrun.network.request_rules import NOT_HTTP_REASON, OVERSIZED_HEAD_REASON, ROUTING_HEADERS
from toolrun.network.response_filter import ResponseFilter
from toolrun.network.streams import Stream

# Closing a socket that has unread data resets the connection, and the tool could lose the response. The proxy therefore
# reads until the tool closes, for at most these times.
_LINGER_SECONDS = 2
_UPLOAD_LINGER_SECONDS = 30
_EVENTS_PER_YIELD = 256
# Matches if the first bytes of a head can start a request. h11 would wait for the end of the head.
_REQUEST_START_PATTERN = re.compile(rb"[!-~]+(?: [^\n]*)?\Z|[^\n]* HTTP/\d\.\d\r?\n")


class HTTPRelay:
    """`server` is a `RejectionError` if there is no secure connection to it. `on_rejected` receives each rejection."""

    def __init__(
        self,
        client: Stream,
        server: Stream | RejectionError,
        request_filter: RequestFilter,
        on_rejected: Callable[[RejectionError], object],
    ) -> None:
        self._client, self._server = client, server
        self._request_filter = request_filter
        self._on_rejected = on_rejected
        self._client_http = h11.Connection(h11.SERVER, MAX_HEADER_BYTES)
        self._server_http = h11.Connection(h11.CLIENT, MAX_HEADER_BYTES)
        # Set from when a request is forwarded until its response has ended.
        self._response_filter: ResponseFilter | None = None
        self._response_ended = asyncio.Event()
        self._is_server_writable = True

    async def relay_messages(self) -> None:
        """Return when either side has ended the connection. Raise if the tool's connection must be reset."""
        tasks = [request_task := asyncio.create_task(self._forward_requests())]
        if not isinstance(self._server, RejectionError):
            tasks.append(asyncio.create_task(self._forward_responses(self._server)))
        try:
            done_tasks, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done_tasks:
                task.result()
            if not request_task.done() and self._client_http.their_state is h11.SEND_BODY:
                await self._client.write_eof()
                await asyncio.wait([request_task], timeout=_UPLOAD_LINGER_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            # The tasks must unregister their sockets before the caller closes those.
            await asyncio.gather(*tasks, return_exceptions=True)
        is_uploading = self._client_http.their_state is h11.SEND_BODY
        await self._client.write_eof()
        with suppress(OSError):
            async with asyncio.timeout(_UPLOAD_LINGER_SECONDS if is_uploading else _LINGER_SECONDS):
                while await self._client.read():
                    pass

    async def _forward_requests(self) -> None:
        while True:
            request = None
            try:
                if (request := await self._receive_request()) is None:
                    return
                forwarded_request, response_filter = self._request_filter.filter_request(request)
                if isinstance(self._server, RejectionError):
                    raise self._server
            except RejectionError as rejection:
                # The connection stays usable only if the rejected request has no body.
                is_complete = request is not None and rejection.status_code == 403 and self._receive_end_of_request()
                await self._send_rejection(rejection, request is not None and request.method == b"HEAD", is_complete)
                await asyncio.sleep(0)
            else:
                self._response_filter = response_filter
                self._response_ended.clear()
                await self._forward_request(self._server, forwarded_request)
                if not await self._wait_for_response(self._server):
                    return
                self._server_http.start_next_cycle()
            if self._client_http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            self._client_http.start_next_cycle()

    async def _receive_request(self) -> h11.Request | None:
        """Return the next head, or None if the tool has closed the connection."""
        is_first_read = not self._client_http.trailing_data[0]
        try:
            while (event := self._client_http.next_event()) is h11.NEED_DATA:
                data = await self._client.read()
                if not data:
                    return None
                if is_first_read and not _REQUEST_START_PATTERN.match(data):
                    raise RejectionError(400, NOT_HTTP_REASON)
                is_first_read = False
                self._client_http.receive_data(data)
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise RejectionError(431, OVERSIZED_HEAD_REASON) from None
            raise RejectionError(400, f"The request is not valid HTTP/1.1: {str(error)[:100]}.") from None
        return event if isinstance(event, h11.Request) else None

    def _receive_end_of_request(self) -> bool:
        with suppress(h11.RemoteProtocolError):
            return isinstance(self._client_http.next_event(), h11.EndOfMessage)
        return False

    async def _forward_request(self, server: Stream, request: h11.Request) -> None:
        output = [self._server_http.send(request)]
        while True:
            event = self._client_http.next_event()
            if isinstance(event, h11.Data):
                output.append(self._server_http.send(event))
                if len(output) < _EVENTS_PER_YIELD:
                    continue
                await asyncio.sleep(0)
            elif isinstance(event, h11.EndOfMessage):
                trailers = [item for item in event.headers if item[0].replace(b"_", b"-") not in ROUTING_HEADERS]
                output.append(self._server_http.send(h11.EndOfMessage(headers=trailers) if event.headers else event))
            if self._is_server_writable:
                try:
                    await server.write(b"".join(output))
                except OSError:
                    # The server may have sent a response before it closed. The rest of the body is discarded.
                    self._is_server_writable = False
            output.clear()
            if event is h11.NEED_DATA:
                self._client_http.receive_data(await self._client.read())
            elif not isinstance(event, h11.Data):
                return

    async def _wait_for_response(self, server: Stream) -> bool:
        """Pass a half-close on to the server meanwhile. Return whether another request can follow."""
        if not self._client_http.trailing_data[0] and (self._response_filter or self._is_reusable()):
            if data := await self._client.read():
                self._client_http.receive_data(data)
            else:
                await server.write_eof()
                await self._response_ended.wait()
                return False
        await self._response_ended.wait()
        return self._is_reusable()

    def _is_reusable(self) -> bool:
        return (
            self._client_http.our_state is h11.DONE
            and self._server_http.their_state is h11.DONE
            and not self._server_http.trailing_data[0]
        )

    async def _forward_responses(self, server: Stream) -> None:
        while True:
            try:
                data = await server.read()
            except OSError:
                return
            # Between responses, a server sends only the end of the stream, or an error such as 408 before it.
            if not data or not (response_filter := self._response_filter):
                return
            self._server_http.receive_data(data)
            try:
                await self._forward_response(server, response_filter)
            except RejectionError as rejection:
                await self._abort_response(rejection)
                return
            except h11.ProtocolError:
                # The message of this error can quote a secret.
                await self._abort_response(RejectionError(502, "The response is truncated or not valid HTTP/1.1."))
                return
            self._response_filter = None
            self._response_ended.set()
            if not self._is_reusable():
                return

    async def _forward_response(self, server: Stream, response_filter: ResponseFilter) -> None:
        """Send the tool everything that one read has produced in one write, and never wait for more."""
        head, chunks = b"", []
        while True:
            event = self._server_http.next_event()
            if isinstance(event, h11.Response):
                head = self._client_http.send(response_filter.filter_head(event))
            elif isinstance(event, h11.InformationalResponse):
                if self._client_http.their_http_version != b"1.0":
                    await self._client.write(self._client_http.send(response_filter.filter_interim_head(event)))
                await asyncio.sleep(0)
            elif isinstance(event, h11.Data):
                chunks.append(event.data)
                if len(chunks) % _EVENTS_PER_YIELD == 0:
                    await asyncio.sleep(0)
            else:
                output, is_final = head, isinstance(event, h11.EndOfMessage)
                pieces = response_filter.filter_body(b"".join(chunks), is_final) if chunks or is_final else ()
                head, chunks = b"", []
                for index, piece in enumerate(pieces):
                    if index:
                        await self._client.write(output)
                        await asyncio.sleep(0)
                        output = b""
                    if piece:
                        output += self._client_http.send(h11.Data(data=piece))
                if isinstance(event, h11.EndOfMessage):
                    return await self._client.write(output + self._encode_end_of_response(event, response_filter))
                await self._client.write(output)
                self._server_http.receive_data(await server.read())

    def _encode_end_of_response(self, event: h11.EndOfMessage, response_filter: ResponseFilter) -> bytes:
        if event.headers:
            has_trailers = self._client_http.their_http_version != b"1.0" and response_filter.allows_trailers
            trailers = response_filter.filter_headers(event.headers.raw_items()) if has_trailers else []
            event = h11.EndOfMessage(headers=trailers)
        return self._client_http.send(event)

    async def _abort_response(self, rejection: RejectionError) -> None:
        if self._client_http.our_state is h11.SEND_RESPONSE:
            await self._send_rejection(rejection, is_head=False, keeps_connection=False)
            return
        self._on_rejected(rejection)
        # The framing shows an HTTP/1.1 client that the body is incomplete. For HTTP/1.0, only a reset can.
        if self._client_http.their_http_version == b"1.0":
            raise ConnectionAbortedError("the response is incomplete")

    async def _send_rejection(self, rejection: RejectionError, is_head: bool, keeps_connection: bool) -> None:
        # Reported first, so that the report arrives while the call that made the request is still pending.
        self._on_rejected(rejection)
        body = f"toolrun: {rejection.reason}\n".encode()
        headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        if not keeps_connection:
            headers.append(("Connection", "close"))
        status = HTTPStatus(rejection.status_code)
        output = self._client_http.send(h11.Response(status_code=status, headers=headers, reason=status.phrase))
        # h11 rejects a body in the response to a HEAD request.
        with suppress(h11.LocalProtocolError):
            output += b"" if is_head else self._client_http.send(h11.Data(data=body))
            output += self._client_http.send(h11.EndOfMessage())
        await self._client.write(output)
