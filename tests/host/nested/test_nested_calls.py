"""Code that calls tools and host functions, through each of the four ways to run code."""

import asyncio
import datetime
import sqlite3
import threading
import time
from functools import partial

import pytest

from support.waiting import wait_until
from toolrun import Executor, InvalidArguments, LimitExceeded, Policy, ToolError, ToolNotFound, WorkerCrashed

CREDENTIAL = "value-of-the-api-key"
TOOLS_SOURCE = """
import asyncio
import os

arrivals = []

def add(a: int, b: int = 1):
    return a + b

def get_key(should_raise: bool = False):
    if should_raise:
        raise ValueError(os.environ["API_KEY"])
    return {"key": os.environ["API_KEY"]}

async def wait_for_peers(count: int):
    arrivals.append(1)
    while len(arrivals) < count:
        await asyncio.sleep(0.001)
    return len(arrivals)
"""
# Sends a request without the checks of the worker.
FORGE_SOURCE = """
import sys, time
from toolrun_worker.nested_calls.client import NIL, NestedRequest, encode_value, nested_call_client as client
def forge(call_id, name, action="call", request_id=None, value=([], {})):
    request = NestedRequest(request_id or client._request_id, call_id, action, name, NIL)
    client.connection.send_response(request, encode_value(value))
"""


@pytest.fixture
def executor(create_executor):
    return create_executor(TOOLS_SOURCE)


@pytest.fixture(params=["run_code", "arun_code", "workspace.run_code", "workspace.arun_code"])
def run_code(request, executor):
    """`run_code(source, timeout=..., **options)` returns the value of `source`."""

    def run_source(source, timeout=None, **options):
        runner, method_name = executor, request.param.removeprefix("workspace.")
        if method_name != request.param:
            runner, options = executor.create_workspace(**options), {}
        result = getattr(runner, method_name)(source, timeout=timeout, **options)
        return (asyncio.run(result) if method_name == "arun_code" else result).value

    return run_source


async def double_async(number: int):
    await asyncio.sleep(0)
    return 2 * number


def test_code_calls_tools_and_functions_in_every_form(run_code):
    source = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
alias = add
with ThreadPoolExecutor(4) as pool:
    thread_values = list(pool.map(double, range(20)))
[add(1, 2), add(a=5), await add(1, b=3), await alias(7), double(2), await double(number=3), await join("a", "b", s="-"),
 await asyncio.gather(add.call_async(1, 1), double.call_async(4), join.call_async("c", s="")),
 await asyncio.to_thread(add, 10), sum(thread_values), text_stats.__name__]
"""
    functions = {"double": double_async, "join": lambda *args, **kwargs: kwargs["s"].join(args)}
    value = run_code(source, tools=["add", "text-stats"], functions=functions)
    assert value == [3, 6, 4, 8, 4, 6, "a-b", [2, 8, "c"], 11, 380, "text_stats"]


def test_call_from_the_only_thread_needs_no_eventfd(executor):
    source = "import os\ndel os.eventfd\nnegate(negate(1))"
    assert executor.run_code(source, functions={"negate": lambda number: -number}).value == 1


def test_gathered_calls_overlap(run_code):
    barrier = asyncio.Barrier(3)
    source = """
import asyncio
async def main():
    calls = [meet.call_async() for _ in range(3)] + [wait_for_peers.call_async(4) for _ in range(4)]
    return await asyncio.gather(*calls)
asyncio.run(main())
"""
    value = run_code(source, tools=["wait_for_peers"], functions={"meet": barrier.wait})
    assert sorted(value) == [0, 1, 2, 4, 4, 4, 4]


def test_unfinished_calls_are_cancelled(run_code):
    cancellations = []

    async def wait_forever():
        try:
            await asyncio.Event().wait()
        finally:
            cancellations.append(1)

    source = """
