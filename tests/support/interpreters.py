"""Skipping of tests that need a Python version other than the host's."""

import pytest

from toolrun_runtimes.environments import RequirementSet
from toolrun_runtimes.environments.interpreters import select_python
from toolrun_runtimes.launch import SetupFailure


def require_python(version):
    """Return `version`, or skip the test if no such interpreter is installed."""
    try:
        select_python(version, RequirementSet())
    except SetupFailure:
        pytest.skip(f"Python {version} is not installed")
    return version
