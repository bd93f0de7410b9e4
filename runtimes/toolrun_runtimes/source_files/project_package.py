"""Finds what a project's modules need besides each other."""

import sys
from collections.abc import Iterable

from toolrun_runtimes.source_files.import_graph import ImportGraph
from toolrun_worker.frameworks import find_framework_adapter, open_webui


def find_library_importers(import_graph: ImportGraph, module_paths: Iterable[str]) -> dict[str, list[bytes]]:
    """Map each third-party top-level module that `module_paths` import to the source code of its importers."""
    importers: dict[str, list[bytes]] = {}
    for path in module_paths:
        names = {
            statement.module.partition(".")[0]
            for statement, resolved in import_graph.resolve_imports(path).items()
            if resolved is None and not statement.level
        }
        for name in sorted(names - sys.stdlib_module_names):
            importers.setdefault(name, []).append(import_graph.get_module(path).source)
    return importers


def find_framework_requirements(import_graph: ImportGraph, module_paths: Iterable[str]) -> dict[str, str]:
    """Map each module that `module_paths` import to its requirement, if one of their frameworks lists it."""
    dotted_names, adapters = set(), []
    for path in module_paths:
        dotted_names |= {
            f"{statement.module}.{statement.member or ''}"
            for statement, resolved in import_graph.resolve_imports(path).items()
            if resolved is None
            and not statement.level
            and statement.module.partition(".")[0] not in sys.stdlib_module_names
        }
        tools = import_graph.get_module(path).scan_result.tools
        if any(tool.method and tool.attribute == open_webui.TOOLKIT_CLASS_NAME for tool in tools):
            adapters.append(open_webui.ADAPTER)
    if not dotted_names:
        return {}
    # A tool that imports only the standard library does not need this module.
    from toolrun_worker.frameworks.distributions import find_table_entry

    adapters += filter(None, map(find_framework_adapter, dotted_names))
    table = {module: text for adapter in adapters for module, text in adapter.distributions_by_module.items()}
    return dict(sorted(filter(None, (find_table_entry(table, dotted_name) for dotted_name in dotted_names))))
