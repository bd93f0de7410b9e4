"""Selection of the tools in a source file."""

import inspect
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolrun import Executor, SetupError, ToolResolver
from toolrun_runtimes.source_files.scanner import scan_source

# Each value is a source file and the names of its tools.
SCAN_CASES = {
    "public functions": (
        "from os import getcwd\ndef a(): ...\nasync def b(): ...\ndef _c(): ...\nclass D: ...",
        "a b",
    ),
    "conditional definitions": ("try:\n def a(): ...\nfinally: ...\nif __name__ == '__main__':\n def b(): ...", "a"),
    "__all__": ("__all__ = ['a', 'N']\nN = 1\ndef a(): ...\ndef b(): ...", "a"),
    "tool list": ("def a(): ...\ndef b(): ...\nTOOLS = [a]", "a"),
    "tool dict": ("def a(): ...\ndef b(): ...\nTOOL_MAP = {'first': a}", "first"),
    "assigned callables": (
        "import functools\ndef _f(x): ...\ndef _m():\n def g(): ...\n return g\n"
        "a = functools.partial(_f, 1)\nb = _m()\nc = lambda: 1\nd = _f\ne = _f(1)",
        "a b c d",
    ),
    "generic tool decorator": ("from x import tool as t\n@t\ndef a(): ...\ndef helper(): ...", "a"),
    "declared names": (
        "from crewai.tools import tool\nN = 'n'\n@tool('Two words')\ndef a(): ...\n@tool(name=N)\ndef b(): ...",
        "Two words,n",
    ),
    "builder call": (
        "from langchain_core.tools import StructuredTool, Tool\ndef f(): ...\ndef g(): ...\n"
        "x = StructuredTool.from_function(f)\ntools = [x, Tool(name='y', func=g)]",
        "f y",
    ),
    "registration call": ("def a(): ...\ndef b(): ...\ndef c(): ...\ns.add_tool(a)\ns.tool(name='z')(b)", "a z"),
    "class and instance": (
        "from crewai.tools import BaseTool\nclass T(BaseTool):\n name: str = 't'\n def _run(self): ...\n"
        "obj = T(k=1)\ndef helper(): ...",
        "t",
    ),
    "abstract base class": (
        "from smolagents import Tool\nclass B(Tool): ...\nclass T(B):\n name = 't'\n def forward(self): ...",
        "t",
    ),
    "PraisonAI classes and functions": (
        "from praisonai_tools import BaseTool, EmailTool\nclass T(BaseTool):\n def run(self): helper()\n"
        "def helper(): ...\ndef a(): ...",
        "EmailTool T a",
    ),
    "class and wrapper function": (
        "from praisonai_tools import BaseTool\nclass T(BaseTool):\n name = 'a'\n def run(self): ...\n"
        "def a(): T().run()",
        "T a",
    ),
    "Open WebUI": (
        "class Tools:\n class Valves: ...\n def a(self): ...\n def _b(self): ...\ndef c(): ...",
        "a",
    ),
    "decorated class": ("from x import tool\n@tool\nclass A: ...\nclass B: ...\ndef c(): ...", "A"),
    "decorated methods": (
        "from x import tool\nclass B:\n @tool('n')\n def a(self): ...\n def b(self): ...\nclass K(B):\n"
        " def __init__(self, key): ...\nk = K(1)\nclass G:\n @tool\n def c(text): ...",
        "c n",
    ),
    "registered method": ("class K:\n def a(self): ...\n def b(self): ...\nk = K()\ns.tool(name='n')(k.a)", "n"),
    "Agno toolkit": (
        "from agno.tools import Toolkit\nclass K(Toolkit):\n def __init__(self):\n  super().__init__(tools=[self.a])\n"
        "  self.register(self.b, name='n')\n  self.c()\n def a(self): ...\n def b(self): ...\n def c(self): ...\n"
        "k = K()\ntools = [k]",
        "a n",
    ),
    "LlamaIndex tool spec": (
        "from llama_index.core.tools.tool_spec.base import BaseToolSpec\nclass S(BaseToolSpec):\n"
        " spec_functions = ['a', ('b', 'ab')]\n def a(self): ...\n def b(self): ...\n async def ab(self): ...",
        "a b",
    ),
    "LlamaIndex metadata": (
        "from llama_index.core import StorageContext as C\nfrom llama_index.core.tools import FunctionTool as F\n"
        "def f(): ...\nc = C.from_defaults()\nx = F(f, metadata=ToolMetadata('text', name='n'))",
        "n",
    ),
    "toolset": (
        "from pydantic_ai import Agent, FunctionToolset, Tool\ndef a(): ...\ndef b(): ...\ndef c(): ...\ndef d(): ...\n"
        "s = FunctionToolset(tools=[a, Tool(b, name='n')])\ng = Agent(toolsets=[FunctionToolset([c])])",
        "a c n",
    ),
    "agent": (
        "from google.adk import Agent\nfrom google.adk.tools import google_search\ndef a(): ...\ndef b(): ...\n"
        "items = [a, google_search]\nroot_agent = Agent(name='x', tools=items, before_tool_callback=b)",
        "a",
    ),
    "ADK functions and builders": (
        "from google.adk.tools import FunctionTool\ndef a(): helper()\ndef b(): ...\ndef helper(): ...\n"
        "x = FunctionTool(b)",
        "a b",
    ),
    "library instance": (
        "from langchain_community.tools import SleepTool\nfrom x import tool\nnap = SleepTool()\nused = SleepTool()\n"
        "@tool\ndef a(): used.run()",
        "a nap",
    ),
    "unpacked tool list": ("def a(): ...\ndef b(): ...\ndef c(): ...\nTOOLS = [a, *others, b, lambda: 1]", "a b"),
    "dict of imported methods": (
        "from service import S\nHANDLERS = {'n': S.a}\ndef get_handlers(): return HANDLERS\n"
        "def dispatch(name, arguments): return HANDLERS[name](**arguments)",
        "n",
    ),
    "dict of local methods": ("class S:\n def a(self): ...\ns = S()\nAPI = {'n': s.a}\ndef helper(): ...", "n"),
    "dicts that are not tool lists": (
        "import math\nfrom x import settings, Color\nTOOL_CONFIG = {'url': settings.url}\nACTIONS = {'r': Color.RED}\n"
        "FUNCTIONS = {'sin': math.sin}\ndef a(): ...\nCOMMANDS = {'a': a}\ndef b(key): return COMMANDS[key]()",
        "a b",
    ),
    "unknown wrapper": (
        "from x import Skill, make_tool\ndef f(): ...\ndef g(): ...\ndef h(): ...\ndef i(): ...\ndef helper(): ...\n"
        "x = Skill(name='a', func=f)\nTOOLS = [Skill(g, name='b')]\ny = make_tool(name='c', run=h)\n"
        "registry.add(Skill(name='d', handler=i))",
        "a b c d",
    ),
    "calls that are not wrappers": (
        "from threading import Thread\nfrom x import Agent\ndef a(): ...\n"
        "def b(): ...\nt = Thread(name='t', target=a)\n"
        "scheduler.add_job(func=a, name='j')\ng = Agent(name='g', description='d', on_start=a)",
        "a b",
    ),
}
# Each value is a source file, the name of the marked object that is not listed, and a part of the reason.
SKIP_CASES = {
    "private function": ("from x import tool\n@tool\ndef _a(): ...", "_a", "private name"),
    "rebound function": ("@s.tool(name='a')\ndef f(): ...\n@s.tool(name='b')\ndef f(): ...", "a", "later definition"),
    "required constructor argument": (
        "class K:\n def __init__(self, key): ...\n @tool\n def a(self): ...",
        "a",
        "instance of `K`",
    ),
    "unassigned instance": (
        "class K:\n def __init__(self, key=1): ...\n @tool\n def a(self): ...\nuse(K(2))",
        "a",
        "instance of `K`",
    ),
    "builder in a function": (
        "from langchain_core.tools import Tool\ndef get_tools():\n return [Tool(name='a', func=len)]",
        "a",
        "inside `get_tools`",
    ),
    "library toolkit": (
        "from agno.tools.shell import ShellTools\nshell = ShellTools()\ntools = [shell]",
        "shell",
        "toolkit",
    ),
    "hosted tool": ("from agents import WebSearchTool\nsearch = WebSearchTool()", "search", "needs an agent"),
    "library instance": (
        "from crewai_tools import FileReadTool\nread = FileReadTool()\n@tool\ndef a(): read.run()",
        "read",
        "not selected",
    ),
    "toolset class": (
        "from google.adk.tools.base_toolset import BaseToolset\nclass S(BaseToolset):\n def get_tools(self): ...",
        "S",
        "toolkit",
    ),
    "class without run method": ("from crewai.tools import BaseTool\nclass T(BaseTool): ...", "T", "no run method"),
}


