"""The tools and arguments that several suites share. Monty can run them, because they need no import."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rows import scale_count
from timing import Action, Case

from toolrun import Executor, Policy

TOOLS_SOURCE = """
def compute_price(amount, rate):
    return {"total": amount * (1 + rate), "currency": "EUR"}

def count_words(text: str):
    counts = {}
    for word in text.split():
        counts[word] = counts.get(word, 0) + 1
    return {"words": sum(counts.values()), "unique": len(counts)}

def filter_orders(orders: list[dict], status: str, limit: int = 10):
    return [order for order in orders if order["status"] == status][:limit]

def echo(value):
    return value
"""
_tools: dict[str, Any] = {}
exec(TOOLS_SOURCE, _tools)


def build_call_case(name: str, tool: str, **arguments: object) -> Case:
    """Return the case that calls `tool` with `arguments`."""
    return Case(name, tool, arguments, _tools[tool](**arguments))


def generate_map_cases(case: Case) -> Iterator[Case]:
    """Yield the case that calls the tool of `case` for 50,000 items, which differ in their first argument."""
    name, value = next(iter(case.arguments.items()))
    items = [case.arguments | {name: value + type(value)(index)} for index in range(scale_count(50_000))]
    yield Case(case.name, case.operation, items, [_tools[case.operation](**item) for item in items], len(items))


PRICE_CASE = build_call_case("price", "compute_price", amount=19.99, rate=0.2)
WORDS_CASE = build_call_case("words", "count_words", text="the quick brown fox jumps over the lazy dog")
ORDERS = [{"id": index, "status": ("open", "paid")[index % 2], "tags": ["a", "b"]} for index in range(10)]
CALL_CASES = [PRICE_CASE, WORDS_CASE, build_call_case("orders", "filter_orders", orders=ORDERS, status="paid")]


@contextmanager
def prepare_call(case: Case, tools: str = "tools.py", **policy: Any) -> Iterator[Action]:
    """Yield an action that calls the tool of `case` on one executor, whose policy has the fields `policy`."""
    with Executor(tools, policy=Policy(**policy)) as executor:
        yield partial(executor.run, case.operation, case.arguments)
