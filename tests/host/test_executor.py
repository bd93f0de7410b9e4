"""The public API of `Executor`."""

import asyncio
import copy
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import toolrun
from support.waiting import wait_until
from toolrun import (
    Executor,
    InvalidArguments,
    InvalidPolicy,
    LimitExceeded,
    Policy,
    SetupError,
    ToolError,
    ToolNotFound,
    ToolrunError,
    WorkerCrashed,
)
from toolrun.supervisor.fork_server_client import stop_fork_servers
from toolrun.supervisor.homes import get_home_path

TOOLS = """
import os
notes = []
def add_note(text: str):
    notes.append(text)
def list_notes():
    return notes
def crash_with_notes():
    notes.clear()
    os.abort()
def double(n: int):
    return 2 * n
def triple(n: int):
    return 3 * n
"""


def get_reaper_pid(executor, name):
    return executor._get_tool_handle(name).pool.workers[0].handle.sandbox_report.reaper_pid


def test_builtin_tool_runs_without_being_imported_by_host(project):
    with Executor() as executor:
        result = executor.run("text-stats", {"text": "to be or not to be"})
    assert result == {"word_count": 6, "unique_words": 4, "top_words": ["be", "to", "not"]}
    assert not any("text-stats" in str(getattr(module, "__file__", "")) for module in list(sys.modules.values()))


def test_result_contains_only_output_of_its_call(create_executor):
    executor = create_executor(
        "import sys\nprint('loading')\ndef print_text(text):\n    print(text)\n    print('!', file=sys.stderr)"
    )
    first, second = (executor.call("print_text", {"text": text}) for text in "ab")
    assert (first.stdout, second.stdout, second.stderr, second.value) == ("loading\na\n", "b\n", "!\n", None)
    assert 0 < second.seconds < 30


def test_tool_error_preserves_unknown_exception_type_and_can_be_pickled(create_executor):
    executor = create_executor(
        "class CustomError(Exception): pass\ndef fail():\n    print('before')\n    raise CustomError('why \\x1b[2J')"
    )
    with pytest.raises(ToolError) as caught:
        executor.run("fail")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.type, error.tool, error.stdout) == ("CustomError", "fail", "before\n")
    assert str(error) == "`fail` raised CustomError: why \\x1b[2J"
    assert "raise CustomError(" in error.traceback and "toolrun_worker" not in error.traceback


def test_each_failure_raises_its_error_class_and_other_tools_still_run(create_executor, write_file):
    write_file("tools/syntax.py", "def broken(:\n    pass")
    write_file("tools/missing.py", "import no_such_module\ndef missing(): pass")
    write_file("tools/slow.py", "import time\ntime.sleep(20)\ndef slow(): pass")
    options = {"policies": {"slow": Policy(setup_timeout=0.3)}}
    executor = create_executor(
        "def double(n: int): return 2 * n\ndef return_object(): return object()\n"
        "def raise_system_exit(): raise SystemExit(3)",
        options,
    )
    for name, args, error_type, pattern in [
        ("duble", {}, ToolNotFound, "double"),
        ("double", {"n": "x"}, InvalidArguments, "'n'"),
        ("double", {"n": object()}, InvalidArguments, "object"),
        ("double", [1], InvalidArguments, "must be a dict"),
        ("return_object", {}, ToolError, "object"),
        ("raise_system_exit", {}, ToolError, "SystemExit"),
        ("broken", {}, SetupError, "line 1"),
        ("missing", {}, SetupError, "no_such_module"),
        ("slow", {}, LimitExceeded, "setup_timeout"),
    ]:
        with pytest.raises(error_type, match=pattern):
            executor.run(name, args)
        assert executor.run("double", {"n": "21"}) == 42


