"""`RayBackend`: the `ExecutionBackend` whose pools are scheduled on the nodes of a cluster."""

import asyncio
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, override

import ray
from msgspec.structs import replace

from toolrun.errors import InvalidArguments, InvalidPolicy
from toolrun.execution.backend import ExecutionBackend, open_backends
from toolrun.execution.binding import ToolBinding
from toolrun.execution.launcher import ExecutorSettings, build_home_request, build_setup_error
from toolrun.execution.pool_config import build_pool_config
from toolrun.execution.pool_registry import PoolRegistry
from toolrun.permissions.credentials import resolve_secret_values
from toolrun.permissions.protected_paths import find_denied_paths
from toolrun.policy import Policy, inherit_denied_paths
from toolrun.ray import event_loop
from toolrun.ray.cluster import Cluster
from toolrun.ray.code_bundle import pack_bundle
from toolrun.ray.node_actor import RemotePoolConfig
from toolrun.ray.placement import Placement
from toolrun.ray.scheduler import NodeScheduler
from toolrun.ray.tool_handle import RemoteToolHandle
from toolrun.supervisor.live_output import CallListener
from toolrun_runtimes.base import ExportedCode
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.errors import SerializationError
from toolrun_worker.paths import is_under_any
from toolrun_worker.serialization import encode_value

_MAINTENANCE_INTERVAL_SECONDS = 1.0


class RayBackend(ExecutionBackend[NodeScheduler]):
    """The pools and the `Cluster` of one `RayExecutor`."""

    def __init__(self, max_workers_per_node: int, listener: CallListener | None) -> None:
        self.registry = PoolRegistry()
        self.cluster = Cluster(max_workers_per_node, listener)
        self._shared_placements: dict[str, Placement] = {}
        # The watchdog runs maintenance only while this process has local workers.
        self._maintenance_future = event_loop.submit_coroutine(self._run_maintenance_loop())
        open_backends.add(self)

    @override
    def create_pool(
        self,
        binding: ToolBinding,
        settings: ExecutorSettings,
        parameters: Mapping[str, Any] | None,
        state_names: tuple[str, ...],
        convert_config: Callable[[RemotePoolConfig], RemotePoolConfig] = lambda config: config,
    ) -> NodeScheduler:
        tool_name = binding.tool_name
        node_policy = _build_node_policy(tool_name, inherit_denied_paths(binding.policy, settings.policy))
        node_settings = replace(settings, policy=node_policy, policies={})
        pool_config = build_pool_config(binding, state_names)
        home_request = build_home_request(settings, binding.tool_group, binding.policy)
        # The same path on another driver is a different tool.
        locations = tuple(f"{os.uname().nodename}:{os.getuid()}:{location}" for location in home_request.locations)
        home_request = replace(home_request, locations=locations)
        config_lock = threading.Lock()
        config: RemotePoolConfig | None = None

        def get_pool_config() -> RemotePoolConfig:
            """Pack the code once, on first use, so that every node runs the same version."""
            nonlocal config
            with config_lock:
                if config is None:
                    try:
                        bundle, packed_files = pack_bundle(binding.tool_group)
                        _reject_denied_code(bundle.code, node_policy, settings.cwd)
                        files_ref = ray.put(packed_files)
                        # The tool group cannot be pickled.
                        get_state_users = partial(frozenset[str], pool_config.get_state_users())
                        node_pool_config = replace(
                            pool_config, get_state_users=get_state_users, release_snapshot=lambda: None
                        )
                        config = RemotePoolConfig(
                            bundle, files_ref, node_settings, encode_value(parameters), node_pool_config, home_request
                        )
                    except (SetupFailure, OSError) as error:
                        raise build_setup_error(tool_name, error) from None
                    except SerializationError as error:
                        message = f"Invalid parameters for `{tool_name}`: {error}"
                        raise InvalidArguments(message, tool=tool_name) from None
                return convert_config(config)

        placement = Placement()
        if pool_config.split_key is not None:
            placement = self._shared_placements.setdefault(pool_config.split_key, placement)
        return NodeScheduler(self.cluster, get_pool_config, pool_config, placement)

    @override
    def create_handle(self, binding: ToolBinding, pool: NodeScheduler) -> RemoteToolHandle:
        return RemoteToolHandle(binding, pool)

    @override
    def run_maintenance(self, now: float) -> None:
        if self.registry.is_executor_collected:
            self.close(wait=False)
        else:
            self.registry.remove_drained_pools()

    @override
    def close(self, wait: bool = True) -> None:
        was_closed, self.registry.is_closed = self.registry.is_closed, True
        # A forked child has no event loop, and the actors belong to its parent.
        if not was_closed and event_loop.is_loop_running():
            self._maintenance_future.cancel()
            self.cluster.close(wait)
        self.registry.pools = {}
        open_backends.discard(self)

    @override
    def reset_after_fork(self) -> None:
        self.registry.reset_after_fork()

    async def _run_maintenance_loop(self) -> None:
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)
            self.run_maintenance(monotonic())


def _reject_denied_code(code: ExportedCode, policy: Policy, cwd: str) -> None:
    """The node runs a copy of `code`, which its own check of `deny` would not recognize."""
    code_paths = [*code.file_paths, *code.directory_paths]
    for denied_path in filter(os.path.lexists, find_denied_paths(policy, cwd, code_paths)):
        if is_under_any(denied_path, code_paths) or any(is_under_any(path, [denied_path]) for path in code_paths):
            raise InvalidPolicy(f"Cannot deny {denied_path}: it overlaps the tool's code, which is sent to the node.")


def _build_node_policy(tool_name: str, policy: Policy) -> Policy:
    """Return `policy` with the driver's value for each granted environment variable and each secret.

    A variable that is not set on the driver is removed, so that the tool does not receive the node's value.
    """
    if not policy.isolate or policy.network is True:
        grant = "unrestricted network access" if policy.isolate else "`isolate=False`"
        raise InvalidPolicy(
            f"`{tool_name}` cannot have {grant} on a cluster: it could connect to Ray's ports, and so run any code "
            'on any node. Keep the sandbox, and list the hosts that it needs. "*" matches every public host.',
            tool=tool_name,
        )
    granted_env = {"TZ": None, **policy.get_env_variables()}
    env = {name: os.environ.get(name) if value is None else value for name, value in granted_env.items()}
    secrets = {
        name: dataclasses.replace(policy.secrets[name], value=value)
        for name, value in resolve_secret_values(policy, tool_name).items()
    }
    env = {name: value for name, value in env.items() if value is not None}
    return dataclasses.replace(policy, env=env, secrets=secrets)
