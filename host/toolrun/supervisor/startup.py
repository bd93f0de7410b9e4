"""Starts a sandboxed worker and loads a tool into it, and stops workers.

If a start fails or is interrupted at any step, its processes, file descriptors and directories are released.
`tempfile`, the grant monitor and the egress proxy are imported on first use, because most workers need none of them.
"""

import errno
import os
import resource
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import msgspec

from toolrun.errors import InvalidPolicy, SandboxUnavailable, SetupError, WorkerCrashed
from toolrun.permissions.denials import AccessiblePaths
from toolrun.permissions.path_grants import PathGrants
from toolrun.policy import Policy
from toolrun.supervisor.failures import build_call_error, find_limit_violation
from toolrun.supervisor.fork_server_client import get_fork_server
from toolrun.supervisor.homes import (
    HomeRequest,
    HomeStore,
    WorkspaceHomeRequest,
    get_caller_directory,
)
from toolrun.supervisor.monitor_client import build_monitor_config, compute_disk_quota, create_shared_page
from toolrun.supervisor.platform_support import platform_capabilities
from toolrun.supervisor.protocol import PendingCall
from toolrun.supervisor.tls_handshakes import track_handshake
from toolrun.supervisor.transport import WorkerTransport
from toolrun.supervisor.watchdog import watchdog
from toolrun.supervisor.worker_environment import build_worker_environment
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import STOPPED_BY_CALLER, KillCause
from toolrun_runtimes.environments.certificates import expose_ca_stores
from toolrun_runtimes.file_io import delete_tree
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.launch import Interpreter, LaunchSpec
from toolrun_worker.paths import is_under_any, remove_nested_paths, resolve_existing_paths, resolve_symlinks
from toolrun_worker.protocol.commands import COMMAND_TMP_PATH
from toolrun_worker.protocol.control import SCRATCH_MOUNT_PATH, ReaperConfig, SandboxConfig, SandboxMode
from toolrun_worker.protocol.load_specs import CommandSpec, McpServerSpec, StreamingCommandSpec
from toolrun_worker.protocol.messages import LoadResult, StartRequest, Venv

if TYPE_CHECKING:
    from toolrun.network.worker_secret import WorkerSecret
    from toolrun.supervisor.grant_monitor import GrantMonitor

_FD_HEADROOM = 256
_MAX_START_ATTEMPTS = 4


class WorkerOwner(Protocol):
    """An object that must be able to stop a worker before `start_worker` has returned it."""

    def register_worker(self, worker: WorkerHandle) -> None:
        """Take note of `worker`, which is still loading its tool."""

    def request_bytecode(self, interpreter: Interpreter, venv: Venv, policy: Policy, relative_path: str) -> None:
        """Serve a worker's `BytecodeRequest` without blocking. By default, ignore it."""
        return


def start_worker(
    tool_name: str,
    launch_spec: LaunchSpec,
    policy: Policy,
    cwd: str,
    home_request: HomeRequest | WorkspaceHomeRequest | None,
    owner: WorkerOwner | None = None,
) -> WorkerHandle:
    """Start a worker, and block until it has loaded its tool.

    Args:
        tool_name: The name to use in error messages.
        launch_spec: The interpreter, venv and code to load.
        policy: The effective policy.
        cwd: The working directory of the worker.
        home_request: Identifies the persistent HOME. If None, HOME is deleted when the worker exits.
        owner: Receives the handle before the tool is loaded.

    Raises:
        ToolrunError: The worker could not start, or the tool could not be loaded.
    """
    error_prefix = f"Could not start a worker for `{tool_name}`"
    for _ in range(_MAX_START_ATTEMPTS):
        mode = platform_capabilities.select_sandbox_mode(policy)
        try:
            fork_server = get_fork_server(launch_spec.interpreter)
            worker, start_call = _create_worker(tool_name, launch_spec, policy, cwd, home_request, mode, owner)
        except OSError as error:
            suggestion = " Raise the limit with `ulimit -n`." if error.errno == errno.EMFILE else ""
            raise SetupError(f"{error_prefix}: {error}.{suggestion}", tool=tool_name) from None
        try:
            fork_server.prefork_worker(mode)
            worker.wait_for_response(start_call)
            if worker.sandbox_report or not start_call.is_aborted or worker.kill_reason:
                worker.finish_loading(start_call, _get_load_result(worker, start_call, tool_name))
                worker.close_callbacks.append(partial(_warn_if_shutdown_incomplete, tool_name, worker))
                return worker
        except BaseException:
            worker.kill(STOPPED_BY_CALLER)
            stop_workers([worker])
            raise
        stop_workers([worker])
        # The worker exited before its sandbox was ready. No tool code has run, so a retry is safe.
        failure = worker.sandbox_failure
        if failure and failure.step == "namespaces":
            platform_capabilities.namespace_error = failure.reason
        elif failure and failure.step == "sandbox":
            raise SandboxUnavailable(_format_sandbox_failure(failure.reason), tool=tool_name)
        elif reason := failure.reason if failure else fork_server.read_stderr() or start_call.get_output_text(2):
            raise SetupError(f"{error_prefix}: {reason}", tool=tool_name)
    raise SetupError(f"{error_prefix}: the fork server was killed {_MAX_START_ATTEMPTS} times.", tool=tool_name)


