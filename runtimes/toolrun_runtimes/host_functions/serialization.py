"""Pickles registered functions for a worker, with cloudpickle. The host never unpickles anything."""

import ast
import dis
import io
import os
import sys
import threading
import typing
from annotationlib import ForwardRef
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from toolrun_runtimes.host_functions.annotations import PortableAnnotations
from toolrun_runtimes.host_functions.host_environment import is_project_module
from toolrun_runtimes.host_functions.lazy_imports import describe_lazy_import, find_lazy_submodules
from toolrun_runtimes.host_functions.project_modules import resolve_import_names
from toolrun_runtimes.source_files.ast_parsing import Import
from toolrun_worker.arguments.annotations import (
    AnnotationScope,
    UncheckedType,
    create_unchecked_type,
    get_deferred_attribute,
    is_lazy_import,
)
from toolrun_worker.arguments.signatures import is_possible_wrapper
from toolrun_worker.arguments.sources import PYDANTIC_NAMESPACE_ATTRIBUTE, SOURCE_ATTRIBUTE, find_function_node
from toolrun_worker.loaders import unpickling
from toolrun_worker.serialization.sentinels import is_sentinel

# Guards cloudpickle's process-wide registry of the modules that it pickles by value.
_by_value_registry_lock = threading.Lock()
_TypeParameter = typing.TypeVar | typing.TypeVarTuple | typing.ParamSpec


