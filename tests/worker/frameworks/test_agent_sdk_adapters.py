"""Tool files for Google ADK, LlamaIndex, Strands, Agno, Microsoft Agent Framework and the Claude Agent SDK."""

import inspect

import pytest

from support.frameworks import assert_matches_library
from toolrun import InvalidArguments, SetupError, ToolError

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]


def get_proxy_parameter_names(executor, name):
    return list(inspect.signature(executor.resolver.resolve(name, instantiate=True)).parameters)


def test_google_adk_tools_match_library(load_tools):
    source = '''
        from typing import Optional
        from google.adk import Agent
        from google.adk.tools import BaseTool, FunctionTool, LongRunningFunctionTool, ToolContext
        from google.genai import types
        from pydantic import BaseModel

        class Point(BaseModel):
            x: int

        def move(point: Point, steps: Optional[int] = None, *, context: ToolContext) -> dict:
            """Move it."""
            return {"x": point.x + (steps or 1), "has_id": bool(context.function_call_id)}

        async def get_user(verbose: bool, tool_context): return tool_context.user_id

        def start(job: str): return job
        def stop(job: str): return job
        def check_call(tool, args, tool_context): ...

        class Echo(BaseTool):
            def __init__(self): super().__init__(name="echo", description="Say it back")
            def _get_declaration(self):
                properties = {"words": types.Schema(type="ARRAY", items=types.Schema(type="STRING"))}
                schema = types.Schema(type="OBJECT", properties=properties, required=["words"])
                return types.FunctionDeclaration(name=self.name, parameters=schema)
            async def run_async(self, *, args, tool_context): return args["words"]

        start_tool = LongRunningFunctionTool(start)
        root_agent = Agent(
            name="agent",
            tools=[move, get_user, Echo(), start_tool, FunctionTool(stop)],
            before_tool_callback=check_call,
        )
    '''
    library_source = """
        from google.adk.agents.invocation_context import InvocationContext
        from google.adk.sessions import InMemorySessionService

        async def _get_tools(): return {tool.name: tool for tool in await root_agent.canonical_tools()}

        async def _get_schemas():
            declarations = {name: tool._get_declaration() for name, tool in (await _get_tools()).items()}
            return {
                name: entry.parameters_json_schema
                or entry.parameters.json_schema.model_dump(mode="json", exclude_none=True)
                for name, entry in declarations.items()
            }

        async def _call_tool(name, arguments):
            service = InMemorySessionService()
            session = await service.create_session(app_name="app", user_id="user")
            parent = InvocationContext(session_service=service, invocation_id="1", agent=root_agent, session=session)
            context = ToolContext(parent, function_call_id="1")
            return await (await _get_tools())[name].run_async(args=arguments, tool_context=context)
    """
    executor = load_tools("google-adk", source, ["move", "get_user", "start", "stop", "echo"], library_source)
    calls = {"move": {"point": {"x": 1}}, "start": {"job": "a"}, "stop": {"job": "b"}, "echo": {"words": ["a"]}}
    assert_matches_library(executor, calls)
    assert [get_proxy_parameter_names(executor, name) for name in ("move", "get_user")] == [
        ["point", "steps"],
        ["verbose"],
    ]
    with pytest.raises(ToolError, match=r"tool_context\.user_id"):
        executor.run("get_user", {"verbose": True})
    with pytest.raises(InvalidArguments, match="words"):
        executor.run("echo", {"words": [1]})


def test_llama_index_tools_match_library(load_tools):
    source = '''
        from llama_index.core.tools import FunctionTool, ToolMetadata
        from llama_index.core.tools.tool_spec.base import BaseToolSpec
        from llama_index.core.workflow import Context
        from pydantic import BaseModel, Field

        def add(a: int, b: int = Field(2, description="Second")) -> int:
            """Add them."""
            return a + b

        async def greet(ctx: Context, name: str, word: str): return f"{word} {name}"

        class Query(BaseModel):
            text: str

        def search(text): return [text]

        class Notes(BaseToolSpec):
            spec_functions = ["count_notes"]
            def __init__(self, notes): self.notes = notes
            def count_notes(self, extra: int): return len(self.notes) + extra
            def clear_notes(self): ...

        notes = Notes(["a"])
        tools = [
            FunctionTool.from_defaults(fn=add, name="plus"),
            FunctionTool.from_defaults(async_fn=greet, partial_params={"word": "hi"}),
            FunctionTool(search, metadata=ToolMetadata(description="Find it", name="find", fn_schema=Query)),
            *notes.to_tool_list(),
        ]
    '''
    library_source = """
        async def _get_schemas(): return {tool.metadata.name: tool.metadata.get_parameters_dict() for tool in tools}

        async def _call_tool(name, arguments):
            [tool] = [tool for tool in tools if tool.metadata.name == name]
            return (await tool.acall(**arguments, **({"ctx": None} if tool.requires_context else {}))).raw_output
    """
    executor = load_tools("llama-index-core", source, ["plus", "greet", "find", "count_notes"], library_source)
    calls = {"plus": {"a": 1}, "greet": {"name": "team"}, "find": {"text": "a"}, "count_notes": {"extra": 1}}
    assert_matches_library(executor, calls)
    assert [executor.describe(name).description for name in ("plus", "find")] == ["Add them.", "Find it"]
    assert executor.resolver.resolve("greet")(name="team") == "hi team"


