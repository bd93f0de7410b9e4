"""Finds tools in Python source files and packages, without running them.

A file that cannot be read or parsed still reserves the tool names that it appears to define. Looking up such a name
raises `SetupError`, so that a typo in a local tool does not silently select a different tool from a later source.

Function-level imports reduce start-up time: the scanner is needed only if there is a source file.
"""

# A command needs no tool.
__lazy_modules__ = [
    "toolrun_runtimes.packages",
    "toolrun_runtimes.packages.layout",
    "toolrun_runtimes.source_files.ast_parsing",
]

import errno
import os
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from os.path import basename, dirname, isdir, lexists, realpath
from typing import TYPE_CHECKING, override

from toolrun.discovery.sources import BaseSource, SourceLookupError
from toolrun.errors import SetupError
from toolrun_runtimes.base import ToolDefinition
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import is_package, is_url, load_package_tool
from toolrun_runtimes.packages.layout import FUNCTION_FILE_NAME, SPEC_FILE_NAME
from toolrun_runtimes.source_files.ast_parsing import INIT_FILE_NAME, read_source
from toolrun_worker.paths import is_under_any

if TYPE_CHECKING:
    from toolrun_runtimes.source_files.scanner import ScanCache
    from toolrun_runtimes.source_files.tool import SourceFileSet, SourceFileTool

_RESOURCE_EXHAUSTION_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

# Heuristics that extract tool names from a Python file or a `spec.json` that does not parse.
_SOURCE_NAME_PATTERNS = (
    rb"(?:\bdef|\bclass)[ \t]+([\w\x80-\xff]+)",
    rb"(?m)^([\w\x80-\xff]+) ?= ?(?:lambda\b|[\w.]+\()",
    rb"""(?:name(?:_override)?(?:: str)? ?= ?|tool\()["']([^"'\n]{1,200})""",
)
_SPEC_NAME_PATTERNS = (rb"""tool_id["']?\s{0,9}:\s{0,9}["']([^"'\n]{1,200})""",)


class FileSource(BaseSource):
    """Provides the tools in a list of files, directories and packages.

    Args:
        name: The name of this source.
        label: The `ToolDefinition.source` of its tools, such as "local".
        paths: Absolute paths or URLs.
        root: The project root.
        is_explicit: Whether the caller specified `paths`. Only explicit paths may be outside `root`.
    """

    is_exposed_by_default = True

    def __init__(self, name: str, label: str, paths: list[str], root: str, *, is_explicit: bool) -> None:
        self.name = name
        self.label = label
        self.paths = paths
        self.root = root
        self.is_explicit = is_explicit

    @override
    def find_tool(self, name: str) -> ToolDefinition | None:
        listing = self._listing
        if name in listing.tools:
            return listing.tools[name]
        if listing.path_errors or listing.has_resource_exhaustion_error:
            # A failed download, a full disk or a lack of file descriptors can be transient: retry on the next lookup.
            self.invalidate_cache(None)
        if name in listing.errors_by_tool_name:
            raise SetupError(listing.errors_by_tool_name[name], tool=name)
        if listing.path_errors:
            raise (SetupError if self.is_explicit else SourceLookupError)("\n".join(listing.path_errors), tool=name)
        return None

    @override
    def list_definitions(self) -> list[ToolDefinition]:
        return list(dict.fromkeys(self._listing.tools.values()))

    @override
    def list_problems(self) -> list[str]:
        return self._listing.problems

    @override
    def list_read_errors(self) -> list[str]:
        return list(self._listing.read_errors)

    @override
    def is_blocking_fallback(self) -> bool:
        return self.is_explicit and bool(self._listing.path_errors)

    @override
    def list_names(self) -> Collection[str]:
        return self._listing.names

    @override
    def invalidate_cache(self, name: str | None) -> None:
        vars(self).pop("_listing", None)

    @cached_property
    def _listing(self) -> _FileListing:
        return _FileListing(self)