def test_state_persists_and_its_loss_is_reported(create_executor):
    executor = create_executor(TOOLS)
    executor.run("add_note", {"text": "a"})
    assert executor.run("list_notes") == ["a"]
    with pytest.raises(WorkerCrashed, match=r"SIGABRT.*`notes`.*was lost") as caught:
        executor.run("crash_with_notes")
    assert all(
        error.state_lost for error in (caught.value, copy.copy(caught.value), pickle.loads(pickle.dumps(caught.value)))
    )
    assert executor.run("list_notes") == []


@pytest.mark.parametrize("killed_process", ["worker", "reaper"])
def test_exit_between_calls_is_reported_once_for_stateful_tool(create_executor, killed_process, write_file):
    write_file("tools/stateless.py", "def halve(n): return n // 2")
    executor = create_executor(TOOLS)
    executor.run("add_note", {"text": "a"})
    executor.run("halve", {"n": 2})
    for name in ("add_note", "halve"):
        reaper = psutil.Process(get_reaper_pid(executor, name))
        worker = reaper.children()[0]
        (worker if killed_process == "worker" else reaper).kill()
        assert wait_until(lambda worker=worker: not worker.is_running())
    assert executor.run("halve", {"n": 8}) == 4
    with pytest.raises(WorkerCrashed, match="Since the last call") as caught:
        executor.run("list_notes")
    assert caught.value.state_lost
    assert executor.run("list_notes") == []


def test_workers_survive_killed_fork_server_and_new_workers_start(create_executor):
    executor = create_executor(TOOLS)
    executor.run("add_note", {"text": "a"})
    psutil.Process(get_reaper_pid(executor, "add_note")).parent().kill()
    assert (executor.run("double", {"n": 1}), executor.run("triple", {"n": 1})) == (2, 3)
    assert executor.run("list_notes") == ["a"]


def test_tools_that_share_state_require_same_policy(create_executor):
    executor = create_executor(TOOLS, {"policies": {"add_note": Policy(cpu=5), "double": Policy(cpu=5)}})
    with pytest.raises(InvalidPolicy, match=r"`list_notes` and `add_note` share"):
        executor.run("list_notes")
    assert executor.run("double", {"n": 1}) == 2


@pytest.mark.parametrize(("scope", "expected"), [("tool", [1, None]), ("file", [1, 1]), ("call", [None, None])])
def test_scope_determines_which_calls_share_process(create_executor, scope, expected):
    source = """
    def set_marker(should_set: bool = False):
        import json
        return vars(json).setdefault("marker", 1) if should_set else vars(json).get("marker")
    def get_marker():
        import json
        return vars(json).get("marker")
    """
    executor = create_executor(source, scope=scope)
    executor.run("set_marker", {"should_set": True})
    assert [executor.run("set_marker"), executor.run("get_marker")] == expected


@pytest.mark.parametrize(
    ("module_source", "expression", "distinct_count"),
    [
        ("import random", "random.random()", 3),
        ("import random; random.seed(1)", "random.random()", 1),
        ("import random; generator = random.Random()", "generator.random()", 3),
        ("import uuid; RUN = uuid.uuid4()", "RUN", 3),
        ("import tempfile; f = tempfile.TemporaryFile()", "f.write(b'x') and f.tell()", 1),
        (
            "from concurrent.futures import *; p = ThreadPoolExecutor(1); p.submit(int).result()",
            "p.submit(int).result()",
            1,
        ),
    ],
)
def test_call_scope_is_equivalent_to_new_import(create_executor, module_source, expression, distinct_count):
    executor = create_executor(f"{module_source}\ndef evaluate(): return {expression}", scope="call", timeout=10)
    assert len({executor.run("evaluate") for _ in range(3)}) == distinct_count


def test_crash_in_call_scope_reports_signal(create_executor):
    executor = create_executor(TOOLS, scope="call")
    with pytest.raises(WorkerCrashed, match="SIGABRT") as caught:
        executor.run("crash_with_notes")
    assert not caught.value.state_lost
    assert executor.run("list_notes") == []


