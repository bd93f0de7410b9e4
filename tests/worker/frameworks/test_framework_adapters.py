"""Unmodified tool files for other frameworks, run against the real libraries, which toolrun installs."""

import inspect
import sys
from functools import partial

import pytest

from support.frameworks import assert_matches_library
from toolrun import InvalidArguments, Policy, SetupError, ToolError, ToolResolver
from toolrun.execution.launcher import run_build_command
from toolrun_runtimes.environments import RequirementSet, prepare_environment
from toolrun_runtimes.launch import SetupOptions

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

PRAISONAI_REQUIREMENT = "praisonai-tools>=0.2.45"


def get_parameter_schemas(executor, name):
    return executor.describe(name).input_schema["properties"]


def test_langchain_tools_are_listed_and_called(load_tools):
    source = '''
        from typing import Annotated, Optional
        from langchain_core.callbacks import CallbackManagerForToolRun
        from langchain_core.runnables import RunnableConfig
        from langchain_core.tools import BaseTool, InjectedToolArg, StructuredTool, Tool, tool
        from pydantic import BaseModel, Field

        def helper(x): return x * 2

        class Query(BaseModel):
            text: str = Field(description="What to find")
            limit: int = Field(3, ge=1)

        @tool
        def double(args: int, config: RunnableConfig) -> int:
            """Double it.

            Args:
                args: The number.
            """
            return helper(args)

        @tool("web search", args_schema=Query)
        async def search(text, limit):
            """Search."""
            return [text] * limit

        @tool
        def get_user(user: Annotated[str, InjectedToolArg]):
            """Needs a user."""

        class Echo(BaseTool):
            name: str = "echo"
            description: str = "Say it back"
            def _run(self, text: str, run_manager: Optional[CallbackManagerForToolRun] = None):
                raise NotImplementedError("async only")
            async def _arun(self, text: str, run_manager=None):
                return text

        def _add(a: int, b: int): return a + b
        adder = StructuredTool.from_function(func=_add, name="add", description="Add")
        tools = [adder, Tool(name="upper", func=lambda text: text.upper(), description="Upper")]
    '''
    executor = load_tools("langchain-core", source, ["double", "web search", "get_user", "echo", "add", "upper"])
    assert get_parameter_schemas(executor, "double") == {"args": {"type": "integer", "description": "The number."}}
    assert executor.describe("double").description == "Double it."
    assert executor.run("double", {"args": "2"}) == 4
    assert get_parameter_schemas(executor, "search")["text"]["description"] == "What to find"
    assert executor.run("web search", {"text": "a"}) == ["a", "a", "a"]
    with pytest.raises(InvalidArguments, match="limit"):
        executor.run("search", {"text": "a", "limit": 0})
    with pytest.raises(SetupError, match="'user'"):
        executor.run("get_user")
    assert (list(get_parameter_schemas(executor, "echo")), executor.run("Echo", {"text": "x"})) == (["text"], "x")
    assert [executor.run("add", {"a": 1, "b": 2}), executor.run("upper", {"text": "a"})] == [3, "A"]


