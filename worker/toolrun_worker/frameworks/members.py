"""Finds a tool in a class, a toolset or a wrapper object of an unknown library."""

from __future__ import annotations

import abc
import gc
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from toolrun_worker.arguments.signatures import get_parameters
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks import find_class_adapter, open_webui

# Enough for an object, its `__dict__`, and one nested object with its own.
_MAX_WRAPPER_DEPTH = 4


def find_member_tool(owner: Any, name: str, get_instance: Callable[[], Any]) -> object:
    """Return the tool `name` of `owner`, which is a class, an instance, a toolset or an agent.

    `get_instance` returns the instance of `owner`. It is not called for a member that needs none.

    Raises:
        ToolLoadError: `owner` belongs to a framework, and has not registered that tool.
    """
    is_class = isinstance(owner, type)
    adapter = find_class_adapter(owner if is_class else type(owner))
    if adapter and adapter.get_member_tools and (tools := adapter.get_member_tools(get_instance())) is not None:
        if name not in tools:
            raise ToolLoadError(
                f"the {type(get_instance()).__name__} object has not registered the tool {name!r}: enable it in the "
                f"constructor's arguments. Registered tools: {', '.join(tools) or 'none'}"
            )
        return tools[name]
    return getattr(owner if is_class and not _needs_instance(owner, name) else get_instance(), name)


def _needs_instance(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    if cls.__name__ == open_webui.TOOLKIT_CLASS_NAME:
        return True
    if isinstance(member, FunctionType):
        return is_unbound_method(member)
    # A framework's tool object is bound after it has been unwrapped.
    return not (isinstance(member, (staticmethod, classmethod)) or find_class_adapter(type(member)))


def is_unbound_method(function: Any) -> bool:
    """Return whether the first parameter of `function` is `self`."""
    return [parameter.name for parameter in get_parameters(function)[:1]] == ["self"]


def instantiate_tool_class(tool_class: Any) -> Any:
    """Instantiate `tool_class` without arguments."""
    # PraisonAI documents classes that define only `_run`, although `run` is abstract in its base class.
    if "run" in getattr(tool_class, "__abstractmethods__", ()) and hasattr(tool_class, "_run"):
        tool_class.run = tool_class._run
        abc.update_abstractmethods(tool_class)
    return tool_class()


def find_wrapped_function(wrapper: object, function_name: str) -> object:
    """Return the function `function_name` that `wrapper` holds, or else `wrapper` itself.

    The wrapper's library is unknown, so the function may be in any attribute, slot or item.
    """
    values = [wrapper]
    for _ in range(_MAX_WRAPPER_DEPTH):
        # Classes, modules and functions refer to entire namespaces.
        values = gc.get_referents(*(value for value in values if not _is_namespace_owner(value)))
        for value in values:
            if isinstance(value, (FunctionType, MethodType)) and value.__name__ == function_name:
                return value
    return wrapper


def _is_namespace_owner(value: object) -> bool:
    return isinstance(value, (type, ModuleType, FunctionType))
