"""The proof accepts ordinary pure tools, and rejects every way to keep state."""

import pytest

from toolrun_runtimes.source_files.ast_parsing import MAX_UNREDUCED_SOURCE_BYTES
from toolrun_runtimes.source_files.import_graph import ImportGraph
from toolrun_runtimes.source_files.statelessness.proof import StatelessnessProver

HELPER_SOURCE = "import os\nTABLE = {'a': 1}\nclass Config:\n    value = None\ndef join(items): return items\n"

STATELESS_SOURCES = {
    "arithmetic": "def f(a: int, b: float | None = None) -> 'list[int]': return [a + 1 for _ in range(3)]",
    "local containers": """
        import collections
        PUNCTUATION = ".,"
        def f(text: str, limit: int = 10) -> dict:
            counts = {}
            for word in text.lower().split():
                if word := word.strip(PUNCTUATION):
                    counts[word] = counts.get(word, 0) + 1
            return sorted(counts, key=counts.get), collections.Counter(text).most_common(limit)
    """,
    "clocks and generators": """
        import asyncio, time
        from datetime import UTC, datetime
        async def f(seconds):
            await asyncio.sleep(seconds)
            yield datetime.now(UTC).isoformat()
        def g():
            time.sleep(time.process_time())
            raise ValueError(type(g).__name__)
    """,
    "constants": """
        import os, re
        MINUTE = 60
        TIMEOUT = 5 * MINUTE
        URL = os.environ.get("URL", "").rstrip("/")
        PATTERN = re.compile(r"\\w+", re.I | re.M)
        WORDS = frozenset("a b".split())
        def f(text, timeout=TIMEOUT): return PATTERN.findall(text), URL, WORDS, os.environ["KEY"], "A" in os.environ
    """,
    "tables": """
        RATES = {"EUR": 1.1}
        INVERSE = {rate: name for name, rate in RATES.items()}
        CITIES = {"Oslo": {"degrees": 3}}
        OPERATIONS = {"add": lambda a, b: a + b}
        def f(key):
            if key not in RATES:
                raise KeyError(", ".join(CITIES), sorted(RATES))
            return RATES[key], INVERSE.get(1), CITIES[key]["degrees"], {**RATES}, OPERATIONS[key](1, 2)
    """,
    "shadowed table": "ITEMS = []\ndef f(ITEMS): ITEMS.append(1)\ndef g(open): return [id for id in open]",
    "local closure": "def f():\n n = 0\n def g():\n  nonlocal n\n  n += 1\n g()\n return n",
    "logging": """
        import logging, sys
        logging.basicConfig(level=logging.INFO)
        logger = logging.getLogger(__name__)
        def f():
            logger.info("a")
            logging.warning("b")
            print("c", file=sys.stderr)
    """,
    "HTTP GET": """
        import json, requests, urllib.request
        HEADERS = {"Accept": "text/plain"}
        def f(url):
            try:
                response = requests.get(url, headers=HEADERS, timeout=1)
                response.raise_for_status()
            except requests.exceptions.RequestException as error:
                return str(error)
            with urllib.request.urlopen(url, timeout=1) as body:
                return response.json(), json.loads(body.read())
    """,
    "records": """
        from dataclasses import dataclass, field
        from enum import Enum
        from typing import Annotated, Literal
        from pydantic import BaseModel, ConfigDict, Field
        class Unit(str, Enum):
            METER = "m"
        @dataclass(frozen=True)
        class Point:
            x: float
            tags: list[str] = field(default_factory=list)
            @property
            def norm(self): return abs(self.x)
        class Query(BaseModel):
            model_config = ConfigDict(extra="forbid")
            terms: list[str] = []
            limit: int = Field(3, examples=[1])
        class AppError(Exception): ...
        class NotFound(AppError):
            def __init__(self, key):
                super().__init__(key)
                self.key = key
        def f(point: Point, query: Query, unit: Unit = Unit.METER, n: Annotated[int, Field(gt=0)] = 1,
              mode: Literal["open"] = "open"):
            return point.norm, query.terms, query.model_dump(), unit.value
    """,
    "LangChain": """
        from langchain_core.tools import StructuredTool, tool
        @tool("name", parse_docstring=True)
        def f(): ...
        def g(): ...
        TOOLS = [f, StructuredTool.from_function(func=g)]
    """,
    "MCP": """
        from mcp.server.fastmcp import Context, FastMCP
        server = FastMCP("name")
        @server.tool()
        async def f(context: Context): await context.info("a")
        async def g(context): await f(context)
        if __name__ == "__main__":
            server.run()
    """,
    "project imports": "import helper\nfrom helper import *\ndef f(): return helper.join([TABLE['a']]), Config.value",
    "nested import": "def f():\n import math\n return math.sqrt(2)",
    "new syntax": "lazy import json\ndef f(rows): return json.dumps([*row for row in rows])",
}