def test_langchain_tools_match_library(load_tools):
    source = '''
        from typing import Annotated
        from langchain_core.tools import InjectedToolCallId, tool
        from pydantic import BaseModel, Field

        call_ids = set()

        @tool
        def count_calls(text: str, call_id: Annotated[str, InjectedToolCallId]) -> int:
            """Count the distinct call IDs."""
            call_ids.add(call_id)
            return len(call_ids) if text == "count" else 0

        class Trip(BaseModel):
            start: str = Field(description="Where from")
            call_id: Annotated[str, InjectedToolCallId]

        @tool(args_schema=Trip)
        def leave(start, call_id):
            """Leave."""
            return [start, bool(call_id)]

        @tool
        class Finish(BaseModel):
            """Say that the work is over."""
            ok: bool

        class Kit:
            @tool("Reverse text")
            def reverse(text: str):
                """Reverse it."""
                return text[::-1]
    '''
    library_source = """
        def _get_tools(): return {tool.name: tool for tool in (count_calls, leave, Finish, Kit.reverse)}

        async def _get_schemas():
            return {name: tool.tool_call_schema.model_json_schema() for name, tool in _get_tools().items()}

        async def _call_tool(name, arguments):
            return _get_tools()[name].invoke({"type": "tool_call", "id": "1", "name": name, "args": arguments}).content
    """
    executor = load_tools("langchain-core", source, ["count_calls", "leave", "Finish", "Reverse text"], library_source)
    calls = {"count_calls": {"text": "a"}, "leave": {"start": "a"}, "Reverse text": {"text": "ab"}}
    assert_matches_library(executor, calls)
    assert [executor.run("count_calls", {"text": "count"}) for _ in range(2)] == [3, 4]
    assert executor.run("Finish", {"ok": "true"}) == {"ok": True}


def test_crewai_tools_are_listed_and_called(load_tools):
    source = '''
        from crewai.tools import BaseTool, tool
        from pydantic import BaseModel, Field

        @tool("Word Counter")
        def count(text: str, extra: int = 0) -> int:
            """Count the words."""
            return len(text.split()) + extra

        class Input(BaseModel):
            name: str = Field(..., description="Who")

        class Greeter(BaseTool):
            name: str = "Greet someone"
            description: str = "Say hello"
            args_schema: type[BaseModel] = Input
            word: str = "hello"
            def _run(self, name): return f"{self.word} {name}"

        class Schemaless(BaseTool):
            name: str = "schemaless"
            description: str = "No model"
            def _run(self, n: int = 1): return n

        greeter = Greeter(word="hi")
    '''
    library_source = """
        def _get_tools(): return {tool.name: tool for tool in (count, Schemaless(), greeter)}
        async def _get_schemas():
            return {name: tool.args_schema.model_json_schema() for name, tool in _get_tools().items()}
        async def _call_tool(name, arguments): return _get_tools()[name].run(**arguments)
    """
    executor = load_tools("crewai", source, ["Word Counter", "schemaless", "Greet someone"], library_source)
    assert_matches_library(executor, {"Word Counter": {"text": "a"}, "schemaless": {}, "Greet someone": {"name": "A"}})
    assert executor.describe("count").description == "Count the words."
    assert executor.run("Word Counter", {"text": "a b"}) == 2
    assert get_parameter_schemas(executor, "Greeter")["name"]["description"] == "Who"
    assert [executor.run("Greet someone", {"name": "team"}), executor.run("schemaless", {"n": "2"})] == ["hi team", 2]


def test_smolagents_tools_are_listed_and_called(load_tools):
    source = '''
        from smolagents import Tool, tool

        @tool
        def halve(n: int) -> float:
            """Halve it.

            Args:
                n: The number.
            """
            return n / 2

        class Repeat(Tool):
            name = "repeat"
            description = "Repeat it"
            inputs = {
                "text": {"type": "string", "description": "What"},
                "times": {"type": "integer", "description": "How often", "nullable": True},
            }
            output_type = "string"
            def setup(self): self.separator = "-"
            def forward(self, text, times=None): return self.separator.join([text] * (times or 2))
    '''
    library_source = """
        from smolagents.models import get_tool_json_schema

        def _get_tools(): return {tool.name: tool for tool in (halve, Repeat())}
        async def _get_schemas():
            return {name: get_tool_json_schema(tool)["function"]["parameters"] for name, tool in _get_tools().items()}
        async def _call_tool(name, arguments): return _get_tools()[name](**arguments)
    """
    executor = load_tools("smolagents", source, ["halve", "repeat"], library_source)
    assert_matches_library(executor, {"halve": {"n": 1}, "repeat": {"text": "a", "times": 3}})
    assert get_parameter_schemas(executor, "halve") == {"n": {"type": "integer", "description": "The number."}}
    assert get_parameter_schemas(executor, "repeat")["times"] == {
        "type": ["integer", "null"],
        "description": "How often",
    }
    assert [executor.run("halve", {"n": 3}), executor.run("repeat", {"text": "a"})] == [1.5, "a-a"]


