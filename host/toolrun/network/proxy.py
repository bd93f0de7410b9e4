"""The egress proxy. One thread relays the connections of all workers, and it listens on no port of the host.

For each connection that a tool opens, its reaper sends the proxy a socket and a `ConnectRequest` with the destination:

- `PROXY_ADDRESS`: the connection carries an HTTP proxy request.
- `DNS_ADDRESS`: it carries DNS queries over TCP.
- A synthetic address from `dns`, or a real address: it is relayed to that destination, if the allowlist permits.

A connection to a host that has a secret or an HTTP rule goes to an `Interceptor`. All other TLS stays end to end.
"""

import asyncio
import errno
import os
import resource
import signal
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from typing import TYPE_CHECKING

import msgspec

from toolrun.network import dns
from toolrun.network.connector import ConnectionDeniedError, Connector
from toolrun.network.rejections import format_report
from toolrun.network.request_parser import (
    HEADER_TERMINATOR,
    MAX_HEADER_BYTES,
    parse_proxy_request,
    rewrite_response_head,
)
from toolrun.network.rules import LOCALHOST_ALIASES, HostAllowlist, parse_host
from toolrun.network.worker_secret import WorkerSecret
from toolrun_runtimes.ip_addresses import IPAddress
from toolrun_worker.protocol.control import DNS_ADDRESS, PROXY_ADDRESS, ConnectRequest, ConnectResponse

if TYPE_CHECKING:
    from toolrun.network.interception import Interceptor

MAX_CONNECTIONS_PER_WORKER = 128
_CHUNK_BYTES = 2**18
_CONNECT_TIMEOUT_SECONDS = 30
_REQUEST_TIMEOUT_SECONDS = 30
# Even a non-blocking `connect` is suspended until the upstream connection is open, for at most this long. Otherwise it
# would report success for an unreachable server.
_NONBLOCKING_CONNECT_TIMEOUT_SECONDS = 10
# If the last successful connection was recent and had the same destination, a non-blocking `connect` succeeds after
# this delay instead, because an event loop may be opening many connections to that server.
_EARLY_SUCCESS_DELAY_SECONDS = 0.002
_RECENT_CONNECTION_SECONDS = 2
_decode_connect_request = msgspec.msgpack.Decoder(ConnectRequest).decode

# Keyed by PID, because a forked host does not inherit the thread of its parent.
_threads_by_pid: dict[int, _ProxyThread] = {}
_threads_lock = threading.Lock()


