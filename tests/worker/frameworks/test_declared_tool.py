"""The approvals, availability and result types of real frameworks, as a model receives them."""

import asyncio
import json
import os
import sys
from base64 import b64decode

import pytest
from mcp import Client, StdioServerParameters

from toolrun import ToolError

pytestmark = pytest.mark.frameworks

GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"
REFUSED, HIDDEN = "refused", "hidden"
# Maps a requirement to the source of a tool file, and the outcome of a model's call of each tool.
SAMPLES = {
    "openai-agents": (
        """
from agents import ToolOutputText, function_tool
@function_tool(needs_approval=True)
def guarded(): ...
@function_tool(is_enabled=False)
def disabled(): ...
@function_tool(is_enabled=lambda context, agent: context.context.is_admin)
def for_admins(): ...
@function_tool(is_enabled=lambda context, agent: True)
def get_text(): return ToolOutputText(text="text")
""",
        {"guarded": REFUSED, "disabled": HIDDEN, "for_admins": HIDDEN, "get_text": "text"},
    ),
    "pydantic-ai-slim": (
        """
from pydantic_ai import Agent, FunctionToolset, ToolReturn
agent, toolset = Agent(), FunctionToolset()
async def omit_tool(context, definition): return None
@agent.tool_plain(requires_approval=True)
def guarded(): ...
@agent.tool_plain(prepare=omit_tool)
def disabled(): ...
@agent.tool_plain
def get_text(): return ToolReturn("text", metadata={"private": 1})
@toolset.tool_plain
def guarded_by_toolset(): ...
@toolset.tool_plain
def filtered(): ...
other_agent = Agent(toolsets=[toolset.filtered(lambda context, tool: tool.name != "filtered").approval_required()])
""",
        {"guarded": REFUSED, "disabled": HIDDEN, "get_text": "text", "guarded_by_toolset": REFUSED, "filtered": HIDDEN},
    ),
    "praisonaiagents": (
        """
from praisonaiagents import tool
@tool(approval=True)
def guarded(): ...
@tool(availability=lambda: (False, "no key"))
def disabled(): ...
@tool(availability=lambda: (True, ""))
def get_text(): return "text"
""",
        {"guarded": REFUSED, "disabled": HIDDEN, "get_text": "text"},
    ),
    "langchain": (
        '''
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import tool
@tool
def guarded(): """Guarded."""
@tool(response_format="content_and_artifact")
def get_text():
    """Text."""
    return "text", object()
middleware = HumanInTheLoopMiddleware({"guarded": True, "get_text": False})
''',
        {"guarded": REFUSED, "get_text": "text"},
    ),
    "agno": (
        """
from agno.tools import Toolkit, tool
from agno.tools.function import ToolResult
@tool(requires_confirmation=True)
def guarded(): ...
@tool
def get_text(): return ToolResult(content="text", metadata={"private": 1})
class Admin(Toolkit):
    def __init__(self): super().__init__(tools=[self.delete], requires_confirmation_tools=["delete"])
    def delete(self): ...
""",
        {"guarded": REFUSED, "get_text": "text", "delete": REFUSED},
    ),
    "agent-framework-core": (
        """
from agent_framework import Content, tool
@tool(approval_mode="always_require")
def guarded(): ...
@tool
def get_text(): return Content.from_text("text")
""",
        {"guarded": REFUSED, "get_text": "text"},
    ),
    "google-adk": (
        """
from google.adk.tools import FunctionTool
def guarded(): ...
def get_text(): return "text"
tools = [FunctionTool(guarded, require_confirmation=True), FunctionTool(get_text)]
""",
        {"guarded": REFUSED, "get_text": "text"},
    ),
    "claude-agent-sdk": (
        """
from claude_agent_sdk import tool
@tool("get_text", "Text.", {})
async def get_text(arguments): return {"content": [{"type": "text", "text": "text"}]}
@tool("fail", "Fail.", {})
async def fail(arguments): return {"content": [{"type": "text", "text": "sold out"}], "is_error": True}
""",
        {"get_text": "text", "fail": "Error: `fail` failed: sold out"},
    ),
    "strands-agents": (
        """
from strands import tool
@tool
def get_text(): return {"status": "success", "content": [{"text": "text"}]}
@tool
def fail(): return {"status": "error", "content": [{"text": "sold out"}]}
""",
        {"get_text": "text", "fail": "Error: `fail` failed: sold out"},
    ),
}
MCP_SOURCE = f"""
from datetime import date
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field

class Trip(BaseModel):
    start: date = Field(alias="from")

@server.tool(title="Trip", annotations={{"readOnlyHint": True}})
def get_trip() -> Trip: return Trip(**{{"from": date(2020, 1, 2)}})
@server.tool()
def list_numbers() -> list[int]: return [1, 2]
@server.tool()
def get_image() -> Image: return Image(data={GIF!r}, format="gif")
@server.tool()
def fail() -> CallToolResult: return CallToolResult(content=[TextContent(type="text", text="sold out")], isError=True)
@server.tool()
def get_stock() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="3 left")], structuredContent={{"left": 3}})
"""
MCP_SOURCES = {
    "mcp": "from mcp.server.mcpserver import Image, MCPServer\nserver = MCPServer('test')\n" + MCP_SOURCE,
    "fastmcp": f"""
from fastmcp import FastMCP
from fastmcp.server.auth import restrict_tag
from fastmcp.server.middleware import AuthMiddleware
from fastmcp.tools import tool
from fastmcp.utilities.types import Image
server = FastMCP("test", middleware=[AuthMiddleware(auth=restrict_tag("private", scopes=["admin"]))])
{MCP_SOURCE}
@server.tool(tags={{"admin"}})
def disabled(): ...
@server.tool(auth=lambda context: True)
def authorized(): ...
@server.tool(tags={{"private"}})
def authorized_by_middleware(): ...
@tool(auth=lambda context: True)
def authorized_without_server(): ...
server.disable(tags={{"admin"}})
""",
}


