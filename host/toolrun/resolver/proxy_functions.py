"""Proxy functions: callables that have a tool's name, docstring and signature, and forward each call to its worker."""

import keyword
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from toolrun.adapters.model_calls import send_model_call, send_model_call_async
from toolrun.errors import InvalidArguments
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.source_files.signatures import StaticSignature
from toolrun_worker.serialization.sentinels import is_sentinel

if TYPE_CHECKING:
    from toolrun.resolver.tool_resolver import ToolResolver

_JSON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
# `(**arguments)`, for a tool whose parameters are unknown or cannot be expressed as a Python signature.
_FALLBACK_SIGNATURE = Signature([Parameter("arguments", Parameter.VAR_KEYWORD)])


def get_proxied_tool(function: object) -> ToolDefinition | None:
    """Return the tool that `function` calls, or None if it is not a proxy function."""
    tool = getattr(function, "__toolrun_tool__", None)
    return tool if isinstance(tool, ToolDefinition) else None


def create_proxy_function(resolver: ToolResolver, tool: ToolDefinition) -> Callable[..., Any]:
    """Return a function that runs `tool` on the executor of `resolver`.

    A framework calls the function for a model, so the tool's declared approval and availability apply.
    The function calls the tool by name, so after `resolver.invalidate()` it runs the current definition of that name.
    For a tool class, its attribute `tool_class` is a proxy class whose constructor returns the function.
    """
    name = tool.name
    static_signature = _get_static_signature(tool)
    has_placeholders = bool(_get_placeholder_defaults(static_signature))

    def build_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not args and not has_placeholders:
            return kwargs
        current_tool = resolver.find_tool(name)
        current_signature = static_signature if current_tool is tool else _get_static_signature(current_tool)
        arguments = _bind_arguments(name, current_signature.signature, args, kwargs)
        # Frameworks pass the defaults of the signature explicitly. Omit placeholders so that the real defaults apply.
        placeholders = _get_placeholder_defaults(current_signature)
        return {
            key: value
            for key, value in arguments.items()
            if key not in placeholders or type(value) is not type(placeholders[key]) or value != placeholders[key]
        }

    def call_tool(*args: Any, **kwargs: Any) -> Any:
        call, result = send_model_call(resolver.executor, name, build_arguments(args, kwargs))
        call.unwrap_value()
        return result.value

    async def call_tool_async(*args: Any, **kwargs: Any) -> Any:
        call, result = await send_model_call_async(resolver.executor, name, build_arguments(args, kwargs))
        call.unwrap_value()
        return result.value

    proxy: Any = call_tool_async if static_signature.is_async else call_tool
    proxy.__name__ = proxy.__qualname__ = proxy.name = name
    proxy.__doc__ = proxy.description = tool.description
    proxy.__signature__ = static_signature.signature
    proxy.__annotations__ = _collect_annotations(static_signature.signature)
    proxy.__toolrun_tool__ = tool
    if tool.class_name:
        proxy.run = proxy._run = proxy
        members = {"name": name, "description": tool.description, "__doc__": tool.description, "__toolrun_tool__": tool}
        methods = {"__new__": lambda cls: proxy, "run": staticmethod(proxy), "_run": staticmethod(proxy)}
        proxy.tool_class = type(tool.class_name, (), members | methods)
    return proxy  # type: ignore[no-any-return]


def _get_placeholder_defaults(static_signature: StaticSignature) -> dict[str, Any]:
    """Return the defaults that represent an omitted argument and must not be sent as values, by parameter name."""
    return {
        name: parameter.default
        for name, parameter in static_signature.signature.parameters.items()
        if name in static_signature.computed_default_names or is_sentinel(parameter.default)
    }


def _get_static_signature(tool: ToolDefinition) -> StaticSignature:
    if (schema := tool.get_declared_schema()) is not None:
        return StaticSignature(_convert_schema_to_signature(schema))
    return tool.get_signature() or StaticSignature(_FALLBACK_SIGNATURE)


def _convert_schema_to_signature(schema: Mapping[str, Any]) -> Signature:
    properties, required_names = schema.get("properties"), schema.get("required", ())
    if not isinstance(properties, dict) or not properties or not isinstance(required_names, list | tuple):
        return _FALLBACK_SIGNATURE
    if not all(
        name.isidentifier() and not keyword.iskeyword(name) and isinstance(property_schema, dict)
        for name, property_schema in properties.items()
    ):
        return _FALLBACK_SIGNATURE
    parameters = [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if name in required_names else property_schema.get("default"),
            annotation=_JSON_TYPES.get(str(property_schema.get("type")), Any),
        )
        for name, property_schema in properties.items()
    ]
    return Signature(sorted(parameters, key=lambda parameter: parameter.name not in required_names))


def _collect_annotations(signature: Signature) -> dict[str, Any]:
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    return {name: annotation for name, annotation in annotations.items() if annotation is not Parameter.empty}


def _bind_arguments(
    tool_name: str, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return `args` and `kwargs` as one dict, by parameter name."""
    try:
        positional_arguments = signature.bind_partial(*args).arguments
    except TypeError as error:
        raise InvalidArguments(f"{tool_name}: {error}: use keyword arguments", tool=tool_name) from None
    if duplicate_names := positional_arguments.keys() & kwargs.keys():
        raise InvalidArguments(
            f"{tool_name}: {min(duplicate_names)!r} is passed both by position and by keyword", tool=tool_name
        )
    return positional_arguments | kwargs
