"""A loopback HTTPS server that accepts one API key, and speaks enough of the OpenAI, Anthropic and git protocols."""

import base64
import contextlib
import json
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.servers import make_certificate

API_HOST = "api.example.test"
# Concatenated, so that no source or bytecode file that a worker can read has the key.
API_KEY = "-".join(["sk", "canary", "7f3a9c51e2b84d06a1f5c8e3"])
_ACCEPTED_CREDENTIALS = (API_KEY, f"Bearer {API_KEY}", f"Basic {base64.b64encode(f'git:{API_KEY}'.encode()).decode()}")
_STREAM_EVENTS = {
    "/v1/chat/completions": [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("author", "ized")],
    "/v1/messages": [
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for text in ("author", "ized")
    ],
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if (self.headers["Authorization"] or self.headers["X-Api-Key"]) not in _ACCEPTED_CREDENTIALS:
            self._send_body(401, b"unauthorized", {"WWW-Authenticate": 'Basic realm="test"'})
        elif self.path in _STREAM_EVENTS:
            self._send_events(_STREAM_EVENTS[self.path])
        elif self.path.startswith("/repository.git/"):
            self._run_git_backend(body)
        else:
            self._send_body(200, b"authorized")

    do_POST = do_GET

    def log_message(self, *_):
        pass

    def _send_body(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _send_events(self, events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            event_line = f"event: {event['type']}\n" if "type" in event else ""
            chunk = f"{event_line}data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _run_git_backend(self, body):
        path, _, query = self.path.partition("?")
        env = {"GIT_PROJECT_ROOT": self.server.directory, "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "git"}
        env |= {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
        env |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "PATH": "/usr/local/bin:/usr/bin:/bin"}
        output = subprocess.check_output(["git", "http-backend"], input=body, env=env)
        head, _, content = output.partition(b"\r\n\r\n")
        self._send_body(200, content, dict(line.split(": ", 1) for line in head.decode().splitlines()))


@contextlib.contextmanager
def run_api_server(directory, monkeypatch):
    """Yield a server for `API_HOST`, which this process trusts and resolves to loopback. No other name resolves."""
    certificate, original_getaddrinfo = make_certificate(directory / "server.pem", API_HOST), socket.getaddrinfo

    def resolve_to_loopback(host, *args, **kwargs):
        if host not in (API_HOST, "localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return original_getaddrinfo("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.directory, server.url = directory, f"https://{API_HOST}:{server.server_port}"
        # `API_HOST` resolves to a private address, which needs its own grant.
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()
