"""Fixtures for the tests of requirement parsing, interpreter selection and venvs."""

import os
import re
import subprocess
import sys
from functools import partial

import pytest

from toolrun import Policy
from toolrun.execution.launcher import run_build_command
from toolrun_runtimes.environments import RequirementSet, prepare_environment, read_declared_requirements
from toolrun_runtimes.environments.interpreters import find_installed_pythons
from toolrun_runtimes.launch import SetupOptions


@pytest.fixture
def read_requirements(write_file, project):
    """`read_requirements(text)` returns the `RequirementSet` of a tool whose requirements.txt contains `text`."""

    def write_and_read_requirements(text):
        write_file("requirements.txt", text)
        return read_declared_requirements([write_file("tools.py", "")], project, True)

    return write_and_read_requirements


@pytest.fixture
def read_tool_requirements(write_file, project):
    """`read_tool_requirements(tool_path)` writes a tool with a third-party import, and returns its `RequirementSet`."""
    return lambda tool_path="tools.py": read_declared_requirements([write_file(tool_path, "import six")], project, True)


@pytest.fixture
def create_setup_options():
    """`create_setup_options(**options)` returns `SetupOptions` that run build commands in the real sandbox."""
    return partial(SetupOptions, partial(run_build_command, "tool", Policy()))


@pytest.fixture
def prepare_venv(read_requirements, create_setup_options):
    """`prepare_venv(text, **options)` returns the `Venv` for a requirements.txt that contains `text`."""
    return lambda text="", **options: prepare_environment(read_requirements(text), create_setup_options(**options))[1]


@pytest.fixture
def evaluate_in_venv():
    """`evaluate_in_venv(environment, modules, expression)` imports `modules` there and returns `str(expression)`."""

    def evaluate_expression(environment, modules, expression):
        code = f"import {modules}; print({expression})"
        return subprocess.check_output([environment.executable, "-IBc", code], text=True).strip()

    return evaluate_expression


@pytest.fixture
def other_python_version():
    """The version of an installed Python other than the host's, such as "3.10"."""
    matches = {re.fullmatch(r"python(3\.\d+)", os.path.basename(path)) for path in find_installed_pythons()}
    versions = {match[1] for match in matches if match} - {"{}.{}".format(*sys.version_info)}
    return min(versions) if versions else pytest.skip("needs a second Python, 3.10 or later")


@pytest.fixture
def prepare_for_python(create_setup_options):
    """`prepare_for_python(specifiers, **options)` prepares a tool that declares only `requires-python`."""

    def prepare_tool_environment(specifiers, **options):
        requirement_set = RequirementSet(requires_python=specifiers, source_paths=("tools.py",))
        return prepare_environment(requirement_set, create_setup_options(**options))

    return prepare_tool_environment


@pytest.fixture
def write_fake_python():
    """`write_fake_python(path, marker_path)` writes an executable that creates `marker_path` if it is run."""

    def write_executable(path, marker_path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/sh\n: > {marker_path}\n")
        path.chmod(0o755)

    return write_executable
