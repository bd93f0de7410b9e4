"""`Caller`: one thread or asyncio task that runs the steps of one feature, and verifies their outcomes.

A step is written once, as a coroutine. For a synchronous caller it never suspends, so its thread needs no event loop.
"""

import asyncio
import itertools
import math
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

from toolrun import Executor, LimitExceeded, ToolError, ToolrunError, WorkerCrashed

# The start of the value of every secret.
SECRET_PREFIX = "sk-soak-canary-"
HANG_TIMEOUT_SECONDS = 0.02
_TOKEN_PATTERN = re.compile(r"token-\w+-\d+-\d+")
_LIMITS_BY_FAULT = {
    "hang": "timeout",
    "ignore_interrupt": "timeout",
    "memory": "memory",
    "threads": "processes",
    "processes": "processes",
    "disk": "disk",
    "flood": "output",
}
_CRASH_FAULTS = {"exit", "segfault", "sigkill", "corrupt_frame", "kill_worker", "close_stdout"}


class VerificationError(Exception):
    """A call had an unexpected outcome."""


class Step(NamedTuple):
    """An operation of a feature, and the fault to inject into it, if any."""

    operation: str
    fault: str = ""


def build_fault_steps(**faults_by_operation: str) -> list[Step]:
    """Return a step for each word of each value."""
    return [Step(operation, fault) for operation, faults in faults_by_operation.items() for fault in faults.split()]


