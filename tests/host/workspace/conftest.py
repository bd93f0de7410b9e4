import sys

import pytest

from toolrun import Executor, Policy


@pytest.fixture
def executor(project):
    """An executor whose code can import the packages of the test environment."""
    with Executor([], venv=sys.prefix) as executor:
        yield executor


@pytest.fixture
def workspace(executor):
    with executor.create_workspace(policy=Policy(memory="512M", disk="8M", output="1M")) as workspace:
        yield workspace