def list_local_tool_names(resolver=None):
    return [tool.name for tool in (resolver or ToolResolver()).list_definitions() if tool.source == "local"]


@pytest.mark.parametrize(("source", "expected_names"), SCAN_CASES.values(), ids=SCAN_CASES)
def test_scan_lists_tools_and_omits_helper_functions(write_file, source, expected_names):
    write_file("tools.py", source)
    assert sorted(list_local_tool_names()) == expected_names.split("," if "," in expected_names else " ")


@pytest.mark.parametrize("case_name", sorted(SCAN_CASES.keys() - {"library instance"}))
def test_listed_tools_are_not_reported_as_skipped(case_name):
    assert scan_source(SCAN_CASES[case_name][0].encode()).skipped_tools == ()


@pytest.mark.parametrize(("source", "name", "reason"), SKIP_CASES.values(), ids=SKIP_CASES)
def test_marked_object_that_is_not_listed_is_reported(write_file, source, name, reason):
    write_file("tools.py", source)
    resolver = ToolResolver()
    assert name not in list_local_tool_names(resolver)
    [problem] = resolver.problems()
    assert f"the tool `{name}`" in problem and reason in problem
    with pytest.raises(SetupError, match=reason):
        resolver.find_tool(name)


def test_methods_and_wrapped_functions_are_called(write_file):
    write_file("service.py", "class Shelf:\n @staticmethod\n def count(extra: int): return 3 + extra")
    source = """
        from typing import NamedTuple
        from service import Shelf

        def tool(function): return function

        class Skill:
            def __init__(self, name, func): self.options = {"name": name, "func": func}
            def run(self, context, payload): raise NotImplementedError

        class Action(NamedTuple):
            name: str
            handler: object

        class Counter:
            def __init__(self, total): self.total = total
            @tool
            def increment(self, step: int):
                self.total += step
                return self.total

        class Text:
            def __init__(self, unused): ...
            @tool
            def reverse(text: str): return text[::-1]

        def double(n: int): return 2 * n

        counter = Counter(10)
        skill = Skill(name="twice", func=double)
        TOOLS = [Action(name="negate", handler=lambda n: -n)]
        HANDLERS = {"count_books": Shelf.count}
    """
    write_file("tools.py", source)
    with Executor() as executor:
        assert sorted(list_local_tool_names(executor.resolver)) == [
            "count_books",
            "increment",
            "negate",
            "reverse",
            "twice",
        ]
        assert [executor.run("increment", {"step": "1"}) for _ in range(2)] == [11, 12]
        assert [executor.run("twice", {"n": "2"}), executor.run("double", {"n": 3})] == [4, 6]
        assert [executor.run("negate", {"n": 1}), executor.run("count_books", {"extra": "1"})] == [-1, 4]
        assert executor.run("reverse", {"text": "ab"}) == "ba"