def stop_workers(workers: list[WorkerHandle], wait: bool = True) -> None:
    """Shut down `workers`, which no caller may be using. With `wait`, block until their processes have exited."""
    for worker in workers:
        worker.request_shutdown()
    try:
        for worker in workers if wait else ():
            worker.wait_for_exit()
            worker.close()
    except BaseException:
        # Otherwise the host would wait for the same workers again when it exits.
        for worker in workers:
            worker.kill(STOPPED_BY_CALLER)
        raise
    finally:
        for worker in workers:
            worker.is_detached = True


def _warn_if_shutdown_incomplete(tool_name: str, worker: WorkerHandle) -> None:
    if worker.is_shutdown_incomplete:
        log_warning(
            f"The shutdown of `{tool_name}` did not complete, so some of its writes may be lost. "
            f"Its worker {worker.describe_exit()}"
        )


def _create_worker(
    tool_name: str,
    launch_spec: LaunchSpec,
    policy: Policy,
    cwd: str,
    home_request: HomeRequest | WorkspaceHomeRequest | None,
    mode: SandboxMode,
    owner: WorkerOwner | None,
) -> tuple[WorkerHandle, PendingCall]:
    """Acquire a process from the fork server, and send it the start request."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        raise SandboxUnavailable("Cannot measure resource usage. Mount /proc, on a kernel with CONFIG_PROC_CHILDREN.")
    with ExitStack() as cleanup, ExitStack() as sent_fds:
        grants = PathGrants(policy, cwd, get_caller_directory(home_request) if policy.isolate else None)
        cleanup.callback(grants.remove_unused_placeholders)
        grant_monitor = _create_grant_monitor(grants, cleanup) if policy.isolate else None
        # The directories that outlive the worker, and a directory that contains all of them.
        persistent_paths, measured_path, home_path = [], None, None
        caller_cwd = cwd
        if isinstance(home_request, WorkspaceHomeRequest):
            measured_path, cwd = home_request.private_directory, home_request.working_directory
            home_path = f"{measured_path}/home"
            persistent_paths = [home_path, f"{measured_path}/files", f"{measured_path}/tmp"]
        elif home_request and policy.scope != "call":
            home = HomeStore(home_request.settings).open_home(home_request.locations)
            cleanup.callback(home.release_lock)
            persistent_paths, measured_path, home_path = [home.path], home.path, home.path
        home_bytes, disk_quota_bytes = compute_disk_quota(tool_name, policy, measured_path, home_request)
        temporary_directory = None if mode.uses_namespaces else _create_temporary_directory(cleanup)
        scratch_directory = temporary_directory or SCRATCH_MOUNT_PATH
        if isinstance(home_request, WorkspaceHomeRequest) and policy.isolate and (policy.read or policy.write):
            from toolrun.permissions.workspace_programs import add_granted_programs

            launch_spec = add_granted_programs(launch_spec, policy, grants, caller_cwd)
        start_request = _build_start_request(launch_spec, policy, cwd, grants, home_path, scratch_directory)
        secrets: list[WorkerSecret] = []
        if policy.uses_interception:
            from toolrun.supervisor.interception import prepare_interception

            start_request, secrets = prepare_interception(start_request, tool_name, policy, launch_spec.interpreter)
        sandbox_config = start_request.sandbox_config
        sandbox_config.writable_paths += persistent_paths
        if isinstance(home_request, WorkspaceHomeRequest) and mode.uses_namespaces:
            _configure_private_tmp(sandbox_config, grants, f"{home_request.private_directory}/tmp")
        elif isinstance(launch_spec.load_spec, CommandSpec | StreamingCommandSpec) and mode.uses_namespaces:
            sandbox_config.runs_commands = True
            _configure_command_tmp(sandbox_config, grants)
        elif isinstance(launch_spec.load_spec, McpServerSpec) and mode.uses_namespaces:
            # With `fork_per_call`, this would keep the server for the next call.
            sandbox_config.runs_commands = not start_request.fork_per_call
        writable_paths = [*sandbox_config.writable_paths, scratch_directory]
        create_handle: Callable[[WorkerTransport, Policy, AccessiblePaths], WorkerHandle] = WorkerHandle
        if grants.protected_paths:
            from toolrun.supervisor.protected_worker import ProtectionMonitor

            protection_monitor = ProtectionMonitor(grants.protected_paths, cleanup)
            protection_monitor.configure_sandbox(sandbox_config, launch_spec, mode)
            create_handle = protection_monitor.create_handle

        fork_server = get_fork_server(launch_spec.interpreter)
        pipes = fork_server.acquire_worker(launch_spec.interpreter, mode)
        cleanup.callback(pipes.close)
        _ensure_fd_headroom(pipes.stderr_fd)
        page, page_fd = create_shared_page()
        sent_fds.callback(os.close, page_fd)
        transport = WorkerTransport(pipes, page, int(policy.output), int(policy.memory))
        cleanup.callback(transport.close)
        if (venv := launch_spec.venv) and venv.caches_bytecode:
            transport.protocol.on_bytecode_request = (
                partial(owner.request_bytecode, launch_spec.interpreter, venv, policy) if owner else lambda path: None
            )
        measured_directories = [os.fsencode(path) for path in (measured_path, temporary_directory) if path]
        monitor_config = build_monitor_config(policy, measured_directories, home_bytes, disk_quota_bytes)
        if isinstance(home_request, WorkspaceHomeRequest):
            monitor_config.is_workspace = True
            # The command server.
            monitor_config.overhead_process_count += 1
        try:
            fork_server.register_with_monitor(monitor_config, pipes, page_fd)
            reaper_config = ReaperConfig(
                writable_paths, temporary_directory, sandbox_config.private_tmp_directory, sandbox_config.protection
            )
            _send_reaper_config(transport, reaper_config, page_fd, policy, secrets, cleanup)
            start_call = transport.send_start_request(start_request, tool_name, policy.setup_timeout)
        except (UnicodeEncodeError, OverflowError, TypeError) as error:
            message = f"A path or parameter of `{tool_name}` cannot be sent to its worker: {error}."
            raise InvalidPolicy(message) from None

        accessible_paths = AccessiblePaths(
            cwd, sandbox_config.readable_paths, writable_paths, sandbox_config.protection
        )
        worker = create_handle(transport, policy, accessible_paths)
        worker.grant_monitor = grant_monitor
        # If registration is interrupted, this undoes it.
        cleanup.callback(worker.close)
        watchdog.register_worker(worker)
        if owner:
            owner.register_worker(worker)
        worker.close_callbacks.append(cleanup.pop_all().close)
    return worker, start_call


def _configure_private_tmp(config: SandboxConfig, grants: PathGrants, directory: str) -> None:
    """Mount `directory` at /tmp, unless that would hide a grant of the host's whole /tmp."""
    if not is_under_any("/tmp", [*grants.readable_paths, *grants.writable_paths]):
        config.private_tmp_directory = directory
        config.relocated_paths = [
            path
            for path in grants.readable_paths
            if is_under_any(path, ["/tmp"]) and path in config.readable_paths and not os.path.isfile(path)
            # Git finds the working tree of a submodule by a path relative to its git directory.
            if path not in grants.git_paths
        ]


