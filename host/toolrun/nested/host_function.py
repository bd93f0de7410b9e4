"""Binds the untrusted arguments of a nested call to parameter names, and checks those of a host function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.arguments.parameters import POSITIONAL_KINDS, VAR_POSITIONAL, get_wrapper_chain
from toolrun_worker.errors import InvalidArgumentsError

# The key of the values for `*args`. It is not an identifier, so it does not collide with a keyword argument.
_VARIADIC_KEY = "*args"
_MAX_CACHED_SIGNATURES = 64


class HostFunction(LoadedFunctionTool):
    """A function of the caller, whose arguments are validated and converted like those of a tool."""

    def __init__(self, function: Callable[..., object]) -> None:
        # The caller has chosen the keyword arguments of a `partial`, such as a tenant, so the code cannot replace them.
        partials = [layer for layer in get_wrapper_chain(function) if isinstance(layer, partial)]
        super().__init__(function, injected_names={name for layer in partials for name in layer.keywords})
        # The types of positional arguments that need neither a check nor a conversion.
        self._passthrough_signatures: set[tuple[type, ...]] = set()
        self._positional_names = [
            parameter.name for parameter in self._parameters if parameter.kind in POSITIONAL_KINDS
        ]

    def call_function(self, arguments: list[Any], keywords: dict[str, Any]) -> object:
        """Call the function. Raise `InvalidArgumentsError` if the arguments do not match its parameters."""
        if not keywords and (types := tuple(map(type, arguments))) in self._passthrough_signatures:
            return self._function(*arguments)
        names = self._positional_names
        if not keywords and self._is_passthrough_signature(types):
            self._passthrough_signatures.add(types)
        if self._var_positional_name and len(arguments) > len(names):
            arguments, names = [*arguments[: len(names)], arguments[len(names) :]], [*names, _VARIADIC_KEY]
        return self.call_tool(bind_arguments(names, arguments, keywords))

    def _is_passthrough_signature(self, types: tuple[type, ...]) -> bool:
        names = self._positional_names[: len(types)]
        return (
            self._has_fast_path
            and not self._injected_names
            and len(self._passthrough_signatures) < _MAX_CACHED_SIGNATURES
            and len(names) == len(types)
            and set(names) >= self._required_names
            and all(types[index] in self._passthrough_types.get(name, ()) for index, name in enumerate(names))
        )

    @override
    def _build_converters(self) -> None:
        self._parameters = [
            parameter._replace(name=_VARIADIC_KEY) if parameter.kind is VAR_POSITIONAL else parameter
            for parameter in self._parameters
        ]
        super()._build_converters()
        # A worker reports these with a call's denials. Here they would be lost, and disable the fast path.
        self._unreported_warnings.clear()


def bind_arguments(names: Sequence[str], arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments by name, given the `names` of the positional parameters."""
    if len(arguments) > len(names):
        accepted_names = ", ".join(names) or "none"
        raise InvalidArgumentsError(f"too many positional arguments (the parameters are: {accepted_names})")
    bound_arguments = dict(zip(names, arguments))  # noqa: B905
    if keywords:
        if repeated_names := bound_arguments.keys() & keywords:
            raise InvalidArgumentsError(f"multiple values for argument {min(repeated_names)!r}")
        bound_arguments |= keywords
    return bound_arguments
