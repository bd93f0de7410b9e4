"""Derives the `.dist-info` files of a tool's own project from pyproject.toml or setup.cfg, without building it.

The project's code is imported in place, so no installer writes them. They omit requirements on URLs, which may contain
credentials.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from toolrun_runtimes.environments.requirement_parser import cache_parse_result
from toolrun_runtimes.environments.requirements import UNKNOWN_VERSION
from toolrun_runtimes.file_io import parse_toml, read_project_text, resolve_project_file
from toolrun_runtimes.launch import SetupFailure

_MANIFEST_NAMES = ("pyproject.toml", "setup.cfg")
_VERSION_ASSIGNMENT_PATTERN = (
    r"""(?im)^(?:__version__|version)\b[^\n"'#]{0,40}=\s*["']v?(\d[\w.!+-]{0,100})["']\s*(?:#.*)?$"""
)


class _ProjectTable(Struct, rename="kebab"):
    """The fields to read from `[project]` or `[tool.poetry]`."""

    name: str
    version: str = ""
    description: str = ""
    requires_python: str = ""
    dependencies: list[str] | dict[str, Any] = []
    scripts: dict[str, Any] = {}
    entry_points: dict[str, dict[str, str]] = {}


class _StaticMetadata(Struct):
    # The normalized name, with underscores as in the name of a `.dist-info` directory.
    name: str
    # Empty if it is dynamic.
    version: str
    # The relative paths of the modules that may assign a dynamic version, in order of precedence.
    version_paths: list[str]
    # The lines of METADATA, other than the version.
    header_lines: list[str]
    entry_points: str


def read_project_metadata(
    directories: Iterable[str], root: str, includes_entry_points: bool
) -> dict[str, dict[str, str]]:
    """Map the name of a `.dist-info` directory to its files, for the nearest project of each of `directories`.

    A tool need not depend on its pyproject.toml, so an invalid one is ignored. The entry points are included only if
    `includes_entry_points` is true, because a library that loads its plugins would fail to import their modules.
    """
    project_directories = {_find_nearest_project(Path(directory), root) for directory in directories}
    distributions = {}
    for directory in sorted(filter(None, project_directories)):
        with suppress(SetupFailure):
            texts = (_read_manifest(directory / name, Path(root)) for name in _MANIFEST_NAMES)
            if metadata := _parse_static_metadata(*texts):
                version = metadata.version or _find_version(metadata.version_paths, directory, Path(root))
                distributions[f"{metadata.name}-{version.replace('-', '_')}.dist-info"] = {
                    "METADATA": "\n".join([*metadata.header_lines, f"Version: {version}", ""]),
                    "entry_points.txt": metadata.entry_points if includes_entry_points else "",
                }
    return distributions


def _find_nearest_project(directory: Path, root: str) -> Path | None:
    parents = (parent for parent in (directory, *directory.parents) if parent.is_relative_to(root))
    return next((parent for parent in parents if any(os.path.lexists(parent / name) for name in _MANIFEST_NAMES)), None)


def _read_manifest(path: Path, root: Path) -> str:
    """Return the text of `path`, or an empty string if it is missing or cannot be read."""
    with suppress(SetupFailure):
        if os.path.lexists(path):
            return read_project_text(resolve_project_file(path, root, (path.suffix,)))
    return ""


def _parse_setup_config(text: str) -> dict[str, str]:
    """Return the name, version and description in the `[metadata]` section of a setup.cfg."""
    import configparser

    parser = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error):
        parser.read_string(text)
        return {key: value for key, value in parser.items("metadata") if key in ("name", "version", "description")}
    return {}


@cache_parse_result
def _parse_static_metadata(pyproject_text: str, setup_config_text: str) -> _StaticMetadata | None:
    from toolrun_runtimes.environments.manifests import get_nested_value

    document = parse_toml(pyproject_text, Path("pyproject.toml"))
    poetry_table = get_nested_value(document, "tool", "poetry")
    setup_table = _parse_setup_config(setup_config_text)
    try:
        project = convert({**setup_table, **(poetry_table or {}), **document.get("project", {})}, _ProjectTable)
    except TypeError, ValueError:
        return None
    if not re.fullmatch(r"[\w.-]{1,100}", project.name, re.ASCII):
        return None
    name = re.sub(r"[-_.]+", "_", project.name).lower()
    dependencies = project.dependencies if isinstance(project.dependencies, list) else []
    headers = [("Metadata-Version", "2.1"), ("Name", project.name), ("Summary", project.description)]
    headers += [("Requires-Python", project.requires_python)]
    headers += [("Requires-Dist", dependency) for dependency in dependencies if "@" not in dependency]
    version_paths = [
        get_nested_value(document, "tool", "hatch", "version", "path"),
        get_nested_value(document, "tool", "pdm", "version", "path"),
        get_nested_value(document, "tool", "hatch", "build", "hooks", "vcs", "version-file"),
        get_nested_value(document, "tool", "setuptools_scm", "version_file"),
        get_nested_value(document, "tool", "setuptools_scm", "write_to"),
    ]
    attribute = get_nested_value(document, "tool", "setuptools", "dynamic", "version", "attr")
    attribute = attribute or project.version.partition("attr:")[2].strip()
    for module_name in filter(None, (str(attribute or "").rpartition(".")[0], name)):
        stem = module_name.replace(".", "/")
        version_paths += [f"{parent}{stem}{suffix}" for parent in ("", "src/") for suffix in (".py", "/__init__.py")]
    return _StaticMetadata(
        name,
        project.version if re.fullmatch(r"[\w.!+-]{1,100}", project.version, re.ASCII) else "",
        [path for path in version_paths if isinstance(path, str) and path.isprintable()],
        [f"{key}: {' '.join(value.split())}" for key, value in headers if value],
        "".join(
            f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items() if isinstance(value, str))
            for group, entries in ({"console_scripts": project.scripts} | project.entry_points).items()
        ),
    )


def _find_version(relative_paths: list[str], directory: Path, root: Path) -> str:
    """Return the first literal that one of the modules assigns to `__version__`, or else `UNKNOWN_VERSION`."""
    for relative_path in relative_paths:
        with suppress(SetupFailure):
            source = read_project_text(resolve_project_file(directory / relative_path, root, (".py",)))
            if match := re.search(_VERSION_ASSIGNMENT_PATTERN, source):
                return match[1]
    return UNKNOWN_VERSION
