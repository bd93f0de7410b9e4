"""Measures toolrun and its peers in alternation on the same cases, and reports each ratio beside its target."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from cpu_time import HAS_CPU_COUNTER, switch_cpu_counter
from rows import IS_QUICK, ROW_TIMEOUT_SECONDS, run_row, write_report_row

# The time for background work to finish after a round. That work counts toward the round's CPU time.
SETTLE_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    """One workload of a row.

    Attributes:
        name: The label in the progress output.
        operation: What the row's factories run: the name of a tool, source code or an argv.
        arguments: The arguments of `operation`.
        expected: The result that each action must return.
        item_count: How many items one action processes. The reported figures are per item.
    """

    name: str
    operation: Any = None
    arguments: Any = None
    expected: object = None
    item_count: int = 1


class Measured(NamedTuple):
    """The result of an action that measures itself, to exclude its setup or to report something other than time."""

    value: float
    result: object


# The operation to time. It returns its result, or a `Measured`.
Action = Callable[[], object]
# Returns a context manager that sets up toolrun or a peer for a case, and yields the action.
ActionFactory = Callable[[Case], AbstractContextManager[Action]]


class Peer:
    """An alternative to toolrun. If it has several configurations, the fastest one counts for each case.

    Args:
        name: The label in the report.
        factories: One for each configuration.
        target: The maximum ratio of toolrun's figure to the peer's.
    """

    def __init__(self, name: str, *factories: ActionFactory, target: float | None = None) -> None:
        self.name, self.factories, self.target = name, factories, target


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How a row takes its samples. In each round, every action has one turn.

    Attributes:
        warm_up_count: The number of initial rounds whose samples are discarded.
        round_count: The number of measured rounds.
        round_seconds: How long an action is repeated in one round. It runs at least once.
        pause_seconds: The pause before each run of an action.
        is_first_use: Whether each round sets up anew and runs the action once, instead of having a warm-up.
        is_single_core: Whether all processes are restricted to one core.
        timeout_seconds: The time after which the row is killed.
    """

    warm_up_count: int = 2
    round_count: int = 5
    round_seconds: float = 0.08
    pause_seconds: float = 0
    is_first_use: bool = False
    is_single_core: bool = False
    timeout_seconds: int = ROW_TIMEOUT_SECONDS


class Figures(NamedTuple):
    """The median of an action's samples, and its mean CPU time in the last round. Both are per item."""

    median: float
    cpu_seconds: float


@dataclass
class _Samples:
    values: list[float] = field(default_factory=list)
    cpu_seconds: float = 0


def create_factory(run_case: Callable[[Case], object]) -> ActionFactory:
    """Return a factory for an action that needs no setup."""
    return lambda case: nullcontext(partial(run_case, case))


def format_range(values: Iterable[float], unit: str = "s") -> str:
    """Format the minimum and maximum of `values`, which are seconds per megabyte if `unit` is `MB/s`."""
    values = [1 / value for value in values] if unit == "MB/s" else list(values)
    scale = 1.0
    if unit == "s":
        units = (("s", 1), ("ms", 1e3), ("µs", 1e6))
        unit, scale = next((item for item in units if max(values) * item[1] >= 1), ("ns", 1e9))
    bounds = dict.fromkeys(_format_number(bound * scale, unit) for bound in (min(values), max(values)))
    return f"{' to '.join(bounds)}{'' if unit.startswith('%') else ' '}{unit}".strip()


def _format_number(number: float, unit: str) -> str:
    if not unit and number < 10:
        return f"{number:.2f}" if number >= 0.01 else f"{number:.1g}"
    return f"{float(f'{number:.3g}' if number >= 1 else f'{number:.2g}'):,g}"


def run_comparison(
    title: str,
    cases: Iterable[Case],
    toolrun_factory: ActionFactory,
    *peers: Peer,
    schedule: Schedule = Schedule(),
    unit: str = "s",
    limit: float | None = None,
    baseline: ActionFactory | None = None,
    reports_cpu_time: bool = True,
) -> None:
    """Measure toolrun and `peers` on each of `cases`, and report the range over the cases in one line per peer.

    Args:
        title: The name of the row, which `--only` matches.
        cases: The workloads. A generator is evaluated only in the row's process.
        toolrun_factory: Sets up toolrun's action.
        peers: The alternatives. The row fails if one cannot run, after it has reported the others.
        schedule: How the samples are taken.
        unit: `s`, `MB/s` if an item is a megabyte, or the unit of the actions' `Measured` values.
        limit: A target for toolrun's own figure: a minimum for `MB/s`, and otherwise a maximum.
        baseline: An action whose figures are subtracted from all others.
        reports_cpu_time: False if an action measures only a small part of its work, or does not measure time.
    """

    def measure_row() -> None:
        if schedule.is_single_core:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        factories = {"toolrun": [toolrun_factory]} | {peer.name: peer.factories for peer in peers}
        if baseline:
            factories["baseline"] = [baseline]
        figures_by_case = []
        for case in cases:
            figures = measure_case(case, factories, schedule)
            summaries = (f"{name} {format_range([figure.median], unit)}" for name, figure in figures.items())
            print(f"  {case.name}: {'; '.join(summaries)}", flush=True)
            if baseline:
                median, cpu_seconds = figures.pop("baseline")
                figures = {name: Figures(item[0] - median, item[1] - cpu_seconds) for name, item in figures.items()}
            figures_by_case.append(figures)
        complete_peers = [peer for peer in peers if all(peer.name in figures for figures in figures_by_case)]
        _report_comparison(title, figures_by_case, complete_peers, unit, limit, reports_cpu_time)
        if missing_names := [peer.name for peer in peers if peer not in complete_peers]:
            raise RuntimeError(f"peers that could not run: {', '.join(missing_names)}")

    run_row(title, measure_row, schedule.timeout_seconds)


