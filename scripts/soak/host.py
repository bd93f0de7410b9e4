"""The process that uses toolrun: `python -m soak.host MODE SEED SECONDS FAULT_RATE`, in the project directory.

In the mode `measure`, it prints a report, and its exit code says whether a resource leaked. In the mode `endless`, it
prints one line once every caller is running, and continues until it is killed.
"""

import asyncio
import ctypes
import logging
import math
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace

import psutil

from toolrun import Executor, Policy, Secret

from .api_server import build_secret_value
from .caller import SECRET_PREFIX, Caller, Step, VerificationError
from .commands import CommandCaller
from .mcp_calls import McpCaller
from .nested_calls import NestedCaller
from .resources import find_leaks, measure_open_executor, measure_resource_usage, wait_until
from .secret_calls import SecretCaller
from .tool_calls import ToolCaller
from .workspaces import WorkspaceCaller

CALLER_CLASSES = (ToolCaller, WorkspaceCaller, NestedCaller, CommandCaller, McpCaller, SecretCaller)
# For each feature. All features share the event loops.
_THREAD_COUNT, _TASK_COUNT = 2, 4
_LOOP_COUNT = 2
_PR_SET_PDEATHSIG = 1
_WARM_UP_FAULT_RATE = 0.5
_STEP_TIMEOUT_SECONDS = 90
# Each tool has its own workers, so that an injected fault fails only its own call.
_POLICY = Policy(memory="64MiB", processes=64, disk="16MiB", output="2MiB", timeout=60, scope="tool", workers=8)
# Parts of the warnings that the faults cause. Any other warning is printed.
_EXPECTED_WARNINGS = ("this call runs in a new worker", "`server__echo` wrote to stdout")


class LogChecker(logging.Handler):
    """Prints unexpected warnings, and records whether a message has contained the value of a secret."""

    has_seen_secret = False

    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record)
        self.has_seen_secret |= SECRET_PREFIX in message
        if not any(part in message for part in _EXPECTED_WARNINGS):
            print(message, file=sys.stderr)


def create_executor() -> Executor:
    policies = {
        "echo_isolated": Policy(scope="call", timeout=60),
        "append_entry": replace(_POLICY, workers=1),
        "server": Policy(read=["."], memory="160MiB", output="2MiB", timeout=60),
    }
    authority = os.environ["API_AUTHORITY"]
    for client_name in ("proxy", "keep_alive"):
        secrets = {"API_KEY": Secret(hosts=[authority], value=build_secret_value(client_name))}
        policies[f"fetch_with_{client_name}"] = replace(_POLICY, secrets=secrets, env={"API_AUTHORITY": authority})
    server = {"command": sys.executable, "args": ["-S", "mcp_server.py"]}
    tools = ["tools.py", "api_tools.py", "binary"]
    return Executor(tools, policy=_POLICY, policies=policies, mcp_servers={"server": server})


def create_callers(executor: Executor, cleanup: ExitStack, seed: int, is_warm_up: bool = False) -> list[Caller]:
    """Return the callers of all features, and distribute all operations and fault steps among their `required_steps`.

    With `is_warm_up`, only the first step that has a fault of some name is required.
    """
    all_callers, generator, fault_names = [], random.Random(seed), set()
    for caller_class in CALLER_CLASSES:
        if caller_class.FEATURE not in os.environ["SOAK_FEATURES"].split():
            continue
        shared_state = caller_class.create_shared_state(executor, cleanup)
        indexes = range(_THREAD_COUNT + _TASK_COUNT)
        callers = [caller_class(executor, shared_state, index, index >= _THREAD_COUNT, seed) for index in indexes]
        fault_steps = generator.sample(caller_class.FAULT_STEPS, len(caller_class.FAULT_STEPS))
        for step in (*fault_steps, *map(Step, caller_class.OPERATION_WEIGHTS)):
            if not (is_warm_up and step.fault and step.fault in fault_names):
                fault_names.add(step.fault)
                candidates = [caller for caller in callers if caller.can_run_step(step)]
                min(candidates, key=lambda caller: len(caller.required_steps)).required_steps.append(step)
        all_callers += callers
    return all_callers


