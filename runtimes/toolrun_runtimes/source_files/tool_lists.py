"""Reads the module-level collections that select tools.

- A *tool list* is a list or dict whose variable is named for tools: `TOOLS = [a, Tool(...)]`.
- A *function table* is a dict of functions that the module only hands out or dispatches to by name:
  `HANDLERS = {"name": Service.method}`.
- A *toolset* is a framework's object that receives a list of tools: `Agent(tools=[a])`, `FunctionToolset([a])`.
"""

import ast
import re
import sys

from msgspec.structs import replace

from toolrun_runtimes.source_files.ast_parsing import (
    DefinitionNode,
    FunctionNode,
    get_callee_name,
    get_dotted_name,
    get_string_literal,
    is_tool_list_variable,
)
from toolrun_runtimes.source_files.candidates import CandidateCollector, ToolCandidate
from toolrun_worker.frameworks import find_framework_adapter

Assignments = list[tuple[str, ast.expr]]

# Matches `TOOLS`, `AVAILABLE_FUNCTIONS` and `HANDLER_MAP`, but not `TOOL_CONFIG`.
_CALLABLES_VARIABLE_PATTERN = (
    r"(?i)(?!_)(\w+_)?((tool|handler|func|function|action|command|method|callable|skill)"
    r"(s|s?_(map|mapping|registry|table|dict|list))|registry|dispatch|dispatch_table)"
)


