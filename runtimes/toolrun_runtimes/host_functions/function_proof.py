"""Proves a registered function stateless, from its bytecode and the objects that it references.

It uses the allow list of `source_files.statelessness`, and accepts less: no classes, imports or global containers.
"""

import annotationlib
import builtins
import dis
import logging
import re
import typing
from collections.abc import Iterable
from types import FunctionType, ModuleType, NoneType, UnionType

from toolrun_runtimes.graphs import find_reachable_nodes
from toolrun_runtimes.host_functions.host_environment import is_project_module
from toolrun_runtimes.host_functions.serialization import iter_instructions
from toolrun_runtimes.source_files.statelessness import allow_list

_CONSTANT_TYPES = (NoneType, bool, int, float, complex, str, bytes, range, re.Pattern, logging.Logger)
_UNPROVED_OPERATIONS = frozenset((
    "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "LOAD_SUPER_ATTR", "MATCH_CLASS",
    "STORE_ATTR", "STORE_GLOBAL",
))  # fmt: skip


class _UnprovedFunction(Exception):
    """A function may keep state. The message is the location and the reason."""


def find_proof_failure(callables: Iterable[object]) -> str | None:
    """Describe the first line that may keep state, in `callables` or in a function that they call, or return None."""
    try:
        find_reachable_nodes(map(_require_function, callables), _check_function)
    except _UnprovedFunction as failure:
        return str(failure)
    return None


def _require_function(value: object) -> FunctionType:
    if not isinstance(value, FunctionType):
        raise _UnprovedFunction(f"a registered `{type(value).__name__}` object is not a plain function")
    return value


def _check_function(function: FunctionType) -> list[FunctionType]:
    """Raise `_UnprovedFunction` if `function` itself may keep state. Return the functions that it references."""
    code, callees = function.__code__, []
    line = code.co_firstlineno

    def require(condition: object, reason: str) -> None:
        if not condition:
            raise _UnprovedFunction(f"`{function.__name__}`, line {line}: {reason}")

    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    require(_is_constant(defaults) and not vars(function), "has a decorator, an attribute or a mutable default")
    require(_has_builtin_annotations(function), "has an annotation that may run code")
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    instructions = [item for item in iter_instructions(code) if item.opname != "EXTENDED_ARG"][::-1]
    while instructions:
        instruction = instructions.pop()
        operation, name, line = instruction.opname, instruction.argval, instruction.line_number or line
        is_free_variable = operation.endswith("_DEREF") and name in cells
        require(operation not in _UNPROVED_OPERATIONS, "imports a module, or modifies a variable or an object")
        if operation == "LOAD_ATTR":
            require(name in allow_list.ATTRIBUTE_NAMES, f"uses the attribute `{name}`")
        elif operation == "LOAD_GLOBAL" or is_free_variable:
            require(operation.startswith("LOAD"), f"assigns `{name}`")
            try:
                value = cells[name].cell_contents if is_free_variable else (vars(builtins) | function.__globals__)[name]
            except KeyError, ValueError:
                value = NotImplemented
            if type(value) is FunctionType and value.__globals__ is function.__globals__:
                callees.append(value)
            elif value is type:
                require(_is_type_name_lookup(instructions), f"uses `{name}` other than in `type(variable).__name__`")
            elif type(value) is ModuleType:
                name = _read_attribute_chain(value.__name__, instructions)
                require(allow_list.is_allowed_library_name(name) and not is_project_module(name), f"uses `{name}`")
            else:
                require(_is_constant(value) or _is_allowed_library_object(value), f"uses `{name}`")
    return callees


def _read_attribute_chain(name: str, reversed_instructions: list[dis.Instruction]) -> str:
    """Consume the attribute loads at the end of `reversed_instructions`, and append their names to `name`."""
    while reversed_instructions and reversed_instructions[-1].opname == "LOAD_ATTR":
        name += f".{reversed_instructions.pop().argval}"
    return name


def _is_type_name_lookup(reversed_instructions: list[dis.Instruction]) -> bool:
    """Return whether the instructions after a load of `type` call it with one variable, and read `__name__`."""
    match [(item.opname, item.argval) for item in reversed_instructions[:-4:-1]]:
        case [("LOAD_FAST" | "LOAD_FAST_BORROW" | "LOAD_FAST_CHECK", _), ("CALL", 1), ("LOAD_ATTR", "__name__")]:
            return True
    return False


def _is_constant(value: typing.Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (tuple, frozenset) else type(value) in _CONSTANT_TYPES


def _is_allowed_library_object(value: object) -> bool:
    if not isinstance(value, type | FunctionType | type(len)):
        return False
    name = f"{value.__module__}.{value.__qualname__}"
    return name in allow_list.STATELESS_NAMES and not is_project_module(name)


def _has_builtin_annotations(function: FunctionType) -> bool:
    """Return whether converting an argument runs no code of the user, and creates no object such as a `Path`."""
    try:
        stack = list(annotationlib.get_annotations(function, eval_str=True).values())
    except Exception:
        return False
    while stack:
        annotation = stack.pop()
        origin = typing.get_origin(annotation) or annotation
        if origin is not typing.Literal:
            stack += typing.get_args(annotation)
            if not (origin in (None, ..., UnionType, NoneType) or _is_allowed_library_object(origin)):
                return False
    return True
