"""The back ends, each used by its real framework in a temporary venv."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from support.agent_fixtures import PROJECT_ROOT
from toolrun.backends.fastmcp import ToolrunSandboxProvider

NO_TELEMETRY_ENV = {
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
}
# These expect relative glob results and no overwriting, so they also fail for an unsandboxed `BaseSandbox`.
OUTDATED_DEEPAGENTS_TESTS = [
    "test_glob",
    "test_glob_basic_pattern",
    "test_glob_hidden_files_explicitly",
    "test_glob_with_character_class",
    "test_glob_with_directories",
    "test_glob_with_question_mark",
    "test_write_existing_file_fails",
]


def run_with_packages(tmp_path, requirements, python_arguments):
    venv = tmp_path / "venv"
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "--python", sys.executable, venv], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", "-p", venv, PROJECT_ROOT, *requirements], check=True)
    env = os.environ | NO_TELEMETRY_ENV | {"HOME": str(tmp_path)}
    return subprocess.run([venv / "bin/python", *python_arguments], env=env, capture_output=True, text=True)


def run_suite(tmp_path, framework, requirements, options):
    """Return pytest's output, and the names of the tests that did not pass."""
    path = shutil.copy(Path(__file__).with_name(f"{framework}_scenario.py"), tmp_path)
    arguments = ["-m", "pytest", "-v", "--tb=short", f"--basetemp={tmp_path}/suite", *options, path]
    process = run_with_packages(tmp_path, requirements, arguments)
    assert process.returncode in (0, 1) and " passed" in process.stdout, process.stdout + process.stderr
    return process.stdout, set(re.findall(r"::(test_\w+)\S* (?:FAILED|ERROR|SKIPPED)", process.stdout))


@pytest.mark.frameworks
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("framework", "min_version"), [("smolagents", "1.26"), ("fastmcp", "4.2")])
def test_framework_runs_code_in_workspace(project, tmp_path, framework, min_version):
    script_path = Path(__file__).with_name(f"{framework}_scenario.py")
    process = run_with_packages(tmp_path, [f"{framework}>={min_version}"], [script_path])
    assert process.returncode == 0, process.stderr


@pytest.mark.frameworks
@pytest.mark.timeout(400)
def test_pydantic_ai_conformance(project, tmp_path):
    output, unpassed_names = run_suite(tmp_path, "pydantic_ai", ["pydantic-ai-slim>=2.86", "pytest"], [])
    # The suite skips this test for root.
    assert unpassed_names <= ({"test_permission_denied_uses_builtin_error"} if os.getuid() == 0 else set()), output


@pytest.mark.frameworks
@pytest.mark.timeout(400)
def test_deepagents_conformance(project, tmp_path):
    requirements = ["deepagents>=0.7.61", "langchain-tests>=1.1.9"]
    output, unpassed_names = run_suite(tmp_path, "deepagents", requirements, ["--asyncio-mode=auto"])
    assert unpassed_names <= set(OUTDATED_DEEPAGENTS_TESTS), output


def test_unknown_workspace_option_is_rejected_at_once():
    with pytest.raises(TypeError, match="polcy"):
        ToolrunSandboxProvider(polcy=None)
