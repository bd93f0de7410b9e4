"""Terminates a connection to a host that has a secret or an HTTP rule, and passes it to an `HTTPRelay`.

The first byte shows whether the client uses TLS. The connection to the server uses TLS if and only if the client does.
"""

import asyncio
import os
import socket
import ssl
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from time import monotonic

from msgspec.structs import replace

from toolrun.network.certificates import get_server_context
from toolrun.network.http_relay import HTTPRelay
from toolrun.network.rejections import RejectionError, format_report
from toolrun.network.request_filter import Destination, RequestFilter
from toolrun.network.request_rules import NOT_HTTP_REASON
from toolrun.network.rules import LOCALHOST_ALIASES, HostAllowlist, format_endpoint, parse_host
from toolrun.network.streams import SocketStream, Stream, TLSStream
from toolrun.network.substitution import PreparedSecret
from toolrun.network.worker_secret import WorkerSecret
from toolrun_runtimes.ip_addresses import IPAddress

HANDSHAKE_TIMEOUT_SECONDS = 10
_TLS_HANDSHAKE_RECORD = b"\x16"
_MAX_DIAGNOSTICS = 16
_UNTRUSTED_CA_REASON = (
    "The client did not accept the certificate of toolrun's proxy, which must decrypt the traffic of a host that has "
    "a secret or a rule. The client must trust the CA bundle that SSL_CERT_FILE names, and must not pin a certificate."
)
_HTTP2_REASON = "The client requires HTTP/2, but a host that has a secret or a rule is reachable only with HTTP/1.1."


class Interceptor:
    """Serves the intercepted connections of one worker. `on_denied` is as for `EgressProxy`.

    Attributes:
        track_handshake: Returns a context manager that spans a client's TLS handshake, up to its first request. It
            yields the function that receives a report in that time instead of `on_denied`.
    """

    def __init__(
        self, allowlist: HostAllowlist, secrets: Sequence[WorkerSecret], on_denied: Callable[[str], object]
    ) -> None:
        self._allowlist = allowlist
        self._secrets = [PreparedSecret(secret) for secret in secrets]
        self._on_denied = on_denied
        self._upstream_context = _get_upstream_context()
        # The time and the report of each recent event that may explain a failed call.
        self._diagnostics: deque[tuple[float, str]] = deque(maxlen=_MAX_DIAGNOSTICS)
        self.track_handshake: Callable[[], AbstractContextManager[Callable[[str], object]]] = lambda: nullcontext(
            on_denied
        )

    def collect_diagnostics(self, since: float) -> list[str]:
        """Return the reports since the monotonic time `since` that may explain why a call failed."""
        return [report for reported_at, report in self._diagnostics.copy() if reported_at >= since]

    def _add_diagnostic(self, destination: Destination, reason: str) -> None:
        self._diagnostics.append((monotonic(), format_report(_format_destination(destination), reason)))

    def _report_rejection(self, destination: Destination, rejection: RejectionError) -> None:
        self._on_denied(rejection.missing_rule or format_report(_format_destination(destination), rejection.reason))

    async def serve_connection(
        self,
        client_socket: socket.socket,
        server_socket: socket.socket,
        names: tuple[IPAddress | str, ...],
        port: int,
        initial_data: bytes,
    ) -> None:
        """Serve a client that is connected to `names[0]`. It may also call that host by the other `names`."""
        destination = _build_destination(server_socket, names, port)
        client_transport, server_transport = SocketStream(client_socket), SocketStream(server_socket)
        client: Stream = client_transport
        server: Stream | RejectionError = server_transport
        try:
            client.unread_data = initial_data or await _read_first_bytes(client_transport, server_socket)
        except RejectionError as rejection:
            self._report_rejection(destination, rejection)
            raise
        if is_encrypted := client.unread_data.startswith(_TLS_HANDSHAKE_RECORD):
            client, server, destination = await self._open_sessions(client_transport, server_transport, destination)
        if not client.unread_data:
            return
        request_filter = RequestFilter(
            destination,
            is_encrypted,
            self._allowlist,
            self._secrets,
            lambda reason: self._add_diagnostic(destination, reason),
        )
        relay = HTTPRelay(
            client, server, request_filter, lambda rejection: self._report_rejection(destination, rejection)
        )
        await relay.relay_messages()

    async def _open_sessions(
        self, client_transport: SocketStream, server_transport: SocketStream, destination: Destination
    ) -> tuple[Stream, Stream | RejectionError, Destination]:
        """Return both TLS sessions, and `destination` with the name that the client uses.

        The client's first bytes are in its `unread_data`, which is empty if it has closed the connection instead.
        """
        client = TLSStream(client_transport, get_server_context(destination.names[0]))
        offers_http2 = b"\x02h2" in client_transport.unread_data
        server_task = None
        try:
            with self._report_handshake_failure(destination):
                destination = replace(destination, names=(await _accept_handshake(client, destination),))
                server_task = asyncio.create_task(self._open_upstream_session(server_transport, destination.names[0]))
                with suppress(OSError):
                    client.unread_data = await client.read()
                # The preface of HTTP/2 starts with `PRI`. A client may also close without sending it.
                if (
                    offers_http2
                    and not client.ssl_object.selected_alpn_protocol()
                    and client.unread_data[:3] in (b"", b"PRI")
                ):
                    raise RejectionError(505, _HTTP2_REASON)
                if not client.unread_data:
                    # A client that pins a certificate often compares it after the handshake.
                    self._add_diagnostic(destination, _UNTRUSTED_CA_REASON)
                    return client, server_transport, destination
            return client, await server_task, destination
        finally:
            if server_task and server_task.cancel():
                await asyncio.wait([server_task])

    @contextmanager
    def _report_handshake_failure(self, destination: Destination) -> Iterator[None]:
        with self.track_handshake() as record_report:
            try:
                yield
            except RejectionError as rejection:
                # If several calls are running, the report belongs to none of them.
                self._add_diagnostic(destination, rejection.reason)
                record_report(format_report(_format_destination(destination), rejection.reason))
                raise

    async def _open_upstream_session(self, transport: SocketStream, name: IPAddress | str) -> Stream | RejectionError:
        server = TLSStream(transport, self._upstream_context, str(name))
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
                await server.complete_handshake()
        except ssl.SSLCertVerificationError as error:
            return RejectionError(
                502,
                f"The server's certificate failed verification: {error.verify_message.rstrip('.')}. "
                "To trust a private CA, set SSL_CERT_FILE in the environment of toolrun.",
            )
        except OSError as error:
            cause = getattr(error, "reason", None) or type(error).__name__
            return RejectionError(502, f"The TLS handshake with the server failed ({cause}).")
        return server