class _FileListing:
    """The result of reading the paths of a `FileSource` once.

    Attributes:
        tools: The usable tools, by tool name and also by Python attribute name where that differs.
        errors_by_tool_name: The error for each name that appears to be defined but cannot be used.
        names: The keys of `tools` and `errors_by_tool_name`.
        problems: A message for each file or tool that was skipped.
        read_errors: An ordered set of the `problems` that may hide a tool whose name could not be guessed.
        path_errors: An error for each of the source's paths that failed entirely, so that its tools are unknown.
    """

    def __init__(self, source: FileSource) -> None:
        self.tools: dict[str, ToolDefinition] = {}
        self.errors_by_tool_name: dict[str, str] = {}
        self.problems: list[str] = []
        self.read_errors: dict[str, None] = {}
        self._errnos: set[int | None] = set()
        self.path_errors: list[str] = []
        self._source = source
        self._file_sets_by_root: dict[str, SourceFileSet] = {}
        self._file_tools: list[SourceFileTool] = []
        # Each tool with its location for error messages. The key deduplicates a tool that is reached more than once.
        self._tools_by_identity: dict[object, tuple[ToolDefinition, str]] = {}
        for path in source.paths:
            if is_url(path) or lexists(path):
                self._read_top_level_path(path)
            elif source.is_explicit:
                self._record_read_error(f"{path} does not exist: check the tools path")
        if self._file_sets_by_root:
            self._scan_cache.save_results()
        self._build_name_index()
        self.names = self.tools.keys() | self.errors_by_tool_name.keys()

    @property
    def has_resource_exhaustion_error(self) -> bool:
        """Whether a read failed for lack of file descriptors or memory."""
        return not self._errnos.isdisjoint(_RESOURCE_EXHAUSTION_ERRNOS)

    @cached_property
    def _scan_cache(self) -> ScanCache:
        from toolrun_runtimes.source_files.scanner import ScanCache

        return ScanCache(self._source.paths)

    def _record_read_error(self, message: str, tool_names: Iterable[str] = ()) -> None:
        if message not in self.read_errors:
            self.problems.append(message)
            self.read_errors[message] = None
        for name in tool_names:
            self.errors_by_tool_name.setdefault(name, message)

    def _read_top_level_path(self, path: str) -> None:
        """Read one of the source's paths: a file, a package, or a directory of them."""
        root = _select_root(path, self._source.root) if self._source.is_explicit else self._source.root
        try:
            initial_counts = len(self._file_tools), len(self.problems)
            if self._read_file_or_package(path, root):
                if (
                    self._source.is_explicit
                    and path.endswith(".py")
                    and initial_counts == (len(self._file_tools), len(self.problems))
                ):
                    hint = ": to run a package, pass its directory" if basename(path) == FUNCTION_FILE_NAME else ""
                    self.problems.append(f"{path} has no tools{hint}")
                return
            if not isdir(path) and not self._source.is_explicit:
                return
            if not isdir(path):
                raise SetupFailure(f"{path} is not a .py file, a directory or a package archive")
            directory = realpath(path)
            entry_names = sorted(os.listdir(directory))
        except (SetupFailure, OSError) as error:
            self._errnos.add(error.errno)
            self._record_read_error(str(error), [basename(path)])
            self.path_errors.append(str(error))
            return
        for name in entry_names:
            if name == INIT_FILE_NAME or not name.startswith(("_", ".")):
                self._read_directory_entry(f"{directory}/{name}", root)

    def _read_directory_entry(self, path: str, root: str) -> None:
        try:
            # An archive is extracted only if it is a top-level path.
            if path.endswith(".py") or isdir(path):
                self._read_file_or_package(path, root)
        except (SetupFailure, OSError) as error:
            tool_names = [basename(path).removesuffix(".py"), *_guess_package_tool_names(path, root)]
            self._errnos.add(error.errno)
            self._record_read_error(str(error), tool_names)

    def _read_file_or_package(self, path: str, root: str) -> bool:
        """Collect the tools at `path`. Return False if it is neither a Python file nor a package."""
        if path.endswith(".py") and not isdir(path) and not is_url(path):
            self._read_source_file(path, root)
            return True
        if not is_url(path) and not is_under_any(realpath(path), [root]):
            raise SetupFailure(f"{path} resolves outside the project root {root}: to use it, pass it to `--tools`")
        if not is_package(path):
            return False
        package = load_package_tool(path, self._source.label)
        self._tools_by_identity.setdefault(package.location, (package, package.location))
        return True

    def _read_source_file(self, path: str, root: str) -> None:
        from toolrun_runtimes.source_files.tool import SourceFileSet

        file_set = self._file_sets_by_root.get(root) or self._file_sets_by_root.setdefault(
            root, SourceFileSet(root, self._scan_cache.get_or_scan)
        )
        module = file_set.import_graph.get_module(path)
        self._errnos.add(module.errno)
        if module.error_message and (guessed_names := _guess_source_tool_names(module.source)):
            self._record_read_error(module.error_message, [*guessed_names, basename(path).removesuffix(".py")])
            return
        for name, reason in module.scan_result.skipped_tools:
            self.problems.append(f"{path}, {reason}")
            self.errors_by_tool_name.setdefault(name, self.problems[-1])
        for name, imported_module in file_set.find_broken_reexports(path):
            tool_names = _guess_source_tool_names(imported_module.source) if name == "*" else [name]
            self._errnos.add(imported_module.errno)
            self._record_read_error(str(imported_module.error_message), tool_names)
        for tool in file_set.find_tools(path, self._source.label):
            if not (tool.is_reexport and tool.identity in self._tools_by_identity):
                self._file_tools.append(tool)
                self._tools_by_identity[tool.identity] = (tool, f"{path}, line {tool.candidate.line}")

    def _build_name_index(self) -> None:
        """Fill `tools`. A duplicate tool name is an error, and an ambiguous attribute name is omitted."""
        definitions_by_name: dict[str, list[tuple[ToolDefinition, str]]] = {}
        for tool, location in self._tools_by_identity.values():
            tool.is_from_cwd = not self._source.is_explicit
            definitions_by_name.setdefault(tool.name, []).append((tool, location))
        for name, definitions in definitions_by_name.items():
            if len(definitions) == 1:
                self.tools[name] = definitions[0][0]
            else:
                locations = " and in ".join(location for _, location in definitions[:5])
                message = f"{name!r} is defined more than once, in {locations}: rename all but one"
                self.errors_by_tool_name[name] = message
                self.problems.append(message)
        tools_by_attribute: dict[str, list[SourceFileTool]] = {}
        for tool in self._file_tools:
            if self.tools.get(tool.name) is tool:
                tool.mark_exposed()
                for attribute in tool.attribute_names:
                    tools_by_attribute.setdefault(attribute, []).append(tool)
        self.tools |= {
            attribute: tools[0]
            for attribute, tools in tools_by_attribute.items()
            if len(tools) == 1 and attribute not in definitions_by_name
        }