class FaultTracker:
    """Records when a fault may stop a process that several callers share, and thereby fail their calls too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.started_count = self.finished_count = 0

    @contextmanager
    def track_fault(self) -> Iterator[None]:
        with self._lock:
            self.started_count += 1
        try:
            yield
        finally:
            with self._lock:
                self.finished_count += 1


class Caller:
    """The base class for the callers of one feature. Each step has a unique token, which its outcome must contain.

    Attributes:
        FEATURE: The name of the feature.
        OPERATION_WEIGHTS: The relative frequency of each operation among the steps without a fault.
        FAULT_STEPS: The steps with a fault, which are equally frequent.
        shared_state: The value of `create_shared_state`, which is the same for all callers of the feature.
        required_steps: The steps that this caller runs even if the deadline has passed, the last one first.
        step_start_time: The monotonic time at which the current step began, or infinity if there is none.
        collateral_error_count: The number of calls that failed because of another caller's fault.
    """

    FEATURE: ClassVar[str]
    OPERATION_WEIGHTS: ClassVar[dict[str, float]]
    FAULT_STEPS: ClassVar[list[Step]]

    def __init__(self, executor: Executor, shared_state: Any, index: int, is_async: bool, seed: int) -> None:
        self.executor, self.shared_state, self.is_async = executor, shared_state, is_async
        self.name = f"{self.FEATURE}-{index}"
        self.random = random.Random(f"{seed}/{self.name}")
        self.step, self.token = Step(""), ""
        self.step_start_time = math.inf
        self.step_count = self.collateral_error_count = 0
        self.fault_counts: Counter[Step] = Counter()
        self.required_steps: list[Step] = []
        self.cleanup = ExitStack()

    @classmethod
    def create_shared_state(cls, executor: Executor, cleanup: ExitStack) -> Any:
        return None

    @classmethod
    def verify_totals(cls, callers: list[Any]) -> None:
        """Verify the invariants that involve all callers of the feature, after they have finished."""

    def can_run_step(self, step: Step) -> bool:
        return self.is_async or step.fault != "cancel"

    async def run_step(self, operation: str, fault: str) -> None:
        raise NotImplementedError

    async def run_steps(self, deadline: float, fault_rate: float, failure_event: threading.Event) -> None:
        """Run random steps until `deadline` has passed and `required_steps` is empty, or until any caller fails."""
        weights = {name: weight for name, weight in self.OPERATION_WEIGHTS.items() if self.can_run_step(Step(name))}
        operations, cumulative_weights = list(weights), list(itertools.accumulate(weights.values()))
        fault_steps, fault_count = list(filter(self.can_run_step, self.FAULT_STEPS)), 0
        with self.cleanup:
            while (self.required_steps or time.monotonic() < deadline) and not failure_event.is_set():
                if self.required_steps and not self.required_steps[-1].fault:
                    self.step = self.required_steps.pop()
                elif fault_count + 1 <= self.step_count * fault_rate:
                    self.step = self.required_steps.pop() if self.required_steps else self.random.choice(fault_steps)
                    self.fault_counts[self.step] += 1
                    fault_count += 1
                else:
                    self.step = Step(*self.random.choices(operations, cum_weights=cumulative_weights))
                self.token, self.step_start_time = f"token-{self.name}-{self.step_count}", time.monotonic()
                try:
                    await self.run_step(*self.step)
                except BaseException as error:
                    error.add_note(f"In {self.step} with {self.token}, is_async={self.is_async}")
                    failure_event.set()
                    raise
                finally:
                    self.step_start_time = math.inf
                self.step_count += 1

    async def call_method(self, target: Any, name: str, *arguments: Any, fault: str = "", **options: Any) -> Any:
        """Call the method `name` or its asynchronous version, and return its result or error.

        If `fault` is a hang, pass a short timeout. If it is `cancel`, cancel the call and return a `TimeoutError`.
        """
        if _LIMITS_BY_FAULT.get(fault) == "timeout":
            # A short timeout could expire before the code has started to ignore SIGINT.
            options["timeout"] = HANG_TIMEOUT_SECONDS if fault == "hang" else 0.5
        try:
            if not self.is_async:
                outcome = getattr(target, name)(*arguments, **options)
            else:
                # The delay is log-uniform, from 0.1 ms to 100 ms, so that it ends in each phase of a call.
                async with asyncio.timeout(10 ** self.random.uniform(-4, -1) if fault == "cancel" else None):
                    outcome = await getattr(target, f"a{name}")(*arguments, **options)
        except (ToolrunError, TimeoutError) as error:
            outcome = error
        verify_confidentiality(outcome, self.token)
        return outcome

    async def call_shared_method(self, tracker: FaultTracker, *arguments: Any, is_fatal: bool, **options: Any) -> Any:
        """Like `call_method`, but return None if the call failed while another caller's fault stopped the process.

        `is_fatal` says whether this call's fault stops it. A timeout or a cancellation does if the process is blocked.
        """
        is_tracked, finished_count = is_fatal or options["fault"] in ("hang", "cancel"), tracker.finished_count
        with tracker.track_fault() if is_tracked else nullcontext():
            outcome = await self.call_method(*arguments, **options)
        has_overlapped = tracker.started_count - is_tracked > finished_count
        if has_overlapped and isinstance(outcome, ToolrunError) and outcome.state_lost:
            self.collateral_error_count += 1
            return None
        return outcome

    def verify_outcome(self, outcome: Any, is_expected: bool) -> None:
        if not is_expected:
            raise VerificationError(f"Unexpected outcome: {format_outcome(outcome):.3000}")

    def verify_error(self, outcome: Any, fault: str) -> bool:
        """If `fault` must cause an error, verify that `outcome` is that error. Otherwise verify that it is no error.

        Returns whether it is an error.
        """
        if fault in _LIMITS_BY_FAULT:
            is_expected = isinstance(outcome, LimitExceeded) and outcome.limit == _LIMITS_BY_FAULT[fault]
        elif fault in _CRASH_FAULTS:
            is_expected = isinstance(outcome, WorkerCrashed)
        elif fault in ("raise", "cancel"):
            is_expected = isinstance(outcome, ToolError if fault == "raise" else TimeoutError)
        else:
            is_expected = not isinstance(outcome, Exception)
        self.verify_outcome(outcome, is_expected)
        return isinstance(outcome, Exception)


def format_outcome(outcome: Any) -> str:
    """Return a representation that includes all attributes of a result or an error."""
    return f"{outcome!r} {vars(outcome)}" if isinstance(outcome, Exception) else repr(outcome)


def verify_confidentiality(outcome: Any, token: str) -> None:
    """Verify that `outcome` contains neither the value of a secret nor any other token than `token`."""
    text = format_outcome(outcome)
    if SECRET_PREFIX in text:
        raise VerificationError(f"The outcome contains the value of a secret: {text:.3000}")
    if other_tokens := set(_TOKEN_PATTERN.findall(text)) - {token}:
        raise VerificationError(f"The outcome contains the tokens {other_tokens} of other steps: {text:.3000}")
