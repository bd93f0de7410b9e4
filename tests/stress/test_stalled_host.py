"""Limits and timeouts while the host is stopped or holds the GIL. Every workload is bounded."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from run_with_kernel_profile import build_command_prefix
from support.waiting import wait_until

TOOLS = """
import os, socket, subprocess, sys, threading, time

def run_workload(name: str, source: str, is_background: bool = False):
    def run_after_stall():
        open(f"markers/{name}", "w").close()
        while not os.path.exists("markers/stalled"):
            time.sleep(0.02)
        namespace = dict(globals())
        exec(source, namespace)
        return namespace.get("result", "finished")

    return threading.Thread(target=run_after_stall, daemon=True).start() if is_background else run_after_stall()
"""
# Runs all scenarios at once, each in its own executor, and prints their outcomes.
HOST_PROGRAM = """
    import ctypes, json, os, sys, time
    from concurrent.futures import ThreadPoolExecutor
    from toolrun import Executor, LimitExceeded, Policy

    scenarios, stall = json.loads(sys.argv[1]), sys.argv[2]
    executors, reaper_pids = {}, {}
    for name, (limits, _) in scenarios.items():
        policy = Policy(write=["markers/"], **limits)
        executors[name] = Executor(f"{name}.py", policy=policy)
        executors[name].add("run_workload")
        worker = executors[name]._get_tool_handle("run_workload").pool.workers[0].handle
        reaper_pids[name] = worker.sandbox_report.reaper_pid, worker

    def run_scenario(name):
        arguments = {"name": name, "source": scenarios[name][1], "is_background": name == "idle_cpu"}
        try:
            return str(executors[name].run("run_workload", arguments))[:8]
        except LimitExceeded as error:
            return error.limit

    with ThreadPoolExecutor(len(scenarios)) as threads:
        futures = {name: threads.submit(run_scenario, name) for name in scenarios}
        futures["idle_cpu"].result()
        while len(os.listdir("markers")) < len(scenarios):
            time.sleep(0.01)
        print(json.dumps([os.getpid(), {name: pid for name, (pid, _) in reaper_pids.items()}]), flush=True)
        if stall == "gil":
            # A function of a `PyDLL` keeps the GIL.
            script = b"touch markers/stalled; for i in $(seq 1500); do [ -e resumed ] && break; sleep 0.02; done"
            ctypes.PyDLL(None).system(script)
    outcomes = {name: future.result() for name, future in futures.items()}
    worker = reaper_pids["idle_cpu"][1]
    worker.wait_for_exit()
    print(json.dumps(outcomes | {"idle_cpu": worker.kill_reason.violation.limit}))
"""
TIMEOUT = {"timeout": 3}
# The limits, the workload and the outcome. The monitor kills these workers.
VIOLATIONS = {
    "memory": ({"memory": "64MiB"}, "retained = [b'x' * 2**22 for _ in range(32)]; time.sleep(20)", "memory"),
    "disk": (
        {"disk": "2MiB"},
        "for n in range(8): open(f'{os.environ[\"HOME\"]}/{n}', 'wb').write(bytes(2**20))\ntime.sleep(20)",
        "disk",
    ),
    "processes": (
        {"processes": 4},
        "for _ in range(5): threading.Thread(target=time.sleep, args=[20]).start()\ntime.sleep(20)",
        "processes",
    ),
    "cpu": ({"cpu": 0.2}, "while time.process_time() < 10: pass", "cpu"),
    "idle_cpu": ({}, "while time.process_time() < 10: pass", "cpu"),
}
# The monitor suspends these workers at their deadline.
DEADLINES = {
    "overdue": (TIMEOUT, "print('started', flush=True); subprocess.run(['sleep', '20'])", "timeout"),
    "overdue_after_output": (TIMEOUT, "print('x' * 500_000); time.sleep(20)", "timeout"),
    "small_response": (TIMEOUT, "", "finished"),
    "large_response": (TIMEOUT, "result = 'x' * 5_000_000", "xxxxxxxx"),
    "full_stdout": (TIMEOUT, "print('x' * 3_000_000); time.sleep(0.1)", "finished"),
    "full_stderr": (TIMEOUT, "for _ in range(100): os.write(2, bytes(2049))", "finished"),
}


@pytest.fixture
def server_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def get_tree_statuses(reaper_pid):
    return {process.status() for process in psutil.Process(reaper_pid).children(recursive=True)}


@pytest.mark.parametrize(
    ("stall", "kernel_profile"), [("sigstop", ()), ("gil", ("no-namespaces",)), ("sigstop", ("no-landlock",))]
)
def test_limits_apply_and_finished_calls_succeed_while_host_is_stalled(
    start_host, write_file, server_port, stall, kernel_profile
):
    connect_source = f"socket.create_connection(('127.0.0.1', {server_port})).close()"
    network_limits = TIMEOUT | {"network": [f"127.0.0.1:{server_port}"]}
    scenarios = VIOLATIONS | DEADLINES | {"connection": (network_limits, connect_source, "finished")}
    # This scenario takes a second timeout, so it runs only once.
    if kernel_profile:
        del scenarios["overdue_after_output"]
    for name in scenarios:
        write_file(f"{name}.py", TOOLS)
    os.mkdir("markers")
    workloads = json.dumps({name: scenario[:2] for name, scenario in scenarios.items()})
    host = start_host(HOST_PROGRAM, workloads, stall, command_prefix=build_command_prefix(*kernel_profile))
    host_pid, reaper_pids = json.loads(host.stdout.readline())
    try:
        if stall == "sigstop":
            os.kill(host_pid, signal.SIGSTOP)
            wait_until(lambda: psutil.Process(host_pid).status() == psutil.STATUS_STOPPED)
            Path("markers/stalled").touch()
        for name, pid in reaper_pids.items():
            if name in VIOLATIONS:
                wait_until(lambda pid=pid: not psutil.pid_exists(pid), timeout=20)
            else:
                wait_until(lambda pid=pid: get_tree_statuses(pid) == {psutil.STATUS_STOPPED}, timeout=20)
    finally:
        Path("resumed").touch()
        os.kill(host_pid, signal.SIGCONT)
    assert json.loads(host.communicate()[0]) == {name: scenario[2] for name, scenario in scenarios.items()}