def _build_destination(server_socket: socket.socket, names: tuple[IPAddress | str, ...], port: int) -> Destination:
    host, is_loopback = names[0], False
    if host == "localhost" or (not isinstance(host, str) and host.is_loopback):
        peer_address, peer_port = server_socket.getpeername()[:2]
        peer = parse_host(peer_address)
        # Otherwise the peer is an upstream proxy.
        if is_loopback := peer_port == port and (peer == host or peer in LOCALHOST_ALIASES):
            host = peer
    return Destination(host, port, names, is_loopback)


def _format_destination(destination: Destination) -> str:
    return format_endpoint(destination.names[0], destination.port)


async def _read_first_bytes(client: SocketStream, server_socket: socket.socket) -> bytes:
    """Raise `RejectionError` if the client sends nothing in time, or if the server sends first, as in SSH or SMTP."""
    loop = asyncio.get_running_loop()

    def expire_timeout() -> None:
        loop.remove_reader(server_socket)
        if not timeout.expired():
            timeout.reschedule(loop.time())

    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS) as timeout:
            loop.add_reader(server_socket, expire_timeout)
            try:
                return await client.read()
            finally:
                loop.remove_reader(server_socket)
    except TimeoutError:
        with suppress(BlockingIOError):
            if not server_socket.recv(1):
                return b""
        raise RejectionError(400, NOT_HTTP_REASON) from None


async def _accept_handshake(client: TLSStream, destination: Destination) -> IPAddress | str:
    """Return the server name that `client` uses. Raise `RejectionError` if the handshake fails."""
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            await client.complete_handshake()
    except TimeoutError:
        reason = f"The client did not complete its TLS handshake within {HANDSHAKE_TIMEOUT_SECONDS} s."
        raise RejectionError(408, reason) from None
    except OSError:
        # A client also rejects the certificate if it has asked for another name.
        _select_server_name(client, destination)
        raise RejectionError(400, _UNTRUSTED_CA_REASON) from None
    return _select_server_name(client, destination)


def _select_server_name(client: TLSStream, destination: Destination) -> IPAddress | str:
    """Return the TLS server name that `client` requested. Raise `RejectionError` if it names another host."""
    if (requested_name := getattr(client.ssl_object, "requested_name", None)) is None:
        return destination.names[0]
    with suppress(ValueError):
        if (name := parse_host(requested_name)) in destination.names:
            return name
    raise RejectionError(421, f"The TLS server name {requested_name[:100]!a} differs from the host of the connection.")


def _get_upstream_context() -> ssl.SSLContext:
    """Return a context that verifies servers with the host's trust store, as the environment now configures it."""
    paths = ssl.get_default_verify_paths()
    return _create_upstream_context(
        paths.cafile, paths.capath, os.stat(paths.cafile).st_mtime_ns if paths.cafile else 0
    )


@lru_cache(1)
def _create_upstream_context(*_cache_key: object) -> ssl.SSLContext:
    # `create_default_context` would write session keys to SSLKEYLOGFILE, and reject CAs that curl and Node accept.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    return context