def add_metadata(requirement, source):
    return f'# /// script\n# dependencies = ["{requirement}"]\n# ///\n{source}'


@pytest.mark.parametrize("requirement", SAMPLES)
def test_model_gets_what_the_framework_declares(create_executor, requirement):
    source, expected_outcomes = SAMPLES[requirement]
    executor = create_executor(add_metadata(requirement, source))
    offered_names = {schema["name"] for schema in executor.schemas("anthropic", list(expected_outcomes))}
    assert offered_names == {name for name, outcome in expected_outcomes.items() if outcome != HIDDEN}
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in expected_outcomes]
    for message, outcome in zip(executor.handle(calls), expected_outcomes.values(), strict=True):
        if outcome in (REFUSED, HIDDEN):
            assert "was not run" in message["content"]
            assert ("needs approval" in message["content"]) == (outcome == REFUSED)
        else:
            assert message["content"] == outcome


@pytest.mark.parametrize("requirement", MCP_SOURCES)
def test_serve_passes_on_mcp_declarations_and_results(create_executor, requirement):
    executor = create_executor(add_metadata(requirement, MCP_SOURCES[requirement]))
    assert executor.run("get_image") == GIF
    with pytest.raises(ToolError, match="sold out"):
        executor.run("fail")

    async def call_all_tools():
        parameters = StdioServerParameters(command=sys.executable, args=["-m", "toolrun", "serve"], env={**os.environ})
        async with Client(parameters) as client:
            # On a slow machine, the first listing can come before the import has finished.
            while not (tools := {tool.name: tool for tool in (await client.list_tools(cache_mode="bypass")).tools}):
                await asyncio.sleep(0.1)
            return tools, {name: await client.call_tool(name) for name in tools}

    tools, results = asyncio.run(call_all_tools())
    assert tools.keys() == {"get_trip", "list_numbers", "get_image", "fail", "get_stock"}
    assert (tools["get_trip"].title, tools["get_trip"].annotations.read_only_hint) == ("Trip", True)
    # The SDK serializes a model by alias, and FastMCP does not.
    field_name = "from" if requirement == "mcp" else "start"
    assert tools["get_trip"].output_schema["required"] == [field_name]
    assert results["get_trip"].structured_content == {field_name: "2020-01-02"}
    assert results["list_numbers"].structured_content == {"result": json.loads(results["list_numbers"].content[0].text)}
    assert b64decode(results["get_image"].content[-1].data) == GIF
    assert results["fail"].is_error and "sold out" in results["fail"].content[0].text
    assert (results["get_stock"].content[0].text, results["get_stock"].structured_content) == ("3 left", {"left": 3})


def test_pillow_image_is_returned_as_png(create_executor):
    source = "from PIL import Image\ndef draw(mode): return Image.new(mode, (2, 2))"
    executor = create_executor(source, {"venv": sys.prefix})
    assert [executor.run("draw", {"mode": mode})[:4] for mode in ("RGBA", "CMYK")] == [b"\x89PNG"] * 2