def test_strands_tools_match_library(load_tools):
    source = '''
        from pydantic import BaseModel
        from strands import ToolContext, tool

        class Point(BaseModel):
            x: int

        @tool(name="get_x", context="context")
        def read(point: Point, context: ToolContext, agent=None) -> list:
            """Read it.

            Args:
                point: Where.
            """
            return [point["x"], context.tool_use["name"], context.tool_use["input"]]

        @tool
        async def count(limit: int):
            for number in range(limit):
                yield number

        SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 3}}, "required": ["n"]}

        @tool(inputSchema={"json": SCHEMA})
        def bounded(n): return n

        class Store:
            def __init__(self, prefix): self.prefix = prefix
            @tool
            def get_key(self, name: str): return self.prefix + name

        store = Store("k-")

        TOOL_SPEC = {"name": "double", "description": "Double it", "inputSchema": {"json": SCHEMA}}

        def double(tool, **kwargs):
            n = tool["input"]["n"]
            status = "success" if n else "error"
            return {"toolUseId": tool["toolUseId"], "status": status, "content": [{"text": str(2 * n)}]}
    '''
    library_source = """
        from strands.tools import PythonAgentTool

        def _get_tools():
            module_tool = PythonAgentTool("double", TOOL_SPEC, double)
            return {tool.tool_name: tool for tool in (read, count, bounded, store.get_key, module_tool)}

        async def _get_schemas():
            return {name: tool.tool_spec["inputSchema"]["json"] for name, tool in _get_tools().items()}

        async def _call_tool(name, arguments):
            tool_use = {"toolUseId": "1", "name": name, "input": arguments}
            events = [event async for event in _get_tools()[name].stream(tool_use, {"agent": None})]
            return events[-1].tool_result["content"][0]["text"]
    """
    executor = load_tools("strands-agents", source, ["get_x", "count", "bounded", "get_key", "double"], library_source)
    calls = {"get_x": {"point": {"x": 1}}, "count": {"limit": 3}, "bounded": {"n": 3}, "get_key": {"name": "a"}}
    assert_matches_library(executor, calls)
    assert get_proxy_parameter_names(executor, "get_x") == ["point"]
    assert executor.describe("get_x").input_schema["properties"]["point"]["description"] == "Where."
    assert executor.run("double", {"n": 2})["content"] == [{"text": "4"}]
    with pytest.raises(ToolError, match="0"):
        executor.run("double", {"n": 0})
    with pytest.raises(InvalidArguments, match="maximum"):
        executor.run("bounded", {"n": 4})


