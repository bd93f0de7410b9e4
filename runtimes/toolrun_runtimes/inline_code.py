"""The runtime of `Executor.run_code` and of workspaces."""

from typing import override

from toolrun_runtimes.base import BuiltinTool
from toolrun_runtimes.environments import RequirementSet, prepare_environment
from toolrun_runtimes.launch import LaunchSpec, SetupOptions
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME, InlineCodeSpec, WorkspaceSpec


class InlineCodeTool(BuiltinTool):
    """The built-in tool that runs a string of code. It has no files, and only the user's requirements.

    Its workers run `imports`, a result of `find_leading_imports`, when they start.
    """

    name = location = CODE_TOOL_NAME
    description = "Runs Python source code."
    tool_names = (CODE_TOOL_NAME,)
    spec_type: type[InlineCodeSpec | WorkspaceSpec] = InlineCodeSpec

    def __init__(self, imports: tuple[str, ...] = ()) -> None:
        self.imports = imports
        self.key = " ".join([CODE_TOOL_NAME, *imports])

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        interpreter, venv = prepare_environment(RequirementSet(), options)
        return LaunchSpec(self.spec_type(self.imports), (), interpreter, venv)


class WorkspaceTool(InlineCodeTool):
    """The interpreter of a workspace. It has the name, the environment and the stored grants of `InlineCodeTool`."""

    replica_limit = 1
    spec_type = WorkspaceSpec