def test_add_alias_command_and_remove(project):
    text = {"text": "the cat and the hat and the bat"}
    with Executor() as executor:
        executor.add("text-stats", {"top_n": 2})
        executor.add("text-stats", {"top_n": 1}, alias="top")
        assert [executor.run(name, text)["top_words"] for name in ("text-stats", "top")] == [
            ["the", "and"],
            ["the"],
        ]
        executor.command("top", "set_top_n", {"top_n": 3})
        assert [len(executor.run(name, text)["top_words"]) for name in ("text-stats", "top")] == [2, 3]
        reaper_pid = get_reaper_pid(executor, "top")
        executor.remove("top")
        assert wait_until(lambda: not psutil.pid_exists(reaper_pid))
        assert executor.run("top", text)["top_words"] == ["the"]


def test_home_persists_with_unflushed_data_and_is_removed_when_empty(create_executor):
    source = """
    import os
    log = None
    def write_or_pop_log(text: str = ""):
        global log
        if text:
            log = open(os.path.expanduser("~/log"), "a")
            return log.write(text)
        path = os.path.expanduser("~/log")
        return [open(path).read(), os.remove(path)][0]
    """
    homes = Path(os.environ["XDG_DATA_HOME"], "toolrun/homes")
    with create_executor(source) as executor:
        executor.run("write_or_pop_log", {"text": "kept"})
    assert len(list(homes.iterdir())) == 1
    with create_executor(source) as executor:
        assert executor.run("write_or_pop_log") == "kept"
    assert not list(homes.iterdir())


def test_home_path_is_stable():
    # User data is stored at this path.
    assert get_home_path("/srv/my tools.py").endswith("/homes/my_tools.py-9b7e5f348ee69261d8daf31d/home")


def test_idle_stateless_workers_are_evicted_at_max_workers(create_executor):
    executor = create_executor(TOOLS, {"max_workers": 2}, scope="tool")
    executor.run("add_note", {"text": "a"})
    assert [executor.run(name, {"n": 1}) for name in ("double", "triple", "double")] == [2, 3, 2]
    executor.add("text-stats")
    with pytest.raises(LimitExceeded, match="all 2 are busy or hold state") as caught:
        executor.run("double", {"n": 1})
    assert caught.value.limit == "max_workers" and executor.run("list_notes") == ["a"]


def test_concurrent_threads_receive_their_own_results(create_executor):
    executor = create_executor(TOOLS)
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda n: executor.run("double", {"n": n}), range(2000))) == list(range(0, 4000, 2))
        list(threads.map(lambda n: executor.run("add_note", {"text": str(n)}), range(500)))
    assert sorted(map(int, executor.run("list_notes"))) == list(range(500))


def test_close_aborts_call_in_another_thread_and_rejects_new_calls(create_executor):
    executor = create_executor("import time\ndef sleep_long(): time.sleep(20)")
    executor.add("sleep_long")
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(executor.run, "sleep_long")
        assert wait_until(lambda: executor._get_tool_handle("sleep_long").pool.workers[0].handle.pending_call_count)
        executor.close()
        assert isinstance(future.exception(), WorkerCrashed)
    with pytest.raises(ToolrunError, match="closed"):
        executor.run("sleep_long")


def test_garbage_collected_executor_stops_its_workers(write_file):
    write_file("tools.py", TOOLS)
    executor = Executor()
    executor.add("add_note")
    reaper_pid = get_reaper_pid(executor, "add_note")
    del executor
    gc.collect()
    assert wait_until(lambda: not psutil.pid_exists(reaper_pid))


