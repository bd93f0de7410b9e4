"""`ToolrunExecutor`: runs the code of a smolagents `CodeAgent` in a workspace. The agent's tools run in the host.

A value for the sandbox is pickled, so that an image or a data frame keeps its type. Nothing is unpickled in the host:
a value from the sandbox is plain data, in which a dict with one special key stands for an image or a host object.
"""

import io
import pickle
from types import BuiltinFunctionType, FunctionType
from typing import Any, override

from PIL import Image
from smolagents import AgentImage  # type: ignore[import-not-found]
from smolagents.local_python_executor import (  # type: ignore[import-not-found]
    DEFAULT_MAX_LEN_OUTPUT,
    CodeOutput,
    InterpreterError,
    PythonExecutor,
)
from smolagents.tools import validate_tool_arguments  # type: ignore[import-not-found]
from smolagents.utils import truncate_content  # type: ignore[import-not-found]

from toolrun.backends.common import check_workspace_options, create_redactor, read_script
from toolrun.errors import ToolrunError
from toolrun.executor import Executor
from toolrun.nested.host_function import bind_arguments
from toolrun.workspace.workspace import Workspace
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import normalize_value

# The instances of these packages hold only data. Any other object could hold a credential, so it is not pickled.
_DATA_PACKAGES = frozenset(
    {"builtins", "collections", "copyreg", "datetime", "decimal", "fractions", "uuid", "zoneinfo"}
    | {"PIL", "numpy", "pandas", "polars", "pyarrow"}
)


class _DataPickler(pickle.Pickler):
    """Replaces each object that is not from `_DATA_PACKAGES` with plain data, or with an index into `host_objects`."""

    def __init__(self, file: io.BytesIO, host_objects: list[object]) -> None:
        super().__init__(file, protocol=5)
        self._host_objects = host_objects

    @override
    def persistent_id(self, value: Any) -> tuple[str, object] | None:
        owner = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        if str(owner.__module__).partition(".")[0] in _DATA_PACKAGES:
            return None
        if isinstance(value, AgentImage):
            return "value", value.to_raw()
        return _convert_object(value, self._host_objects)


