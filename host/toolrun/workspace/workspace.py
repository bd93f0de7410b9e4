"""`Workspace`: a sandbox that keeps its variables and files between calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, override

from toolrun.errors import InvalidPolicy, ToolrunError, WorkerCrashed
from toolrun.execution.arguments import Arguments, build_code_arguments
from toolrun.execution.background import run_cleanup
from toolrun.execution.closing import Closable
from toolrun.execution.commands import build_command_arguments, build_command_result
from toolrun.policy import Policy, inherit_denied_paths
from toolrun.results import CommandResult, Result
from toolrun.workspace.inputs import (
    InitialFiles,
    build_shell_argv,
    convert_data,
    convert_path,
    read_initial_files,
    resolve_directory,
)
from toolrun.workspace.interfaces import WORKSPACE_CLOSED_MESSAGE, WorkspaceSandbox
from toolrun_runtimes.file_io import StrPath
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.messages import CallRequest

if TYPE_CHECKING:
    from toolrun.executor import Executor, ToolNames
    from toolrun.nested.functions import NestedFunctions
    from toolrun.supervisor.protocol import PendingCall


class Workspace(Closable):
    """A sandbox that lasts: a directory, a Python interpreter that keeps its variables, and a shell.

    `Executor.create_workspace` creates one, and documents the arguments. Use it in a `with` or `async with` statement,
    or call `close`. It also closes with its executor, and when it is garbage-collected. It can be shared by threads
    and event loops, whose code runs one call at a time, in order of arrival. Commands overlap with all other calls.

    Attributes:
        executor: The executor that created the workspace.
        policy: The grants and limits of the code and the commands.
    """

    def __init__(
        self,
        executor: Executor,
        *,
        files: InitialFiles | None = None,
        directory: StrPath | None = None,
        policy: Policy | None = None,
        nested_functions: NestedFunctions | None = None,
    ) -> None:
        if policy is not None and not isinstance(policy, Policy):
            raise InvalidPolicy(f"`policy` must be a `Policy`, not {type(policy).__name__}.")
        if nested_functions:
            nested_functions.resolve_tools()
        self.executor = executor
        self._nested_functions = nested_functions
        code_policy = executor.policies.get(CODE_TOOL_NAME) or executor.policy
        self.policy = inherit_denied_paths(policy or code_policy, code_policy)
        cwd = executor._get_router().settings.cwd
        directory = None if directory is None else resolve_directory(directory, cwd)
        sandbox_policy = self.policy if self.policy.scope != "call" else replace(self.policy, scope="file")
        sandbox = executor._get_sandbox_provider().create_sandbox(sandbox_policy, directory)
        self._sandbox: WorkspaceSandbox | None = sandbox
        self._finalizer = weakref.finalize(self, run_cleanup, sandbox.close)
        self._finalizer.atexit = False
        try:
            if files is not None:
                sandbox.write_files(read_initial_files(files, cwd, self.policy))
        except BaseException:
            self.close()
            raise

    def run_code(self, source: str, inputs: Arguments = None, *, timeout: float | None = None) -> Result:
        """Run Python source code, with the variables and imports of the earlier calls.

        Args:
            source: The code, which runs in the module `__main__`. It may use `await` at the top level.
            inputs: Maps global variable names to values, which are assigned before the code runs.
            timeout: The time limit in seconds, in place of the policy's.

        Returns:
            A `Result` whose value is that of the final expression, or its `repr` if it cannot be serialized.

        Raises:
            ToolError: The code raised an exception. The variables are kept.
            LimitExceeded: The code exceeded a limit. The variables are kept unless `state_lost` is set.
            ToolrunError: The other subclasses of `Executor.run`, or the workspace is closed.
        """
        return self._send_code(source, inputs, timeout).build_result()

    async def arun_code(self, source: str, inputs: Arguments = None, *, timeout: float | None = None) -> Result:
        """The asynchronous version of `run_code`. Cancelling the task interrupts the code."""
        return (await self._send_code_async(source, inputs, timeout)).build_result()

    def run_command(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        text: bool = False,
        timeout: float | None = None,
    ) -> CommandResult[Any]:
        """Run a command in the workspace's directory. Its background jobs keep running until `close`.

        Args:
            command: A string for a new shell, or the name or path of a program and its arguments.
            stdin: The standard input. A string is encoded as UTF-8. The default is an empty one.
            text: Whether to decode the output as UTF-8.
            timeout: The time limit in seconds, in place of the policy's.

        Returns:
            A `CommandResult`, also for a non-zero exit code or a signal.

        Raises:
            LimitExceeded: A limit was exceeded. Unless `state_lost` is set, only this command was killed.
            SetupError: `command` is a sequence, and its program cannot be executed.
            ToolrunError: The other subclasses of `Executor.run`, or the workspace is closed.
        """
        return build_command_result(self._send_command(command, stdin, timeout), text)

    async def arun_command(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        text: bool = False,
        timeout: float | None = None,
    ) -> CommandResult[Any]:
        """The asynchronous version of `run_command`. Cancelling the task kills the command."""
        return build_command_result(await self._send_command_async(command, stdin, timeout), text)

    def schemas(self, format: str, names: ToolNames = None) -> list[dict[str, Any]]:
        """Build the declarations for a model API. The description of `run_python` lists the callable functions.

        Args:
            format: As for `Executor.schemas`.
            names: The workspace's own tools to expose: `run_python`, `run_shell` or both. If None, `run_python`.

        Returns:
            The value for the request's `tools` field.

        Raises:
            ToolrunError: `format` or a name is unknown, or a callable tool could not be started.
        """
        from toolrun.workspace import model_interface

        return model_interface.build_schemas(self, format, names)

    def handle(self, calls: Any, format: str | None = None, names: ToolNames = None) -> list[dict[str, Any]]:
        """Like `Executor.handle`, for the tools of `schemas`. The calls run one at a time, in order."""
        from toolrun.workspace import model_interface

        return model_interface.handle_calls(self, calls, format, names)

    async def ahandle(self, calls: Any, format: str | None = None, names: ToolNames = None) -> list[dict[str, Any]]:
        """The asynchronous version of `handle`, with the same arguments, return value and errors."""
        from toolrun.workspace import model_interface

        return await model_interface.ahandle_calls(self, calls, format, names)

    def functions(self, names: ToolNames = None) -> list[Callable[..., Any]]:
        """Like `Executor.functions`, for the tools of `schemas`."""
        from toolrun.workspace import model_interface

        return model_interface.build_functions(self, names)

    def read_file(self, path: StrPath) -> bytes:
        """Read a file of the workspace's directory.

        Args:
            path: The path of a regular file, relative to that directory. No component may be a symlink.

        Returns:
            The content of the file.

        Raises:
            InvalidArguments: `path` is not such a path. If it does not exist, this is also a `FileNotFoundError`.
            LimitExceeded: The file is larger than `Policy.output`.
        """
        return self._get_sandbox().read_file(convert_path(path))

    def write_file(self, path: StrPath, data: bytes | str) -> None:
        """Create or replace a file in the workspace's directory, and create any missing parent directories.

        Args:
            path: A path relative to that directory. No parent may be a symlink.
            data: The content. A string is encoded as UTF-8.

        Raises:
            InvalidArguments: `path` is not such a path.
            LimitExceeded: The workspace would exceed `Policy.disk`.
        """
        self._get_sandbox().write_files({convert_path(path): convert_data(data)})

    def list_files(self, path: StrPath = ".") -> list[str]:
        """List the regular files of the workspace's directory, recursively and without following symlinks.

        Args:
            path: The subdirectory to list.

        Returns:
            The sorted paths, relative to the workspace's directory.

        Raises:
            InvalidArguments: `path` is not a directory of the workspace.
        """
        return self._get_sandbox().list_files(convert_path(path))

    def restart_interpreter(self) -> None:
        """Discard the variables and imports, and stop all processes. The files are kept. A call in progress fails."""
        self._get_sandbox().restart_interpreter()

    @override
    def close(self) -> None:
        """Stop all processes, and delete the private directory and `HOME`. Idempotent. A call in progress fails."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            self._finalizer.detach()
            sandbox.close()

    def _send_code(self, source: str, inputs: Arguments, timeout: float | None) -> PendingCall:
        handle, arguments = self._get_sandbox().handle, build_code_arguments(source, inputs)
        try:
            if self._nested_functions:
                return self._nested_functions.send_call(handle, arguments, timeout)
            return self.executor._send_request(handle, CallRequest, arguments, timeout)
        except WorkerCrashed as error:
            self._report_closure(error)
            raise

    async def _send_code_async(self, source: str, inputs: Arguments, timeout: float | None) -> PendingCall:
        handle, arguments = self._get_sandbox().handle, build_code_arguments(source, inputs)
        try:
            if self._nested_functions:
                return await self._nested_functions.send_call_async(handle, arguments, timeout)
            return await self.executor._send_call_async(handle, arguments, timeout)
        except WorkerCrashed as error:
            self._report_closure(error)
            raise

    def _send_command(
        self, command: str | Sequence[StrPath], stdin: str | bytes | None, timeout: float | None
    ) -> PendingCall:
        handle, arguments = self._get_sandbox().command_handle, _build_command_arguments(command, stdin)
        try:
            return self.executor._send_request(handle, CallRequest, arguments, timeout)
        except WorkerCrashed as error:
            self._report_closure(error, "a command")
            raise

    async def _send_command_async(
        self, command: str | Sequence[StrPath], stdin: str | bytes | None, timeout: float | None
    ) -> PendingCall:
        handle, arguments = self._get_sandbox().command_handle, _build_command_arguments(command, stdin)
        try:
            return await self.executor._send_call_async(handle, arguments, timeout)
        except WorkerCrashed as error:
            self._report_closure(error, "a command")
            raise

    def _report_closure(self, error: WorkerCrashed, subject: str = "its code") -> None:
        """If `close` ended the call, replace the message, which says that the files were kept."""
        if self._sandbox is None:
            error.args = (f"The workspace was closed while {subject} was running.",)

    def _get_sandbox(self) -> WorkspaceSandbox:
        if self._sandbox is None:
            raise ToolrunError(WORKSPACE_CLOSED_MESSAGE)
        return self._sandbox


def _build_command_arguments(command: str | Sequence[StrPath], stdin: str | bytes | None) -> dict[str, Any]:
    return build_command_arguments(build_shell_argv(command) if isinstance(command, str) else command, stdin)