import asyncio
tasks = [asyncio.create_task(wait_forever.call_async()) for _ in range(2)]
await asyncio.sleep(0)
await double(1)
tasks[0].cancel()
await double(2)
"""
    assert run_code(source, functions={"wait_forever": wait_forever, "double": double_async}) == 4
    assert cancellations == [1, 1]


def test_timeout_pauses_during_nested_call_and_then_resumes(executor):
    options = {"functions": {"wait": lambda: time.sleep(1.1)}, "timeout": 0.5}
    result = executor.run_code("import asyncio\nawait wait()\nawait asyncio.sleep(0.02)\n1", **options)
    assert result.value == 1 and result.seconds > 1.1
    with pytest.raises(LimitExceeded) as error:
        executor.run_code("f()\nwhile True: pass", functions={"f": lambda: None}, timeout=0.2)
    assert error.value.limit == "timeout"


def test_other_limits_apply_during_nested_call(create_executor):
    async def wait_forever():
        await asyncio.Event().wait()

    source = "import threading\nthreading.Thread(target=wait_forever).start()\nwhile True: pass"
    with pytest.raises(LimitExceeded) as error:
        create_executor("", cpu=0.2).run_code(source, functions={"wait_forever": wait_forever})
    assert error.value.limit == "cpu"


def test_functions_run_on_thread_of_blocking_caller(executor):
    connection = sqlite3.connect(":memory:")

    def query(sql: str):
        return asyncio.run(double_async(connection.execute(sql).fetchone()[0]))

    async def query_async(sql: str):
        await asyncio.sleep(0.001)
        return connection.execute(sql).fetchall()

    async def run_in_event_loop():
        return run_code().value

    source = (
        "import asyncio\n[query('select 1'), await asyncio.gather(*(f.call_async('select 2') for f in (q, query)))]"
    )
    run_code = partial(executor.run_code, source, functions={"query": query, "q": query_async})
    assert run_code().value == [2, [[[2]], 4]]
    source = "q('select 3')"
    run_code = partial(executor.run_code, source, functions={"q": query_async})
    assert asyncio.run(run_in_event_loop()) == [[3]]
    connection.close()


def test_synchronous_functions_of_asynchronous_caller_overlap_in_threads(executor):
    barrier = threading.Barrier(10, timeout=30)
    source = "import asyncio\nlen(await asyncio.gather(*(meet.call_async() for _ in range(10))))"
    assert asyncio.run(executor.arun_code(source, functions={"meet": barrier.wait})).value == 10


def test_arguments_are_checked_and_converted(executor):
    def get_weekday(day: datetime.date, tenant: str = ""):
        return day.weekday(), tenant

    run_code = partial(executor.run_code, tools="add", functions={"weekday": partial(get_weekday, tenant="a")})
    assert run_code("weekday('2020-01-02')").value == [3, "a"]
    for call in (
        "weekday([])",
        "weekday()",
        "weekday('2020-01-02', tenant='b')",
        "weekday('2020-01-02', 'b')",
        "weekday('2020-01-02', day='2020-01-02')",
        "weekday(object())",
        "add('x')",
        "add(1, 2, 3)",
    ):
        with pytest.raises(ToolError, match=r"TypeError: Invalid arguments for `(weekday|add)`"):
            run_code(call)


def test_exception_reaches_code_without_host_traceback(run_code):
    class MissingRow(KeyError):
        pass

    def find_row():
        raise MissingRow("row 7") from OSError("private cause")

    source = "try: find_row()\nexcept KeyError as error: caught = type(error).__name__, str(error)\ncaught"
    assert run_code(source, functions={"find_row": find_row}) == ["MissingRow", "'row 7'"]
    with pytest.raises(ToolError, match="MissingRow: 'row 7'") as error:
        run_code("find_row()", functions={"find_row": find_row})
    assert "test_nested_calls" not in error.value.traceback and "private cause" not in error.value.traceback


def test_result_that_is_not_plain_data_is_an_error_in_the_code(executor):
    with pytest.raises(ToolError, match="TypeError: The result of `f` is not plain data"):
        executor.run_code("f()", functions={"f": lambda: object()})


def test_large_values_cross_in_both_directions(run_code):
    source = "[len(repeat('x' * 2_000_000)), len(await repeat(b'y' * 2_000_000))]"
    assert run_code(source, functions={"repeat": lambda value: value * 2}) == [4_000_000, 4_000_000]


def test_nested_tool_passes_hooks_and_keeps_its_credentials(write_file):
    write_file("tools/keys.py", TOOLS_SOURCE)
    write_file("tools/other.py", "def delete(): return 'deleted'")
    records = []
    policies = {"get_key": Policy(env={"API_KEY": CREDENTIAL}, scope="call")}
    options = {"before_call": lambda name, _: name != "delete", "after_call": records.append}
    source = """
import os
values = [get_key(), os.environ.get("API_KEY"), "add" in globals()]
for call in (lambda: get_key(True), delete):
    try: call()
    except Exception as error: values.append([type(error).__name__, str(error)[::-1]])