def test_failures_leak_no_file_descriptors_processes_or_files(create_executor, monkeypatch, tmp_path):
    def run_calls_and_count_resources():
        with (
            create_executor(TOOLS + "def hang(): __import__('time').sleep(9)") as executor,
            create_executor(TOOLS, isolate=False, options={"tools": "tools.py"}) as unsandboxed_executor,
        ):
            for current_executor in (executor, unsandboxed_executor):
                current_executor.run("double", {"n": 1})
                with pytest.raises(WorkerCrashed):
                    current_executor.run("crash_with_notes")
        stop_fork_servers()
        gc.collect()
        assert wait_until(lambda: not any(thread.name == "toolrun-watchdog" for thread in threading.enumerate()))
        return psutil.Process().num_fds(), psutil.Process().children(recursive=True)

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert run_calls_and_count_resources() == run_calls_and_count_resources()
    assert not os.listdir(tmp_path / "temporary")


def test_executor_works_in_parent_and_child_after_fork(write_file):
    write_file("tools.py", TOOLS)
    program = """if True:
        import multiprocessing, toolrun
        executor = toolrun.Executor()
        executor.run("add_note", {"text": "parent"})
        def call_in_child(n):
            return executor.run("double", {"n": n}), executor.run("list_notes")
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(call_in_child, [1, 2]), executor.run("list_notes"))
    """
    process = subprocess.run([sys.executable, "-Wignore", "-c", program], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[(2, []), (4, [])] ['parent']\n", "")


def test_keyboard_interrupt_kills_worker_and_next_call_succeeds(create_executor):
    executor = create_executor(
        "import time\ndef sleep_for(seconds: float):\n    time.sleep(seconds)\n    return seconds"
    )
    executor.add("sleep_for")
    reaper_pid = get_reaper_pid(executor, "sleep_for")
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        executor.run("sleep_for", {"seconds": 20})
    assert wait_until(lambda: not psutil.pid_exists(reaper_pid))
    assert executor.run("sleep_for", {"seconds": 0}) == 0


def test_unsupported_platform_lists_tools_and_rejects_calls(write_file):
    write_file("tools.py", TOOLS)
    program = """if True:
        import os, select, sys
        sys.platform = "darwin"
        sys.modules.update(fcntl=None, resource=None)
        del select.epoll, os.sched_getaffinity
        import toolrun
        executor = toolrun.Executor()
        print(len(executor.list()))
        executor.run("double")
    """
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.stdout == "6\n" and "SandboxUnavailable: toolrun runs tools only on Linux" in process.stderr


def test_cache_command_works_on_unsupported_architecture():
    program = (
        "import os, runpy; uname = os.uname(); os.uname = lambda: os.uname_result((*uname[:4], 'riscv64'));"
        "runpy.run_module('toolrun', run_name='__main__')"
    )
    process = subprocess.run([sys.executable, "-c", program, "cache"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_type_stub_matches_exports():
    stub = Path(toolrun.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == toolrun.__all__
    assert all(getattr(toolrun, name) for name in toolrun.__all__)


def test_run_code_executes_script_in_new_process(create_executor):
    executor = create_executor("")
    result = executor.run_code("import json\njson.mark = 1\nprint(__name__)\nsum(numbers)", {"numbers": [1, 2]})
    assert (result.value, result.stdout) == (3, "__main__\n")
    assert executor.run_code("import json; hasattr(json, 'mark'), 'numbers' in dir()").value == [False, False]
    assert executor.run_code("x = 1").value is None
    assert asyncio.run(executor.arun_code("import asyncio\nawait asyncio.sleep(0, 5)")).value == 5


def test_run_code_is_sandboxed_and_traceback_includes_source_lines(create_executor, write_file):
    executor = create_executor("")
    write_file("secret.txt", "x")
    for source, expected_text in [
        ("def divide():\n    return 1 / 0\ndivide()", "return 1 / 0"),
        ("1 +* 2", "1 +* 2"),
        ("open('secret.txt')", "secret.txt"),
    ]:
        with pytest.raises(ToolError) as caught:
            executor.run_code(source)
        assert expected_text in caught.value.traceback
    assert "--allow-read secret.txt" in str(caught.value)
    with pytest.raises(LimitExceeded):
        executor.run_code("import time; time.sleep(20)", timeout=0.1)
