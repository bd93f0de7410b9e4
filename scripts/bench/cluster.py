"""Compares `map` on two Ray nodes, which share this machine's cores, with the local executor and with Ray tasks."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from environments import CHECKOUT_DIRECTORY
from rows import IS_QUICK, run_suite, scale_count
from timing import Action, Case, Measured, Peer, Schedule, run_comparison

sys.path.append(str(CHECKOUT_DIRECTORY / "tests"))
from support.loopback_cluster import LoopbackCluster
from toolrun import Executor

TOOLS_SOURCE = """\
import time

def increment(number: int) -> int:
    return number + 1

def increment_10ms(number: int) -> int:
    deadline = time.process_time() + 0.01
    while time.process_time() < deadline:
        pass
    return number + 1
"""
CPU_COUNT = len(os.sched_getaffinity(0))
# The time in which each node starts its actor and its workers.
WARM_UP_SECONDS = 0 if IS_QUICK else 3


@contextmanager
def run_cluster(node_count: int) -> Iterator[str]:
    """Start `node_count` Ray nodes on loopback, and yield the address. Import Ray only after this has configured it."""
    with LoopbackCluster() as cluster:
        for _ in range(node_count):
            cluster.add_node(cpu_count=max(1, CPU_COUNT // node_count))
        yield cluster.address


def create_ray_executor(address: str, **options: Any) -> Executor:
    """Return a `RayExecutor` for the cluster at `address`."""
    from toolrun.ray import RayExecutor

    return RayExecutor(address=address, **options)


def build_case(tool: str, item_count: int) -> Case:
    """Return the case that sums the results of `tool` over `range(item_count)`."""
    item_count = scale_count(item_count)
    return Case(tool, tool, expected=item_count * (item_count + 1) // 2, item_count=item_count)


def sum_map_results(executor: Executor, case: Case) -> int:
    """Run `case` with `map`."""
    return sum(executor.map(case.operation, ({"number": number} for number in range(case.item_count))))


def sum_run_results(executor: Executor, case: Case) -> int:
    """Run `case` with sequential calls."""
    return sum(executor.run(case.operation, {"number": number}) for number in range(case.item_count))


def measure_driver_cpu(run_case: Callable[[Executor, Case], int], executor: Executor, case: Case) -> Measured:
    """Measure the CPU time of all threads of this process for `run_case`."""
    start_cpu_seconds = time.process_time()
    result = run_case(executor, case)
    return Measured(time.process_time() - start_cpu_seconds, result)


@contextmanager
def prepare_case(address: str | None, run_case: Callable[[Executor, Case], object], case: Case) -> Iterator[Action]:
    """Yield an action that runs `case` on the cluster at `address`, or locally if that is None."""
    with create_ray_executor(address) if address else Executor() as executor:
        deadline = time.monotonic() + WARM_UP_SECONDS
        while address and time.monotonic() < deadline:
            run_case(executor, case)
        yield partial(run_case, executor, case)


@contextmanager
def prepare_ray_tasks(case: Case) -> Iterator[Action]:
    """Yield an action that runs an unsandboxed Ray task for each item. toolrun has already joined the cluster."""
    import ray

    task: Any = ray.remote(enable_task_events=False)(lambda number: number + 1)
    yield lambda: sum(ray.get([task.remote(number) for number in range(case.item_count)]))


def main() -> None:
    """Report the suite's rows."""
    Path("tools.py").write_text(TOOLS_SOURCE)
    compare = partial(run_comparison, schedule=Schedule(warm_up_count=1, round_count=2))
    with run_cluster(2) as address:
        ray_map = partial(prepare_case, address, sum_map_results)
        local_map = Peer("The local executor", partial(prepare_case, None, sum_map_results), target=1.11)
        compare("On Ray, `map` of a 10 ms tool", [build_case("increment_10ms", 250 * CPU_COUNT)], ray_map, local_map)
        ray_tasks = Peer("Unsandboxed Ray tasks", prepare_ray_tasks, target=0.5)
        compare("On Ray, `map` of a trivial tool", [build_case("increment", 2000)], ray_map, ray_tasks)
        for label, run_case, item_count in (("`map` item", sum_map_results, 100_000), ("`run`", sum_run_results, 200)):
            factory = partial(prepare_case, address, partial(measure_driver_cpu, run_case))
            title = f"On Ray, the driver's CPU time per {label}"
            compare(title, [build_case("increment", item_count)], factory, reports_cpu_time=False)


if __name__ == "__main__":
    run_suite(main)
