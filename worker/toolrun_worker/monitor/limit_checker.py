"""Compares the resource usage of one worker with its limits. This module only reports violations."""

from __future__ import annotations

import os
from collections.abc import Callable
from math import inf
from time import monotonic

from toolrun_worker.monitor.disk_usage import DiskUsageSampler, MeasurementError
from toolrun_worker.monitor.memory_usage import MemoryUsageSampler
from toolrun_worker.monitor.process_tree import ProcessTreeSampler
from toolrun_worker.protocol.control import MonitorConfig, UsageViolation
from toolrun_worker.protocol.messages import START_REQUEST_ID
from toolrun_worker.protocol.shared_page import COMMAND_COUNT, DEADLINE, REQUEST_ID, SharedPage

# Between calls, a tool may use this fraction of one core indefinitely, plus this many CPU seconds.
_IDLE_CPU_FRACTION = 0.1
_IDLE_CPU_BURST_SECONDS = 0.75
# The interpreter and the command server.
_IDLE_WORKSPACE_PROCESS_COUNT = 2


class LimitChecker:
    """The usage checks of the process tree below `reaper_pid`. `tmpfs_fd` is the scratch directory, if it is a tmpfs.

    `request_recount` sends `RecountMappings` to the reaper. `handshake_inode` is that of `SandboxReady`.

    Attributes:
        last_active_at: When a periodic check last saw a call or CPU activity.
    """

    def __init__(
        self,
        config: MonitorConfig,
        page: SharedPage,
        reaper_pid: int,
        tmpfs_fd: int | None,
        request_recount: Callable[[], None],
        handshake_inode: int = 0,
    ) -> None:
        self.process_tree = ProcessTreeSampler(reaper_pid, config.overhead_process_count)
        self.last_active_at = monotonic()
        self._config = config
        self._page = page
        directories = [os.fsdecode(directory) for directory in config.measured_directories]
        self._disk_sampler = DiskUsageSampler(
            directories, config.initial_disk_bytes, config.is_sandboxed, tmpfs_fd, handshake_inode
        )
        self._memory_sampler = MemoryUsageSampler(self.process_tree, page, request_recount)
        self._excess_idle_cpu_seconds = 0.0
        # The CPU time of the tree when the call `_request_id` became the oldest pending call.
        self._call_start_cpu_seconds = 0.0
        # The values at the previous periodic check.
        self._request_id = START_REQUEST_ID
        self._previous_check_at = self.last_active_at
        self._previous_cpu_seconds = 0.0
        self._had_pending_calls = True
        self._command_count = 0.0
        self._had_commands = False

    def is_usage_unchanged(self) -> bool:
        """Return whether the resource usage cannot have changed since it was last checked."""
        return not (
            self.process_tree.has_tool_run_since_sample()
            or self._memory_sampler.is_stale
            or self._disk_sampler.is_stale
        )

    def run_periodic_check(self, now: float) -> UsageViolation | None:
        """Check the resource usage, and the CPU time of the oldest pending call or of the interval between calls."""
        has_pending_calls, request_id = bool(self._page[DEADLINE]), int(self._page[REQUEST_ID])
        has_run = self.process_tree.has_run_since_sample()
        violation = None
        if has_run:
            violation = self.check_usage(exact=False)
        else:
            if self._memory_sampler.is_stale:
                violation = self._check_memory_usage(exact=False)
            if self._disk_sampler.is_stale:
                violation = violation or self._check_disk_usage(exact=False)
        cpu_seconds = self.process_tree.cpu_seconds
        is_busy = has_pending_calls or request_id != self._request_id
        if request_id != self._request_id:
            # The interval since the previous check counts for this call only if no other call ran in it.
            is_only_call = not self._had_pending_calls and request_id == self._request_id + 1
            self._call_start_cpu_seconds = self._previous_cpu_seconds if is_only_call else cpu_seconds
            self._request_id = request_id
        has_commands = self._track_commands()
        if has_pending_calls:
            violation = violation or self.check_call_cpu(request_id)
        elif has_commands or self._had_commands:
            violation = violation or self._check_cpu_since_call_start(call_id=None)
        elif not is_busy and not self._had_pending_calls:
            violation = violation or self._check_idle_cpu(cpu_seconds - self._previous_cpu_seconds, now)
        self._had_pending_calls, self._had_commands = has_pending_calls, has_commands
        self._previous_cpu_seconds, self._previous_check_at = cpu_seconds, now
        # A server can wait for days in a call that has no timeout.
        if has_run or (is_busy and self._page[DEADLINE] < inf):
            self.last_active_at = now
        return violation

    def check_usage(self, exact: bool) -> UsageViolation | None:
        """Take a sample, and check the process count, memory and disk usage. `exact` forces complete scans."""
        process_tree, config = self.process_tree, self._config
        process_tree.sample_processes(config.max_processes)
        if process_tree.task_count > config.max_processes:
            return UsageViolation("processes", process_tree.task_count)
        self._memory_sampler.mark_stale()
        self._disk_sampler.mark_stale()
        return self._check_memory_usage(exact) or self._check_disk_usage(exact)

    def measure_memory(self) -> int:
        """Return the memory in bytes that counts against the limit."""
        return self._memory_sampler.measure_usage(limit_bytes=-1, exact=True)

    def close(self) -> None:
        """Release the resources of the measurements."""
        self._memory_sampler.close()
        self._disk_sampler.close()

    def check_call_cpu(self, request_id: int) -> UsageViolation | None:
        """Check the CPU time of a call as of the last sample, if a periodic check saw it as the oldest pending call."""
        if request_id != self._request_id or request_id == START_REQUEST_ID:
            return None
        return self._check_cpu_since_call_start(request_id)

    def _track_commands(self) -> bool:
        """Return whether a workspace may be running a command or a background job. Each command starts a call."""
        if not (command_count := self._page[COMMAND_COUNT]):
            return False
        if command_count == self._command_count:
            return len(self.process_tree.proc_directories) > _IDLE_WORKSPACE_PROCESS_COUNT
        self._command_count, self._call_start_cpu_seconds = command_count, self._previous_cpu_seconds
        return True

    def _check_cpu_since_call_start(self, call_id: int | None) -> UsageViolation | None:
        max_seconds = self._config.max_cpu_seconds
        cpu_seconds = self.process_tree.cpu_seconds - self._call_start_cpu_seconds
        return UsageViolation("cpu", cpu_seconds, call_id) if max_seconds and cpu_seconds > max_seconds else None

    def _check_memory_usage(self, exact: bool) -> UsageViolation | None:
        max_bytes = self._config.max_memory_bytes
        used_bytes = self._memory_sampler.measure_usage(max_bytes, exact)
        # Processes are read one at a time. If one forks or exits meanwhile, the pages that they share count twice.
        if used_bytes > max_bytes and len(self.process_tree.proc_directories) > 1:
            self.process_tree.sample_processes(self._config.max_processes)
            used_bytes = self._memory_sampler.measure_usage(max_bytes, exact)
        return UsageViolation("memory", used_bytes) if used_bytes > max_bytes else None

    def _check_disk_usage(self, exact: bool) -> UsageViolation | None:
        max_bytes = self._config.max_disk_bytes
        try:
            used_bytes = self._disk_sampler.measure_usage(self.process_tree, max_bytes, exact)
        except MeasurementError as error:
            return UsageViolation("unmeasurable_disk", detail=str(error).encode(errors="replace").decode())
        directories = "private directory, HOME, /tmp and TMPDIR" if self._config.is_workspace else "HOME and TMPDIR"
        return UsageViolation("disk", used_bytes, detail=directories) if used_bytes > max_bytes else None

    def _check_idle_cpu(self, used_seconds: float, now: float) -> UsageViolation | None:
        """Apply a leaky bucket to the CPU time of an interval that contains no call."""
        allowed_seconds = _IDLE_CPU_FRACTION * (now - self._previous_check_at)
        self._excess_idle_cpu_seconds = max(self._excess_idle_cpu_seconds + used_seconds - allowed_seconds, 0)
        return UsageViolation("idle_cpu") if self._excess_idle_cpu_seconds > _IDLE_CPU_BURST_SECONDS else None
