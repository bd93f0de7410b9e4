"""Nested calls of tools and host functions, from a workspace and from `Executor.run_code`."""

import asyncio
from typing import Any, ClassVar

from toolrun import LimitExceeded

from .caller import Caller, build_fault_steps

_MAX_NESTED_CALLS = 30
_ECHO_CODE = """
import asyncio
functions = echo_nested, echo_in_host, echo_in_host_async, echo_through_host
values = await asyncio.gather(*(function.call_async(token) for function in functions))
[echo_nested(token), echo_in_host(token), *values]
"""
_CATCH_CODE = """
try:
    outcome = {}
except Exception as error:
    outcome = type(error).__name__
[token, outcome]
"""
# Calls that are still running when the rest of the code runs. A synchronous tool that has state is not cancelled.
_PENDING_CALLS_CODE = """
import asyncio, contextlib, os
async def call_until_interrupted(function, token, fault):
    with contextlib.suppress(RuntimeError):
        await function.call_async(token, fault)
calls = (echo_nested, "delay"), (echo_async, "cancel"), (echo_in_host_async, "cancel")
tasks = [asyncio.create_task(call_until_interrupted(function, token, fault)) for function, fault in calls]
await asyncio.sleep(0.005)
"""
# The expression whose nested call fails, and the name of the exception class that the code must catch.
_CAUGHT_FAULTS = {
    "tool_raise": ("echo_nested(token, 'raise')", "ValueError"),
    "tool_exit": ("echo_nested(token, 'exit')", "WorkerCrashed"),
    "tool_memory": ("echo_nested(token, 'memory')", "LimitExceeded"),
    "host_raise": ("echo_in_host(token, 'raise')", "ValueError"),
    "invalid_arguments": ("echo_in_host([token])", "TypeError"),
}
_CODE_BY_FAULT = {
    "": _ECHO_CODE,
    **{fault: _CATCH_CODE.format(expression) for fault, (expression, _) in _CAUGHT_FAULTS.items()},
    "cancel_in_code": f"{_PENDING_CALLS_CODE}for task in tasks: task.cancel()\n{_ECHO_CODE}",
    "cancel": f"{_PENDING_CALLS_CODE}await asyncio.gather(*tasks)",
    "exit": f"{_PENDING_CALLS_CODE}os._exit(3)",
    "sigkill": f"{_PENDING_CALLS_CODE}os.kill(os.getpid(), 9)",
    "hang": "echo_in_host(token)\nwhile True: pass",
    "call_limit": "while True: echo_in_host(token)",
}


class NestedCaller(Caller):
    """Its host functions append its name, which shows that another caller's functions did not run instead."""

    FEATURE = "nested_calls"
    OPERATION_WEIGHTS: ClassVar = {"workspace": 5, "executor": 1}
    FAULT_STEPS = build_fault_steps(workspace=" ".join(_CODE_BY_FAULT), executor="tool_exit cancel exit hang")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        functions = self.echo_in_host, self.echo_in_host_async, self.echo_through_host
        self._options = {
            "tools": ["echo_nested", "echo_async"],
            "functions": {function.__name__: function for function in functions},
            "max_nested_calls": _MAX_NESTED_CALLS,
        }
        self._workspace = self.cleanup.enter_context(self.executor.create_workspace(**self._options))

    def echo_in_host(self, token: str, fault: str = "") -> str:
        if fault:
            raise ValueError("injected fault")
        return f"{token}/{self.name}"

    async def echo_in_host_async(self, token: str, fault: str = "") -> str:
        await asyncio.sleep(100 if fault else 0)
        return f"{token}/{self.name}"

    def echo_through_host(self, token: str) -> str:
        return f"{self.executor.run('echo_nested', {'token': token})}/{self.name}"

    async def run_step(self, operation: str, fault: str) -> None:
        target, options = (self._workspace, {}) if operation == "workspace" else (self.executor, self._options)
        code, inputs = _CODE_BY_FAULT[fault], {"token": self.token}
        outcome = await self.call_method(target, "run_code", code, inputs, fault=fault, **options)
        if fault == "call_limit":
            self.verify_outcome(outcome, isinstance(outcome, LimitExceeded) and outcome.limit == "max_nested_calls")
        elif not self.verify_error(outcome, fault):
            host_value = f"{self.token}/{self.name}"
            expected = [self.token, host_value, self.token, host_value, host_value, host_value]
            if fault in _CAUGHT_FAULTS:
                expected = [self.token, _CAUGHT_FAULTS[fault][1]]
            self.verify_outcome(outcome, outcome.value == expected)
