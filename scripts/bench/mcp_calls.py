"""Times calls to `toolrun serve` and to a sandboxed MCP server, beside the official SDK's client and server."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from rows import run_suite, scale_count
from timing import Action, Case, Peer, run_comparison
from workloads import ORDERS, PRICE_CASE, TOOLS_SOURCE, WORDS_CASE, build_call_case

from toolrun import Executor

# The SDK declares an unannotated parameter as a string.
ANNOTATED_SOURCE = TOOLS_SOURCE.replace("(amount, rate)", "(amount: float, rate: float)").replace(
    "(value)", "(value: dict)"
)
# The SDK runs an `async def` function in its event loop, which is faster than the thread of a synchronous function.
SERVER_TOOLS_SOURCE = re.sub(r"(?m)^(def .*):$", r"@server.tool()\nasync \1 -> dict[str, object]:", ANNOTATED_SOURCE)
SERVER_SOURCE = f"from mcp.server import MCPServer\nserver = MCPServer('peer')\n{SERVER_TOOLS_SOURCE}\nserver.run()"
# The latest protocol revision, and the last one that has the `initialize` handshake.
PROTOCOL_MODES = ("auto", "legacy")


@contextmanager
def open_client(*argv: str, mode: str = "auto") -> Iterator[tuple[BlockingPortal, Client]]:
    """Start Python with `argv` as a stdio server, and yield a client and the portal to its event loop."""
    server = StdioServerParameters(command=sys.executable, args=list(argv), env=dict(os.environ))
    # Only the SDK's server declares an output schema, and the client's validation must not count against it.
    client_context = Client(server, mode=mode, validate_tool_results=False)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client_context) as client:
        portal.call(client.list_tools)
        yield portal, client


@contextmanager
def prepare_client_calls(argv: list[str], case: Case, mode: str = "auto") -> Iterator[Action]:
    """Yield an action that makes `case.item_count` calls in the event loop of the SDK's client."""

    async def make_calls() -> Any:
        for _ in range(case.item_count):
            result = await client.call_tool(case.operation, case.arguments)
        return result.structured_content

    with open_client(*argv, mode=mode) as (portal, client):
        yield partial(portal.call, make_calls)


@contextmanager
def prepare_sandboxed_calls(case: Case) -> Iterator[Action]:
    """Yield an action that makes `case.item_count` calls to the SDK's server in toolrun's sandbox."""
    with Executor(mcp_servers={"peer": {"command": sys.executable, "args": ["-c", SERVER_SOURCE]}}) as executor:
        name = f"peer__{case.operation}"
        yield lambda: [executor.run(name, case.arguments) for _ in range(case.item_count)][-1]


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    cases = [PRICE_CASE, WORDS_CASE, build_call_case("orders", "echo", value={"orders": ORDERS})]
    cases = [replace(case, item_count=scale_count(20)) for case in cases]
    unsandboxed = [partial(prepare_client_calls, ["-c", SERVER_SOURCE], mode=mode) for mode in PROTOCOL_MODES]
    peer = Peer("The SDK's client and the same server, unsandboxed", *unsandboxed, target=1.1)
    run_comparison("A call of a sandboxed MCP server", cases, prepare_sandboxed_calls, peer)
    # The client chooses the protocol revision, so both servers get the same one.
    serve = partial(prepare_client_calls, ["-m", "toolrun", "serve"])
    peer = Peer("An unsandboxed server", unsandboxed[0], target=1.1)
    run_comparison("A call through `toolrun serve`", cases, serve, peer)


if __name__ == "__main__":
    run_suite(main)
