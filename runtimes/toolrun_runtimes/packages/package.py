"""The `ToolDefinition` and `ToolGroup` of a package, and the functions that load one from a directory, archive or URL.

Listing a package directory needs neither downloads, environments, the build cache nor hashing. Those modules are slow
to import, so the functions that need them import them on demand.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import override

from toolrun_runtimes.base import ExportedCode, ToolDefinition, ToolGroup
from toolrun_runtimes.directories import get_cache_directory
from toolrun_runtimes.launch import LaunchSpec, SetupFailure, SetupOptions, get_validator_directory
from toolrun_runtimes.packages import layout, spec_file
from toolrun_runtimes.packages.spec_file import PackageRecord
from toolrun_worker.protocol.load_specs import BinaryPackageSpec, PackageSignature, PythonPackageSpec


class PackageTool(ToolDefinition):
    """The tool that the validated `record` describes.

    `get_directory` returns the real path of the package directory. Listing never calls it, so it may download.
    """

    def __init__(self, record: PackageRecord, source: str, location: str, get_directory: Callable[[], Path]) -> None:
        self.name = record["tool_id"]
        self.description = spec_file.get_tool_description(record)
        self.tags = tuple(tag for tag in record["tool_tags"] if isinstance(tag, str))
        self.source = source
        self.record = record
        self.location = location
        self.get_directory = get_directory

    @override
    def get_declared_schema(self) -> spec_file.JsonSchema:
        return spec_file.build_input_schema(self.record)

    @override
    def get_requested_permissions(self) -> object:
        return self.record.get("permissions", {})

    @override
    def get_group(self, group_by_file: bool) -> ToolGroup:
        with translate_read_errors(self.location):
            code_directory = self.get_code_directory()
            if str(code_directory) == self.location:
                layout.reject_secret_files(code_directory)
            return PackageToolGroup(self, code_directory)

    def get_code_directory(self) -> Path:
        """Return the directory that contains the code. Extracts the code archive of an upload bundle if necessary."""
        directory = self.get_directory()
        if archive_path := layout.find_code_archive(directory):
            from toolrun_runtimes.packages import download

            directory = download.extract_to_cache(archive_path)
        return layout.find_code_directory(directory)


class PackageToolGroup(ToolGroup):
    """The group that contains only `package`, with the code in `code_directory`."""

    accepts_parameters = True

    def __init__(self, package: PackageTool, code_directory: Path) -> None:
        self._package = package
        self._initial_code_directory = code_directory
        self._is_python = layout.is_python_package(package.record["tool_runtime_type"], code_directory)
        fingerprint = layout.compute_directory_fingerprint(code_directory)
        # The directory from which the code was first read, and its fingerprint at that time.
        self._origin = (code_directory, fingerprint)
        self.key = f"package:{package.location}:{hash(repr(package.record))}:{fingerprint}"
        self.tool_names = (package.name,)
        self.state_descriptions = ("its `AgentSpaceV1Tool` instance",) if self._is_python else ()
        self.location = package.location

    @override
    def compute_content_hash(self) -> str:
        with translate_read_errors(self.location):
            return layout.compute_directory_hash(
                self._ensure_code_directory(), b"python" if self._is_python else b"binary"
            )

    @override
    def get_requirement_strings(self) -> list[str]:
        from toolrun_runtimes.environments import read_package_requirements

        return [
            requirement.pep508_string
            for requirement in read_package_requirements(self._ensure_code_directory()).requirements
        ]

    @override
    def compute_grant_hash(self) -> str:
        """Include the package's record, because its parameters affect the tool's behavior."""
        import json
        from hashlib import sha256

        # A registry may sign the URL differently on each request, and the downloaded code is hashed anyway.
        record = {**self._package.record, "tool_source_code_link": ""}
        return sha256(json.dumps([self.compute_content_hash(), record], sort_keys=True).encode()).hexdigest()

    @override
    def pin_code(self, grant_hash: str) -> PackageToolGroup:
        """Copy the code, because a worker reads a package after startup and executes a binary on each call."""
        import shutil

        from toolrun_runtimes import build_cache

        def copy_code(directory: Path) -> None:
            with translate_read_errors(self.location):
                shutil.copytree(self._package.get_code_directory(), directory, symlinks=True, dirs_exist_ok=True)
            if PackageToolGroup(self._package, directory).compute_grant_hash() != grant_hash:
                raise SetupFailure("its code changed while it was being copied. Retry the call.")

        return PackageToolGroup(self._package, build_cache.get_or_build_entry("granted", grant_hash, copy_code))

    @override
    def pin_for_replicas(self) -> ToolGroup:
        """A binary needs no copy, because every worker executes the same file on each call."""
        if not self._is_python:
            return self
        pinned_group = self.pin_code(self.compute_grant_hash())
        pinned_group._origin = self._origin
        return pinned_group

    @override
    def is_outdated(self) -> bool:
        directory, fingerprint = self._origin
        try:
            return layout.compute_directory_fingerprint(directory) != fingerprint
        except OSError, SetupFailure:
            return False

    @override
    def export_code(self) -> ExportedCode:
        code_directory = str(self._package.get_code_directory())
        # The record may contain credentials, so it is an argument and not a file that a node would cache.
        return ExportedCode(
            partial(_build_exported_launch_spec, self._package.record, self.location, code_directory),
            directory_paths=(code_directory,),
        )

    @override
    def build_launch_spec(self, options: SetupOptions) -> LaunchSpec:
        from toolrun_runtimes import environments
        from toolrun_runtimes.environments.project_python import read_python_preference
        from toolrun_runtimes.environments.tool_context import ToolContext

        package, code_directory = self._package, self._ensure_code_directory()
        record = spec_file.apply_parameters(package.record, options.parameters)
        signature = PackageSignature(
            package.description,
            spec_file.build_input_schema(record),
            spec_file.get_command_schemas(record),
            get_validator_directory(),
        )
        with translate_read_errors(self.location):
            if not self._is_python:
                binary_path = _ensure_executable(layout.find_binary(code_directory, self.location))
                return LaunchSpec(
                    BinaryPackageSpec(package.name, str(binary_path), record, signature),
                    (str(binary_path.parent), signature.validator_directory),
                    environments.get_host_interpreter(),
                )
            layout.validate_function_file(code_directory, self.location)
        function_path = layout.resolve_package_path(code_directory / layout.FUNCTION_FILE_NAME, code_directory)
        interpreter, venv = environments.prepare_environment(
            environments.read_package_requirements(code_directory),
            options,
            ToolContext(read_python_preference([function_path], code_directory)),
        )
        return LaunchSpec(
            PythonPackageSpec(package.name, str(code_directory), record, signature),
            (str(code_directory), signature.validator_directory),
            interpreter,
            venv,
        )

    def _ensure_code_directory(self) -> Path:
        """Return the code directory. If its cache entry was deleted, extract the archive again."""
        with translate_read_errors(self.location):
            return (
                self._initial_code_directory
                if self._initial_code_directory.exists()
                else self._package.get_code_directory()
            )


def load_directory_package(path: Path, source: str) -> PackageTool:
    """Load the package in the directory `path`."""
    directory = Path(os.path.realpath(path))
    if path.is_symlink() and path.parent.resolve().is_relative_to(directory):
        raise SetupFailure(
            f"{path} is a symlink to one of its ancestor directories, so the tool could read everything in that "
            "directory. Move the package into a separate directory."
        )
    return _load_package(lambda: directory, directory.name, source, str(directory))


def load_archive_package(path: Path, source: str) -> PackageTool:
    """Extract the archive at `path` into the cache, and load its package."""
    from toolrun_runtimes.packages import download

    return _load_package(lambda: download.extract_to_cache(path), path.name, source, os.path.realpath(path))


def load_url_package(url: str, source: str) -> PackageTool:
    """Download the archive at `url` into the cache, and load its package."""
    from toolrun_runtimes.packages import download, http_client

    location = http_client.get_url_identity(url)
    ssrf_guard = http_client.SsrfGuard()
    with translate_read_errors(location):
        return _load_package(
            lambda: download.download_package(url, ssrf_guard), http_client.get_url_file_name(url), source, location
        )


def load_package_record(directory: Path, default_id: str) -> PackageRecord:
    """Return the validated `spec.json` in `directory`, or a record of default values if there is none."""
    if os.path.lexists(directory / layout.SPEC_FILE_NAME):
        return spec_file.read_record(
            layout.resolve_package_path(directory / layout.SPEC_FILE_NAME, directory), default_id
        )
    return spec_file.validate_record({}, f"the {layout.SPEC_FILE_NAME} of {default_id!r}", default_id)


@contextmanager
def translate_read_errors(location: str) -> Iterator[None]:
    """Convert an `OSError` in the block to a `SetupFailure` that names the package at `location`."""
    try:
        yield
    except OSError as error:
        raise SetupFailure(f"cannot read the package {location}: {error}") from None


def _load_package(fetch_directory: Callable[[], Path], file_name: str, source: str, location: str) -> PackageTool:
    """Load the package that `fetch_directory` returns. If the record has no `tool_id`, `file_name` provides it."""
    directory = fetch_directory()

    def get_directory() -> Path:
        """Fetch the package again if its directory was deleted. The content must be the same as before."""
        nonlocal directory
        if not directory.exists():
            if _get_cache_entry_id(new_directory := fetch_directory()) != _get_cache_entry_id(directory):
                raise SetupFailure(
                    f"{location} has changed since it was loaded. Create a new executor, or invalidate the tool."
                )
            directory = new_directory
        return directory

    return PackageTool(
        load_package_record(directory, spec_file.derive_tool_id(layout.ARCHIVE_SUFFIX_PATTERN.sub("", file_name))),
        source,
        location,
        get_directory,
    )


def _get_cache_entry_id(directory: Path) -> tuple[str, ...]:
    """Return the path components of `directory` up to its cache entry's kind and key, which identify its content."""
    return directory.parts[: len(get_cache_directory().parts) + 2]


def _ensure_executable(binary_path: Path) -> Path:
    """Return `binary_path` if it is executable, or else the executable binary in a cached copy of its directory."""
    if binary_path.stat().st_mode & stat.S_IXUSR and os.access(binary_path, os.X_OK):
        return binary_path

    import shutil

    from toolrun_runtimes import build_cache

    def copy_code(output_directory: Path) -> None:
        shutil.copytree(binary_path.parent, output_directory, symlinks=True, dirs_exist_ok=True)
        copied_binary = layout.resolve_package_path(output_directory / binary_path.name, output_directory)
        copied_binary.chmod(0o700)

    cache_key = layout.compute_directory_hash(binary_path.parent, os.fsencode(binary_path.name))
    return build_cache.get_or_build_entry("binaries", cache_key, copy_code) / binary_path.name


def _build_exported_launch_spec(
    record: PackageRecord, location: str, code_directory: str, root_directory: str, options: SetupOptions
) -> LaunchSpec:
    directory = Path(root_directory + code_directory)
    return PackageToolGroup(PackageTool(record, "external", location, lambda: directory), directory).build_launch_spec(
        options
    )
