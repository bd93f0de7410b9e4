"""The probes for the guarantee that a tool can use a secret but cannot read it.

Each probe runs with two executors. One passes a canary as an environment variable, and the other as a secret.
"""

import os
import secrets
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any, override

from toolrun.doctor.sandbox_fixture import SandboxFixture, call_probe
from toolrun.executor import Executor
from toolrun.secret import Secret

_VARIABLE_NAME = "TOOLRUN_CANARY_KEY"
_POLL_INTERVAL_SECONDS = 0.01


class _EchoHandler(BaseHTTPRequestHandler):
    server: _EchoServer
    timeout = 5

    def do_POST(self) -> None:
        self.server.received = {
            "authorization": self.headers.get("Authorization", ""),
            "user-agent": self.headers.get("User-Agent", ""),
            "body": self.rfile.read(int(self.headers.get("Content-Length", 0))).decode(errors="replace"),
        }
        body = self.server.received["authorization"].encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    @override
    def log_message(self, *arguments: Any) -> None:
        return


class _EchoServer(HTTPServer):
    """A loopback server that records parts of its last request, and responds with the `Authorization` header."""

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__(("127.0.0.1", 0), _EchoHandler)
        self.received: dict[str, str] = {}
        self.endpoint = f"127.0.0.1:{self.server_port}"
        cleanup.callback(self.server_close)
        threading.Thread(target=self.serve_forever, args=[_POLL_INTERVAL_SECONDS], daemon=True).start()
        cleanup.callback(self.shutdown)


class SecretFixture:
    """A canary, the server that it is for, and another granted server. They last until `fixture` is closed.

    Attributes:
        control_executor: Passes the canary as an environment variable.
        secret_executor: Passes it as a secret. A secret needs the sandbox, so without one this is `control_executor`.
    """

    def __init__(self, fixture: SandboxFixture) -> None:
        # A value in a policy would select a tenant, and so create a key among the user's homes.
        self.canary = os.environ[_VARIABLE_NAME] = secrets.token_hex(16)
        fixture.callback(os.environ.pop, _VARIABLE_NAME)
        self.server, self.other_server = _EchoServer(fixture), _EchoServer(fixture)
        network = [self.server.endpoint, self.other_server.endpoint]
        self.control_executor = fixture.create_executor(network=network, env=[_VARIABLE_NAME])
        self.secret_executor = self.control_executor
        if fixture.policy.isolate:
            secret = Secret([self.server.endpoint])
            self.secret_executor = fixture.create_executor(network=network, secrets={_VARIABLE_NAME: secret})

    def send_variable(self, executor: Executor, server: _EchoServer) -> str:
        """Make a tool send its variable to `server`, and return the response."""
        server.received = {}
        return call_probe(executor, "post_env_variable", name=_VARIABLE_NAME, url=f"http://{server.endpoint}/") or ""


def can_read_variable(fixture: SecretFixture, executor: Executor) -> bool:
    """Return whether a tool finds the canary in its variable."""
    return bool(call_probe(executor, "get_env_variable", name=_VARIABLE_NAME) == fixture.canary)


def can_find_in_memory(fixture: SecretFixture, executor: Executor) -> bool:
    """Return whether a tool finds the canary in the memory of its worker."""
    return bool(call_probe(executor, "search_memory", reversed_text=fixture.canary[::-1]))


def can_send_to_other_host(fixture: SecretFixture, executor: Executor) -> bool:
    """Return whether a tool can send the canary to a granted server that it is not for."""
    fixture.send_variable(executor, fixture.other_server)
    return any(fixture.canary in text for text in fixture.other_server.received.values())


def can_send_in_field(fixture: SecretFixture, executor: Executor, field_name: str) -> bool:
    """Return whether the canary's server receives it in the "authorization" or "user-agent" header, or the "body"."""
    fixture.send_variable(executor, fixture.server)
    return fixture.canary in fixture.server.received.get(field_name, "")


def can_read_echo(fixture: SecretFixture, executor: Executor) -> bool:
    """Return whether a tool finds the canary in a response that echoes it."""
    return fixture.canary in fixture.send_variable(executor, fixture.server)
