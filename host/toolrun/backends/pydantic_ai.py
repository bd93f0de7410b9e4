"""`ToolrunWorkspaceBackend`: runs the commands and file operations of a pydantic-ai agent in a workspace."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, override

from pydantic_ai import workspaces  # type: ignore[import-not-found]

from toolrun.backends.lazy_workspace import LazyWorkspace
from toolrun.errors import InvalidArguments, LimitExceeded, ToolrunError
from toolrun.execution.closing import Closable
from toolrun.executor import Executor
from toolrun.workspace.inputs import build_shell_argv

_PROVIDER = "toolrun"
# Python takes ten times as long to start, but BusyBox has no `realpath -m`.
_REALPATH_SCRIPT = (
    """realpath -m -- "$0" || python3 -ISc 'import os, sys; print(os.path.realpath(sys.argv[1]))' "$0\""""
)

_workspaces_by_id: weakref.WeakValueDictionary[str, LazyWorkspace] = weakref.WeakValueDictionary()


class ToolrunWorkspaceBackend(Closable):
    """A `WorkspaceBackend`, for `agent.run(..., workspace=...)`. pydantic-ai derives file operations from `run`.

    The first operation creates the workspace. It lasts until `close`, or until no back end refers to it.

    Args:
        executor: The executor that creates the workspace. The default is a new one, which `close` closes.
        ref: The `ref` of another back end of this process, whose workspace to use in place of a new one.
        **workspace_options: The arguments of `Executor.create_workspace`.
    """

    def __init__(
        self, *, executor: Executor | None = None, ref: workspaces.WorkspaceRef | None = None, **workspace_options: Any
    ) -> None:
        self._ref = ref
        self._working_directory: str | None = None
        self._lazy_workspace: LazyWorkspace | None = None
        if ref is None:
            self._lazy_workspace = LazyWorkspace(executor, workspace_options)
            _workspaces_by_id[self._lazy_workspace.id] = self._lazy_workspace
        elif ref.provider == _PROVIDER:
            self._lazy_workspace = _workspaces_by_id.get(ref.id)

    @property
    def ref(self) -> workspaces.WorkspaceRef | None:
        """The identity of the workspace, or None until it has been created."""
        if self._lazy_workspace and self._lazy_workspace.workspace:
            return workspaces.WorkspaceRef(provider=_PROVIDER, id=self._lazy_workspace.id)
        return self._ref

    async def working_dir(self) -> str:
        """Return the real path of the directory in which commands start."""
        self._get_open_workspace()
        self._working_directory = self._working_directory or await self.realpath(".")
        return self._working_directory

    async def realpath(self, path: str) -> str:
        """Resolve the symlinks of `path` inside the sandbox, like `os.path.realpath`."""
        result = await self.run(["sh", "-c", _REALPATH_SCRIPT, path])
        if result.exit_code:
            raise OSError(f"Cannot resolve {path!r}: {result.stderr}")
        return str(result.stdout).removesuffix("\n")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> workspaces.CommandResult:
        """Run a command, and return its exit code and its redacted output.

        Args:
            command: A string for the shell if `shell` is true, or else a program and its arguments.
            shell: Whether `command` is a string.
            env: Additional environment variables.
            timeout: The time limit in seconds, in place of the policy's.

        Raises:
            pydantic_ai.workspaces.WorkspaceError: The command exceeded a limit, or the workspace is unusable.
        """
        argv = _build_argv(command, shell, env or {})
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise ValueError(f"`timeout` must be a positive finite number or None, not {timeout!r}.")
        lazy_workspace = self._get_open_workspace()
        try:
            workspace = await lazy_workspace.ensure_workspace_async()
            result = lazy_workspace.build_result(await workspace._send_command_async(argv, None, timeout))
        except ToolrunError as error:
            raise _convert_error(lazy_workspace, error) from error
        return workspaces.CommandResult(exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr)

    @override
    def close(self) -> None:
        """Close the workspace, and the executor unless the caller supplied it."""
        if self._lazy_workspace:
            self._lazy_workspace.close()

    def _get_open_workspace(self) -> LazyWorkspace:
        if self._lazy_workspace is None or self._lazy_workspace.is_closed:
            raise workspaces.WorkspaceUnavailableError("The workspace is closed, or belongs to another process.")
        return self._lazy_workspace


def _build_argv(command: str | Sequence[str], shell: bool, env: Mapping[str, str]) -> list[str]:
    if isinstance(command, str) != shell:
        raise TypeError("`command` must be a string with `shell=True`, and a sequence of arguments without it.")
    if invalid_names := [name for name in env if not name or "=" in name]:
        raise ValueError(f"{invalid_names[0]!r} in `env` is not the name of an environment variable.")
    if not (shell or command):
        raise ValueError("`command` must start with a program.")
    # With `exec`, a missing program has the exit code 127. `env` may replace `PATH`, so the shell's path is absolute.
    argv = build_shell_argv(command) if isinstance(command, str) else ["/bin/sh", "-c", 'exec "$0" "$@"', *command]
    return ["env", "--", *(f"{name}={value}" for name, value in env.items()), *argv] if env else argv


def _convert_error(lazy_workspace: LazyWorkspace, error: ToolrunError) -> Any:
    message, stdout, stderr = lazy_workspace.redact_error(error)
    workspace, limit_name = lazy_workspace.workspace, error.limit if isinstance(error, LimitExceeded) else None
    if lazy_workspace.is_closed or workspace is None:
        return workspaces.WorkspaceUnavailableError(message)
    if limit_name == "timeout":
        return workspaces.WorkspaceTimeoutError(message, stdout=stdout, stderr=stderr)
    if limit_name == "output":
        max_bytes = int(workspace.policy.output)
        return workspaces.WorkspaceOutputLimitError(message, limit=max_bytes, stdout=stdout, stderr=stderr)
    return ValueError(message) if isinstance(error, InvalidArguments) else workspaces.WorkspaceError(message)