values
"""
    with Executor(policies=policies, **options) as executor:
        result, variable, has_add, key_error, refusal = executor.run_code(source, tools=["get_key", "delete"]).value
    assert (result, variable, has_add) == ({"key": "[redacted]"}, None, False)
    assert key_error[0] == "ValueError" and "[redacted]" in key_error[1][::-1]
    assert refusal[0] == "CallRefused"
    assert [record.tool for record in records] == ["get_key", "get_key", "delete", "run_code"]


def test_call_count_is_limited_for_each_run(executor):
    calls = []
    functions = {"f": lambda: calls.append(1)}
    with pytest.raises(LimitExceeded, match="max_nested_calls") as error:
        executor.run_code("while True: f()", functions=functions)
    assert (error.value.limit, len(calls)) == ("max_nested_calls", 1000)
    with executor.create_workspace(functions=functions, max_nested_calls=2) as workspace:
        with pytest.raises(LimitExceeded):
            workspace.run_code("f(); f(); f()")
        workspace.run_code("f(); f()")
    assert len(calls) == 1004


def test_rebound_name_keeps_its_new_meaning(executor):
    with executor.create_workspace(tools=["add"]) as workspace:
        workspace.run_code("original = add\nasync def add(a): return 'mine'")
        assert workspace.run_code("[await add(1), await original(1)]").value == ["mine", 2]
        with pytest.raises(ToolError, match="TypeError"):
            workspace.run_code("add = len\nawait add('')")


def test_child_process_and_late_thread_get_an_error(executor):
    source = """
import os, threading, time
def get_error():
    try: f()
    except RuntimeError as error: return str(error)
if not (pid := os.fork()):
    os._exit(7 if "child process" in get_error() else 1)
def call_between_runs():
    while not os.path.exists("start"): time.sleep(0.005)
    with open("error.part", "w") as file: file.write(get_error())
    os.rename("error.part", "error")
exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
threading.Thread(target=call_between_runs).start()
exit_code
"""
    with executor.create_workspace(functions={"f": lambda: 1}) as workspace:
        assert workspace.run_code(source).value == 7
        workspace.write_file("start", "")
        wait_until(lambda: "error" in workspace.list_files())
        assert b"only during a `run_code`" in workspace.read_file("error")
        assert workspace.run_code("f()").value == 1


@pytest.mark.parametrize(
    "forgery",
    [
        "forge(1, 'add')",
        "forge(1, 'f', request_id=10**6)",
        "forge(1, '', 'end'); forge(2, 'f')",
        "forge(1, 'f'); forge(1, 'f')",
        "[forge(index + 1, 'f') for index in range(4)]",
        "[forge(1, '', 'cancel') for _ in range(4)]",
    ],
)
def test_forged_request_is_a_protocol_violation(executor, forgery):
    calls = []
    with pytest.raises(WorkerCrashed, match="violated the protocol"):
        source = f"{FORGE_SOURCE}{forgery}\ntime.sleep(60)"
        executor.run_code(source, functions={"f": lambda: calls.append(1)}, max_nested_calls=3)
    assert len(calls) <= 3


def test_code_without_functions_cannot_reach_those_of_its_caller(executor):
    def run_inner_code():
        with pytest.raises(WorkerCrashed, match="violated the protocol"):
            source = f"{FORGE_SOURCE}forge(5, 'run', request_id=max(running_request_ids))\ntime.sleep(60)"
            executor.run_code(f"from toolrun_worker.attribution import running_request_ids\n{source}")
        return "refused"

    assert executor.run_code("run()", functions={"run": run_inner_code}).value == "refused"


def test_code_that_does_not_read_its_results_is_killed(create_executor):
    source = f"{FORGE_SOURCE}[forge(index + 1, 'f') for index in range(20)]\ntime.sleep(60)"
    with pytest.raises(LimitExceeded, match="did not read the results"):
        create_executor("", memory="64MB").run_code(source, functions={"f": lambda: bytes(10_000_000)})


def test_host_function_can_use_the_executor(create_executor):
    executor = create_executor(TOOLS_SOURCE, options={"policies": {"run_code": Policy(workers=1)}})

    def count_down(number: int):
        if not number:
            return executor.run_code("1").value + executor.run("add", {"a": 0})
        return executor.run_code(f"count_down({number - 1}) + 1", functions={"count_down": count_down}).value

    assert count_down(3) == 5
    with pytest.raises(ToolError, match="8 levels deep"):
        count_down(9)


def test_call_that_would_deadlock_is_an_error(create_executor):
    with pytest.raises(ToolError, match="max_workers"):
        create_executor(TOOLS_SOURCE, options={"max_workers": 1}).run_code("add(a=1)", tools=["add"])
    functions = {"reenter": lambda: workspace.run_code("1"), "read": lambda: workspace.read_file("a")}
    with create_executor("").create_workspace(functions=functions, files={"a": b"1"}) as workspace:
        with pytest.raises(ToolError, match="deadlock"):
            workspace.run_code("reenter()")
        with pytest.raises(ToolError, match="deadlock"):
            asyncio.run(workspace.arun_code("reenter()"))
        assert workspace.run_code("read()").value == b"1"


def test_interrupting_a_nested_call_keeps_the_variables(executor):
    def interrupt():
        raise KeyboardInterrupt

    async def cancel_during_call():
        task = asyncio.create_task(workspace.arun_code("y = 2\nwait_forever()"))
        await call_started.wait()
        task.cancel()
        await asyncio.wait([task])

    async def wait_forever():
        call_started.set()
        await asyncio.Event().wait()

    call_started = asyncio.Event()
    functions = {"interrupt": interrupt, "wait_forever": wait_forever, "double": double_async}
    with executor.create_workspace(functions=functions) as workspace:
        with pytest.raises(KeyboardInterrupt):
            workspace.run_code("x = 1\ninterrupt()")
        asyncio.run(cancel_during_call())
        assert workspace.run_code("double(x + y)").value == 6


def test_cancellation_by_code_does_not_destroy_state_of_tool(create_executor, project):
    source = """
    import os, time
    calls = []

    def count(should_wait: bool = False):
        calls.append(1)
        if should_wait:
            open("shared/started", "w").close()
            while not os.path.exists("shared/released"):
                time.sleep(0.001)
        return len(calls)
    """
    code = """
