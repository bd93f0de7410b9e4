"""A workspace as a model's tool `run_python`."""

import asyncio
import inspect
import sqlite3
from contextlib import closing
from functools import partial

import pytest

from support.scripted_model import build_anthropic_message, build_chat_completion
from toolrun import Policy, ToolNotFound
from toolrun.adapters.model_formats import FORMATS

TOOLS = '''
    from dataclasses import dataclass
    from typing import Literal

    @dataclass
    class Point:
        x: int

    def get_weather(city: str, unit: Literal["C", "F"] = "C", points: list[Point] | None = None):
        """Get the forecast.

        Args:
            city: The name of a city.
        """
        return f"20 {unit} in {city}"

    def hidden(): pass
'''


def run_query(sql: str, limit: int = 10, password: str = "hunter2", *, tenant: str) -> list[tuple]:
    """Run a query."""


def build_calls(*sources):
    return [("run_python", {"code": source}) for source in sources]


def get_texts(workspace, *sources):
    return [message["content"] for message in workspace.handle(build_chat_completion(build_calls(*sources)))]


@pytest.fixture
def executor(create_executor):
    return create_executor(TOOLS)


def test_description_has_signatures_of_callable_functions(executor):
    workspace = executor.create_workspace(tools=["get_weather"], functions={"query": partial(run_query, tenant="acme")})
    assert all(len(workspace.schemas(format_name)) == 1 for format_name in FORMATS)
    [declaration] = workspace.schemas("anthropic")
    description = declaration["description"]
    assert (declaration["name"], declaration["input_schema"]["required"]) == ("run_python", ["code"])
    assert "def get_weather(city: str, unit: Literal['C', 'F'] = 'C', points: list[dict] | None = None):" in description
    assert "def query(sql: str, limit: int = 10, password: str = ...) -> list[tuple]:" in description
    for text in ("Get the forecast.", "city: The name of a city.", '"x":{"type":"integer"}', "Run a query."):
        assert text in description
    assert not any(text in description for text in ("hidden", "acme", "hunter2"))


def test_calls_run_in_order_and_host_function_runs_on_caller_thread(executor):
    with closing(sqlite3.connect(":memory:")) as connection:
        functions = {"query": lambda sql: connection.execute(sql).fetchone()[0]}
        workspace = executor.create_workspace(tools=["get_weather"], functions=functions)
        texts = get_texts(workspace, "x = query('select 41')", "x + 1", "get_weather('Oslo')")
    assert texts == ["null", "42", "20 C in Oslo"]


def test_result_has_output_traceback_files_and_images(executor):
    workspace = executor.create_workspace()
    calls = build_calls("print('hello'); 1 / 0", "open('a.txt', 'w').close(); b'\\x89PNG\\r\\n\\x1a\\n'")
    [message] = asyncio.run(workspace.ahandle(build_anthropic_message(calls)))
    error_result, image_result = message["content"]
    assert error_result["is_error"]
    assert "stdout:\nhello\n\ntraceback:" in error_result["content"]
    text_block, image_block = image_result["content"]
    assert text_block["text"] == '[image 1]\n\ncreated or changed files: ["a.txt"]'
    assert image_block["source"]["media_type"] == "image/png"


def test_text_is_redacted_with_credentials_of_workspace_policy_and_truncated(executor):
    workspace = executor.create_workspace(policy=Policy(env={"API_TOKEN": "sk-live-0123456789"}))
    [text] = get_texts(workspace, "import os; print('x' * 200_000); os.environ['API_TOKEN']")
    assert text.startswith("[redacted]\n\nstdout:\nxxx")
    assert len(text) <= 100_000


def test_invalid_calls_get_error_results(executor):
    workspace = executor.create_workspace(tools=["get_weather"])
    messages = workspace.handle(build_chat_completion([("get_weather", {"city": "Oslo"}), ("run_python", {"code": 1})]))
    assert "Available tools: run_python." in messages[0]["content"]
    assert "takes one argument, `code`" in messages[1]["content"]
    assert workspace.handle(build_chat_completion([])) == []
    with pytest.raises(ToolNotFound, match="offers `run_python`"):
        workspace.schemas("openai", ["get_weather"])


def test_function_keeps_state_and_returns_errors(executor):
    [run_python] = executor.create_workspace(tools=["get_weather"]).functions()
    assert (run_python.__name__, list(inspect.signature(run_python).parameters)) == ("run_python", ["code"])
    assert "def get_weather(" in run_python.__doc__
    assert run_python("x = 1; 1 / 0").startswith("Error: ")
    assert run_python(code="{'x': x}") == {"x": 1}
