"""Calls of tools: single calls, streams and `map`."""

from collections import Counter
from contextlib import aclosing, closing
from typing import Any, ClassVar

from toolrun import ToolrunError, WorkerCrashed

from .caller import Caller, Step, VerificationError, build_fault_steps

_MAP_ITEM_COUNT = 40


class ToolCaller(Caller):
    """An operation is `map`, `stream` or the name of a tool."""

    FEATURE = "tools"
    OPERATION_WEIGHTS: ClassVar = {
        "echo": 60,
        "echo_async": 12,
        "append_entry": 12,
        "stream": 4,
        "binary": 2,
        "echo_isolated": 1,
        "map": 0.5,
    }
    FAULT_STEPS = build_fault_steps(
        echo="raise exit segfault sigkill hang cancel corrupt_frame large_output memory threads",
        echo_async="raise hang cancel",
        append_entry="exit",
        binary="exit hang",
        echo_isolated="exit hang",
        stream="exit early_close",
        map="exit early_close",
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # For each worker of `append_entry`: the number of entries that this caller appended, and their indexes' sum.
        self.entry_counts: Counter[str] = Counter()
        self.index_sums: Counter[str] = Counter()

    @classmethod
    def verify_totals(cls, callers: list[ToolCaller]) -> None:
        """Verify that each `append_entry` call ran exactly once, and that only reported crashes lost its state."""
        entry_counts = sum((caller.entry_counts for caller in callers), Counter())
        index_sums = sum((caller.index_sums for caller in callers), Counter())
        for worker_id, entry_count in entry_counts.items():
            if index_sums[worker_id] != entry_count * (entry_count + 1) // 2:
                raise VerificationError(f"A call of `append_entry` was lost or ran twice, in the worker {worker_id}")
        crash_count = sum(caller.fault_counts[Step("append_entry", "exit")] for caller in callers)
        if len(entry_counts) > crash_count + 1:
            raise VerificationError(
                f"`append_entry` lost its state {len(entry_counts) - 1} times, but crashed only {crash_count} times"
            )

    def can_run_step(self, step: Step) -> bool:
        return super().can_run_step(step) and not (self.is_async and step.operation == "map")

    async def run_step(self, operation: str, fault: str) -> None:
        arguments = {"token": self.token, "fault": fault}
        if operation == "map":
            self._run_map(fault)
        elif operation == "stream":
            await self._run_stream(arguments, fault)
        else:
            outcome = await self.call_method(self.executor, "run", operation, arguments, fault=fault)
            if self.verify_error(outcome, "raise" if (operation, fault) == ("binary", "exit") else fault):
                self.verify_outcome(outcome, operation != "append_entry" or outcome.state_lost)
            elif operation == "append_entry":
                token, worker_id, index = outcome
                self.verify_outcome(outcome, token == self.token)
                self.entry_counts[worker_id] += 1
                self.index_sums[worker_id] += index
            else:
                is_binary = operation == "binary"
                self.verify_outcome(outcome, outcome["input"] == arguments if is_binary else outcome == self.token)

    async def _run_stream(self, arguments: dict[str, str], fault: str) -> None:
        try:
            if self.is_async:
                async with aclosing(self.executor.astream("yield_tokens", arguments)) as items:
                    outcome = [await anext(items)] if fault == "early_close" else [item async for item in items]
            else:
                with closing(self.executor.stream("yield_tokens", arguments)) as items:
                    outcome = [next(items)] if fault == "early_close" else list(items)
        except ToolrunError as error:
            outcome = error
        if not self.verify_error(outcome, fault):
            self.verify_outcome(outcome, outcome == [f"{self.token}/{index}" for index in range(1 if fault else 2)])

    def _run_map(self, fault: str) -> None:
        """A crash fails the item that caused it, and may fail other items of its batch."""
        fault_index = self.random.randrange(_MAP_ITEM_COUNT)
        items = [{"token": f"{self.token}/{index}", "fault": ""} for index in range(_MAP_ITEM_COUNT)]
        items[fault_index]["fault"] = "exit" * (fault == "exit")
        with closing(self.executor.map("echo", items, return_exceptions=True)) as results:
            for index, (item, outcome) in enumerate(zip(items, results, strict=True)):
                has_crashed = fault == "exit" and isinstance(outcome, WorkerCrashed) and outcome.index == index
                self.verify_outcome(outcome, has_crashed or (outcome == item["token"] and not item["fault"]))
                if fault == "early_close" and index == fault_index:
                    break
