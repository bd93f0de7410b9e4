"""An `EgressProxy` without a worker, and scripted loopback servers behind it."""

import contextlib
import http.client
import queue
import socket
import ssl
import threading

import pytest

from support.servers import make_certificate
from toolrun.network.certificates import get_ca_certificate_pem
from toolrun.network.proxy import EgressProxy
from toolrun.network.worker_secret import WorkerSecret

VALUE = b"sk-real-0123456789abcdefghijklmnop"
PLACEHOLDER = b"placeholder_ZYXWVUTSRQPONMLKJIHGFE"
OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
TIMEOUT_SECONDS = 30


def read_head(reader):
    lines = []
    while (line := reader.readline()).strip():
        lines.append(line)
    return b"".join(lines)


def encode_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class ScriptedServer:
    """Calls `respond(connection, reader, head)` for each request, and closes the connection if that returns True."""

    def __init__(self, respond, certificate):
        self.heads, self.closed_connections = [], queue.Queue()
        self._respond, self._context = respond, None
        if certificate:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._serve_connection, args=self._listener.accept()[:1], daemon=True).start()

    def _serve_connection(self, connection):
        with contextlib.suppress(OSError), connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = self._context.wrap_socket(connection, server_side=True) if self._context else connection
            with stream, stream.makefile("rb") as reader:
                while head := read_head(reader):
                    self.heads.append(head)
                    if self._respond(stream, reader, head):
                        break
        self.closed_connections.put(None)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)


class Client:
    """One connection through the proxy."""

    def __init__(self, connection, authority):
        self.socket, self.authority = connection, authority.encode()

    def send_head(self, request_line=b"GET /", *headers):
        lines = [request_line + b" HTTP/1.1", *headers]
        if not any(header.startswith(b"Host:") for header in headers):
            lines.append(b"Host: " + self.authority)
        self.socket.sendall(b"\r\n".join(lines) + b"\r\n\r\n")

    def receive_head(self, method="GET"):
        response = http.client.HTTPResponse(self.socket, method=method)
        response.begin()
        return response

    def fetch(self, request_line=b"GET /", *headers):
        """Return the response, with its content in the attribute `body`."""
        self.send_head(request_line, *headers)
        response = self.receive_head(request_line.split()[0].decode())
        response.body = response.read()
        return response

    def read_until_closed(self):
        with self.socket.makefile("rb") as reader:
            return reader.read()


class ProxyHarness:
    """Starts servers, a proxy and clients, and closes them after the test. `{port}` in a grant is the last server's."""

    def __init__(self, certificate, cleanup):
        self.certificate, self.cleanup, self.reports = certificate, cleanup, []

    def start_server(self, respond=OK_RESPONSE, uses_tls=True, certificate=None):
        respond_to_request = respond if callable(respond) else lambda connection, *_: connection.sendall(respond)
        self.server = ScriptedServer(respond_to_request, (certificate or self.certificate) if uses_tls else None)
        self.cleanup.callback(self.server.close)
        return self.server

    def start_proxy(self, network=(), hosts=("localhost:{port}",), other_secrets=(), **secret_fields):
        network, hosts = ([item.format(port=self.server.port) for item in items] for items in (network, hosts))
        fields = {"value": VALUE.decode(), "placeholder": PLACEHOLDER.decode(), "headers": ("Authorization",)}
        secrets = [WorkerSecret(name="API_KEY", hosts=tuple(hosts), **fields | secret_fields)] if hosts else []
        self.proxy = EgressProxy(network, self.reports.append, [*secrets, *other_secrets])
        self.cleanup.callback(self.proxy.close)
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.proxy_address = listener.getsockname()
        self.proxy.add_listener(listener.detach())

    def open_tunnel(self, host="localhost", port=None):
        """Return a client without TLS. Raise `PermissionError` if the proxy denies the CONNECT request."""
        authority = f"{host}:{port or self.server.port}"
        connection = self.cleanup.enter_context(socket.create_connection(self.proxy_address, TIMEOUT_SECONDS))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(f"CONNECT {authority} HTTP/1.1\r\n\r\n".encode())
        with connection.makefile("rb", buffering=0) as reader:
            if b" 200 " not in read_head(reader):
                raise PermissionError(authority)
        return Client(connection, authority)

    def connect(self, host="localhost", port=None, context=None, server_name=None):
        """Return a TLS client that by default trusts only the proxy's CA, and verifies strictly."""
        client = self.open_tunnel(host, port)
        context = context or create_client_context()
        client.socket = self.cleanup.enter_context(
            context.wrap_socket(client.socket, server_hostname=server_name or host)
        )
        return client

    def connect_to_new_server(self, respond=OK_RESPONSE, **proxy_options):
        self.start_server(respond)
        self.start_proxy(**proxy_options)
        return self.connect()


def create_client_context():
    context = ssl.create_default_context(cadata=get_ca_certificate_pem().decode())
    assert context.verify_flags & ssl.VERIFY_X509_STRICT
    return context


@pytest.fixture(scope="session")
def server_certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("certificate") / "server.pem"
    return make_certificate(path, "localhost,DNS:api.test,DNS:other.test")


@pytest.fixture
def harness(server_certificate, monkeypatch):
    """The host trusts the servers, has no upstream proxy, and resolves every name under `.test` to 127.0.0.1."""
    getaddrinfo = socket.getaddrinfo

    def resolve_test_names(host, *args, **kwargs):
        return getaddrinfo("127.0.0.1" if host.endswith(".test") else host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_test_names)
    monkeypatch.setenv("SSL_CERT_FILE", str(server_certificate))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with contextlib.ExitStack() as cleanup:
        yield ProxyHarness(server_certificate, cleanup)
