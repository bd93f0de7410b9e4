"""Times `run_command`, binary tools and new workers, beside nono and Bubblewrap, which start a sandbox for each."""

import ast
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from peers import PYTHON_ARGV, run_in_bubblewrap, run_in_nono, run_unsandboxed
from rows import run_suite
from timing import Action, ActionFactory, Case, Measured, Peer, Schedule, run_comparison
from workloads import CALL_CASES, TOOLS_SOURCE, prepare_call

from toolrun import Executor, Policy

# Runs an argv with write access to a directory, and returns its stdout.
Launcher = Callable[[list[str], str], bytes]
TRIVIAL_C_SOURCE = '#include <stdio.h>\nint main(int n, char **v) { return fputs("{}", fopen(v[2], "w")) < 0; }'


@contextmanager
def prepare_run_command(case: Case) -> Iterator[Action]:
    """Yield an action that runs the argv of `case` in one executor, and returns its stdout."""
    with Executor(policy=Policy(write=["."])) as executor:
        yield lambda: executor.run_command(case.operation).stdout


def create_command_factory(launcher: Launcher) -> ActionFactory:
    """Return the factory that runs the argv of a case with `launcher`, after it has looked up the program."""
    return lambda case: nullcontext(
        partial(launcher, [shutil.which(case.operation[0]), *case.operation[1:]], os.getcwd())
    )


def generate_command_cases(*commands: list[str]) -> Iterator[Case]:
    """Yield a case for each argv in `commands`."""
    for argv in commands:
        yield Case(argv[0], argv, expected=run_unsandboxed(argv))


def generate_binary_cases() -> Iterator[Case]:
    """Compile a package whose binary writes an empty result, and yield its case."""
    Path("trivial/code").mkdir(parents=True)
    Path("trivial/spec.json").write_text('{"tool_id": "trivial", "tool_runtime_type": "binary"}')
    subprocess.run(["cc", "-O2", "-x", "c", "-", "-o", "trivial/code/run"], input=TRIVIAL_C_SOURCE.encode(), check=True)
    yield Case("no arguments", "trivial", {}, expected={})
    yield Case("records", "trivial", {"rows": [{"id": index} for index in range(10)]}, expected={})


@contextmanager
def prepare_binary_call(launcher: Launcher, case: Case) -> Iterator[Action]:
    """Yield an action that runs the binary with `launcher`, and reads its output file."""
    # Like toolrun's, the output file is in memory, unless that file system forbids execution.
    parent_directory = None if os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        binary, output_path = shutil.copy("trivial/code/run", directory), Path(directory, "output")

        def call_tool() -> object:
            launcher([binary, json.dumps(case.arguments), str(output_path)], directory)
            result = json.loads(output_path.read_bytes())
            output_path.unlink()
            return result

        yield call_tool


@contextmanager
def prepare_new_worker(case: Case) -> Iterator[Action]:
    """Yield an action that times a call that starts a worker, and then stops that worker."""

    def time_first_result() -> object:
        start_time = time.perf_counter()
        result = executor.run(case.operation, case.arguments)
        elapsed_seconds = time.perf_counter() - start_time
        executor.remove(case.operation)
        return Measured(elapsed_seconds, result)

    with Executor() as executor:
        yield time_first_result


@contextmanager
def prepare_new_python(launcher: Launcher, case: Case) -> Iterator[Action]:
    """Yield an action that calls the tool of `case` in a new Python, which imports nothing and skips finalization."""
    reply = f"repr({case.operation}(**{case.arguments!r})).encode()"
    argv = [*PYTHON_ARGV, f"{TOOLS_SOURCE}\nimport posix\nposix.write(1, {reply})\nposix._exit(0)"]

    def time_first_result() -> object:
        start_time = time.perf_counter()
        stdout = launcher(argv, os.getcwd())
        return Measured(time.perf_counter() - start_time, ast.literal_eval(stdout.decode()))

    yield time_first_result


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    Path("data.json").write_text('{"items": [3, 1, 2]}')
    Path("lines.txt").write_text("".join(f"{index * 7919 % 100_000:09}\n" for index in range(100_000)))
    back_to_back, spaced = Schedule(round_seconds=0.15), Schedule(round_seconds=0.15, pause_seconds=0.02)
    programs = ["cat", "lines.txt"], ["sh", "-c", "cat data.json | tr -d ' ' | wc -c"], ["sort", "data.json"]
    for title, commands, target, schedule in (
        ('`run_command(["true"])`, back to back', [["true"]], 0.5, back_to_back),
        ('`run_command(["true"])`, 20 ms apart', [["true"]], 0.5, spaced),
        ("`run_command` of `sort`, a pipeline and 1 MB of output", programs, None, Schedule()),
    ):
        nono = Peer("nono", create_command_factory(run_in_nono), target=target)
        bubblewrap = Peer("Bubblewrap", create_command_factory(run_in_bubblewrap))
        run_comparison(
            title, generate_command_cases(*commands), prepare_run_command, nono, bubblewrap, schedule=schedule
        )
    run_comparison(
        "Trivial binary",
        generate_binary_cases(),
        partial(prepare_call, tools="trivial"),
        Peer("nono", partial(prepare_binary_call, run_in_nono), target=0.18),
        Peer("Bubblewrap", partial(prepare_binary_call, run_in_bubblewrap)),
    )
    nono = Peer("nono", partial(prepare_new_python, run_in_nono), target=0.5)
    bubblewrap = Peer("Bubblewrap", partial(prepare_new_python, run_in_bubblewrap))
    for label, schedule in (
        ("20 ms apart", spaced),
        ("back to back", back_to_back),
        ("on one core", Schedule(round_count=3, is_single_core=True)),
    ):
        title = f"New worker to first result, {label}"
        peers = [Peer("nono", *nono.factories)] if schedule.is_single_core else [nono, bubblewrap]
        run_comparison(title, CALL_CASES, prepare_new_worker, *peers, schedule=schedule)


if __name__ == "__main__":
    run_suite(main)
