"""The fork server and the first worker start in parallel with the host's own work."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import sys, psutil
from toolrun import Executor

def list_descendant_pids():
    return {child.pid for child in psutil.Process().children(recursive=True)}
"""


@pytest.fixture
def run_host_program(write_file):
    write_file("tools.py", "def add(a: int, b: int):\n    return a + b\n")

    def run_program(source):
        argv = [sys.executable, "-I", "-c", PRELUDE + textwrap.dedent(source)]
        process = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        assert process.returncode == 0, process.stderr

    return run_program


def test_server_starts_when_a_name_is_resolved_and_restarts_if_killed_before_its_first_worker(run_host_program):
    run_host_program("""
        with Executor() as executor:
            executor.list()
            assert not list_descendant_pids()
            executor._get_tool_handle("add")
            (server_pid,) = list_descendant_pids()
            psutil.Process(server_pid).kill()
            assert executor.run("add", {"a": 1, "b": 2}) == 3
    """)


def test_server_ignores_a_msgspec_package_that_was_added_to_sys_path(run_host_program, write_file):
    write_file("untrusted/msgspec/__init__.py", "")
    run_host_program("""
        sys.path.insert(0, "untrusted")
        with Executor() as executor:
            assert executor.run("add", {"a": 1, "b": 2}) == 3
            (server,) = psutil.Process().children()
            assert "untrusted" not in " ".join(server.cmdline())
    """)


def test_command_preforks_only_the_worker_that_it_uses(run_host_program):
    run_host_program("""
        import toolrun.cli
        from toolrun.supervisor import fork_server_client
        from toolrun.supervisor.platform_support import platform_capabilities

        request_fork, callers = fork_server_client.ForkServerClient._request_fork, []

        def record_request(*args, **kwargs):
            callers.append(sys._getframe(2).f_code.co_name)
            return request_fork(*args, **kwargs)

        fork_server_client.ForkServerClient._request_fork = record_request
        assert toolrun.cli._run_command_line(["add", "a=1", "b=2", "--allow-net", "all"]) == 0
        retry_callers = ["_create_worker"] if platform_capabilities.namespace_error else []
        assert callers == ["prefork_first_worker", *retry_callers], callers
    """)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_schemas_do_not_import_asyncio(run_host_program):
    run_host_program("""
        with Executor() as executor:
            assert len(executor.schemas("openai")) == 1
        assert "asyncio" not in sys.modules
    """)
