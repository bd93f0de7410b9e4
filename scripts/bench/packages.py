"""Times calls through `AgentTools` and searches, and measures the memory that a package's download needs."""

import os
import random
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from rows import run_suite, scale_count
from timing import Action, Case, Measured, Peer, Schedule, create_factory, run_comparison
from workloads import prepare_call

import toolrun
from toolrun import AgentTools
from toolrun.discovery.search import ToolIndex
from toolrun.registry import packing, templates
from toolrun_runtimes.packages import PackageTool
from toolrun_runtimes.packages.spec_file import validate_record

TEXT_STATS_PACKAGE = Path(toolrun.__file__).parent / "builtin/text-stats"
PEAK_RSS_GROWTH_PROGRAM = """
import re, sys, toolrun
get_peak_rss = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
with toolrun.Executor(registry_url=sys.argv[1]) as executor:
    executor.run("text-stats", {"text": "warm"})
    baseline_rss = get_peak_rss()
    executor.run("large")
    print(get_peak_rss() - baseline_rss)
"""


class QuietFileHandler(SimpleHTTPRequestHandler):
    """Serves static files without logging requests."""

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serve_registry(package: Path) -> Iterator[str]:
    """Serve a static registry that contains `package` on loopback, and yield its URL."""
    with tempfile.TemporaryDirectory() as site_directory:
        packing.add_to_static_registry(packing.collect_bundle_contents(package), Path(site_directory))
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietFileHandler, directory=site_directory)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()


@contextmanager
def prepare_agent_tools_call(case: Case) -> Iterator[Action]:
    """Yield an action that calls `AgentTools.execute_tool_by_id`."""
    with serve_registry(TEXT_STATS_PACKAGE) as url, AgentTools(url) as tools:
        yield partial(tools.execute_tool_by_id, case.operation, case.arguments)


def generate_text(generator: random.Random, word_count: int) -> str:
    """Return synthetic words whose frequencies follow Zipf's law, as in English."""
    return " ".join(f"word{int(5000 ** generator.random())}" for _ in range(word_count))


@cache
def build_index() -> ToolIndex:
    """Return the search index of 10,000 synthetic tools."""
    generator = random.Random(0)
    records = (
        {"tool_id": f"tool-{index}", "tool_search_description": generate_text(generator, 20)}
        for index in range(scale_count(10_000))
    )
    return ToolIndex(PackageTool(validate_record(record, ""), "external", "", Path) for record in records)


def measure_download_memory(case: Case) -> Measured:
    """Measure the growth of the host's peak RSS while it downloads a 500 MB package."""
    templates.create_package(Path("large"), is_binary=False)
    with open("large/code/data", "wb") as data_file:
        data_file.writelines(os.urandom(10**6) for _ in range(scale_count(500)))
    with serve_registry(Path("large").resolve()) as url, tempfile.TemporaryDirectory() as cache_directory:
        env = os.environ | {"TOOLRUN_CACHE_DIR": cache_directory}
        growth_bytes = int(subprocess.check_output([sys.executable, "-c", PEAK_RSS_GROWTH_PROGRAM, url], env=env))
    return Measured(growth_bytes / 1e6, None)


def main() -> None:
    """Report the suite's rows."""
    expected = {"word_count": 1, "unique_words": 1, "top_words": ["hello"]}
    run_comparison(
        "Warm call through `AgentTools`",
        [Case("text-stats", "text-stats", {"text": "hello"}, expected)],
        prepare_agent_tools_call,
        Peer("Plain `run`", partial(prepare_call, tools=TEXT_STATS_PACKAGE), target=1.1),
    )
    run_comparison(
        "A search of 10,000 tools, after indexing",
        [Case(f"{count} words", generate_text(random.Random(1), count), expected=True) for count in (2, 5, 30)],
        create_factory(lambda case: bool(build_index().search_tools(case.operation))),
        limit=0.01,
    )
    run_comparison(
        "Memory in the host process to download a 500 MB package",
        [Case("random bytes")],
        create_factory(measure_download_memory),
        schedule=Schedule(round_count=1, is_first_use=True),
        unit="MB",
        limit=100,
        reports_cpu_time=False,
    )


if __name__ == "__main__":
    run_suite(main)
