"""`ToolrunSandboxProvider`: runs the code of FastMCP's code mode in a workspace."""

import asyncio
from collections.abc import Callable
from typing import Any

from toolrun.backends.common import check_workspace_options, create_redactor, read_script
from toolrun.errors import ToolrunError
from toolrun.executor import Executor


class ToolrunSandboxProvider:
    """A `SandboxProvider`, for `CodeMode(sandbox_provider=...)`. Each execution has a new workspace.

    Args:
        executor: The executor that creates the workspaces. The default is a new one, which `close` closes.
        **workspace_options: The arguments of `Executor.create_workspace`. The code must await every function.
    """

    def __init__(self, *, executor: Executor | None = None, **workspace_options: Any) -> None:
        check_workspace_options(workspace_options)
        self.executor = executor or Executor()
        self._owns_executor = executor is None
        self._workspace_options = workspace_options

    async def run(
        self,
        code: str,
        *,
        inputs: dict[str, Any] | None = None,
        external_functions: dict[str, Callable[..., Any]] | None = None,
    ) -> Any:
        """Run code that may use `await` and `return` at its top level.

        Args:
            code: The source.
            inputs: Maps variable names to their initial values.
            external_functions: Maps names to the functions that the code may await.

        Returns:
            The value of the `return` statement, or of the final expression.

        Raises:
            fastmcp.exceptions.ToolError: The code failed. FastMCP shows the message to the model.
        """
        functions = {**(self._workspace_options.get("functions") or {}), **(external_functions or {})}
        options: dict[str, Any] = self._workspace_options | {"functions": functions}
        workspace = await asyncio.to_thread(self.executor.create_workspace, **options)
        redactor = create_redactor(workspace)
        script_inputs = {"_code": code, "_inputs": inputs or {}}
        try:
            async with workspace:
                call = await workspace._send_code_async(read_script("code_mode"), script_inputs, None)
        except ToolrunError as error:
            from fastmcp.exceptions import ToolError  # type: ignore[import-not-found]

            raise ToolError(redactor.redact_text(str(error))) from error
        return redactor.redact_value(call.redactor.redact_value(call.unwrap_value()))

    def close(self) -> None:
        """Close the executor, unless the caller supplied it."""
        if self._owns_executor:
            self.executor.close()