def test_agno_tools_match_library(load_tools):
    source = '''
        from agno.agent import Agent
        from agno.run import RunContext
        from agno.tools import Toolkit, tool

        @tool(name="sum", description="Add up")
        def add(a: int, run_context: RunContext, b: int = 2, images=None): return [a + b, images]

        @tool
        async def get_agent_name(verbose: bool, owner: Agent):
            """Name it."""
            return owner.name

        def halve(n: float, agent): return n / 2

        class Shelf(Toolkit):
            def __init__(self, size, can_clear=False):
                self.size = size
                tools = [self.count_books, self.find]
                if can_clear:
                    tools.append(self.clear)
                super().__init__(name="shelf", tools=tools)
            def count_books(self, extra: int): return self.size + extra
            @tool(name="find_book")
            def find(self, title: str, run_context: RunContext): return [title, self.size]
            def clear(self): ...
            def load(self): ...

        shelf = Shelf(3)
        assistant = Agent(tools=[add, get_agent_name, halve, shelf], telemetry=False)
    '''
    library_source = """
        from agno.tools.function import Function, FunctionCall

        def _get_tools():
            tools = [add, get_agent_name, Function.from_callable(halve), *shelf.functions.values()]
            for function in tools:
                function.process_entrypoint()
                function._run_context = RunContext(run_id="1", session_id="1")
            return {function.name: function for function in tools}

        async def _get_schemas():
            return {name: function.parameters for name, function in _get_tools().items()}

        async def _call_tool(name, arguments):
            return FunctionCall(function=_get_tools()[name], arguments=arguments).execute().result
    """
    names = ["sum", "get_agent_name", "halve", "count_books", "find_book", "clear"]
    executor = load_tools("agno", source, names, library_source)
    calls = {"sum": {"a": 1}, "halve": {"n": 3}, "count_books": {"extra": 1}, "find_book": {"title": "a"}}
    assert_matches_library(executor, calls)
    assert [get_proxy_parameter_names(executor, name) for name in ("sum", "halve")] == [["a", "b"], ["n"]]
    with pytest.raises(SetupError, match="has not registered the tool 'clear'"):
        executor.run("clear")
    with pytest.raises(ToolError, match=r"owner\.name"):
        executor.run("get_agent_name", {"verbose": True})


def test_agent_framework_tools_match_library(load_tools):
    source = '''
        from typing import Annotated
        from agent_framework import FunctionInvocationContext, FunctionTool, tool
        from pydantic import BaseModel

        class Point(BaseModel):
            x: int
            y: int = 0

        @tool(name="get_point")
        async def read(point: Annotated[Point, "Where"], ctx: FunctionInvocationContext, scale: int = 1):
            """Read it."""
            return point

        @tool(schema=Point)
        def add(x, ctx, y=0): return x + y

        class Store:
            prefix = "k-"
            @tool
            def get_key(self, name: str): return self.prefix + name

        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
        echo = FunctionTool(name="echo", func=lambda **arguments: arguments, input_model=schema)
    '''
    library_source = """
        def _get_tools(): return {tool.name: tool for tool in (read, add, Store().get_key, echo)}

        async def _get_schemas(): return {name: tool.parameters() for name, tool in _get_tools().items()}

        async def _call_tool(name, arguments): return (await _get_tools()[name].invoke(arguments=arguments))[0].text
    """
    executor = load_tools("agent-framework-core", source, ["get_point", "add", "get_key", "echo"], library_source)
    calls = {"get_point": {"point": {"x": 1}}, "add": {"x": 1, "y": 2}, "get_key": {"name": "a"}, "echo": {"word": "a"}}
    assert_matches_library(executor, calls)
    assert executor.describe("get_point").input_schema["properties"]["point"]["description"] == "Where"


def test_claude_agent_sdk_tools_match_library(load_tools):
    source = """
        from typing import NotRequired, TypedDict
        from claude_agent_sdk import create_sdk_mcp_server, tool

        def build_result(value): return {"content": [{"type": "text", "text": str(value)}]}

        @tool("greet", "Greet a user", {"name": str, "times": int})
        async def say_hello(args): return build_result(args["name"] * args["times"])

        class Query(TypedDict):
            tags: list[str]
            limit: NotRequired[int]

        @tool("search", "Search", Query)
        async def search(args): return build_result(args)

        @tool(name="pick", description="Pick", input_schema={"type": "object", "properties": {"args": {"enum": [1]}}})
        async def pick(args): return build_result(args)

        server = create_sdk_mcp_server("demo", tools=[say_hello, search, pick])
    """
    library_source = """
        from mcp import Client

        async def _get_schemas():
            async with Client(server["instance"], mode="legacy") as client:
                return {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}

        async def _call_tool(name, arguments):
            async with Client(server["instance"], mode="legacy") as client:
                return build_result((await client.call_tool(name, arguments)).content[0].text)
    """
    executor = load_tools("claude-agent-sdk", source, ["greet", "search", "pick"], library_source)
    assert_matches_library(executor, {"greet": {"name": "a", "times": 2}, "search": {"tags": []}, "pick": {"args": 1}})
    assert executor.resolver.find_tool("greet").description == "Greet a user"
    assert executor.resolver.resolve("search")(tags=[], limit="null") == "{'tags': []}"
    with pytest.raises(InvalidArguments, match="times"):
        executor.run("greet", {"name": "a"})
