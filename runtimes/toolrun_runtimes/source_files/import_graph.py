"""Resolves imports to the Python files under a project root, and assigns each file its module name in a worker.

A module is identified by the path of its file, in a directory whose symlinks are resolved. A package is identified by
the path of its `__init__.py`, even if it is a namespace package and has none. No file outside the root is opened.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from os.path import basename, dirname

from msgspec import Struct

from toolrun_runtimes.graphs import find_reachable_nodes
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import INIT_FILE_NAME, Import, SourceParseError, read_source
from toolrun_runtimes.source_files.scanner import ScanResult, scan_source
from toolrun_worker.paths import is_under_any

# Python has these modules before it searches `sys.path`, so a project file cannot shadow them.
UNSHADOWABLE_MODULE_NAMES = frozenset(
    (*sys.builtin_module_names, "abc", "codecs", "encodings", "io", "os", "site", "stat")
)


class SourceModule(Struct, frozen=True):
    """The content and scan result of one project module."""

    # None for a namespace package, and for a file that is rejected or unreadable.
    real_path: str | None = None
    source: bytes = b""
    scan_result: ScanResult = ScanResult()
    # Why the file could not be read or parsed.
    error_message: str | None = None
    # Set if a system call failed.
    errno: int | None = None


class ResolvedImport(Struct, frozen=True):
    """An import that resolves to project modules."""

    statement: Import
    # The modules that `from a.b import c` executes: `a`, `a.b`, and `a.b.c` if that is a module.
    # For a relative import, the first is the package that the leading dots refer to.
    module_paths: tuple[str, ...]
    # True if Python itself would not search that directory. An installed library of that name takes precedence.
    is_fallback: bool = False

    @property
    def target_path(self) -> str | None:
        """The path of the module `statement.module`, or None if only its parent packages exist."""
        part_count = len([*filter(None, self.statement.module.split("."))]) + bool(self.statement.level)
        return self.module_paths[part_count - 1] if part_count <= len(self.module_paths) else None


class ModuleNames(Struct):
    """The dotted names of the modules that a worker loads. A file is one module, even if imported by several names."""

    # The canonical name of each module, including the namespace packages that contain the modules.
    names_by_path: dict[str, str]
    # Maps each other name by which a module is imported to its canonical name.
    aliases: dict[str, str]
    # The top-level names for which an installed library takes precedence.
    fallback_names: set[str]
    imports_third_party: bool


class ImportGraph:
    """The modules under `root` and their imports. Caches every read, so replace it when files may have changed."""

    def __init__(
        self, root: str, scanner: Callable[[bytes], ScanResult] = scan_source, *, follows_type_checking: bool = False
    ) -> None:
        self.root = root
        self._follows_type_checking = follows_type_checking
        self._scanner = scanner
        self._modules: dict[str, SourceModule] = {}
        self._resolved_imports: dict[str, dict[Import, ResolvedImport | None]] = {}
        self._child_paths: dict[tuple[str, str], str | None] = {}

    @cached_property
    def type_checking_view(self) -> ImportGraph:
        """A graph that shares this one's file caches, and also follows the imports under `TYPE_CHECKING`."""
        view = ImportGraph(self.root, self._scanner, follows_type_checking=True)
        view._modules, view._child_paths = self._modules, self._child_paths
        return view

    def get_module(self, path: str) -> SourceModule:
        """Return the module at `path`. A read or parse error is stored in its `error_message`."""
        if path not in self._modules:
            self._modules[path] = self._read_module(path)
        return self._modules[path]

    def resolve_imports(self, path: str) -> dict[Import, ResolvedImport | None]:
        """Map each import of the module at `path` to project modules, or to None if it imports a library."""
        if path not in self._resolved_imports:
            scan_result = self.get_module(path).scan_result
            imports = (
                *scan_result.imports,
                *(scan_result.type_checking_imports if self._follows_type_checking else ()),
            )
            self._resolved_imports[path] = {statement: self._resolve_import(path, statement) for statement in imports}
        return self._resolved_imports[path]

    def get_direct_dependencies(self, path: str) -> list[str]:
        """Return the parent packages of the module at `path`, and the project modules that it imports."""
        packages = [f"{directory}/{INIT_FILE_NAME}" for directory in self.list_ancestor_directories(path)[:-1]]
        imported_paths = [
            module_path
            for resolved in self.resolve_imports(path).values()
            if resolved
            for module_path in resolved.module_paths
        ]
        return [*filter(os.path.lexists, packages), *imported_paths]

    def compute_import_closure(self, paths: Iterable[str]) -> list[str]:
        """Return `paths` and all the project modules that they import, directly or transitively."""
        return find_reachable_nodes(paths, self.get_direct_dependencies)

    def list_ancestor_directories(self, path: str) -> list[str]:
        """Return the directories from the parent of `path` up to and including the root."""
        directories = [dirname(path)]
        while len(directories[-1]) > len(self.root):
            directories.append(dirname(directories[-1]))
        return directories

    def find_child_module(self, directory: str, name: str) -> str | None:
        """Find the module `name` in `directory`, in Python's order: regular package, file, namespace package."""
        if (directory, name) not in self._child_paths:
            self._child_paths[directory, name] = self._find_child_on_disk(directory, name)
        return self._child_paths[directory, name]

    def _find_child_on_disk(self, directory: str, name: str) -> str | None:
        if not name or "/" in name or not name.isprintable():
            return None
        path = os.path.join(directory, name)
        is_directory = os.path.isdir(path)
        if is_directory and os.path.lexists(f"{path}/{INIT_FILE_NAME}"):
            return self._resolve_package_path(path)
        if os.path.lexists(f"{path}.py"):
            return f"{path}.py"
        return self._resolve_package_path(path) if is_directory else None

    def _resolve_package_path(self, directory: str) -> str:
        # A symlink to a directory outside the root is left unresolved. `_read_module` rejects the files under it.
        real_directory = os.path.realpath(directory)
        return f"{real_directory if is_under_any(real_directory, [self.root]) else directory}/{INIT_FILE_NAME}"

    def _read_module(self, path: str) -> SourceModule:
        if is_package(path) and not os.path.lexists(path):
            return SourceModule()
        real_path = os.path.realpath(path)
        if not is_under_any(real_path, [self.root]):
            return SourceModule(
                error_message=f"{path} resolves outside the project root {self.root}: copy the file into the project"
            )
        if real_path != path and not real_path.endswith(".py"):
            return SourceModule(error_message=f"{path} is a symlink to {real_path}, which is not a .py file")
        try:
            source = read_source(real_path)
        except SetupFailure as error:
            return SourceModule(error_message=str(error), errno=error.errno)
        try:
            return SourceModule(real_path, source, self._scanner(source))
        except SourceParseError as error:
            return SourceModule(real_path, source, error_message=f"{path}, {error}")

    def _resolve_import(self, importer_path: str, statement: Import) -> ResolvedImport | None:
        parts = statement.module.split(".") if statement.module else []
        if statement.level:
            directories = self.list_ancestor_directories(importer_path)
            if statement.level > len(directories):
                return None
            return ResolvedImport(
                statement,
                self._resolve_submodules(f"{directories[statement.level - 1]}/{INIT_FILE_NAME}", parts, statement),
            )
        for top_level_path, is_fallback in self._iter_top_level_matches(importer_path, parts[0]):
            module_paths = self._resolve_submodules(top_level_path, parts[1:], statement)
            # A file that imports its own name refers to a library.
            is_self_import = (
                len(module_paths) >= len(parts)
                and module_paths[len(parts) - 1] == importer_path
                and not is_package(importer_path)
            )
            # A directory without `__init__.py` is treated as data, unless it contains the imported module.
            if any(map(os.path.lexists, module_paths)) and not is_self_import:
                return ResolvedImport(statement, module_paths, is_fallback)
        return None

    def _resolve_submodules(self, start_path: str, parts: list[str], statement: Import) -> tuple[str, ...]:
        """Return `start_path` and the nested modules that `parts` and `statement.member` name, while they exist."""
        module_paths = [start_path]
        for part in (*parts, statement.member or ""):
            child_path = (
                self.find_child_module(dirname(module_paths[-1]), part) if is_package(module_paths[-1]) else None
            )
            if child_path is None:
                break
            module_paths.append(child_path)
        return tuple(module_paths)

    def _iter_top_level_matches(self, importer_path: str, name: str) -> Iterator[tuple[str, bool]]:
        """Yield (module path, is_fallback) for each module that `import name` may refer to, in order of precedence.

        The importer's ancestor directories are searched nearest first. The fallbacks follow: the ancestors that are
        regular packages, `src/`, and the root itself as a package.
        """
        if name in UNSHADOWABLE_MODULE_NAMES:
            return
        directories = self.list_ancestor_directories(importer_path)
        packages = [directory for directory in directories[:-1] if os.path.lexists(f"{directory}/{INIT_FILE_NAME}")]
        for directory in (*(directory for directory in directories if directory not in packages), *packages):
            module_path = self.find_child_module(directory, name)
            if module_path and not self._is_library_preferred(module_path, name, is_in_root=directory == self.root):
                yield module_path, directory in packages
        if name not in sys.stdlib_module_names:
            if module_path := self.find_child_module(f"{self.root}/src", name):
                yield module_path, True
            if name == basename(self.root):
                yield f"{self.root}/{INIT_FILE_NAME}", True

    def _is_library_preferred(self, module_path: str, name: str, *, is_in_root: bool) -> bool:
        """Return whether `import name` refers to a library, although the project module `module_path` has that name.

        Only a module directly in the root shadows the standard library, so `tools/calendar.py` does not. A file that
        imports its own name wraps a library, and does not shadow it either.
        """
        if name in sys.stdlib_module_names and not (is_in_root and os.path.lexists(module_path)):
            return True
        imports = () if is_package(module_path) else self.get_module(module_path).scan_result.imports
        return any(statement.module.partition(".")[0] == name and not statement.level for statement in imports)


