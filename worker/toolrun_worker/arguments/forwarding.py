"""Static analysis of a wrapper function: which of its arguments reach the function that it calls, and how.

Converting an argument is safe only if the wrapper does nothing with its value except forward or log it. The analysis
is an allowlist: any use that it does not recognize is assumed to depend on the unconverted value.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from toolrun_worker.arguments.sources import FunctionNode

# Functions that call their first argument with the remaining ones, as `asyncio.to_thread(function, *args)` does.
_INDIRECT_CALLERS = frozenset({"partial", "run", "submit", "to_thread"})
# Functions and logger methods that format a value of any type.
_FORMATTING_FUNCTIONS = frozenset({"ascii", "pprint", "print", "repr", "str"})
_LOGGING_METHODS = frozenset({"critical", "debug", "error", "exception", "info", "log", "pprint", "warning"})
# Nodes that hold a value without inspecting it.
_CONTAINER_NODES = (ast.Dict, ast.List, ast.Starred, ast.Tuple, ast.keyword)


@dataclass
class ArgumentForwarding:
    """How a wrapper calls `target`, and how it uses its own arguments."""

    target: Callable[..., Any]
    # For each explicit argument of the call: the wrapper's parameter that is passed unchanged, or None for a value
    # that the wrapper computes.
    positional_sources: list[str | None] = field(default_factory=list)
    keyword_sources: dict[str, str | None] = field(default_factory=dict)
    # Whether the call unpacks the wrapper's `*args` and `**kwargs`.
    passes_args: bool = False
    passes_kwargs: bool = False
    # The wrapper's parameters whose values it uses other than to forward or log them.
    used_parameters: set[str] = field(default_factory=set)
    # The keys of `**kwargs` that the wrapper tests with `in`, reads, assigns and removes.
    tested_keys: set[str] = field(default_factory=set)
    read_keys: set[str] = field(default_factory=set)
    assigned_keys: set[str] = field(default_factory=set)
    removed_keys: set[str] = field(default_factory=set)
    # Whether the wrapper may add or remove arguments other than those keys.
    has_unknown_names: bool = False
    # Whether the wrapper may read or replace any value in `**kwargs`.
    has_unknown_values: bool = False


def analyze_forwarding(node: FunctionNode, known_values: Mapping[str, Any]) -> ArgumentForwarding | None:
    """Return how the wrapper `node` forwards its arguments, or None unless it calls exactly one known callable.

    `known_values` maps expressions in the wrapper, such as `function` or `self.function`, to their values.
    """
    return _WrapperAnalysis(node, known_values).find_forwarding()


class _WrapperAnalysis:
    """Classifies each use of a parameter in the body of a wrapper."""

    def __init__(self, node: FunctionNode, known_values: Mapping[str, Any]) -> None:
        self._known_values = known_values
        body: list[Any] = node.body if isinstance(node.body, list) else [node.body]
        self._nodes = [child for statement in body for child in ast.walk(statement)]
        self._parents = {child: parent for parent in self._nodes for child in ast.iter_child_nodes(parent)}
        self._args_name = node.args.vararg.arg if node.args.vararg else ""
        self._kwargs_name = node.args.kwarg.arg if node.args.kwarg else ""
        self._name_nodes = [child for child in self._nodes if isinstance(child, ast.Name)]
        self._rebound_names = {name.id for name in self._name_nodes if not isinstance(name.ctx, ast.Load)}
        named_parameters = {
            parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        }
        self._unchanged_parameters = named_parameters - self._rebound_names
        self._parameter_names = named_parameters | {self._args_name, self._kwargs_name}

    def find_forwarding(self) -> ArgumentForwarding | None:
        """Return the result for `analyze_forwarding`."""
        calls = {
            node: call for node in self._nodes if isinstance(node, ast.Call) and (call := self._analyze_call(node))
        }
        # A helper such as a cache key function may receive the arguments too.
        if len({id(call.target) for call in calls.values()}) > 1:
            calls = {node: call for node, call in calls.items() if call.passes_args or call.passes_kwargs}
        if len({id(call.target) for call in calls.values()}) != 1:
            return None
        forwarding, *other_calls = calls.values()
        if any(call != forwarding for call in other_calls):
            forwarding.has_unknown_names = True
        for use in self._name_nodes:
            if use.id not in self._parameter_names or self._is_forwarded(use, calls) or self._is_logged(use):
                continue
            if use.id in (self._args_name, self._kwargs_name) and self._is_size_test(use):
                continue
            forwarding.used_parameters.add(use.id)
            if use.id == self._kwargs_name:
                self._record_kwargs_use(use, forwarding)
        # A parameter that supplies several of the target's parameters has no single annotation.
        destinations = {
            (name, destination)
            for call in calls.values()
            for destination, name in (*enumerate(call.positional_sources), *call.keyword_sources.items())
        }
        destination_counts = Counter(name for name, _ in destinations)
        forwarding.used_parameters.update(name for name, count in destination_counts.items() if name and count > 1)
        return forwarding

    def _is_forwarded(self, use: ast.Name, calls: Container[ast.AST | None]) -> bool:
        """Return whether `use` is a whole argument of one of `calls`, or is unpacked into it."""
        parent: Any = self._parents.get(use)
        if use.id == self._kwargs_name:
            if self._is_merged_kwargs(parent):
                parent = self._parents.get(parent)
            return isinstance(parent, ast.keyword) and parent.arg is None and self._parents[parent] in calls
        if use.id == self._args_name:
            return isinstance(parent, ast.Starred) and self._parents[parent] in calls
        return (self._parents[parent] if isinstance(parent, ast.keyword) and parent.arg else parent) in calls

    def _is_logged(self, node: ast.AST) -> bool:
        """Return whether the value of `node` is only formatted as a string, which works for a value of any type."""
        parent = self._parents.get(node)
        if isinstance(parent, ast.FormattedValue):
            return parent.format_spec is None or parent.conversion != -1
        if isinstance(parent, ast.BinOp):
            # `%` would unpack an argument that is converted to a tuple.
            is_operand_safe = isinstance(node, ast.Tuple) or _get_name(node) == self._kwargs_name
            return isinstance(parent.op, ast.Mod) and _is_simple_template(parent.left) and is_operand_safe
        if isinstance(parent, ast.Call) and node is not parent.func:
            if not isinstance(parent.func, ast.Attribute):
                return _get_name(parent.func) in _FORMATTING_FUNCTIONS
            if parent.func.attr == "format":
                return _is_simple_template(parent.func.value)
            return parent.func.attr in _LOGGING_METHODS and isinstance(self._parents.get(parent), ast.Expr)
        # Iterating over, indexing or unpacking any other parameter depends on its type.
        if _get_name(node) in (self._args_name, self._kwargs_name):
            if isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Load):
                return self._is_logged(parent)
            if isinstance(parent, ast.Attribute) and parent.attr in ("get", "items", "keys", "values"):
                return self._is_logged(call := self._parents.get(parent, parent)) or self._are_items_logged(call)
            if self._are_items_logged(node):
                return True
        elif isinstance(parent, ast.Starred):
            return False
        return isinstance(parent, _CONTAINER_NODES) and self._is_logged(parent)

    def _are_items_logged(self, node: ast.AST) -> bool:
        """Return whether `node` is the iterable of a loop whose variables are only logged."""
        loop = self._parents.get(node)
        if not isinstance(loop, (ast.For, ast.comprehension)) or loop.iter is not node:
            return False
        # `kwargs.get(key)` is an argument's value, not a view of the arguments.
        if isinstance(node, ast.Call) and node.args:
            return False
        loop_variables = {_get_name(target) for target in ast.walk(loop.target)}
        uses = (name for name in self._name_nodes if name.id in loop_variables and isinstance(name.ctx, ast.Load))
        return loop_variables.isdisjoint(self._parameter_names) and all(map(self._is_logged, uses))

    def _is_size_test(self, node: ast.AST) -> bool:
        """Return whether only the length or the truth value of `node` is used."""
        parent = self._parents.get(node)
        if isinstance(parent, ast.BoolOp):
            return self._is_size_test(parent)
        if isinstance(parent, ast.Call):
            return _get_name(parent.func) in ("bool", "len")
        return isinstance(parent, ast.UnaryOp) or getattr(parent, "test", None) is node

    def _get_known_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return self._known_values.get(f"{_get_name(node.value)}.{node.attr}")
        return self._known_values.get(_get_name(node) or "")

    def _get_unchanged_parameter(self, node: ast.expr) -> str | None:
        return _get_name(node) if _get_name(node) in self._unchanged_parameters else None

    def _analyze_call(self, call: ast.Call) -> ArgumentForwarding | None:
        """Return the arguments that `call` passes, or None if it does not call a known callable."""
        target, arguments = self._get_known_value(call.func), call.args
        if not callable(target) and arguments and _get_called_name(call) in _INDIRECT_CALLERS:
            target, arguments = self._get_known_value(arguments[0]), arguments[1:]
        if not callable(target):
            return None
        forwarding = ArgumentForwarding(target)
        for index, argument in enumerate(arguments):
            if not isinstance(argument, ast.Starred):
                forwarding.positional_sources.append(self._get_unchanged_parameter(argument))
                continue
            is_last = index == len(arguments) - 1
            is_original_args = (
                _get_name(argument.value) == self._args_name and self._args_name not in self._rebound_names
            )
            forwarding.passes_args = is_last and is_original_args
            forwarding.has_unknown_names = not forwarding.passes_args
            break
        for keyword in call.keywords:
            if keyword.arg:
                forwarding.keyword_sources[keyword.arg] = self._get_unchanged_parameter(keyword.value)
            elif _get_name(keyword.value) == self._kwargs_name:
                forwarding.passes_kwargs = True
            else:
                forwarding.has_unknown_names = True
                forwarding.passes_kwargs |= self._is_merged_kwargs(keyword.value)
        return forwarding

    def _is_merged_kwargs(self, node: ast.expr) -> bool:
        """Return whether `node` has the form `{**defaults, **kwargs}` or `defaults | kwargs`."""
        if isinstance(node, ast.BinOp):
            return _get_name(node.right) == self._kwargs_name
        return (
            isinstance(node, ast.Dict) and node.keys[-1:] == [None] and _get_name(node.values[-1]) == self._kwargs_name
        )

    def _get_constant_key(self, node: ast.expr) -> str | None:
        key = node.value if isinstance(node, ast.Constant) else self._get_known_value(node)
        return key if isinstance(key, str) else None

    def _record_kwargs_use(self, use: ast.Name, forwarding: ArgumentForwarding) -> None:
        """Record in `forwarding` which key of `**kwargs` is accessed at `use`, or that the key is unknown."""
        parent: Any = self._parents.get(use)
        grandparent = self._parents.get(parent)
        method = parent.attr if isinstance(parent, ast.Attribute) else None
        if method in ("keys", "update") or self._is_merge_assignment(parent) or self._is_merge_assignment(grandparent):
            forwarding.has_unknown_names = True
            return
        key_node, key_set = None, forwarding.read_keys
        if isinstance(parent, ast.Compare) and isinstance(parent.ops[-1], (ast.In, ast.NotIn)):
            key_node, key_set = parent.left, forwarding.tested_keys
        elif isinstance(parent, ast.Subscript) and parent.value is use:
            key_node = parent.slice
            if isinstance(parent.ctx, ast.Del):
                key_set = forwarding.removed_keys
            elif isinstance(parent.ctx, ast.Store) and not isinstance(grandparent, ast.AugAssign):
                key_set = forwarding.assigned_keys
        elif method in ("get", "pop", "setdefault") and isinstance(grandparent, ast.Call) and grandparent.args:
            key_node = grandparent.args[0]
            if method == "pop":
                key_set = forwarding.removed_keys
            elif method == "setdefault" and isinstance(self._parents.get(grandparent), ast.Expr):
                key_set = forwarding.assigned_keys
        if key_node and (key := self._get_constant_key(key_node)) is not None:
            key_set.add(key)
        elif key_set is forwarding.read_keys or key_set is forwarding.removed_keys:
            forwarding.has_unknown_values = True
        else:
            forwarding.has_unknown_names = True

    def _is_merge_assignment(self, node: ast.AST | None) -> bool:
        """Return whether `node` has the form `kwargs = {**defaults, **kwargs}`."""
        if not isinstance(node, ast.Assign):
            return False
        return [*map(_get_name, node.targets)] == [self._kwargs_name] and self._is_merged_kwargs(node.value)


def _get_name(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _get_called_name(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else _get_name(call.func)


def _is_simple_template(node: ast.expr) -> bool:
    """Return whether `node` is a string literal in which no `{}` field has an index or a format specification."""
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and not re.search(r"{[^}]*[:\[]", node.value)
