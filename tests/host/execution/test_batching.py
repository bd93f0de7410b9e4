"""`Executor.map`."""

import datetime
import itertools
from pathlib import Path

import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import InvalidArguments, LimitExceeded, ToolError, WorkerCrashed
from toolrun.execution import batch_sender

TOOLS = Path(__file__).with_name("sample_tools.py").read_text()


@pytest.mark.parametrize("name", ["invert", "invert_async"])
def test_map_preserves_order_and_continues_after_failed_item(create_executor, name):
    executor = create_executor(TOOLS)
    numbers = [*range(1, 3000), 0, 5]
    results = executor.map(name, ({"n": n} for n in numbers))
    assert list(itertools.islice(results, 2999)) == [1 / n for n in numbers[:2999]]
    with pytest.raises(ToolError, match=r"Item 2999: .*ZeroDivisionError") as caught:
        next(results)
    assert caught.value.index == 2999 and list(results) == [0.2]
    mixed_results = executor.map(name, [{"n": 1}, {"n": "x"}, "x", {"n": object()}, {"n": 2}], return_exceptions=True)
    assert [type(result) for result in mixed_results] == [
        float,
        InvalidArguments,
        InvalidArguments,
        InvalidArguments,
        float,
    ]


@pytest.mark.parametrize(("failing_input", "error_type"), [(-1, WorkerCrashed), (-2, LimitExceeded)])
def test_crash_or_limit_in_map_fails_only_its_batch(create_executor, failing_input, error_type):
    numbers = [*range(1, 20_000), failing_input, *range(1, 20_000)]
    results = list(create_executor(TOOLS).map("invert", ({"n": n} for n in numbers), timeout=1, return_exceptions=True))
    failed_indexes = [index for index, result in enumerate(results) if isinstance(result, error_type)]
    assert (
        19_999 in failed_indexes
        and len(failed_indexes) <= 4096
        and [results[index].index for index in failed_indexes] == failed_indexes
    )
    assert all(
        result == 1 / n for n, result in zip(numbers, results, strict=True) if not isinstance(result, error_type)
    )


def test_map_is_lazy_and_sequential_for_stateful_tool(create_executor):
    executor, input_counter = create_executor(TOOLS), itertools.count()
    assert list(executor.map("record_value", ({"n": n} for n in range(40))))[::13] == [
        list(range(n + 1)) for n in (0, 13, 26, 39)
    ]
    results = executor.map("invert", ({"n": n + 1} for n in input_counter))
    assert len(list(itertools.islice(results, 1000))) == 1000
    results.close()
    assert next(input_counter) < 50_000


def test_map_with_call_scope_runs_each_item_in_new_process(create_executor):
    assert list(create_executor(TOOLS, scope="call").map("record_value", ({"n": n} for n in range(30)))) == [
        [n] for n in range(30)
    ]


def test_dropping_map_iterator_kills_running_items(create_executor):
    executor, argv = create_executor(TOOLS, scope="call", timeout=600), build_unique_sleep_argv()
    results = executor.map("run_command", [{"argv": ["true"]}, {"argv": argv}])
    next(results)
    assert wait_until(lambda: find_processes(argv))
    del results
    assert wait_until(lambda: not find_processes(argv))


def test_input_iterable_error_is_raised_after_preceding_results(create_executor):
    results = create_executor(TOOLS).map("invert", ({"n": 4 // n} for n in (4, 2, 0)))
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


ECHO_TOOL = "def echo(value):\n    return value"


@pytest.mark.parametrize(
    "value",
    [2**70, "\ud800", {1, 2}, datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), "x" * 2**19],
    ids=lambda value: type(value).__name__,
)
def test_map_converts_each_item_of_list_like_run(create_executor, value):
    executor = create_executor(ECHO_TOOL, workers=1)
    values = [*range(100), value, *range(100)]
    expected_values = [*range(100), executor.run("echo", {"value": value}), *range(100)]
    assert list(executor.map("echo", [{"value": value} for value in values])) == expected_values


def test_map_encodes_each_item_before_generator_modifies_it(create_executor):
    executor, timestamp = create_executor(ECHO_TOOL, workers=1), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)

    def generate_items():
        item = {}
        for value in [timestamp, 1] * 50:
            item["value"] = value
            yield item

    assert list(executor.map("echo", generate_items())) == [executor.run("echo", {"value": timestamp}), 1] * 50


def test_map_of_fast_items_starts_at_most_one_worker_per_core(create_executor, monkeypatch):
    # On a loaded machine, any item can appear to be slow.
    monkeypatch.setattr(batch_sender, "_MIN_SLOW_SECONDS", 60)
    monkeypatch.setattr(batch_sender, "_CPU_COUNT", 2)
    executor = create_executor(ECHO_TOOL, workers=8)
    executor.add("echo")
    assert list(executor.map("echo", [{"value": 1}] * 20_000)) == [1] * 20_000
    assert executor.stats()["echo"].workers <= 3


def test_map_starts_more_workers_while_first_item_runs(create_executor):
    executor = create_executor(TOOLS, timeout=20, workers=4)
    assert list(executor.map("wait_at_barrier", [{"name": name, "count": 4} for name in "abcd"])) == list("abcd")
