"""Runs all checks, and reports which kernel mechanisms are available and which a real worker uses."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from toolrun.doctor import installation_checks
from toolrun.doctor.check_result import CheckResult
from toolrun.doctor.sandbox_checks import GUARANTEES, SECRET_GUARANTEE, check_guarantee
from toolrun.doctor.sandbox_fixture import SandboxFixture
from toolrun.errors import ToolrunError
from toolrun.executor import Executor
from toolrun.supervisor.platform_support import platform_capabilities
from toolrun_worker.protocol.control import SandboxReady
from toolrun_worker.sandbox.landlock import get_abi_version

# The released key of the guarantees section in `toolrun doctor --json`.
_GUARANTEES_SECTION = "promises"
_MISSING_BROKER_EFFECT = (
    "System calls that need it, such as chmod and utime, are denied unless mounts restrict them. The memory limit does "
    "not count the pages of an anonymous shared mapping that no process has in its page tables."
)


def run_checks(executor: Executor, print_error: Callable[[ToolrunError], None]) -> Iterator[tuple[str, CheckResult]]:
    """Yield `(section, result)` for each check.

    Args:
        executor: Its tools are loaded but not called. Of its policy, only `isolate` applies to the probes.
        print_error: The CLI's error printer, which is checked for escaping of terminal control sequences.
    """
    for result in (
        installation_checks.check_uv(),
        installation_checks.check_cache(),
        installation_checks.check_grants(),
    ):
        yield "installation", result
    try:
        fixture = SandboxFixture(executor.policy.isolate, print_error)
    except OSError as error:
        remedy = "Set TMPDIR to a writable directory."
        yield _GUARANTEES_SECTION, CheckResult("canaries", "failed", f"cannot be created: {error}", remedy)
        return
    with fixture:
        try:
            sandbox_status = get_sandbox_status(fixture.create_executor(isolate=True))
        except ToolrunError as error:
            yield from (("mechanisms", result) for result in check_mechanisms(None))
            yield _GUARANTEES_SECTION, CheckResult("sandbox", "failed", "cannot start a sandboxed worker", str(error))
            return
        yield from (("mechanisms", result) for result in check_mechanisms(sandbox_status))
        has_egress_proxy = sandbox_status and (sandbox_status.has_broker or sandbox_status.process_group_id is None)
        for guarantee in GUARANTEES:
            if guarantee == SECRET_GUARANTEE and not has_egress_proxy:
                detail = "not tested: secrets are refused here, because they need user namespaces or the broker"
                yield _GUARANTEES_SECTION, CheckResult(guarantee, "note", detail)
            else:
                yield _GUARANTEES_SECTION, check_guarantee(guarantee, fixture)
    yield from (("tools", result) for result in installation_checks.check_tools(executor))


def get_sandbox_status(executor: Executor) -> SandboxReady | None:
    """Start a worker and return the status that it reported before any tool code ran. Raise if it cannot start."""
    executor.add("ping")
    return executor._get_tool_handle("ping").pool.workers[0].handle.sandbox_report


def check_mechanisms(sandbox_status: SandboxReady | None) -> list[CheckResult]:
    """Report each kernel mechanism. `sandbox_status` is None if no sandboxed worker could start."""
    results = [_check_namespaces(sandbox_status), _check_landlock(sandbox_status)]
    if sandbox_status:
        results += [CheckResult("seccomp", "ok", "used"), _check_broker(sandbox_status)]
    return results


def _check_namespaces(sandbox_status: SandboxReady | None) -> CheckResult:
    if sandbox_status and sandbox_status.process_group_id is None:
        return CheckResult("user namespaces", "ok", "used")
    if platform_capabilities.namespace_error is None:
        return CheckResult("user namespaces", "note", "not used")
    fallback = ", so Landlock and seccomp are used instead" if sandbox_status else ""
    return CheckResult("user namespaces", "note", f"unavailable ({platform_capabilities.namespace_error}){fallback}")


def _check_landlock(sandbox_status: SandboxReady | None) -> CheckResult:
    kernel_abi, used_abi = get_abi_version(), sandbox_status.landlock_abi if sandbox_status else 0
    if used_abi:
        cap_note = f" (the kernel supports {kernel_abi}; see TOOLRUN_LANDLOCK_ABI)" if used_abi < kernel_abi else ""
        return CheckResult("Landlock", "ok", f"version {used_abi} is used{cap_note}")
    detail = f"version {kernel_abi} is available but not used" if kernel_abi else "unsupported or disabled"
    fallback = ", so namespaces and seccomp are used instead" if sandbox_status else ""
    return CheckResult("Landlock", "note", detail + fallback)


def _check_broker(sandbox_status: SandboxReady) -> CheckResult:
    # With `ptrace_scope` 2, the broker needs CAP_SYS_PTRACE, which it has as root or in its own user namespace.
    has_ptrace_capability = sandbox_status.process_group_id is None or os.geteuid() == 0
    ptrace_scope = _read_kernel_setting("yama/ptrace_scope")
    if ptrace_scope == "3" or (ptrace_scope == "2" and not has_ptrace_capability):
        detail = f"Yama's ptrace_scope is {ptrace_scope}, so the broker cannot read a tool's system call arguments."
        remedy = "Set kernel.yama.ptrace_scope to 1. Changing it from 3 requires a reboot."
    elif sandbox_status.has_broker:
        return CheckResult("broker", "ok", "used")
    elif "user_notif" not in _read_kernel_setting("seccomp/actions_avail"):
        detail, remedy = ("this kernel does not support seccomp notifications.", "Use Linux 5.9 or later.")
    else:
        detail = "another program holds the only seccomp listener, or a seccomp filter forbids creating one."
        remedy = "On WSL2, disable mirrored networking. Otherwise, run toolrun outside the enclosing sandbox."
    return CheckResult("broker", "note", f"unavailable: {detail} {_MISSING_BROKER_EFFECT}", remedy)


def _read_kernel_setting(name: str) -> str:
    """Return the content of `/proc/sys/kernel/<name>`, or an empty string if it is unreadable."""
    with suppress(OSError):
        return Path("/proc/sys/kernel", name).read_text().strip()
    return ""
