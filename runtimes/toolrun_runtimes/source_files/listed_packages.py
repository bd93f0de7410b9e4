"""Finds the project packages whose modules a tool lists, as plugin discovery does, and adds those modules to its code.

The detection is textual. A false positive only lets the worker read more `.py` files of a package, which an `import`
statement could request too. No other file is named to the worker.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import INIT_FILE_NAME
from toolrun_runtimes.source_files.import_graph import ImportGraph, assign_module_names, is_package
from toolrun_worker.protocol.load_specs import PackageListing

MAX_LISTED_MODULES = 2000

_PKGUTIL_FUNCTION_NAMES = (b"iter_modules", b"walk_packages")
_LISTING_FUNCTION_NAMES = (*_PKGUTIL_FUNCTION_NAMES, b"listdir", b"scandir", b"iterdir", b"glob(", b".walk(")
_LOCATION_NAMES = (b"__file__", b"__path__", b"files(")


def find_listed_packages(import_graph: ImportGraph, module_paths: list[str]) -> dict[str, PackageListing]:
    """Map the path of each package that `module_paths` list, directly or through listed modules, to its listing.

    Return an empty dict if the packages have more than `MAX_LISTED_MODULES` entries, or an ambiguous import.
    """
    listings: dict[str, PackageListing] = {}
    entry_count = 0
    pending_paths, visited_paths = list(module_paths), set(module_paths)
    while pending_paths:
        for package_path, listing in _iter_listings(import_graph, pending_paths.pop(), listings):
            listings[package_path] = listing
            entry_count += len(listing.entry_names)
            if entry_count > MAX_LISTED_MODULES:
                return {}
            new_paths = set(import_graph.compute_import_closure(list_module_paths({package_path: listing})))
            pending_paths += sorted(new_paths - visited_paths)
            visited_paths |= new_paths
    if listings:
        try:
            assign_module_names(import_graph, sorted(visited_paths))
        except SetupFailure:
            return {}
    return listings


def list_module_paths(listings: dict[str, PackageListing]) -> list[str]:
    """Return the path of each module and subpackage in `listings`, including each package's own `__init__.py`."""
    return [
        os.path.join(os.path.dirname(package_path), name if name.endswith(".py") else f"{name}/{INIT_FILE_NAME}")
        for package_path, listing in listings.items()
        for name in listing.entry_names
    ]


def _iter_listings(
    import_graph: ImportGraph, module_path: str, known_listings: dict[str, PackageListing]
) -> Iterator[tuple[str, PackageListing]]:
    """Yield the packages, other than `known_listings`, that the module at `module_path` may list."""
    source = import_graph.get_module(module_path).source
    if not any(name in source for name in _LOCATION_NAMES) or not any(
        name in source for name in _LISTING_FUNCTION_NAMES
    ):
        return
    lists_modules = any(name in source for name in (*_PKGUTIL_FUNCTION_NAMES, b".py'", b'.py"'))
    pending_paths = list(_iter_candidate_packages(import_graph, module_path, source))
    while pending_paths:
        package_path = pending_paths.pop()
        if package_path in known_listings or not import_graph.get_module(package_path).real_path:
            continue
        with suppress(OSError):
            listing = _read_listing(os.path.dirname(package_path))
            # A module that lists data files needs a grant, so its listing must fail.
            if lists_modules or listing.is_complete:
                yield package_path, listing
                pending_paths += filter(is_package, list_module_paths({package_path: listing}))


def _iter_candidate_packages(import_graph: ImportGraph, module_path: str, source: bytes) -> Iterator[str]:
    """Yield the module's own package, the subpackages that it names in a string, and those whose location it reads."""
    directory = os.path.dirname(module_path)
    yield f"{directory}/{INIT_FILE_NAME}"
    for name in dict.fromkeys(re.findall(rb"""["'](\w{1,100})/?["']""", source)):
        if os.path.isfile(package_path := f"{directory}/{name.decode()}/{INIT_FILE_NAME}"):
            yield import_graph.find_child_module(directory, name.decode()) or package_path
    for resolved in import_graph.resolve_imports(module_path).values():
        if resolved and is_package(package_path := resolved.module_paths[-1]):
            statement = resolved.statement
            name = re.escape((statement.alias or statement.module).encode())
            if re.search(rb"\b%b\.__(path|file)__|files\(.?%b\b" % (name, name), source):
                yield package_path


def _read_listing(directory: str) -> PackageListing:
    entry_names, is_complete = [], True
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                is_module = entry.name.isidentifier() and os.path.isfile(f"{entry.path}/{INIT_FILE_NAME}")
            else:
                is_module = re.fullmatch(r"[\w-]+\.py", entry.name) is not None and entry.is_file()
            if is_module:
                entry_names.append(entry.name)
            elif entry.name not in ("__pycache__", "py.typed"):
                is_complete = False
    return PackageListing(tuple(sorted(entry_names)), is_complete)
