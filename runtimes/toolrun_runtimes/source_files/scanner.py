"""Selects the tools of a file from its candidates, and caches the result on disk.

The tools are the marked candidates and the items of the collections that `tool_lists` reads. If no candidate is marked,
`__all__` overrides the variables in those. A file with no markers, tool list or `__all__` exposes its public functions.

A `ScanResult` depends only on the source, the Python version and the code that `_compute_scanner_fingerprint` covers.
"""

import ast
import os
import re
import sys

# This is `hashlib.blake2b`, without the 2 ms that `hashlib` takes to load OpenSSL.
from _blake2 import blake2b
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache

from msgspec import MsgspecError, Struct, msgpack
from msgspec.structs import replace

from toolrun_runtimes.directories import get_cache_directory, write_cache_file
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.ast_parsing import (
    Import,
    find_type_checking_imports,
    get_assignments,
    get_string_literal,
    iter_statements,
    parse_source,
    read_from_import,
)
from toolrun_runtimes.source_files.candidates import (
    CandidateCollector,
    ToolCandidate,
    is_prebuilt_tool_class,
)
from toolrun_runtimes.source_files.skipped_tools import find_skipped_tools, is_opaque_object
from toolrun_runtimes.source_files.tool_lists import Assignments, ToolListReader
from toolrun_runtimes.source_files.toolkits import collect_toolkit_tools
from toolrun_worker import frameworks, loaders
from toolrun_worker.frameworks import find_framework_adapter
from toolrun_worker.frameworks.open_webui import TOOLKIT_CLASS_NAME, parse_docstring_requirements

SCAN_DIRECTORY_NAME = "scans"

# Parsing less source than this takes about as long as writing the cache file.
_MIN_PARSED_BYTES_TO_SAVE = 8 << 10
_DIGEST_BYTES = 16
_INDENTED_DECORATOR_PATTERN = re.compile(rb"@(?<=[ \t\f]@)")
# Matches an indented line that may call a builder or name a tool base class.
_INDENTED_BUILDER_PATTERN = rb"(?im)^[ \t].*(?:tool|function)[\w.]{0,40}[()]"


class Reexport(Struct, frozen=True):
    """A name that the file imports with `from ... import`. It may be a tool in the module that defines it."""

    statement: Import
    line: int
    # Whether `__all__` or a tool list contains the name.
    is_listed: bool


class ScanResult(Struct, frozen=True):
    """The tools and imports of one file."""

    tools: tuple[ToolCandidate, ...] = ()
    imports: tuple[Import, ...] = ()
    # All candidates, by attribute. Another file may re-export one that is not in `tools`.
    candidates: dict[str, ToolCandidate] = {}
    reexports: tuple[Reexport, ...] = ()
    # Whether the file selects its tools with markers, `__all__` or a tool list.
    has_explicit_tools: bool = False
    # A (name, error message) pair for each marked object that is not in `tools`.
    skipped_tools: tuple[tuple[str, str], ...] = ()
    # Whether the file contains nothing but a docstring.
    is_empty: bool = True
    # The requirements in the docstring of an Open WebUI file.
    requirements: tuple[str, ...] = ()
    type_checking_imports: tuple[Import, ...] = ()