class ToolListReader:
    """Reads the collections in `assignments`, which are among the top-level `statements` of a module.

    Attributes:
        names_by_attribute: The tool name for each item that is a variable.
        inline_tools: A candidate for each other item that is known to be callable.
    """

    def __init__(self, collector: CandidateCollector, statements: list[ast.AST], assignments: Assignments) -> None:
        self.names_by_attribute: dict[str, str] = {}
        self.inline_tools: list[ToolCandidate] = []
        self._collector, self._statements = collector, statements
        self._values_by_variable = dict(assignments)
        for variable, value in assignments:
            if isinstance(value, ast.Call) and collector.marker_detector.adapters:
                self._read_toolsets(variable, value)
            elif is_tool_list_variable(variable) or self._is_function_table(variable, value):
                self._read_tool_list(variable, value)

    def _read_tool_list(self, variable: str, value: ast.expr) -> None:
        items: dict[int | str, ast.expr] = {}
        if isinstance(value, ast.List | ast.Tuple):
            # An unpacked item has an unknown length, so the index of each later item is unknown too.
            for index, item in enumerate(value.elts):
                if isinstance(item, ast.Name) or (len(items) == index and not isinstance(item, ast.Starred)):
                    items[index] = item
        elif isinstance(value, ast.Dict):
            items = {
                name: item
                for key, item in zip(value.keys, value.values, strict=True)
                if (name := get_string_literal(key))
            }
        for key, item in items.items():
            if isinstance(item, ast.Name):
                self.names_by_attribute.setdefault(item.id, key if isinstance(key, str) else item.id)
                continue
            default_name = key if isinstance(key, str) else get_callee_name(item).rpartition(".")[2]
            candidate = self._collector.analyze_expression(item, default_name) if default_name else None
            if not candidate and self._may_be_callable(item) and re.fullmatch(_CALLABLES_VARIABLE_PATTERN, variable):
                candidate = ToolCandidate(default_name, variable, item.lineno)
            if candidate:
                self.inline_tools.append(replace(candidate, attribute=variable, item=key))

    def _may_be_callable(self, node: ast.expr) -> bool:
        """Return whether `node` is an attribute of an object from another file, and is not named like a constant."""
        owner, _, attribute = get_dotted_name(node).rpartition(".")
        is_local = owner in self._collector.classes or owner in self._collector.classes_by_instance_name
        return bool(owner) and attribute[0].islower() and not is_local

    def _is_function_table(self, variable: str, value: ast.expr) -> bool:
        if not isinstance(value, ast.Dict) or not value.values:
            return False
        if not all(
            isinstance(item, ast.Name | ast.Attribute) and self._is_public_callable(item) for item in value.values
        ):
            return False
        has_only_local_methods = all(
            isinstance(item, ast.Attribute) and not self._may_be_callable(item) for item in value.values
        )
        return (has_only_local_methods or bool(re.fullmatch(_CALLABLES_VARIABLE_PATTERN, variable))) and all(
            _is_table_accessor(node, variable)
            for node in self._statements
            if isinstance(node, DefinitionNode)
            if any(isinstance(child, ast.Name) and child.id == variable for child in ast.walk(node))
        )

    def _is_public_callable(self, node: ast.expr) -> bool:
        dotted_name, qualified_name = get_dotted_name(node), self._collector.marker_detector.get_qualified_name(node)
        name = dotted_name.rpartition(".")[2]
        if not name[:1].islower():
            return False
        if self._collector.analyze_expression(node, name):
            return True
        is_imported = qualified_name != dotted_name
        return (is_imported or self._may_be_callable(node)) and (
            qualified_name.partition(".")[0] not in sys.stdlib_module_names
        )

    def _read_toolsets(self, variable: str, value: ast.Call) -> None:
        """Read the toolset `value` and the toolsets in its arguments."""
        detector = self._collector.marker_detector
        for call in (node for node in ast.walk(value) if isinstance(node, ast.Call)):
            if not (adapter := find_framework_adapter(detector.get_qualified_name(call))):
                continue
            tool_list = find_toolset_argument(call)
            tool_list = self._values_by_variable.get(get_dotted_name(tool_list), tool_list)
            for item in getattr(tool_list, "elts", ()):
                # An agent's list may also hold the framework's own tools, which only that agent can run.
                if isinstance(item, ast.Name) and not find_framework_adapter(detector.get_qualified_name(item)):
                    self.names_by_attribute.setdefault(item.id, item.id)
                elif isinstance(item, ast.Call | ast.Attribute):
                    self._add_toolset_item(item, variable if call is value and adapter.get_member_tools else None)

    def _add_toolset_item(self, item: ast.expr, toolset_variable: str | None) -> None:
        """Add the tool `item`. Unless it is a method, the worker must look it up in `toolset_variable`."""
        owner, _, default_name = get_callee_name(item).rpartition(".")
        candidate = self._collector.analyze_expression(item, default_name) if default_name else None
        if candidate and isinstance(item, ast.Attribute):
            self.inline_tools.append(replace(candidate, attribute=owner, method=item.attr))
        # The toolset's own tools have the names that the framework gave them, and only a declared name is known here.
        elif candidate and toolset_variable and candidate.is_marked and candidate.name != default_name:
            self.inline_tools.append(replace(candidate, attribute=toolset_variable, method=candidate.name))


def find_toolset_argument(call: ast.Call) -> ast.expr | None:
    """Return the `tools` argument of a call to a framework, or None."""
    positional_arguments = call.args if get_callee_name(call).endswith("FunctionToolset") else []
    return next((keyword.value for keyword in call.keywords if keyword.arg == "tools"), None) or next(
        iter(positional_arguments), None
    )


def _is_table_accessor(node: DefinitionNode, variable: str) -> bool:
    """Return whether `node` only returns the dict `variable` or an item of it, or forwards keyword arguments."""
    if not isinstance(node, FunctionNode):
        return False
    if any(isinstance(child, ast.keyword) and child.arg is None for child in ast.walk(node)):
        return True
    value = statement.value if isinstance(statement := node.body[-1], ast.Return) else None
    if isinstance(value, ast.Subscript):
        return get_dotted_name(value.value) == variable
    if isinstance(value, ast.Call):
        is_copy = get_dotted_name(value.func) in ("dict", "list", "sorted") and not node.args.args
        return is_copy or get_dotted_name(value.func).startswith(f"{variable}.")
    return get_dotted_name(value) == variable
