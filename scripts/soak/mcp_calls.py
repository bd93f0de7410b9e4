"""Calls of one MCP server that all callers share."""

from contextlib import ExitStack
from typing import ClassVar

from toolrun import Executor

from .caller import Caller, FaultTracker, build_fault_steps

# The faults that stop the server.
_FATAL_FAULTS = "exit sigkill kill_worker close_stdout ignore_interrupt memory flood"


class McpCaller(Caller):
    FEATURE = "mcp"
    OPERATION_WEIGHTS: ClassVar = {"immediate": 3, "delayed": 1}
    FAULT_STEPS = build_fault_steps(
        immediate=f"raise hang cancel junk_lines invalid_result duplicate_result {_FATAL_FAULTS}"
    )

    @classmethod
    def create_shared_state(cls, executor: Executor, cleanup: ExitStack) -> FaultTracker:
        return FaultTracker()

    async def run_step(self, operation: str, fault: str) -> None:
        delay_seconds = self.random.uniform(0, 0.005) if operation == "delayed" else 0
        arguments = {"token": self.token, "delay_seconds": delay_seconds, "fault": fault}
        tracker, is_fatal = self.shared_state, fault in _FATAL_FAULTS.split()
        outcome = await self.call_shared_method(
            tracker, self.executor, "run", "server__echo", arguments, is_fatal=is_fatal, fault=fault
        )
        if outcome is not None and not self.verify_error(outcome, "raise" if fault == "invalid_result" else fault):
            self.verify_outcome(outcome, outcome == self.token)