def _select_root(path: str, project_root: str) -> str:
    """Return the root for an explicit `path`.

    For a path outside `project_root`, that is its directory, or the parent of its top-level Python package.
    """
    if is_url(path) or is_under_any(path, [project_root]):
        return project_root
    directory = path if isdir(path) else dirname(path)
    while lexists(f"{directory}/{INIT_FILE_NAME}") and directory != "/":
        directory = dirname(directory)
    return directory


def _guess_source_tool_names(source_code: bytes) -> list[str]:
    return _find_names(_SOURCE_NAME_PATTERNS, source_code)


def _guess_package_tool_names(package_directory: str, root: str) -> list[str]:
    spec_path = realpath(f"{package_directory}/{SPEC_FILE_NAME}")
    try:
        return _find_names(_SPEC_NAME_PATTERNS, read_source(spec_path)) if is_under_any(spec_path, [root]) else []
    except SetupFailure:
        return []


def _find_names(patterns: tuple[bytes, ...], content: bytes) -> list[str]:
    # Removing NUL bytes and the byte order mark lets the patterns match ASCII names in a UTF-16 file.
    content = content.replace(b"\0", b"").removeprefix(b"\xff\xfe").removeprefix(b"\xfe\xff")
    return [name.decode(errors="replace") for pattern in patterns for name in re.findall(pattern, content)]


def list_tool_directories(top_directory: str) -> list[str]:
    """Return `top_directory` and its descendants, except packages and those whose names start with `_` or `.`."""
    directories = []
    for directory, subdirectories, _ in os.walk(top_directory):
        subdirectories[:] = [
            name for name in subdirectories if not name.startswith(("_", ".")) and not is_package(f"{directory}/{name}")
        ]
        directories.append(directory)
    return directories or [top_directory]