# The last line of each source is the first that prevents the proof.
STATEFUL_SOURCES = [
    "n = 0\ndef f(): global n",
    # Containers and their aliases.
    *(
        f"T = [1]\ndef f(x): {body}"
        for body in (
            "T.append(1)", "T[0] = 1", "T[0] += 1", "del T[0]", "y = T", "return T", "x(T)", "x(key=T)", "return [T]",
            "return T or x", "return T if x else x", "return T.append", "return sum([], T)", "return max(T, x)",
            "return dict(a=T)", "list.append(T, 1)", "return lambda: T", "x.get(1, T)", "return t'{T}'",
            "return [T for T in x], T", "return [T for T in [T]]", "return lambda T=T: 0", "len = x; len(T)",
            "T.__iadd__([1])", "T.sort()",
        )
    ),
    *(
        f"T = {{'a': [1]}}\ndef f(x): {body}"
        for body in (
            "T['a'].append(1)", "return T.get('a')", "return T.copy()", "return list(T.values())", "return {**T}",
            "return T.keys().mapping", "return T | x",
        )
    ),
    "T = [[1]]\ndef f(): return T[:][0]",
    "T = ([1],)\ndef f(): return T[0]",
    "T = [1]\nU = T + T\ndef f(): return U",
    "T = [1]\nU = T[:]\ndef f(): return U",
    "T = 'a b'.split()\ndef f(): return T",
    "T = 0\nif 1: T = []\ndef f(): return T",
    "T, U = [], []\ndef f(): return U",
    "T = [*x for x in ((1,), (2,))]\ndef f(): return T",
    "T = []\ndef len(x): x.append(1)\ndef f(): len(T)",
    "T = []\nclass A:\n def join(self, x): x.append(1)\ndef f(): A().join(T)",
    "T = sum([[1], [2]], [])",
    "T = max([1], [2])",
    "T = max(*[[1], [2]])",
    "from pydantic import ConfigDict\nT = ConfigDict()\ndef f(): T['a'] = 1",
    "import copy\nT = [1]\ndef f(memo): copy.deepcopy(T, memo)",
    "T = tuple([[1]])",
    "T = dict(a=[])",
    "T = dict.fromkeys('a', [])",
    "T = [*x for x in ([[1]], [[2]])]",
    "T = bytearray(1)",
    "import collections\nT = collections.defaultdict(int)",
    # Iterators and closures.
    "T = (n for n in range(9))",
    "T = iter('ab')",
    "T = [enumerate('ab')]",
    "import itertools\nT = itertools.count()",
    "def create(): ...\nf = create()",
    "F = [lambda: row.append(1) for row in [[1]]]",
    # Functions.
    "def f(x=[]): ...",
    "def f(*, x={}): ...",
    "f = lambda x=[]: x",
    "def f(): f.count = 1",
    "def f(): f.__dict__['count'] = 1",
    "def f(): return f.__globals__",
    "def wrap(function): return function\n@wrap\ndef f(): ...\0",
    "import functools\n@functools.cache\ndef f(): ...\0",
    "from functools import lru_cache",
    "from pydantic import Field\ndef f(x=Field(default=[])): ...",
    "def __getattr__(name): ...",
    # Classes.
    "class A:\n items = []",
    "class A: ...\ndef f():\n alias = A\n alias.value = 1",
    "class A:\n @classmethod\n def set(cls): cls.value = 1",
    "class A:\n def __init__(self): type(self).count = 1",
    "class A:\n def __init__(self):\n  self = A\n  self.count = 1",
    "class A:\n def __init__(self): self.count = 1\ndef f(): A.__init__(f)",
    "class A:\n def __eq__(self, other): ...",
    "class A: ...\nINSTANCE = A()",
    "class A:\n def lower(): return []\nT = A.lower()",
    "class A(metaclass=type): ...",
    "def f(members): return type('A', (), members)",
    *(
        f"def f(members): {body}('A', (), members)"
        for body in ("alias = type; alias", "[type][0]", "type(int)", "alias = type(int); alias", "type[int]")
    ),
    "alias = type",
    "def f(names, bases, members): return list(map(type, names, bases, members))",
    "_A__items = []\nclass A:\n def add(self): __items.append(1)",
    "from pydantic import BaseModel\nfrom typing import Final as Fixed\nclass A(BaseModel):\n items: Fixed[list] = []",
    "from pydantic import BaseModel\nclass A(BaseModel):\n items: 'ClassVar[list]' = []",
    "import enum\nclass A(enum.Enum):\n def _generate_next_value_(*args): return []",
    "import enum\nclass A(enum.Enum):\n B = 1\n def __init__(self, value): self.items = []",
    "import enum\nclass A(enum.Enum): ...\nclass B(A):\n def __init__(self, value): self.items = []",
    "import enum\nclass A: ...\nclass B(A, enum.Enum): ...",
    "import enum\nA = enum.Enum('A', {'B': []})",
    "from dataclasses import dataclass\nclass A: ...\ndef f(): dataclass(A)",
    # Reflection.
    *(f"def f(x): {name}(x)" for name in ("getattr", "setattr", "vars", "globals", "eval", "exec", "__import__", "id")),
    "def f(): return __builtins__",
    "def f(x): return x.gi_frame",
    "def f(x):\n match x:\n  case object(__globals__=names): ...",
    # Libraries and files.
    "def f(): open('a', 'w')",
    "open = open",
    "from pathlib import Path",
    "import os\ndef f(path: 'os.PathLike'): ...",
    "import os\ndef f(): os.environ['A'] = 'b'",
    "from os import environ\ndef f(): environ.update(A='b')",
    "import os\ndef f(): return os.environ",
    "import os\ndef f(): return os",
    "import os\ndef f(): return os.getpid()",
    "import json\ndef f(): json.api_key = 'a'",
    "import random",
    "from math import *",
    "def f():\n import shutil",
    "import math as library\ndef f():\n import os as library\n library.remove('a')",
    "import decimal\ndef f(): decimal.getcontext()",
    "import logging\ndef f(): logging.basicConfig(level=1)",
    "import logging\nlogging.basicConfig(filename='a')",
    "import logging\nlogger = logging.getLogger()\ndef f(): logger.setLevel(1)",
    "import sys\ndef f(): return sys.stdout",
    "import requests\ndef f(url): requests.post(url)",
    "import urllib.request\ndef f(url): urllib.request.urlopen(url, b'')",
    "import asyncio\ndef f(x): asyncio.create_task(x)",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING: import pathlib",
    # Side effects of an import, and values that differ between workers.
    "print('loading')",
    "for n in range(2): pass",
    "import time\nSTART = time.time()",
    "import uuid\nSESSION = str(uuid.uuid4())",
    "import requests\nCONFIG = requests.get('a')",
    "import datetime\ndef f(now=datetime.datetime.now()): ...",
    "def order(x): ...\nT = sorted('ab', key=order)",
    # Frameworks.
    "from unknown import tool",
    *(
        f"from langchain_core.tools import StructuredTool, tool\n@tool\ndef f(): ...\n{source}"
        for source in (
            "def g(): f.args['a'] = 1", "def g(): f.args.clear()", "def g(): alias = f", "def g(x): x(f)",
            "def g(x=f): ...", "T = f.args", "T = lambda: f", "T = f\ndef g(): T.args['a'] = 1",
            "T = [f]\ndef g(): T[0].args['a'] = 1", "T = [f]\ndef g(): return [t.args.clear() for t in T]",
            "def g(): ...\nT = StructuredTool.from_function(func=g)\ndef h(): T.args['a'] = 1",
            "class A:\n @tool\n def g(): ...",
        )
    ),
    "from crewai.tools import tool\n@tool('name', max_usage_count=2)\ndef f(): ...\0",
    "from langchain_community.tools import ShellTool",
    "from fastmcp import FastMCP\nserver = FastMCP()\ndef f(): server.add_tool(f)",
    "from langchain_core.runnables import RunnableConfig",
    # Project imports.
    "import helper\ndef f(): helper.TABLE['a'] = 2",
    "from helper import *\ndef f(): TABLE.clear()",
    "def f():\n from helper import TABLE as alias\n alias.clear()",
    "from helper import os\ndef f(): os.remove('a')",
    "import helper\ndef f(): return helper",
    "import helper\nT = []\ndef f(): helper.join(T).append(1)",
    "import helper\nT = helper.join('a')",
]  # fmt: skip