def _configure_command_tmp(config: SandboxConfig, grants: PathGrants) -> None:
    """Give commands a private /tmp, unless it would be their working directory or would relocate a grant.

    `find` and `tar` do not follow the symlink to a relocated grant, and `pwd` would print a path that the host lacks.
    """
    _configure_private_tmp(config, grants, COMMAND_TMP_PATH)
    if config.relocated_paths or config.cwd == "/tmp":
        config.private_tmp_directory, config.relocated_paths = None, []


def _create_grant_monitor(grants: PathGrants, cleanup: ExitStack) -> GrantMonitor | None:
    if not (paths := [*grants.readable_paths, *grants.writable_paths]):
        return None
    from toolrun.supervisor.grant_monitor import GrantMonitor

    grant_monitor = GrantMonitor(paths, grants.symlinks)
    cleanup.callback(grant_monitor.close)
    return grant_monitor


def _build_start_request(
    launch_spec: LaunchSpec, policy: Policy, cwd: str, grants: PathGrants, home_path: str | None, scratch_directory: str
) -> StartRequest:
    venv = launch_spec.venv
    venv_paths = resolve_existing_paths(venv.readable_paths, grants.symlinks) if venv else []
    ca_env, ca_stores = expose_ca_stores(launch_spec.interpreter, [*grants.readable_paths, *grants.writable_paths])
    readable_paths = [
        *launch_spec.readable_paths,
        *(path for path in launch_spec.program_paths if not is_under_any(path, grants.writable_paths)),
        *venv_paths,
        *grants.readable_paths,
        *ca_stores,
        *_find_writable_interpreter_paths(launch_spec, grants),
    ]
    sandbox_config = SandboxConfig(
        readable_paths=remove_nested_paths(readable_paths),
        writable_paths=[*grants.writable_paths, *launch_spec.writable_paths],
        cwd=resolve_symlinks(cwd, grants.symlinks),
        symlinks={**launch_spec.symlinks, **grants.symlinks},
        scratch_directory=scratch_directory,
        max_memory_bytes=int(policy.memory),
        max_processes=policy.processes,
        max_disk_bytes=int(policy.disk),
        has_directory_grants=grants.has_directories,
        has_write_grants=bool(grants.writable_paths) or not policy.isolate,
    )
    env = build_worker_environment(
        policy, launch_spec, home_path or f"{scratch_directory}/home", f"{scratch_directory}/tmp", ca_env
    )
    # A streaming command is the only call of its worker.
    fork_per_call = policy.scope == "call" and not isinstance(launch_spec.load_spec, StreamingCommandSpec)
    return StartRequest(sandbox_config, env, venv, launch_spec.load_spec, int(policy.output), fork_per_call)