@pytest.mark.parametrize(
    ("requirement", "imports"),
    [
        ("fastmcp", "from fastmcp import Context, FastMCP as Server"),
        ("mcp>=2", "from mcp.server.mcpserver import Context, MCPServer as Server"),
        ("mcp<2", "from mcp.server.fastmcp import Context, FastMCP as Server"),
    ],
)
def test_mcp_server_tools_are_listed_and_called(load_tools, requirement, imports):
    source = f"""
        from __future__ import annotations
        {imports}
        from pydantic import Field

        server = Server("demo")

        @server.tool(name="sum", description="Add up")
        async def add(a: int, ctx: Context, b: int = Field(5, description="Second")) -> int:
            await ctx.info("adding")
            return a + b

        @server.tool()
        def get_client_id(ctx: Context) -> str:
            return ctx.client_id

        @server.resource("demo://x")
        def resource() -> str: ...

        if __name__ == "__main__":
            server.run()
    """
    executor = load_tools(requirement, source, ["sum", "get_client_id"])
    assert (executor.describe("sum").description, list(get_parameter_schemas(executor, "sum"))) == (
        "Add up",
        ["a", "b"],
    )
    result = executor.call("add", {"a": 1})
    assert (result.value, result.stderr.splitlines()[-1]) == (6, "adding")
    with pytest.raises(ToolError, match=r"ctx\.client_id"):
        executor.run("get_client_id")


def test_fastmcp_dependencies_match_library(load_tools):
    source = """
        from contextlib import contextmanager
        from typing import Annotated
        from fastmcp import Context, FastMCP
        from fastmcp.dependencies import CurrentContext, CurrentHeaders, Depends, Progress
        from fastmcp.server.dependencies import get_context

        server, events = FastMCP("demo"), []

        def get_prefix(): return "row"

        @contextmanager
        def connect(prefix: str = Depends(get_prefix)):
            events[:] = ["open"]
            yield prefix
            events.append("close")

        @server.tool
        def get_row(n: int, ctx: Context, database: str = Depends(connect)): return [database, n, *events]

        @server.tool
        async def get_events(prefix: Annotated[str, Depends(get_prefix)], headers: dict = CurrentHeaders()):
            return [prefix, headers, *events]

        @server.tool
        async def report(limit: int | None = 1, ctx: Context = CurrentContext(), progress: Progress = Progress()):
            await progress.set_total(2)
            await ctx.info("first")
            return [limit, progress.total]

        class Logger:
            async def log(self, text: str):
                await get_context().info(text)
                return text

        logger = Logger()
        server.tool(logger.log)
    """
    library_source = """
        from fastmcp import Client

        async def _get_schemas(): return {tool.name: tool.parameters for tool in await server.list_tools()}

        async def _call_tool(name, arguments):
            async with Client(server, mode="legacy") as client:
                return (await client.call_tool(name, arguments)).content[0].text
    """
    executor = load_tools("fastmcp", source, ["get_row", "get_events", "report", "log"], library_source)
    assert_matches_library(executor, {"get_row": {"n": 1}, "get_events": {}, "report": {}, "log": {"text": "a"}})
    assert executor.run("report", {"limit": "null"}) == [None, 2]
    assert list(inspect.signature(executor.resolver.resolve("get_row")).parameters) == ["n"]
    with pytest.raises(InvalidArguments, match="database"):
        executor.run("get_row", {"n": 1, "database": "other"})


