"""Kills the processes of one command of a workspace. The host does this, because a sandbox may have no /proc.

The command's PID is untrusted, so it only selects among the descendants of the sandbox's reaper.
"""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from toolrun_worker.protocol.control import SandboxReady
from toolrun_worker.sandbox.syscalls import syscall

# A process can fork between a scan and its signal. The process limit ends a command that outlasts all scans.
_MAX_SCANS = 20
_STATUS_FIELD = re.compile(rb"\n(PPid|NSsid):(?:\t\d+)*\t(\d+)")


def kill_command(sandbox_report: SandboxReady, command_pid: int) -> None:
    """Kill the session that the command leads. Without namespaces there is none, so kill its descendants."""
    has_session = sandbox_report.process_group_id is None
    # Maps each stopped process to its pidfd. A killed process would orphan the children that no scan has found.
    pid_fds: dict[int, int] = {}
    try:
        for _ in range(_MAX_SCANS):
            stopped_count = len(pid_fds)
            for pid, parent_pid in _iter_descendants(sandbox_report.reaper_pid):
                if pid not in pid_fds and (has_session or pid == command_pid or parent_pid in pid_fds):
                    _stop_process(pid, parent_pid, command_pid if has_session else None, pid_fds)
            if len(pid_fds) == stopped_count:
                break
    finally:
        for pid_fd in pid_fds.values():
            with suppress(OSError):
                syscall("pidfd_send_signal", pid_fd, int(signal.SIGKILL), 0, 0)
            os.close(pid_fd)


def _iter_descendants(root_pid: int) -> Iterator[tuple[int, int]]:
    """Yield the PID and the parent's PID of each descendant, parents first."""
    parent_pids = [root_pid]
    for parent_pid in parent_pids:
        with suppress(OSError):
            for thread_id in os.listdir(f"/proc/{parent_pid}/task"):
                for field in Path(f"/proc/{parent_pid}/task/{thread_id}/children").read_bytes().split():
                    parent_pids.append(int(field))
                    yield int(field), parent_pid


def _stop_process(pid: int, parent_pid: int, session_id: int | None, pid_fds: dict[int, int]) -> None:
    """The check follows `pidfd_open`, so a process that has reused `pid` is never signalled."""
    with suppress(OSError):
        pid_fd = syscall("pidfd_open", pid, 0)
        try:
            fields = dict(_STATUS_FIELD.findall(Path(f"/proc/{pid}/status").read_bytes()))
            if int(fields[b"PPid"]) == parent_pid and session_id in (None, int(fields.get(b"NSsid", -1))):
                pid_fds[pid] = pid_fd
                syscall("pidfd_send_signal", pid_fd, int(signal.SIGSTOP), 0, 0)
        finally:
            if pid not in pid_fds:
                os.close(pid_fd)
