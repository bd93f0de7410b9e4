"""Explains why a marked function, class or object is not among the tools of its file."""

import ast
from collections.abc import Iterator, Sequence

from toolrun_runtimes.source_files.ast_parsing import (
    DefinitionNode,
    FunctionNode,
    get_assignments,
    get_callee_name,
    get_dotted_name,
    get_header_nodes,
    iter_statements,
)
from toolrun_runtimes.source_files.candidates import CandidateCollector, ToolCandidate, is_prebuilt_tool_class
from toolrun_runtimes.source_files.declared_metadata import find_function_argument
from toolrun_runtimes.source_files.tool_lists import find_toolset_argument
from toolrun_worker.frameworks import find_framework_adapter

# A tool name, a line number, and the rest of a sentence whose subject is that tool.
_SkippedTool = tuple[str, int, str]

_TOOLKIT_SUFFIXES = ("Tools", "Toolkit", "Toolset", "ToolSpec", "load_tools")
_NOT_LOCATED = "so it cannot be located without running that code"


def find_skipped_tools(
    collector: CandidateCollector, statements: list[ast.AST], tools: Sequence[ToolCandidate], has_nested_markers: bool
) -> tuple[tuple[str, str], ...]:
    """Return the name and an error message for each marked object in `statements` that is not in `tools`.

    The bodies of functions and classes are searched only if `has_nested_markers`.
    """
    exposed_names = {name for tool in tools for name in (tool.name, tool.attribute, *tool.aliases)}
    exposed_lines = {line for tool in tools for line in (tool.line, tool.signature_line)}
    messages: dict[str, str] = {}
    for statement in statements:
        skipped_tools = list(_check_statement(collector, statement, None, exposed_lines))
        if has_nested_markers and isinstance(statement, DefinitionNode):
            for node in iter_statements(statement.body, include_nested=True):
                skipped_tools += _check_statement(collector, node, statement, exposed_lines)
        for name, line_number, reason in skipped_tools:
            if name not in exposed_names:
                messages.setdefault(name, f"line {line_number}: the tool `{name}` {reason}")
    return tuple(messages.items())


def is_opaque_object(collector: CandidateCollector, node: ast.expr) -> bool:
    """Return whether `node` creates a toolkit, or a tool that only its framework can run."""
    qualified_name = collector.marker_detector.get_qualified_name(node)
    if not isinstance(node, ast.Call) or not find_framework_adapter(qualified_name):
        return False
    is_runnable = collector.marker_detector.is_tool_builder(node) or is_prebuilt_tool_class(qualified_name)
    return qualified_name.endswith((*_TOOLKIT_SUFFIXES, "Tool")) and not is_runnable


def _check_statement(
    collector: CandidateCollector, node: ast.AST, parent: DefinitionNode | None, exposed_lines: set[int | None]
) -> Iterator[_SkippedTool]:
    """Check one statement. `parent` is the top-level definition that contains it, if any."""
    if isinstance(node, FunctionNode) and node.decorator_list and node.lineno not in exposed_lines:
        if (candidate := collector.analyze_function(node)).is_marked:
            yield candidate.name, node.lineno, _explain_definition(node, candidate.name, parent)
    elif not collector.marker_detector.adapters:
        return
    elif isinstance(node, ast.ClassDef):
        yield from _check_class(collector, node, parent, exposed_lines)
    elif not isinstance(node, FunctionNode):
        variables = {value: variable for variable, value in get_assignments(node)}
        for call in (child for header in get_header_nodes(node) for child in ast.walk(header)):
            if isinstance(call, ast.Call) and not (call.lineno in exposed_lines and call in variables):
                yield from _check_call(collector, call, variables.get(call), parent)


def _explain_definition(node: FunctionNode, name: str, parent: DefinitionNode | None) -> str:
    if name.startswith("_"):
        return "has a private name: rename it"
    if parent is None:
        return f"is replaced by a later definition of `{node.name}`: rename one of them"
    if isinstance(parent, ast.ClassDef) and node in parent.body:
        return f"needs an instance of `{parent.name}`: assign one to a module-level variable"
    return f"is inside `{parent.name}`, {_NOT_LOCATED}: define it at module level"


def _check_class(
    collector: CandidateCollector, node: ast.ClassDef, parent: DefinitionNode | None, exposed_lines: set[int | None]
) -> Iterator[_SkippedTool]:
    detector = collector.marker_detector
    base_names = [name for name in map(detector.get_qualified_name, node.bases) if find_framework_adapter(name)]
    is_toolkit = any(name.endswith(_TOOLKIT_SUFFIXES) for name in base_names)
    if not is_toolkit and not any(map(detector.is_tool_base_class, node.bases)):
        return
    is_base_class = any(node.name in map(get_callee_name, other.bases) for other in collector.classes.values())
    if is_base_class or any(member.lineno in exposed_lines for member in (node, *node.body)):
        return
    if parent:
        reason = f"is inside `{parent.name}`, {_NOT_LOCATED}: define it at module level"
    elif is_toolkit:
        reason = (
            "is a toolkit whose tools are unknown until it is instantiated: "
            "assign an instance, or each of its tools, to a module-level variable in `TOOLS`"
        )
    elif node.name.startswith("_"):
        reason = "has a private name: rename it"
    else:
        reason = "is abstract, or has no run method in this file: define `_run`"
    yield node.name, node.lineno, reason


def _check_call(
    collector: CandidateCollector, call: ast.Call, variable: str | None, parent: DefinitionNode | None
) -> Iterator[_SkippedTool]:
    """Check one call. `variable` is the one to which its result is assigned, if any."""
    detector = collector.marker_detector
    qualified_name = detector.get_qualified_name(call)
    class_name = qualified_name.rpartition(".")[2]
    # In a function, a local variable named `tool` is common, so only an imported name or a method counts.
    is_builder = detector.is_tool_builder(call) and "." in qualified_name
    if is_builder and (argument := find_function_argument(call)):
        name = collector.metadata_reader.read_call_metadata(call)[0] or get_callee_name(argument).rpartition(".")[2]
        location = f"inside `{parent.name}`" if parent else "in an expression"
        if name and not (isinstance(argument, ast.Call) and detector.is_tool_builder(argument)):
            yield (
                name,
                call.lineno,
                f"is created {location}, {_NOT_LOCATED}: assign it to a public module-level variable",
            )
    elif parent:
        return
    elif is_prebuilt_tool_class(qualified_name) and not (variable or "").startswith("_"):
        yield variable or class_name, call.lineno, "is not selected: add it to a module-level list named `TOOLS`"
    elif is_opaque_object(collector, call) and class_name != "FunctionToolset" and not find_toolset_argument(call):
        reason = "is a library's toolkit, or needs an agent: call the library from a function in this file"
        yield variable or get_dotted_name(call.func) or class_name, call.lineno, reason
