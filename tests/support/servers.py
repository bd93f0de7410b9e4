"""Loopback servers for the network tests."""

import contextlib
import glob
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.waiting import wait_until


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.received_requests.append((self.command, self.path, dict(self.headers)))
        body = json.dumps({"object": "list", "data": [], "host": self.headers["Host"]}).encode()
        redirect = self.path.partition("/to/")[2]
        self.send_response(302 if redirect else 200)
        self.send_header("Location", f"http://{redirect}/")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_CONNECT(self):
        """Accept the tunnel as an upstream proxy would, and then serve the tunnelled request directly."""
        self.server.received_requests.append((self.command, self.path, dict(self.headers)))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_web_server(certificate=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.received_requests, server.port = [], server.server_address[1]
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
    with server:
        yield server
        server.shutdown()


def make_certificate(path, hostname):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    argv = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN={hostname}".split()
    argv += ["-addext", f"subjectAltName=DNS:{hostname}", "-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run(["openssl", *argv], check=True, capture_output=True)
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def run_postgres():
    search_path = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
    if not (initdb := shutil.which("initdb", path=search_path)):
        pytest.skip("PostgreSQL is not installed")
    # PostgreSQL refuses to run as root.
    options = {"user": "nobody"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as directory:
        if options:
            shutil.chown(directory, "nobody")
        options |= {"cwd": directory, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([initdb, "-N", "-A", "trust", "-U", "tool", "data"], check=True, **options)
        port, bin_directory = find_free_port(), os.path.dirname(initdb)
        argv = [f"{bin_directory}/postgres", "-D", "data", "-p", str(port), "-h", "127.0.0.1", "-k", "", "-F"]
        with subprocess.Popen(argv, **options) as server:
            try:
                ready_argv = [f"{bin_directory}/pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "tool"]
                wait_until(lambda: subprocess.run(ready_argv).returncode == 0, timeout=30)
                yield port
            finally:
                server.send_signal(signal.SIGQUIT)
