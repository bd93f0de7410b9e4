"""The interface that each framework adapter implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from msgspec import Struct

from toolrun_worker.protocol.declarations import ToolDeclaration


class InjectionRequest(Struct, frozen=True):
    """Describes the injected parameter and the call for which a `ValueFactory` creates a value."""

    parameter_name: str
    # The parameter's default, or `NO_DEFAULT`.
    default: Any
    tool_name: str
    # Unique to the call, and equal for all of its parameters.
    call_id: str
    # The arguments that the caller passed.
    arguments: dict[str, Any]
    # The object whose method is the tool, or None.
    instance: Any = None


# Creates the value of an injected parameter for one call. None means that only the framework can supply the value.
ValueFactory = Callable[[InjectionRequest], object] | None


class UnwrappedTool(Struct, frozen=True):
    """The function that a framework's tool object wraps, with the description and schema that the object declares."""

    function: Callable[..., Any]
    description: str | None = None
    # A JSON Schema or a pydantic model.
    declared_schema: Any = None
    # The parameters that this tool object injects, by name, in addition to those of its adapter.
    injected_parameters: Mapping[str, ValueFactory] = {}


class Registration(Struct, frozen=True):
    """A declaration that one object makes about a tool."""

    # The tool objects, functions or tool names to which the declaration applies.
    targets: tuple[object, ...]
    declaration: ToolDeclaration = ToolDeclaration()
    # Converts a return value to an instance of `declaration.output_schema`.
    build_structured_content: Callable[[object], Any] | None = None
    # Returns a declaration that replaces `declaration`. It runs the tool's code, so only a worker may call it.
    check: Callable[[], ToolDeclaration] | None = None


class ResultParts(Struct, frozen=True):
    """What a model receives of a framework's result type."""

    # A value, or a list of content blocks.
    content: Any
    structured_content: Any = None
    is_error: bool = False


class FrameworkAdapter(Struct, frozen=True):
    """How to recognize and call the tools of one framework."""

    # The base classes of tool classes.
    base_class_names: tuple[str, ...] = ()
    # The constructors and decorators that create a tool from a function. A name may be dotted: `Tool.from_function`.
    builder_names: tuple[str, ...] = ()
    # The base classes of toolkits: classes whose registered methods are tools.
    toolkit_class_names: tuple[str, ...] = ()
    # Whether the framework's classes named `*Tool` can run without an agent or a model provider.
    has_prebuilt_tools: bool = False
    # Whether undecorated functions are still tools in a file that defines tool classes.
    mixes_functions_and_classes: bool = False
    # Whether undecorated functions are still tools in a file that passes other functions to a builder.
    mixes_functions_and_builders: bool = False
    # Whether ordinary functions are tools, and receive the injected parameters that are keyed by parameter name.
    injects_into_functions: bool = False
    # Whether a tool's function receives one dict of arguments, so that its signature is not that of the tool.
    passes_argument_dict: bool = False
    # Unwraps an instance of a framework class. If it returns None, the instance's `_run` or `run` method is used.
    unwrap_tool: Callable[[Any], UnwrappedTool | None] = lambda tool: None
    # Unwraps an ordinary function whose module imports the framework. It returns None for a function that it ignores.
    unwrap_function: Callable[[Any], UnwrappedTool | None] = lambda function: None
    # Returns the tool object that the framework would create for such a function, if its results need one, or None.
    create_tool_object: Callable[[Any], object] = lambda function: None
    # Returns the tools of a toolkit, a toolset or an agent by name, or None for any other object.
    get_member_tools: Callable[[Any], Mapping[str, Any] | None] | None = None
    # The parameters that the framework injects, keyed by parameter name or by the name of a class in the annotation.
    injected_parameters: Mapping[str, ValueFactory] = {}
    # Returns what an instance of a framework class declares about tools, except for an approval attribute of its own.
    list_registrations: Callable[[Any], Iterable[Registration]] = lambda instance: ()
    # Takes a return value and its tool. Returns None unless the framework gives a model only a part of that value.
    split_result: Callable[[Any, Any], ResultParts | None] = lambda result, tool: None
    # The distribution that provides each module of the framework, and each library that its tools expect to be
    # present. It is installed if a tool of this framework imports that module without declaring it. A key
    # may be dotted, such as `google.adk`. The framework's own dependencies need no entry.
    distributions_by_module: Mapping[str, str] = {}


def get_agent_tools(agent: Any) -> dict[str, Any] | None:
    """Return the items of the list `agent.tools` by name, or None if there is no such list."""
    if not isinstance(tools := getattr(agent, "tools", None), list):
        return None
    return {getattr(tool, "name", None) or getattr(tool, "__name__", ""): tool for tool in tools}
