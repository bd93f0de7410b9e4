import subprocess
import sys

import pytest

from support.web_fixtures import *  # noqa: F403


@pytest.fixture
def run_toolrun(project):
    """Run the CLI in the project directory, and return its `CompletedProcess` with the output as strings."""

    def run_command(*argv, **options):
        return subprocess.run([sys.executable, "-m", "toolrun", *argv], capture_output=True, text=True, **options)

    return run_command
