"""Resolution of names under `if TYPE_CHECKING:`, in worker processes on several Python versions."""

import logging
import sys

import pytest

from support.interpreters import require_python
from toolrun import Executor

TYPE_CHECKING_TOOLS_SOURCE = """
    import dataclasses
    import typing
    from typing import TYPE_CHECKING, TypedDict

    if TYPE_CHECKING:
        import datetime
        from decimal import Decimal as Money
        from pathlib import Path

        from absent_package import Client
        from models import Point

        Prices = dict[str, Money]

    SCALE = 2

    @dataclasses.dataclass
    class Job:
        path: Path

    class Event(TypedDict):
        day: datetime.date

    def _log_calls(function):
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)
        return wrapper

    @_log_calls
    def convert_values(jobs: list[Job], event: Event, prices: Prices | None, path: typing.Optional["Path"]):
        return [jobs[0].path.name, event["day"].year, type(prices["a"]).__name__, path.name, "Path" in globals()]

    def scale_point(point: Point):
        return point.get_scaled()

    def connect_client(client: Client, port: int):
        return [client, port]
"""
MODELS_SOURCE = """
    import dataclasses
    from tools import SCALE

    @dataclasses.dataclass
    class Point:
        x: int

        def get_scaled(self):
            return self.x * SCALE
"""


@pytest.mark.parametrize(
    ("version", "is_postponed"), [("3.10", True), ("3.14", True), ("3.14", False), ("3.15", False)]
)
def test_names_under_type_checking_are_resolved_or_reported(write_file, caplog, version, is_postponed):
    write_file("tools.py", "    from __future__ import annotations" * is_postponed + TYPE_CHECKING_TOOLS_SOURCE)
    write_file("models.py", MODELS_SOURCE)
    arguments = {"jobs": [{"path": "a/b"}], "event": {"day": "2030-01-31"}, "prices": {"a": "1.5"}, "path": "c/d"}
    with Executor(python=require_python(version)) as executor, caplog.at_level(logging.WARNING):
        assert executor.run("convert_values", arguments) == ["b", 2030, "Decimal", "d", False]
        assert executor.run("scale_point", {"point": {"x": "4"}}) == 8
        result = executor.call("connect_client", {"client": "1", "port": "1"})
        assert result.value == ["1", 1]
        assert "No module named 'absent_package'" in caplog.text
        caplog.clear()
        executor.describe("connect_client")
        assert "In `connect_client`, argument 'client'" in caplog.text


def test_deferred_aliases_and_bounds_use_names_under_type_checking(write_file):
    write_file(
        "tools.py",
        """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from pathlib import Path
        type Paths = list[Path]
        def get_names[P: Path, Q: (int, Path)](paths: Paths, bounded: P, constrained: Q):
            return [path.name for path in (*paths, bounded, constrained)]
        """,
    )
    with Executor() as executor:
        assert executor.run("get_names", {"paths": ["a/b"], "bounded": "c/d", "constrained": "e/f"}) == ["b", "d", "f"]


DEFERRED_TOOLS_SOURCE = """
    import sys
    from typing import TYPE_CHECKING
    if TYPE_CHECKING:
        from pathlib import Path
        from app import Collection

    def inspect_call(count: int, path: Path | None = None, names: Collection | None = None, history: list = []):
        history.append(count)
        return [type(path).__name__, type(names).__name__, "app" in sys.modules]
"""


@pytest.mark.parametrize(("version", "is_postponed"), [("3.10", True), ("3.14", False)])
def test_type_checking_import_runs_only_when_its_argument_is_passed(write_file, caplog, version, is_postponed):
    write_file("tools.py", "    from __future__ import annotations" * is_postponed + DEFERRED_TOOLS_SOURCE)
    write_file("app.py", "class Collection(str): ...")
    with Executor(python=require_python(version)) as executor:
        assert executor.run("inspect_call", {"count": "1"}) == ["NoneType", "NoneType", False]
        assert executor.run("inspect_call", {"count": 1, "path": "a", "names": None}) == [
            "PosixPath",
            "NoneType",
            False,
        ]
        assert executor.run("inspect_call", {"count": 1, "names": "a"}) == ["NoneType", "Collection", True]
    assert caplog.messages == []


def test_schema_resolves_deferred_parameters(write_file):
    write_file("tools.py", DEFERRED_TOOLS_SOURCE)
    write_file("app.py", "class Collection(str): ...")
    with Executor() as executor:
        executor.run("inspect_call", {"count": 1})
        properties = executor.describe("inspect_call").input_schema["properties"]
    assert properties["names"]["anyOf"] == [{"type": "string"}, {"type": "null"}]
    assert properties["history"]["default"] == []


def test_failing_type_checking_import_runs_once(write_file):
    write_file("tools.py", DEFERRED_TOOLS_SOURCE)
    write_file("app.py", "print('starting')\nraise SystemExit(1)")
    with Executor() as executor:
        assert executor.call("inspect_call", {"count": 1, "names": ["a"]}).stdout == "starting\n"
        assert executor.call("inspect_call", {"count": 1, "names": ["a"], "path": "a"}).stdout == ""


def test_framework_type_under_type_checking_is_injected(write_file):
    write_file("langchain_core.py", "class RunnableConfig(dict): ...")
    write_file(
        "tools.py",
        """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from langchain_core import RunnableConfig
        def get_config(config: RunnableConfig): return config
        """,
    )
    with Executor() as executor:
        assert executor.run("get_config") == {"configurable": {}}


def test_literal_values_and_metadata_use_names_under_type_checking(write_file, caplog):
    write_file("colors.py", "import enum\nColor = enum.StrEnum('Color', 'RED')\nCOUNT_HELP = 'Layers'")
    write_file(
        "tools.py",
        """
        from typing import TYPE_CHECKING, Annotated, Literal
        if TYPE_CHECKING:
            from colors import COUNT_HELP, Color
        def get_color_type(color: Literal[Color.RED, "Color"], count: Annotated[int, COUNT_HELP] = 1):
            return type(color).__name__
        """,
    )
    with Executor(python=sys.executable) as executor:
        assert [executor.run("get_color_type", {"color": color}) for color in ("red", "Color")] == ["Color", "str"]
        assert executor.describe("get_color_type").input_schema["properties"]["count"]["description"] == "Layers"
    assert caplog.messages == []
