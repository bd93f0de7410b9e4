"""Reads what a tool declares about a model's use of it: approval, availability, and the fields of an MCP tool.

Many decorators return the function unchanged, and keep its options in a server, a toolset or an agent. The options are
therefore read from every object of a framework or of the project that the tool's modules refer to.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from msgspec.structs import replace

from toolrun_worker.arguments.parameters import get_wrapper_chain
from toolrun_worker.frameworks import find_class_adapter
from toolrun_worker.frameworks.adapter import Registration
from toolrun_worker.protocol.declarations import ToolDeclaration

# An object needs approval if one of these attributes is true. A predicate counts as true, since it takes a context.
APPROVAL_ATTRIBUTES = (
    *("needs_approval", "requires_approval", "require_approval", "approval_required", "_agno_approval_type"),
    *("needs_confirmation", "requires_confirmation", "require_confirmation", "_require_confirmation"),
    *("requires_user_input", "external_execution", "approval_mode"),
)
_NO_APPROVAL_VALUES = (False, "", "never", "never_require")
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset, MethodType)


class RegistrationIndex:
    """The registrations that are reachable from the modules `module_names`. They are collected on first use."""

    def __init__(self, module_names: list[str]) -> None:
        self._module_names = module_names
        self._registrations_by_key: dict[object, list[Registration]] | None = None

    def find_registrations(self, tool: Any, name: str) -> list[Registration]:
        """Return the result of `find_unchecked_registrations`, after running each availability check."""
        registrations = [
            replace(registration, declaration=registration.check()) if registration.check else registration
            for registration in self.find_unchecked_registrations(tool, name)
        ]
        if merge_declarations(registrations).unavailable_reason:
            # The host asks again about an unavailable tool, whose options may have changed by then.
            self._registrations_by_key = None
        return registrations

    def find_unchecked_registrations(self, tool: Any, name: str) -> list[Registration]:
        """Return the registrations of `tool`, which is a function or a tool object that is listed as `name`."""
        if self._registrations_by_key is None:
            self._registrations_by_key = self._collect_registrations()
        by_key = self._registrations_by_key
        return [*by_key.get(_get_target_key(tool), ()), *by_key.get(name, ()), *_list_own_registrations(tool)]

    def _collect_registrations(self) -> dict[object, list[Registration]]:
        namespaces = [getattr(sys.modules.get(name), "__dict__", {}) for name in self._module_names]
        registrations_by_key: dict[object, list[Registration]] = {}
        for instance in list_reachable_instances(namespaces, self._module_names):
            for registration in list_registrations(instance):
                for key in set(map(_get_target_key, registration.targets)):
                    registrations_by_key.setdefault(key, []).append(registration)
        return registrations_by_key


def list_registrations(instance: Any) -> Iterator[Registration]:
    """Yield what `instance` declares about itself, or about the tools that it holds."""
    values = (_get_attribute(instance, name) for name in APPROVAL_ATTRIBUTES)
    # The name `approval` is too common for any value other than True to count.
    if any(map(is_approval_value, values)) or _get_attribute(instance, "approval") is True:
        yield Registration(list_targets(instance), ToolDeclaration(needs_approval=True))
    if adapter := find_class_adapter(type(instance)):
        yield from adapter.list_registrations(instance)


def _list_own_registrations(tool: Any) -> Iterator[Registration]:
    """Yield what `tool`, each callable that it wraps, and the owner of a bound method declare about themselves."""
    # A decorator may store the options in an attribute of the function.
    attributes = vars(tool).values() if isinstance(tool, (FunctionType, MethodType)) else ()
    targets = list_targets(tool)
    callables = [item for target in targets for item in get_wrapper_chain(target)]
    for instance in (*callables, *(value for value in attributes if find_class_adapter(type(value)))):
        for registration in list_registrations(instance):
            if any(target is instance for target in registration.targets):
                yield registration
    # An owner may have an unrelated method with such a name, so only the value True counts.
    owners = [item.__self__ for item in callables if isinstance(item, MethodType)]
    if any(_get_attribute(owner, name) is True for owner in owners for name in APPROVAL_ATTRIBUTES):
        yield Registration((tool,), ToolDeclaration(needs_approval=True))
    # In an object that wraps no function, such an attribute may be the tool's own state.
    has_options = isinstance(tool, FunctionType) or len(targets) > 1
    if has_options and any(_get_attribute(tool, name) is False for name in ("enabled", "is_enabled")):
        yield Registration((tool,), ToolDeclaration(unavailable_reason="it is disabled"))


def merge_declarations(registrations: list[Registration]) -> ToolDeclaration:
    """Return the declaration in which each field has the first value that a registration sets."""
    declaration = ToolDeclaration()
    for registration in reversed(registrations):
        fields = {name: getattr(registration.declaration, name) for name in declaration.__struct_fields__}
        declaration = replace(declaration, **{name: value for name, value in fields.items() if value})
    return declaration


def list_targets(tool: Any) -> tuple[object, ...]:
    """Return a tool object and the functions in its attributes, since either may be what is listed as the tool."""
    attributes = (_get_attribute(tool, "__dict__") or {}).values()
    return (tool, *(value for value in attributes if isinstance(value, (FunctionType, MethodType))))


def list_reachable_instances(roots: Iterable[object], module_names: Iterable[object] = ()) -> list[Any]:
    """Return the instances of classes from a framework or from `module_names` that `roots` refer to.

    Only references in such instances and in built-in containers are followed.
    """
    module_names = set(module_names)
    is_followed_by_type: dict[type, bool] = {}
    instances, pending_objects, visited_ids = [], list(roots), set()
    while pending_objects:
        value = pending_objects.pop()
        value_type = type(value)
        if value_type not in is_followed_by_type:
            is_followed_by_type[value_type] = issubclass(value_type, _CONTAINER_TYPES) or (
                not issubclass(value_type, (type, ModuleType))
                and (value_type.__module__ in module_names or find_class_adapter(type(value)) is not None)
            )
        if is_followed_by_type[value_type] and id(value) not in visited_ids:
            visited_ids.add(id(value))
            pending_objects += filter(gc.is_tracked, gc.get_referents(value))
            if value_type not in _CONTAINER_TYPES:
                instances.append(value)
    return instances


def check_availability(predicate: Callable[..., object], *arguments: object) -> ToolDeclaration:
    """Return the declaration of a tool that is available only if `predicate(*arguments)` is or resolves to true."""
    import asyncio
    import inspect

    try:
        result = predicate(*arguments)
        if inspect.isawaitable(result):
            event_loop = asyncio.new_event_loop()
            try:
                result = event_loop.run_until_complete(result)
            finally:
                event_loop.close()
    except Exception as error:
        return ToolDeclaration(unavailable_reason=f"its availability check failed ({type(error).__name__}: {error})")
    return ToolDeclaration(unavailable_reason="" if result else "it is disabled")


def is_approval_value(value: object) -> bool:
    """Return whether one of `APPROVAL_ATTRIBUTES` with `value` declares that a call needs approval."""
    return value not in _NO_APPROVAL_VALUES if isinstance(value, (str, int)) else value is not None


def _get_target_key(target: Any) -> object:
    if isinstance(target, str):
        return target
    if isinstance(target, (FunctionType, MethodType, partial)):
        target = get_wrapper_chain(target)[-1]
    return id(target)


def _get_attribute(instance: object, name: str) -> Any:
    """Like `getattr` with the default None, but ignore `__getattr__`, which may invent a value for any name."""
    try:
        return object.__getattribute__(instance, name)
    except Exception:
        return None
