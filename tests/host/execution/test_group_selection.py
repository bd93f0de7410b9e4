"""Which tools share a worker, how many replicas it may have, and which version of the code they run."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.package_samples import build_python_package, write_files
from toolrun import Executor, Policy, SetupError, Tool, ToolError, ToolRegistry, ToolResolver

ENVIRONMENT_TOOLS = """
import os
def set_key(): os.environ["KEY"] = "value"
def get_key(): return os.environ.get("KEY")
def read_file(path): return open(path).read()
"""
STORE_MODULE = "import os\ndef get_store(): return os.environ"
WRITER_FILE = "from _store import get_store\ndef set_key(): get_store()['KEY'] = 'value'"
READER_FILE = "from _store import get_store\ndef get_key(): return get_store().get('KEY')"


def get_pool(executor, name):
    return executor._get_tool_handle(name).pool


def build_header(*lines):
    return "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))


def set_and_get_key(executor):
    executor.run("set_key")
    return executor.run("get_key")


def register_functions(source, registry=None, **policies):
    namespace, registry = {"__name__": "unimportable"}, registry or ToolRegistry()
    exec(source, namespace)
    for name, function in namespace.items():
        if callable(function):
            registry.add(Tool(name, function=function, policy=policies.get(name)))
    return registry, namespace


def test_schemas_of_100_functions_start_one_worker(create_executor):
    executor = create_executor("".join(f"def add_{n}(a: int): return a + {n}\n" for n in range(100)))
    assert len(executor.schemas("anthropic")) == 100
    assert executor._router.backend.worker_count == 1


@pytest.mark.parametrize(("policy", "expected"), [({}, "value"), ({"scope": "tool"}, None)])
def test_tools_of_a_file_share_library_state_unless_scope_is_tool(create_executor, policy, expected):
    assert set_and_get_key(create_executor(ENVIRONMENT_TOOLS, **policy)) == expected


def test_different_timeouts_do_not_split_a_file(create_executor):
    executor = create_executor(ENVIRONMENT_TOOLS, {"policies": {"get_key": Policy(timeout=20, setup_timeout=50)}})
    assert set_and_get_key(executor) == "value"


def test_grant_splits_only_its_tool_from_the_file(create_executor, write_file):
    write_file("data.txt", "granted")
    source = ENVIRONMENT_TOOLS + "def read_other_file(path): return open(path).read()"
    executor = create_executor(source, {"policies": {"read_file": Policy(read="data.txt")}})
    assert executor.run("read_file", {"path": "data.txt"}) == "granted"
    with pytest.raises(ToolError):
        executor.run("read_other_file", {"path": "data.txt"})
    assert set_and_get_key(executor) == "value"
    groups = [executor._get_tool_handle(name).binding.tool_group for name in ("read_file", "get_key")]
    assert groups[0].unsplit_group is groups[1].unsplit_group is not None


@pytest.mark.parametrize(
    ("store_module", "reader_header", "reader_policy", "shares_worker"),
    [
        (STORE_MODULE, "", Policy(timeout=5), True),
        (STORE_MODULE, "", Policy(env=["OTHER"]), False),
        (STORE_MODULE, build_header('requires-python = ">=3.10"'), Policy(), False),
        ("def get_store(): return {}", "", Policy(), False),
    ],
)
def test_files_share_a_worker_through_a_stateful_module_if_requirements_and_grants_are_equal(
    write_file, store_module, reader_header, reader_policy, shares_worker
):
    write_file("tools/_store.py", store_module)
    write_file("tools/writer.py", WRITER_FILE)
    write_file("tools/reader.py", reader_header + READER_FILE)
    with Executor(policies={"get_key": reader_policy}) as executor:
        assert (set_and_get_key(executor) == "value") == shares_worker
        assert (get_pool(executor, "set_key") is get_pool(executor, "get_key")) == shares_worker
        assert executor._get_tool_handle("get_key").binding.tool_group.unsplit_group is None


def test_files_share_a_class_that_one_of_them_modifies_through_an_alias(write_file):
    write_file("tools/_config.py", "class Config:\n key = None")
    write_file("tools/writer.py", "from _config import Config\ndef set_key():\n alias = Config\n alias.key = 'value'")
    write_file("tools/reader.py", "from _config import Config\ndef get_key(): return Config.key")
    with Executor() as executor:
        assert set_and_get_key(executor) == "value"


def test_file_that_fails_to_import_does_not_fail_the_others_in_its_worker(write_file):
    write_file("tools/_store.py", STORE_MODULE)
    write_file("tools/writer.py", WRITER_FILE)
    write_file("tools/reader.py", READER_FILE)
    write_file("tools/broken.py", "import _store, missing_library\ndef fail(): ...")
    with Executor() as executor:
        assert set_and_get_key(executor) == "value"
        with pytest.raises(SetupError, match=r"missing_library.*Declare the package"):
            executor.run("fail")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def get_key(): return 1", 8),
        (ENVIRONMENT_TOOLS, 1),
        (build_header("[tool.toolrun]", "workers = 3") + ENVIRONMENT_TOOLS, 3),
        (build_header("[tool.toolrun]", "workers = 1") + "def get_key(): return 1", 1),
        ("class Tools:\n def get_key(self): return 1", 1),
    ],
)
def test_replicas_need_a_proof_or_a_setting(create_executor, source, expected):
    assert get_pool(create_executor(source), "get_key").max_workers == expected


@pytest.mark.parametrize("value", ["9", "0", "true", '"2"'])
def test_invalid_workers_setting_is_an_error(create_executor, value):
    executor = create_executor(build_header("[tool.toolrun]", f"workers = {value}") + ENVIRONMENT_TOOLS)
    with pytest.raises(SetupError, match=r"`workers` in `\[tool.toolrun\]` must be an integer from 1 to 8"):
        executor.run("get_key")


def test_info_names_the_line_that_prevents_replicas_and_the_setting(write_file):
    def run_info():
        argv = [sys.executable, "-m", "toolrun", "info", "get_key", "--json"]
        return json.loads(subprocess.check_output(argv))

    write_file("tools.py", "def get_key(): return 1\ndef read_file(path): return open(path).read()")
    assert all(text in run_info()["workers"] for text in ("tools.py, line 2: uses `open`", "`workers = N`"))
    write_file("tools.py", build_header("[tool.toolrun]", "workers = 2") + ENVIRONMENT_TOOLS)
    info = run_info()
    assert (info["workers"], info["requests"]) == ("up to 2, set by its file", [])


def test_replica_that_starts_after_an_edit_runs_the_same_version(create_executor, write_file):
    write_file("helper.py", "VERSION = 1")
    executor = create_executor("import helper\ndef stream_version(): yield from (1, helper.VERSION)")
    # An open stream occupies its worker, so the call needs a replica.
    stream = executor.stream("stream_version")
    assert next(stream) == 1
    write_file("helper.py", "VERSION = 2")
    write_file("tools.py", "import helper\ndef stream_version(): yield from (2, helper.VERSION)")
    assert executor.run("stream_version") == [1, 1]
    assert executor.stats()["stream_version"].workers == 2
    stream.close()
    executor.remove("stream_version")
    assert executor.run("stream_version") == [2, 2]


def test_replica_that_starts_after_an_edit_has_the_same_requirements(create_executor, write_file):
    source = "def stream_numbers(): yield from (1, 2)"
    executor = create_executor(source, install=False)
    stream = executor.stream("stream_numbers")
    assert next(stream) == 1
    write_file("tools.py", build_header('dependencies = ["uninstalled-library"]') + source)
    assert executor.run("stream_numbers") == [1, 2]
    assert executor.stats()["stream_numbers"].workers == 2
    stream.close()
    executor.remove("stream_numbers")
    with pytest.raises(SetupError, match="uninstalled-library"):
        executor.run("stream_numbers")


def test_replicas_of_a_package_run_the_same_version(project):
    def write_version(version):
        source = f"""
            class AgentSpaceV1Tool:
                def __init__(self, tool_id, tool_data): pass
                def execute(self, data): yield from ({version}, {version})
        """
        return write_files(project / "package", build_python_package("versions", source))

    with Executor(write_version(1), policy=Policy(workers=2)) as executor:
        stream = executor.stream("versions")
        assert next(stream) == 1
        write_version(22)
        assert executor.run("versions") == [1, 1]
        stream.close()


def test_first_worker_loads_an_edit_and_is_analyzed_again(create_executor, write_file):
    executor = create_executor("def count_calls(): return 1\nundefined_name")
    with pytest.raises(SetupError):
        executor.run("count_calls")
    write_file("tools.py", "calls = []\ndef count_calls():\n calls.append(1)\n return len(calls)")
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: executor.run("count_calls"), range(4))) == [1, 2, 3, 4]


def test_first_worker_of_an_edited_file_does_not_restart_another_edited_file(write_file):
    write_file("tools/environment.py", ENVIRONMENT_TOOLS)
    write_file("tools/other.py", "def get_version(): return 1")
    with Executor() as executor:
        executor.run("set_key")
        write_file("tools/environment.py", ENVIRONMENT_TOOLS + "# edited")
        write_file("tools/other.py", "def get_version(): return 2")
        assert executor.run("get_version") == 1
        assert executor.run("get_key") == "value"


def test_registered_functions_of_a_module_share_a_worker_that_survives_a_later_registration():
    registry, _ = register_functions(ENVIRONMENT_TOOLS, read_file=Policy(read=os.devnull))
    with Executor(resolver=ToolResolver(registry=registry)) as executor:
        assert set_and_get_key(executor) == "value"
        assert get_pool(executor, "read_file") is not get_pool(executor, "get_key")
        register_functions("def get_one(): return 1", registry)
        assert (executor.run("get_one"), executor.run("get_key")) == (1, "value")


def test_stateful_function_that_is_registered_after_its_module_has_started_causes_one_warning(caplog):
    registry, _ = register_functions(ENVIRONMENT_TOOLS)
    with Executor(resolver=ToolResolver(registry=registry)) as executor:
        executor.run("set_key")
        register_functions("import os\ndef remove_key(): os.environ.pop('KEY', None)", registry)
        for _ in range(2):
            executor.run("remove_key")
            executor.remove("remove_key")
    assert caplog.text.count("`remove_key` was registered after the worker of `set_key` started") == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import math\nSCALE = 2\ndef f(n: int | None = 1) -> list[float]: return [g(n)]\ndef g(n): return math.e", 8),
        ("def f(path): return open(path).read()", 1),
        ("import os\ndef f(): os.environ['KEY'] = 'value'", 1),
        ("import os\ndef f(): return os", 1),
        ("import pathlib\ndef f(path: pathlib.Path): path.replace('other')", 1),
        ("def f(): f.count = 1", 1),
        ("def f(items=[]): items.append(1)", 1),
        ("def f():\n import random", 1),
    ],
)
def test_registered_function_has_replicas_only_if_it_is_proved_stateless(source, expected):
    with Executor(resolver=ToolResolver(registry=register_functions(source)[0])) as executor:
        assert get_pool(executor, "f").max_workers == expected


def test_replicas_of_a_registered_function_have_the_same_copy():
    registry, namespace = register_functions("VERSION = 1\ndef stream_version(): yield from (VERSION, VERSION)")
    with Executor(resolver=ToolResolver(registry=registry)) as executor:
        stream = executor.stream("stream_version")
        assert next(stream) == 1
        namespace["VERSION"] = 2
        assert executor.run("stream_version") == [1, 1]
        stream.close()
        executor.remove("stream_version")
        assert executor.run("stream_version") == [2, 2]
