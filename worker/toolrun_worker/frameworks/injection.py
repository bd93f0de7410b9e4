"""Injected parameters: those whose values a framework supplies.

They are excluded from the tool's schema. Each call gets new substitute values, where the adapter can create them.
"""

from __future__ import annotations

import os
import re
import typing
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from toolrun_worker.arguments import signatures
from toolrun_worker.arguments.annotations import AnnotationScope, skip_type_checking
from toolrun_worker.errors import ToolLoadError
from toolrun_worker.frameworks import find_framework_adapter, open_webui
from toolrun_worker.frameworks.adapter import FrameworkAdapter, InjectionRequest, UnwrappedTool, ValueFactory

if TYPE_CHECKING:
    import ast


class InjectedParameters:
    """The injected parameters of `tool`. `adapter` is that of the framework that created the tool object, if any.

    Attributes:
        names: The names of all injected parameters.
        supplied_names: The names of those for which `create_values` has a substitute.

    Raises:
        ToolLoadError: A parameter has no substitute, and its default is a dependency marker.
    """

    def __init__(self, tool: UnwrappedTool, adapter: FrameworkAdapter | None, tool_name: str) -> None:
        wrapper_chain = signatures.get_wrapper_chain(tool.function)
        self._tool_name = tool_name
        self._instance = next((layer.__self__ for layer in wrapper_chain if hasattr(layer, "__self__")), None)
        self._factories: list[tuple[signatures.Parameter, Any]] = []
        self.names: list[str] = []
        factories_by_name = {**(adapter.injected_parameters if adapter else {}), **tool.injected_parameters}
        model_fields = getattr(tool.declared_schema, "model_fields", {})
        for parameter in signatures.get_parameters(tool.function):
            scope = AnnotationScope.from_owner(parameter.owner or wrapper_chain[-1])
            factories = [
                *_find_value_factories(parameter, scope, factories_by_name),
                # A declared model may carry the marker instead of the function's annotation.
                *_find_class_factories(getattr(model_fields.get(parameter.name), "metadata", [])),
            ]
            if not factories:
                continue
            self.names.append(parameter.name)
            if factory := next(filter(None, factories), None):
                self._factories.append((parameter, factory))
            elif _is_dependency_marker(parameter.default):
                raise ToolLoadError(
                    f"only the tool's framework can supply {parameter.name!r}: make it an ordinary parameter"
                )
        self.supplied_names = [parameter.name for parameter, _ in self._factories]

    def create_values(self, arguments: dict[str, Any]) -> dict[str, object]:
        """Return the value of each of `supplied_names` for one call with `arguments`."""
        call_id = f"call_{os.urandom(12).hex()}"
        return {
            parameter.name: factory(
                InjectionRequest(parameter.name, parameter.default, self._tool_name, call_id, arguments, self._instance)
            )
            for parameter, factory in self._factories
        }


def _find_value_factories(
    parameter: signatures.Parameter, scope: AnnotationScope, factories_by_name: Mapping[str, ValueFactory]
) -> Iterator[ValueFactory]:
    """Yield a factory, or None, for each rule that marks `parameter` as injected."""
    if parameter.name in factories_by_name:
        yield factories_by_name[parameter.name]
    if open_webui.is_injected(parameter.name):
        yield open_webui.get_value_factory(parameter.name)
    with skip_type_checking() as skipped_statements:
        components = list(_walk_annotation(parameter.annotation, scope))
    # A `TYPE_CHECKING` import normally waits until a call passes the parameter, but no call passes an injected one.
    # The framework may not be installed, so its import runs only if the imported name does not identify the class.
    imported_names = list(_iter_framework_names(parameter.annotation, skipped_statements))
    factories = [factory for name in imported_names for factory in _find_name_factories(name)]
    if imported_names and not factories:
        components = list(_walk_annotation(parameter.annotation, scope))
    yield from factories
    yield from _find_class_factories(components)
    if _is_dependency_marker(parameter.default):
        yield None


def _find_class_factories(components: list[Any]) -> Iterator[ValueFactory]:
    for component in components:
        for base in (component if isinstance(component, type) else type(component)).__mro__:
            yield from _find_name_factories(f"{base.__module__}.{base.__name__}")


def _find_name_factories(qualified_name: str) -> Iterator[ValueFactory]:
    adapter, class_name = find_framework_adapter(qualified_name), qualified_name.rpartition(".")[2]
    if adapter and class_name in adapter.injected_parameters:
        yield adapter.injected_parameters[class_name]


def _iter_framework_names(annotation: Any, statements: list[ast.stmt]) -> Iterator[str]:
    """Yield the qualified form of each name in `annotation` that one of `statements` imports from a framework."""
    for statement in statements:
        is_absolute_import = hasattr(statement, "names") and not getattr(statement, "level", 0)
        for alias in getattr(statement, "names", ()) if is_absolute_import else ():
            imported_name = ".".join(filter(None, (getattr(statement, "module", None), alias.name)))
            pattern = rf"(?<![\w.]){re.escape(alias.asname or alias.name)}\b([\w.]*)"
            qualified_names = (imported_name + attributes for attributes in re.findall(pattern, repr(annotation)))
            yield from filter(find_framework_adapter, qualified_names)


def _is_dependency_marker(default: object) -> bool:
    """Return whether `default` is a marker such as `Depends(connect)`, which the framework replaces with a value."""
    return any(base.__name__ == "Dependency" for base in type(default).__mro__)


def _walk_annotation(annotation: Any, scope: AnnotationScope, depth: int = 0) -> Iterator[Any]:
    """Yield the origin of `annotation` and, recursively, those of its type arguments."""
    # Resolve only the outer levels: a nested string may be a `Literal` value or a description, and a more deeply
    # nested forward reference may be recursive.
    if not depth or (depth == 1 and isinstance(annotation, typing.ForwardRef)):
        annotation, scope = scope.resolve_annotation(annotation)
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _walk_annotation(argument, scope, depth + 1)
