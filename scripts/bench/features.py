"""Times every feature through every interface that offers it, to find superlinear growth and slow interfaces.

Each cell has the times for size 1, for the usual size and for ten times that. It is bold if the last step multiplies
the time by more than `MAX_GROWTH`. Each interface runs in its own process, so `--only` matches an interface's name.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cluster import create_ray_executor, run_cluster
from interfaces import (
    AsyncInterface,
    CommandLineInterface,
    Configuration,
    Interface,
    McpInterface,
    SyncInterface,
    WorkspaceInterface,
)
from rows import IS_QUICK, is_selected, run_row, run_suite, scale_count, write_report_row
from secret_injection import CLIENT_SOURCE, SECRET_VALUE, build_secret_policy, run_https_server
from timing import format_range

MAX_GROWTH = 15
SAMPLE_SECONDS = 0.1
INTERFACE_NAMES = ("API", "async", "CLI", "MCP", "Workspace", "Ray")
TOOLS_SOURCE = """
def add_one(number: int) -> int:
    return number + 1

def count_records(records: list[dict]) -> int:
    return len(records)

def build_records(count: int):
    return [{"id": index, "name": f"name {index}", "score": index / 7} for index in range(count)]

def build_byte_items(count: int):
    return [b"item %d" % index for index in range(count)]

def build_bytes(count: int):
    return [bytes(10**4)] * count

def build_nested_values(count: int, depth: int):
    value = "leaf"
    for level in range(depth):
        value = {"inner": value} if level % 2 else [value]
    return [value] * count

def generate_numbers(count: int):
    yield from range(count)
"""
FRAME_TOOL_SOURCE = """
import pandas

def build_frame(count: int):
    return pandas.DataFrame({"id": range(count), "name": "word", "score": 0.5, "day": pandas.Timestamp("2030-01-01")})
"""
SERVER_SOURCE = """
from mcp.server import MCPServer
server = MCPServer("peer")

@server.tool()
async def build_records(count: int) -> dict[str, object]:
    return {"records": [{"id": index, "name": f"name {index}", "score": index / 7} for index in range(count)]}

