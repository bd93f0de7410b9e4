"""`ServedWorkspace`: the workspace of `toolrun serve --workspace`, whose code can call the served tools."""

from typing import Any

import msgspec

from toolrun.adapters.model_calls import ModelCallResult
from toolrun.adapters.tool_selection import ExposedSpec
from toolrun.errors import ToolrunError
from toolrun.integrations.mcp.tool_catalog import ToolCatalog
from toolrun.nested.functions import NestedFunctions, build_python_name
from toolrun.workspace import model_interface
from toolrun.workspace.workspace import Workspace

_MAX_NESTED_CALLS = 1000


class ServedWorkspace:
    """Keeps the callable tools of `workspace` equal to those of `catalog`, which change when a file is edited.

    Attributes:
        own_tool_names: `run_python`, and with `has_shell` also `run_shell`.
    """

    def __init__(self, workspace: Workspace, catalog: ToolCatalog, has_shell: bool = False) -> None:
        self.own_tool_names = [model_interface.PYTHON_TOOL_NAME]
        if has_shell:
            self.own_tool_names.append(model_interface.SHELL_TOOL_NAME)
        self._workspace = workspace
        self._catalog = catalog
        # By Python name.
        self._tool_names: dict[str, str] = {}

    def build_specs(self, tool_specs: list[ExposedSpec]) -> list[ExposedSpec]:
        """Return the specs of `own_tool_names`, given those of the listed tools."""
        self._update_tools()
        specs_by_tool = {self._catalog.exposed_tools.get(spec.name): spec for spec in tool_specs}
        callable_specs = [
            msgspec.structs.replace(specs_by_tool[tool_name], name=python_name)
            for python_name, tool_name in self._tool_names.items()
            if tool_name in specs_by_tool
        ]
        specs = [model_interface.build_python_spec(self._workspace, callable_specs), model_interface.SHELL_TOOL_SPEC]
        return [spec for spec in specs if spec.name in self.own_tool_names]

    async def run_tool(self, name: str, arguments: dict[str, Any]) -> ModelCallResult | ToolrunError:
        """Run a client's call of one of `own_tool_names`, and return the redacted result or error."""
        self._update_tools()
        return await model_interface.run_tool_async(self._workspace, name, arguments)

    def _update_tools(self) -> None:
        # If two tools have the same Python name, the one that already has that name comes last and keeps it.
        sorted_names = sorted(self._catalog.exposed_tools.values(), key=lambda name: (name.isidentifier(), name))
        tool_names = {build_python_name(name): name for name in sorted_names}
        if tool_names != self._tool_names:
            executor, self._tool_names = self._workspace.executor, tool_names
            self._workspace._nested_functions = NestedFunctions(executor, tool_names.values(), None, _MAX_NESTED_CALLS)
