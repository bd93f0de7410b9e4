"""Runs a string of Python source as the `__main__` module, with top-level `await` allowed.

The result is the value of the last statement if that is an expression, and otherwise None. A value that cannot be
serialized is replaced with its `repr`.
"""

from __future__ import annotations

import ast
import linecache
import os
import sys
from contextlib import suppress
from functools import lru_cache
from types import AsyncGeneratorType, CodeType, CoroutineType, GeneratorType
from typing import Any

from toolrun_worker import serialization
from toolrun_worker.errors import SerializationError
from toolrun_worker.import_hooks import register_post_import_hook
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.display import attach_images, display, install_display_hooks, is_figure
from toolrun_worker.loaders.project_modules import ProjectModuleFinder
from toolrun_worker.loaders.start_method import make_fork_default
from toolrun_worker.nested_calls.functions import NestedCallTool, rewrite_awaits
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME, InlineCodeSpec, ScriptContext
from toolrun_worker.serialization.normalization import SCALAR_TYPES

FILE_NAME = "<code>"
# The global variable that holds the value of the last expression.
VALUE_NAME = "__value__"
_MAX_CACHED_SOURCE_LENGTH = 1000
# Source with one of these is probably not a single expression. A backslash could cause the same warning twice.
_STATEMENT_CHARACTERS = frozenset("\n;=\\")
_CO_COROUTINE = 0x80


def load_tools(spec: InlineCodeSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the single tool `run_code`, which runs its `source` argument with `inputs` as global variables."""
    install_code_hooks()
    if spec.script:
        _apply_script_context(spec.script)
    file_name = spec.script.path if spec.script else ""
    return {CODE_TOOL_NAME: NestedCallTool(_InlineCodeTool(file_name or FILE_NAME), max_output_bytes)}


def _apply_script_context(script: ScriptContext) -> None:
    """Set `sys.argv`, `__file__` and `sys.path[0]` as `python FILE ARGS` does."""
    sys.argv[:] = map(os.fsdecode, script.argv)
    if script.modules:
        sys.modules["__main__"].__file__ = script.path
        # The directory can be listed only if it is granted. The finder provides the imported modules in either case.
        sys.path.insert(0, os.path.dirname(script.path))
        ProjectModuleFinder(script.modules).install_import_hook()


def install_code_hooks() -> None:
    """Adapt libraries to code that has no file and no screen."""
    install_display_hooks()
    # Only a forked child has the functions of a `__main__` that cannot be imported. Without them, a `Pool` hangs.
    register_post_import_hook("multiprocessing", make_fork_default)


def compile_source(source: str, file_name: str) -> CodeType:
    """Compile `source` for `evaluate_code`."""
    source = source.removeprefix("\ufeff")
    # `linecache.checkcache` keeps an entry whose mtime is None, so tracebacks can show these lines.
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    # The compiled form of `await` depends on the functions that the code may call.
    if len(source) <= _MAX_CACHED_SOURCE_LENGTH and "await" not in source:
        return _compile_short_source(source, file_name)
    return _compile_statements(source, file_name)


@lru_cache(maxsize=128)
def _compile_short_source(source: str, file_name: str) -> CodeType:
    """Compiling takes most of the time of a short call, and twice as long through a syntax tree."""
    if _STATEMENT_CHARACTERS.isdisjoint(source):
        with suppress(SyntaxError):
            return compile(source, file_name, "eval", dont_inherit=True)
    return _compile_statements(source, file_name)


def _compile_statements(source: str, file_name: str) -> CodeType:
    tree: Any = compile(source, file_name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    rewrite_awaits(tree, source)
    if tree.body and type(last_statement := tree.body[-1]) is ast.Expr:
        location: dict[str, Any] = {"lineno": last_statement.lineno, "col_offset": last_statement.col_offset}
        tree.body[-1] = ast.Assign([ast.Name(VALUE_NAME, ast.Store(), **location)], last_statement.value, **location)
    return compile(tree, file_name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)  # type: ignore[no-any-return]


def evaluate_code(code: CodeType, namespace: dict[str, Any]) -> CoroutineType[Any, Any, None] | None:
    """Run `code`, and assign its last expression to `VALUE_NAME`. Top-level `await` returns a coroutine."""
    try:
        result = eval(code, namespace)
    except SystemExit as system_exit:
        if system_exit.code not in (0, None):
            raise
        return None
    if code.co_flags & _CO_COROUTINE:
        return _await_code(result)  # type: ignore[return-value]
    if result is not None:
        namespace[VALUE_NAME] = result
    return None


def convert_last_value(value: object) -> object:
    """Return the response for a call: `value` as encoded data or else as its `repr`, and any displayed images."""
    return attach_images(value if type(value) in SCALAR_TYPES else _convert_object(value))


def _convert_object(value: object) -> object:
    if is_figure(value):
        display(value)
        return repr(value)
    try:
        return serialization.EncodedValue(value)
    except SerializationError:
        pass
    return repr(value)


class _InlineCodeTool(LoadedTool):
    def __init__(self, file_name: str) -> None:
        self._file_name = file_name

    def call_tool(self, arguments: dict[str, Any]) -> object:
        namespace = vars(sys.modules["__main__"])
        namespace.update(arguments["inputs"])
        coroutine = evaluate_code(compile_source(arguments["source"], self._file_name), namespace)
        if coroutine or isinstance(namespace.get(VALUE_NAME), (CoroutineType, AsyncGeneratorType)):
            return _await_result(coroutine, namespace)
        return _convert_result(namespace.get(VALUE_NAME))


async def _await_code(coroutine: CoroutineType[Any, Any, None]) -> None:
    try:
        await coroutine
    except SystemExit as system_exit:
        if system_exit.code not in (0, None):
            raise


async def _await_result(coroutine: CoroutineType[Any, Any, None] | None, namespace: dict[str, Any]) -> object:
    """As for a tool's return value, a coroutine is awaited and the items of a generator are collected."""
    if coroutine:
        await coroutine
    value = namespace.get(VALUE_NAME)
    if isinstance(value, CoroutineType):
        value = await value
    return _convert_result([item async for item in value] if isinstance(value, AsyncGeneratorType) else value)


def _convert_result(value: object) -> object:
    return convert_last_value(list(value) if isinstance(value, GeneratorType) else value)