def run_callers(callers: list[Caller], seconds: float, fault_rate: float) -> None:
    """Run each synchronous caller in its own thread, and the others in the event loops."""
    arguments = time.monotonic() + seconds, fault_rate, threading.Event()

    def run_without_loop(caller: Caller) -> None:
        with suppress(StopIteration):
            caller.run_steps(*arguments).send(None)
            raise RuntimeError(f"A step of the synchronous caller {caller.name} suspended")

    async def run_in_loop(loop_callers: list[Caller]) -> None:
        await asyncio.gather(*(caller.run_steps(*arguments) for caller in loop_callers))

    async_callers = [caller for caller in callers if caller.is_async]
    with ThreadPoolExecutor(len(callers)) as thread_pool:
        futures = [thread_pool.submit(run_without_loop, caller) for caller in callers if not caller.is_async]
        for index in range(_LOOP_COUNT):
            futures.append(thread_pool.submit(asyncio.run, run_in_loop(async_callers[index::_LOOP_COUNT])))
        wait_for_callers(callers, futures)
    if errors := [error for future in futures if (error := future.exception())]:
        raise BaseExceptionGroup("Some steps failed", errors)


def wait_for_callers(callers: list[Caller], futures: list[Future[None]]) -> None:
    """Return once `futures` are done. If a step does not end, print the stack of each thread and exit."""
    while wait(futures, 1).not_done:
        earliest_start_time = time.monotonic() - _STEP_TIMEOUT_SECONDS
        if stalled_steps := [
            (caller.token, caller.step) for caller in callers if caller.step_start_time < earliest_start_time
        ]:
            print(f"These steps did not end within {_STEP_TIMEOUT_SECONDS} s: {stalled_steps}", file=sys.stderr)
            for frame in sys._current_frames().values():
                print(*traceback.format_stack(frame), sep="", file=sys.stderr, flush=True)
            os._exit(1)


def summarize_callers(callers: list[Caller]) -> str:
    """Verify the totals of each feature, and return a description of its steps."""
    lines = []
    for caller_class in dict.fromkeys(map(type, callers)):
        feature_callers = [caller for caller in callers if type(caller) is caller_class]
        caller_class.verify_totals(feature_callers)
        fault_counts = Counter(step.fault for caller in feature_callers for step in caller.fault_counts.elements())
        lines.append(
            f"{caller_class.FEATURE}: {sum(caller.step_count for caller in feature_callers):,} steps, "
            f"{sum(caller.collateral_error_count for caller in feature_callers):,} collateral errors, "
            f"{fault_counts.total():,} faults ({', '.join(f'{count} {name}' for name, count in fault_counts.items())})"
        )
    return "\n".join(lines)


def run_soak(seed: int, seconds: float, fault_rate: float, is_warm_up: bool = False) -> tuple[str, dict[str, int]]:
    """Return a description of the steps, and the resource usage afterwards."""
    with create_executor() as executor:
        with ExitStack() as cleanup:
            callers = create_callers(executor, cleanup, seed, is_warm_up)
            run_callers(callers, seconds, fault_rate)
        summary = summarize_callers(callers)
        del callers
        usage = measure_open_executor()
    del executor
    return summary, measure_resource_usage(psutil.Process(os.getppid())) | usage


def run_until_killed(seed: int, fault_rate: float) -> None:
    def announce_start() -> None:
        wait_until(lambda: all(caller.step_count for caller in callers), math.inf)
        print("started", flush=True)

    with create_executor() as executor, ExitStack() as cleanup:
        callers = create_callers(executor, cleanup, seed)
        threading.Thread(target=announce_start, daemon=True).start()
        run_callers(callers, math.inf, fault_rate)


def main(mode: str, seed: int, seconds: float, fault_rate: float) -> int:
    # A host must not outlive a supervisor that was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    logging.getLogger().addHandler(log_checker := LogChecker())
    if mode == "endless":
        run_until_killed(seed, fault_rate)
    # A warm-up run completes all imports and fills all caches before the baseline is measured.
    baseline = run_soak(seed, 0, _WARM_UP_FAULT_RATE, is_warm_up=True)[1]
    summary, usage = run_soak(seed, seconds, fault_rate)
    if log_checker.has_seen_secret:
        raise VerificationError("The log contains the value of a secret")
    print(f"{summary}\nEvery outcome was as expected.")
    leaks = find_leaks(baseline, usage)
    for name in baseline:
        print(f"{name:26}{baseline[name]:>10,} ->{usage[name]:>10,}{'  LEAK' * (name in leaks)}")
    return bool(leaks)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4])))
