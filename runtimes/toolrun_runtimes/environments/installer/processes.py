"""Runs a package manager outside the sandbox, so that it ends with its installation or with the host."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from toolrun_runtimes.environments.venv import build_timeout_error
from toolrun_runtimes.launch import CANCELLATION_POLL_SECONDS, SetupOptions

# This process leads the process group of the command and its subprocesses. Its stdin is a pipe from the host, so it
# reads EOF and kills the group when the host exits for any reason.
_GROUP_LEADER_COMMAND = ["/bin/sh", "-c", "read line; kill -KILL 0"]


def run_installer_process(
    command: Sequence[str],
    cwd: Path,
    env: Mapping[str, str],
    options: SetupOptions,
    deadline: float,
    on_stderr_line: Callable[[str], None] = lambda line: None,
) -> tuple[int, str]:
    """Run `command`, and return its exit code and its stderr.

    Raises:
        SetupFailure: The `time.monotonic()` value `deadline` has passed, or `options.cancellation` was cancelled.
    """
    finished_event = threading.Event()

    def monitor_process() -> None:
        while time.monotonic() < deadline and not options.cancellation.is_cancelled:
            if finished_event.wait(CANCELLATION_POLL_SECONDS):
                return
        _kill_process_group(group_leader)

    with (
        options.cancellation.track_subprocesses(),
        subprocess.Popen(_GROUP_LEADER_COMMAND, stdin=subprocess.PIPE, env={}, process_group=0) as group_leader,
        subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            process_group=group_leader.pid,
        ) as process,
    ):
        stderr_lines = []
        try:
            threading.Thread(target=monitor_process, daemon=True).start()
            for line in process.stderr or ():
                stderr_lines.append(line.decode(errors="replace"))
                on_stderr_line(stderr_lines[-1])
            exit_code = process.wait()
        finally:
            finished_event.set()
            _kill_process_group(group_leader)
    options.cancellation.raise_if_cancelled()
    if time.monotonic() >= deadline:
        raise build_timeout_error(options)
    return exit_code, "".join(stderr_lines)


def _kill_process_group(group_leader: subprocess.Popen[bytes]) -> None:
    if group_leader.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(group_leader.pid, signal.SIGKILL)
