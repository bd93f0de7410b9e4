"""Each framework's own means of reporting progress reach `on_progress`."""

import pytest

from toolrun import Executor, Policy

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

MCP_SOURCE = """
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("demo")

    @server.tool()
    async def work(ctx: Context):
        await ctx.report_progress(1, total=2, message="half")
"""
OPEN_WEBUI_SOURCE = """
    class Tools:
        async def work(self, __event_emitter__=None):
            await __event_emitter__({"type": "status", "data": {"description": "half", "done": False}})
"""


@pytest.mark.parametrize(("requirement", "source", "total"), [("mcp>=2", MCP_SOURCE, 2), ("", OPEN_WEBUI_SOURCE, None)])
def test_progress_reaches_callback(write_file, requirement, source, total):
    write_file("requirements.txt", requirement)
    write_file("tools.py", source)
    reports = []
    with Executor(policy=Policy(memory="2GiB"), on_progress=lambda *report: reports.append(report)) as executor:
        executor.run("work")
    assert reports == [("work", 1, total, "half")]
