"""The complete report of `toolrun doctor`, and its section on kernel mechanisms."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import run_with_kernel_profile
from toolrun.doctor import report as report_module
from toolrun.doctor.sandbox_checks import GUARANTEES
from toolrun_worker.protocol.control import SandboxReady


def run_doctor(*flags, kernel_profile=()):
    command_prefix = run_with_kernel_profile.build_command_prefix(*kernel_profile) if kernel_profile else []
    process = subprocess.run([*command_prefix, sys.executable, "-m", "toolrun", "doctor", *flags], capture_output=True)
    assert not process.stderr
    return process.returncode, json.loads(process.stdout) if "--json" in flags else process.stdout.decode()


def get_statuses(results):
    return {result["name"]: result["status"] for result in results}


def test_all_guarantees_pass_and_load_failures_are_reported(write_file):
    write_file("tools/good.py", "def good(): pass")
    write_file("tools/bad.py", "raise ValueError('no key')\ndef bad(): pass")
    write_file("tools/broken.py", "def (")
    exit_code, report = run_doctor("--json")
    assert get_statuses(report["promises"]) == dict.fromkeys(GUARANTEES, "ok")
    assert (exit_code, report["ok"], len(GUARANTEES)) == (0, True, 9)
    details = {result["name"]: result["detail"] for result in report["tools"]}
    assert details["local tools"] == "1 of 2 loaded"
    assert "no key" in details["bad"]
    assert "broken.py" in details["skipped"]
    assert not list(Path(os.environ["XDG_DATA_HOME"]).glob("toolrun/homes/*"))


def test_no_isolate_fails_every_check_of_guarantees_one_to_five_and_nine(project):
    exit_code, stdout = run_doctor("--no-isolate")
    assert exit_code == 1
    for guarantee in [*list(GUARANTEES)[:5], list(GUARANTEES)[8]]:
        [line] = [line for line in stdout.splitlines() if guarantee in line]
        assert line.startswith("  failed")
        assert line.endswith(f"not blocked: {', '.join(GUARANTEES[guarantee])}")


def test_guarantees_pass_without_namespaces_and_broker(project):
    exit_code, report = run_doctor("--json", kernel_profile=["no-namespaces", "no-listener"])
    expected = {"user namespaces": "note", "Landlock": "ok", "seccomp": "ok", "broker": "note"}
    assert get_statuses(report["mechanisms"]) == expected
    assert "does not count the pages of an anonymous shared mapping" in str(report["mechanisms"])
    assert get_statuses(report["promises"]) == dict.fromkeys(GUARANTEES, "ok") | {"9. cannot read a secret": "note"}
    assert exit_code == 0


def test_missing_namespaces_and_landlock_fail_with_remedy(project):
    exit_code, report = run_doctor("--json", kernel_profile=["no-namespaces", "no-landlock"])
    assert (exit_code, report["ok"]) == (1, False)
    assert "Landlock enabled" in report["promises"][0]["remedy"]


@pytest.mark.parametrize(
    ("settings", "has_broker", "cause"),
    [
        ({"yama/ptrace_scope": "2"}, True, "Yama"),
        ({"yama/ptrace_scope": "3"}, False, "Yama"),
        ({"seccomp/actions_avail": "errno user_notif allow"}, False, "the only seccomp listener"),
        ({"seccomp/actions_avail": "errno allow"}, False, "does not support seccomp notifications"),
    ],
)
def test_unavailable_broker_is_reported_with_cause(monkeypatch, settings, has_broker, cause):
    monkeypatch.setattr(report_module, "_read_kernel_setting", lambda name: settings.get(name, ""))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    broker = report_module.check_mechanisms(
        SandboxReady(reaper_pid=1, process_group_id=2, landlock_abi=4, has_broker=has_broker)
    )[-1]
    assert cause in broker.detail
    assert broker.remedy
