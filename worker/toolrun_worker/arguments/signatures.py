"""The effective parameters and docstring of a callable, including one behind decorators.

The analysis in `decorators` parses source code, so it runs only for callables that pass `is_possible_wrapper`. Other
packages use this module, and not `parameters`, to inspect a callable.
"""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from toolrun_worker.arguments.parameters import (
    POSITIONAL_ONLY,
    VARIADIC_KINDS,
    Parameter,
    get_declared_parameters,
    get_wrapper_chain,
    is_untyped,
)

__all__ = [
    "POSITIONAL_ONLY",
    "Parameter",
    "get_decorated_docstring",
    "get_docstring",
    "get_parameters",
    "get_wrapper_chain",
    "is_async",
    "is_possible_wrapper",
]

_MAX_DECORATOR_DEPTH = 20


def get_parameters(function: Any, depth: int = 0) -> list[Parameter]:
    """Return the parameters that a caller of `function` can pass. Decorators need not use `functools.wraps`.

    `depth` counts the enclosing decorators without `functools.wraps`. Its limit ends a cycle of wrappers.
    """
    parameters = get_declared_parameters(function)
    if depth >= _MAX_DECORATOR_DEPTH or not _may_hide_function(function):
        return parameters
    owner = get_wrapper_chain(function)[-1]
    if not any(parameter.kind in VARIADIC_KINDS or is_untyped(parameter, owner) for parameter in parameters):
        return parameters
    from toolrun_worker.arguments.decorators import merge_decorated_parameters

    return merge_decorated_parameters(
        function, parameters, lambda inner_function, depth_step: get_parameters(inner_function, depth + depth_step)
    )


def get_docstring(wrapper_chain: list[Any]) -> str:
    """Return the outermost docstring in `wrapper_chain`, or an empty string.

    The docstring of the `partial` class is ignored, and an object's `__call__` takes precedence over its class.
    """
    layers = [layer for layer in wrapper_chain if not isinstance(layer, partial) or "__doc__" in vars(layer)]
    layers.sort(key=lambda layer: layer.__doc__ is type(layer).__doc__)
    # For an undocumented `__call__`, `inspect.getdoc` returns the docstring of `type.__call__`.
    return next(
        (docstring for docstring in map(inspect.getdoc, layers) if docstring and docstring != type.__call__.__doc__), ""
    )


def get_decorated_docstring(function: Any) -> str:
    """Return the docstring of the function behind decorators without `functools.wraps`, or an empty string."""
    for _ in range(_MAX_DECORATOR_DEPTH):
        if not _may_hide_function(function):
            break
        from toolrun_worker.arguments.decorators import find_decorated_function

        if (function := find_decorated_function(function)) is None:
            break
        if docstring := get_docstring(get_wrapper_chain(function)):
            return docstring
    return ""


def is_async(wrapper_chain: list[Any]) -> bool:
    """Return whether the outermost Python function in `wrapper_chain` is defined with `async def`.

    Inner functions are ignored, because a synchronous wrapper may run its own event loop.
    """
    for layer in wrapper_chain:
        function = layer if type(layer) is FunctionType else type(layer).__call__
        if type(function) is FunctionType:
            return bool(function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
    return False


def is_possible_wrapper(function: FunctionType) -> bool:
    """Return whether `function` is variadic or has a callable in its closure. This cheaply excludes most functions."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            if callable(cell.cell_contents):
                return True
    return bool(function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))


def _may_hide_function(function: Any) -> bool:
    """Return whether `function` may be a wrapper without `functools.wraps`.

    Such a wrapper must hold the decorated function in a bound argument, a closure variable or a keyword default.
    """
    innermost_function = get_wrapper_chain(function)[-1]
    if type(innermost_function) is not FunctionType:
        return False
    holds_values = innermost_function is not function or function.__closure__ or function.__kwdefaults__
    return bool(holds_values) and is_possible_wrapper(innermost_function)