def test_mcp_sdk_resolvers_match_library(load_tools):
    source = """
        from typing import Annotated
        from mcp.server.mcpserver import Context, MCPServer, Resolve

        server = MCPServer("demo")

        async def get_price(item: str, count: int): return len(item) * count

        @server.tool()
        def order(item: str, ctx: Context, price: Annotated[int, Resolve(get_price)], count: int = 2):
            return f"{item} costs {price}"
    """
    library_source = """
        from mcp import Client

        async def _get_schemas(): return {tool.name: tool.input_schema for tool in await server.list_tools()}

        async def _call_tool(name, arguments):
            async with Client(server, mode="legacy") as client:
                return (await client.call_tool(name, arguments)).content[0].text
    """
    assert_matches_library(load_tools("mcp>=2", source, ["order"], library_source), {"order": {"item": "tea"}})


@pytest.mark.parametrize("requirement", ["openai-agents", "openai-agents==0.6.*"])
def test_openai_agents_tools_are_listed_and_called(load_tools, requirement):
    source = '''
        import json
        from agents import Agent, FunctionTool, RunContextWrapper, function_tool
        from agents.tool_context import ToolContext

        @function_tool(name_override="divide", strict_mode=False)
        def div(ctx: RunContextWrapper[None], a: float, b: float = 2) -> float:
            """Divide."""
            return a / b

        async def _invoke(ctx, text): return json.loads(text)["word"]
        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
        raw = FunctionTool(name="say", description="Say", params_json_schema=schema, on_invoke_tool=_invoke)

        def get_call(context: ToolContext, n: int): return [context.tool_name, bool(context.tool_call_id), n]
        agent = Agent(name="agent", tools=[div, raw, function_tool(get_call)])
    '''
    library_source = """
        async def _get_schemas(): return {tool.name: tool.params_json_schema for tool in agent.tools}

        async def _call_tool(name, arguments):
            [tool], text = [tool for tool in agent.tools if tool.name == name], json.dumps(arguments)
            context = ToolContext(None, None, tool_name=name, tool_call_id="1", tool_arguments=text)
            return await tool.on_invoke_tool(context, text)
    """
    executor = load_tools(requirement, source, ["divide", "say", "get_call"], library_source)
    assert_matches_library(executor, {"divide": {"a": 1}, "say": {"word": "a"}, "get_call": {"n": 1}})
    assert (list(get_parameter_schemas(executor, "divide")), executor.run("divide", {"a": 3})) == (["a", "b"], 1.5)
    with pytest.raises(ToolError, match="ZeroDivisionError"):
        executor.run("divide", {"a": 1, "b": 0})
    assert (list(get_parameter_schemas(executor, "say")), executor.run("say", {"word": "x"})) == (["word"], "x")


def test_pydantic_ai_tools_are_listed_and_called(load_tools):
    source = """
        from pydantic_ai import Agent, FunctionToolset, RunContext, Tool

        agent = Agent("test", deps_type=str)

        @agent.tool
        def get_player(ctx: RunContext[str], use_deps: bool): return ctx.deps if use_deps else "nobody"

        @agent.tool_plain
        def roll(sides: int): return sides

        def _square(n: int): return n * n
        square = Tool(_square, name="square")

        def get_call(ctx, **arguments): return [ctx.tool_name, arguments]
        def negate(n: int): return -n
        def delete_all(): ...

        schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
        raw = Tool.from_schema(lambda **arguments: arguments, name="raw", description="Raw", json_schema=schema)
        toolset = FunctionToolset([negate, square, raw, Tool.from_schema(get_call, "call", "Call", schema, True)])
    """
    library_source = """
        from pydantic_ai.models.test import TestModel
        from pydantic_ai.usage import RunUsage

        def _get_tools(): return agent._function_toolset.tools | toolset.tools

        async def _get_schemas():
            return {name: tool.tool_def.parameters_json_schema for name, tool in _get_tools().items()}

        async def _call_tool(name, arguments):
            context = RunContext(deps="", model=TestModel(), usage=RunUsage(), tool_name=name)
            return await _get_tools()[name].function_schema.call(arguments, context)
    """
    names = ["get_player", "roll", "square", "call", "negate", "raw"]
    executor = load_tools("pydantic-ai-slim", source, names, library_source)
    assert_matches_library(executor, {"square": {"n": 2}, "negate": {"n": 1}, "raw": {"a": 1}, "call": {"a": 1}})
    assert (list(get_parameter_schemas(executor, "get_player")), executor.run("get_player", {"use_deps": False})) == (
        ["use_deps"],
        "nobody",
    )
    with pytest.raises(ToolError, match=r"ctx\.deps"):
        executor.run("get_player", {"use_deps": True})
    assert [executor.run("roll", {"sides": "6"}), executor.run("square", {"n": 3})] == [6, 9]


