"""Decides whether a tool needs a package, from the names of the modules that it imports. No code runs."""

import ast
import re
from collections.abc import Mapping, Sequence

from toolrun_runtimes.formatting import log_warning_once
from toolrun_worker.frameworks.distributions import find_known_requirement

# Maps each top-level module from outside the project to the source code of the project modules that import it.
type LibraryImporters = Mapping[str, Sequence[bytes]]

_MAX_LISTED_NAMES = 10
_MAX_LISTED_REASONS = 3


def is_package_required(package_name: str, library_importers: LibraryImporters | None) -> bool:
    """Return whether the tool cannot run without a module of `package_name`, or its imports are unknown (None)."""
    if library_importers is None:
        return True
    return any(
        _has_required_import(source, module_name)
        for module_name, sources in library_importers.items()
        if package_name in list_package_names(module_name)
        for source in sources
    )


def list_package_names(module_name: str) -> set[str]:
    """Return the packages that may provide a module: the one that has its name, and the one in a fixed table."""
    return set(map(extract_package_name, (module_name, find_known_requirement(module_name) or module_name)))


def has_unmatched_import(package_names: set[str], library_importers: LibraryImporters) -> bool:
    """Return whether the tool needs a module that neither a fixed table nor one of `package_names` accounts for."""
    return any(
        _has_required_import(source, module_name)
        for module_name, sources in library_importers.items()
        if not find_known_requirement(module_name) and extract_package_name(module_name) not in package_names
        for source in sources
    )


def extract_package_name(text: str) -> str:
    """Return the normalized name at the start of `text`, which need not be a valid requirement. It may be empty."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text.strip(), maxsplit=1)[0]).lower()


def warn_about_omissions(reasons: Sequence[tuple[str, str]]) -> None:
    """Log one warning for the omitted requirements, if any. `reasons` has the label and the error of each."""
    if labels := list(dict.fromkeys(label for label, _ in reasons)):
        summary = ", ".join(labels[:_MAX_LISTED_NAMES])
        summary += f" and {len(labels) - _MAX_LISTED_NAMES} more" if labels[_MAX_LISTED_NAMES:] else ""
        errors = "\n".join(error for _, error in reasons[:_MAX_LISTED_REASONS])
        log_warning_once(f"Skipping {summary}, which the tool does not seem to need. {errors}")


def _has_required_import(source: bytes, module_name: str) -> bool:
    """Return whether `source` imports `module_name`, other than in a `try` block or only when run as a script."""
    try:
        pending_nodes: list[ast.AST] = [ast.parse(source)]
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return True
    while pending_nodes:
        match node := pending_nodes.pop():
            case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
                pending_nodes += node.orelse
            case ast.Try(handlers=[_, *_]):
                pending_nodes += node.finalbody
            case ast.Import() if any(alias.name.partition(".")[0] == module_name for alias in node.names):
                return True
            case ast.ImportFrom(module=str(name), level=0) if name.partition(".")[0] == module_name:
                return True
            case _:
                pending_nodes += ast.iter_child_nodes(node)
    return False