def get_defining_module(function: object) -> str:
    """Return the name of the module that defines `function`, unwrapping partials, methods and wrapper objects."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    wrapped = getattr(function, "func", None) or getattr(function, "__wrapped__", None)
    return getattr(wrapped if isinstance(wrapped, FunctionType) else function, "__module__", None) or ""


def serialize_functions(functions: Mapping[str, object]) -> tuple[bytes, set[str]]:
    """Return a pickle of `functions`, and the names of the modules that the worker will import to run them.

    A single pickle preserves the identity of shared objects. A project module that defines one of the functions is
    pickled by value, because importing it in the worker would rerun the program that registers the function.
    """
    module_names = {
        name for name in map(get_defining_module, functions.values()) if is_project_module(name) and name in sys.modules
    }
    with _by_value_registry_lock:
        registered_modules = [sys.modules[name] for name in module_names - cloudpickle.list_registry_pickle_by_value()]
        for module in registered_modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _dump_value(dict(functions), lambda annotation: None)
        except Exception:
            # The unpicklable object may occur only in an annotation. Retry on the slower path, which tests each one.
            return _dump_value(dict(functions), _find_pickling_error)
        finally:
            for module in registered_modules:
                cloudpickle.unregister_pickle_by_value(module)


def iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of `code` and of its nested code objects."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_instructions(constant)


def find_function_imports(function: FunctionType) -> Iterable[str]:
    """Yield the names of the modules that the import statements in the body of `function` may import."""
    instructions = [
        instruction for instruction in iter_instructions(function.__code__) if instruction.opname != "EXTENDED_ARG"
    ]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            # The two preceding instructions load the `level` and `fromlist` operands.
            level, members = instructions[index - 2].argval, instructions[index - 1].argval
            for member in members or [None]:
                yield from resolve_import_names(
                    Import(instruction.argval, level, member), function.__globals__.get("__package__")
                )


class _LazySubmodule:
    """Pickles as `lazy import name`, which makes the submodule load when its package's attribute is read."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickling.create_lazy_import, (self.name, None)


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds support for lazy imports, deferred annotations and shared closure cells. Records modules in `imports`."""

    def __init__(self, file: io.BytesIO, find_pickling_error: Callable[[object], str | None]) -> None:
        super().__init__(file)
        self.imports: set[str] = set()
        self._cells: dict[int, CellType] = {}
        self._annotations = PortableAnnotations(self.imports, find_pickling_error)

    def reducer_override(self, value: Any) -> Any:
        if value is os.environ or value is os.environb:
            # Pickle by reference. After `from os import environ`, a copy would give the worker all of the host's
            # environment variables without a grant.
            return getattr, (os, "environ" if value is os.environ else "environb")
        if is_lazy_import(value):
            return self._reduce_lazy_import(value)
        if isinstance(value, ForwardRef):
            return self._annotations.reduce_reference(value)
        if isinstance(value, UncheckedType):
            return create_unchecked_type, (value.reason,)
        if isinstance(value, typing.ParamSpecArgs | typing.ParamSpecKwargs):
            return getattr, (value.__origin__, "args" if isinstance(value, typing.ParamSpecArgs) else "kwargs")
        if _is_pickled_by_name(value):
            return self._reduce_named_object(value)
        reduced = super().reducer_override(value)
        if isinstance(value, ModuleType):
            self.imports.add(value.__name__)
        elif reduced is NotImplemented:
            self.imports.add(str((value if isinstance(value, type | FunctionType) else type(value)).__module__))
        elif isinstance(value, FunctionType):
            self.imports.update(find_function_imports(value))
            constructor, arguments, state, *remaining_items = reduced
            submodules = list(find_lazy_submodules(value.__code__, list(state[1]["__globals__"].values())))
            self.imports.update(submodules)
            state[1]["_cloudpickle_submodules"] += map(_LazySubmodule, submodules)
            # cloudpickle creates separate cells for each closure, so closures would no longer share a `nonlocal`.
            cells = tuple(self._cells.setdefault(id(cell), CellType()) for cell in value.__closure__ or ())
            return (constructor, (*arguments[:-1], cells or None), state, *remaining_items)
        elif isinstance(value, type) and len(reduced) > 2:
            self._bind_class_annotations(value, reduced[2][0])
        return reduced

    def _bind_class_annotations(self, owner: type, attributes: dict[str, Any]) -> None:
        """Update `attributes`, the pickled state of `owner`, so that the worker can resolve its annotations."""
        if annotations := self._annotations.get_annotations(owner):
            attributes["__annotations__"] = annotations
        if "__extra_items__" in attributes:
            extra_items = attributes["__extra_items__"]
            attributes["__extra_items__"] = self._annotations.bind_annotation(
                extra_items, AnnotationScope.from_owner(owner)
            )
        if vars(owner).get("__pydantic_complete__") is False:
            # cloudpickle omits an attribute that equals the inherited one, and pydantic marks the empty class that
            # cloudpickle first creates as complete. Pickle the false attributes explicitly to reset them.
            attributes |= {name: False for name, value in vars(owner).items() if value is False}
            parent_names = attributes.get(PYDANTIC_NAMESPACE_ATTRIBUTE) or {}
            attributes[PYDANTIC_NAMESPACE_ATTRIBUTE] = self._annotations.build_class_namespace(owner) | parent_names

    def _dynamic_function_reduce(self, function: FunctionType) -> Any:
        """Reduce a copy of `function`, since cloudpickle reads `__annotations__`, which raises for undefined names."""
        copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
        for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__"):
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = self._annotations.get_annotations(function)
        vars(copy).update(vars(function))
        # The worker analyzes the body of a possible wrapper, and cannot read the file that defines it.
        if is_possible_wrapper(function) and (node := find_function_node(function)):
            vars(copy)[SOURCE_ATTRIBUTE] = ast.unparse(node)
        return super()._dynamic_function_reduce(copy)

    def _reduce_lazy_import(self, proxy: object) -> Any:
        statement = describe_lazy_import(proxy)
        self.imports.update(resolve_import_names(statement, None))
        return unpickling.create_lazy_import, (statement.module, statement.member)

    def _reduce_named_object(self, value: Any) -> Any:
        """Reduce `value` by reference if the worker can import it from its module, and otherwise by value."""
        module_name = value.__module__
        is_pickled_by_value = module_name == "__main__" or module_name in cloudpickle.list_registry_pickle_by_value()
        if not is_pickled_by_value and getattr(sys.modules.get(module_name), value.__name__, None) is value:
            self.imports.add(module_name)
            return NotImplemented
        if isinstance(value, typing.NewType):
            return typing.NewType, (value.__name__, value.__supertype__)
        if isinstance(value, _TypeParameter):
            return self._reduce_type_parameter(value)
        if is_sentinel(value):
            return unpickling.create_sentinel, (type(value), value.__name__, repr(value))
        state = {
            "value": self._annotations.bind_annotation(
                get_deferred_attribute(value, "value"), AnnotationScope.from_owner(value)
            )
        }
        arguments = (type(value), value.__name__, value.__type_params__)
        return unpickling.create_type_alias, arguments, state, None, None, unpickling.set_type_alias_value

    def _reduce_type_parameter(self, parameter: Any) -> Any:
        """Reduce by value. Only a `TypeVar` has attributes that affect argument conversion, and each may be lazy."""
        if not isinstance(parameter, typing.TypeVar):
            return type(parameter), (parameter.__name__,)
        bind_annotation = partial(self._annotations.bind_annotation, scope=AnnotationScope.from_owner(parameter))
        options: dict[str, Any] = {"covariant": parameter.__covariant__, "contravariant": parameter.__contravariant__}
        if (bound := get_deferred_attribute(parameter, "bound")) is not None:
            options["bound"] = bind_annotation(bound)
        if parameter.has_default():
            options["default"] = bind_annotation(get_deferred_attribute(parameter, "default"))
        constraints = map(bind_annotation, get_deferred_attribute(parameter, "constraints"))
        return partial(typing.TypeVar, **options), (parameter.__name__, *constraints)


def _dump_value(value: object, find_pickling_error: Callable[[object], str | None]) -> tuple[bytes, set[str]]:
    """Return a pickle of `value` and the modules that it imports.

    An annotation for which `find_pickling_error` returns a message is replaced by an `UncheckedType`.
    """
    file = io.BytesIO()
    pickler = _FunctionPickler(file, find_pickling_error)
    pickler.dump(value)
    return file.getvalue(), pickler.imports


def _find_pickling_error(value: object) -> str | None:
    """Return the error from pickling `value`, or None. Its annotations are omitted: each is tested separately."""
    try:
        _dump_value(value, lambda annotation: "omitted")
    except Exception as error:
        return str(error)
    return None


def _is_pickled_by_name(value: object) -> bool:
    """Return whether `value` is a sentinel or a typing object that `pickle` stores only as its module and name."""
    is_named_sentinel = is_sentinel(value) and hasattr(value, "__name__")
    return (
        is_named_sentinel
        or isinstance(value, typing.NewType | _TypeParameter)
        or type(value).__name__ == "TypeAliasType"
    )