def test_lyzr_tools_use_declared_schema_and_ignore_inferred_types(load_tools):
    source = """
        from lyzr.tools import Tool
        from lyzr.tools.local import infer_parameters_from_function

        def search_products(query: str, category: str = None): return [query, category]

        search_tool = Tool(
            name="search_products",
            description="Search the catalog",
            parameters={"type": "object", "properties": {"query": {"type": "string", "title": "Words"}}},
            function=search_products,
        )

        def total(ids: list[int], *more): return sum(ids)
        def rank(level, ids: list[int]): return [level, ids]

        inferred = infer_parameters_from_function(total)
        total_tool = Tool(name="total", description="Sum", parameters=inferred, function=total)
        edited = infer_parameters_from_function(rank)
        edited["properties"]["level"]["enum"] = ["low", "high"]
        rank_tool = Tool(name="rank", description="Rank", parameters=edited, function=rank)
    """
    executor = load_tools("lyzr-adk", source, ["search_products", "total", "rank"])
    assert get_parameter_schemas(executor, "search_products") == {"query": {"type": "string", "title": "Words"}}
    assert executor.run("search_tool", {"query": "a"}) == ["a", None]
    assert executor.run("total", {"ids": [1, 2]}) == 3
    assert executor.run("rank", {"level": "low", "ids": [1]}) == ["low", [1]]
    with pytest.raises(InvalidArguments, match="level"):
        executor.run("rank", {"level": "other", "ids": [1]})


def test_lyzr_tools_match_library(load_tools):
    source = """
        from lyzr.tools import Tool

        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        negate = Tool(name="get_negative", description="Negate", parameters=schema, function=lambda n: -n)
    """
    library_source = """
        async def _get_schemas(): return {negate.name: negate.parameters}
        async def _call_tool(name, arguments): return await negate.execute(**arguments)
    """
    assert_matches_library(load_tools("lyzr-adk", source, ["get_negative"], library_source), {"get_negative": {"n": 1}})


def test_praisonai_parameters_of_class_or_instance_are_enforced(load_tools):
    source = """
        from praisonaiagents import BaseTool

        SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 3}}}

        class OnClass(BaseTool):
            name, description, parameters = "OnClass", "Echo", SCHEMA
            def run(self, **arguments): return arguments

        class OnInstance(BaseTool):
            def __init__(self):
                self.parameters = SCHEMA
                super().__init__()
            def run(self, **arguments): return arguments
    """
    executor = load_tools(PRAISONAI_REQUIREMENT, source, ["OnClass", "OnInstance"])
    for name in ("OnClass", "OnInstance"):
        assert executor.run(name, {"n": "3"}) == {"n": 3}
        with pytest.raises(InvalidArguments, match=r"`n`.*maximum"):
            executor.run(name, {"n": 4})


