"""Runs tools on a Ray cluster. Ray transports the requests, and each node runs its own sandboxed workers.

    driver    executor       `RayExecutor`
              backend        `RayBackend`: the `ExecutionBackend`
              tool_handle    `RemoteToolHandle`: calls, batches and streams as requests to a node
              scheduler      `NodeScheduler`: the `ToolPool`, which selects a node and handles its loss
              workspaces     `RemoteSandboxProvider`: each workspace as a pool with one replica
              placement      the queue and the node that the parts of a split tool group share
              cluster        node membership, with one actor for each node
              connection     `ray.init`
              event_loop     the event loop that sends all requests
    both      code_bundle    transfers a tool's code
              nested_relay   passes the calls that code makes to the driver
              live_relay     passes the output and progress of calls to the driver
    node      node_actor     exposes local worker pools as actor methods

Ray unpickles everything that it transports. So only toolrun's own types are sent, and values of built-in types that a
host process has validated.
"""

from importlib.util import find_spec

if find_spec("ray") is None:
    raise ModuleNotFoundError(
        "Running on a cluster needs Ray. Install toolrun with its `ray` extra, on Python 3.14.",
        name="ray",
    )

from toolrun.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