def test_context_under_type_checking_is_injected_without_its_framework(write_file):
    source = """
        from __future__ import annotations
        from typing import TYPE_CHECKING, Optional
        if TYPE_CHECKING:
            import strands
            from google.adk.tools import BaseTool, ToolContext as Context

        def double(n: int, first: Context, second: Optional[strands.ToolContext] = None):
            return [2 * n, first.function_call_id == second.tool_use["toolUseId"]]
    """
    write_file("tools.py", source)
    with Executor() as executor:
        assert list(executor.describe("double").input_schema["properties"]) == ["n"]
        assert list(inspect.signature(executor.resolver.resolve("double")).parameters) == ["n"]
        assert executor.run("double", {"n": 2}) == [4, True]


def test_listing_does_not_execute_source(write_file, project):
    write_file("tools.py", f"open({str(project / 'ran')!r}, 'w')\nimport not_installed\ndef a(): ...")
    assert ToolResolver().find_tool("a").get_group(False).tool_names == ("a",)
    assert os.listdir(project) == ["tools.py"]


def test_tool_is_found_by_class_and_instance_name(write_file):
    write_file("tools.py", SCAN_CASES["class and instance"][0])
    resolver = ToolResolver()
    assert resolver.find_tool("t") is resolver.find_tool("T") is resolver.find_tool("obj")


def test_reexported_tools_are_listed_once(write_file):
    write_file("lib/impl.py", 'def increment(x: int):\n "Add one."\n return x + 1\ndef unlisted(): ...')
    write_file("tools/__init__.py", "from .get_one import get_one")
    write_file("tools/get_one.py", "def get_one(): return 1")
    write_file(
        "tools/more.py",
        "from lib.impl import increment, unlisted\nfrom statistics import mean\n__all__ = ['increment', 'mean']",
    )
    with Executor() as executor:
        assert sorted(list_local_tool_names(executor.resolver)) == ["get_one", "increment", "mean"]
        assert executor.resolver.find_tool("increment").description == "Add one."
        assert [executor.run("increment", {"x": "1"}), executor.run("mean", {"data": [1, 3]})] == [2, 2]


def test_nested_tool_raises_setup_error(write_file):
    write_file("tools.py", "def register(server):\n @server.tool()\n def hidden(): ...")
    with pytest.raises(SetupError, match="line 3: the tool `hidden` is inside `register`"):
        ToolResolver().find_tool("hidden")


def test_duplicate_tool_name_error_reports_both_locations(write_file):
    write_file("tools.py", "def duplicate(): ...")
    write_file("tools/other.py", "def unique(): ...\ndef duplicate(): ...")
    assert list_local_tool_names() == ["unique"]
    with pytest.raises(SetupError, match=r"tools\.py, line 1 and in .*other\.py, line 2"):
        ToolResolver().find_tool("duplicate")


SAMPLE_STATEMENTS = [line for source, _ in SCAN_CASES.values() for line in source.replace("\n ", "\0").split("\n")]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(SAMPLE_STATEMENTS), max_size=14))
def test_every_listed_tool_resolves(write_file, statements):
    write_file("tools.py", "\n".join(statements).replace("\0", "\n "))
    resolver = ToolResolver()
    for name in list_local_tool_names(resolver):
        assert name in resolver.find_tool(name).get_group(False).tool_names
        assert resolver.resolve(name, instantiate=True).__name__ == name
