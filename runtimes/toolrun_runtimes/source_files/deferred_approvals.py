"""Finds the approvals that a file declares in code that does not run on import, which a worker therefore cannot see.

An agent is often built in a function, or under `if __name__ == "__main__"`. An option that is not a literal counts as
true, because its value is unknown.
"""

import ast
from collections.abc import Iterator
from functools import lru_cache

from toolrun_runtimes.source_files.ast_parsing import get_string_literal, iter_statements, parse_source
from toolrun_worker.frameworks.declarations import APPROVAL_ATTRIBUTES, is_approval_value

# The options whose value is a list of tool names, or a dict with a setting for each name.
_NAME_LIST_OPTIONS = (
    *("requires_confirmation_tools", "external_execution_required_tools", "requires_user_input_tools"),
    "interrupt_on",
)


@lru_cache(8)
def find_deferred_approvals(source: bytes) -> frozenset[str]:
    """Return the names of the functions and tools for which the module `source` declares such an approval."""
    if not any(name.encode() in source for name in (*APPROVAL_ATTRIBUTES, *_NAME_LIST_OPTIONS)):
        return frozenset()
    tree = parse_source(source)
    import_time_statements = set(iter_statements(tree.body))
    names: set[str] = set()
    pending_nodes: list[tuple[ast.AST, bool]] = [(tree, False)]
    while pending_nodes:
        node, is_deferred = pending_nodes.pop()
        is_deferred = is_deferred or (isinstance(node, ast.stmt) and node not in import_time_statements)
        if is_deferred and isinstance(node, ast.Call):
            names.update(_iter_approval_names(node))
        pending_nodes += ((child, is_deferred) for child in ast.iter_child_nodes(node))
    return frozenset(names)


def _iter_approval_names(call: ast.Call) -> Iterator[str]:
    # The inner call has the options in `tool(needs_approval=True)(function)`.
    keywords = [*call.keywords, *(call.func.keywords if isinstance(call.func, ast.Call) else ())]
    if any(keyword.arg in APPROVAL_ATTRIBUTES and _may_be_approval(keyword.value) for keyword in keywords):
        yield from _iter_argument_names(call)
    match call.func:
        case ast.Attribute(ast.Call() as toolset, "approval_required"):
            yield from _iter_argument_names(toolset)
    for value in (keyword.value for keyword in keywords if keyword.arg in _NAME_LIST_OPTIONS):
        items = getattr(value, "elts", [])
        if isinstance(value, ast.Dict):
            items = [key for key, setting in zip(value.keys, value.values, strict=True) if _may_be_approval(setting)]
        yield from filter(None, map(get_string_literal, items))


def _iter_argument_names(call: ast.Call) -> Iterator[str]:
    """Yield the last name of each argument that is a variable or an attribute, also in a list."""
    for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
        for item in getattr(argument, "elts", [argument]):
            match item:
                case ast.Name(name) | ast.Attribute(_, name):
                    yield name


def _may_be_approval(node: ast.expr) -> bool:
    return not isinstance(node, ast.Constant) or is_approval_value(node.value)
