"""Times the start of the `toolrun` command and of an empty cache, and measures idle workers."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil
from cpu_time import HAS_CPU_COUNTER, switch_cpu_counter
from peers import prepare_json_loop
from rows import ENVIRONMENTS_DIRECTORY, IS_QUICK, run_suite
from timing import Action, Case, Measured, Peer, Schedule, create_factory, run_comparison
from workloads import PRICE_CASE, TOOLS_SOURCE, WORDS_CASE

from toolrun import Executor

PROGRAMS_DIRECTORY = ENVIRONMENTS_DIRECTORY / "programs"
IDLE_WORKER_COUNT = 4 if IS_QUICK else 100
IDLE_SECONDS = 0.1 if IS_QUICK else 5
# Both programs take a new directory, a tool's name and its arguments, and print the elapsed time and the result.
TOOLRUN_FIRST_CALL_SOURCE = """
import json, os, sys, time
os.environ["TOOLRUN_CACHE_DIR"] = sys.argv[1]
start_time = time.perf_counter()
import toolrun
result = (executor := toolrun.Executor()).run(sys.argv[2], json.loads(sys.argv[3]))
print(json.dumps([time.perf_counter() - start_time, result]))
"""
PYISOLATE_FIRST_CALL_SOURCE = """
import json, os, sys, time
start_time = time.perf_counter()
import asyncio, pyisolate

async def main():
    manager = pyisolate.ExtensionManager(pyisolate.SealedNodeExtension, {"venv_root_path": sys.argv[1]})
    settings = {"isolated": True, "dependencies": [], "apis": [], "share_torch": False, "share_cuda_ipc": False}
    settings |= {"name": "tool", "module_path": os.path.abspath("extension"), "execution_model": "sealed_worker"}
    tool = manager.load_extension(settings)
    (result,) = await tool.execute_node("call", tool=sys.argv[2], arguments=json.loads(sys.argv[3]))
    print(json.dumps([time.perf_counter() - start_time, result]))
    manager.stop_all_extensions()

asyncio.run(main())
"""
PYISOLATE_EXTENSION_SOURCE = f"""{TOOLS_SOURCE}
class Call:
    FUNCTION = "run"
    RETURN_TYPES = ("DICT",)
    def run(self, tool, arguments):
        return (globals()[tool](**arguments),)
NODE_CLASS_MAPPINGS = {{"call": Call}}
"""


def get_exit_code(*argv: object, env: dict[str, str] | None = None) -> int:
    """Run `argv` without input or output."""
    return subprocess.call([*map(str, argv)], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=env)


def run_in_sandbox_runtime(case: Case) -> int:
    """Run the argv of `case` in sandbox-runtime, with Node's compile cache, and return its exit code."""
    env = os.environ | {
        "NODE_COMPILE_CACHE": os.path.abspath("node-cache"),
        "LD_LIBRARY_PATH": f"{PROGRAMS_DIRECTORY}/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
    }
    return get_exit_code(PROGRAMS_DIRECTORY / "node_modules/.bin/srt", *case.operation, env=env)


def time_first_call(python: Path | str, source: str, case: Case) -> Measured:
    """Run `source` in a new process with an empty directory, and return the time and the result that it prints."""
    # By default, pyisolate would download its dependencies again for each directory.
    env = os.environ | {"PYISOLATE_UV_CACHE_DIR": str(ENVIRONMENTS_DIRECTORY / "uv-cache")}
    with tempfile.TemporaryDirectory() as directory:
        argv = [python, "-c", source, directory, case.operation, json.dumps(case.arguments)]
        stdout = subprocess.run(argv, capture_output=True, check=True, env=env).stdout
    return Measured(*json.loads(stdout.splitlines()[-1]))


def start_toolrun_worker(executor: Executor, index: int) -> object:
    """Start a worker under a new alias, and return the result of one call."""
    executor.add(WORDS_CASE.operation, alias=f"copy-{index}")
    return executor.run(f"copy-{index}", WORDS_CASE.arguments)