class ScanCache:
    """Scan results by source digest, so that a later process does not have to parse an unchanged file.

    Each distinct `paths` argument has one cache file: the scanner fingerprint, followed by the results as msgpack.
    A source that fails to parse is never cached.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self._file_name = _compute_digest(ascii(paths).encode()).hex()
        self._loaded_results: dict[bytes, ScanResult] = {}
        self._used_results: dict[bytes, ScanResult] = {}
        self._parsed_bytes = 0
        with (
            suppress(OSError, MsgspecError, ValueError),
            open(get_cache_directory() / SCAN_DIRECTORY_NAME / self._file_name, "rb") as file,
        ):
            is_owned_by_user = os.fstat(file.fileno()).st_uid == os.geteuid()
            if is_owned_by_user and file.read(_DIGEST_BYTES) == _compute_scanner_fingerprint():
                self._loaded_results = msgpack.decode(file.read(), type=dict[bytes, ScanResult])

    def get_or_scan(self, source: bytes) -> ScanResult:
        """Return the cached result for `source`, or else that of `scan_source`."""
        digest = _compute_digest(source)
        if (scan_result := self._loaded_results.get(digest)) is None:
            scan_result = scan_source(source)
            self._parsed_bytes += len(source)
        self._used_results[digest] = scan_result
        return scan_result

    def save_results(self) -> None:
        """Replace the cache file with the results that `get_or_scan` returned, if it had to parse enough source.

        Errors are ignored, since they only cause a later cache miss. A lone surrogate in a docstring raises one.
        """
        if self._parsed_bytes >= _MIN_PARSED_BYTES_TO_SAVE:
            with suppress(OSError, SetupFailure, UnicodeError):
                write_cache_file(
                    SCAN_DIRECTORY_NAME,
                    self._file_name,
                    _compute_scanner_fingerprint() + msgpack.encode(self._used_results),
                )


@lru_cache(maxsize=4096)
def scan_source(source: bytes) -> ScanResult:
    """Return the tools and imports of `source`, or raise `SourceParseError`."""
    tree = parse_source(source)
    collector = CandidateCollector(tree, source)
    statements = list(iter_statements(tree.body))
    candidates = collector.by_attribute

    assignments = [assignment for node in statements for assignment in get_assignments(node)]
    exported_names = _read_dunder_all(assignments)
    tool_lists = ToolListReader(collector, statements, assignments)
    # Variables whose value is unknown, but may be callable. Each is a tool if a tool list contains it.
    computed_values = {name: value for name, value in assignments if isinstance(value, ast.Call | ast.Attribute)}
    marked_tools = _collect_marked_tools(collector, statements, assignments)
    toolkit_attributes = {tool.attribute for tool in marked_tools if tool.method}
    listed_names = {
        attribute: name
        for attribute, name in tool_lists.names_by_attribute.items()
        if attribute not in toolkit_attributes
        if not (attribute in computed_values and is_opaque_object(collector, computed_values[attribute]))
    }
    marked_tools = [
        tool
        for tool in marked_tools
        if not (tool.name == tool.attribute and tool.name.startswith("_")) or tool.attribute in listed_names
    ]
    selected_names = listed_names if marked_tools or exported_names is None else {name: name for name in exported_names}
    tools = [*marked_tools, *tool_lists.inline_tools]
    for attribute, name in selected_names.items():
        if (candidate := candidates.get(attribute)) and not candidate.is_marked:
            tools.append(replace(candidate, name=name if name != attribute else candidate.name))
        elif not candidate and attribute in listed_names and attribute in computed_values:
            tools.append(ToolCandidate(name, attribute, computed_values[attribute].lineno))
    has_selection = bool(selected_names or tool_lists.inline_tools) or exported_names is not None
    has_explicit_tools = has_selection or any(
        collector.classes_allowing_functions.isdisjoint((tool.attribute, *tool.aliases))
        and not _allows_unmarked_functions(tool)
        for tool in marked_tools
    )
    if has_explicit_tools and not has_selection:
        # An instance of a library's tool class is a tool too, unless the file uses it to implement another one.
        instances = [
            tool for name, tool in candidates.items() if tool.kind == "class" and not tool.is_marked and name[0] != "_"
        ]
        helper_names = _find_referenced_names([tree] if instances else [])
        tools += (tool for tool in instances if tool.attribute not in helper_names)
    elif not has_explicit_tools:
        helper_names = _find_referenced_names(
            [tree]
            if any(map(_allows_unmarked_functions, marked_tools))
            else collector.classes.values()
            if marked_tools
            else []
        )
        tools += (
            tool for name, tool in candidates.items() if not (tool.is_marked or name in helper_names or name[0] == "_")
        )
        # If a tool class declares the same name as a function that wraps it, the class falls back to its class name.
        function_names = {tool.name for tool in tools if not tool.is_marked}
        tools = [replace(tool, name=tool.attribute) if tool.name in function_names else tool for tool in tools]
        tools += _find_unused_prebuilt_tools(tree, statements)
    listed_attributes = {*selected_names, *(exported_names or ())}
    has_nested_markers = bool(
        _INDENTED_DECORATOR_PATTERN.search(source)
        or (collector.marker_detector.adapters and re.search(_INDENTED_BUILDER_PATTERN, source))
    )
    return ScanResult(
        tools=_deduplicate_tools(tools),
        imports=collector.imports,
        candidates=candidates,
        reexports=tuple(
            Reexport(statement, line_number, statement.bound_name in listed_attributes)
            for statement, line_number in _iter_from_imports(statements)
            if statement.bound_name not in candidates
        ),
        has_explicit_tools=has_explicit_tools,
        skipped_tools=find_skipped_tools(collector, statements, tools, has_nested_markers),
        is_empty=all(isinstance(node, ast.Expr) and get_string_literal(node.value) for node in statements),
        requirements=(
            parse_docstring_requirements(ast.get_docstring(tree, clean=False) or "")
            if TOOLKIT_CLASS_NAME in collector.classes
            else ()
        ),
        type_checking_imports=find_type_checking_imports(tree, source),
    )


def _read_dunder_all(assignments: Assignments) -> list[str] | None:
    """Return the names in `__all__`, or None if it is undefined or is not a list or tuple display."""
    values = [value for name, value in assignments if name == "__all__"]
    if not values or not all(isinstance(value, ast.List | ast.Tuple) for value in values):
        return None
    return [name for value in values for name in map(get_string_literal, getattr(value, "elts", ())) if name]


def _collect_marked_tools(
    collector: CandidateCollector, statements: list[ast.AST], assignments: Assignments
) -> list[ToolCandidate]:
    tools = [tool for tool in collector.by_attribute.values() if tool.is_marked]
    tools += (*collector.registered_methods, *collect_toolkit_tools(collector, statements))
    # In a Strands module, a dict declares the tool, and the function of the same name receives a `ToolUse`.
    spec = dict(assignments).get("TOOL_SPEC")
    if isinstance(spec, ast.Dict) and any(statement.module.startswith("strands") for statement in collector.imports):
        name, description = collector.metadata_reader.read_dict_metadata(spec)
        if function := collector.by_attribute.get(name or ""):
            tools.append(replace(function, is_marked=True, description=description, signature_line=None))
    return tools


def _allows_unmarked_functions(tool: ToolCandidate) -> bool:
    """Return whether a builder has marked `tool`, and its framework also takes functions without a builder."""
    adapter = find_framework_adapter(tool.marker_name)
    return adapter is not None and adapter.mixes_functions_and_builders


def _find_referenced_names(roots: Iterable[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _iter_from_imports(statements: list[ast.AST]) -> Iterator[tuple[Import, int]]:
    for node in statements:
        if isinstance(node, ast.ImportFrom):
            yield from ((statement, node.lineno) for statement in read_from_import(node))


def _find_unused_prebuilt_tools(tree: ast.Module, statements: list[ast.AST]) -> list[ToolCandidate]:
    """Return the framework tool classes that the file imports and never references, and so imports to expose them."""
    import_lines = {
        statement.bound_name: line_number
        for statement, line_number in _iter_from_imports(statements)
        if is_prebuilt_tool_class(statement.qualified_name)
    }
    used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if import_lines else set()
    return [
        ToolCandidate(name, name, line_number, kind="class")
        for name, line_number in import_lines.items()
        if name not in used_names
    ]


def _deduplicate_tools(tools: list[ToolCandidate]) -> tuple[ToolCandidate, ...]:
    """Return `tools` in source order. An instance replaces its class, and a tool replaces the function it wraps."""
    replaced_attributes = {alias for tool in tools for alias in tool.aliases}
    unique_tools: dict[tuple[str, int], ToolCandidate] = {}
    for tool in sorted(tools, key=lambda tool: not tool.is_marked):
        if tool.attribute not in replaced_attributes:
            unique_tools.setdefault((tool.name, tool.signature_line or tool.line), tool)
    return tuple(sorted(unique_tools.values(), key=lambda tool: tool.line))


def _compute_digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()


@cache
def _compute_scanner_fingerprint() -> bytes:
    """Return a digest that changes with the Python version and with the scanner's code.

    Every module that affects a `ScanResult` must be directly in one of the directories below: this package, the
    framework adapters, or the loaders (for `new_syntax`).
    """
    directories = (os.path.dirname(__file__), *frameworks.__path__, *loaders.__path__)
    entries = [entry for directory in directories for entry in os.scandir(directory) if entry.is_file()]
    change_times = sorted((entry.path, entry.stat().st_ctime_ns) for entry in entries)
    return _compute_digest(ascii((sys.version, change_times)).encode())
