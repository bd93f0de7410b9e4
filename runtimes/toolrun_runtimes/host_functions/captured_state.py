"""`CapturedState`: the rule of `source_files.state_analysis`, applied to the live objects of a registered function."""

import builtins
import datetime
import decimal
import enum
import gc
import logging
import os
import pathlib
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from toolrun_runtimes.host_functions.host_environment import is_project_module
from toolrun_runtimes.host_functions.lazy_imports import describe_lazy_import
from toolrun_runtimes.host_functions.serialization import (
    find_function_imports,
    get_defining_module,
    iter_instructions,
)
from toolrun_worker.arguments.annotations import is_lazy_import
from toolrun_worker.serialization.sentinels import is_sentinel

# Instances of these types are immutable or are not considered state.
_STATELESS_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, range, CodeType, enum.Enum, re.Pattern, logging.Logger),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, pathlib.PurePath, type(os.environ)),
)
# Instances of these types are immutable, but may reference mutable objects.
_IMMUTABLE_CONTAINER_TYPES = (
    tuple,
    frozenset,
    partial,
    MethodType,
    BuiltinFunctionType,
    getattr(builtins, "frozendict", tuple),
)
# Project modules are not analyzed, so any two may reach the same state. They all have this one state key.
_PROJECT_MODULES_KEY = "project modules"


class CapturedState:
    """The mutable state that `function` can reach through its globals, closure, defaults and attributes."""

    def __init__(self, function: object) -> None:
        # A description of each reachable mutable object, and of each variable that the function rebinds.
        self.state_descriptions: dict[Hashable, str] = {}
        # Every global or closure variable that it uses. A variable is state only if some function rebinds it.
        self.referenced_variables: set[Hashable] = set()
        self._defining_module = get_defining_module(function)
        # Keeping a reference to each object prevents the reuse of its id.
        self._visited_objects: dict[int, object] = {}
        stack = [(function, "the callable object itself")]
        while stack:
            value, description = stack.pop()
            if (
                not (isinstance(value, _STATELESS_TYPES) or is_sentinel(value))
                and id(value) not in self._visited_objects
            ):
                self._visited_objects[id(value)] = value
                stack += self._visit_object(value, description)

    def _visit_object(self, value: object, description: str) -> Iterator[tuple[object, str]]:
        """Record `value` if it is state, and yield each object that it references, with a description."""
        if isinstance(value, ModuleType):
            self._record_module(value.__name__)
        elif is_lazy_import(value):
            self._record_module(describe_lazy_import(value).module)
        elif isinstance(value, FunctionType | type) and not self._is_pickled_by_value(value):
            self._record_module(value.__module__)
        elif isinstance(value, FunctionType):
            yield from self._visit_function(value)
        elif isinstance(value, partial):
            yield from ((referent, description) for referent in (value.func, *value.args, *value.keywords.values()))
        elif type(value).__module__ not in ("typing", "_abc"):
            if not isinstance(value, _IMMUTABLE_CONTAINER_TYPES):
                self.state_descriptions[id(value)] = description
            referents = (
                (*vars(value).values(), *value.__bases__) if isinstance(value, type) else gc.get_referents(value)
            )
            yield from ((referent, description) for referent in referents)

    def _is_pickled_by_value(self, value: FunctionType | type) -> bool:
        """Return whether the worker receives a copy of `value` instead of importing it."""
        module = sys.modules.get(value.__module__)
        is_unimportable = "<" in value.__qualname__ or module is None or value.__module__ == "__main__"
        return is_unimportable or (
            value.__module__ == self._defining_module and is_project_module(self._defining_module)
        )

    def _record_module(self, module_name: str) -> None:
        if is_project_module(module_name):
            self.state_descriptions[_PROJECT_MODULES_KEY] = f"the module `{module_name}`"

    def _visit_function(self, function: FunctionType) -> Iterator[tuple[object, str]]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for instruction in iter_instructions(function.__code__):
            name, description = instruction.argval, f"the variable `{instruction.argval}`"
            if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                variable: Hashable = (id(function.__globals__), name)
                yield function.__globals__.get(name), description
            elif instruction.opname.endswith("_DEREF") and name in cells:
                variable = id(cells[name])
                # An empty cell raises `ValueError`.
                with suppress(ValueError):
                    yield cells[name].cell_contents, description
            else:
                continue
            self.referenced_variables.add(variable)
            if instruction.opname.startswith(("STORE", "DELETE")):
                self.state_descriptions[variable] = description
        for module_name in find_function_imports(function):
            self._record_module(module_name)
        if vars(function).keys() - {"__wrapped__"}:
            self.state_descriptions[id(function)] = f"the function `{function.__name__}`"
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield default, f"a mutable default of `{function.__name__}`"
