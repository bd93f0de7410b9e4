"""Rebuilds a tool's signature from its source, without executing it.

Only literal defaults and common standard library types are reproduced. Any other annotation becomes `Any`, and any
other default is a *computed default*, which only the worker can evaluate.
"""

import ast
import builtins
import datetime
import decimal
import functools
import operator
import re
import sys
import typing
import uuid
from collections import Counter
from inspect import Parameter, Signature
from typing import Any

from msgspec import Struct

from toolrun_runtimes.source_files.ast_parsing import (
    MAX_UNREDUCED_SOURCE_BYTES,
    FunctionNode,
    find_imports,
    find_type_checking_imports,
    get_assignments,
    get_callee_name,
    get_string_literal,
    iter_statements,
    parse_source,
)
from toolrun_runtimes.source_files.candidates import ToolCandidate, ToolMarkerDetector
from toolrun_worker.frameworks import find_framework_adapter, open_webui
from toolrun_worker.frameworks.adapter import FrameworkAdapter

# The placeholder for a computed default of a parameter that also accepts None. It is a string because frameworks copy
# defaults and encode them as JSON.
COMPUTED_DEFAULT = "<computed default>"

_TYPES_BY_NAME: dict[str, Any] = {
    **{cls.__name__: cls for cls in (bool, bytes, dict, float, int, list, set, str, tuple)},
    **{cls.__name__: cls for cls in (datetime.date, datetime.datetime, decimal.Decimal, uuid.UUID)},
    **{name: getattr(typing, name) for name in ("Dict", "List", "Optional", "Sequence", "Tuple", "Union")},
}
_NULLABLE_TYPE_NAMES = frozenset({"Any", "Hashable", "NoneType", "Optional", "object"})
_EVALUATION_ERRORS = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)
_NOT_LITERAL = object()


class StaticSignature(Struct, frozen=True):
    """The signature of a tool, as far as the host knows it without starting a worker."""

    signature: Signature
    is_async: bool = False
    # The parameters with a computed default. `signature` shows None or `COMPUTED_DEFAULT` as their default.
    computed_default_names: frozenset[str] = frozenset()


def build_static_signature(candidate: ToolCandidate, source: bytes) -> StaticSignature | None:
    """Return the signature of `candidate`, which `source` defines, or None if the scan found no `def` for it.

    The signature omits `self` and the parameters that a framework injects.
    """
    marker_adapter = find_framework_adapter(candidate.marker_name)
    if not candidate.signature_line or (marker_adapter and marker_adapter.passes_argument_dict):
        return None
    functions_by_line, marker_detector, constants, class_names = _index_module(source)
    function = functions_by_line[candidate.signature_line]
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    declarations = [
        *((node, Parameter.POSITIONAL_OR_KEYWORD, default) for node, default in zip(positional, defaults, strict=True)),
        *(
            (node, Parameter.KEYWORD_ONLY, default)
            for node, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        ),
        *([(arguments.kwarg, Parameter.VAR_KEYWORD, None)] if arguments.kwarg else []),
    ]
    default_values = {node.arg: _evaluate_default(default, constants) for node, _, default in declarations}
    computed_names = frozenset(name for name, value in default_values.items() if value is _NOT_LITERAL)
    default_values |= {
        node.arg: COMPUTED_DEFAULT if _may_accept_none(node.annotation, marker_detector, class_names) else None
        for node, _, _ in declarations
        if node.arg in computed_names
    }
    parameters = {
        node.arg: Parameter(
            node.arg, kind, default=default_values[node.arg], annotation=_evaluate_annotation(node.annotation)
        )
        for node, kind, default in declarations[candidate.is_bound and bool(positional) :]
        if not _is_injected(node, default, marker_adapter, marker_detector)
    }
    signature = Signature(list(parameters.values()), return_annotation=_evaluate_annotation(function.returns))
    is_generator = any(isinstance(node, ast.Yield) for node in ast.walk(function))
    return StaticSignature(signature, isinstance(function, ast.AsyncFunctionDef) and not is_generator, computed_names)


@functools.lru_cache(maxsize=8)
def _index_module(source: bytes) -> tuple[dict[int, FunctionNode], ToolMarkerDetector, dict[str, ast.expr], set[str]]:
    """Return the functions by line number, the marker detector, the constants and the class names of `source`.

    A constant is a top-level variable that is bound only once, to a literal.
    """
    tree = parse_source(source)
    functions_by_line = {
        node.lineno: node for node in iter_statements(tree.body, include_nested=True) if isinstance(node, FunctionNode)
    }
    imports = find_imports(tree, source)
    binding_counts = Counter(name for node in iter_statements(tree.body) for name, _ in get_assignments(node))
    binding_counts.update(statement.bound_name for statement in imports)
    constants: dict[str, ast.expr] = {
        name: value
        for node in tree.body
        for name, value in get_assignments(node)
        if binding_counts[name] == 1 and isinstance(value, ast.Constant) and not isinstance(node, ast.AugAssign)
    }
    class_names = {node.name for node in iter_statements(tree.body) if isinstance(node, ast.ClassDef)}
    return (
        functions_by_line,
        ToolMarkerDetector((*find_type_checking_imports(tree, source), *imports)),
        constants,
        class_names,
    )


