"""Connects to a running Ray cluster, without exposing the working directory or the command line to it.

This is the only module that uses Ray's private names.
"""

import logging
import os
import socket
import threading
from typing import Any, override
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, utils, worker
from ray.job_config import JobConfig

from toolrun.errors import SetupError
from toolrun_runtimes.formatting import log_info

_CONNECT_TIMEOUT_SECONDS = 3
_connect_lock = threading.Lock()


def connect_to_cluster(address: str | None) -> None:
    """Connect, or check that the existing connection is to `address`. A process has one connection until it exits."""
    with _connect_lock:
        if ray.is_initialized():
            _require_same_cluster(address)
            return
        address = address or os.environ.get("RAY_ADDRESS") or "auto"
        if address != "auto":
            _probe_address(address)
        # Under `uv run`, Ray would upload the working directory and build its project on each node.
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        # Ray would publish the command line, including any secret in it, in its job table.
        utils.get_entrypoint_name = lambda: "toolrun"
        # Ray would print cluster events to stdout, where the CLI writes JSON. It has no setting to disable that.
        worker.print_to_stdstream = _log_cluster_event
        try:
            ray.init(address, job_config=_JobConfigWithoutSysPath(), log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise SetupError(f"Cannot join the Ray cluster at {address}: {error}") from None


class _JobConfigWithoutSysPath(JobConfig):
    @override
    def _serialize(self) -> str:
        # Ray has just added the working directory and the script's directory to the import path of actors. They may
        # contain untrusted code.
        self._py_driver_sys_path.clear()
        return super()._serialize()


def _log_cluster_event(data: Any, ignore_prefix: bool) -> None:
    log_info("Ray: " + "\n".join(data["lines"]))


def _require_same_cluster(address: str | None) -> None:
    joined_address = ray.get_runtime_context().gcs_address
    if not address or address in ("auto", joined_address):
        return
    if _probe_address(address) != _probe_address(joined_address):
        raise SetupError(f"Cannot use {address}: this process has joined the Ray cluster at {joined_address}.")


def _probe_address(address: str) -> object:
    """Return the socket address that accepts a connection to `address`. Ray itself would retry for minutes."""
    try:
        url = urlsplit(f"//{address}")
        if not url.hostname or not url.port or url.path:
            raise ValueError
        with socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS) as connection:
            return connection.getpeername()
    except ValueError:
        raise SetupError(
            f"{address!r} is not the address of a Ray cluster. "
            "Pass the HOST:PORT of its head node, or `auto` on one of the cluster's machines."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot connect to a Ray cluster at {address}: {error.strerror or error}. "
            "Check the address, or start a cluster with `ray start --head`."
        ) from None
