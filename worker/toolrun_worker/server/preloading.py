"""Imports installed packages before a call arrives, for code whose `leading_imports` would import them anyway."""

from __future__ import annotations

import ast
import builtins
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import takewhile
from types import FunctionType
from typing import Any

from toolrun_worker.attribution import get_current_call
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.leading_imports import find_leading_imports, get_top_level_name
from toolrun_worker.protocol.load_specs import InlineCodeSpec, ModulesSpec, WorkspaceSpec
from toolrun_worker.protocol.messages import StartRequest


def preload_imports(start_request: StartRequest) -> bool:
    """Run the imports with which each call starts, and return whether a fork may skip them.

    Raises:
        BaseException: An import of an `InlineCodeSpec` failed, or one of a `WorkspaceSpec` cannot run in advance.
    """
    spec = start_request.load_spec
    if isinstance(spec, ModulesSpec) and start_request.fork_per_call:
        return _preload_function_imports(start_request, spec)
    if not isinstance(spec, InlineCodeSpec | WorkspaceSpec) or not spec.imports:
        return True
    is_reproducible = _run_imports(start_request, spec.imports)
    if not (is_reproducible or start_request.fork_per_call):
        raise ImportError(f"the imports {spec.imports} print or open a granted file")
    return is_reproducible


def _run_imports(start_request: StartRequest, imports: Sequence[str]) -> bool:
    """Run `imports`. Return False if they print, or open a granted file, which may change before the call."""
    call, original_open, original_io_open = get_current_call(), builtins.open, io.open
    assert call
    call.has_output = False
    builtins.open = io.open = recorder = _OpenRecorder(original_open)
    try:
        for import_name in imports:
            if not _is_installed(start_request, import_name):
                raise ImportError(f"{import_name} is not in the venv")
            module_name, _, attribute = import_name.partition(":")
            __import__(module_name, fromlist=[attribute] if attribute else [])
    finally:
        paths, recorder.paths = recorder.paths or [], None
        if builtins.open is recorder:
            builtins.open = original_open
        if io.open is recorder:
            io.open = original_io_open
    config, constant_paths = start_request.sandbox_config, [sys.prefix, sys.base_prefix]
    constant_paths += [*map(os.path.realpath, constant_paths), config.scratch_directory]
    granted_paths = [*config.readable_paths, *config.writable_paths, *config.symlinks]
    return not call.has_output and not any(
        is_under_any(path, granted_paths) and not is_under_any(path, constant_paths) for path in paths
    )


def _preload_function_imports(start_request: StartRequest, spec: ModulesSpec) -> bool:
    """Like `_run_imports`, for the leading imports of the body of the only tool. Return False if one fails."""
    imports: Sequence[str] = ()
    if len(spec.tool_locators) != 1:
        return True
    (locator,) = spec.tool_locators.values()
    function = getattr(sys.modules.get(locator.module or ""), "__dict__", {}).get(locator.attribute)
    # A decorator's wrapper, which runs before the body, has a code object with another name.
    code = function.__code__ if type(function) is FunctionType else None
    if code is None or code.co_name != locator.attribute or locator.module not in spec.module_sources:
        return True
    try:
        for node in ast.parse(spec.module_sources[locator.module]).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.lineno == code.co_firstlineno:
                body = node.body[ast.get_docstring(node) is not None :]
                imports = find_leading_imports("\n".join(map(ast.unparse, takewhile(_is_import, body))))
        installed_imports = [*takewhile(lambda name: _is_installed(start_request, name), imports)]
        return not installed_imports or _run_imports(start_request, installed_imports)
    except BaseException:
        return False


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_installed(start_request: StartRequest, import_name: str) -> bool:
    if start_request.venv is None or (spec := find_spec(get_top_level_name(import_name))) is None:
        return False
    paths = [*(spec.submodule_search_locations or [spec.origin or ""])]
    return all(is_under_any(path, start_request.venv.site_packages) for path in paths)


class _OpenRecorder:
    """Replaces `open`. A library may keep a reference to it, so it only forwards calls once `paths` is None."""

    def __init__(self, open_file: Any) -> None:
        self.paths: list[str] | None = []
        self._open_file = open_file

    def __call__(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        if self.paths is not None:
            with suppress(TypeError, OSError):
                self.paths.append(os.path.abspath(os.fsdecode(file)))
        return self._open_file(file, *args, **kwargs)
