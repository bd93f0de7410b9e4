"""The multi-tenant HTTP service that docs/agents.md shows."""

import asyncio

import httpx2
import psutil
import pytest

from support.agent_fixtures import anyio_backend, read_documented_example  # noqa: F401

TOOL_SOURCE = """
from pathlib import Path

words = []

def append_word(word):
    words.append(word)
    with open(Path.home() / "words", "a") as file:
        file.write(word)
    return [words, (Path.home() / "words").read_text()]
"""


def get_fork_server_pids():
    live_children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return {child.pid for child in live_children if "boot.py" in " ".join(child.cmdline())}


@pytest.mark.anyio
async def test_two_hundred_tenants_share_one_fork_server_and_are_isolated(project):
    exec(read_documented_example("A service with many tenants"), service := {})
    tenants = [f"t{index}" for index in range(200)]
    initial_pids = get_fork_server_pids()
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(service["app"]), base_url="http://127.0.0.1")

    async def call_tool(tenant, tool, **arguments):
        return (await client.post(f"/{tenant}/{tool}", json=arguments)).json()

    try:
        for tenant in tenants:
            assert (await client.put(f"/{tenant}/append_word", content=TOOL_SOURCE)).status_code == 204
        results = await asyncio.gather(*(call_tool(tenant, "append_word", word=tenant) for tenant in tenants))
        assert results == [[[tenant], tenant] for tenant in tenants]
        assert get_fork_server_pids() and len(get_fork_server_pids() - initial_pids) <= 1

        await client.put("/t0/read_file", content="def read_file(path): return open(path).read()")
        assert "error" in await call_tool("t0", "read_file", path=str(project / "tenants/t1/append_word.py"))
        assert "No tool is named" in (await call_tool("t1", "read_file", path="x"))["error"]
        await client.put("/t0/read_file", content="def read_file(): return 'replaced'")
        assert await call_tool("t0", "read_file") == "replaced"
        assert await call_tool("t0", "append_word", word="!") == [["t0", "!"], "t0!"]
        assert (await client.put("/%2e%2e/read_file", content="")).status_code == 400
    finally:
        for tenant in tenants:
            service["get_executor"](tenant).close()
