"""Call hooks, `AuditLog` and call statistics."""

import asyncio
import json

import pytest

from toolrun import AuditLog, CallRefused, ToolError, WorkerCrashed

TOOLS = """
import os
def invert(n: int): return 1 / n if n >= 0 else os._exit(1)
def read_env_file(): open(".env")
def yield_letters(): yield "a"
"""


def test_hooks_receive_every_call_type_and_can_reject_calls(create_executor):
    records = []
    executor = create_executor(
        TOOLS, {"before_call": lambda name, args: args.get("n") != 13, "after_call": records.append}
    )
    executor.run("invert", {"n": 1})
    asyncio.run(executor.arun("invert", {"n": 2}))
    with pytest.raises(CallRefused):
        executor.run("invert", {"n": 13})
    results = list(executor.map("invert", [{"n": 4}, {"n": 13}, {"n": 0}], return_exceptions=True))
    assert [type(result) for result in results] == [float, CallRefused, ToolError]
    list(executor.stream("yield_letters"))
    executor.run_code("1")
    recorded_calls = [(record.tool, record.arguments.get("n"), type(record.error).__name__) for record in records]
    assert sorted(recorded_calls, key=str) == sorted(
        [
            *[("invert", n, "NoneType") for n in (1, 2, 4)],
            *[("invert", 13, "CallRefused")] * 2,
            ("invert", 0, "ToolError"),
            ("yield_letters", None, "NoneType"),
            ("run_code", None, "NoneType"),
        ],
        key=str,
    )


def test_failing_after_hook_keeps_result_and_async_before_hook_raises(create_executor, caplog):
    assert create_executor(TOOLS, {"after_call": lambda record: 1 / 0}).run("invert", {"n": 1}) == 1
    assert "after_call" in caplog.text and "ZeroDivisionError" in caplog.text
    assert [record.levelname for record in caplog.records if "after_call" in record.message] == ["ERROR"]
    loop = asyncio.new_event_loop()
    with pytest.raises(TypeError, match="synchronous function"):
        create_executor(TOOLS, {"before_call": lambda *_: loop.create_future()}).run("invert", {"n": 1})
    loop.close()


def test_audit_log_has_one_line_per_call_without_arguments(create_executor, write_file, tmp_path):
    write_file(".env", "KEY=1")
    executor = create_executor(TOOLS, {"after_call": AuditLog(tmp_path / "audit")})
    executor.run("invert", {"n": 123456789})
    with pytest.raises(ToolError):
        executor.run("read_env_file")
    text = (tmp_path / "audit").read_text()
    first, second = map(json.loads, text.splitlines())
    assert (first["tool"], first["outcome"], len(first["content_hash"])) == ("invert", "ok", 64)
    assert (second["outcome"], second["denied"]) == ("ToolError", [{"kind": "read", "target": ".env"}])
    assert "123456789" not in text and (tmp_path / "audit").stat().st_mode & 0o77 == 0


def test_stats_count_calls_failures_restarts_and_memory(create_executor):
    executor = create_executor(TOOLS, workers=1)
    with pytest.raises(WorkerCrashed):
        executor.run("invert", {"n": -1})
    list(executor.map("invert", [{"n": 1}, {"n": 0}, {"n": 2}], return_exceptions=True))
    stats = executor.stats()["invert"]
    assert (stats.calls, stats.failures, stats.restarts, stats.workers) == (4, 2, 1, 1)
    assert 2**18 < stats.memory < 2**26
