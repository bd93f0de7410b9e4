"""Imports the MCP SDK from individual paths. The directory that contains them is not readable."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import DistributionFinder, PathDistribution
from importlib.util import spec_from_file_location
from pathlib import Path

_METADATA_SUFFIX = ".dist-info"


def install_sdk_finder(paths: Sequence[str]) -> None:
    """Make the top-level packages, modules and `.dist-info` directories in `paths` the only installed ones.

    The worker's venv belongs to the server, which may need another version of the SDK.
    """
    sys.path[:] = [entry for entry in sys.path if os.path.basename(entry) != "site-packages"]
    sys.meta_path.insert(0, _SdkFinder(paths))


class _SdkFinder(DistributionFinder):
    def __init__(self, paths: Sequence[str]) -> None:
        self._module_paths: dict[str, str] = {}
        self._metadata_paths: dict[str, str] = {}
        for path in paths:
            if (name := os.path.basename(path)).endswith(_METADATA_SUFFIX):
                self._metadata_paths[name.partition("-")[0].lower()] = path
            else:
                self._module_paths[name.partition(".")[0]] = path

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module_path := self._module_paths.get(name)) is None:
            return None
        if not os.path.isdir(module_path):
            return spec_from_file_location(name, module_path)
        if os.path.exists(init_path := f"{module_path}/__init__.py"):
            return spec_from_file_location(name, init_path)
        namespace_spec = ModuleSpec(name, None, is_package=True)
        namespace_spec.submodule_search_locations = [module_path]
        return namespace_spec

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[PathDistribution]:
        requested_name = context.name.lower().replace("-", "_") if context and context.name else None
        for name, path in self._metadata_paths.items():
            if requested_name in (None, name):
                yield PathDistribution(Path(path))
