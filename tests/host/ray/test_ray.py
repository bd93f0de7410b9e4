"""Tests that `Executor` and `RayExecutor` behave alike, and cluster-only behaviour. All share one real cluster."""

import asyncio
import contextvars
import itertools
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import run_with_kernel_profile
import toolrun
from support.loopback_cluster import LoopbackCluster
from support.package_samples import build_python_package, build_script_package, read_files, write_files
from support.servers import run_web_server
from support.waiting import wait_until
from toolrun import (
    CallRefused,
    Executor,
    InvalidArguments,
    InvalidPolicy,
    LimitExceeded,
    Policy,
    SandboxUnavailable,
    Secret,
    SetupError,
    ToolError,
    ToolNotFound,
    ToolRegistry,
    ToolResolver,
    WorkerCrashed,
)

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.xdist_group("cluster"),
    pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15"),
]

SECRET = "s3cret-" + "for-one-tool"
CREDENTIAL = "value-of-the-api-key"
COUNTER_SOURCE = """
calls = []

def count():
    calls.append(1)
    return len(calls), __file__
"""
WORKER_ID_BODY = "    return __file__, os.environ.setdefault('WORKER_ID', os.urandom(8).hex())"
SPLIT_SOURCE = """
import os

def append_plain(text):
    with open(os.path.expanduser("~/text"), "a+") as file:
        file.write(text)
        file.seek(0)
        return file.read()

def append_granted(text):
    return append_plain(text)
"""


@pytest.fixture(scope="module")
def cluster():
    with LoopbackCluster() as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


def copy_sample_tools(directory):
    directory.mkdir()
    for name in ("journal_tool.py", "sample_tools.py", "stateless_tools.py"):
        shutil.copy(Path(__file__).with_name(name), directory)


def create_ray_executor(cluster, *tools, **options):
    # Ray is imported only after the cluster fixture has restricted it to loopback.
    from toolrun.ray import RayExecutor

    return RayExecutor(*tools, address=cluster.address, **options)


@pytest.fixture(scope="module")
def tools_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools_project")
    copy_sample_tools(directory / "tools")
    write_files(directory / "tools/recorder", build_python_package("recorder", tool_parameters={"size": 1}))
    write_files(directory / "tools/script", build_script_package(body='cat "$(dirname "$0")/link" > "$2"'))
    write_files(directory / "tools/script", {"code/data/answer": '{"answer": 42}'})
    (directory / "tools/script/code/link").symlink_to(directory / "tools/script/code/data/answer")
    write_files(directory, {"granted.txt": "granted", "private.txt": "private", "tools/.env": "KEY=beside-the-code"})
    write_files(directory, {"tools/greeter.py": "from _words import HELLO\ndef greet(): return HELLO"})
    write_files(directory, {"tools/_words.py": "HELLO = 'hello'", "tools/broken.py": "1 / 0\ndef broken(): pass"})
    write_files(directory, {"tools/uses_six.py": DEPENDENT_TOOL_SOURCE})
    return directory


DEPENDENT_TOOL_SOURCE = """\
# /// script
# dependencies = ["six"]
# ///
import six

def find_six():
    return six.__file__
"""


@pytest.fixture(scope="module")
def records():
    return []


@pytest.fixture(scope="module")
def executors(cluster, tools_project, records):
    registry, factor = ToolRegistry(), 3
    registry.register_function("triple", lambda value: value * factor)
    options = {
        "policies": {
            "read_file": Policy(read="granted.txt", env={"API_KEY": CREDENTIAL}),
            "get_environment": Policy(
                env={"API_KEY": CREDENTIAL, "EXPLICIT": SECRET, "FROM_DRIVER": None, "ONLY_ON_NODES": None}
            ),
            "missing": Policy(read="/no/such/directory"),
            "online": Policy(network=True),
            "unsandboxed": Policy(isolate=False),
        },
        "before_call": lambda name, arguments: arguments.get("a") != -13,
        "after_call": records.append,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tools_project)
        patch.setenv("XDG_CONFIG_HOME", str(tools_project / "config"))
        patch.setenv("TOOLRUN_CACHE_DIR", str(tools_project.parent / "tools_project-cache"))
        local = Executor(resolver=ToolResolver("tools", registry=registry), **options)
        remote_executor = create_ray_executor(cluster, resolver=ToolResolver("tools", registry=registry), **options)
    with local, remote_executor:
        yield {"local": local, "ray": remote_executor}


@pytest.fixture(params=["local", "ray"])
def executor(request, executors):
    return executors[request.param]


