"""`--help`, and line wrapping on a terminal."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from toolrun import Policy


def test_help_shows_examples(run_toolrun):
    assert all("examples:" in run_toolrun(*argv, "--help").stdout for argv in ([], ["run"], ["exec"]))


def test_help_states_default_scope(run_toolrun):
    help_text = " ".join(run_toolrun("run", "--help").stdout.split())
    assert f"per file or per call (default: {Policy().scope})" in help_text


@pytest.mark.parametrize("argv", [["--help"], ["list"], ["info", "text-stats"], ["grant", "--help"], ["doctor", "-h"]])
def test_output_wraps_to_narrow_terminal(project, argv):
    master_fd, slave_fd = pty.openpty()
    with open(master_fd, "rb", buffering=0) as master_file:
        command = [sys.executable, "-m", "toolrun", *argv]
        with subprocess.Popen(command, stdout=slave_fd, env=os.environ | {"COLUMNS": "50", "NO_COLOR": "1"}):
            os.close(slave_fd)
            output = b""
            with suppress(OSError):
                while chunk := master_file.read(4096):
                    output += chunk
    lines = output.decode().splitlines()
    # Example commands and paths are never wrapped.
    assert len(lines) > 1 and not [line for line in lines if len(line) > 50 and "toolrun" not in line]
