"""`LazyWorkspace`: the workspace of a back end that runs shell commands."""

import threading
import uuid
from typing import Any, override

from toolrun.backends.common import check_workspace_options, create_redactor
from toolrun.errors import ToolrunError
from toolrun.execution.closing import Closable
from toolrun.executor import Executor
from toolrun.results import CommandResult
from toolrun.supervisor.protocol import PendingCall
from toolrun.workspace.interfaces import WORKSPACE_CLOSED_MESSAGE
from toolrun.workspace.model_interface import build_redacted_command_result
from toolrun.workspace.workspace import Workspace


class LazyWorkspace(Closable):
    """Creates one workspace at its first use, and an executor for it if `executor` is None. It is thread-safe.

    Attributes:
        id: A random identifier.
        workspace: The workspace, once it has been created.
        is_closed: Whether `close` has been called.
    """

    def __init__(self, executor: Executor | None, workspace_options: dict[str, Any]) -> None:
        check_workspace_options(workspace_options)
        self.id = f"toolrun-{uuid.uuid4().hex}"
        self.workspace: Workspace | None = None
        self.is_closed = False
        self._executor = executor or Executor()
        self._owns_executor = executor is None
        self._workspace_options = workspace_options
        self._lock = threading.Lock()

    def ensure_workspace(self) -> Workspace:
        """Return the workspace. The first call blocks while `files` are copied."""
        with self._lock:
            if self.is_closed:
                raise ToolrunError(WORKSPACE_CLOSED_MESSAGE)
            self.workspace = self.workspace or self._executor.create_workspace(**self._workspace_options)
            return self.workspace

    async def ensure_workspace_async(self) -> Workspace:
        """The asynchronous version of `ensure_workspace`."""
        import asyncio

        return self.workspace or await asyncio.to_thread(self.ensure_workspace)

    def build_result(self, call: PendingCall) -> CommandResult[str]:
        """Return the redacted result of a command. If it has failed, its stderr ends with its denials."""
        assert self.workspace
        result = build_redacted_command_result(self.workspace, call)
        denial_lines = "".join(f"\n{denial}" for denial in result.denied) if result.exit_code else ""
        return CommandResult(result.exit_code, result.stdout, result.stderr + denial_lines)

    def redact_error(self, error: ToolrunError) -> list[str]:
        """Return the message, the stdout and the stderr of `error`, as a model may see them."""
        texts = [str(error), error.stdout, error.stderr]
        return [*map(create_redactor(self.workspace).redact_text, texts)] if self.workspace else texts

    @override
    def close(self) -> None:
        """Close the workspace, and the executor unless the caller supplied it."""
        with self._lock:
            self.is_closed = True
        if self.workspace:
            self.workspace.close()
        if self._owns_executor:
            self._executor.close()
