"""Builds a `LoadedTool` from a function or a framework's tool object."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from msgspec.structs import replace

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.arguments.signatures import get_wrapper_chain
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks import (
    find_class_adapter,
    find_framework_adapter,
    is_any_framework_imported,
    open_webui,
)
from toolrun_worker.frameworks.adapter import FrameworkAdapter, UnwrappedTool
from toolrun_worker.frameworks.injection import InjectedParameters
from toolrun_worker.frameworks.members import find_wrapped_function, is_unbound_method
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.load_specs import ToolLocator


def create_loaded_tool(
    tool: Any,
    locator: ToolLocator,
    validator_directory: str = "",
    name: str = "",
    get_instance: Callable[[], object] | None = None,
) -> LoadedTool:
    """Unwrap `tool`, find its injected parameters, and return it as a `LoadedTool` that is called `name`.

    The schema and description in `locator` take precedence over those that `tool` declares. `validator_directory`
    contains the JSON Schema library that validates arguments against a declared schema. If `tool` is a class
    member, `get_instance` returns the value for a `self` parameter that the framework has left unbound.

    Raises:
        ToolLoadError: `tool` is not callable, or has a parameter that only its framework can supply.
    """
    # Fast path: an ordinary function needs no adapter if no framework is in use.
    is_ordinary_function = type(tool) is FunctionType and not any(
        map(open_webui.is_injected, tool.__code__.co_varnames)
    )
    if is_ordinary_function and not is_any_framework_imported():
        loaded_tool = LoadedFunctionTool(
            tool, schema=locator.schema, validator_directory=validator_directory, description=locator.description
        )
        # An annotation may name a framework's type through a lazy or `TYPE_CHECKING` import.
        may_use_framework = is_any_framework_imported() or loaded_tool.has_deferred_parameters
        if not may_use_framework and not any(map(open_webui.is_injected, loaded_tool.parameter_names)):
            return loaded_tool
    tool = create_tool_object(tool)
    adapter = find_class_adapter(type(tool))
    if locator.wrapped_name and not adapter:
        unwrapped = _unwrap_tool(find_wrapped_function(tool, locator.wrapped_name), None)
    else:
        unwrapped = _unwrap_tool(tool, adapter)
    if get_instance and is_unbound_method(unwrapped.function):
        unwrapped = replace(unwrapped, function=MethodType(unwrapped.function, get_instance()))
    injected_parameters = InjectedParameters(unwrapped, adapter, name)
    declared_schema = locator.schema or unwrapped.declared_schema
    # Frameworks default to the whole docstring as the description. Discard such a description, so that the
    # docstring is parsed and its parameter sections go into the schema.
    is_description_docstring = (unwrapped.description or "").split() == (unwrapped.function.__doc__ or "").split()
    return LoadedFunctionTool(
        unwrapped.function,
        injected_names=injected_parameters.names,
        supplied_names=injected_parameters.supplied_names,
        create_supplied_values=injected_parameters.create_values,
        schema=declared_schema if isinstance(declared_schema, dict) else None,
        validator_directory=validator_directory,
        model=declared_schema if isinstance(declared_schema, type) else None,
        description=locator.description or (None if is_description_docstring else unwrapped.description),
    )


def create_tool_object(tool: Any) -> Any:
    """Return the object that a framework would create for the function `tool`, or else `tool` itself."""
    adapters = _find_imported_adapters(tool) if type(tool) is FunctionType and is_any_framework_imported() else ()
    return next(filter(None, (adapter.create_tool_object(tool) for adapter in adapters)), tool)


def _unwrap_tool(tool: Any, adapter: FrameworkAdapter | None) -> UnwrappedTool:
    if adapter and (unwrapped := adapter.unwrap_tool(tool)):
        return unwrapped
    if isinstance(tool, (FunctionType, MethodType)):
        results = (imported_adapter.unwrap_function(tool) for imported_adapter in _find_imported_adapters(tool))
        return next(filter(None, results), UnwrappedTool(tool))
    if not isinstance(tool, ModuleType) and (method := getattr(tool, "_run", None) or getattr(tool, "run", None)):
        description = getattr(tool, "description", None)
        return UnwrappedTool(
            method, description if isinstance(description, str) else None, getattr(tool, "args_schema", None)
        )
    if not callable(tool):
        raise ToolLoadError(f"the tool is an object of type {type(tool).__name__}, which cannot be called")
    return UnwrappedTool(tool)


def _find_imported_adapters(function: Any) -> list[FrameworkAdapter]:
    """Return the adapters of the frameworks whose modules, classes, functions or objects `function`'s module holds."""
    # Only exact types are inspected, because an attribute access could run the code of a proxy object.
    module_names = {
        value.__name__ if type(value) is ModuleType
        else value.__module__ if issubclass(type(value), (type, FunctionType))
        else type(value).__module__
        for value in getattr(get_wrapper_chain(function)[-1], "__globals__", {}).values()
    }  # fmt: skip
    adapters = filter(None, map(find_framework_adapter, sorted(map(str, module_names))))
    return list({id(adapter): adapter for adapter in adapters}.values())
