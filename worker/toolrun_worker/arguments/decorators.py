"""The signature of a function behind a decorator that does not use `functools.wraps`.

The worker always calls the wrapper. A parameter of the decorated function is exposed to callers only if `forwarding`
shows that the wrapper passes it on, so a wrapper that injects or rewrites arguments keeps working.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from toolrun_worker.arguments.annotations import create_unchecked_type, get_declared_annotations
from toolrun_worker.arguments.containers import NO_DEFAULT
from toolrun_worker.arguments.parameters import (
    KEYWORD_ONLY,
    POSITIONAL_KINDS,
    POSITIONAL_ONLY,
    POSITIONAL_OR_KEYWORD,
    VAR_KEYWORD,
    VAR_POSITIONAL,
    VARIADIC_KINDS,
    Parameter,
    get_outer_parameters,
    get_wrapper_chain,
    is_untyped,
)

if TYPE_CHECKING:
    from toolrun_worker.arguments.forwarding import ArgumentForwarding

# Returns the effective parameters of a callable. The integer is added to the recursion depth, which is limited.
ParameterGetter = Callable[[Any, int], list[Parameter]]

# A wrapper may have many candidates, so inspecting one counts as several levels toward the depth limit.
_CANDIDATE_DEPTH_STEP = 7
_USED_VALUE_REASON = (
    "a decorator uses its value before the function does. Convert it in the wrapper, give the wrapper an annotated "
    "parameter, or decorate the wrapper with `functools.wraps`"
)


def find_decorated_function(function: Any) -> Any:
    """Return the callable to which `function` forwards its variadic arguments, or None."""
    wrapper = _Wrapper(function)
    forwarding = wrapper.find_forwarding() if wrapper.is_variadic else None
    return forwarding.target if forwarding else None


def merge_decorated_parameters(
    function: Any, declared_parameters: list[Parameter], get_parameters: ParameterGetter
) -> list[Parameter]:
    """Complete the `declared_parameters` of the wrapper `function` with those of the function that it decorates."""
    wrapper = _Wrapper(function)
    forwarding = wrapper.find_forwarding()
    if forwarding is None:
        return _mark_unchecked(wrapper, declared_parameters, wrapper.list_candidates(), get_parameters)
    target_parameters = _get_target_parameters(forwarding.target, get_parameters)
    positional_names = [parameter.name for parameter in target_parameters if parameter.kind in POSITIONAL_KINDS]
    # Maps each parameter that the wrapper passes explicitly to the wrapper's parameter that supplies it, or to None.
    source_names = dict(zip(positional_names, forwarding.positional_sources, strict=False))
    source_names |= forwarding.keyword_sources
    targets_by_source = {
        source_names[parameter.name]: parameter for parameter in target_parameters if parameter.name in source_names
    }
    passes_variadic = forwarding.passes_args or forwarding.passes_kwargs

    # An untyped named parameter of the wrapper takes the annotation of the parameter that it is only forwarded to.
    named_parameters = []
    for parameter in declared_parameters:
        if parameter.kind in VARIADIC_KINDS or parameter.default is forwarding.target:
            continue
        target_parameter = targets_by_source.get(parameter.name)
        if target_parameter and parameter.name not in forwarding.used_parameters:
            if is_untyped(parameter, wrapper.function):
                parameter = parameter._replace(annotation=target_parameter.annotation, owner=target_parameter.owner)
        # If variadic arguments are forwarded, a parameter that the target lacks is an option of the wrapper itself.
        elif (
            target_parameter
            or not passes_variadic
            or any(parameter.name == target.name for target in target_parameters)
        ):
            [parameter] = _mark_unchecked(wrapper, [parameter], [forwarding.target], get_parameters)
        named_parameters.append(parameter)

    # The wrapper's `*args` and `**kwargs` are kept if the analysis cannot determine what happens to their contents.
    variadic_parameters = [parameter for parameter in declared_parameters if parameter.kind in VARIADIC_KINDS]
    has_var_keyword = any(parameter.kind is VAR_KEYWORD for parameter in variadic_parameters)
    has_unknown_mapping = not forwarding.passes_kwargs and (has_var_keyword or forwarding.has_unknown_names)
    if not variadic_parameters or not passes_variadic or has_unknown_mapping or forwarding.has_unknown_values:
        if passes_variadic or any(parameter.name in forwarding.used_parameters for parameter in variadic_parameters):
            variadic_parameters = _mark_unchecked(wrapper, variadic_parameters, [forwarding.target], get_parameters)
        return _sort_parameters([*named_parameters, *variadic_parameters])

    # Otherwise, they are replaced with the target's parameters that neither the wrapper nor a bound argument supplies.
    positional_count = sum(parameter.kind in POSITIONAL_KINDS for parameter in wrapper.parameters)
    unsupplied_names = [name for name in positional_names if name not in source_names]
    bound_names = unsupplied_names[: max(0, len(wrapper.bound_arguments) - positional_count)]
    wrapper_names = {parameter.name for parameter in named_parameters}
    excluded_names = {*source_names, *bound_names, *wrapper_names}
    forwarded_parameters = [
        parameter._replace(kind=KEYWORD_ONLY, default=wrapper.bound_keywords[parameter.name])
        if parameter.name in wrapper.bound_keywords
        else parameter
        for parameter in target_parameters
        if parameter.name not in excluded_names or parameter.kind in VARIADIC_KINDS
    ]
    forwarded_parameters = [
        parameter
        for parameter in _apply_forwarding(forwarded_parameters, forwarding)
        if parameter.kind in VARIADIC_KINDS or parameter.name not in wrapper_names
    ]
    if any(
        parameter.kind is VAR_POSITIONAL and parameter.name in forwarding.used_parameters
        for parameter in variadic_parameters
    ):
        forwarded_parameters = [
            _disable_conversion(parameter) if parameter.kind in (POSITIONAL_ONLY, VAR_POSITIONAL) else parameter
            for parameter in forwarded_parameters
        ]
    return _sort_parameters([*named_parameters, *forwarded_parameters])


class _WrapperDefault:
    """The default of a parameter that the wrapper may supply. It is not serializable, so schemas omit it."""


class _Wrapper:
    """The innermost Python function of a callable, with the arguments that methods and partials bind to it."""

    def __init__(self, function: Any) -> None:
        wrapper_chain = get_wrapper_chain(function)
        self.function: FunctionType = wrapper_chain[-1]
        self.parameters = get_outer_parameters(self.function)
        self.bound_arguments: list[Any] = []
        self.bound_keywords: dict[str, Any] = {}
        for layer in wrapper_chain[:-1]:
            if isinstance(layer, partial):
                self.bound_arguments[:0] = layer.args
                self.bound_keywords = layer.keywords | self.bound_keywords
            elif isinstance(layer, MethodType):
                self.bound_arguments.insert(0, layer.__self__)
            elif not hasattr(layer, "__wrapped__"):
                self.bound_arguments.insert(0, layer)
        self.known_values = self._collect_known_values()

    @property
    def is_variadic(self) -> bool:
        """Whether the wrapper has `*args` or `**kwargs`."""
        return any(parameter.kind in VARIADIC_KINDS for parameter in self.parameters)

    def list_candidates(self) -> list[Any]:
        """Return the Python callables that the wrapper may be decorating. A bound `self` is not a candidate."""
        return [
            value
            for value in self.known_values.values()
            if callable(value)
            and not any(value is argument for argument in self.bound_arguments if not _is_function(argument))
            if type(innermost := get_wrapper_chain(value)[-1]) is FunctionType and innermost is not self.function
        ]

    def find_forwarding(self) -> ArgumentForwarding | None:
        """Return how the wrapper calls the decorated function, or None if that cannot be determined."""
        if not (candidates := self.list_candidates()):
            return None
        from toolrun_worker.arguments.forwarding import analyze_forwarding
        from toolrun_worker.arguments.sources import find_function_node, reconstruct_wrapper

        # Strings may be keys of `**kwargs`. A parameter's default is excluded, because a caller can override it.
        parameter_names = {parameter.name for parameter in self.parameters}
        known_values = {
            name: value
            for name, value in self.known_values.items()
            if (isinstance(value, str) and name not in parameter_names)
            or any(value is candidate for candidate in candidates)
        }
        node = find_function_node(self.function) or reconstruct_wrapper(self.function)
        return analyze_forwarding(node, known_values) if node else None

    def is_declared_any(self, parameter: Parameter) -> bool:
        """Return whether a named parameter is explicitly annotated with `Any`, which suppresses its warning."""
        annotation = get_declared_annotations(self.function).get(parameter.name)
        return parameter.kind not in VARIADIC_KINDS and (annotation is Any or annotation in ("Any", "typing.Any"))

    def _collect_known_values(self) -> dict[str, Any]:
        """Map closure variables, bound parameters and their instance attributes (as `name.attribute`) to values."""
        known_values: dict[str, Any] = {}
        for name, cell in zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True):
            with suppress(ValueError):
                known_values[name] = cell.cell_contents
        positional_names = [parameter.name for parameter in self.parameters if parameter.kind in POSITIONAL_KINDS]
        known_values |= self.function.__kwdefaults__ or {}
        known_values |= self.bound_keywords
        known_values |= zip(positional_names, self.bound_arguments, strict=False)
        used_attributes = self.function.__code__.co_names
        for name, value in list(known_values.items()):
            for attribute in used_attributes:
                # Unlike other descriptors, a slot can be read without running the tool's code.
                is_slot = type(getattr(type(value), attribute, None)).__name__ == "member_descriptor"
                if is_slot or attribute in getattr(value, "__dict__", ()):
                    known_values[f"{name}.{attribute}"] = getattr(value, attribute, None)
        return known_values


def _is_function(value: object) -> bool:
    return isinstance(value, (FunctionType, MethodType))


def _get_target_parameters(target: Any, get_parameters: ParameterGetter) -> list[Parameter]:
    owner = get_wrapper_chain(target)[-1]
    return [parameter._replace(owner=parameter.owner or owner) for parameter in get_parameters(target, 1)]


def _disable_conversion(parameter: Parameter) -> Parameter:
    is_annotated = parameter.annotation is not Any
    return parameter._replace(annotation=create_unchecked_type(_USED_VALUE_REASON)) if is_annotated else parameter


def _sort_parameters(parameters: list[Parameter]) -> list[Parameter]:
    """Sort by kind, but keep the order of positional parameters. `*args` follows them, and `**kwargs` is last."""
    return sorted(parameters, key=lambda parameter: max(parameter.kind, POSITIONAL_OR_KEYWORD))


def _apply_forwarding(parameters: list[Parameter], forwarding: ArgumentForwarding) -> list[Parameter]:
    """Adapt the target's `parameters` to the way in which the wrapper uses and forwards `*args` and `**kwargs`."""
    if not forwarding.passes_kwargs:
        return [
            parameter._replace(kind=POSITIONAL_ONLY) if parameter.kind is POSITIONAL_OR_KEYWORD else parameter
            for parameter in parameters
            if parameter.kind in (POSITIONAL_ONLY, POSITIONAL_OR_KEYWORD, VAR_POSITIONAL)
        ]
    if not forwarding.passes_args:
        parameters = [parameter for parameter in parameters if parameter.kind not in (POSITIONAL_ONLY, VAR_POSITIONAL)]
    used_keys = forwarding.read_keys | forwarding.removed_keys
    wrapper_only_keys = (used_keys | forwarding.tested_keys) - {
        parameter.name for parameter in parameters if parameter.kind not in VARIADIC_KINDS
    }
    var_keyword = next((parameter for parameter in parameters if parameter.kind is VAR_KEYWORD), None)
    # If the wrapper inspects a key and keeps it although the target would reject it, as with `dry_run`, then it may
    # return without calling the target.
    may_return_early = not var_keyword and bool(wrapper_only_keys - forwarding.removed_keys)
    optional_keys = used_keys | forwarding.tested_keys | forwarding.assigned_keys
    adapted_parameters = []
    for parameter in parameters:
        if parameter.kind in (POSITIONAL_OR_KEYWORD, KEYWORD_ONLY):
            if parameter.name in used_keys:
                parameter = _disable_conversion(parameter)
            is_optional = parameter.name in optional_keys or (may_return_early and parameter.default is NO_DEFAULT)
            if is_optional or forwarding.has_unknown_names:
                default = None if parameter.default is None else _WrapperDefault()
                parameter = parameter._replace(kind=KEYWORD_ONLY, default=default)
        adapted_parameters.append(parameter)
    for name in sorted(wrapper_only_keys):
        annotation = var_keyword.annotation if var_keyword and name not in forwarding.removed_keys else Any
        adapted_parameters.append(_disable_conversion(Parameter(name, KEYWORD_ONLY, _WrapperDefault(), annotation)))
    if forwarding.has_unknown_names and not var_keyword:
        adapted_parameters.append(Parameter("kwargs", VAR_KEYWORD, NO_DEFAULT, Any))
    return adapted_parameters


def _mark_unchecked(
    wrapper: _Wrapper, parameters: list[Parameter], candidates: list[Any], get_parameters: ParameterGetter
) -> list[Parameter]:
    """Give the untyped `parameters` an `UncheckedType`, which causes a warning, if any candidate is annotated."""
    for candidate in candidates:
        if any(parameter.annotation is not Any for parameter in get_parameters(candidate, _CANDIDATE_DEPTH_STEP)):
            annotation = create_unchecked_type(
                f"a wrapper hides the annotations of `{get_wrapper_chain(candidate)[-1].__name__}`, and may change its "
                "arguments. Decorate the wrapper with `functools.wraps`, or give it annotated parameters"
            )
            return [
                parameter._replace(annotation=annotation)
                if is_untyped(parameter, wrapper.function) and not wrapper.is_declared_any(parameter)
                else parameter
                for parameter in parameters
            ]
    return parameters