server.run()
"""


class Feature(NamedTuple):
    """One row of the table.

    Attributes:
        title: The row's name, with a field for the usual size.
        usual_size: The size of the input or the result.
        method: The method of an interface that offers the feature.
        run_at_size: Takes that method and a size, and returns the size that it finds in the result.
        configuration: The name of the executor's configuration.
    """

    title: str
    usual_size: int
    method: str
    run_at_size: Callable[[Any, int], int]
    configuration: str = "default"


def build_result_feature(title: str, usual_size: int, tool: str, configuration: str = "default") -> Feature:
    """Return the feature in which `tool` returns a list with one item for each unit of size."""
    return Feature(title, usual_size, "call_tool", lambda call, size: len(call(tool, {"count": size})), configuration)


def measure_depth(value: Any) -> int:
    """Return the number of lists and dicts around the leaf of `value`."""
    if isinstance(value, str):
        return 0
    return 1 + measure_depth(value["inner"] if isinstance(value, dict) else value[0])


def run_statements(run_code: Callable[[str], int], count: int) -> int:
    """Run `count` statements. A timestamp makes the source unique, so that no cache of compiled code applies."""
    return run_code(f"total = {time.monotonic_ns()} * 0\n" + "total += 1\n" * count + "total")


def run_call_loop(function: str, run_code: Callable[[str], int], count: int) -> int:
    """Run code that calls `function` `count` times."""
    return run_code(f"total = 0\nfor _ in range({count}):\n    total = {function}(total)\ntotal")


def list_features(port: int) -> list[Feature]:
    """Return the features. The HTTPS server listens on `port`."""
    record = {"id": 1, "name": "name", "score": 0.5}
    return [
        Feature("A tool with {:,} records as its argument", 2000, "call_tool",
                lambda call, size: call("count_records", {"records": [record] * size})),
        build_result_feature("A result of {:,} records", 2000, "build_records"),
        build_result_feature("A result of {:,} small `bytes`", 2000, "build_byte_items"),
        build_result_feature("A result of {:,} `bytes` of 10 kB", 50, "build_bytes"),
        build_result_feature("A data frame of {:,} rows", 2000, "build_frame", "pandas"),
        Feature("A result of 100 values, {} levels deep", 15, "call_tool",
                lambda call, size: measure_depth(call("build_nested_values", {"count": 100, "depth": size})[0])),
        Feature("`map` or concurrent calls, {:,} items", 200, "map_tool", lambda map_tool, size: map_tool(size)),
        Feature("A stream of {:,} items", 100, "read_stream", lambda read_stream, size: read_stream(size)),
        Feature("`run_code` of {:,} lines", 100, "run_code", run_statements),
        Feature("Code of {:,} lines in a workspace", 100, "run_workspace_code", run_statements),
        Feature("A workspace's file of {:,} bytes, in and out", 10**6, "transfer_file",
                lambda transfer_file, size: transfer_file(size)),
        Feature("{:,} nested calls of a tool", 50, "run_nested_code", partial(run_call_loop, "add_one")),
        Feature("{:,} calls of a host function", 50, "run_host_function_code",
                partial(run_call_loop, "increment_number")),
        Feature("A command that prints {:,} lines", 50_000, "run_command", lambda run, size: run(["seq", str(size)])),
        Feature("An MCP server's result of {:,} records", 1000, "call_tool",
                lambda call, size: len(call("peer__build_records", {"count": size})["records"]), "mcp"),
        Feature("A download of {:,} bytes with a secret", 10**6, "call_tool",
                lambda call, size: call("send_requests", {"port": port, "download_bytes": size}), "secret"),
    ]  # fmt: skip


def write_configurations(port: int) -> dict[str, Configuration]:
    """Write the files of each configuration, and return the configurations by name."""
    servers = {"peer": {"command": sys.executable, "args": ["-c", SERVER_SOURCE]}}
    Path("servers.json").write_text(json.dumps({"mcpServers": servers}))
    for name, source in (("tools", TOOLS_SOURCE), ("frames", FRAME_TOOL_SOURCE), ("client", CLIENT_SOURCE)):
        Path(f"{name}.py").write_text(source)
    os.environ["API_KEY"] = SECRET_VALUE
    return {
        "default": Configuration({}, []),
        "pandas": Configuration(
            {"tools": "frames.py", "venv": sys.prefix}, ["--tools=frames.py", "--venv", sys.prefix]
        ),
        "mcp": Configuration({"mcp_servers": servers}, ["--mcp-config=servers.json"]),
        "secret": Configuration(
            {"tools": "client.py", "policy": build_secret_policy(port)},
            ["--tools=client.py", f"--allow-secret=API_KEY@localhost:{port}"],
        ),
    }


def measure_cell(feature: Feature, method: Callable) -> str:
    """Return the median times of `feature` at its three sizes, after one run as a warm-up."""
    medians = []
    usual_size = scale_count(feature.usual_size)
    if not IS_QUICK:
        feature.run_at_size(method, usual_size)
    for size in (usual_size,) if IS_QUICK else (1, usual_size, 10 * usual_size):
        samples: list[float] = []
        # Three samples let the median discard one that starts a worker, unless they would take too long.
        while not samples or (not IS_QUICK and sum(samples) < (SAMPLE_SECONDS if len(samples) > 2 else 0.4)):
            start_time = time.perf_counter()
            actual_size = feature.run_at_size(method, size)
            samples.append(time.perf_counter() - start_time)
            if actual_size != size:
                raise AssertionError(f"expected size {size}, got {actual_size}")
        medians.append(statistics.median(samples))
    cell = "; ".join(format_range([median]) for median in medians)
    return f"**{cell}**" if not IS_QUICK and medians[2] > MAX_GROWTH * medians[1] else cell


def measure_interface(
    name: str, create_interface: Callable[..., Interface], features: Iterable[Feature], configurations: dict
) -> None:
    """Write the cell of each feature to a file as soon as it is measured. Fail at the end if any feature failed."""
    errors = []
    with ExitStack() as stack:
        interfaces = {key: create_interface(stack, configuration) for key, configuration in configurations.items()}
        for index, feature in enumerate(features):
            if not (method := getattr(interfaces[feature.configuration], feature.method, None)):
                continue
            try:
                cell = measure_cell(feature, method)
            except Exception as error:
                errors.append(error)
                cell = "**failed**"
            print(f"  {feature.title.format(feature.usual_size)}: {cell}", flush=True)
            Path(f"cells/{name}-{index}").write_text(cell)
    if errors:
        raise ExceptionGroup(f"features failed through {name}", errors)


def main() -> None:
    """Measure each interface, and then report one row for each feature."""
    Path("cells").mkdir()
    with run_https_server() as port:
        features, configurations = list_features(port), write_configurations(port)

        def run_interface(name: str, create_interface: Callable[..., Interface]) -> None:
            run_row(name, partial(measure_interface, name, create_interface, features, configurations), 150)

        local_interfaces = SyncInterface, AsyncInterface, CommandLineInterface, McpInterface, WorkspaceInterface
        for name, interface in zip(INTERFACE_NAMES, local_interfaces, strict=False):
            run_interface(name, interface)
        if is_selected("Ray"):
            with run_cluster(1) as address:
                run_interface("Ray", partial(SyncInterface, create_executor=partial(create_ray_executor, address)))
    for index, feature in enumerate(features):
        paths = (Path(f"cells/{name}-{index}") for name in INTERFACE_NAMES)
        write_report_row(
            feature.title.format(feature.usual_size), *(path.read_text() if path.exists() else "" for path in paths)
        )


if __name__ == "__main__":
    run_suite(main, ("Feature", *INTERFACE_NAMES))
