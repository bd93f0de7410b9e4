"""`LocalSandboxProvider`: creates the sandboxes of one executor on this machine, and prestarts the next one.

A *prestarted* sandbox has run no code except the leading imports of recent calls. It serves at most one workspace.
"""

import os
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import override

from toolrun.errors import SetupError, ToolrunError
from toolrun.execution.background import run_in_background
from toolrun.execution.binding import ToolBinding
from toolrun.execution.group_selection import GroupSelector
from toolrun.execution.launcher import ExecutorSettings
from toolrun.execution.pool_manager import PoolManager
from toolrun.policy import Policy
from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.workspace.interfaces import SandboxProvider
from toolrun.workspace.sandbox import LocalSandbox
from toolrun.workspace.storage import WorkspaceStorage
from toolrun_runtimes.inline_code import WorkspaceTool
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME


class LocalSandboxProvider(SandboxProvider):
    """The sandboxes whose workers belong to `manager`. Closing `manager` deletes their directories.

    If `config_directory` is None, stored grants are ignored.
    """

    def __init__(self, manager: PoolManager, settings: ExecutorSettings, config_directory: str | None) -> None:
        self._config_directory = config_directory
        self._manager = manager
        self._settings = settings
        self._reset_state()

    @override
    def create_sandbox(self, policy: Policy, directory: str | None) -> LocalSandbox:
        if self._owner_pid != os.getpid():
            self._reset_state()
        self._manager.registry.require_open(CODE_TOOL_NAME)
        if directory is not None:
            return self._create_new_sandbox(policy, directory)
        sandbox = self._acquire_prestarted_sandbox(policy) or self._create_new_sandbox(policy, None)
        # Any earlier, the next sandbox would compete with this one for a CPU core.
        sandbox.runner.after_first_call = partial(self._schedule_prestart, policy)
        return sandbox

    def _reset_state(self) -> None:
        self._owner_pid = os.getpid()
        self._lock = InterruptSafeLock()
        self._storage: WorkspaceStorage | None = None
        self._prestarted: tuple[Hashable, LocalSandbox] | None = None
        self._is_prestarting = False

    def _create_new_sandbox(self, policy: Policy, directory: str | None) -> LocalSandbox:
        manager, tool = self._manager, WorkspaceTool()
        try:
            with self._lock:
                if self._storage is None:
                    self._storage = WorkspaceStorage()
                    manager.close_callbacks.append(self._storage.close)
            binding = ToolBinding(CODE_TOOL_NAME, tool, tool, policy)
            return LocalSandbox(manager, self._storage, self._settings, self._config_directory, binding, directory)
        except OSError as error:
            raise SetupError(f"Could not create the directories of a workspace: {error}.") from None

    def _compute_start_key(self, policy: Policy) -> Hashable:
        """Return the inputs of a worker's start, to detect a revoked grant or a changed environment variable."""
        env_names = ("TZ", *policy.get_env_variables(), *policy.secrets) if policy.isolate else tuple(os.environ)
        store_version = GroupSelector(self._settings, self._config_directory).read_grant_store_version()
        return policy, store_version, tuple((name, os.environ.get(name)) for name in env_names)

    def _acquire_prestarted_sandbox(self, policy: Policy) -> LocalSandbox | None:
        with self._lock:
            prestarted, self._prestarted = self._prestarted, None
        if prestarted is None:
            return None
        key, sandbox = prestarted
        with self._manager.registry.lock:
            sandbox.is_unassigned = False
            worker = next((worker.handle for worker in sandbox.pool.workers), None)
        if worker:
            worker.check_protected_paths()
        is_outdated = worker and worker.grant_monitor and worker.grant_monitor.find_replaced_path()
        if worker and worker.accepts_calls and not is_outdated and key == self._compute_start_key(policy):
            return sandbox
        sandbox.close()
        return None

    def _schedule_prestart(self, policy: Policy) -> None:
        with suppress(RuntimeError):
            run_in_background(partial(self._prestart_sandbox, policy))

    def _prestart_sandbox(self, policy: Policy) -> None:
        with self._lock:
            if self._prestarted or self._is_prestarting or not self._manager.has_capacity:
                return
            self._is_prestarting = True
        sandbox = None
        try:
            with suppress(ToolrunError):
                key = self._compute_start_key(policy)
                sandbox = self._create_new_sandbox(policy, None)
                sandbox.prestart_worker(self._manager.registry.recent_imports)
                self._prestarted, sandbox = (key, sandbox), None
        finally:
            self._is_prestarting = False
            if sandbox:
                sandbox.close()
