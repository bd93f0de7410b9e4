"""Measures the egress proxy's added connection latency and its throughput, with a loopback server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rows import run_process, run_suite, scale_count
from timing import Action, Case, run_comparison

from toolrun import Executor, Policy

# Reads a block count (one byte) from each client, and sends that many 1 MB blocks and one final byte.
SERVER_SOURCE = """
import socket
listener = socket.create_server(("127.0.0.1", 0), backlog=128)
print(listener.getsockname()[1], flush=True)
block = bytes(10**6)
while True:
    with listener.accept()[0] as client:
        for _ in range(client.recv(1)[0]):
            client.sendall(block)
        client.sendall(b"!")
"""
# Returns the number of bytes in the last download.
TOOLS_SOURCE = """
import os, socket
from urllib.parse import urlsplit

def download_blocks(port: int, block_count: int, connection_count: int, uses_tunnel: bool):
    buffer = bytearray(2**20)
    proxy = urlsplit(os.environ["https_proxy"]) if uses_tunnel else None
    for _ in range(connection_count):
        total_bytes = 0
        with socket.create_connection((proxy.hostname, proxy.port) if uses_tunnel else ("localhost", port)) as server:
            if uses_tunnel:
                server.send(b"CONNECT localhost:%d HTTP/1.1\\r\\n\\r\\n" % port)
                server.recv(99)
            server.send(bytes([block_count]))
            while byte_count := server.recv_into(buffer):
                total_bytes += byte_count
    return total_bytes
"""


@contextmanager
def prepare_downloads(case: Case, uses_proxy: bool = True, uses_tunnel: bool = False) -> Iterator[Action]:
    """Yield an action that makes the downloads of `case`."""
    network = [f"localhost:{case.arguments['port']}"] if uses_proxy else True
    with Executor(policy=Policy(network=network)) as executor:
        yield partial(executor.run, "download_blocks", case.arguments | {"uses_tunnel": uses_tunnel})


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    with run_process(sys.executable, "-c", SERVER_SOURCE) as server:
        port, count = int(server.stdout.readline()), scale_count(100)
        connections = Case("connections", None, {"port": port, "block_count": 0, "connection_count": count}, 1, count)
        arguments = {"port": port, "block_count": count, "connection_count": 1}
        download = Case("download", None, arguments, count * 10**6 + 1, count)
        direct = partial(prepare_downloads, uses_proxy=False)
        for route, uses_tunnel in (("the proxy variables", True), ("DNS and `connect`", False)):
            proxied = partial(prepare_downloads, uses_tunnel=uses_tunnel)
            title = f"Time that the network proxy adds to a connection through {route}"
            run_comparison(title, [connections], proxied, baseline=direct, limit=0.001)
            run_comparison(f"A download through {route}", [download], proxied, unit="MB/s", limit=500)


if __name__ == "__main__":
    run_suite(main)
