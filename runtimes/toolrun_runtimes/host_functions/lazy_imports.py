"""Inspects the unresolved lazy imports of a registered function, so that the worker can recreate them unresolved."""

import gc
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from toolrun_runtimes.source_files.ast_parsing import Import
from toolrun_worker.arguments.annotations import is_lazy_import


def describe_lazy_import(proxy: object) -> Import:
    """Return the import that `proxy` defers. A proxy has no public attributes, and its `repr` alone is ambiguous."""
    referents = gc.get_referents(proxy)
    name = next(referent for referent in referents if isinstance(referent, str))
    parents = [referent for referent in referents if is_lazy_import(referent)]
    if not parents:
        return Import(name)
    # The proxies for `from a.b import c` and `import a.b as c` both reference a parent proxy, which names the module.
    qualified_name = repr(proxy).partition("'")[2].rpartition("'")[0]
    return Import(qualified_name.removesuffix(f".{name}"), member=name, alias=name)


def find_lazy_submodules(code: CodeType, values: list[Any]) -> Iterator[str]:
    """Yield the lazily imported submodules that `code` may reach as attributes of the packages among `values`."""
    attribute_names = set(_iter_code_names(code))
    for value in values:
        if is_lazy_import(value):
            package = describe_lazy_import(value).qualified_name
        elif isinstance(value, ModuleType):
            package = value.__name__
        else:
            continue
        prefix = f"{package}."
        for name in sorted({*getattr(sys, "lazy_modules", ()), *(sys.modules if is_lazy_import(value) else ())}):
            if name.startswith(prefix) and attribute_names.issuperset(name.removeprefix(prefix).split(".")):
                yield name


def _iter_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_names(constant)
