"""Guarantees 7 and 8: resource limits. Every workload is bounded, so it terminates even if no limit stops it."""

import os

import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun import LimitExceeded, WorkerCrashed

FILL_DIRECTORY = "for n in range(100):\n    open(f'{directory}/{n}', 'wb').write(bytes(2**20)); time.sleep(0.001)"
LIMIT_SCENARIOS = {
    "sleeping": ({"timeout": 0.2}, "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(20)"),
    "stopped": ({"timeout": 0.2}, "os.kill(os.getpid(), signal.SIGSTOP)"),
    "busy loop": ({"cpu": 0.1}, "while time.process_time() < 10: pass"),
    "busy loop in children": (
        {"cpu": 0.1},
        "for _ in range(200): subprocess.run([sys.executable, '-S', '-c', 'sum(range(10**6))'])",
    ),
    "busy loop in unreaped children": (
        {"cpu": 0.1},
        """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(1000):
            if not os.fork():
                while time.process_time() < 0.004: pass
                os._exit(0)
            time.sleep(0.005)
        """,
    ),
    "heap growth": ({"memory": "64MiB"}, "retained = [b'x' * 2**22 for _ in range(128)]; time.sleep(5)"),
    "heap growth in children": (
        {"memory": "64MiB"},
        "for _ in range(6):\n    if not os.fork(): retained = b'x' * 2**24; time.sleep(5); os._exit(0)\ntime.sleep(5)",
    ),
    "shared memory": (
        {"memory": "64MiB"},
        "import mmap; m = mmap.mmap(-1, 2**28)\nfor _ in range(256): m.write(bytes(2**20))\ntime.sleep(5)",
    ),
    "page tables": (
        {"memory": "32MiB"},
        """
        import mmap
        m = mmap.mmap(-1, 2**35, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        m.madvise(mmap.MADV_NOHUGEPAGE)
        for offset in range(0, len(m), 2**21): m[offset]
        time.sleep(5)
        """,
    ),
    "one allocation": ({"memory": "64MiB", "processes": 8}, "bytearray(2**31)"),
    "children": (
        {"processes": 16},
        "retained = [subprocess.Popen(['sleep', '5']) for _ in range(500)]; time.sleep(5)",
    ),
    "threads": (
        {"processes": 16},
        "import threading\nfor _ in range(500): threading.Thread(target=time.sleep, args=[5]).start()\ntime.sleep(5)",
    ),
    "files in TMPDIR": ({"disk": "8MiB"}, f"directory = os.environ['TMPDIR']\n{FILL_DIRECTORY}"),
    "files in HOME": ({"disk": "8MiB"}, f"directory = os.environ['HOME']\n{FILL_DIRECTORY}\ntime.sleep(5)"),
    "one file": (
        {"disk": "8MiB"},
        "import tempfile\nwith tempfile.TemporaryFile() as f: f.write(bytes(2**25))",
    ),
    "deleted files": (
        {"disk": "8MiB"},
        """
        import tempfile
        retained = [tempfile.TemporaryFile(dir=os.environ["HOME"]) for _ in range(10)]
        for file in retained: file.write(bytes(2**22))
        time.sleep(5)
        """,
    ),
    "empty files": (
        {"disk": "1MiB"},
        "for n in range(2000): open(f'{os.environ[\"HOME\"]}/{n}', 'w')\ntime.sleep(5)",
    ),
    "large result": ({"output": "1MiB"}, "result = 'x' * 2**21"),
}


@pytest.mark.parametrize("scenario", LIMIT_SCENARIOS)
def test_exceeded_limit_raises_and_next_call_succeeds(create_sandbox, scenario):
    policy, source = LIMIT_SCENARIOS[scenario]
    limit = next(iter(policy))
    run_snippet = create_sandbox(**policy)
    with pytest.raises(LimitExceeded, match=rf"`--{limit}` or `Policy\({limit}=") as caught:
        run_snippet(source)
    assert (caught.value.limit, caught.value.tool) == (limit, "attempt")
    assert run_snippet("result = 1", timeout=10) == 1


def test_timeout_kills_process_tree_and_preserves_output(create_sandbox):
    run_snippet, argv = create_sandbox(), build_unique_sleep_argv()
    run_snippet("subprocess.Popen(argv)", argv=argv)
    assert wait_until(lambda: find_processes(argv))
    with pytest.raises(LimitExceeded) as caught:
        run_snippet("print('partial', end=''); print('warning', file=sys.stderr); time.sleep(20)", timeout=0.5)
    assert (caught.value.stdout, caught.value.stderr) == ("partial", "warning\n")
    assert not find_processes(argv)


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ("while time.process_time() < 20: pass", "CPU between calls"),
        ("x = b'x' * 2**27; time.sleep(20)", "memory"),
    ],
)
def test_monitor_kills_idle_worker_that_exceeds_limit(create_sandbox, workload, cause):
    run_snippet, argv = create_sandbox(memory="64MiB", scope="file"), build_unique_sleep_argv()
    run_snippet(f"subprocess.Popen(argv)\nif not os.fork():\n    time.sleep(0.4)\n    {workload}", argv=argv)
    assert wait_until(lambda: find_processes(argv))
    assert wait_until(lambda: not find_processes(argv), timeout=20)
    # A call that is sent while the worker is being killed gets the `LimitExceeded` itself.
    assert wait_until(lambda: not run_snippet.executor.stats()["attempt"].workers)
    with pytest.raises(WorkerCrashed, match=cause):
        run_snippet("pass")
    assert run_snippet("result = 1") == 1


def test_shared_and_reserved_memory_does_not_exceed_limit(create_sandbox):
    source = """
    import mmap
    retained, reserved = b"x" * 80 * 2**20, mmap.mmap(-1, 2**28, flags=mmap.MAP_PRIVATE)
    for _ in range(4):
        if not os.fork():
            time.sleep(0.1)
            os._exit(0)
    for _ in range(50):
        subprocess.run(["true"])
    result = 1
    """
    assert create_sandbox(memory="128MiB")(source) == 1


@pytest.mark.parametrize("scope", ["tool", "call"])
def test_supervisor_processes_do_not_count_against_process_limit(create_sandbox, scope):
    assert create_sandbox(processes=2, scope=scope)("result = subprocess.run(['sleep', '0.05']).returncode") == 0


def test_open_files_cannot_be_hidden_from_host(create_sandbox):
    source = "result = libc.syscall(436, 900, 900, 2)"
    assert (create_sandbox()(source), create_sandbox(isolate=False)(source)) == (-1, 0)
    unreadable_executable_source = """
    import shutil
    os.chmod(program := shutil.copy("/bin/sleep", os.environ["TMPDIR"]), 0o111)
    child = subprocess.Popen([program, "1"])
    while (result := child.poll()) is None:
        time.sleep(0.01)
    """
    if os.geteuid() == 0:
        assert create_sandbox()(unreadable_executable_source) == 0
    else:
        with pytest.raises(LimitExceeded, match="not readable"):
            create_sandbox()(unreadable_executable_source)


def test_excess_output_is_truncated_with_marker(create_sandbox):
    result = create_sandbox().call("for _ in range(500): print('x' * 2**16)\nresult = 1")
    assert result.value == 1
    assert 2**20 < len(result.stdout) < 2**20 + 100 and "truncated" in result.stdout[2**20 :]