class ToolrunExecutor(PythonExecutor):  # type: ignore[misc]
    """A `PythonExecutor`, for `CodeAgent(executor=...)`. Variables and files last until `cleanup`.

    Args:
        executor: The executor that creates the workspace. The default is a new one, which `cleanup` closes.
        max_print_outputs_length: The number of characters at which the output of one step is truncated.
        **workspace_options: The arguments of `Executor.create_workspace`.

    Attributes:
        state: Has the output of the last step under "_print_outputs", where the agent reads it after an error.
    """

    def __init__(
        self,
        *,
        executor: Executor | None = None,
        max_print_outputs_length: int = DEFAULT_MAX_LEN_OUTPUT,
        **workspace_options: Any,
    ) -> None:
        check_workspace_options(workspace_options)
        self.state = {"_print_outputs": ""}
        self._executor = executor
        self._max_output_length = max_print_outputs_length
        self._workspace_options = workspace_options
        self._workspace: Workspace | None = None
        self._tools: dict[str, Any] = {}
        self._variables: dict[str, Any] = {}
        # The variables that the interpreter does not have yet. None if it has the tools and all variables.
        self._unsent_names: set[str] | None = set()
        # The objects that the code refers to by index.
        self._host_objects: list[object] = []
        self._final_answers: list[object] = []

    @property
    def workspace(self) -> Workspace:
        """The workspace of the code, which is created on first use."""
        if self._workspace is None:
            functions = {**(self._workspace_options.get("functions") or {}), "_call_agent_tool": self._call_tool}
            options: dict[str, Any] = self._workspace_options | {"functions": functions}
            self._workspace = (self._executor or Executor()).create_workspace(**options)
        return self._workspace

    def send_tools(self, tools: dict[str, Any]) -> None:
        """Make `tools`, which may include managed agents, callable by name in the following steps."""
        self._tools, self._unsent_names = dict(tools), self._unsent_names or set()

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Assign `variables` before the next step."""
        self._variables |= variables
        self._unsent_names = (self._unsent_names or set()) | variables.keys()

    def __call__(self, code_action: str) -> Any:
        """Run one step, and return its `CodeOutput`. Raise `InterpreterError` if the code fails."""
        self._final_answers.clear()
        redactor = create_redactor(self.workspace)
        try:
            if self._unsent_names is not None:
                variables = {name: self._export_value(self._variables[name]) for name in self._unsent_names}
                script_inputs = {"_tool_names": list(self._tools), "_variables": variables}
                self.workspace.run_code(read_script("agent_tools"), script_inputs)
                self._unsent_names = None
            call = self.workspace._send_code(code_action, None, None)
        except ToolrunError as error:
            self._store_output(redactor.redact_text(error.stdout + error.stderr))
            if error.state_lost:
                self._unsent_names = set(self._variables)
            message = f"{error}\n{getattr(error, 'traceback', '')}".rstrip()
            raise InterpreterError(redactor.redact_text(message)) from error
        logs = self._store_output(redactor.redact_text(call.get_output_text(1) + call.get_output_text(2)))
        if self._final_answers:
            return CodeOutput(self._final_answers[-1], logs, is_final_answer=True)
        value = redactor.redact_value(call.redactor.redact_value(call.unwrap_value()))
        return CodeOutput(value, logs, is_final_answer=False)

    def cleanup(self) -> None:
        """Close the workspace. A later step creates a new one."""
        workspace, self._workspace = self._workspace, None
        self._unsent_names, self._host_objects = set(self._variables), []
        if workspace:
            workspace.close()
            if self._executor is None:
                workspace.executor.close()

    def _store_output(self, text: str) -> str:
        self.state["_print_outputs"] = truncate_content(text, self._max_output_length)
        return self.state["_print_outputs"]

    def _call_tool(self, name: str, arguments: list[Any], keywords: dict[str, Any]) -> object:
        """The host function behind every tool of the agent."""
        if name not in self._tools:
            raise NameError(f"The agent has no tool named {name!r:.200}.")
        tool, arguments, keywords = self._tools[name], self._import_value(arguments), self._import_value(keywords)
        # As in `Tool.__call__`, one dict may hold all the arguments.
        is_one_dict = len(arguments) == 1 and not keywords and isinstance(arguments[0], dict)
        if is_one_dict and name != "final_answer" and arguments[0].keys() <= tool.inputs.keys():
            arguments, keywords = [], arguments[0]
        keywords = bind_arguments(list(tool.inputs), arguments, keywords)
        validate_tool_arguments(tool, keywords)
        if name != "final_answer":
            return self._export_value(tool(**keywords))
        self._final_answers.append(tool(**create_redactor(self.workspace).redact_value(keywords)))
        return None

    def _export_value(self, value: object) -> list[object]:
        """Return the pickle of `value` if it has one, and what to use if the sandbox cannot load that."""
        file = io.BytesIO()
        try:
            _DataPickler(file, self._host_objects).dump(value)
        except Exception:
            file = io.BytesIO()
        is_image = isinstance(value, Image.Image)
        return [file.getvalue(), _convert_object(value, self._host_objects, may_normalize=not is_image)]

    def _import_value(self, value: Any) -> Any:
        match value:
            case {"__toolrun_image__": bytes(data)}:
                return Image.open(io.BytesIO(data), formats=["PNG"])
            case {"__toolrun_reference__": int(index)}:
                return self._host_objects[index]
            case dict():
                return {key: self._import_value(member) for key, member in value.items()}
            case list():
                return list(map(self._import_value, value))
        return value


def _convert_object(value: object, host_objects: list[object], may_normalize: bool = True) -> tuple[str, object]:
    """Return `value` as plain data if possible, or else add it to `host_objects` and return a reference."""
    try:
        if may_normalize:
            return "value", normalize_value(value)
    except SerializationError:
        pass
    host_objects.append(value)
    return "reference", (len(host_objects) - 1, type(value).__name__)