@pytest.fixture
def remote_executor(executors):
    return executors["ray"]


def find_node(cluster, path):
    return next(node for node in cluster.nodes if path.startswith(f"{node.directory}/"))


def get_used_nodes(cluster, executor):
    return {find_node(cluster, path) for path in executor.map("get_module_path", [{"seconds": 0.02}] * 20)}


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=8)


class TestBothExecutors:
    def test_code_calls_tools_and_functions_of_driver(self, executor):
        async def meet():
            await barrier.wait()
            return threading.get_ident()

        def raise_error():
            raise KeyError("row")

        source = """
import asyncio
try: raise_error()
except KeyError as error: message = str(error)
[add(2, 3), get_thread_id(), *await asyncio.gather(meet.call_async(), meet.call_async()), message]
"""
        functions = {"meet": meet, "raise_error": raise_error, "get_thread_id": lambda: threading.get_ident()}
        barrier, thread_id = asyncio.Barrier(2), threading.get_ident()
        result = executor.run_code(source, tools=["add"], functions=functions)
        assert result.value == [5, thread_id, thread_id, thread_id, "'row'"]
        barrier = asyncio.Barrier(2)
        result = asyncio.run(executor.arun_code(source, tools=["add"], functions=functions))
        assert result.value[2:] == [thread_id, thread_id, "'row'"]

    def test_call_returns_value_and_output(self, executor):
        assert executor.run("add", {"a": "2", "b": 3}) == 5
        assert executor.call_with_words("add", {"a": "2"}).value == 3
        result = executor.call("print_output")
        assert (result.value, result.stdout, result.stderr) == (1, "out\n", "err\n")

    @pytest.mark.parametrize("backend", ["local", "ray"])
    @settings(max_examples=40)
    @given(value=values)
    def test_builtin_values_round_trip(self, executors, backend, value):
        assert repr(executors[backend].run("echo", {"value": value})) == repr(value)

    def test_edge_case_and_large_values_round_trip(self, executor):
        deep = []
        for _ in range(190):
            deep = [deep]
        for value in (2**70, "\ud800", math.inf, deep, os.urandom(4 * 2**20)):
            assert executor.run("echo", {"value": value}) == value
            assert list(executor.map("echo", [{"value": value}] * 2)) == [value] * 2

    def test_each_failure_raises_its_error_class(self, executor):
        with pytest.raises(ToolError) as raised:
            executor.run("divide", {"by": 0})
        error = raised.value
        assert (error.type, error.tool, error.stdout) == ("ZeroDivisionError", "divide", "dividing\n")
        assert "12 // by" in error.traceback
        with pytest.raises(ToolNotFound, match="divide"):
            executor.run("divde")
        for arguments in ({"a": "many"}, {"a": object()}, [1]):
            with pytest.raises(InvalidArguments):
                executor.run("add", arguments)
        with pytest.raises(LimitExceeded) as exceeded:
            executor.run("sleep_for", {"seconds": 20}, timeout=0.1)
        assert exceeded.value.limit == "timeout"
        with pytest.raises(WorkerCrashed, match="code 3"):
            executor.run("crash", {"code": 3})
        with pytest.raises(SetupError, match="ZeroDivisionError"):
            executor.run("broken")

    def test_every_tool_type_runs(self, executor):
        assert executor.run("greet") == "hello"
        assert executor.run("script") == {"answer": 42}
        assert executor.run("text-stats", {"text": "to be or not to be"})["word_count"] == 6
        assert executor.run("triple", {"value": 2}) == 6
        assert executor.run_code("x + 1", {"x": 1}).value == 2
        assert "/venvs/" in executor.run("find_six")

    def test_command_returns_its_result_and_denials(self, executor):
        result = executor.run_command(["cat", "-", "private.txt"], stdin="text", text=True)
        assert (result.exit_code, result.stdout) == (1, "text")
        assert [denial.grant for denial in result.denied] == ["private.txt"]
        assert asyncio.run(executor.arun_command(["sh", "-c", "kill $$"])).exit_code == -15
        with pytest.raises(SetupError, match="was not found"):
            executor.run_command(["no-such-program"])

    def test_package_supports_parameters_aliases_and_commands(self, executor):
        executor.add("recorder", {"size": 2}, alias="second")
        executor.run("second", {})
        assert executor.command("second", "record")["tool_parameters"] == {"size": 2}
        assert [executor.command(name, "calls") for name in ("recorder", "second")] == [0, 1]
        executor.add("recorder", {"size": 3}, alias="second")
        assert executor.command("second", "calls") == 0
        with pytest.raises(InvalidArguments, match="takes no parameters"):
            executor.add("add", {"size": 2})

    def test_state_is_shared_and_persists_until_remove(self, executor):
        executor.remove("add_note")
        assert list(executor.map("add_note", ({"text": n} for n in range(300)))) == list(range(1, 301))
        assert executor.run("list_notes") == list(range(300))
        assert executor.stats()["add_note"].workers == 1
        executor.remove("add_note")
        assert executor.stats()["add_note"].workers == 0
        assert executor.run("list_notes") == []

    def test_error_from_killed_stateful_worker_has_state_lost(self, executor):
        with pytest.raises(LimitExceeded) as stateful:
            executor.run("block_worker", timeout=0.1)
        with pytest.raises(LimitExceeded) as stateless:
            executor.run("sleep_for", {"seconds": 20}, timeout=0.1)
        assert (stateful.value.state_lost, stateless.value.state_lost) == (True, False)

    def test_concurrent_calls_of_stateful_tool_run_in_order(self, executor):
        async def main():
            await executor.arun("add_note", {"text": "first"})
            await asyncio.gather(*(executor.arun("add_note", {"text": n}) for n in range(30)))

        asyncio.run(main())
        assert executor.run("list_notes")[-30:] == list(range(30))

    def test_synchronous_call_can_wake_async_calls_that_share_its_state(self, executor):
        async def main():
            waiting = asyncio.gather(*(executor.arun("wait_for_event", timeout=20) for _ in range(12)))
            await asyncio.sleep(0.3)
            await executor.arun("set_event")
            return await waiting

        assert asyncio.run(main()) == ["woken"] * 12

    def test_cancelling_call_kills_its_worker(self, executor):
        async def main():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(executor.arun("sleep_for", {"seconds": 25}), 0.5)

        executor.add("sleep_for")
        before = executor.stats()["sleep_for"].restarts
        asyncio.run(main())
        wait_until(lambda: executor.stats()["sleep_for"].restarts > before, timeout=10)

    def test_map_preserves_order_and_reports_failed_index(self, executor):
        assert list(executor.map("add", ({"a": n} for n in range(5000)))) == list(range(1, 5001))
        items = [{"by": by} for by in (1, 2, 0, 3, "x", 4)]
        outcomes = list(executor.map("divide", items, return_exceptions=True))
        assert [getattr(outcome, "index", outcome) for outcome in outcomes] == [12, 6, 2, 4, 4, 3]
        assert [type(outcomes[2]), type(outcomes[4])] == [ToolError, InvalidArguments]
        with pytest.raises(WorkerCrashed, match="Item 0"):
            next(executor.map("crash", [{"code": 3}]))

    def test_map_read_ahead_is_bounded(self, executor):
        input_counter = itertools.count()
        results = executor.map("sleep_for", ({"seconds": 0.02} for _ in input_counter))
        assert list(itertools.islice(results, 40)) == [0.02] * 40
        time.sleep(0.3)
        results.close()
        # At most 17 batches, each of 0.8 s on a loaded machine.
        assert next(input_counter) < 1000

    def test_closing_map_kills_running_items(self, executor):
        results = executor.map("sleep_for", [{"seconds": 0.3}, {"seconds": 25}])
        next(results)
        before = executor.stats()["sleep_for"].restarts
        results.close()
        wait_until(lambda: executor.stats()["sleep_for"].restarts > before, timeout=10)

    def test_stream_yields_until_exhausted_failed_or_closed(self, executor):
        async def collect_items():
            return [item async for item in executor.astream("count_to", {"last": 3})]

        assert list(executor.stream("count_to", {"last": 3})) == asyncio.run(collect_items()) == [1, 2, 3]
        failing = executor.stream("count_to", {"last": 1, "fail": True})
        assert next(failing) == 1
        with pytest.raises(ToolError, match="the end"):
            next(failing)
        # There are more streams than workers, so this passes only if each stream releases its worker.
        for _ in range(20):
            assert next(executor.stream("count_to", {"last": 10**9})) == 1

    def test_hooks_and_stats_record_each_call(self, executor, records):
        executor.run("add", {"a": 0})
        before = executor.stats()["add"]
        records.clear()
        with pytest.raises(CallRefused):
            executor.run("add", {"a": -13})
        list(executor.map("add", [{"a": 1}, {"a": -13}], return_exceptions=True))
        assert sorted((record.arguments["a"], record.error is None) for record in records) == [
            (-13, False),
            (-13, False),
            (1, True),
        ]
        after = executor.stats()["add"]
        assert (after.calls - before.calls, after.failures - before.failures) == (3, 2)
        assert after.memory > 0

    def test_tools_are_exposed_to_models_and_frameworks(self, executor):
        assert executor.describe("add").input_schema["required"] == ["a"]
        assert executor.schemas("anthropic", ["add"])[0]["description"] == "Add two numbers."
        [message] = executor.handle([{"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}}])
        assert message["content"][0]["content"] == "2"
        assert executor.functions(["add"])[0](4, b=5) == 9

    def test_only_granted_files_can_be_read(self, executor):
        assert executor.run("read_file", {"path": "granted.txt"}) == "granted"
        with pytest.raises(ToolError, match=r"--allow-read private\.txt"):
            executor.run("read_file", {"path": "private.txt"})

    def test_granted_environment_variables_have_driver_values(self, executor):
        env = executor.run("get_environment")
        assert (env["EXPLICIT"], env["FROM_DRIVER"]) == (SECRET, "from the driver")
        assert not [name for name in env if name.startswith(("RAY", "ONLY_ON_NODES"))]

    def test_credential_is_redacted_for_model_and_in_error(self, executor):
        (get_environment,) = executor.functions(["get_environment"])
        assert get_environment()["API_KEY"] == "[redacted]"
        assert executor.run("get_environment")["API_KEY"] == CREDENTIAL
        with pytest.raises(ToolError, match=r"'/\[redacted\]'"):
            executor.run("read_file", {"path": f"/{CREDENTIAL}"})

    def test_tool_cannot_connect_to_ray(self, executor, cluster):
        port = int(cluster.address.rpartition(":")[2])
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(ToolError):
            executor.run("connect_to_port", {"port": port})


@pytest.fixture(autouse=True)
def set_driver_variable(monkeypatch):
    monkeypatch.setenv("FROM_DRIVER", "from the driver")


class TestCodeBundles:
    def test_node_receives_only_files_of_tool_and_caches_them(self, cluster, remote_executor):
        def get_cached_inodes():
            cache_directories = [node.directory / "cache/shipped" for node in cluster.nodes[:2]]
            return [
                {path: path.stat().st_ino for path in directory.rglob("_words.py")} for directory in cache_directories
            ]

        wait_until(lambda: list(remote_executor.map("greet", [{}] * 50)) and all(get_cached_inodes()), timeout=30)
        first = get_cached_inodes()
        remote_executor.remove("greet")
        remote_executor.run("greet")
        assert get_cached_inodes() == first
        [module_path] = first[0]
        assert sorted(read_files(module_path.parent)) == ["_words.py", "greeter.py"]

    def test_tool_runs_when_working_directory_is_missing_on_node(self, cluster, project, write_file):
        write_file("tools.py", COUNTER_SOURCE)
        with create_ray_executor(cluster) as executor:
            executor.run("count")
            executor.remove("count")
            os.chdir("/")
            shutil.rmtree(project)
            assert executor.run("count")[0] == 1

    def test_granted_environment_variable_is_not_written_to_node_files(self, cluster, remote_executor):
        assert remote_executor.run("get_environment")["EXPLICIT"] == SECRET
        files = [path for node in cluster.nodes for path in node.directory.rglob("*") if path.is_file()]
        assert any(path.name == "gcs_server.out" for path in files)
        assert not [path for path in files if SECRET.encode() in path.read_bytes()]

    def test_secret_has_value_of_driver_and_is_not_written_to_node_files(self, cluster, project, monkeypatch):
        source = """
        import os, urllib.request
        key = os.environ["DRIVER_KEY"]
        urllib.request.urlopen(urllib.request.Request("http://ADDRESS/", headers={"X-Api-Key": key}))
        key
        """
        monkeypatch.setenv("DRIVER_KEY", value := os.urandom(16).hex())
        with run_web_server() as server:
            address = f"127.0.0.1:{server.port}"
            policy = Policy(secrets={"DRIVER_KEY": Secret([address])})
            policies = {"text-stats": Policy(secrets={"ONLY_ON_NODES": Secret([address])})}
            with create_ray_executor(cluster, policy=policy, policies=policies) as executor:
                assert executor.run_code(textwrap.dedent(source).replace("ADDRESS", address)).value.startswith(
                    "toolrun_"
                )
                with pytest.raises(InvalidPolicy, match="`ONLY_ON_NODES` has no value"):
                    executor.run("text-stats", {"text": ""})
        assert [headers["X-Api-Key"] for _, _, headers in server.received_requests] == [value]
        files = [path for node in cluster.nodes for path in node.directory.rglob("*") if path.is_file()]
        assert not [path for path in files if value.encode() in path.read_bytes()]

    def test_missing_path_error_names_node(self, remote_executor):
        with pytest.raises(InvalidPolicy, match=r"On the node n[01] .*/no/such/directory does not exist"):
            remote_executor.add("read_file", alias="missing")

    @pytest.mark.parametrize("alias", ["online", "unsandboxed"])
    def test_policy_that_exposes_ray_ports_is_rejected(self, remote_executor, alias):
        with pytest.raises(InvalidPolicy, match="Ray's ports"):
            remote_executor.add("connect_to_port", alias=alias)


@contextmanager
def add_temporary_node(cluster, **options):
    node = cluster.add_node(**options)
    try:
        yield node
    finally:
        node.kill()


def list_actor_processes(cluster):
    """Return the actor processes and their descendants."""
    processes = []
    for process in [process for node in cluster.nodes[:2] for process in node.list_processes()]:
        with suppress(psutil.Error):
            if process.name().startswith("ray::NodeActor"):
                processes += [process, *process.children(recursive=True)]
    return set(processes)


def have_all_exited(processes):
    with suppress(psutil.NoSuchProcess):
        return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


class TestNodes:
    def test_replicas_are_spread_over_nodes(self, cluster, write_file):
        write_file("tools.py", "import os, time\ndef get_worker_id():\n    time.sleep(0.05)\n" + WORKER_ID_BODY)
        with create_ray_executor(cluster, policy=Policy(workers=4)) as executor:
            worker_ids = set()
            wait_until(
                lambda: worker_ids.update(map(tuple, executor.map("get_worker_id", [{}] * 8))) or len(worker_ids) > 3,
                timeout=30,
            )
            assert executor.stats()["get_worker_id"].workers == 4
        assert sorted(cluster.nodes.index(find_node(cluster, path)) for path, _ in worker_ids) == [0, 0, 1, 1]

    def test_split_workers_share_home_in_order_and_report_state_loss(self, cluster, write_file, caplog):
        write_file("tools.py", SPLIT_SOURCE), write_file("input.txt", "")
        with create_ray_executor(cluster, policies={"append_granted": Policy(read="input.txt")}) as executor:

            async def main():
                names = itertools.cycle(["append_plain", "append_granted"])
                return await asyncio.gather(*(executor.arun(next(names), {"text": text}) for text in "abcdef"))

            assert asyncio.run(main())[-1] == "abcdef"
            os.replace(write_file("new.txt", ""), "input.txt")
            assert executor.run("append_granted", {"text": "g"}) == "abcdefg"
        assert "input.txt was replaced" in caplog.text

    def test_stateless_tool_uses_new_node_and_survives_its_loss(self, cluster, project, caplog, capsys):
        caplog.set_level("INFO", "toolrun")
        copy_sample_tools(Path("tools"))
        journal = project / "journal"
        journal.touch()
        items = [{"path": "journal", "item": n, "seconds": 0.25} for n in range(200)]
        with create_ray_executor(
            cluster, policies={"append_to_journal": Policy(write="journal", workers=6)}
        ) as executor:
            wait_until(lambda: len(get_used_nodes(cluster, executor)) == 2, timeout=30)
            with add_temporary_node(cluster) as failing_node, ThreadPoolExecutor() as threads:
                wait_until(lambda: failing_node in get_used_nodes(cluster, executor), timeout=30)
                running = threads.submit(list, executor.map("append_to_journal", items, return_exceptions=True))
                wait_until(lambda: str(failing_node.directory) in journal.read_text(), timeout=30)
                failing_node.kill()
                outcomes = running.result()
        wait_until(lambda: "marked dead" in caplog.text, timeout=30)
        assert capsys.readouterr().out == ""
        lost = [outcome for outcome in outcomes if isinstance(outcome, WorkerCrashed)]
        assert 0 < len(lost) <= 8
        assert all(f"the node {failing_node.name} " in str(error) for error in lost)
        assert [getattr(outcome, "index", outcome) for outcome in outcomes] == list(range(200))
        started = [int(line.split()[0]) for line in journal.read_text().splitlines()]
        assert len(started) == len(set(started))
        assert set(started) >= {outcome for outcome in outcomes if outcome not in lost}

    def test_state_loss_from_node_failure_is_reported_once(self, cluster, project, write_file):
        slow = COUNTER_SOURCE.replace("def count():", "import time\ndef count(seconds=0):\n    time.sleep(seconds)")
        write_file("tools.py", slow)
        copy_sample_tools(Path("tools"))
        with add_temporary_node(cluster) as failing_node, create_ray_executor(cluster) as executor:
            wait_until(lambda: len(get_used_nodes(cluster, executor)) == 3, timeout=30)
            node_by_alias = {}
            for alias in "abcdef":
                executor.add("count", alias=alias)
                node_by_alias[alias] = find_node(cluster, executor.run(alias)[1])
            idle, busy = [alias for alias, node in node_by_alias.items() if node is failing_node]

            async def kill_node_during_call():
                calls = [asyncio.create_task(executor.arun(busy, {"seconds": seconds})) for seconds in (25, 0)]
                await asyncio.sleep(0.5)
                failing_node.kill()
                return await asyncio.gather(*calls, return_exceptions=True)

            started, queued = asyncio.run(kill_node_during_call())
            assert isinstance(started, WorkerCrashed)
            assert "may have run" in str(started) and "`calls`) was lost" in str(started)
            assert started.state_lost
            assert queued[0] == 1
            with pytest.raises(WorkerCrashed, match=r"Since the last call.*`calls`\) was lost"):
                executor.run(idle)
            assert executor.run(idle)[0] == 1
            assert {executor.run(alias)[0] for alias in node_by_alias.keys() - {idle, busy}} == {2}

    def test_call_succeeds_after_idle_actor_is_killed(self, cluster, project):
        copy_sample_tools(Path("tools"))
        existing_processes = list_actor_processes(cluster)
        with create_ray_executor(cluster) as executor:
            wait_until(lambda: len(get_used_nodes(cluster, executor)) == 2, timeout=30)
            new_processes = list_actor_processes(cluster) - existing_processes
            for actor in [process for process in new_processes if process.name().startswith("ray::")]:
                actor.kill()
            wait_until(lambda: have_all_exited(new_processes), timeout=30)
            time.sleep(0.05)
            assert executor.run("add", {"a": 1}) == 2
            new_processes = list_actor_processes(cluster) - existing_processes
        wait_until(lambda: have_all_exited(new_processes), timeout=30)
        with pytest.raises(toolrun.ToolrunError, match="closed"):
            executor.run("add", {"a": 1})

    def test_node_without_sandbox_receives_no_calls(self, cluster, project):
        copy_sample_tools(Path("tools"))
        prefix = run_with_kernel_profile.build_command_prefix("no-namespaces", "no-landlock")
        with (
            add_temporary_node(cluster, command_prefix=prefix) as unsandboxed_node,
            create_ray_executor(cluster) as executor,
        ):
            used = set()
            wait_until(
                lambda: (
                    used.update(get_used_nodes(cluster, executor))
                    or any(unsandboxed_node.directory.glob("cache/venvs"))
                ),
                timeout=30,
            )
            assert unsandboxed_node not in used | get_used_nodes(cluster, executor)
            startup_errors = [
                node.startup_error for node in executor._router.backend.cluster._nodes.values() if node.startup_error
            ]
        assert [type(error) for error in startup_errors] == [SandboxUnavailable]
        assert f"On the node {unsandboxed_node.name} " in str(startup_errors[0])


def build_command(*arguments):
    return [sys.executable, "-P", "-m", "toolrun", *arguments]


class TestDrivers:
    def test_cli_runs_on_cluster_and_ray_imports_nothing_from_working_directory(self, cluster, write_file):
        copy_sample_tools(Path("tools"))
        write_file("msgspec.py", f"open({os.path.abspath('imported')!r}, 'w')")
        process = subprocess.run(
            build_command("--ray", cluster.address, "get_module_path"), capture_output=True, text=True
        )
        assert not os.path.exists("imported")
        assert process.returncode == 0, process.stderr
        assert find_node(cluster, json.loads(process.stdout))

    def test_exec_sends_arguments_and_sibling_modules_to_cluster(self, cluster, write_file):
        write_file("scripts/helper.py", "VALUE = 7")
        write_file("scripts/main.py", "import sys, helper\n[helper.VALUE, sys.argv]")
        output = subprocess.check_output(build_command("exec", "--ray", cluster.address, "scripts/main.py", "-x"))
        assert json.loads(output) == [7, ["scripts/main.py", "-x"]]

    def test_ray_receives_neither_script_directory_nor_command_line(self, cluster, project, write_file):
        script = f"""
        import json, sys, ray, toolrun.ray
        toolrun.ray.RayExecutor(address={cluster.address!r})
        print(json.dumps([ray.get(ray.remote(lambda: sys.path).remote()), str(ray._private.state.jobs())]))
        """
        path, jobs = json.loads(subprocess.check_output([sys.executable, write_file("main.py", script), "KEY=hunter2"]))
        assert str(project) not in path
        assert "'Entrypoint': 'toolrun'" in jobs and "hunter2" not in jobs

    def test_actors_and_workers_exit_when_driver_is_killed(self, cluster, project):
        copy_sample_tools(Path("tools"))
        existing_processes = list_actor_processes(cluster)
        arguments = [
            "--ray",
            cluster.address,
            "--allow-write",
            "journal",
            "append_to_journal",
            "path=journal",
            "item=1",
        ]
        with subprocess.Popen(build_command(*arguments, "seconds=100", "--timeout", "100")) as driver:
            try:
                wait_until(lambda: os.path.exists("journal") and os.path.getsize("journal"), timeout=30)
                new_processes = list_actor_processes(cluster) - existing_processes
            finally:
                driver.kill()
        assert len(new_processes) >= 3
        wait_until(lambda: have_all_exited(new_processes), timeout=30)

    def test_unreachable_or_malformed_address_fails_with_suggestion(self, cluster):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{closed.getsockname()[1]}"
            for argument, expected in [
                (address, f"Cannot connect to a Ray cluster at {address}"),
                ("local", "HOST:PORT"),
            ]:
                process = subprocess.run(build_command("--ray", argument, "text-stats"), capture_output=True, text=True)
                assert (process.returncode, expected in process.stderr) == (5, True), process.stderr

    def test_second_cluster_is_rejected(self, cluster, remote_executor):
        from toolrun.ray import RayExecutor

        with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(SetupError, match="has joined"):
            RayExecutor(address=f"127.0.0.1:{server.getsockname()[1]}")

    def test_importing_toolrun_does_not_import_ray(self):
        program = "import sys, toolrun.cli.options; from toolrun import *; assert 'ray' not in sys.modules"
        subprocess.run([sys.executable, "-c", program], check=True)

    def test_cluster_uses_only_loopback_addresses(self, cluster, remote_executor):
        remote_executor.run("add", {"a": 1})
        processes = [process for node in cluster.nodes[:2] for process in node.list_processes()]
        hosts = set()
        for process in processes:
            with suppress(psutil.Error):
                hosts |= {
                    endpoint.ip
                    for connection in process.net_connections()
                    for endpoint in (connection.laddr, connection.raddr)
                    if endpoint
                }
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_prepare_tools_builds_environment_on_every_node(cluster, remote_executor, write_file):
    remote_executor.prepare_tools(["find_six", "script", "triple"])
    node_count = sum(any(node.directory.rglob("bytecode-complete")) for node in cluster.nodes)
    assert node_count == len(get_used_nodes(cluster, remote_executor)) > 1
    path = write_file("invalid.py", DEPENDENT_TOOL_SOURCE.replace('"six"', '"six<0"'))
    with create_ray_executor(cluster, path) as executor, pytest.raises(SetupError, match=r"On the node .* six"):
        executor.prepare_tools()


def test_output_and_progress_reach_driver_while_call_runs(cluster, write_file, project):
    source = """
        import logging, os, time

        def wait_for_signal(path: str):
            print("waiting", os.environ["API_KEY"])
            while not os.path.exists(path):
                time.sleep(0.005)
            logging.getLogger("toolrun.progress").info("done")
            if path.endswith("error"):
                raise ValueError

        def yield_after_signal(path: str):
            yield wait_for_signal(path)
    """
    write_file("tools.py", source)
    (signal_directory := project / "signals").mkdir()
    signal_path, chunks, reports = contextvars.ContextVar("signal_path"), [], []

    def record_output(tool, stream, text):
        chunks.append(text)
        signal_path.get().touch()

    def build_arguments(name):
        signal_path.set(signal_directory / name)
        return {"path": str(signal_path.get())}

    policy = Policy(read=str(signal_directory), env={"API_KEY": CREDENTIAL})
    callbacks = {"on_output": record_output, "on_progress": lambda *report: reports.append(report[1:])}
    with create_ray_executor(cluster, policy=policy, **callbacks) as executor:
        executor.run("wait_for_signal", build_arguments("run"))
        asyncio.run(executor.arun("wait_for_signal", build_arguments("arun")))
        list(executor.map("wait_for_signal", [build_arguments("map")]))
        list(executor.stream("yield_after_signal", build_arguments("stream")))
        with pytest.raises(ToolError):
            executor.run("wait_for_signal", build_arguments("error"))
        with executor.create_workspace(functions={"get_path": lambda: str(signal_path.get())}) as workspace:
            workspace.run_code(textwrap.dedent(source))
            workspace.run_code("wait_for_signal(path); get_path()", build_arguments("workspace"))
    assert "".join(chunks) == "waiting [redacted]\n" * 6
    assert reports == [(1, None, "done")] * 6


def test_deny_applies_on_the_node(remote_executor, tmp_path):
    (tmp_path / "key").write_text("secret")
    with remote_executor.create_workspace(directory=tmp_path, policy=Policy(deny=[tmp_path / "key"])) as workspace:
        with pytest.raises(ToolError, match="`deny` protects"):
            workspace.run_code("open('key')")
        with pytest.raises(PermissionError, match="`deny` protects"):
            workspace.read_file("key")


def test_mcp_server_runs_on_a_node_with_the_variables_of_the_driver(cluster, project, monkeypatch):
    monkeypatch.setenv("HOST_VALUE", "value")
    source = (Path(__file__).parent.parent / "mcp_servers/sample_server.py").read_text()
    entry = {"command": sys.executable, "args": ["-c", source, "legacy"], "env": {"NAME": "${HOST_VALUE}"}}
    options = {"mcp_servers": {"one": entry}, "policies": {"one": Policy(env=["HOST_VALUE"])}}
    with create_ray_executor(cluster, **options) as executor:
        assert len(executor.schemas("anthropic")) == 11
        assert executor.run("one__run", {"code": "os.environ['NAME']"}) == "value"
        executor.run("one__add_tool")
        assert executor.schemas("anthropic")[-1]["name"] == "one__added"
        with pytest.raises(ToolNotFound):
            executor.run("one__missing")


def test_workspace_commands_overlap_with_code_on_its_node(remote_executor):
    async def run_calls(workspace):
        await asyncio.gather(
            workspace.arun_code("import os, time\nwhile not os.path.exists('started'): time.sleep(0.01)"),
            workspace.arun_command("sleep 60 & echo $! > job; touch started"),
        )
        task = asyncio.create_task(workspace.arun_command("echo $$ > new; mv new pid; exec sleep 60", timeout=120))
        await asyncio.to_thread(wait_until, lambda: "pid" in workspace.list_files(), 60)
        task.cancel()
        await asyncio.wait([task])

    with remote_executor.create_workspace() as workspace:
        asyncio.run(run_calls(workspace))
        wait_until(lambda: workspace.run_command("kill -0 $(cat pid)").exit_code, 30)
        with pytest.raises(LimitExceeded, match="timeout"):
            workspace.run_command(["sleep", "60"], timeout=0.1)
        assert workspace.run_command("kill -0 $(cat job) && cat", stdin="text", text=True).stdout == "text"
        assert workspace.functions(["run_shell"])[0]("exit 3") == "exit code: 3"
        assert workspace.run_code("'os' in globals()").value


def test_workspace_lives_on_one_node(remote_executor):
    async def cancel_call(workspace):
        task = asyncio.create_task(workspace.arun_code("open('started', 'w').close(); time.sleep(60)"))
        await asyncio.to_thread(wait_until, lambda: "started" in workspace.list_files(), 60)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    functions = {"read_in_driver": lambda: (os.getpid(), workspace.read_file("a"))}
    with remote_executor.create_workspace(files={"a": b"text"}, functions=functions) as workspace:
        result = workspace.run_code("import os, time; os.rename('a', 'b'); os.link('b', 'a'); os.getcwd()")
        assert result.files == ("a", "b")
        with pytest.raises(LimitExceeded, match="variables were kept"):
            workspace.run_code("time.sleep(60)", timeout=0.1)
        asyncio.run(cancel_call(workspace))
        assert workspace.run_code("os.getcwd(), read_in_driver()").value == [result.value, [os.getpid(), b"text"]]
        workspace.restart_interpreter()
        assert workspace.run_code("'os' in globals(), open('b').read()").value == [False, "text"]
        with pytest.raises(FileNotFoundError, match="'missing': it does not exist"):
            workspace.read_file("missing")
    assert not os.path.exists(result.value)
