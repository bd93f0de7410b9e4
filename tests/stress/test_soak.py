"""A short run of scripts/soak, and a defect for each of its checks."""

import asyncio
import logging
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from soak.caller import SECRET_PREFIX, FaultTracker, VerificationError, verify_confidentiality
from soak.host import CALLER_CLASSES, LogChecker
from soak.mcp_calls import McpCaller
from soak.resources import LEAK_TOLERANCES, find_leaks
from soak.tool_calls import ToolCaller
from soak.workspaces import WorkspaceCaller
from toolrun import CommandResult, Result, ToolError, WorkerCrashed

REPOSITORY_DIRECTORY = Path(__file__).parents[2]
LEAKING_PROGRAM = """
    import os, subprocess, sys, threading
    import psutil, toolrun

    sys.path.append(sys.argv[1])
    from soak import resources

    def measure_usage(timeout_seconds):
        with toolrun.Executor() as executor:
            executor.run_code("1")
        return resources.measure_resource_usage(psutil.Process(), timeout_seconds) | resources.measure_open_executor()

    os.mkdir("tmp")
    baseline = measure_usage(30)
    objects, descriptors = [bytes([1]) * 1000 for _ in range(50_000)], [os.dup(1) for _ in range(400)]
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    for index in range(200):
        os.mkdir(f"tmp/{index}")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        print(*resources.find_leaks(baseline, measure_usage(0)), sep="\\n")
        remnants = resources.find_remnants(0)
    assert {type(remnant).__name__ for remnant in remnants} == {"Process", "PosixPath"}
"""


def run_step(caller_class, outcome, operation, fault=""):
    """Run one step with an executor and workspaces whose calls all return or raise `outcome`."""
    executor, tracker = MagicMock(), FaultTracker()
    executor.create_workspace.return_value = executor.__enter__.return_value = executor
    for method in (executor.run, executor.call, executor.run_code, executor.run_command):
        method.side_effect = [outcome]
    caller = caller_class(executor, (executor, tracker) if caller_class is WorkspaceCaller else tracker, 0, False, 1)
    caller.token = "token-test-0-0"
    asyncio.run(caller.run_step(operation, fault))


@pytest.mark.timeout(600)
def test_short_soak_has_only_correct_outcomes_and_no_leaks():
    argv = [sys.executable, "-m", "scripts.soak", "--seconds=2", "--fault-rate=0.2", "--kills=1"]
    process = subprocess.run(argv, capture_output=True, text=True, cwd=REPOSITORY_DIRECTORY)
    assert (process.returncode, process.stderr) == (0, ""), process.stdout + process.stderr
    for caller_class in CALLER_CLASSES:
        [fault_list] = re.findall(rf"^{caller_class.FEATURE}: .*\((.*)\)$", process.stdout, re.MULTILINE)
        assert set(re.findall(r"\d+ (\w+)", fault_list)) == {step.fault for step in caller_class.FAULT_STEPS}
    assert re.search(r"^monitor descriptors +5 -> +5$", process.stdout, re.MULTILINE)
    assert "Killed hosts: 1." in process.stdout


@pytest.mark.parametrize("caller_class", CALLER_CLASSES)
def test_wrong_result_and_unexpected_error_fail_each_operation(caller_class):
    result = Result({"key": "wrong", "input": "wrong"}, "wrong", "", 0)
    for operation in caller_class.OPERATION_WEIGHTS.keys() - {"map", "replace"}:
        if caller_class.FEATURE == "commands" or operation.endswith(("command", "job")):
            wrong_result = CommandResult(0, b"wrong", b"wrong")
        elif caller_class in (ToolCaller, McpCaller):
            wrong_result = ["wrong", "", 1] if operation == "append_entry" else result.value
        else:
            wrong_result = result
        for outcome in (wrong_result, WorkerCrashed("no fault caused this", state_lost=True)):
            with pytest.raises(VerificationError):
                run_step(caller_class, outcome, operation)


def test_fault_with_wrong_error_or_unreported_state_loss_fails():
    run_step(WorkspaceCaller, WorkerCrashed("", state_lost=True), "code", "exit")
    for error in (ToolError("", state_lost=True), WorkerCrashed("")):
        with pytest.raises(VerificationError):
            run_step(WorkspaceCaller, error, "code", "exit")


@pytest.mark.parametrize("indexes_by_worker", [{"first": [1, 3]}, {"first": [1], "second": [1]}])
def test_repeated_call_and_unexplained_restart_fail(indexes_by_worker):
    caller = ToolCaller(None, None, 0, False, 1)
    caller.entry_counts = Counter({worker: len(indexes) for worker, indexes in indexes_by_worker.items()})
    caller.index_sums = Counter({worker: sum(indexes) for worker, indexes in indexes_by_worker.items()})
    with pytest.raises(VerificationError):
        ToolCaller.verify_totals([caller])


@pytest.mark.parametrize("text", [SECRET_PREFIX, "token-test-1-0"])
def test_secret_or_other_token_in_any_attribute_fails(text):
    for outcome in (Result([text], "", "", 0), Result(None, "", text, 0), ToolError("", traceback=text)):
        with pytest.raises(VerificationError):
            verify_confidentiality(outcome, "token-test-0-0")


def test_secret_in_log_is_detected():
    log_checker = LogChecker()
    log_checker.emit(logging.makeLogRecord({"msg": SECRET_PREFIX}))
    assert log_checker.has_seen_secret


def test_each_leak_of_the_host_is_detected(start_host):
    assert set(start_host(LEAKING_PROGRAM, REPOSITORY_DIRECTORY / "scripts").wait_for_stdout().splitlines()) >= {
        *("host resident KiB", "host live blocks", "host descriptors", "host threads", "processes", "files"),
        *("live blocks before close", "descriptors before close", "files before close"),
    }


@pytest.mark.parametrize("process_name", ["fork server", "monitor"])
@pytest.mark.parametrize("unit", ["resident KiB", "descriptors"])
def test_growth_of_fork_server_or_monitor_is_detected(process_name, unit):
    name = f"{process_name} {unit}"
    usage = {name: LEAK_TOLERANCES.get(name, 0) + 1, "processes": 0}
    assert find_leaks({name: 0}, usage) == [name]
