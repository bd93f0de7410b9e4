"""Sample tools, a scripted model and the documented examples, for the tests of the adapters and the MCP server."""

import re
import threading
from pathlib import Path

import pytest

from support.scripted_model import ScriptedModel
from toolrun import Executor

PROJECT_ROOT = Path(__file__).parents[2]

TOOLS_SOURCE = '''
import asyncio
import datetime
import os
import subprocess
import time
from dataclasses import dataclass
from typing import Literal

notes = []


@dataclass
class Point:
    x: int
    y: int


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first number.
    """
    return a + b


def draw_line(points: list[Point], color: Literal["red", "blue"] = "red", day: datetime.date | None = None):
    """Draw a line."""
    return {"length": sum(point.x + point.y for point in points), "color": color, "day": day}


def raise_error():
    """Raise an exception."""
    print("a private log line")
    raise ValueError("no such city")


def exit_process():
    os._exit(9)


def get_edge_case_value(case: str):
    nested_list = []
    for _ in range(198):
        nested_list = [nested_list]
    png = b"\\x89PNG\\r\\n\\x1a\\n"
    return {
        "surrogate": "a\\ud800",
        "large_integer": 10**5000,
        "floats": [float("inf"), b"hi", 2**70],
        "nested_list": nested_list,
        "image": png,
        "images": {"title": "two", "plots": [png, b"\\xff\\xd8\\xff!"]},
    }[case]


def wait_for_child(marker: str):
    subprocess.run(["sh", "-c", "sleep 25; :", marker])


def measure_sleep(seconds: float):
    start_time = time.time()
    time.sleep(seconds)
    return [start_time, time.time()]


def append_note(text: str):
    notes.append(text)
    return notes


async def append_note_and_wait(text: str):
    notes.append(text)
    try:
        subprocess.Popen(["sh", "-c", "sleep 2; :", text])
        await asyncio.sleep(25)
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        notes.append("cancelled")
        raise


def read_file(path: str):
    try:
        return open(path).read()
    except OSError:
        return "unreadable"
'''


def read_documented_example(heading):
    """Return the first code block under `heading` in docs/agents.md."""
    page = (PROJECT_ROOT / "docs/agents.md").read_text()
    return re.search(rf"(?ms)^#+ {heading}$.*?^```\w+\n(.*?)^```", page)[1]


@pytest.fixture
def tool_file(write_file):
    """The path of the project's `tools.py`, which contains `TOOLS_SOURCE`."""
    return write_file("tools.py", TOOLS_SOURCE)


@pytest.fixture
def executor(tool_file):
    """An executor for the tools in `tool_file`."""
    with Executor() as executor:
        yield executor


@pytest.fixture
def model(monkeypatch):
    """A `ScriptedModel` on loopback. The environment makes it the base URL of every vendor's client."""
    with ScriptedModel() as server:
        for vendor in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setenv(f"{vendor.removesuffix('_GEMINI')}_API_KEY", "not-a-key")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def anyio_backend():
    """Run the tests marked `anyio` on asyncio only."""
    return "asyncio"
