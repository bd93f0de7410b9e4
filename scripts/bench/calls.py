"""Times calls to running workers, `map`, `scope="call"` and large values, beside Bubblewrap and Monty."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import peers
from rows import run_suite, scale_count
from timing import Action, ActionFactory, Case, Measured, Peer, Schedule, run_comparison
from workloads import (
    CALL_CASES,
    PRICE_CASE,
    TOOLS_SOURCE,
    WORDS_CASE,
    build_call_case,
    generate_map_cases,
    prepare_call,
)

from toolrun import Executor, ToolResolver

JsonLoop = partial(Peer, "Bubblewrap loop", peers.prepare_json_loop)
MsgpackLoop = partial(Peer, "Bubblewrap loop with msgpack", peers.prepare_msgpack_loop)
Monty = partial(Peer, "Monty", peers.prepare_monty_call)
MontyInChunks = partial(
    Peer, "Monty in chunks", *(partial(peers.prepare_monty_chunks, chunk_size=size) for size in (250, 2000))
)


@contextmanager
def prepare_first_calls(prepare_one_call: ActionFactory, case: Case) -> Iterator[Action]:
    """Start a worker with one call, and yield an action that makes the next `case.item_count` calls."""

    def make_calls() -> object:
        for _ in range(case.item_count):
            result = call_tool()
        return result

    with prepare_one_call(case) as call_tool:
        call_tool()
        yield make_calls


@contextmanager
def prepare_async_calls(case: Case) -> Iterator[Action]:
    """Yield an action that makes `case.item_count` sequential `arun` calls."""

    async def make_calls() -> object:
        for _ in range(case.item_count):
            result = await executor.arun(case.operation, case.arguments)
        return result

    with Executor() as executor, asyncio.Runner() as runner:
        yield lambda: runner.run(make_calls())


@contextmanager
def prepare_map(case: Case) -> Iterator[Action]:
    """Start one worker, and yield an action that maps the tool of `case` over its items."""
    with Executor() as executor:
        executor.add(case.operation)
        yield lambda: list(executor.map(case.operation, case.arguments))


@contextmanager
def prepare_proxy_call(case: Case) -> Iterator[Action]:
    """Yield an action that calls a proxy function of a `ToolResolver`."""
    resolver = ToolResolver()
    with resolver.executor:
        yield partial(resolver.resolve(case.operation), **case.arguments)


@contextmanager
def prepare_function_call(case: Case) -> Iterator[Action]:
    """Yield an action that calls a function from `Executor.functions`."""
    with Executor() as executor:
        yield partial(executor.functions([case.operation])[0], **case.arguments)


@contextmanager
def prepare_string_echo(case: Case) -> Iterator[Action]:
    """Yield an action that echoes the items of `case`, with strings instead of its `bytes` or integer keys."""

    def echo_strings() -> object:
        start_time = time.perf_counter()
        result = call_tool()
        return Measured(time.perf_counter() - start_time, case.expected if len(result) == len(strings) else result)

    value = case.expected
    strings = {str(key): value[key] for key in value} if isinstance(value, dict) else [item.decode() for item in value]
    with prepare_call(replace(case, arguments={"value": strings})) as call_tool:
        yield echo_strings


def compare_warm_calls() -> None:
    """Report the rows for one call to a running worker."""
    warm_peers = JsonLoop(target=0.5), Monty(target=0.4), MsgpackLoop()
    run_comparison("Warm call, back to back", CALL_CASES, prepare_call, *warm_peers)
    run_comparison(
        "Warm call, mean of the first thousand",
        [replace(case, item_count=scale_count(1000)) for case in CALL_CASES],
        partial(prepare_first_calls, prepare_call),
        *(Peer(peer.name, partial(prepare_first_calls, *peer.factories)) for peer in warm_peers[:2]),
        schedule=Schedule(is_first_use=True),
    )
    for title, schedule in (
        ("Warm call on one core", Schedule(is_single_core=True)),
        ("Warm call, 5 ms apart", Schedule(pause_seconds=0.005, round_seconds=0.12)),
    ):
        run_comparison(title, CALL_CASES, prepare_call, JsonLoop(target=1.25), Monty(), schedule=schedule)
    cases = [replace(case, item_count=scale_count(200)) for case in CALL_CASES]
    run_comparison("Warm `arun`", cases, prepare_async_calls, Peer("Monty", peers.prepare_monty_async, target=0.15))
    for title, factory in (
        ("Warm call through a `ToolResolver`", prepare_proxy_call),
        ("Warm call through `functions()`", prepare_function_call),
        ("Warm call with a CPU limit", partial(prepare_call, cpu=5)),
    ):
        run_comparison(title, [PRICE_CASE, WORDS_CASE], factory, Peer("Plain `run`", prepare_call))


def compare_map() -> None:
    """Report the rows for `map`."""
    for title, case, target, schedule in (
        ("`map` of the price tool, per item", PRICE_CASE, 0.5, Schedule()),
        ("`map` of the word counter, per item", WORDS_CASE, 0.5, Schedule()),
        ("`map` of the price tool, the first time", PRICE_CASE, None, Schedule(is_first_use=True)),
        ("`map` of the price tool on one core", PRICE_CASE, None, Schedule(is_single_core=True)),
    ):
        cases = generate_map_cases(case)
        run_comparison(title, cases, prepare_map, MontyInChunks(target=target), schedule=schedule)


def compare_call_scope() -> None:
    """Report the row for a new process per call."""
    pools = ({}, {"pre_warm": 2, "max_processes": 4})
    monty = Peer("Monty", *(partial(peers.prepare_monty_new_process, **options) for options in pools), target=0.5)
    run_comparison('`scope="call"`, back to back', CALL_CASES, partial(prepare_call, scope="call"), monty)


def generate_text_cases(megabytes: int) -> Iterator[Case]:
    """Yield the cases that echo `megabytes` of ASCII and of other text."""
    for name, word in (("ASCII", "word "), ("non-ASCII", "слово 言葉 ")):
        yield build_call_case(name, "echo", value=word * scale_count(megabytes * 10**6 // len(word.encode())))


def generate_record_cases() -> Iterator[Case]:
    """Yield the cases that echo 100,000 flat and nested records."""
    indexes = range(scale_count(100_000))
    yield build_call_case("flat", "echo", value=[{"id": index, "name": f"name {index}"} for index in indexes])
    yield build_call_case("nested", "echo", value=[{"id": index, "point": [index / 7, 0.5]} for index in indexes])


def generate_unusual_cases() -> Iterator[Case]:
    """Yield the cases that echo 100,000 small `bytes` items and integer keys."""
    indexes = range(scale_count(100_000))
    yield build_call_case("bytes", "echo", value=[b"item %d" % index for index in indexes])
    yield build_call_case("integer keys", "echo", value={index: f"item {index}" for index in indexes})


def compare_values() -> None:
    """Report the rows for large and unusual values."""
    schedule = Schedule(warm_up_count=1, round_count=3)
    for megabytes in (1, 8, 32):
        title, cases = f"Echo of {megabytes} MB of text", generate_text_cases(megabytes)
        run_comparison(title, cases, prepare_call, Monty(target=0.5), MsgpackLoop(), schedule=schedule)
    loops = JsonLoop(), MsgpackLoop()
    run_comparison("Echo of 100,000 records", generate_record_cases(), prepare_call, *loops, schedule=schedule)
    title = "Echo of 100,000 small items with `bytes` or integer keys"
    strings = Peer("The same with strings", prepare_string_echo, target=2)
    run_comparison(title, generate_unusual_cases(), prepare_call, strings, schedule=schedule)
    nested_value: object = "leaf"
    for depth in range(100):
        nested_value = {"inner": [nested_value]} if depth % 2 else [nested_value]
    cases = [build_call_case("lists and dicts", "echo", value=nested_value)]
    run_comparison("Echo of a value nested 150 levels deep", cases, prepare_call, *loops)


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    compare_warm_calls()
    compare_map()
    compare_call_scope()
    compare_values()


if __name__ == "__main__":
    run_suite(main)
