import json
import subprocess
import sys

import pytest

TOOLS_SOURCE = """
import os

def cat(path: str):
    return open(path).read()

def save(path: str):
    open(path, "w").write("saved")

def env(names: list[str]):
    return [os.environ.get(name) for name in names]
"""


@pytest.fixture
def tools_file(write_file):
    """A `tools.py` with the tools `cat`, `save` and `env`, next to two data files."""
    write_file("data/a.txt", "granted")
    write_file("private/a.txt", "secret")
    return write_file("tools.py", TOOLS_SOURCE)


@pytest.fixture
def run_toolrun(project):
    """Run the CLI without a terminal, and assert its exit code. `parse_json()` on the result decodes its stdout."""

    def run_command(*argv, exit_code=0):
        process = subprocess.run(
            [sys.executable, "-m", "toolrun", *map(str, argv)], capture_output=True, text=True, input=""
        )
        assert process.returncode == exit_code, process.stderr
        process.parse_json = lambda: json.loads(process.stdout)
        return process

    return run_command
