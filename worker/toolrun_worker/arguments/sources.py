"""Syntax trees for the parts of loaded code that runtime objects lack: `TYPE_CHECKING` blocks and wrapper bodies.

A registered function has no source file in its worker. The host sends the relevant source code instead, under
`TYPE_CHECKING_KEY` in a namespace and under `SOURCE_ATTRIBUTE` on a function.
"""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import re
import warnings
from functools import lru_cache
from types import FunctionType
from typing import Any

TYPE_CHECKING_KEY = "__toolrun_type_checking__"
SOURCE_ATTRIBUTE = "__toolrun_source__"
# pydantic resolves an incomplete model's annotations in this namespace, to which the host adds the names they need.
PYDANTIC_NAMESPACE_ATTRIBUTE = "__pydantic_parent_namespace__"
_SYNTHETIC_FILENAME = "<toolrun annotations>"

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def find_type_checking_statements(namespace: dict[str, Any], name: str) -> list[ast.stmt]:
    """Return the statements under the module's `if TYPE_CHECKING:` that may bind `name`, with `import *` last."""
    if TYPE_CHECKING_KEY in namespace:
        statements = _parse_source(namespace[TYPE_CHECKING_KEY]).body
    else:
        source = _get_loaded_source(namespace) or "".join(linecache.getlines(namespace.get("__file__") or ""))
        statements = _collect_guarded_statements(_parse_source(source).body, is_guarded=False)
    return [node for bound_name in (name, "*") for node in statements if bound_name in _get_bound_names(node)]


def find_function_node(function: FunctionType) -> FunctionNode | None:
    """Return the definition of `function`, or None if its source is unavailable or ambiguous."""
    code = function.__code__
    if host_source := vars(function).get(SOURCE_ATTRIBUTE):
        return _find_first_function(host_source)
    try:
        source = _get_loaded_source(function.__globals__) or "".join(inspect.findsource(code)[0])
    except (OSError, IndexError):
        return None
    parameter_names = _get_parameter_names(function)
    matches = [
        node
        for node in _index_functions(source).get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name
        if {child.arg for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)} == parameter_names
    ]
    return matches[0] if len(matches) == 1 else None


def reconstruct_wrapper(function: FunctionType) -> FunctionNode | None:
    """Build a definition for a wrapper that has no source, from its bytecode.

    Return None unless the wrapper uses `args` and `kwargs` only in calls of the form `target(*args, **kwargs)`.
    """
    code = function.__code__
    _, args, kwargs = inspect.getargs(code)
    if not (args and kwargs) or {args, kwargs} & set(code.co_cellvars):
        return None
    # One token for each operation: `$name` for a variable, `.name` for an attribute, and otherwise the opcode name.
    tokens = []
    for instruction in dis.get_instructions(code):
        if "_FAST" in instruction.opname or "_DEREF" in instruction.opname:
            # One instruction may access two variables.
            names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            tokens += [f"${name}" for name in names]
        elif instruction.opname != "PUSH_NULL":
            tokens.append(f".{instruction.argval}" if instruction.opname == "LOAD_ATTR" else instruction.opname)
    call_pattern = rf"\$(\w+(?: \.\w+)?) \${args} BUILD_MAP \${kwargs} DICT_MERGE CALL_FUNCTION_EX"
    targets = re.findall(call_pattern, " ".join(tokens))
    if len(set(targets)) != 1 or not len(targets) == tokens.count(f"${args}") == tokens.count(f"${kwargs}"):
        return None
    target = targets[0].replace(" ", "")
    return _find_first_function(f"lambda *{args}, **{kwargs}: {target}(*{args}, **{kwargs})")


@lru_cache(maxsize=8)
def _parse_source(source: str | bytes) -> ast.Module:
    # The module's own compilation has already emitted these warnings.
    warnings.filterwarnings("ignore", module=_SYNTHETIC_FILENAME)
    try:
        return ast.parse(source, _SYNTHETIC_FILENAME)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _get_loaded_source(namespace: dict[str, Any]) -> bytes | None:
    """Return the source that the project module loader compiled, or None. The file may have been edited since."""
    source = getattr(namespace.get("__loader__"), "_source", None)
    return source if isinstance(source, bytes) else None


def _collect_guarded_statements(body: list[ast.stmt], is_guarded: bool) -> list[ast.stmt]:
    """Return the statements in `body` that are under `if TYPE_CHECKING:`. `is_guarded` is true if all of it is."""
    statements: list[ast.stmt] = []
    for node in body:
        if isinstance(node, ast.If):
            is_guard = ast.unparse(node.test).rpartition(".")[2] == "TYPE_CHECKING"
            statements += _collect_guarded_statements(node.body, is_guarded or is_guard)
            statements += _collect_guarded_statements(node.orelse, is_guarded)
        elif isinstance(node, ast.Try):
            for block in (node.body, *(handler.body for handler in node.handlers)):
                statements += _collect_guarded_statements(block, is_guarded)
        # Split an import into one statement for each name, so that a failing import affects no other name.
        elif is_guarded and isinstance(node, ast.Import):
            statements += (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
        elif is_guarded and isinstance(node, ast.ImportFrom):
            imports = (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
            statements += (ast.copy_location(statement, node) for statement in imports)
        elif is_guarded:
            statements.append(node)
    return statements


def _get_bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.ClassDef):
        return [node.name]
    # `target` belongs to an annotated assignment, and `name` to a `type` statement.
    targets = [*getattr(node, "targets", ()), getattr(node, "target", None), getattr(node, "name", None)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _find_first_function(source: str) -> FunctionNode | None:
    return next((node for node in ast.walk(_parse_source(source)) if isinstance(node, FunctionNode)), None)


def _get_parameter_names(function: FunctionType) -> set[str]:
    arguments = inspect.getargs(function.__code__)
    return set(filter(None, (*arguments.args, arguments.varargs, arguments.varkw)))


@lru_cache(maxsize=8)
def _index_functions(source: str | bytes) -> dict[int, list[FunctionNode]]:
    """Group the function definitions by first line. As in `co_firstlineno`, that is the line of the first decorator."""
    index: dict[int, list[FunctionNode]] = {}
    for node in ast.walk(_parse_source(source)):
        if isinstance(node, FunctionNode):
            first_line = min(child.lineno for child in (node, *getattr(node, "decorator_list", ())))
            index.setdefault(first_line, []).append(node)
    return index
