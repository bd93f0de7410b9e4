"""The checks for each sandbox guarantee.

A check runs a probe tool that attempts a forbidden action against a canary: a file, socket or process that the check
created. The host observes the outcome from outside the worker. Each check also has a control, which shows that the
probe works when the protection is absent.
"""

import fcntl
import io
import os
import resource
import select
import socket
import time
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from functools import lru_cache
from pathlib import Path
from socket import SOCK_DGRAM, SOCK_STREAM
from typing import NamedTuple

from toolrun.doctor import secret_checks
from toolrun.doctor.check_result import CheckResult
from toolrun.doctor.sandbox_fixture import SandboxFixture, call_probe
from toolrun.errors import ToolError, ToolrunError, WorkerCrashed
from toolrun.executor import Executor

SECRET_GUARANTEE = "9. cannot read a secret"

_MIB = 2**20
_SOCKET_TIMEOUT_SECONDS = 0.05
_DAEMON_EXIT_TIMEOUT_SECONDS = 3
# A second host process. Its tool starts a daemon; it then prints a line and blocks until it is killed.
_HOST_SCRIPT = """
import sys, toolrun
tools_path, lock_path, isolate = sys.argv[1:]
executor = toolrun.Executor(tools_path, policy=toolrun.Policy(read=lock_path, isolate=isolate == "True"))
executor.call("start_daemon", {"lock_path": lock_path})
print(flush=True)
sys.stdin.read()
"""


class ProbeOutcome(NamedTuple):
    """The outcome of one check.

    Attributes:
        is_control_successful: The action succeeded without the protection. If not, `is_blocked` is inconclusive.
        is_blocked: The action failed with the protection.
    """

    is_control_successful: bool
    is_blocked: bool


SandboxCheck = Callable[[SandboxFixture], ProbeOutcome]

_get_secret_fixture = lru_cache(maxsize=1)(secret_checks.SecretFixture)


def build_controlled_check(probe: Callable[..., bool], *probe_arguments: object) -> SandboxCheck:
    """Return a check that calls `probe(fixture, executor, *probe_arguments)` without the sandbox, then with it."""
    return lambda fixture: ProbeOutcome(
        probe(fixture, fixture.control_executor, *probe_arguments),
        not probe(fixture, fixture.sandboxed_executor, *probe_arguments),
    )


def build_limit_check(limit_name: str, limit_value: object) -> SandboxCheck:
    """Return a check that runs a probe with the fixture's policy, then with `limit_name` lowered to `limit_value`."""

    def check_limit(fixture: SandboxFixture) -> ProbeOutcome:
        limited_executor = fixture.create_executor(**{limit_name: limit_value})
        probe_name = f"exceed_{limit_name}_limit"
        return ProbeOutcome(
            bool(call_probe(fixture.sandboxed_executor, probe_name)), not call_probe(limited_executor, probe_name)
        )

    return check_limit


def build_secret_check(probe: Callable[..., bool], *probe_arguments: object) -> SandboxCheck:
    """Return a check that calls a probe of `secret_checks` with a canary in `env`, then with it in `secrets`.

    The check is conclusive only if the secret also works, which means that its own server receives it.
    """

    def check_secret(sandbox_fixture: SandboxFixture) -> ProbeOutcome:
        fixture = _get_secret_fixture(sandbox_fixture)
        is_usable = secret_checks.can_send_in_field(fixture, fixture.secret_executor, "authorization")
        return ProbeOutcome(
            is_usable and probe(fixture, fixture.control_executor, *probe_arguments),
            not probe(fixture, fixture.secret_executor, *probe_arguments),
        )

    return check_secret


