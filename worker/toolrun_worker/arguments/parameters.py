"""The declared parameters and the wrapper chain of a callable.

This module follows only explicit links: `__wrapped__`, `partial`, bound methods and `__call__`. `signatures` builds on
it to handle decorators that do not use `functools.wraps`.
"""

from __future__ import annotations

import inspect
import re
import sys
import typing
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from toolrun_worker.arguments.annotations import (
    AnnotationScope,
    get_declared_annotations,
    get_deferred_attribute,
    skip_type_checking,
)
from toolrun_worker.arguments.containers import NO_DEFAULT

POSITIONAL_ONLY, POSITIONAL_OR_KEYWORD, VAR_POSITIONAL, KEYWORD_ONLY, VAR_KEYWORD = inspect._ParameterKind
POSITIONAL_KINDS = (POSITIONAL_ONLY, POSITIONAL_OR_KEYWORD)
VARIADIC_KINDS = (VAR_POSITIONAL, VAR_KEYWORD)
_MAX_WRAPPER_CHAIN_LENGTH = 100
_UNTYPED_ANNOTATION_PATTERN = re.compile(r"(\w+\.)?Any|object|\w+\.(kw)?args")


class Parameter(NamedTuple):
    """A parameter of a callable. A missing `default` is `NO_DEFAULT`, and a missing `annotation` is `Any`."""

    name: str
    kind: inspect._ParameterKind
    default: Any
    annotation: Any
    # The function in whose scope `annotation` was written, if a decorator without `functools.wraps` hides it.
    owner: Any = None


def get_wrapper_chain(function: Any) -> list[Any]:
    """Return `function` followed by each callable that it binds or wraps, from the outermost to the innermost."""
    wrapper_chain = [function]
    while len(wrapper_chain) < _MAX_WRAPPER_CHAIN_LENGTH:
        if isinstance(function, partial):
            function = function.func
        elif isinstance(function, MethodType):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not isinstance(function, (FunctionType, type)) and type(type(function).__call__) is FunctionType:
            function = type(function).__call__
        else:
            break
        wrapper_chain.append(function)
    return wrapper_chain


def get_declared_parameters(function: Any) -> list[Parameter]:
    """Return the parameters of `function`, or those of its `__wrapped__` function if it is variadic."""
    outer_parameters = get_outer_parameters(function)
    outer_kinds = {parameter.kind for parameter in outer_parameters}
    if not outer_kinds & {VAR_POSITIONAL, VAR_KEYWORD}:
        return outer_parameters
    wrapped_parameters = _inspect_signature(function, follow_wrapped=True)
    if VAR_KEYWORD in outer_kinds:
        return wrapped_parameters
    # A wrapper without `**kwargs` can receive these arguments only by position.
    return [
        parameter._replace(kind=POSITIONAL_ONLY) if parameter.kind is POSITIONAL_OR_KEYWORD else parameter
        for parameter in wrapped_parameters
    ]


def get_outer_parameters(function: Any) -> list[Parameter]:
    """Return the parameters of `function` itself, without following `__wrapped__`."""
    if type(function) is not FunctionType or vars(function):
        return _inspect_signature(function, follow_wrapped=False)
    code = function.__code__
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return _inspect_signature(function, follow_wrapped=False)
    # In a newly forked process, reading the code object is several times faster than `inspect.signature`.
    names, positional_count = code.co_varnames, code.co_argcount
    defaults = dict(zip(reversed(names[:positional_count]), reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    annotations = get_declared_annotations(function)
    return [
        Parameter(
            name,
            POSITIONAL_ONLY
            if index < code.co_posonlyargcount
            else POSITIONAL_OR_KEYWORD
            if index < positional_count
            else KEYWORD_ONLY,
            defaults.get(name, NO_DEFAULT),
            annotations.get(name, Any),
        )
        for index, name in enumerate(names[: positional_count + code.co_kwonlyargcount])
    ]


def is_untyped(parameter: Parameter, owner: FunctionType) -> bool:
    """Return whether the annotation accepts every value, as `Any`, `object`, `P.args` and an unbounded `T` do."""
    source = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    if isinstance(source, str) and _UNTYPED_ANNOTATION_PATTERN.fullmatch(source):
        return True
    with skip_type_checking():
        annotation, _ = AnnotationScope.from_owner(owner).resolve_annotation(parameter.annotation)
    if isinstance(annotation, typing.TypeVar):
        return not any(get_deferred_attribute(annotation, name) for name in ("bound", "constraints"))
    is_param_spec = isinstance(annotation, (typing.ParamSpecArgs, typing.ParamSpecKwargs))
    return annotation is Any or annotation is object or is_param_spec


def _inspect_signature(function: Any, follow_wrapped: bool) -> list[Parameter]:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    with suppress(ValueError, TypeError):
        return [
            Parameter(
                name,
                parameter.kind,
                NO_DEFAULT if parameter.default is parameter.empty else parameter.default,
                Any if parameter.annotation is parameter.empty else parameter.annotation,
            )
            for name, parameter in inspect.signature(function, **options).parameters.items()
        ]
    # Some callables that are implemented in C have no signature.
    return [Parameter("args", VAR_POSITIONAL, NO_DEFAULT, Any), Parameter("kwargs", VAR_KEYWORD, NO_DEFAULT, Any)]