def is_package(module_path: str) -> bool:
    """Return whether `module_path` identifies a regular or namespace package."""
    return basename(module_path) == INIT_FILE_NAME


def assign_module_names(import_graph: ImportGraph, module_paths: list[str]) -> ModuleNames:
    """Assign a unique dotted name to each of `module_paths`. Raise `SetupFailure` if an import name is ambiguous."""
    paths_by_import_name: dict[str, str] = {}
    library_names: set[str] = set()
    fallback_names: set[str] = set()
    package_directories = {dirname(path) for path in module_paths if is_package(path) and os.path.lexists(path)}
    for module_path in module_paths:
        for statement, resolved in import_graph.resolve_imports(module_path).items():
            parts = [*statement.module.split("."), statement.member or ""]
            if statement.level:
                package_directories.update([dirname(resolved.module_paths[0])] if resolved else [])
            elif resolved is None:
                library_names.add(parts[0])
            else:
                fallback_names.update(parts[:1] if resolved.is_fallback else [])
                for part_count, target_path in enumerate(resolved.module_paths, 1):
                    _record_import_name(paths_by_import_name, ".".join(parts[:part_count]), target_path)
    if f"{import_graph.root}/{INIT_FILE_NAME}" in module_paths:
        package_directories.add(import_graph.root)

    names_by_path: dict[str, str] = {}
    paths_by_name = {name: path for name, path in paths_by_import_name.items() if name not in fallback_names}
    reserved_names = library_names | fallback_names | sys.stdlib_module_names
    for module_path in module_paths:
        name = ""
        for path in _list_package_chain(import_graph, module_path, package_directories):
            if path not in names_by_path:
                stem = basename(dirname(path)) if is_package(path) else basename(path).removesuffix(".py")
                name = f"{name}.{stem.replace('.', '_')}".lstrip(".")
                # Append underscores until the name collides with neither a library nor another project module.
                while paths_by_name.get(name, None if name in reserved_names else path) != path:
                    name += "_"
                names_by_path[path], paths_by_name[name] = name, path
            name = names_by_path[path]
    aliases = {name: names_by_path[path] for name, path in paths_by_import_name.items() if name != names_by_path[path]}
    return ModuleNames(
        names_by_path, aliases, fallback_names, bool((library_names | fallback_names) - sys.stdlib_module_names)
    )


def _record_import_name(paths_by_import_name: dict[str, str], name: str, module_path: str) -> None:
    if paths_by_import_name.setdefault(name, module_path) != module_path:
        raise SetupFailure(
            f"`import {name}` resolves to both {paths_by_import_name[name]} and {module_path}: rename one of them"
        )


def _list_package_chain(import_graph: ImportGraph, module_path: str, package_directories: set[str]) -> list[str]:
    """Return the parent packages of `module_path`, outermost first, followed by `module_path`.

    The chain starts at the outermost ancestor in `package_directories`, or else directly below the root.
    """
    directories = import_graph.list_ancestor_directories(module_path)[::-1]
    start_index = next((index for index, directory in enumerate(directories) if directory in package_directories), 1)
    return list(
        dict.fromkeys([*(f"{directory}/{INIT_FILE_NAME}" for directory in directories[start_index:]), module_path])
    )
