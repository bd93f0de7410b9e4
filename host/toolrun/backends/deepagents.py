"""`ToolrunSandbox`: runs the commands and file tools of a deepagents agent in a workspace."""

import asyncio
import errno
import functools
import inspect
from collections.abc import Callable
from typing import Any, override

from deepagents.backends import protocol  # type: ignore[import-not-found]
from deepagents.backends.sandbox import BaseSandbox  # type: ignore[import-not-found]

from toolrun.backends.common import read_script
from toolrun.backends.lazy_workspace import LazyWorkspace
from toolrun.errors import LimitExceeded, ToolrunError
from toolrun.execution.closing import Closable
from toolrun.executor import Executor
from toolrun.supervisor.protocol import PendingCall
from toolrun_worker.paths import is_under_any

# As in the `timeout` program.
_TIMEOUT_EXIT_CODE = 124
_TRANSFER_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    **dict.fromkeys([errno.EACCES, errno.EROFS], "permission_denied"),
    **dict.fromkeys([errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP], "invalid_path"),
}
# deepagents stores long tool results and summarized messages there, but the sandbox's root is read-only.
_ARTIFACT_DIRECTORIES = ("/large_tool_results", "/conversation_history")


def _redirect_artifact_path(path: str) -> str:
    return f"/tmp{path}" if is_under_any(path, _ARTIFACT_DIRECTORIES) and ".." not in path.split("/") else path


def _join_outputs(*texts: str) -> str:
    """Concatenate `texts`, so that each starts on a new line."""
    *first_texts, last_text = [*filter(None, texts)] or [""]
    return "".join(text.removesuffix("\n") + "\n" for text in first_texts) + last_text


def _wrap_file_methods[ClassT: type](cls: ClassT) -> ClassT:
    """Apply `_redirect_arguments` to each call of an inherited file method."""

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(method)

        def call_method(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            args[0]._redirect_arguments(method.__name__, bound.arguments)
            return method(*bound.args, **bound.kwargs)

        async def call_method_async(*args: Any, **kwargs: Any) -> Any:
            # The redirection may run a command.
            return await (await asyncio.to_thread(call_method, *args, **kwargs))

        return functools.wraps(method)(call_method_async if inspect.iscoroutinefunction(method) else call_method)

    for name in ("ls", "read", "write", "edit", "delete", "grep", "glob"):
        for method_name in (name, f"a{name}"):
            setattr(cls, method_name, wrap_method(getattr(cls, method_name)))
    return cls


@_wrap_file_methods
class ToolrunSandbox(Closable, BaseSandbox):  # type: ignore[misc]
    """A sandbox back end, for `create_deep_agent(backend=...)`. The first operation creates the workspace.

    Args:
        executor: The executor that creates the workspace. The default is a new one, which `close` closes.
        **workspace_options: The arguments of `Executor.create_workspace`.
    """

    def __init__(self, *, executor: Executor | None = None, **workspace_options: Any) -> None:
        self._lazy_workspace = LazyWorkspace(executor, workspace_options)

    @property
    def id(self) -> str:
        """A random identifier of this sandbox."""
        return self._lazy_workspace.id

    def execute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        """Run a shell command, and return its exit code, and its redacted stdout followed by its stderr.

        Args:
            command: The command line.
            timeout: The time limit in seconds. With None or 0, the policy's applies.

        Returns:
            The response. If the command exceeded a limit or could not run, its output ends with the error.
        """
        workspace = self._lazy_workspace.ensure_workspace()
        try:
            return self._build_response(workspace._send_command(command, None, timeout or None))
        except ToolrunError as error:
            return self._build_error_response(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> protocol.ExecuteResponse:
        """The asynchronous version of `execute`. Cancelling the task kills the command."""
        workspace = await self._lazy_workspace.ensure_workspace_async()
        try:
            return self._build_response(await workspace._send_command_async(command, None, timeout or None))
        except ToolrunError as error:
            return self._build_error_response(error)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[protocol.FileUploadResponse]:
        """Write each pair of an absolute path and its content, inside the sandbox. Each response has its own error."""
        return [
            protocol.FileUploadResponse(path=path, error=self._transfer_file("upload", path, content)[1])
            for path, content in files
        ]

    def download_files(self, paths: list[str]) -> list[protocol.FileDownloadResponse]:
        """Read the file at each absolute path, inside the sandbox. Each response has its own error."""
        return [protocol.FileDownloadResponse(path, *self._transfer_file("download", path, None)) for path in paths]

    @override
    def close(self) -> None:
        """Close the workspace, and the executor unless the caller supplied it."""
        self._lazy_workspace.close()

    def _redirect_arguments(self, method_name: str, arguments: dict[str, Any]) -> None:
        """The sandbox's root cannot be listed, so a search of it covers the working directory."""
        for name in arguments.keys() & {"path", "file_path"}:
            arguments[name] = arguments[name] and _redirect_artifact_path(arguments[name])
        if method_name.endswith(("glob", "grep")) and arguments.get("path") in (None, "", "/"):
            response = self.execute("pwd -P")
            if not response.exit_code:
                arguments["path"] = directory = response.output.removesuffix("\n")
                if method_name.endswith("glob") and arguments["pattern"].startswith(f"{directory}/"):
                    arguments["pattern"] = arguments["pattern"].removeprefix(directory)

    def _transfer_file(self, direction: str, path: str, content: bytes | None) -> tuple[bytes | None, str | None]:
        """Return the content that was read, and the error."""
        if not path.startswith("/") or "\0" in path:
            return None, "invalid_path"
        workspace = self._lazy_workspace.ensure_workspace()
        argv = ["python3", "-ISc", read_script("transfer_file"), direction, _redirect_artifact_path(path)]
        try:
            result = workspace.run_command(argv, stdin=content)
        except ToolrunError as error:
            return None, self._lazy_workspace.redact_error(error)[0]
        if not result.exit_code:
            return result.stdout, None
        message = f"{direction} failed with exit code {result.exit_code}: {result.stderr.decode(errors='replace')}"
        return None, _TRANSFER_ERRORS.get(result.exit_code, message)

    def _build_response(self, call: PendingCall) -> protocol.ExecuteResponse:
        result = self._lazy_workspace.build_result(call)
        return protocol.ExecuteResponse(output=_join_outputs(result.stdout, result.stderr), exit_code=result.exit_code)

    def _build_error_response(self, error: ToolrunError) -> protocol.ExecuteResponse:
        message, stdout, stderr = self._lazy_workspace.redact_error(error)
        limit_name = error.limit if isinstance(error, LimitExceeded) else None
        return protocol.ExecuteResponse(
            output=_join_outputs(stdout, stderr, f"Error: {message}"),
            exit_code=_TIMEOUT_EXIT_CODE if limit_name == "timeout" else 1,
            truncated=limit_name == "output",
        )
