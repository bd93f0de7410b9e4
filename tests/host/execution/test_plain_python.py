"""With default settings, any sequence of calls gives the results of plain Python, also if the calls overlap."""

import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolrun import Executor

# Each expression reads and changes one kind of state, and none of them through a variable of the file.
EXPRESSIONS = [
    "value + 1",
    "os.environ.get('NAME')",
    "os.environ.update(NAME=os.environ.get('NAME', '') + str(value))",
    "random.seed(value)",
    "random.random()",
    "setattr(decimal.getcontext(), 'prec', value + 1)",
    "str(decimal.Decimal(1) / 7)",
    "logging.getLogger('tool').setLevel(value)",
    "logging.getLogger('tool').level",
    "_append_to_file(os.environ['HOME'], value)",
    "_append_to_file(tempfile.gettempdir(), value)",
]
PROLOGUE = """
import decimal, logging, os, random, tempfile, time

random.seed(0)
open(os.environ["HOME"] + "/values", "w").close()

def _append_to_file(directory, value):
    path = directory + "/values"
    text = open(path).read() if os.path.exists(path) else ""
    time.sleep(0.001)
    with open(path, "w") as file:
        file.write(text + str(value))
    return text
"""
REFERENCE_PROGRAM = """
import json, sys, tools
print(json.dumps([getattr(tools, name)(value) for name, value in json.loads(sys.argv[1])]))
"""
TOOL_NAMES = ["first", "second", "third"]


def call_in_sequence(executor, calls):
    return [executor.run(name, {"value": value}) for name, value in calls]


def call_with_gather(executor, calls):
    async def gather_calls():
        return await asyncio.gather(*(executor.arun(name, {"value": value}) for name, value in calls))

    return asyncio.run(gather_calls())


def call_as_model(executor, calls):
    blocks = [
        {"type": "tool_use", "id": str(index), "name": name, "input": {"value": value}}
        for index, (name, value) in enumerate(calls)
    ]
    (message,) = executor.handle(blocks)
    return [json.loads(block["content"]) for block in message["content"]]


def call_with_map(executor, calls):
    return list(executor.map(calls[0][0], [{"value": value} for _, value in calls]))


def call_with_streams(executor, calls):
    streams = [executor.stream(name, {"value": value}) for name, value in calls]
    return [next(stream) for stream in streams]


@settings(max_examples=settings().max_examples // 5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.sampled_from(EXPRESSIONS), min_size=1, max_size=3), min_size=3, max_size=3),
    st.lists(
        st.tuples(
            st.sampled_from([call_with_gather, call_as_model, call_with_map, call_with_streams, call_in_sequence]),
            st.lists(st.tuples(st.sampled_from(TOOL_NAMES), st.integers(0, 9)), min_size=3, max_size=6),
        ),
        min_size=2,
        max_size=4,
    ),
)
def test_overlapping_calls_give_results_of_plain_python(write_file, tool_expressions, steps):
    source = PROLOGUE
    for name, expressions in zip(TOOL_NAMES, tool_expressions, strict=True):
        source += f"\ndef {name}(value: int):\n    return [{', '.join(expressions)}]\n"
    write_file("tools.py", source)
    steps = [
        (make_calls, [(calls[0][0], value) for _, value in calls] if make_calls is call_with_map else calls)
        for make_calls, calls in steps
    ]
    all_calls = [call for _, calls in steps for call in calls]
    with tempfile.TemporaryDirectory() as directory, Executor(home=Path(directory, "homes")) as executor:
        argv = [sys.executable, "-BS", "-c", REFERENCE_PROGRAM, json.dumps(all_calls)]
        Path(directory, "tmp").mkdir()
        expected = json.loads(subprocess.check_output(argv, env={"HOME": directory, "TMPDIR": f"{directory}/tmp"}))
        assert [result for make_calls, calls in steps for result in make_calls(executor, calls)] == expected
