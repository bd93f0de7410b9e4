"""`Tool` and `ToolRegistry`, which turn functions of the host program into tools that run in workers."""

from __future__ import annotations

import builtins
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, override
from weakref import WeakKeyDictionary

from toolrun.discovery.docstrings import apply_docstring_descriptions
from toolrun.discovery.sources import BaseSource, StaticSource
from toolrun.errors import SetupError, ToolrunError
from toolrun.resolver.proxy_functions import get_proxied_tool
from toolrun.resolver.tool_resolver import ToolResolver, attach_callbacks
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.host_functions.functions import HostFunction, HostFunctionRegistry, group_by_state
from toolrun_runtimes.host_functions.serialization import get_defining_module
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.arguments.annotations import skip_type_checking
from toolrun_worker.frameworks.unwrapping import create_loaded_tool
from toolrun_worker.protocol.load_specs import ToolLocator

if TYPE_CHECKING:
    from toolrun.policy import Policy

# The function of every live `Tool`, so that tools that share state can be assigned to the same worker.
_functions_by_tool: WeakKeyDictionary[Tool, HostFunction] = WeakKeyDictionary()
_functions_lock = threading.Lock()


class Tool:
    """A function of the host program, with a name, a description and a JSON Schema.

    The function runs in a sandboxed worker, on a copy of the objects that it references. Its changes to them persist
    in that worker, and are not visible in the host process.

    Args:
        name: The tool name.
        description: The description for a model. Defaults to the docstring of `function`.
        parameters: The JSON Schema of the arguments. By default it is inferred from `function`.
        function: The implementation. Without one, the tool can be described but not executed.
        policy: The permissions and limits of this tool.

    Attributes:
        name: The tool name.
        description: The description, or an empty string.
        policy: The `policy` argument.

    Raises:
        TypeError: `name`, `description` or `parameters` has the wrong type.
        ValueError: `function` is not callable, or is a proxy function.
        SetupError: `function` references an object that cannot be serialized, such as a lock.
    """

    def __init__(
        self,
        name: str,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        function: Callable[..., Any] | None = None,
        policy: Policy | None = None,
    ) -> None:
        if not (isinstance(name, str) and isinstance(description or "", str) and isinstance(parameters or {}, dict)):
            raise TypeError(
                "`name` and `description` must be strings, and `parameters` must be a dict. "
                "Pass the function by keyword: `Tool('add', function=add)`"
            )
        if get_proxied_tool(function):
            raise ValueError(
                f"the function of {name!r} is a proxy function, which already runs in a worker: call it directly"
            )
        if function is not None and not callable(function):
            raise ValueError(f"the function of {name!r} must be callable, got {type(function).__name__}")
        self.name = name
        self.description = description or (function and inspect.getdoc(function)) or ""
        self.policy = policy
        self._parameters = parameters
        self._resolver: ToolResolver | None = None
        try:
            self.host_function = (
                None if function is None else HostFunction(name, function, description, parameters, policy)
            )
        except SetupFailure as error:
            raise SetupError(str(error), tool=name) from None
        if self.host_function:
            with _functions_lock:
                _functions_by_tool[self] = self.host_function

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the arguments: the declared one, or else one inferred from the function."""
        if self._parameters is None:
            function: Any = self.host_function.callable if self.host_function else lambda: None
            self._parameters = infer_parameters_from_function(function)
        return self._parameters

    @property
    def function(self) -> Callable[..., Any] | None:
        """A proxy function that runs the tool in its worker, or None if the tool has no function."""
        if self.host_function is None:
            return None
        return self._get_resolver().resolve(self.name, instantiate=True)

    async def execute(self, /, **arguments: Any) -> Any:
        """Run the tool in its worker.

        Args:
            **arguments: The tool's arguments.

        Returns:
            The tool's return value.

        Raises:
            RuntimeError: The tool has no function.
            ToolrunError: The call failed. See `Executor.run` for the subclasses.
        """
        if self.host_function is None:
            raise RuntimeError(f"the tool {self.name!r} has no function to execute")
        return await self._get_resolver().executor.arun(self.name, arguments)

    def to_api_format(self) -> dict[str, Any]:
        """Return a dict with the keys `name`, `description` and `parameters`."""
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    def __repr__(self) -> str:
        return f"Tool(name={self.name!r})"

    def _get_resolver(self) -> ToolResolver:
        """Return the resolver of this tool and all tools that share state with it. It lives as long as they do."""
        with _functions_lock:
            if self._resolver is None:
                tools_by_function = {function: tool for tool, function in _functions_by_tool.items()}
                state_group = next(
                    members for members, _ in group_by_state(list(tools_by_function)) if self.host_function in members
                )
                # If names collide, this tool takes precedence. A tool that is displaced creates its own resolver later.
                functions_by_name = {function.name: function for function in (*state_group, _functions_by_tool[self])}
                definitions = map(HostFunctionRegistry().add_function, functions_by_name.values())
                resolver = ToolResolver(sources=[StaticSource("Tool", definitions)])
                for function in functions_by_name.values():
                    tools_by_function[function]._resolver = resolver
            assert self._resolver
            return self._resolver


class ToolRegistry:
    """A collection of `Tool` objects by name, for `ToolResolver(registry=...)`.

    Registering a name again replaces the tool. A registry supports `len`, `in` (by name) and iteration (over tools).
    Each function runs in a sandboxed worker, so its changes to state are not visible in the host process.
    """

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._lock = threading.Lock()
        self.source = _RegisteredFunctionSource()
        attach_callbacks([self.source])

    def add(self, tool: Tool | Callable[..., Any]) -> None:
        """Register a tool. `register` is the same method.

        Args:
            tool: A `Tool`, or a callable, which is registered under its `name` or `__name__` attribute.

        Raises:
            TypeError: `tool` is not callable, or has no name.
            ValueError: `tool` is a proxy function.
            SetupError: `tool` references an object that cannot be serialized.
        """
        if not isinstance(tool, Tool):
            if not callable(tool):
                raise TypeError(f"`tool` must be a Tool or a callable, got {type(tool).__name__}")
            if not (name := getattr(tool, "name", None) or getattr(tool, "__name__", None)):
                raise TypeError(f"the {type(tool).__name__} object has no name: use `register_function(name, ...)`")
            tool = Tool(name, function=tool)
        with self._lock:
            self._tools[tool.name] = tool
            self.source.functions.remove_function(tool.name)
            if tool.host_function:
                self.source.functions.add_function(tool.host_function)
        self.source.notify_subscribers()

    register = add

    def register_function(self, name: str, func: Callable[..., Any]) -> None:
        """Register a function under an explicit name.

        Args:
            name: The tool name.
            func: The implementation.

        Raises:
            ValueError: `func` is not callable, or is a proxy function.
            SetupError: `func` references an object that cannot be serialized.
        """
        if not callable(func):
            raise ValueError(f"cannot register {name!r}: `func` must be callable, got {type(func).__name__}")
        self.add(Tool(name, function=func))

    def register_from_module(self, module: object) -> builtins.list[str]:
        """Register the functions in a module's `__all__`, or else the public functions that it defines.

        Args:
            module: An imported module. A package also defines the functions that it imports from its submodules.

        Returns:
            The registered names, sorted.

        Raises:
            SetupError: A function references an object that cannot be serialized. No function is registered.
        """
        exported_names = getattr(module, "__all__", None)
        members = inspect.getmembers(module, lambda member: callable(member) and not inspect.isclass(member))
        tools = [
            Tool(name, function=member)
            for name, member in members
            if (
                name in exported_names
                if exported_names is not None
                else not name.startswith("_") and _is_defined_in(member, module)
            )
        ]
        for tool in tools:
            self.add(tool)
        return [tool.name for tool in tools]

    def remove(self, name: str) -> bool:
        """Unregister a tool.

        Args:
            name: The tool name.

        Returns:
            Whether the tool was registered.
        """
        with self._lock:
            self.source.functions.remove_function(name)
            was_registered = self._tools.pop(name, None) is not None
        self.source.notify_subscribers()
        return was_registered

    def clear(self) -> None:
        """Unregister all tools."""
        for tool in self.list():
            self.remove(tool.name)

    def get(self, name: str) -> Tool | None:
        """Look up a registered tool.

        Args:
            name: The tool name.

        Returns:
            The tool, or None if `name` is not registered.
        """
        return self._tools.get(name)

    def list(self) -> builtins.list[Tool]:
        """Return the tools in registration order."""
        with self._lock:
            return builtins.list(self._tools.values())

    def to_api_format(self) -> builtins.list[dict[str, Any]]:
        """Return the result of `Tool.to_api_format` for each tool."""
        return [tool.to_api_format() for tool in self.list()]

    def set_resolver(self, resolver: ToolResolver) -> None:
        """Make this registry's tools available to a resolver, in addition to any resolvers that already use it.

        Args:
            resolver: The resolver. The registry holds only a weak reference to it.
        """
        resolver.attach_registry(self)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.list())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools


def infer_parameters_from_function(function: Callable[..., Any]) -> dict[str, Any]:
    """Infer the JSON Schema that a worker would validate a function's arguments against.

    Args:
        function: The function. If its annotations need imports under `TYPE_CHECKING`, a temporary worker runs them.

    Returns:
        An object schema with `properties` and `required`. Parameter descriptions include those in the docstring.
    """
    with skip_type_checking() as skipped_statements:
        describe_response = create_loaded_tool(function, ToolLocator(None, "")).describe_tool()
    schema = _infer_schema_in_worker(function) if skipped_statements else None
    schema = schema or apply_docstring_descriptions(describe_response)["input_schema"]
    return {"type": "object", "properties": {}, "required": [], **schema}


class _RegisteredFunctionSource(BaseSource):
    """Provides the functions of one `ToolRegistry`."""

    name = "wrapper-registry"
    is_exposed_by_default = True

    def __init__(self) -> None:
        self.functions = HostFunctionRegistry()

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        return self.functions.get_tool(name)

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return [*self.functions.list_tools()]


def _infer_schema_in_worker(function: Callable[..., Any]) -> dict[str, Any] | None:
    """Return the schema, or None on failure. The host must not run imports under `TYPE_CHECKING`, but a worker can."""
    name = getattr(function, "__name__", "function")
    try:
        with ToolResolver(
            sources=[StaticSource("Tool", [HostFunctionRegistry().add_function(HostFunction(name, function))])]
        ) as resolver:
            return resolver.executor.describe(name).input_schema
    except (SetupFailure, ToolrunError) as error:
        log_warning(f"The schema of `{name}` omits the types that are imported under `TYPE_CHECKING`: {error}")
        return None


def _is_defined_in(function: object, module: object) -> bool:
    """Return whether `module` or one of its submodules defines `function`. True if `module` is not a module."""
    return not inspect.ismodule(module) or f"{get_defining_module(function)}.".startswith(f"{module.__name__}.")
