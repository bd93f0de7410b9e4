"""`LocalSandbox`: the directories of one workspace on this machine, and a pool whose only worker is its interpreter."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import override

from toolrun.errors import InvalidPolicy, LimitExceeded, ToolrunError
from toolrun.execution.binding import ToolBinding
from toolrun.execution.launcher import ExecutorSettings, LaunchOwner, launch_worker
from toolrun.execution.pool_config import PoolConfig
from toolrun.execution.pool_manager import PoolManager
from toolrun.permissions.path_grants import PathGrants
from toolrun.policy import Policy
from toolrun.supervisor.failures import WORKSPACE_STATE_NAMES
from toolrun.supervisor.homes import WorkspaceHomeRequest
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.workspace.changes import ChangeTracker
from toolrun.workspace.commands import CommandHandle, CommandRunner, WorkspacePool, create_command_binding
from toolrun.workspace.files import WorkspaceDirectory
from toolrun.workspace.interfaces import WORKSPACE_CLOSED_MESSAGE, WorkspaceSandbox
from toolrun.workspace.preloading import PreloadingHandle
from toolrun.workspace.protection import FileProtection
from toolrun.workspace.runner import InterpreterRunner
from toolrun.workspace.storage import WorkspaceStorage
from toolrun_runtimes.file_io import delete_tree
from toolrun_runtimes.formatting import format_size
from toolrun_runtimes.inline_code import WorkspaceTool
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME


class LocalSandbox(WorkspaceSandbox):
    """The sandbox of one workspace. The first call starts its worker.

    If `config_directory` is None, stored grants are ignored. If `directory` is None, the working directory is private.

    Attributes:
        is_unassigned: Whether no workspace uses the sandbox yet. Only then may its worker be evicted.
    """

    def __init__(
        self,
        manager: PoolManager,
        storage: WorkspaceStorage,
        settings: ExecutorSettings,
        config_directory: str | None,
        binding: ToolBinding,
        directory: str | None,
    ) -> None:
        if directory is not None and not os.path.isdir(directory):
            raise InvalidPolicy(f"`directory` must be an existing directory, and {directory} is not one.")
        self._protection: FileProtection | None = None
        if directory is not None:
            # The worker is granted the resolved path, so only this check sees a symlink that code could have created.
            grants = PathGrants(_add_write_grant(binding.policy, directory), settings.cwd)
            grants.remove_unused_placeholders()
            if binding.policy.isolate:
                self._protection = FileProtection(
                    binding.policy, settings.cwd, WorkspaceDirectory(os.path.realpath(directory)), grants
                )
        self.is_unassigned = False
        self._last_worker: WorkerHandle | None = None
        self._storage, self._settings, self._config_directory = storage, settings, config_directory
        self._binding = binding
        self._owner_pid = os.getpid()
        self._is_closed = False
        self._has_private_directory = directory is None
        self._private_directory = storage.create_directory()
        self._directory = WorkspaceDirectory(os.path.realpath(directory or f"{self._private_directory}/files"))
        self._change_tracker = ChangeTracker(self._directory)
        config = PoolConfig(
            1, False, 1, WORKSPACE_STATE_NAMES, None, self._get_state_users, binding.tool_group.release_snapshot
        )
        self.pool = manager.registry.get_or_create_pool(
            self, lambda: WorkspacePool(manager, self._start_worker, config)
        )
        self.runner = InterpreterRunner(binding, self.pool, self._change_tracker)
        self.handle: PreloadingHandle = PreloadingHandle(binding, self.pool, self.runner, self._directory.path)
        self.command_runner = CommandRunner(create_command_binding(binding.policy), self.pool, manager.listener)
        self.command_handle = CommandHandle(self.command_runner, self.handle)

    def prestart_worker(self, imports: tuple[str, ...]) -> None:
        """Start the interpreter, with `imports` done if they can run in advance."""
        self.is_unassigned, self.handle.preloaded_imports = True, imports
        # This scans and watches the directory, which the first call would otherwise have to do.
        with suppress(OSError):
            self._change_tracker.start_call()
        try:
            self.pool.prestart_worker(self._binding.tool_name)
        except ToolrunError:
            if not imports:
                raise
            self.prestart_worker(())

    @override
    def read_file(self, path: str) -> bytes:
        self._require_open()
        if self._protection:
            self._protection.require_access("read", [path])
        return self._directory.read_file(path, int(self._binding.policy.output))

    @override
    def write_files(self, contents: dict[str, bytes]) -> None:
        self._require_open()
        if self._protection:
            self._protection.require_access("write", contents)
        total_bytes, max_bytes = sum(map(len, contents.values())), int(self._binding.policy.disk)
        # Emptying a file must succeed in a workspace that is already over the limit.
        if self._has_private_directory and total_bytes:
            total_bytes += self._measure_size_without(contents)
        if total_bytes > max_bytes:
            raise LimitExceeded(
                f"Cannot write the files: the workspace would hold {format_size(total_bytes)}, and the limit is "
                f"{format_size(max_bytes)}. Raise it with `Policy(disk=...)`.",
                limit="disk",
            )
        for path, data in contents.items():
            self._directory.write_file(path, data)

    @override
    def list_files(self, path: str) -> list[str]:
        self._require_open()
        if not self._protection:
            return self._directory.list_files(path)
        self._protection.require_access("list", [path])
        return self._protection.remove_denied_paths(self._directory.list_files(path))

    @override
    def restart_interpreter(self) -> None:
        self._require_open()
        self.pool.stop_workers()

    @override
    def close(self) -> None:
        if self._is_closed or self._owner_pid != os.getpid():
            return
        self._is_closed = True
        self.pool.stop_workers()
        self.pool.registry.drain_pools({self.pool})
        self._wait_for_last_worker()
        self._change_tracker.close()
        delete_tree(Path(self._private_directory))

    def _measure_size_without(self, paths: Iterable[str]) -> int:
        """Return the size of the private directories, without the files that writes to `paths` would replace."""
        statuses = filter(
            None, (self._directory.get_file_status(self._directory.normalize_path(path)) for path in paths)
        )
        replaced_bytes = sum(status.st_blocks * 512 for status in statuses)
        return WorkspaceDirectory(self._private_directory).measure_size() - replaced_bytes

    def _get_state_users(self) -> frozenset[str]:
        return frozenset(() if self.is_unassigned else [self._binding.tool_name, COMMAND_TOOL_NAME])

    def _require_open(self) -> None:
        self.pool.registry.require_open(self._binding.name)
        if self._is_closed:
            raise ToolrunError(WORKSPACE_CLOSED_MESSAGE)
        if self._owner_pid != os.getpid():
            raise ToolrunError("This workspace belongs to the parent process. Create a new one after a fork.")

    def _wait_for_last_worker(self) -> None:
        """The pool does not wait for a worker that was killed."""
        if self._last_worker:
            self._last_worker.request_shutdown()
            self._last_worker.wait_for_exit()

    def _start_worker(self, tool_name: str, owner: LaunchOwner) -> WorkerHandle:
        self._require_open()
        if self._last_worker:
            self._wait_for_last_worker()
            # No worker starts while its disk usage cannot be measured, and the caller cannot repair that.
            WorkspaceDirectory(self._private_directory).restore_directory_access()
        policy, tool_group = self._binding.policy, self._binding.tool_group
        if self.is_unassigned:
            tool_group = WorkspaceTool(self.handle.preloaded_imports)
        if not self._has_private_directory:
            policy = _add_write_grant(policy, self._directory.path)
        home_request = WorkspaceHomeRequest(self._private_directory, self._directory.path)
        self._last_worker = worker = launch_worker(
            self._settings, self._config_directory, tool_group, policy, None, tool_name, owner, home_request
        )
        worker.enable_interruption()
        worker.enable_commands()
        if worker.sandbox_report:
            self._storage.register_reaper(worker.sandbox_report.reaper_pid)
        return worker


def _add_write_grant(policy: Policy, path: str) -> Policy:
    return replace(policy, write=(*policy.get_paths("write"), path))