class EgressProxy:
    """The proxy for one worker. Its public methods may be called from any thread.

    `on_denied` is called on the proxy thread with each report (see `rejections`). `reaper_socket` is the end of the
    request channel that the worker's reaper must receive. `patterns` are the entries of `Policy.network`, without the
    hosts of `secrets`.
    """

    def __init__(
        self, patterns: Iterable[str], on_denied: Callable[[str], object], secrets: Sequence[WorkerSecret] = ()
    ) -> None:
        self._allowlist = HostAllowlist(patterns, [host for secret in secrets for host in secret.hosts])
        self.interceptor: Interceptor | None = None
        if self._allowlist.needs_interception:
            # Imported here for start-up time: it imports h11 and cryptography.
            from toolrun.network import interception

            self.interceptor = interception.Interceptor(self._allowlist, secrets, on_denied)
        self._connector = Connector(self._allowlist)
        self._synthetic_addresses = dns.SyntheticAddressTable()
        self._on_denied = on_denied
        self._proxy_thread = _get_proxy_thread()
        self._loop = self._proxy_thread.loop
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_connection: tuple[object, float] = (None, 0)
        self._host_socket, self.reaper_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._registered_sockets: list[socket.socket] = []
        self._loop.call_soon_threadsafe(self._register_socket, self._host_socket, self._receive_connect_request)

    def add_listener(self, listener_fd: int) -> None:
        """Accept connections on a socket bound to `PROXY_ADDRESS` in the sandbox. Used when there is no broker."""
        listener = socket.socket(fileno=listener_fd)
        self._loop.call_soon_threadsafe(self._register_socket, listener, self._accept_connection)

    def close(self) -> None:
        """Stop accepting connections, and reset those that are open."""
        self.reaper_socket.close()
        self._loop.call_soon_threadsafe(self._close_on_loop)

    def _register_socket(self, source: socket.socket, on_readable: Callable[[socket.socket], None]) -> None:
        source.setblocking(False)
        self._registered_sockets.append(source)
        self._loop.add_reader(source, on_readable, source)

    def _close_on_loop(self) -> None:
        for source in self._registered_sockets:
            self._loop.remove_reader(source)
            source.close()
        for task in self._tasks:
            task.cancel()

    def _receive_connect_request(self, host_socket: socket.socket) -> None:
        try:
            packet, fds, _, _ = socket.recv_fds(host_socket, 512, 1)
        except ConnectionError:
            packet = b""
        if not packet:
            self._loop.remove_reader(host_socket)
            return
        connect_request = _decode_connect_request(packet)
        if not fds or not self._start_connection(socket.socket(fileno=fds[0]), connect_request):
            self._send_connect_response(connect_request, errno.EMFILE)

    def _accept_connection(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self._start_connection(listener.accept()[0], ConnectRequest(0, *PROXY_ADDRESS, is_blocking=True))

    def _start_connection(self, client: socket.socket, connect_request: ConnectRequest) -> bool:
        """Start a task that serves `client`. At a connection limit, close `client` and return False."""
        # Each connection uses two file descriptors, and the proxy may use at most half of the host's limit.
        max_total_connections = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        if (
            len(self._tasks) >= MAX_CONNECTIONS_PER_WORKER
            or self._proxy_thread.connection_count >= max_total_connections
        ):
            client.close()
            return False
        client.setblocking(False)
        client.set_inheritable(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        handlers = {PROXY_ADDRESS: self._serve_http, DNS_ADDRESS: self._serve_dns}
        handler = handlers.get((connect_request.address, connect_request.port))
        task = self._loop.create_task(handler(client) if handler else self._serve_tcp(client, connect_request))
        self._tasks.add(task)
        self._proxy_thread.connection_count += 1
        task.add_done_callback(lambda _: self._finish_connection(task, client))
        return True

    def _finish_connection(self, task: asyncio.Task[None], client: socket.socket) -> None:
        self._tasks.discard(task)
        self._proxy_thread.connection_count -= 1
        if task.cancelled() or task.exception():
            # Close with a TCP reset, so that the client does not mistake a truncated stream for a complete one.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()

    def _send_connect_response(self, connect_request: ConnectRequest, error_number: int) -> None:
        with suppress(OSError):
            self._host_socket.send(msgspec.msgpack.encode(ConnectResponse(connect_request.id, error_number)))

    async def _connect_upstream(self, host: IPAddress | str, port: int, timeout_seconds: float) -> socket.socket:
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._connector.open_connection(host, port)
        except ConnectionDeniedError as error:
            self._on_denied(format_report(error.target, error.reason))
            raise

    async def _serve_tcp(self, client: socket.socket, connect_request: ConnectRequest) -> None:
        last_destination, connected_at = self._last_connection
        early_success_timer = None
        if (
            not connect_request.is_blocking
            and last_destination == (connect_request.address, connect_request.port)
            and self._loop.time() < connected_at + _RECENT_CONNECTION_SECONDS
        ):
            early_success_timer = self._loop.call_later(
                _EARLY_SUCCESS_DELAY_SECONDS, self._send_connect_response, connect_request, 0
            )
        try:
            address = parse_host(connect_request.address)
            host = self._synthetic_addresses.names_by_address.get(address, address)
            timeout_seconds = (
                _CONNECT_TIMEOUT_SECONDS if connect_request.is_blocking else _NONBLOCKING_CONNECT_TIMEOUT_SECONDS
            )
            server = await self._connect_upstream(host, connect_request.port, timeout_seconds)
        except Exception as error:
            self._send_connect_response(connect_request, _get_errno(error))
            raise
        finally:
            if early_success_timer:
                early_success_timer.cancel()
        self._last_connection = (connect_request.address, connect_request.port), self._loop.time()
        self._send_connect_response(connect_request, 0)
        # The tool resolves `localhost` to a real address, so it may have meant either.
        names = (host, "localhost") if host in LOCALHOST_ALIASES else (host,)
        with server:
            await self._relay_connection(client, server, names, connect_request.port, b"")

    async def _serve_http(self, client: socket.socket) -> None:
        received = b""
        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
            while HEADER_TERMINATOR not in received:
                chunk = await self._loop.sock_recv(client, MAX_HEADER_BYTES)
                if not chunk or len(received) > MAX_HEADER_BYTES:
                    raise ValueError("the proxy request head is incomplete or too large")
                received += chunk
        head, _, remainder = received.partition(HEADER_TERMINATOR)
        request = parse_proxy_request(head)
        try:
            server = await self._connect_upstream(request.host, request.port, _CONNECT_TIMEOUT_SECONDS)
        except OSError as error:
            # Except after CONNECT, the client would attribute an error status to the server, so reset the connection.
            if request.forwarded_head is not None:
                raise
            status = (
                "403 Not allowed by the sandbox"
                if isinstance(error, ConnectionDeniedError)
                else f"502 {_get_reason_phrase(error)}"
            )
            await self._loop.sock_sendall(
                client, f"HTTP/1.1 {status}\r\nContent-Length: 0".encode() + HEADER_TERMINATOR
            )
            return
        with server:
            if request.forwarded_head is None:
                await self._loop.sock_sendall(client, b"HTTP/1.1 200 OK" + HEADER_TERMINATOR)
            initial_data, is_http = (request.forwarded_head or b"") + remainder, request.forwarded_head is not None
            await self._relay_connection(client, server, (request.host,), request.port, initial_data, is_http)

    async def _serve_dns(self, client: socket.socket) -> None:
        received = b""
        async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
            while chunk := await self._loop.sock_recv(client, 512):
                received += chunk
                # Over TCP, each DNS message has a two-byte length prefix.
                while len(received) >= (message_end := 2 + int.from_bytes(received[:2])):
                    response, received = (
                        dns.build_response(received[2:message_end], self._resolve_name),
                        received[message_end:],
                    )
                    await self._loop.sock_sendall(client, len(response).to_bytes(2) + response)
                await asyncio.sleep(0)

    def _resolve_name(self, name: str) -> IPv4Address | None:
        if name in ("toolrun", os.uname().nodename.lower()) and not self._allowlist.is_host_allowed(name, None):
            name = "localhost"
        if name == "localhost" or self._allowlist.is_host_allowed(name, None):
            return self._synthetic_addresses.allocate_address(name)
        self._on_denied(name)
        return None

    async def _relay_connection(
        self,
        client: socket.socket,
        server: socket.socket,
        names: tuple[IPAddress | str, ...],
        port: int,
        initial_data: bytes,
        is_http: bool = False,
    ) -> None:
        """`server` is connected to `names[0]`, and the other `names` are aliases of that host."""
        if self.interceptor and self._allowlist.is_intercepted(names[0], port):
            await self.interceptor.serve_connection(client, server, names, port, initial_data)
            return
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._copy_stream(client, server, initial_data))
            await self._copy_stream(server, client, await self._read_response_head(server, client) if is_http else b"")

    async def _read_response_head(self, server: socket.socket, client: socket.socket) -> bytes:
        """Forward interim (1xx) responses to `client`, and return the bytes received so far of the final response."""
        received = b""
        while True:
            head, terminator, remainder = received.partition(HEADER_TERMINATOR)
            status = head[9:12]
            if not terminator:
                if len(received) > _CHUNK_BYTES or not (chunk := await self._loop.sock_recv(server, MAX_HEADER_BYTES)):
                    return received
                received += chunk
            elif status == b"101":
                return received
            elif status.startswith(b"1"):
                await self._loop.sock_sendall(client, head + HEADER_TERMINATOR)
                await asyncio.sleep(0)
                received = remainder
            else:
                return rewrite_response_head(head) + remainder

    async def _copy_stream(self, source: socket.socket, sink: socket.socket, data: bytes) -> None:
        while data or (data := await self._loop.sock_recv(source, _CHUNK_BYTES)):
            try:
                await self._loop.sock_sendall(sink, data)
            except ConnectionError:
                # Do not raise: the opposite direction must still deliver what `sink` sent before it closed.
                return
            data = b""
            # Neither call above yields to the event loop while data is available, which would starve other connections.
            await asyncio.sleep(0)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class _ProxyThread:
    """The event loop thread that all `EgressProxy` instances of a process share."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.connection_count = 0
        threading.Thread(target=self._run_loop, name="toolrun-proxy", daemon=True).start()

    def _run_loop(self) -> None:
        # A write to a closed connection must not kill a host program that has restored the default SIGPIPE action.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        self.loop.run_forever()


def _get_proxy_thread() -> _ProxyThread:
    with _threads_lock:
        if os.getpid() not in _threads_by_pid:
            _threads_by_pid[os.getpid()] = _ProxyThread()
        return _threads_by_pid[os.getpid()]


def _get_errno(error: Exception) -> int:
    if isinstance(error, TimeoutError):
        return errno.ETIMEDOUT
    error_number = error.errno if isinstance(error, OSError) and not isinstance(error, socket.gaierror) else None
    return error_number or errno.EHOSTUNREACH


def _get_reason_phrase(error: OSError) -> str:
    return "Name not found" if isinstance(error, socket.gaierror) else os.strerror(_get_errno(error))
