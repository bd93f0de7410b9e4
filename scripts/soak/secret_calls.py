"""Calls of tools that use a secret. The server echoes its value, which must reach the tool as the placeholder."""

from typing import ClassVar

from toolrun import WorkerCrashed

from .api_server import ENCODINGS, SERVER_FAULTS
from .caller import Caller, build_fault_steps


class SecretCaller(Caller):
    """An operation is the name of a tool. Each tool has a secret with its own value."""

    FEATURE = "secrets"
    OPERATION_WEIGHTS: ClassVar = {"fetch_with_proxy": 1, "fetch_with_keep_alive": 4}
    FAULT_STEPS = build_fault_steps(
        fetch_with_proxy=f"raise sigkill hang {' '.join(SERVER_FAULTS)}",
        fetch_with_keep_alive=f"exit hang cancel memory {' '.join(SERVER_FAULTS)}",
    )

    async def run_step(self, operation: str, fault: str) -> None:
        arguments = {"token": self.token, "encoding": self.random.choice(ENCODINGS), "fault": fault}
        outcome = await self.call_method(self.executor, "call", operation, arguments, fault=fault)
        # The tools keep their clients in module variables, so the call after a cancellation reports the state loss.
        if isinstance(outcome, WorkerCrashed) and "because a call was cancelled" in str(outcome):
            self.collateral_error_count += 1
        elif not self.verify_error(outcome, "raise" if fault in SERVER_FAULTS else fault):
            placeholder = outcome.value["key"]
            expected = {"body": f"{self.token} {placeholder} authorized", "header": placeholder, "key": placeholder}
            self.verify_outcome(outcome, outcome.value == expected)