def test_open_webui_methods_are_tools_that_share_one_instance(load_tools):
    source = '''
        """
        title: Counter
        requirements: pydantic>=2,<3, six
        """
        import six
        from pydantic import BaseModel

        class Tools:
            class Valves(BaseModel):
                step: int = 2

            def __init__(self):
                self.valves, self.total = self.Valves(), 0

            async def increment(self, times: int, __event_emitter__=None, __user__: dict = {}):
                """Count up.

                :param times: How often.
                """
                await __event_emitter__({"type": "status"})
                self.total += times * self.valves.step

            def get_total(self): return self.total

            def get_user_name(self, __user__): return __user__["name"]
    '''
    executor = load_tools("", source, ["increment", "get_total", "get_user_name"])
    assert get_parameter_schemas(executor, "increment") == {"times": {"type": "integer", "description": "How often."}}
    assert "status" in executor.call("increment", {"times": 2}).stderr
    assert executor.run("get_total") == 4
    with pytest.raises(SetupError, match="__user__"):
        executor.run("get_user_name")


def test_open_webui_user_has_default_valves(load_tools):
    source = """
        from dataclasses import dataclass

        class Tools:
            @dataclass
            class UserValves:
                unit: str = "km"

            def format_distance(self, n: int, __user__: dict): return f"{n} {__user__['valves'].unit}"

            def get_unit(self, __user__=None): return [__user__.get("valves").unit, __user__.get("name")]
    """
    executor = load_tools("", source, ["format_distance", "get_unit"])
    assert [executor.run("format_distance", {"n": 2}), executor.run("get_unit")] == ["2 km", ["km", None]]


def test_praisonai_injected_state_matches_library(load_tools):
    source = """
        from praisonaiagents import tool
        from praisonaiagents.tools import Injected

        @tool(name="get_session")
        def read(topic: str, state: Injected[dict], limit: int = 1):
            state["count"] = state.get("count", 0) + 1
            return [topic, state]
    """
    library_source = """
        async def _get_schemas(): return {read.name: read.get_schema()["function"]["parameters"]}
        async def _call_tool(name, arguments): return read.run(**arguments)
    """
    executor = load_tools(PRAISONAI_REQUIREMENT, source, ["get_session"], library_source)
    assert_matches_library(executor, {"get_session": {"topic": "a"}})
    assert executor.run("get_session", {"topic": "a"}) == ["a", {"count": 1}]


def test_praisonai_tools_are_listed_and_called(load_tools):
    source = """
        from praisonai_tools import BaseTool, ToolResult
        from praisonaiagents import tool
        from praisonaiagents.tools import Injected

        class CalculatorTool(BaseTool):
            name = "calculator"
            description = "Perform basic math operations"
            def _run(self, operation: str) -> str: return "42"

        class Checker(BaseTool):
            def run(self, ids: list[int]): return ToolResult(output=sum(ids))

        @tool(name="find", description="Find it")
        def search(query: str, state: Injected[dict] = None): return query
    """
    executor = load_tools(PRAISONAI_REQUIREMENT, source, ["calculator", "Checker", "find"])
    assert executor.run("CalculatorTool", {"operation": "6 * 7"}) == "42"
    assert executor.run("Checker", {"ids": ["1", 2]})["output"] == 3
    assert (list(get_parameter_schemas(executor, "find")), executor.run("find", {"query": "x"})) == (["query"], "x")


def test_installed_praisonai_tools_are_listed_and_run_without_host_import(write_file, monkeypatch):
    setup_options = SetupOptions(
        partial(run_build_command, "praisonai", Policy()), requirements=(PRAISONAI_REQUIREMENT,)
    )
    _, environment = prepare_environment(RequirementSet(), setup_options)
    monkeypatch.setattr(sys, "path", [*environment.site_packages, *sys.path])
    write_file("notes.txt", "file content")
    with ToolResolver(policy=Policy(read=".")) as resolver:
        sources = resolver.list_available_sources()
        assert (sources["internet_search"], sources["EmailTool"]) == ("builtin", "external")
        assert "file content" in resolver.resolve("read_file")("notes.txt")
        assert "42" in str(resolver.resolve("CalculatorTool", instantiate=True)(action="multiply", a=6, b=7))
    assert not [name for name in sys.modules if name.startswith("praisonai")]
