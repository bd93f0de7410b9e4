"""A Ray cluster on this machine that uses only loopback. Run as a script, this file starts one node.

By default, Ray contacts other addresses in three ways:

- It finds its address by connecting a socket to a public DNS server, even when it is given one.
  `RAY_ENV` turns that off, and `ray start` then refuses to add a node, so `Node` is used directly.
- The head's API server queries cloud metadata addresses to detect the provider, even with the dashboard and usage
  statistics off. It is not started.
- A node that has TPUs queries a metadata address for their details. The nodes declare that they have none.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

# Every process, including the driver, needs these variables before it imports Ray.
RAY_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_AUTH_MODE": "disabled",
}
LOOPBACK_ADDRESS = "127.0.0.1"


def restrict_ray_to_loopback():
    os.environ.update(RAY_ENV)
    from ray._private import ray_constants

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray would look for its address on the network"


class LoopbackNode:
    """A node process with a separate cache and separate tool homes. It exits when its stdin closes."""

    def __init__(self, parent_directory, name, head_address, cpu_count, command_prefix):
        self.name, self.directory = name, Path(parent_directory, name)
        self.directory.mkdir()
        node_env = {
            "TOOLRUN_CACHE_DIR": f"{self.directory}/cache",
            "XDG_DATA_HOME": f"{self.directory}/data",
            "XDG_CONFIG_HOME": f"{self.directory}/config",
            "ONLY_ON_NODES": name,
        }
        self.process = subprocess.Popen(
            [*command_prefix, sys.executable, __file__, name, head_address, str(cpu_count), f"{self.directory}/ray"],
            cwd=self.directory,
            env=os.environ | RAY_ENV | node_env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.head_address = self.process.stdout.readline().strip()
        assert self.head_address, f"the node {name} did not start"

    def list_processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def kill(self):
        """Suspend and then kill every process of the node, to simulate a power failure."""
        if self.process.poll() is None:
            processes = self.list_processes()
            for send_signal in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        send_signal(process)
            self.process.communicate()


class LoopbackCluster:
    def __init__(self):
        restrict_ray_to_loopback()
        # The path must be short, because Ray creates Unix sockets in it.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self.nodes = []
        self.address = ""

    def add_node(self, cpu_count=1, command_prefix=()):
        """Start a node under `command_prefix` and return it. The first node is the head."""
        node = LoopbackNode(
            self._temporary_directory.name, f"n{len(self.nodes)}", self.address, cpu_count, command_prefix
        )
        self.nodes.append(node)
        self.address = node.head_address
        return node

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        import ray

        ray.shutdown()
        for node in reversed(self.nodes):
            node.kill()
        self._temporary_directory.cleanup()


def run_node(name, head_address, cpu_count, temp_directory):
    restrict_ray_to_loopback()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    fast_health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    parameters = RayParams(
        gcs_address=head_address or None,
        node_ip_address=LOOPBACK_ADDRESS,
        node_name=name,
        temp_dir=temp_directory,
        num_cpus=int(cpu_count),
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        _system_config=None if head_address else fast_health_checks,
    )
    with mock.patch.object(Node, "start_api_server"):
        node = Node(parameters, head=not head_address)
    print(node.gcs_address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    run_node(*sys.argv[1:])
