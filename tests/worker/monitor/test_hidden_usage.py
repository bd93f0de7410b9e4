"""Memory and disk space that /proc does not attribute to a process, on each kernel profile."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from run_with_kernel_profile import build_command_prefix

MIB = 2**20
# Runs each workload, and prints the exceeded limit, the type of the tool's error or null for each.
HOST_SCRIPT = """
import json, sys, toolrun
outcomes = {}
policy = toolrun.Policy(memory="64MiB", disk="16MiB", **json.loads(sys.argv[2]))
with toolrun.Executor("tools.py", policy=policy) as executor:
    for name, size in json.loads(sys.argv[1]).items():
        try:
            sleep_seconds = 10 if name.startswith("hold_") else 0
            outcomes[name] = executor.run("run_workload", {"name": name, "size": size, "sleep_seconds": sleep_seconds})
        except toolrun.LimitExceeded as error:
            outcomes[name] = error.limit
        except toolrun.ToolrunError as error:
            outcomes[name] = type(error).__name__
print(json.dumps(outcomes))
"""
MEMORY_WORKLOADS = [
    "hold_discarded_pages",
    "hold_partly_unmapped_pages",
    "hold_unix_buffers",
    "hold_buffers_of_closed_senders",
    "hold_pipe_buffers",
    "hold_sockets_in_flight",
    "hold_nested_sockets_in_flight",
]
DISK_WORKLOADS = ["hold_mapped_deleted_files", "hold_deleted_files_in_flight"]
PROFILES = ["", "no-namespaces", "no-landlock"]


@pytest.fixture
def run_workloads(write_file):
    """`run_workloads(profile, sizes_by_name, **policy)` returns the outcome of each workload."""
    write_file("tools.py", Path(__file__).with_name("hidden_usage_tools.py").read_text())

    def run_host(profile, sizes_by_name, **policy):
        argv = [sys.executable, "-c", HOST_SCRIPT, json.dumps(sizes_by_name), json.dumps(policy)]
        return json.loads(subprocess.check_output([*build_command_prefix(*profile.split()), *argv]))

    return run_host


@pytest.mark.parametrize("profile", PROFILES)
def test_hidden_usage_exceeds_limit(run_workloads, profile):
    expected_limits = dict.fromkeys(MEMORY_WORKLOADS, "memory") | dict.fromkeys(DISK_WORKLOADS, "disk")
    sizes_by_name = dict.fromkeys(expected_limits, 96 * MIB)
    assert run_workloads(profile, sizes_by_name) == expected_limits


@pytest.mark.parametrize("has_network_grant", [False, True])
def test_unaccepted_tcp_connections_exceed_memory_limit(run_workloads, has_network_grant):
    outcomes = run_workloads("", {"hold_unaccepted_connections": 96 * MIB}, network=has_network_grant)
    assert outcomes == {"hold_unaccepted_connections": "memory"}


@pytest.mark.parametrize("profile", PROFILES)
def test_released_and_idle_resources_are_not_charged(run_workloads, profile):
    sizes_by_name = {
        "use_processes_and_sqlite": 100,
        "reuse_mappings_in_threads": 8 * MIB,
        "reuse_memory": 32 * MIB,
        "reuse_disk": 6 * MIB,
        "use_many_connections": 200,
    }
    assert run_workloads(profile, sizes_by_name) == dict.fromkeys(sizes_by_name)


@pytest.mark.parametrize("profile", PROFILES)
def test_zero_device_cannot_be_mapped_as_shared_memory(run_workloads, profile):
    assert run_workloads(profile, {"map_zero_device": MIB})["map_zero_device"] in ("ToolError", "PermissionDenied")


def test_zero_device_can_be_mapped_without_the_sandbox(run_workloads):
    assert run_workloads("", {"map_zero_device": MIB}, isolate=False) == {"map_zero_device": None}


def test_landlock_rules_cannot_be_created_to_hold_deleted_files(run_workloads):
    assert run_workloads("", {"query_landlock_version": 0}) == {"query_landlock_version": "ToolError"}
