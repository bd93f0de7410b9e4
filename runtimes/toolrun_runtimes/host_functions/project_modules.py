"""Collects the project modules that a worker imports, by scanning their source. No module is imported in the host."""

import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from toolrun_runtimes.graphs import find_reachable_nodes
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import INIT_FILE_NAME, Import, SourceParseError, read_source
from toolrun_runtimes.source_files.scanner import scan_source
from toolrun_worker.protocol.load_specs import ModulesSpec


def collect_project_modules(
    imported_modules: Iterable[str], find_module_path: Callable[[str], str | None]
) -> ModulesSpec:
    """Return the project modules among `imported_modules`, their parent packages and their transitive imports.

    `find_module_path` returns the path of a project module, and None for any other module name.
    """
    load_spec = ModulesSpec({}, {}, {})

    def visit_module(name: str) -> Iterator[str]:
        parent_name = name.rpartition(".")[0]
        if not (path := find_module_path(name)):
            return
        yield parent_name
        if os.path.basename(path) == INIT_FILE_NAME:
            load_spec.package_directories[name] = os.path.dirname(path)
        if (real_path := os.path.realpath(path)).endswith(".py") and os.path.isfile(real_path):
            load_spec.module_paths[name] = real_path
            with suppress(SetupFailure, SourceParseError):
                load_spec.module_sources[name] = read_source(real_path)
                scan_result = scan_source(load_spec.module_sources[name])
                for statement in (*scan_result.imports, *scan_result.type_checking_imports):
                    yield from resolve_import_names(
                        statement, name if name in load_spec.package_directories else parent_name
                    )

    find_reachable_nodes(
        (name.rsplit(".", levels_up)[0] for name in imported_modules for levels_up in range(name.count(".") + 1)),
        visit_module,
    )
    return load_spec


def resolve_import_names(statement: Import, package: str | None) -> list[str]:
    """Return the absolute names of the modules that `statement` may import when it appears in `package`."""
    try:
        module_name = importlib.util.resolve_name("." * statement.level + statement.module, package)
    except ImportError:
        return []
    return [module_name, f"{module_name}.{statement.member}"] if statement.member else [module_name]
