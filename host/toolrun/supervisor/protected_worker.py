"""Starts and supervises a worker that has protected paths. Other workers pay for none of this.

The kernel removes a mount when a process outside the sandbox deletes or replaces its mount point, which exposes the
new file. Such a worker is killed instead of shut down, because its threads, child processes and exit handlers could
read that file. It is checked before each request, and in each scan of the watchdog.
"""

import os
import stat
from contextlib import ExitStack
from typing import override

from toolrun.errors import InvalidPolicy, SandboxUnavailable
from toolrun.permissions.denials import AccessiblePaths
from toolrun.permissions.protected_denials import format_git_grant
from toolrun.permissions.protected_paths import ProtectedPaths
from toolrun.policy import Policy
from toolrun.supervisor.platform_support import platform_capabilities
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.transport import WorkerTransport
from toolrun.supervisor.watchdog import watchdog
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import KillCause, KillReason
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.launch import LaunchSpec
from toolrun_worker.paths import RESOLVER_PATHS, SYSTEM_PATHS, is_under_any, resolve_existing_paths
from toolrun_worker.protocol.control import PathProtection, SandboxConfig, SandboxMode
from toolrun_worker.protocol.messages import Request

_workers: set[ProtectedWorkerHandle] = set()


class ProtectionMonitor:
    """Detects that the mounts of one worker no longer cover `paths`. `cleanup` closes its file descriptors."""

    def __init__(self, paths: ProtectedPaths, cleanup: ExitStack) -> None:
        self._paths, self._cleanup = paths, cleanup
        self._states = {path: _read_path_state(path) for path in paths.watched_paths}
        self._git_states = {path: _read_path_state(path) for path in filter(None, [paths.git_path])}
        self._fd_paths: dict[str, str] = {}

    def configure_sandbox(self, config: SandboxConfig, launch_spec: LaunchSpec, mode: SandboxMode) -> None:
        """Set `config.protection`, and start to watch its mount points.

        Raises:
            InvalidPolicy: `deny` covers a path that the worker needs.
            SandboxUnavailable: A mount is necessary, and `mode` has no namespaces.
        """
        paths = self._paths
        venv_paths = resolve_existing_paths(launch_spec.venv.readable_paths if launch_spec.venv else (), {})
        resolver_paths = RESOLVER_PATHS if mode.network == "all" else ()
        runtime_paths = resolve_existing_paths(
            [*SYSTEM_PATHS, *resolver_paths, *launch_spec.interpreter.readable_paths, *venv_paths], {}
        )
        data_paths = [path for path in config.readable_paths if path not in venv_paths]
        config.protection = protection = paths.build_protection(data_paths, config.writable_paths, runtime_paths)
        # `PathGrants` has removed the policy's own grants, so these are the code, the runtime and HOME.
        required_paths = [*data_paths, *config.writable_paths, *(path for path in runtime_paths if os.path.isdir(path))]
        for denied_path in paths.denied_paths:
            cwd_paths = [config.cwd] if denied_path in protection.masked_paths else []
            for path in (*cwd_paths, *required_paths):
                if is_under_any(path, [denied_path]):
                    raise InvalidPolicy(
                        f"Cannot deny {denied_path}: the worker needs {path} to run. Name narrower paths in `deny`."
                    )
        mount_points = protection.get_mount_points()
        if mount_points and not mode.uses_namespaces:
            raise SandboxUnavailable(_format_missing_namespaces(paths, protection))
        for path in mount_points:
            # An inode number can be reused, or linked again at the same path. A descriptor's path shows either.
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            self._cleanup.callback(os.close, fd)
            self._fd_paths[path] = f"/proc/self/fd/{fd}"

    def create_handle(
        self, transport: WorkerTransport, policy: Policy, accessible_paths: AccessiblePaths
    ) -> WorkerHandle:
        """Return the handle of the worker, which the watchdog checks until the worker is closed."""
        worker = ProtectedWorkerHandle(transport, policy, accessible_paths, self)
        self._cleanup.callback(_workers.discard, worker)
        _workers.add(worker)
        return worker

    def find_changed_path(self, is_call_start: bool) -> str | None:
        """Return a path that has lost its protection. A new `.git` counts only if `is_call_start` is true."""
        for path, fd_path in self._fd_paths.items():
            try:
                if os.readlink(fd_path) != path:
                    return path
            except OSError:
                return path
        states = self._states | self._git_states if is_call_start else self._states
        return next((path for path, state in states.items() if _read_path_state(path) != state), None)


class ProtectedWorkerHandle(WorkerHandle):
    """A `WorkerHandle` whose worker is killed when one of its protected paths changes."""

    def __init__(
        self, transport: WorkerTransport, policy: Policy, accessible_paths: AccessiblePaths, monitor: ProtectionMonitor
    ) -> None:
        super().__init__(transport, policy, accessible_paths)
        self._protection_monitor = monitor

    @override
    def check_protected_paths(self, is_call_start: bool = True) -> None:
        if not self.has_exited and (path := self._protection_monitor.find_changed_path(is_call_start)):
            self.replaced_path = path
            description = f"was stopped because the protected path {path} was created, replaced, linked or deleted."
            self.kill(KillReason(KillCause.PROTECTED_PATH_CHANGED, description))

    @override
    def send_request(
        self, request_type: type[Request], tool_name: str, payload: bytes, timeout_seconds: float
    ) -> PendingCall:
        self.check_protected_paths()
        return super().send_request(request_type, tool_name, payload, timeout_seconds)

    @override
    def request_shutdown(self) -> None:
        self.check_protected_paths(is_call_start=False)
        super().request_shutdown()


def _read_path_state(path: str) -> tuple[str, int] | None:
    """Return the real path of `path` and, unless it is a directory, its link count. Return None if it is missing."""
    # Most journals do not exist, and an exception would cost more than this system call.
    if not os.access(path, os.F_OK):
        return None
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        status = os.fstat(fd)
        return os.readlink(f"/proc/self/fd/{fd}"), 0 if stat.S_ISDIR(status.st_mode) else status.st_nlink
    finally:
        os.close(fd)


def _format_missing_namespaces(paths: ProtectedPaths, protection: PathProtection) -> str:
    reason = f"that needs user namespaces, which are unavailable here ({platform_capabilities.namespace_error})"
    if secret_path := next((path for path in paths.secret_paths if path in protection.masked_paths), None):
        return (
            f"Cannot deny access to {secret_path}, which contains the value of a secret and is inside an accessible "
            f"path: {reason}. Move that file, or grant only paths that do not contain it."
        )
    if protection.masked_paths or not paths.git_path or not os.path.lexists(paths.git_path):
        return (
            f"Cannot enforce `deny` for {protection.get_mount_points()[0]}, which is inside an accessible path: "
            f"{reason}. Allow unprivileged user namespaces, or grant only paths that do not contain it."
        )
    grant = format_git_grant(paths.read_only_paths[0])
    return (
        f"Cannot make {paths.git_path} read-only: {reason}. Git runs the hooks and commands that are configured there "
        f"without a sandbox. To let the code change it, use `--allow-write {quote_shell_argument(grant)}`, or "
        f"`Policy(write=[{grant!r}])`."
    )


def _check_workers(now: float) -> None:
    for worker in _workers.copy():
        worker.check_protected_paths(is_call_start=False)


watchdog.periodic_tasks.append(_check_workers)