def get_descendant_pss() -> int:
    """Return the total proportional set size of all descendant processes, in bytes."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))


@contextmanager
def prepare_memory_measurement(case: Case, uses_bubblewrap: bool = False) -> Iterator[Action]:
    """Yield an action that starts idle workers, and measures the megabytes that each adds."""

    def start_worker(index: int) -> object:
        if uses_bubblewrap:
            return stack.enter_context(prepare_json_loop(case))()
        return start_toolrun_worker(executor, index)

    def measure_megabytes() -> Measured:
        # The first workers are excluded, because they include the memory that all workers share.
        first_count, pss_samples = max(2, IDLE_WORKER_COUNT // 10), []
        for indexes in (range(first_count), range(first_count, IDLE_WORKER_COUNT)):
            results = [start_worker(index) for index in indexes]
            time.sleep(IDLE_SECONDS / 10)
            pss_samples.append(get_descendant_pss())
        return Measured((pss_samples[1] - pss_samples[0]) / len(results) / 1e6, results[-1])

    with ExitStack() as stack:
        executor = stack.enter_context(Executor())
        yield measure_megabytes


def measure_idle_cpu(case: Case) -> Measured:
    """Start idle workers, and measure the percentage of a core that the process tree uses."""
    if not HAS_CPU_COUNTER:
        raise PermissionError("this row needs perf_event_open, which the kernel does not allow")
    with Executor() as executor:
        results = [start_toolrun_worker(executor, index) for index in range(IDLE_WORKER_COUNT)]
        time.sleep(IDLE_SECONDS / 5)
        start_cpu_seconds = switch_cpu_counter(True)
        time.sleep(IDLE_SECONDS)
        cpu_seconds = switch_cpu_counter(False) - start_cpu_seconds
    return Measured(100 * cpu_seconds / IDLE_SECONDS, results[-1])


def compare_commands() -> None:
    """Report the rows for the `toolrun` command."""
    run_toolrun = create_factory(lambda case: get_exit_code("toolrun", *case.operation))
    import_msgspec = create_factory(lambda case: get_exit_code(sys.executable, "-c", "import msgspec"))
    cases = [
        Case("JSON", ["text-stats", json.dumps(WORDS_CASE.arguments)], expected=0),
        Case("key=value", ["text-stats", "text=hello"], expected=0),
    ]
    for title, row_cases, target, schedule in (
        ("The whole `toolrun text-stats` command", cases, 2, Schedule(round_seconds=0.2)),
        ("The whole `toolrun text-stats` command on one core", cases[:1], None, Schedule(is_single_core=True)),
        (
            "The whole `toolrun` command for the price tool",
            [Case("price", ["compute_price", json.dumps(PRICE_CASE.arguments)], expected=0)],
            2,
            Schedule(),
        ),
    ):
        peer = Peer('`python -c "import msgspec"`', import_msgspec, target=target)
        run_comparison(title, row_cases, run_toolrun, peer, schedule=schedule)
    run_comparison(
        "The whole `toolrun sandbox -- true`",
        [Case("true", ["true"], expected=0)],
        create_factory(lambda case: get_exit_code("toolrun", "sandbox", "--", *case.operation)),
        Peer("sandbox-runtime", create_factory(run_in_sandbox_runtime), target=0.25),
        schedule=Schedule(round_count=9),
    )


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    Path("extension").mkdir()
    Path("extension/__init__.py").write_text(PYISOLATE_EXTENSION_SOURCE)
    compare_commands()
    pyisolate = partial(time_first_call, ENVIRONMENTS_DIRECTORY / "pyisolate/bin/python", PYISOLATE_FIRST_CALL_SOURCE)
    run_comparison(
        "First call ever, with a new empty venv",
        [PRICE_CASE, WORDS_CASE],
        create_factory(partial(time_first_call, sys.executable, TOOLRUN_FIRST_CALL_SOURCE)),
        Peer("pyisolate", create_factory(pyisolate), target=0.1),
        schedule=Schedule(warm_up_count=1, round_count=3),
    )
    compare_once = partial(run_comparison, schedule=Schedule(round_count=1, is_first_use=True), reports_cpu_time=False)
    bubblewrap = Peer("Bubblewrap loop", partial(prepare_memory_measurement, uses_bubblewrap=True), target=1)
    title = "Memory per additional idle worker (PSS)"
    compare_once(title, [WORDS_CASE], prepare_memory_measurement, bubblewrap, unit="MB")
    title = "CPU use with 100 idle workers"
    compare_once(title, [WORDS_CASE], create_factory(measure_idle_cpu), unit="% of a core", limit=0.5)


if __name__ == "__main__":
    run_suite(main)