def _may_accept_none(annotation: ast.expr | None, marker_detector: ToolMarkerDetector, class_names: set[str]) -> bool:
    """Return False only if each union member is in `class_names` or is a standard library type that excludes None."""
    stack = [annotation]
    while stack:
        node = stack.pop()
        qualified_name = marker_detector.get_qualified_name(node) if node else ""
        name = qualified_name.rpartition(".")[2]
        if isinstance(node, ast.BinOp):
            stack += (node.left, node.right)
        elif isinstance(node, ast.Subscript) and name in ("Annotated", "Literal", "Union"):
            arguments = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if name != "Literal":
                stack += arguments[:1] if name == "Annotated" else arguments
            elif any(isinstance(argument, ast.Constant) and argument.value is None for argument in arguments):
                return True
        elif qualified_name not in class_names:
            is_stdlib_type = (
                qualified_name.partition(".")[0] in sys.stdlib_module_names
                if "." in qualified_name
                else hasattr(builtins, name)
            )
            if not is_stdlib_type or name in _NULLABLE_TYPE_NAMES:
                return True
    return False


def _is_injected(
    parameter: ast.arg,
    default: ast.expr | None,
    marker_adapter: FrameworkAdapter | None,
    marker_detector: ToolMarkerDetector,
) -> bool:
    """Return whether a framework injects `parameter`. `marker_adapter` is that of the tool's decorator or builder."""
    annotation = parameter.annotation
    nodes = [*(ast.walk(annotation) if annotation else ()), *([default.func] if isinstance(default, ast.Call) else ())]
    nodes += map(ast.Name, re.findall(r"[\w.]+", get_string_literal(annotation) or ""))
    qualified_names = [
        marker_detector.get_qualified_name(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)
    ]
    # The adapters that may inject the parameter by its name.
    adapters = [marker_adapter] if marker_adapter else []
    adapters += (
        adapter
        for adapter in (map(find_framework_adapter, qualified_names) if annotation else marker_detector.adapters)
        if adapter and adapter.injects_into_functions
    )
    return (
        open_webui.is_injected(parameter.arg)
        or any(parameter.arg in adapter.injected_parameters for adapter in adapters)
        or any(
            (class_adapter := find_framework_adapter(name))
            and name.rpartition(".")[2] in class_adapter.injected_parameters
            for name in qualified_names
        )
    )


def _evaluate_default(node: ast.expr | None, constants: dict[str, ast.expr]) -> object:
    if isinstance(node, ast.Name):
        node = constants.get(node.id, node)
    try:
        return ast.literal_eval(node) if node else Parameter.empty
    except _EVALUATION_ERRORS:
        return _NOT_LITERAL


def _evaluate_annotation(node: ast.expr | None) -> Any:
    try:
        return _build_type(node) if node else Parameter.empty
    except _EVALUATION_ERRORS:
        return Any


def _build_type(node: ast.expr) -> Any:
    if forward_reference := get_string_literal(node):
        if len(forward_reference) > MAX_UNREDUCED_SOURCE_BYTES:
            return Any
        return _build_type(ast.parse(forward_reference, mode="eval").body)
    if isinstance(node, ast.Constant):
        return node.value if node.value in (None, ...) else Any
    if isinstance(node, ast.BinOp):
        return operator.or_(_build_type(node.left), _build_type(node.right))
    name = get_callee_name(node).rpartition(".")[2]
    if not isinstance(node, ast.Subscript):
        return _TYPES_BY_NAME.get(name, Any)
    arguments = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if name == "Literal":
        return operator.getitem(typing.Literal, tuple(map(ast.literal_eval, arguments)))
    if name == "Annotated" and arguments:
        return _build_type(arguments[0])
    if any(isinstance(argument, ast.Starred) or get_callee_name(argument).endswith("Unpack") for argument in arguments):
        return _TYPES_BY_NAME.get(name, Any)
    types = tuple(map(_build_type, arguments))
    return _TYPES_BY_NAME[name][types[0] if len(types) == 1 else types] if name in _TYPES_BY_NAME else Any
