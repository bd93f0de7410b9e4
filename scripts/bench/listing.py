"""Compares listing and resolving with PraisonAI's `load_functions_from_package`, which imports every file.

Each sample is a new process.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rows import ENVIRONMENTS_DIRECTORY, run_suite, scale_count
from timing import Case, Measured, Peer, Schedule, create_factory, run_comparison

TOOL_TEMPLATE = '''
{decorator}def tool_{name}(text: str, limit: int = 10) -> dict:
    """Count the words of a text.

    Args:
        text: The input text.
        limit: The maximum word count.
    """
    counts = collections.Counter(text.lower().split())
    return {{"top": counts.most_common(limit), "total": sum(counts.values())}}
'''
# The imports of each file and the decorator of each function. PraisonAI executes both. toolrun only parses them.
FILE_VARIANTS = {
    "with PraisonAI's `@tool`": ("from praisonaiagents import tool\n", "@tool\n"),
    "that import `requests`": ("import requests\n", ""),
    "that import no library": ("", ""),
}
# Prints the metric that its argument names, and the number of tools.
PROGRAM_TEMPLATE = """
import sys, time
start_time = time.perf_counter()
from {module} import ToolResolver
names = {listing}
value = time.perf_counter() - start_time
if sys.argv[1] == "memory":
    value = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
elif sys.argv[1] == "relisting":
    start_time = time.perf_counter()
    {listing}
    value = time.perf_counter() - start_time
elif sys.argv[1] == "resolve":
    import timeit
    resolver = ToolResolver(tools_py_path="tools/file_0.py")
    assert resolver.resolve("tool_0_0")
    value = min(timeit.repeat(lambda: resolver.resolve("tool_0_0"), number=20000, repeat=3)) / 20000
print([value, sum(name.startswith("tool_") for name in names)])
"""
TOOLRUN_PROGRAM = PROGRAM_TEMPLATE.format(module="toolrun", listing="ToolResolver().list_available()")
# PraisonAI's `@tool` logs a warning for each tool. Disable logging, so that this is not measured.
PRAISONAI_PROGRAM = "import logging; logging.disable()" + PROGRAM_TEMPLATE.format(
    module="praisonai.tool_resolver", listing="ToolResolver().load_functions_from_package('tools')"
)


def generate_cases(variant: str, tool_count: int, metric: str) -> Iterator[Case]:
    """Write a project with `tool_count` tools, 10 per file, and yield the case that measures `metric` in it."""
    imports, decorator = FILE_VARIANTS[variant]
    project, file_count = Path("project").resolve(), scale_count(tool_count // 10)
    shutil.rmtree(project, ignore_errors=True)
    (project / "tools").mkdir(parents=True)
    for file_index in range(file_count):
        functions = "\n".join(
            TOOL_TEMPLATE.format(name=f"{file_index}_{index}", decorator=decorator) for index in range(10)
        )
        (project / f"tools/file_{file_index}.py").write_text(f"import collections\n{imports}\n{functions}")
    yield Case(variant, metric, project, expected=file_count * 10)


def measure_listing(python: str, program: str, is_cached: bool, case: Case) -> Measured:
    """Run `program` in the project of `case`. `is_cached` keeps toolrun's scan cache and PraisonAI's bytecode."""
    project = case.arguments
    for directory in () if is_cached else ("tools/__pycache__", ".cache/toolrun"):
        shutil.rmtree(project / directory, ignore_errors=True)
    env = {"PATH": os.defpath, "HOME": str(project), "PRAISONAI_ALLOW_LOCAL_TOOLS": "true"}
    stdout = subprocess.check_output([python, "-c", program, case.operation], cwd=project, env=env)
    return Measured(*json.loads(stdout))


def compare_listing(
    title: str, variant: str, metric: str, tool_count: int = 1000, is_cached: bool = True, target: float | None = None
) -> None:
    """Report the row for `metric`."""
    praisonai = partial(measure_listing, f"{ENVIRONMENTS_DIRECTORY}/praisonai/bin/python", PRAISONAI_PROGRAM, is_cached)
    run_comparison(
        title,
        generate_cases(variant, tool_count, metric),
        create_factory(partial(measure_listing, sys.executable, TOOLRUN_PROGRAM, is_cached)),
        Peer("PraisonAI", create_factory(praisonai), target=target),
        schedule=Schedule(warm_up_count=1, round_count=5 if metric == "listing" and tool_count == 1000 else 2),
        unit="MiB" if metric == "memory" else "s",
        reports_cpu_time=metric == "listing",
    )


def main() -> None:
    """Report the suite's rows."""
    decorated, _, plain = FILE_VARIANTS
    for variant, tool_count in (*((variant, 1000) for variant in FILE_VARIANTS), (plain, 10_000)):
        title = f"First listing of {tool_count:,} tools in files {variant}"
        compare_listing(title, variant, "listing", tool_count, is_cached=False, target=0.5)
    compare_listing("Listing in a later process, with cached scans or bytecode", decorated, "listing")
    compare_listing("Listing again in the same process", decorated, "relisting")
    compare_listing("A cached `resolve`", decorated, "resolve")
    compare_listing("Peak memory of a first listing", decorated, "memory", is_cached=False)


if __name__ == "__main__":
    run_suite(main)