def _find_writable_interpreter_paths(launch_spec: LaunchSpec, grants: PathGrants) -> list[str]:
    """Return the interpreter's paths inside a write grant. They are mounted again, to keep them read-only."""
    if not grants.writable_paths:
        return []
    interpreter_paths = resolve_existing_paths(launch_spec.interpreter.readable_paths, {})
    return [path for path in interpreter_paths if is_under_any(path, grants.writable_paths)]


def _send_reaper_config(
    transport: WorkerTransport,
    config: ReaperConfig,
    page_fd: int,
    policy: Policy,
    secrets: list[WorkerSecret],
    cleanup: ExitStack,
) -> None:
    """If `policy` needs an egress proxy, also start one and pass its socket to the reaper."""
    packet = [msgspec.msgpack.encode(config)]
    with ExitStack() as sent_sockets, suppress(ConnectionError):
        fds = [page_fd]
        if policy.uses_egress_proxy:
            from toolrun.network.proxy import EgressProxy

            proxy = EgressProxy(policy.get_host_patterns(), transport.record_denied_host, secrets)
            cleanup.callback(proxy.close)
            transport.reports.on_listener = proxy.add_listener
            if proxy.interceptor:
                transport.collect_proxy_diagnostics = proxy.interceptor.collect_diagnostics
                proxy.interceptor.track_handshake = partial(track_handshake, transport)
            fds.append(sent_sockets.enter_context(proxy.reaper_socket).fileno())
        socket.send_fds(transport.pipes.control_socket, packet, fds)


def _create_temporary_directory(cleanup: ExitStack) -> str:
    """The reaper deletes the directory, even if the host is killed. `cleanup` deletes it if no reaper started."""
    import tempfile

    directory = os.path.realpath(tempfile.mkdtemp(prefix="toolrun-"))
    cleanup.callback(delete_tree, Path(directory))
    return directory


def _ensure_fd_headroom(newest_fd: int) -> None:
    """Raise the soft `RLIMIT_NOFILE` if necessary. It is usually 1,024, and a worker needs eight file descriptors."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if newest_fd + _FD_HEADROOM > soft_limit and soft_limit != hard_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft_limit, hard_limit), hard_limit))


def _get_load_result(worker: WorkerHandle, start_call: PendingCall, tool_name: str) -> LoadResult:
    """Return the value of the completed `start_call`, or raise its error."""
    if worker.kill_reason and worker.kill_reason.cause is KillCause.HIDDEN_FROM_PROC:
        raise SandboxUnavailable(
            "Cannot measure the resource usage of workers, because /proc hides their processes. "
            "Add this user to the group in the mount's `gid=` option, or mount /proc without `hidepid`.",
            tool=tool_name,
        )
    if start_call.error_response or start_call.is_aborted:
        raise build_call_error(worker, start_call, tool_name, find_limit_violation(worker, start_call))
    try:
        return msgspec.convert(start_call.value, LoadResult)
    except msgspec.ValidationError:
        message = f"While `{tool_name}` was being imported, its worker violated the protocol."
        raise WorkerCrashed(message, tool=tool_name) from None


def _format_sandbox_failure(reason: str) -> str:
    return (
        "This machine cannot sandbox tools: user namespaces are unavailable "
        f"({platform_capabilities.namespace_error}), and {reason}. "
        "Use Linux 5.13 or later with Landlock enabled, or allow unprivileged user namespaces."
    )
