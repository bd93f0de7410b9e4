"""Measures what secret injection adds to an HTTPS request on a kept connection, and the throughput of bodies.

The peer is mitmproxy with a header rule. It streams large bodies, logs nothing, and does not scan responses.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rows import ENVIRONMENTS_DIRECTORY, run_process, run_suite, scale_count
from timing import Action, Case, Peer, Schedule, run_comparison

from toolrun import Executor, Policy, Secret

SECRET_VALUE = "sk-proj-Zx81_hQ4mT7vLp0aWc3Ke9RuYb6Nd2Fs5GjXo-iHt8EqAz1M"
# Rejects a request without the value. It reads the request's body, and replies to `/N` with N bytes of JSON text.
SERVER_SOURCE = f"""
import contextlib, json, random, socket, ssl, threading
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("server.pem", "server.key")
listener = socket.create_server(("127.0.0.1", 0))
words = random.__doc__.split()
rows = [dict(id=random.randbytes(8).hex(), text=" ".join(random.choices(words, k=20))) for _ in range(9000)]
block = json.dumps(rows).encode()[:10**6]
print(listener.getsockname()[1], flush=True)

def serve_connection(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        stream = context.wrap_socket(connection, server_side=True)
        reader = stream.makefile("rb")
        while request_line := reader.readline():
            headers = dict(line.lower().split(b":", 1) for line in iter(reader.readline, b"\\r\\n"))
            status = 200 if b"{SECRET_VALUE.lower()}" in headers[b"authorization"] else 401
            remaining_bytes = int(headers.get(b"content-length", 0))
            while remaining_bytes and (chunk := reader.read(min(remaining_bytes, len(block)))):
                remaining_bytes -= len(chunk)
            byte_count = int(request_line.split()[1][1:])
            block_count, remainder = divmod(byte_count, len(block))
            head = b"HTTP/1.1 %d X\\r\\nContent-Type: application/json\\r\\nContent-Length: %d\\r\\n\\r\\n"
            stream.sendall(head % (status, byte_count) + block[:remainder])
            for _ in range(block_count):
                stream.sendall(block)

while True:
    threading.Thread(target=serve_connection, args=listener.accept()[:1], daemon=True).start()
"""
# Returns the size of the last response's body.
CLIENT_SOURCE = """
import functools, http.client, os, ssl
from urllib.parse import urlsplit

@functools.cache
def _connect(port):
    proxy = urlsplit(os.environ.get("https_proxy", f"//localhost:{port}"))
    context = ssl.create_default_context(cadata=os.environ.get("CA_TEXT"))
    connection = http.client.HTTPSConnection(proxy.hostname, proxy.port, context=context)
    if proxy.port != port:
        connection.set_tunnel("localhost", port)
    return connection, bytearray(2**20)

def send_requests(port: int, download_bytes: int, upload_bytes: int = 0, request_count: int = 1):
    connection, buffer = _connect(port)
    block_count, remainder = divmod(upload_bytes, 10**6)
    body = [bytes(10**6)] * block_count if block_count else bytes(remainder) or None
    headers = {"Authorization": f"Bearer {os.environ['API_KEY']}", "Accept": "application/json", "User-Agent": "bench"}
    if body:
        headers["Content-Length"] = str(upload_bytes)
    for _ in range(request_count):
        connection.request("POST" if body else "GET", f"/{download_bytes}", body, headers)
        response, total_bytes = connection.getresponse(), 0
        while byte_count := response.readinto(buffer):
            total_bytes += byte_count
        assert response.status == 200
    return total_bytes
"""


@contextmanager
def run_https_server() -> Iterator[int]:
    """Start the server on loopback, make toolrun trust its certificate, and yield its port."""
    openssl_argv = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -out server.pem"
    openssl_argv += " -keyout server.key -addext subjectAltName=DNS:localhost"
    subprocess.run(["openssl", *openssl_argv.split()], check=True, capture_output=True)
    os.environ["SSL_CERT_FILE"] = os.path.abspath("server.pem")
    with run_process(sys.executable, "-c", SERVER_SOURCE) as server:
        yield int(server.stdout.readline())


def build_secret_policy(port: int) -> Policy:
    """Return the policy that lets a tool use the secret `API_KEY` at the server."""
    return Policy(secrets={"API_KEY": Secret(hosts=[f"localhost:{port}"], value=SECRET_VALUE)})


@contextmanager
def prepare_requests(policy: Policy, case: Case) -> Iterator[Action]:
    """Yield an action that sends the requests of `case` from a tool with `policy`."""
    with Executor(policy=policy) as executor:
        yield partial(executor.run, "send_requests", case.arguments)


@contextmanager
def prepare_mitmproxy_requests(case: Case) -> Iterator[Action]:
    """Start mitmproxy, and yield an action that sends the requests of `case` through it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    argv = [
        f"{ENVIRONMENTS_DIRECTORY}/mitmproxy/bin/mitmdump",
        "-q",
        "--listen-host=127.0.0.1",
        f"--listen-port={port}",
    ]
    argv += ["--modify-headers", f"/~q/Authorization/Bearer {SECRET_VALUE}", "--set=confdir=mitmproxy"]
    argv += ["--set=stream_large_bodies=64k", "--set=ssl_verify_upstream_trusted_ca=server.pem"]
    with run_process(*argv) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        ca_text = Path("mitmproxy/mitmproxy-ca-cert.pem").read_text()
        env = {"API_KEY": "placeholder", "https_proxy": f"http://127.0.0.1:{port}", "CA_TEXT": ca_text}
        with prepare_requests(Policy(network=True, env=env), case) as action:
            yield action


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(CLIENT_SOURCE)
    with run_https_server() as port:

        def build_case(name: str, item_count: int, **arguments: int) -> Case:
            return Case(name, None, {"port": port, **arguments}, arguments["download_bytes"], item_count)

        toolrun = partial(prepare_requests, build_secret_policy(port))
        direct_env = {"API_KEY": SECRET_VALUE, "CA_TEXT": Path("server.pem").read_text()}
        request_count, megabytes = scale_count(100), scale_count(50)
        run_comparison(
            "Time that secret injection adds to an HTTPS request, on a kept connection",
            [
                build_case("GET", request_count, download_bytes=2, request_count=request_count),
                build_case("POST", request_count, download_bytes=4000, upload_bytes=1000, request_count=request_count),
            ],
            toolrun,
            Peer("mitmproxy", prepare_mitmproxy_requests, target=0.5),
            baseline=partial(prepare_requests, Policy(network=True, env=direct_env)),
        )
        run_comparison(
            "Bodies through secret injection, down and up",
            [
                build_case("download", megabytes, download_bytes=megabytes * 10**6),
                build_case("upload", megabytes, download_bytes=2, upload_bytes=megabytes * 10**6),
            ],
            toolrun,
            Peer("mitmproxy", prepare_mitmproxy_requests),
            schedule=Schedule(round_count=3),
            unit="MB/s",
            limit=200,
        )


if __name__ == "__main__":
    run_suite(main)
