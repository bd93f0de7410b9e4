"""The runtime of `toolrun exec`: `run_code` for a script that has arguments and imports modules from its directory.

A worker can read the script and the `.py` files that it imports, directly or transitively, and no other file beside it.
"""

import ast
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import override

from msgspec.structs import replace

from toolrun_runtimes.base import ExportedCode
from toolrun_runtimes.environments import RequirementSet, prepare_environment
from toolrun_runtimes.inline_code import InlineCodeTool
from toolrun_runtimes.launch import LaunchSpec, SetupOptions
from toolrun_runtimes.source_files.ast_parsing import (
    Import,
    parse_source,
    read_dynamic_import,
    read_import_statement,
)
from toolrun_runtimes.source_files.import_graph import UNSHADOWABLE_MODULE_NAMES, ImportGraph, is_package
from toolrun_runtimes.source_files.listed_packages import find_listed_packages, list_module_paths
from toolrun_runtimes.source_files.scanner import ScanResult
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.load_specs import InlineCodeSpec, ModulesSpec, ScriptContext


class ScriptTool(InlineCodeTool):
    """Runs the source of the script `argv[0]`. It has the name and the stored grants of `InlineCodeTool`.

    A script from stdin (`-`) or from a pipe has no directory, and so no sibling modules. `writable_paths` are the real
    paths of the write grants. A file below one of them stays writable.
    """

    def __init__(self, argv: Sequence[str], writable_paths: Sequence[str]) -> None:
        super().__init__()
        self.key += f" {argv!a}"
        self._context = ScriptContext(tuple(map(os.fsencode, argv)))
        self._file_paths: tuple[str, ...] = ()
        self._writable_paths = writable_paths
        real_path = os.path.realpath(argv[0])
        # A path that is not UTF-8 cannot be made readable.
        if argv[0] not in ("-", "/dev/stdin") and os.path.isfile(real_path) and real_path.isprintable():
            modules = _find_modules(real_path)
            self._context = replace(self._context, path=real_path, modules=modules)
            self._file_paths = tuple(dict.fromkeys([real_path, *modules.get_readable_paths()]))

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        readable_paths = tuple(path for path in self._file_paths if not is_under_any(path, self._writable_paths))
        return _build_launch_spec(self._context, readable_paths, "", options)

    @override
    def export_code(self) -> ExportedCode:
        return ExportedCode(partial(_build_launch_spec, self._context, self._file_paths), self._file_paths)


class _ScriptImportGraph(ImportGraph):
    """Resolves an absolute import in `root` only, which is `sys.path[0]` for `python FILE`."""

    @override
    def _iter_top_level_matches(self, importer_path: str, name: str) -> Iterator[tuple[str, bool]]:
        module_path = None if name in UNSHADOWABLE_MODULE_NAMES else self.find_child_module(self.root, name)
        if module_path and not self._is_library_preferred(module_path, name, is_in_root=True):
            yield module_path, False


def _scan_imports(source: bytes) -> ScanResult:
    """Unlike `scan_source`, this includes the imports under `if __name__ == "__main__"`."""
    imports: list[Import] = []
    for node in ast.walk(parse_source(source)):
        imports += filter(None, (*read_import_statement(node), read_dynamic_import(node)))
    return ScanResult(imports=tuple(dict.fromkeys(imports)))


def _find_modules(script_path: str) -> ModulesSpec:
    """Return the modules that the script imports from its directory."""
    graph = _ScriptImportGraph(os.path.dirname(script_path), _scan_imports)
    imported_paths = graph.get_direct_dependencies(script_path)
    listings = find_listed_packages(graph, graph.compute_import_closure([script_path, *imported_paths]))
    paths = graph.compute_import_closure([*imported_paths, *list_module_paths(listings)])
    names_by_path = {
        path: os.path.relpath(os.path.dirname(path) if is_package(path) else path.removesuffix(".py"), graph.root)
        for path in paths
    }
    names_by_path = {path: name.replace("/", ".") for path, name in names_by_path.items() if name != "."}
    modules = {name: graph.get_module(path) for path, name in names_by_path.items()}
    return ModulesSpec(
        tool_locators={},
        module_paths={name: module.real_path for name, module in modules.items() if module.real_path},
        package_directories={name: os.path.dirname(path) for path, name in names_by_path.items() if is_package(path)},
        package_listings={names_by_path[path]: listing for path, listing in listings.items() if path in names_by_path},
        blocked_modules={
            name: module.error_message
            for name, module in modules.items()
            if module.error_message and not module.real_path
        },
    )


def _build_launch_spec(
    context: ScriptContext, file_paths: tuple[str, ...], root_directory: str, options: SetupOptions
) -> LaunchSpec:
    """`root_directory` contains the copy of the files on a cluster node, and is empty on the caller's machine."""
    if root_directory and context.modules:
        from toolrun_runtimes.source_files.tool_group import relocate_modules

        modules = relocate_modules(context.modules, root_directory)
        context = replace(context, path=root_directory + context.path, modules=modules)
    interpreter, venv = prepare_environment(RequirementSet(), options)
    return LaunchSpec(
        InlineCodeSpec(script=context), tuple(root_directory + path for path in file_paths), interpreter, venv
    )
