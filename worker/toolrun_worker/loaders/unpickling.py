"""Constructors that pickled host functions refer to, for objects that `pickle` cannot rebuild by itself."""

from __future__ import annotations

import typing
from typing import Any


def create_lazy_import(module: str, member: str | None) -> Any:
    """Return the proxy that `lazy import module` or `lazy from module import member` binds (Python 3.15+)."""
    namespace: dict[str, Any] = {}
    exec(f"lazy from {module} import {member}" if member else f"lazy import {module}", namespace)
    return namespace[member or module.partition(".")[0]]


def create_sentinel(sentinel_class: type, name: str, representation: str) -> object:
    """Return a new PEP 661 sentinel whose `repr` is `representation`."""
    return sentinel_class(name, repr=representation)


def create_type_alias(alias_class: type, name: str, type_parameters: tuple[Any, ...]) -> Any:
    """Return a type alias without its value. `set_type_alias_value` sets it later, since it may refer to the alias."""
    forward_reference: Any = typing.ForwardRef("value")
    forward_reference.__globals__ = {}
    return alias_class(name, forward_reference, type_params=type_parameters)


def set_type_alias_value(alias: Any, state: dict[str, Any]) -> None:
    """Make an alias from `create_type_alias` resolve to `state["value"]`."""
    alias.__value__.__globals__.update(state)