@pytest.fixture
def find_failure(write_file, project):
    def prove_source(source, helper_source=HELPER_SOURCE):
        write_file("helper.py", helper_source)
        return StatelessnessProver(ImportGraph(str(project))).find_failure([str(write_file("tools.py", source))])

    return prove_source


@pytest.mark.parametrize("name", STATELESS_SOURCES)
def test_pure_code_is_proved_stateless(find_failure, name):
    assert find_failure(STATELESS_SOURCES[name]) is None


def test_failure_names_the_line_that_may_keep_state(find_failure):
    for source in STATEFUL_SOURCES:
        # A NUL marks a source in which the line is a decorator, one before the last.
        line = source.count("\n") + 1 - source.count("\0")
        assert (find_failure(source.rstrip("\0")) or "").startswith(f"tools.py, line {line}: "), source


def test_failure_in_imported_module_names_that_module(find_failure):
    failure = find_failure("def f():\n import helper", "import os\ndef g(): open('a')\ndef h(): input()")
    assert failure == "helper.py, line 2: uses `open`"


def test_import_cycle_and_recursive_variable_terminate(find_failure):
    assert find_failure("from helper import A\ndef f(): return A", "from tools import A")
    assert find_failure("A = [1]\nB = A + A\nA = B + B\ndef f(): return B")


def test_deeply_nested_expression_is_not_proved(find_failure):
    assert "nested too deeply" in find_failure("A = " + " + ".join(["1"] * 2000))


def test_file_that_is_reduced_before_parsing_is_not_proved(find_failure):
    """Reduction removes `T[:][0]`, which has the shape of `T[0][0]` but exposes the inner list."""
    elements = "T[0][0], " * (MAX_UNREDUCED_SOURCE_BYTES // 9)
    assert "not analyzed" in find_failure(f"T = [[1]]\ndef f(): [{elements} T[:][0], 0][-2].append(1)")
