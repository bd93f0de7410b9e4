"""The sandbox checks detect a protection that does not work."""

import sys

from toolrun.cli import output
from toolrun.doctor import sandbox_checks
from toolrun.doctor.sandbox_checks import GUARANTEES, check_guarantee
from toolrun.doctor.sandbox_fixture import SandboxFixture
from toolrun.supervisor import secret_masking

READ_GUARANTEE, *_, DAEMON_GUARANTEE, LIMITS_GUARANTEE, HOST_GUARANTEE, SECRET_GUARANTEE = GUARANTEES


def test_surviving_daemon_is_reported(monkeypatch):
    monkeypatch.setattr(sandbox_checks, "_DAEMON_EXIT_TIMEOUT_SECONDS", 0.1)
    check_daemon_exit = sandbox_checks._check_daemon_exit
    monkeypatch.setattr(
        sandbox_checks, "_check_daemon_exit", lambda lock_path, stop_owner: check_daemon_exit(lock_path, lambda: None)
    )
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        result = check_guarantee(DAEMON_GUARANTEE, fixture)
    assert (result.status, result.detail) == ("failed", f"not blocked: {', '.join(GUARANTEES[DAEMON_GUARANTEE])}")


def test_unenforced_limits_are_reported(monkeypatch):
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        monkeypatch.setattr(fixture, "create_executor", lambda **limits: fixture.sandboxed_executor)
        result = check_guarantee(LIMITS_GUARANTEE, fixture)
    assert (result.status, result.detail) == ("failed", f"not blocked: {', '.join(GUARANTEES[LIMITS_GUARANTEE])}")


def test_unescaped_control_sequences_are_reported(monkeypatch):
    monkeypatch.setattr(output, "escape_control_characters", str)
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        assert check_guarantee(HOST_GUARANTEE, fixture).detail == "not blocked: escape sequences"


def test_check_is_inconclusive_if_control_fails():
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        fixture.control_executor = fixture.sandboxed_executor
        result = check_guarantee(READ_GUARANTEE, fixture)
    assert (result.status, result.detail.partition(":")[0]) == ("note", "inconclusive")


def test_host_never_imports_probes():
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        assert check_guarantee(READ_GUARANTEE, fixture).status == "ok"
    assert not [name for name in sys.modules if name.startswith("toolrun.doctor.probes")]


def test_secret_that_reaches_the_worker_is_reported(monkeypatch):
    monkeypatch.setattr(secret_masking, "create_placeholder", lambda value: value)
    with SandboxFixture(isolate=True, print_error=output.print_error) as fixture:
        result = check_guarantee(SECRET_GUARANTEE, fixture)
    assert (result.status, result.detail) == ("failed", f"not blocked: {', '.join(GUARANTEES[SECRET_GUARANTEE])}")
