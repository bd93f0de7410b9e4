"""Annotations of registered functions. Each test runs a host program whose module the worker never imports."""

import json
import subprocess
import sys

import pytest

DEFINITIONS = """
import dataclasses, inspect, json, sys, threading
from typing import TYPE_CHECKING, Annotated, NewType
from typing_extensions import Sentinel, TypedDict
from toolrun import Tool

if TYPE_CHECKING:
    from pathlib import Path
    from absent_package import Client
    from models import Point

lock = threading.Lock()
MISSING = Sentinel("MISSING")
Count = NewType("Count", int)
type Tree[T] = T | list[Tree[T]]

@dataclasses.dataclass
class Job:
    path: Path
    parents: list["Job"] | MISSING = MISSING

class Scores(TypedDict, extra_items=int):
    path: Path

def log_calls(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@log_calls
def double(count: Count | MISSING = MISSING, path: Annotated[Path, "lock"] = None):
    return "missing" if count is MISSING else count * 2

def convert(job: Job, scores: Scores, tree: Tree[int], point: Point, paths: list["Path"], client: Client = None):
    return [job.parents[0].path.name, scores["path"].name, scores["a"], tree, point.x, paths[0].name, client]

def run_tools():
    proxy = Tool("double", function=double).function
    job = {"path": "a", "parents": [{"path": "a/b"}]}
    tool = Tool("convert", function=convert)
    assert tool.parameters["properties"]["point"]["properties"] == {"x": {"type": "integer"}}
    converted = tool.function(job, {"path": "c/d", "a": "1"}, [["2"]], {"x": "3"}, ["e/f"], "4")
    unwrapped = Tool("unwrapped", function=double.__closure__[0].cell_contents).function
    default = inspect.signature(unwrapped).parameters["count"].default
    print(json.dumps([proxy(count="5"), proxy(), unwrapped(default), converted, "models" in sys.modules]))
"""


def run_program(path):
    process = subprocess.run([sys.executable, path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("is_main", [True, False])
def test_worker_resolves_deferred_annotations_sentinels_and_decorators(write_file, header, is_main):
    write_file("models.py", "import dataclasses\n@dataclasses.dataclass\nclass Point:\n    x: int")
    write_file("definitions.py", header + DEFINITIONS)
    program = write_file("app.py", (header + DEFINITIONS if is_main else "from definitions import *\n") + "run_tools()")
    assert run_program(program) == [10, "missing", "missing", ["b", "d", 1, [[2]], 3, "f", "4"], False]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="registered functions run on the host's Python")
def test_lazy_imports_stay_unresolved_in_host_and_resolve_in_worker(write_file):
    write_file("rates.py", "lazy import base\nUNSET = sentinel('UNSET')\ndef get_rate(): return base.RATE")
    write_file("base.py", "RATE = 3")
    write_file("labels.py", "LABEL = 'label'")
    program = write_file(
        "app.py",
        """
        __lazy_modules__ = ["labels"]
        import json, sys
        import labels
        lazy import absent_package
        lazy import xml.dom.minidom
        lazy import xml.sax.saxutils
        lazy import email.mime.text as mime_text
        lazy from decimal import Decimal
        lazy from os import environ
        lazy from rates import get_rate
        from toolrun import Tool

        ABSENT = sentinel("ABSENT")
        TABLE = frozendict(a=1)

        def price(amount: Decimal, client: absent_package.Client | ABSENT = ABSENT):
            if client is not ABSENT:
                absent_package.connect()
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            texts = [xml.sax.saxutils.escape("<"), mime_text.MIMEText("b").get_payload(), labels.LABEL]
            return [amount * get_rate(), tag, *texts, TABLE, "PYTEST_CURRENT_TEST" in environ]

        result = Tool("price", function=price).function("1.5")
        print(json.dumps([result, sorted({"rates", "labels", "xml.dom.minidom"} & sys.modules.keys())]))
        """,
    )
    assert run_program(program) == [["4.5", "a", "&lt;", "b", "label", {"a": 1}, False], []]


PROGRAM_HEADER = """
import json, logging, sys, threading
from collections.abc import Callable
from typing import TYPE_CHECKING
from toolrun import Tool
if TYPE_CHECKING:
    from collections.abc import Sequence
    from decimal import Decimal
    from pathlib import Path

def call_tool(function, **arguments):
    return Tool("tool", function=function).function(**arguments)
"""
PYDANTIC_MODELS = """
import pydantic
class Priced(pydantic.BaseModel):
    price: Decimal
class Order(Priced):
    items: list[Item]
class Item(pydantic.BaseModel):
    path: Path
class Box(pydantic.BaseModel):
    label: Label
class Label(pydantic.BaseModel):
    size: int

def total(order: Order):
    return [order.price * 2, order.items[0].path.name, Box(label={"size": "3"}).label.size]
print(json.dumps(call_tool(total, order={"price": "1.5", "items": [{"path": "a/b"}]})))
"""
UNPICKLABLE_ANNOTATIONS = """
class Store:
    lock = threading.Lock()
def add(values: Sequence[int], store: Store | None = None): return [sum(values), store]
def double(count: int, store: Store = None) -> Store: return count * 2

messages = []
logging.getLogger("toolrun").addFilter(lambda record: messages.append(record.getMessage()))
results = [call_tool(add, values=["1", 2]), call_tool(double, count="5"), len(messages)]
results.append(call_tool(add, values=[], store="5"))
print(json.dumps([*results, "cannot pickle '_thread.lock'" in messages[0]]))
"""
TYPE_PARAMETERS = """
from typing_extensions import TypedDict
type Row[*Ts] = tuple[int, *Ts]
class Paths(TypedDict, extra_items="Path"): ...

def log_calls[**P, R](function: Callable[P, R]):
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)
    return wrapper

@log_calls
def convert[T: Path, U: (int, Path), *Ts](
    bounded: T, constrained: U, items: tuple[int, *Ts], row: Row[int], paths: Paths
):
    return [bounded.name, constrained.name, items, row, paths["a"].name]
result = call_tool(convert, bounded="a/b", constrained="c/d", items=["1", "2"], row=["1", "2"], paths={"a": "e/f"})
print(json.dumps(result))
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param(PYDANTIC_MODELS, ["3.0", "b", 3], id="incomplete_pydantic_models"),
        pytest.param(UNPICKLABLE_ANNOTATIONS, [[3, None], 10, 0, [0, "5"], True], id="unpicklable_annotations"),
        pytest.param(TYPE_PARAMETERS, ["b", "d", [1, "2"], [1, 2], "f"], id="type_parameters"),
    ],
)
def test_annotations_unsupported_by_cloudpickle_reach_worker(write_file, header, source, expected):
    assert run_program(write_file("app.py", header + PROGRAM_HEADER + source)) == expected
