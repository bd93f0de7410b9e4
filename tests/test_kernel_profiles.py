"""Runs the suite in `sandbox/` again under each kernel profile: a set of disabled kernel features, and a user."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from run_with_kernel_profile import build_command_prefix

MAIN_PROFILES = ["", "no-namespaces", "no-landlock"]
OLD_LANDLOCK_PROFILES = ["abi=3", "abi=4", "no-namespaces abi=3", "no-namespaces abi=4"]
# The oldest Landlock ABI, as in a container on Linux 5.15; and a kernel too old for Landlock or the broker.
RARE_PROFILES = ["no-namespaces abi=1", "no-landlock no-listener"]
PROFILES = [
    *filter(None, MAIN_PROFILES),
    *(f"--user {profile}".strip() for profile in [*MAIN_PROFILES, "no-namespaces abi=3"]),
    *OLD_LANDLOCK_PROFILES,
    *RARE_PROFILES,
]


@pytest.mark.kernel_profiles
@pytest.mark.timeout(600)
@pytest.mark.parametrize("profile", PROFILES)
def test_sandbox_suite_passes(profile):
    if "--user" in profile and os.geteuid():
        pytest.skip("the tests already run as an unprivileged user")
    pytest_argv = [sys.executable, "-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider"]
    argv = [*build_command_prefix(*profile.split()), *pytest_argv, Path(__file__).parent / "sandbox"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    process = subprocess.run(argv, capture_output=True, text=True, env=env)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]


def test_tool_does_not_run_without_namespaces_and_landlock(write_file):
    write_file("tools.py", "open('ran', 'w').close()\ndef tool(): return 1")
    argv = [*build_command_prefix("no-namespaces", "no-landlock"), sys.executable, "-m", "toolrun", "tool"]
    process = subprocess.run(argv, capture_output=True, text=True)
    assert process.returncode == 5
    assert "user namespaces are unavailable" in process.stderr and "does not support Landlock" in process.stderr
    assert not Path("ran").exists()
