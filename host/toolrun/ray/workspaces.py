"""Workspaces on a cluster. Each is a `LocalSandbox` on one node, which the driver uses as a pool with one replica."""

import dataclasses
from collections.abc import Coroutine
from typing import Any, override

from msgspec.structs import replace

from toolrun.errors import ToolrunError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.launcher import ExecutorSettings
from toolrun.policy import Policy
from toolrun.ray import event_loop
from toolrun.ray.backend import RayBackend
from toolrun.ray.nested_relay import DriverRelay
from toolrun.ray.node_actor import RemotePoolConfig
from toolrun.ray.tool_handle import RemoteToolHandle
from toolrun.supervisor.protocol import PendingCall
from toolrun.workspace.commands import create_command_binding
from toolrun.workspace.interfaces import WORKSPACE_CLOSED_MESSAGE, SandboxProvider, WorkspaceSandbox
from toolrun_runtimes.inline_code import WorkspaceTool
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.messages import Request

# What is lost with a node.
_STATE_NAMES = ("the variables and the private files of the workspace",)


class RemoteSandboxProvider(SandboxProvider):
    """Creates the sandboxes of a `RayExecutor`."""

    def __init__(self, backend: RayBackend, settings: ExecutorSettings) -> None:
        self._backend = backend
        self._settings = settings

    @override
    def create_sandbox(self, policy: Policy, directory: str | None) -> WorkspaceSandbox:
        self._backend.registry.require_open(CODE_TOOL_NAME)
        return _RemoteSandbox(self._backend, self._settings, policy, directory)


class _RemoteCommandHandle(RemoteToolHandle):
    """A command does not wait in the driver for the call that occupies the interpreter."""

    @override
    def _prepare_request(
        self, request_type: type[Request], value: object, timeout: float | None, relay: DriverRelay | None = None
    ) -> Coroutine[Any, Any, PendingCall]:
        payload, timeout_seconds = self.binding.encode_payload(value), self.binding.resolve_timeout(timeout)
        return self.pool.send_unqueued_request(self.binding, "run_request", request_type, payload, timeout_seconds)


class _RemoteSandbox(WorkspaceSandbox):
    """The first request selects the node."""

    def __init__(self, backend: RayBackend, settings: ExecutorSettings, policy: Policy, directory: str | None) -> None:
        tool = WorkspaceTool()
        self._binding = binding = ToolBinding(CODE_TOOL_NAME, tool, tool, dataclasses.replace(policy, workers=1))
        self._registry = backend.registry
        self._directory = directory
        self._is_closed = False
        self._scheduler = backend.registry.get_or_create_pool(
            self, lambda: backend.create_pool(binding, settings, None, _STATE_NAMES, self._convert_config)
        )
        self.handle = backend.create_handle(binding, self._scheduler)
        self.command_handle = _RemoteCommandHandle(create_command_binding(binding.policy), self._scheduler)

    @override
    def read_file(self, path: str) -> bytes:
        return bytes(self._call_method("read_file", path))

    @override
    def write_files(self, contents: dict[str, bytes]) -> None:
        self._call_method("write_files", contents)

    @override
    def list_files(self, path: str) -> list[str]:
        return list(self._call_method("list_files", path))

    @override
    def restart_interpreter(self) -> None:
        self._call_method("restart_interpreter")

    @override
    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed and not self._registry.is_closed and event_loop.is_loop_running():
            self._scheduler.stop_workers()
            self._registry.drain_pools({self._scheduler})

    def _convert_config(self, config: RemotePoolConfig) -> RemotePoolConfig:
        """A call that was queued at `close` must not create another sandbox."""
        if self._is_closed:
            raise ToolrunError(WORKSPACE_CLOSED_MESSAGE)
        return replace(config, is_workspace=True, workspace_directory=self._directory)

    def _call_method(self, method_name: str, *arguments: object) -> Any:
        self._registry.require_open(CODE_TOOL_NAME)
        request = self._scheduler.send_unqueued_request(self._binding, "call_sandbox_method", method_name, *arguments)
        return event_loop.run_coroutine(request)
