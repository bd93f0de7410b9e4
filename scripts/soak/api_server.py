"""A loopback HTTPS server that echoes the secret of each request, for `POST /CLIENT/ENCODING/FAULT`."""

import gzip
import socket
import ssl
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .caller import SECRET_PREFIX

ENCODINGS = ("identity", "chunked", "gzip")
SERVER_FAULTS = ("drop_connection", "reset_connection", "truncate_body", "junk_response")


def build_secret_value(client_name: str) -> str:
    return f"{SECRET_PREFIX}{client_name}-7f3a9c51e2b84d06"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # The client may be killed at any time.
        with suppress(OSError):
            super().handle()

    def do_POST(self) -> None:
        _, client_name, encoding, fault = self.path.split("/")
        token, key = self.rfile.read(int(self.headers["Content-Length"])).decode(), self.headers["Authorization"]
        self.close_connection |= fault in SERVER_FAULTS
        if fault == "reset_connection":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "junk_response":
            self.wfile.write(f"{key} is not HTTP\r\n\r\n".encode())
        elif fault in ("hang", "cancel"):
            self.rfile.read()
        elif fault != "drop_connection":
            status = "authorized" if key == build_secret_value(client_name) else "unauthorized"
            head, body = _encode_response(f"{token} {key} {status}".encode(), encoding, len(token) + 8)
            self.wfile.write(f"HTTP/1.1 200 OK\r\nX-Echo: {key}\r\n{head}\r\n\r\n".encode())
            self.wfile.write(body[:-8] if fault == "truncate_body" else body)

    def log_message(self, *_: object) -> None:
        pass


def _encode_response(content: bytes, encoding: str, split_index: int) -> tuple[str, bytes]:
    """Return the framing headers and the body. A chunked body has a chunk boundary at `split_index`."""
    if encoding == "chunked":
        chunks = content[:split_index], content[split_index:], b""
        return "Transfer-Encoding: chunked", b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    head, body = ("Content-Encoding: gzip\r\n", gzip.compress(content)) if encoding == "gzip" else ("", content)
    return f"{head}Content-Length: {len(body)}", body


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def run_api_server(certificate_path: Path) -> Iterator[int]:
    """Write a self-signed certificate for `localhost` to `certificate_path`, and yield the server's port."""
    key_path = certificate_path.with_suffix(".key")
    argv = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    argv += ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    argv += ["-out", str(certificate_path), "-keyout", str(key_path)]
    subprocess.run(argv, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
