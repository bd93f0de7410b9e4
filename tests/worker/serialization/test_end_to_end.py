"""Serialization of arguments and results in calls to a real worker."""

import math
from datetime import datetime, timedelta, timezone

import pytest

from toolrun import Executor, InvalidArguments, ToolError

TOOL_SOURCE = '''
    from __future__ import annotations

    from dataclasses import dataclass
    from datetime import datetime, timedelta


    @dataclass
    class Meeting:
        start: datetime
        hours: int = 1


    def echo(value):
        return value


    def get_end_times(meetings: list[Meeting]):
        """Return the end time of each meeting.

        Args:
            meetings: The meetings of one day.
        """
        return {meeting.start + timedelta(hours=meeting.hours) for meeting in meetings}


    def get_complex_roots():
        return {"roots": [1j]}


    def raise_type_error(count: int):
        return len(count)
'''


@pytest.fixture
def executor(write_file):
    with Executor(write_file("tools.py", TOOL_SOURCE)) as executor:
        yield executor


def test_edge_case_values_round_trip_through_worker(executor):
    value = {2**70: [math.nan, -math.inf, -(2**200), "\ud800", b"\xff"], None: "漢" * 500_000}
    assert repr(executor.run("echo", {"value": value})) == repr(value)


def test_arguments_and_results_are_converted_in_the_worker(executor):
    start = datetime(2030, 1, 31, 9, tzinfo=timezone(timedelta(hours=2)))
    meetings = [{"start": start, "hours": "2"}]
    assert executor.run("get_end_times", {"meetings": meetings}) == ["2030-01-31T11:00:00+02:00"]


def test_errors_are_attributed_to_arguments_or_tool(executor):
    with pytest.raises(InvalidArguments, match="Did you mean 'start'"):
        executor.run("get_end_times", {"meetings": [{"strat": "2030-01-31"}]})
    with pytest.raises(InvalidArguments, match="type object"):
        executor.run("echo", {"value": object()})
    with pytest.raises(ToolError, match=r"\['roots'\]\[0\].*complex"):
        executor.run("get_complex_roots")
    with pytest.raises(ToolError, match="has no len"):
        executor.run("raise_type_error", {"count": 1})


def test_describe_returns_exact_schema_with_descriptions(executor):
    tool_spec = executor.describe("get_end_times")
    meetings_schema = tool_spec.input_schema["properties"]["meetings"]
    assert (tool_spec.description, meetings_schema["description"]) == (
        "Return the end time of each meeting.",
        "The meetings of one day.",
    )
    assert meetings_schema["items"]["properties"]["start"] == {"type": "string", "format": "date-time"}