import asyncio, os
task = asyncio.create_task(count.call_async(should_wait=True))
while not os.path.exists("shared/started"):
    await asyncio.sleep(0.001)
task.cancel()
await asyncio.wait([task])
await release()
count()
"""

    async def release():
        await asyncio.sleep(0.01)
        (project / "shared/released").touch()

    (project / "shared").mkdir()
    executor = create_executor(source, write=["shared"])
    assert executor.run_code(code, tools=["count"], functions={"release": release}).value == 2


@pytest.mark.parametrize(
    "options",
    [
        {"functions": [len]},
        {"functions": {"a b": len}},
        {"functions": {"class": len}},
        {"functions": {"f": 1}},
        {"functions": {"add": len}, "tools": ["add"]},
        {"tools": [len]},
        {"tools": ["add"], "max_nested_calls": -1},
    ],
)
def test_invalid_options_are_rejected(executor, options):
    with pytest.raises(InvalidArguments):
        executor.run_code("1", **options)


def test_unknown_tool_is_reported_before_code_runs(executor):
    with pytest.raises(ToolNotFound):
        executor.run_code("1", tools=["missing"])
    with pytest.raises(ToolNotFound):
        executor.create_workspace(tools=["missing"])


def test_nested_tool_needs_approval(create_executor):
    source = "def delete(name): return name\ndelete.requires_approval = True"
    executor = create_executor(source, options={"approve_call": lambda name, arguments: arguments == {"name": "a"}})
    assert executor.run_code("delete('a')", tools=["delete"]).value == "a"
    for code in ("delete('b')", "await delete('b')"):
        with pytest.raises(ToolError, match="needs approval"):
            executor.run_code(code, tools=["delete"])


def test_stats_include_workers_of_code_with_and_without_functions(executor):
    executor.run_code("1")
    executor.run_code("f()", functions={"f": lambda: 1})
    stats = executor.stats()["run_code"]
    assert (stats.calls, stats.workers) == (2, 2)


@pytest.mark.parametrize("source", ["subtract(5, 1)", "await subtract(5, 1)"])
def test_positional_arguments_follow_parameters_of_reloaded_tool(create_executor, write_file, source):
    executor = create_executor("def subtract(a: int, b: int): return a - b")
    with executor.create_workspace(tools=["subtract"]) as workspace:
        assert workspace.run_code(source).value == 4
        write_file("tools.py", "def subtract(b: int, a: int): return (b - a)")
        executor.remove("subtract")
        assert workspace.run_code(source).value == 4
