"""Starts a worker for a tool group: prepares its environment, applies its stored grants and loads it.

Preparing an environment can run build commands, such as a source build. Those also run in sandboxed workers.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import msgspec

from toolrun.errors import SandboxUnavailable, SetupError
from toolrun.permissions.credentials import find_code_credentials, resolve_secret_values
from toolrun.policy import Policy, inherit_denied_paths
from toolrun.supervisor.failures import build_call_error
from toolrun.supervisor.homes import HomeRequest, HomeSettings, WorkspaceHomeRequest, hash_credentials
from toolrun.supervisor.startup import WorkerOwner, start_worker, stop_workers
from toolrun.supervisor.worker_handle import WorkerHandle
from toolrun.supervisor.worker_state import KillCause, KillReason
from toolrun_runtimes.base import ToolGroup
from toolrun_runtimes.launch import LaunchSpec, SandboxedCommand, SetupCancellation, SetupFailure, SetupOptions
from toolrun_worker.paths import resolve_existing_paths
from toolrun_worker.protocol.load_specs import BuildCommandSpec
from toolrun_worker.protocol.messages import CallRequest
from toolrun_worker.serialization import encode_value

# Compilers need more resources than most tools.
_MIN_BUILD_LIMITS = {"memory": 4 * 2**30, "disk": 4 * 2**30, "processes": 512}
_CODE_CHANGED = KillReason(KillCause.CODE_CHANGED, "was stopped because its code changed.")


class ExecutorSettings(msgspec.Struct, frozen=True):
    """The normalized arguments of an `Executor`, and the working directory at its creation."""

    policy: Policy
    policies: Mapping[str, Policy]
    requirements: tuple[str, ...]
    python: str | None
    venv: str | None
    cwd: str
    home: str | None

    def build_home_settings(self, tool_policy: Policy) -> HomeSettings:
        """Return the settings for the HOME of a tool with `tool_policy`, which may be a registered tool's own."""
        if self.home is not None:
            return HomeSettings(self.home)
        policies = (tool_policy, self.policy, *self.policies.values())
        return HomeSettings(None, hash_credentials(frozenset[str]().union(*map(find_code_credentials, policies))))


class LaunchOwner(WorkerOwner, Protocol):
    """A `WorkerOwner` that can also end the installation that precedes a worker's start."""

    setup_cancellation: SetupCancellation


def build_home_request(settings: ExecutorSettings, tool_group: ToolGroup, policy: Policy) -> HomeRequest:
    """Identify the HOME that the workers of `tool_group` use under `policy`."""
    locations = (tool_group.location, *(tool_group.unsplit_group or tool_group).get_tool_locations().values())
    return HomeRequest(settings.build_home_settings(policy), tuple(dict.fromkeys(locations)))


def launch_worker(
    settings: ExecutorSettings,
    config_directory: str | None,
    tool_group: ToolGroup,
    policy: Policy,
    parameters: Mapping[str, Any] | None,
    tool_name: str,
    owner: LaunchOwner,
    home_request: HomeRequest | WorkspaceHomeRequest | None = None,
) -> WorkerHandle:
    """Install what `tool_group` needs, and return a worker that has loaded it.

    If `config_directory` is None, stored grants are ignored. `owner` also receives the workers of build commands.
    A cluster node passes the driver's `home_request`, and a workspace its own.
    """
    policy = inherit_denied_paths(policy, settings.policy)
    # A secret without a value is refused before an installation runs any build code.
    resolve_secret_values(policy, tool_name)
    options = build_setup_options(settings, policy, parameters, tool_name, owner)
    home_request = home_request or build_home_request(settings, tool_group, policy)

    def start_tool_worker(launch_spec: LaunchSpec, policy: Policy) -> WorkerHandle:
        if policy.secrets:
            # Imported here for start-up time.
            from toolrun.permissions.secret_files import deny_secret_files

            policy = deny_secret_files(policy, settings.cwd, launch_spec.readable_paths, launch_spec.config_paths)
        return start_worker(tool_name, launch_spec, policy, settings.cwd, home_request, owner)

    try:
        launch_spec = tool_group.build_launch_spec(options)
        # The directory does not exist until the first grant. Until then, the grant modules are not imported.
        if config_directory is None or not os.path.exists(config_directory):
            worker = start_tool_worker(launch_spec, policy)
        else:
            worker = _start_with_stored_grants(
                start_tool_worker, tool_group, launch_spec, options, policy, settings.cwd
            )
    except (SetupFailure, OSError) as error:
        raise build_setup_error(tool_name, error) from None
    if worker.tool_summaries is not None:
        tool_group.record_tool_summaries(worker.tool_summaries)
    return worker


