"""Finds and reads the declaration of a tool's requirements: a PEP 723 script block or a manifest.

A manifest is a requirements.txt or a pyproject.toml. `manifests` is imported only if there is a declaration to parse.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from toolrun_runtimes.environments.requirements import RequirementSet, merge_requirement_sets
from toolrun_runtimes.file_io import parse_toml, read_project_bytes, resolve_project_file
from toolrun_runtimes.launch import SetupFailure


def read_declared_requirements(
    files: Sequence[Path],
    root: Path,
    imports_third_party: bool,
    library_importers: Mapping[str, Sequence[bytes]] | None = None,
) -> RequirementSet:
    """Return the combined requirements of the source `files`, or raise `SetupFailure` for an invalid declaration.

    A file's PEP 723 block takes precedence. Without one, and only if `imports_third_party` is true, the nearest
    manifest between the file and `root` applies. `library_importers` maps each top-level module from outside the
    project to the source code of the project modules that import it. If it is given, a manifest's invalid
    requirement is an error only if those modules need it.
    """
    script_requirements = {file: _read_script_requirements(file, root, library_importers or {}) for file in files}
    directories = dict.fromkeys(
        file.parent for file in files if script_requirements[file] is None and imports_third_party
    )
    return merge_requirement_sets(
        [
            *filter(None, script_requirements.values()),
            *(_read_nearest_manifest(directory, root, library_importers) for directory in directories),
        ]
    )


def read_package_requirements(code_directory: Path) -> RequirementSet:
    """Return a package's requirements, from its requirements.txt or else from the PEP 723 block of its function.py."""
    if os.path.lexists(code_directory / "requirements.txt"):
        from toolrun_runtimes.environments.manifests import ManifestReader

        return ManifestReader(code_directory).read_requirements_file(code_directory / "requirements.txt")
    if os.path.lexists(code_directory / "function.py"):
        path = resolve_project_file(code_directory / "function.py", code_directory, (".py",))
        return _read_script_requirements(path, code_directory, None) or RequirementSet()
    return RequirementSet()


def read_script_metadata(path: Path) -> dict[str, Any]:
    """Return the parsed PEP 723 block of the Python file at `path`, or `{}` if it has none."""
    return parse_toml(block, path) if (block := _read_script_block(path)) else {}


def _read_script_requirements(
    path: Path, root: Path, library_importers: Mapping[str, Sequence[bytes]] | None
) -> RequirementSet | None:
    block = _read_script_block(path)
    table = parse_toml(block, path) if block else {}
    # A block that only requests permissions does not override the project's manifest.
    if "dependencies" not in table and "requires-python" not in table:
        return None
    from toolrun_runtimes.environments.manifests import parse_project_table
    from toolrun_runtimes.environments.project_sources import apply_script_settings

    return apply_script_settings(parse_project_table(table, block, path), table, path, root, library_importers)


def _read_script_block(path: Path) -> str:
    """Return the TOML of the PEP 723 block, padded with empty lines so that its line numbers match the file's."""
    source = read_project_bytes(path)
    if b"# /// script" not in source:
        return ""
    lines = [line.decode("utf-8-sig", errors="replace").rstrip() for line in source.splitlines()]
    if "# /// script" not in lines:
        return ""
    start_index = lines.index("# /// script") + 1
    end_index = _find_block_end(lines, start_index)
    if end_index is None:
        raise SetupFailure(
            f"{path}, line {start_index}: the `# /// script` block is not closed. "
            "Start each of its lines with `# `, and end it with `# ///`."
        )
    with suppress(ValueError):
        second_start_index = lines.index("# /// script", lines.index("# ///", start_index)) + 1
        if _find_block_end(lines, second_start_index):
            raise SetupFailure(
                f"{path} has two `# /// script` blocks, at lines {start_index} and {second_start_index}. "
                "Merge them into one."
            )
    return "\n" * start_index + "\n".join(line[2:] for line in lines[start_index:end_index])


def _find_block_end(lines: list[str], start_index: int) -> int | None:
    """Return the index of the last `# ///` among the consecutive comment lines from `start_index`, if there is one."""
    end_index = None
    for index in range(start_index, len(lines)):
        if lines[index] == "# ///":
            end_index = index
        elif lines[index][:2] not in ("#", "# ", "#\t"):
            break
    return end_index


def _read_nearest_manifest(
    start_directory: Path, root: Path, library_importers: Mapping[str, Sequence[bytes]] | None
) -> RequirementSet:
    start_directory, root = Path(os.path.realpath(start_directory)), Path(os.path.realpath(root))
    for directory in (start_directory, *start_directory.parents):
        if not directory.is_relative_to(root):
            break
        if any(os.path.lexists(directory / name) for name in ("requirements.txt", "pyproject.toml")):
            from toolrun_runtimes.environments.imported_packages import warn_about_omissions
            from toolrun_runtimes.environments.manifests import ManifestReader
            from toolrun_runtimes.environments.project_sources import apply_project_settings

            reader = ManifestReader(root, library_importers)
            if requirement_set := reader.read_directory_manifest(directory):
                warn_about_omissions([("an invalid requirement", error) for error in reader.skipped_errors])
                requirements = tuple(replace(item, is_shared=True) for item in requirement_set.requirements)
                requirement_set = apply_project_settings(
                    replace(requirement_set, requirements=requirements), directory, root, library_importers or {}
                )
                return replace(requirement_set, skipped_errors=tuple(reader.skipped_errors))
    return RequirementSet()
