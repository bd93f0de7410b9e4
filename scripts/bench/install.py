"""Times the first two runs of a tool in a project with 800 MB of dependencies, whose downloads are cached.

The peer is `uv venv`, `uv pip install` and plain Python, which compiles only the modules that it imports.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import uv
from environments import reset_cache
from rows import ENVIRONMENTS_DIRECTORY, IS_QUICK, run_suite
from timing import Action, Case, Peer, Schedule, run_comparison

# Each distribution, and the module of it that the tool's file imports.
MODULES = {
    "pandas": "pandas",
    "scikit-learn": "sklearn.ensemble",
    "matplotlib": "matplotlib.figure",
    "langchain-core": "langchain_core.tools",
    "openai": "openai",
} | dict.fromkeys(["polars", "sympy", "boto3", "google-api-python-client", "plotly"])
if IS_QUICK:
    MODULES = {"attrs": "attrs"}
PLAIN_VENV = Path("plain-venv").resolve()


def run_program(*argv: object) -> str:
    """Run `argv` and return its stdout."""
    return subprocess.check_output([*map(str, argv)], text=True).strip()


def run_toolrun() -> str:
    """Call the tool with the `toolrun` command."""
    return run_program("toolrun", "get_one")


def run_plain_python() -> str:
    """Call the tool in a venv, after creating it if it does not exist."""
    if not PLAIN_VENV.exists():
        uv_argv = (uv.find_uv_bin(), "-q", f"--cache-dir={ENVIRONMENTS_DIRECTORY}/uv-cache")
        run_program(*uv_argv, "venv", "-p", sys.executable, PLAIN_VENV)
        run_program(*uv_argv, "pip", "install", "-p", PLAIN_VENV, "-r", "requirements.txt")
    return run_program(PLAIN_VENV / "bin/python", "-c", "import tools; print(tools.get_one())")


def delete_installations() -> None:
    """Delete both venvs, and wait until the disk is idle."""
    reset_cache(Path(os.environ["TOOLRUN_CACHE_DIR"]))
    shutil.rmtree(PLAIN_VENV, ignore_errors=True)
    os.sync()


@contextmanager
def prepare_run(run_tool: Callable[[], str], case: Case) -> Iterator[Action]:
    """Yield `run_tool`, once the downloads are cached and it has run `case.arguments` times after a deletion."""
    marker = ENVIRONMENTS_DIRECTORY / f"downloaded-{run_tool.__name__}-{'-'.join(MODULES)}"
    if not marker.exists():
        run_tool()
        marker.touch()
    delete_installations()
    for _ in range(case.arguments):
        run_tool()
    yield run_tool


def main() -> None:
    """Create the project, and report the suite's rows."""
    os.mkdir("project")
    os.chdir("project")
    Path("requirements.txt").write_text("\n".join(MODULES))
    imports = "".join(f"import {module}\n" for module in MODULES.values() if module)
    Path("tools.py").write_text(f"{imports}def get_one() -> int:\n    return 1\n")
    for title, earlier_run_count, target, round_count in (
        ("First call in a project with 800 MB of dependencies, downloads cached", 0, 1.1, 3),
        ("The second run in a project with 800 MB of dependencies", 1, 1, 1),
    ):
        run_comparison(
            title,
            [Case(f"{len(MODULES)} requirements", arguments=earlier_run_count, expected="1")],
            partial(prepare_run, run_toolrun),
            Peer("uv and plain Python", partial(prepare_run, run_plain_python), target=target),
            schedule=Schedule(round_count=round_count, is_first_use=True, timeout_seconds=300),
        )


if __name__ == "__main__":
    run_suite(main)
