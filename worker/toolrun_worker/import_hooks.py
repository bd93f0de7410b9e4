"""Patching of the standard library: hooks that run only if the tool imports a module, and function wrappers."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import BuiltinImporter, ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_hooks_by_module: dict[str, list[Callable[[ModuleType], None]]] = {}


def register_post_import_hook(module_name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook(module)` after each import of the module `module_name`, and at once if it is imported."""
    if module_name in sys.modules:
        hook(sys.modules[module_name])
    if not _hooks_by_module:
        sys.meta_path.insert(0, _PostImportFinder())
    _hooks_by_module.setdefault(module_name, []).append(hook)


class BuiltinFunctionWrapper:
    """The base of the replacements for `module.<name>`. Like a built-in, an instance does not bind as a method."""

    def __init__(self, module: ModuleType, name: str) -> None:
        self.__wrapped__ = getattr(module, name)
        self.__module__, self.__name__, self.__qualname__ = module.__name__, name, name
        self.__doc__ = self.__wrapped__.__doc__

    def copy_parameter_support(self) -> None:
        """Join each set, of those that `shutil` checks for optional parameters, that has the wrapped function."""
        for function_set in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if self.__wrapped__ in function_set:
                function_set.add(self)

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _PostImportFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _hooks_by_module:
            return None
        spec = BuiltinImporter.find_spec(name) or PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _PostImportLoader(spec)  # type: ignore[assignment]
        return spec


class _PostImportLoader:
    """Wraps the loader of a source, extension or built-in module, and restores it before the module is executed."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in _hooks_by_module[self._spec.name]:
            hook(module)