def build_setup_options(
    settings: ExecutorSettings, policy: Policy, parameters: Mapping[str, Any] | None, tool_name: str, owner: LaunchOwner
) -> SetupOptions:
    """Return the options for installing `tool_name`. `owner` receives the workers of its build commands."""
    return SetupOptions(
        run_sandboxed=partial(run_build_command, tool_name, policy, owner=owner),
        requirements=settings.requirements,
        python=settings.python,
        venv=settings.venv,
        install=policy.install if isinstance(policy.install, bool) else tuple(policy.install),
        timeout_seconds=policy.setup_timeout,
        parameters=parameters,
        cancellation=owner.setup_cancellation,
        policy=policy,
    )


def run_build_command(
    tool_name: str, policy: Policy, command: SandboxedCommand, owner: WorkerOwner | None = None
) -> tuple[int, str]:
    """Run `command` in a new worker. Return its exit code, or -1 if the worker failed, and its output."""
    readable_paths = tuple(resolve_existing_paths(command.readable_paths, {}))
    writable_paths = tuple(resolve_existing_paths(command.writable_paths, {}))
    launch_spec = LaunchSpec(
        BuildCommandSpec(),
        readable_paths,
        command.interpreter,
        env=command.env,
        writable_paths=writable_paths,
        symlinks=command.symlinks,
    )
    worker = start_build_worker(tool_name, launch_spec, policy, command.cwd, command.timeout_seconds, owner)
    try:
        payload = encode_value({"argv": command.argv})
        call = worker.send_request(CallRequest, "command", payload, command.timeout_seconds)
        worker.wait_for_response(call)
    finally:
        stop_workers([worker])
    if call.error_response or call.is_aborted or type(call.value) is not int:
        return -1, f"{call.get_output_text(1)}{build_call_error(worker, call, tool_name, violation=None)}"
    return call.value, call.get_output_text(1)


def start_build_worker(
    tool_name: str, launch_spec: LaunchSpec, policy: Policy, cwd: str, timeout_seconds: float, owner: WorkerOwner | None
) -> WorkerHandle:
    """Start a worker for a build step of `tool_name`, whose policy is `policy`.

    The grants in `policy` do not apply, because they are for the tool and not for the build code of a dependency.
    """
    limits: dict[str, Any] = {name: max(minimum, getattr(policy, name)) for name, minimum in _MIN_BUILD_LIMITS.items()}
    build_policy = Policy(timeout=timeout_seconds, **limits)
    try:
        # Sandboxed even if the tool has `isolate=False`, because other tools will use the cached build.
        return start_worker(tool_name, launch_spec, build_policy, cwd, home_request=None, owner=owner)
    except SandboxUnavailable:
        if policy.isolate:
            raise
        build_policy = replace(build_policy, isolate=False)
        return start_worker(tool_name, launch_spec, build_policy, cwd, home_request=None, owner=owner)


def build_setup_error(tool_name: str, error: Exception) -> SetupError:
    """Convert a `SetupFailure` or `OSError` to the public error."""
    return SetupError(f"`{tool_name}` cannot be prepared: {error}", tool=tool_name)


def _start_with_stored_grants(
    start_tool_worker: Callable[[LaunchSpec, Policy], WorkerHandle],
    tool_group: ToolGroup,
    launch_spec: LaunchSpec,
    options: SetupOptions,
    policy: Policy,
    cwd: str,
) -> WorkerHandle:
    """Installation can take minutes, so `launch_spec` is built before this function hashes the code."""
    from toolrun.permissions.stored_grants import apply_stored_grants

    applied = apply_stored_grants(tool_group, policy, cwd)
    if applied is None:
        return start_tool_worker(launch_spec, policy)
    if applied.tool_group is not tool_group:
        launch_spec = applied.tool_group.build_launch_spec(options)
    worker = start_tool_worker(launch_spec, applied.policy)
    try:
        if applied.expected_hash is not None and applied.tool_group.compute_grant_hash() != applied.expected_hash:
            raise SetupFailure("its code changed while it was loading. Call it again.")
    except BaseException:
        worker.kill(_CODE_CHANGED)
        stop_workers([worker])
        raise
    return worker