def measure_case(
    case: Case, factories: Mapping[str, Sequence[ActionFactory]], schedule: Schedule
) -> dict[str, Figures]:
    """Return the figures of the fastest of each name's `factories`. Only an error of the first name is raised."""
    samples = {(name, factory): _Samples() for name, alternatives in factories.items() for factory in alternatives}
    warm_up_count = 0 if IS_QUICK or schedule.is_first_use else schedule.warm_up_count
    round_count = 1 if IS_QUICK else schedule.round_count
    actions: dict[tuple[str, ActionFactory], Action] = {}
    with ExitStack() as case_stack:
        for round_index in range(warm_up_count + round_count):
            for key in list(samples):
                name, factory = key
                try:
                    with ExitStack() as round_stack:
                        if schedule.is_first_use or not round_index:
                            stack = round_stack if schedule.is_first_use else case_stack
                            actions[key] = stack.enter_context(factory(case))
                        is_last = round_index == warm_up_count + round_count - 1
                        values, samples[key].cpu_seconds = _run_round(actions[key], case, schedule, is_last)
                        samples[key].values += values if round_index >= warm_up_count else []
                except Exception as error:
                    if name == next(iter(factories)):
                        raise
                    print(f"  {name} failed: {type(error).__name__}: {str(error)[:300]}", flush=True)
                    del samples[key]
    figures: dict[str, Figures] = {}
    for (name, _), item in samples.items():
        candidate = Figures(statistics.median(item.values) / case.item_count, item.cpu_seconds / case.item_count)
        figures[name] = min(figures.get(name, candidate), candidate)
    return figures


def _run_round(action: Action, case: Case, schedule: Schedule, counts_cpu_time: bool) -> tuple[list[float], float]:
    """Repeat `action` for one round, and return its samples and mean CPU time. Both exclude the verification."""
    values = []
    cpu_seconds = -switch_cpu_counter(counts_cpu_time)
    deadline = time.perf_counter() + (0 if IS_QUICK or schedule.is_first_use else schedule.round_seconds)
    while True:
        if schedule.pause_seconds:
            time.sleep(schedule.pause_seconds)
        start_time = time.perf_counter()
        result = action()
        end_time = time.perf_counter()
        value, result = result if isinstance(result, Measured) else (end_time - start_time, result)
        if result != case.expected:
            raise AssertionError(f"unexpected result for {case.name}: {str(result)[:200]}")
        values.append(value)
        del result
        cpu_seconds -= time.perf_counter() - end_time
        if end_time >= deadline:
            break
    time.sleep(SETTLE_SECONDS)
    return values, max(cpu_seconds + switch_cpu_counter(False), 0) / len(values)


def _report_comparison(
    title: str,
    figures_by_case: list[dict[str, Figures]],
    peers: list[Peer],
    unit: str,
    limit: float | None,
    reports_cpu_time: bool,
) -> None:
    def format_medians(name: str) -> str:
        return format_range((figures[name].median for figures in figures_by_case), unit)

    def format_cpu_times(*names: str) -> str:
        if not (reports_cpu_time and HAS_CPU_COUNTER):
            return ""
        texts = (format_range(figures[name].cpu_seconds for figures in figures_by_case) for name in names)
        return "; ".join(texts) + (" per MB" if unit == "MB/s" else "")

    toolrun_cell, limit_cell = format_medians("toolrun"), ""
    if limit:
        maximum = 1 / limit if unit == "MB/s" else limit
        limit_cell = format_range([maximum], unit)
        if any(figures["toolrun"].median > maximum for figures in figures_by_case):
            toolrun_cell = f"**{toolrun_cell}**"
    if not peers:
        write_report_row(title, toolrun_cell, "", "", limit_cell, format_cpu_times("toolrun"))
    for peer in peers:
        ratios = [figures["toolrun"].median / figures[peer.name].median for figures in figures_by_case]
        ratio_cell = format_range(ratios, "")
        if max(ratios) > (peer.target or 1):
            ratio_cell = f"**{ratio_cell}**"
        peer_cell = f"{peer.name} {format_medians(peer.name)}"
        target_cell = f"{peer.target:g}" if peer.target else limit_cell
        cpu_cell = format_cpu_times("toolrun", peer.name)
        write_report_row(title, toolrun_cell, peer_cell, ratio_cell, target_cell, cpu_cell)
        title = toolrun_cell = limit_cell = ""