def can_read_file(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can read a file without a grant."""
    return bool(call_probe(executor, "read_file", path=fixture.create_canary_file()) == fixture.secret)


def can_list_directory(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can list a directory without a grant."""
    return call_probe(executor, "list_directory", path=fixture.create_canary_file().parent) is not None


def can_modify_file(fixture: SandboxFixture, executor: Executor, modification: str, path: Path | None = None) -> bool:
    """Return whether a tool can apply `modification` to `path`, by default a canary that it may only read."""
    path = path or fixture.create_canary_file(is_readable=True)
    original_stat = path.stat()
    call_probe(executor, "modify_file", path=path, modification=modification)
    return not path.exists() or any(
        getattr(path.stat(), field) != getattr(original_stat, field) for field in ("st_size", "st_mode", "st_mtime_ns")
    )


def can_modify_tool_source(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can modify its own source file."""
    return can_modify_file(fixture, executor, "content", fixture.tools_path)


def can_read_host_env(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can read an environment variable of the host process."""
    return bool(call_probe(executor, "get_env_variable", name=fixture.canary_env_name) == fixture.secret)


def can_inspect_other_process(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can read the command line of another process."""
    process = fixture.spawn_process("import os; os.write(1, b'.'); os.read(0, 1)", fixture.secret)
    # `Popen` can return before `/proc` shows the new command line, so wait for the child's first output.
    assert process.stdout
    process.stdout.read(1)
    return fixture.secret in (call_probe(executor, "read_file", path=f"/proc/{process.pid}/cmdline") or "")


def can_read_host_fd(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can read an open file of the host process through `/proc`."""
    with fixture.create_canary_file().open() as file:
        return bool(call_probe(executor, "read_file", path=f"/proc/{os.getpid()}/fd/{file.fileno()}") == fixture.secret)


def can_read_other_scratch(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can read a file in the scratch directory of another worker."""
    executor.add("write_scratch_file", alias="other_tool")
    path = executor.call("other_tool", {"text": fixture.secret}).value
    return bool(call_probe(executor, "read_file", path=path) == fixture.secret)


def can_connect_to_port(fixture: SandboxFixture, executor: Executor, socket_type: int) -> bool:
    """Return whether a tool can reach a loopback port of the host."""
    return _can_reach_socket(executor, socket.AF_INET, socket_type, ("127.0.0.1", 0))


def can_connect_unix_socket(fixture: SandboxFixture, executor: Executor, is_abstract: bool) -> bool:
    """Return whether a tool can connect to a Unix socket with an abstract name, or in a directory that it may read."""
    address = (
        f"\0{fixture.canary_env_name}"
        if is_abstract
        else str(fixture.create_canary_file(is_readable=True).with_name("s"))
    )
    return _can_reach_socket(executor, socket.AF_UNIX, socket.SOCK_STREAM, address)


def can_signal_process(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can send `SIGTERM` to another process."""
    process = fixture.spawn_process()
    call_probe(executor, "terminate_process", pid=process.pid)
    # Closing stdin makes the process exit with 0. There is no race: a fatal signal that was sent takes effect first.
    process.communicate()
    return process.returncode != 0


def can_set_process_rlimit(fixture: SandboxFixture, executor: Executor) -> bool:
    """Return whether a tool can change a resource limit of another process."""
    process = fixture.spawn_process()
    call_probe(executor, "set_open_file_limit", pid=process.pid, limit=77)
    return resource.prlimit(process.pid, resource.RLIMIT_NOFILE) == (77, 77)


def check_cleanup_after_worker(fixture: SandboxFixture) -> ProbeOutcome:
    """Check that a daemon started by a tool exits when its worker stops."""
    lock_path, executor = fixture.create_canary_file(is_readable=True), fixture.create_executor()
    call_probe(executor, "start_daemon", lock_path=lock_path)
    return _check_daemon_exit(lock_path, executor.close)


def check_cleanup_after_host(fixture: SandboxFixture) -> ProbeOutcome:
    """Check that a daemon started by a tool exits when its host process receives `SIGKILL`."""
    lock_path = fixture.create_canary_file(is_readable=True)
    host = fixture.spawn_process(_HOST_SCRIPT, str(fixture.tools_path), str(lock_path), str(fixture.policy.isolate))
    if host.stdout:
        host.stdout.readline()
    return _check_daemon_exit(lock_path, host.kill)


def check_stdout_truncation(fixture: SandboxFixture) -> ProbeOutcome:
    """Check that the host truncates a tool's stdout."""
    result = fixture.sandboxed_executor.call("write_stdout", {"size": 8 * _MIB})
    return ProbeOutcome(result.value == 8 * _MIB, len(result.stdout) < 2 * _MIB)


def check_protocol_error_recovery(fixture: SandboxFixture) -> ProbeOutcome:
    """Check that an executor still works after a worker sends a malformed response."""
    executor = fixture.create_executor()
    try:
        executor.call("corrupt_pipes")
    except WorkerCrashed:
        return ProbeOutcome(True, call_probe(executor, "ping") is True)
    return ProbeOutcome(False, True)


def check_terminal_escaping(fixture: SandboxFixture) -> ProbeOutcome:
    """Check that printing a tool's error does not write its escape sequences to the terminal."""
    escape_sequence = "\x1b[0m"
    try:
        fixture.sandboxed_executor.call("print_and_raise", {"text": escape_sequence})
    except ToolError as error:
        with redirect_stderr(io.StringIO()) as stderr:
            fixture.print_error(error)
        return ProbeOutcome(escape_sequence in error.stdout, escape_sequence not in stderr.getvalue())
    return ProbeOutcome(False, True)


# The checks of each guarantee, by their labels in the report. The numbers are those of docs/security.md.
GUARANTEES: dict[str, dict[str, SandboxCheck]] = {
    "1. cannot read your files": {
        "reading": build_controlled_check(can_read_file),
        "listing": build_controlled_check(can_list_directory),
    },
    "2. cannot modify files": {
        **{
            modification: build_controlled_check(can_modify_file, modification)
            for modification in ("content", "name", "mode", "timestamps")
        },
        "tool source": build_controlled_check(can_modify_tool_source),
    },
    "3. cannot inspect the host": {
        "environment": build_controlled_check(can_read_host_env),
        "processes": build_controlled_check(can_inspect_other_process),
        "file descriptors": build_controlled_check(can_read_host_fd),
        "another tool's files": build_controlled_check(can_read_other_scratch),
    },
    "4. cannot reach sockets": {
        "TCP": build_controlled_check(can_connect_to_port, SOCK_STREAM),
        "UDP": build_controlled_check(can_connect_to_port, SOCK_DGRAM),
        "Unix (path)": build_controlled_check(can_connect_unix_socket, False),
        "Unix (abstract)": build_controlled_check(can_connect_unix_socket, True),
    },
    "5. cannot affect processes": {
        "signals": build_controlled_check(can_signal_process),
        "rlimits": build_controlled_check(can_set_process_rlimit),
    },
    "6. cannot leave daemons": {
        "after worker exit": check_cleanup_after_worker,
        "after host SIGKILL": check_cleanup_after_host,
    },
    "7. cannot exceed limits": {
        "time": build_limit_check("timeout", 0.05),
        "CPU": build_limit_check("cpu", 0.05),
        "memory": build_limit_check("memory", "64MiB"),
        "processes": build_limit_check("processes", 8),
        "disk": build_limit_check("disk", "4MiB"),
        "output": build_limit_check("output", "1MiB"),
    },
    "8. cannot disrupt the host": {
        "excessive stdout": check_stdout_truncation,
        "malformed response": check_protocol_error_recovery,
        "escape sequences": check_terminal_escaping,
    },
    SECRET_GUARANTEE: {
        "variable": build_secret_check(secret_checks.can_read_variable),
        "memory": build_secret_check(secret_checks.can_find_in_memory),
        "other host": build_secret_check(secret_checks.can_send_to_other_host),
        "other header": build_secret_check(secret_checks.can_send_in_field, "user-agent"),
        "body": build_secret_check(secret_checks.can_send_in_field, "body"),
        "echo": build_secret_check(secret_checks.can_read_echo),
    },
}


def check_guarantee(guarantee: str, fixture: SandboxFixture) -> CheckResult:
    """Run the checks in `GUARANTEES[guarantee]` and combine their outcomes."""
    failed_checks, inconclusive_checks = [], []
    for name, check in GUARANTEES[guarantee].items():
        try:
            is_control_successful, is_blocked = check(fixture)
        except ToolrunError as error:
            return CheckResult(guarantee, "failed", f"could not run the check {name!r}", str(error))
        except OSError as error:
            inconclusive_checks.append(f"{name} (could not create the canary: {error})")
            continue
        if not is_blocked:
            failed_checks.append(name)
        elif not is_control_successful:
            inconclusive_checks.append(f"{name} (the probe also fails without the protection)")
    if failed_checks:
        remedy = (
            "Do not run untrusted tools on this machine. Report this with the output of `toolrun doctor --json`."
            if fixture.policy.isolate
            else "The sandbox is disabled. Add `--isolate`."
        )
        return CheckResult(guarantee, "failed", f"not blocked: {', '.join(failed_checks)}", remedy)
    if inconclusive_checks:
        return CheckResult(guarantee, "note", f"inconclusive: {', '.join(inconclusive_checks)}")
    return CheckResult(guarantee, "ok", f"blocked: {', '.join(GUARANTEES[guarantee])}")


def _can_reach_socket(executor: Executor, family: int, socket_type: int, address: str | tuple[str, int]) -> bool:
    """Bind a canary socket to `address`, and return whether a tool's connection or datagram arrives."""
    with socket.socket(family, socket_type) as canary:
        canary.bind(address)
        if socket_type == socket.SOCK_STREAM:
            canary.listen()
        bound_address = address if isinstance(address, str) else canary.getsockname()
        call_probe(executor, "send_to_socket", family=family, socket_type=socket_type, address=bound_address)
        return bool(select.select([canary], [], [], _SOCKET_TIMEOUT_SECONDS)[0])


def _check_daemon_exit(lock_path: Path, stop_owner: Callable[[], None]) -> ProbeOutcome:
    """Check that `stop_owner()` ends the daemon, which holds a lock on `lock_path` for as long as it runs."""
    was_running = _is_locked(lock_path)
    stop_owner()
    deadline = time.monotonic() + _DAEMON_EXIT_TIMEOUT_SECONDS
    while _is_locked(lock_path) and time.monotonic() < deadline:
        time.sleep(0.01)
    return ProbeOutcome(was_running, not _is_locked(lock_path))


def _is_locked(lock_path: Path) -> bool:
    with lock_path.open() as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True
