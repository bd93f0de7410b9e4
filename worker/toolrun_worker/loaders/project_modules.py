"""The import hook for the modules of a tool's project.

The sandbox does not allow listing the project directory, which Python's path finder needs to do. The host therefore
sends the path of every module in the `ModulesSpec`.
"""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from msgspec.structs import replace

from toolrun_worker.protocol.load_specs import ModulesSpec


class ProjectModuleFinder:
    """A meta path finder for the modules, packages and aliases in a `ModulesSpec`."""

    def __init__(self, load_spec: ModulesSpec) -> None:
        self._load_spec = load_spec
        self._symlink_directory: str | None = None
        for alias in load_spec.fallback_aliases:
            # The host appends underscores to a name that a library may have. If none does, restore the real name.
            canonical_name = load_spec.aliases.get(alias, "")
            if canonical_name.rstrip("_") == alias and not self._is_alias_shadowed_by_library(alias):
                load_spec = self._load_spec = _rename_top_level_module(load_spec, canonical_name, alias)
        # The host omits the source of a file that is too large for it to read.
        self._sources = {
            name: load_spec.module_sources[name] if name in load_spec.module_sources else _read_file(path)
            for name, path in load_spec.module_paths.items()
        }

    def install_import_hook(self) -> None:
        """Put this finder first in `sys.meta_path`."""
        # Modules that the worker has imported must not shadow a project module named `secrets` or `token`.
        for name in (*self._load_spec.module_paths, *self._load_spec.package_directories):
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)
        if self._load_spec.package_listings:
            from toolrun_worker.loaders.package_listings import install_listing_hooks

            install_listing_hooks(self._load_spec, self._sources)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of the project module `name`, or None. Raises `ImportError` for a blocked module."""
        load_spec = self._load_spec
        if name == "multiprocessing":
            self.publish_modules()
        if self._is_alias_shadowed_by_library(name.partition(".")[0]):
            return None
        if name in load_spec.aliases:
            return ModuleSpec(name, _AliasLoader(load_spec.aliases[name]))  # type: ignore[arg-type]
        top_level_name, dot, submodule_name = name.partition(".")
        if dot and top_level_name in load_spec.aliases:
            canonical_name = f"{load_spec.aliases[top_level_name]}.{submodule_name}"
            if canonical_name in load_spec.module_paths or canonical_name in load_spec.package_directories:
                return ModuleSpec(name, _AliasLoader(canonical_name))  # type: ignore[arg-type]
        if name in load_spec.blocked_modules:
            raise ImportError(load_spec.blocked_modules[name], name=name)
        if name in load_spec.module_paths:
            loader = _SourceLoader(name, load_spec.module_paths[name], self._sources[name])
            module_spec = ModuleSpec(name, loader, origin=load_spec.module_paths[name])
            module_spec.has_location = True
        elif name in load_spec.package_directories:
            module_spec = ModuleSpec(name, None)
        else:
            return None
        if name in load_spec.package_directories:
            module_spec.submodule_search_locations = [load_spec.package_directories[name]]
        return module_spec

    def find_distributions(self, context: object = None) -> tuple[()]:
        """Publish the project's metadata. `importlib.metadata` calls this before it searches `sys.path`."""
        if self._load_spec.distributions:
            self.publish_modules()
        return ()

    def publish_modules(self) -> None:
        """Add a temporary directory with the project's modules and metadata to `sys.path`, unless it already exists.

        A spawned child process or a subinterpreter inherits `sys.path`, but not this finder.
        """
        if self._symlink_directory and os.path.isdir(self._symlink_directory):
            return
        import tempfile

        load_spec = self._load_spec
        directory = tempfile.mkdtemp(prefix=".modules-")

        def get_link_path(name: str) -> str:
            return os.path.join(directory, *name.split("."))

        for name in load_spec.package_directories:
            os.makedirs(get_link_path(name), exist_ok=True)
        for name, path in load_spec.module_paths.items():
            link_path = get_link_path(name) + ("/__init__.py" if name in load_spec.package_directories else ".py")
            if os.path.exists(path) and _read_file(path) == self._sources[name]:
                os.symlink(path, link_path)
            else:
                # The file was edited. A child process must run the version that this worker runs.
                with open(link_path, "wb") as file:
                    file.write(self._sources[name])
        for alias, name in load_spec.aliases.items():
            if "." not in alias and not self._is_alias_shadowed_by_library(alias):
                suffix = "" if name in load_spec.package_directories else ".py"
                os.symlink(get_link_path(name) + suffix, get_link_path(alias) + suffix)
        _write_distributions(load_spec.distributions, directory)
        sys.path.insert(0, directory)
        self._symlink_directory = directory

    def _is_alias_shadowed_by_library(self, name: str) -> bool:
        """Return whether `name` is a fallback alias, and an installed module of that name takes precedence."""
        if name not in self._load_spec.fallback_aliases:
            return False
        search_path = [directory for directory in sys.path if directory != self._symlink_directory]
        return bool(getattr(PathFinder.find_spec(name, search_path), "origin", None))


def publish_project_modules() -> None:
    """Make the project's modules importable through `sys.path`, if a `ProjectModuleFinder` is installed."""
    for finder in sys.meta_path:
        if isinstance(finder, ProjectModuleFinder):
            finder.publish_modules()


class _SourceLoader(SourceFileLoader):
    """Loads a module from source that was read in advance."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        # `arguments.sources` reads this attribute by name.
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        # Bypass the bytecode cache, so that the code that runs is the source that the user can review.
        return self.source_to_code(self._source, self.path)


class _AliasLoader:
    """Makes an alias refer to the same module object as `target_name`."""

    def __init__(self, target_name: str) -> None:
        self._target_name = target_name

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Remove the placeholder module first, so that a circular import of the alias gets the real module.
        del sys.modules[module.__name__]
        sys.modules[module.__name__] = import_module(self._target_name)


def _rename_top_level_module(load_spec: ModulesSpec, old_name: str, new_name: str) -> ModulesSpec:
    """Make the alias `new_name` the canonical name of the module `old_name`, which becomes an alias."""

    def rename_module(name: str) -> str:
        return new_name + name[len(old_name) :] if name.partition(".")[0] == old_name else name

    aliases = {alias: rename_module(name) for alias, name in load_spec.aliases.items() if rename_module(name) != alias}
    return replace(
        load_spec,
        aliases=aliases | {old_name: new_name},
        fallback_aliases=tuple(alias for alias in load_spec.fallback_aliases if alias != new_name),
        **{
            field: {rename_module(name): value for name, value in getattr(load_spec, field).items()}
            for field in (
                "module_paths",
                "package_directories",
                "blocked_modules",
                "package_listings",
                "module_sources",
            )
        },
    )


def _write_distributions(distributions: dict[str, dict[str, str]], directory: str) -> None:
    """Write each `.dist-info` directory in `distributions` to `directory`, unless the venv has that package."""
    installed_names = {
        name.partition("-")[0].lower()
        for path in (sys.path if distributions else ())
        if path.endswith("site-packages") and os.path.isdir(path)
        for name in os.listdir(path)
        if name.endswith(".dist-info")
    }
    for directory_name, files in distributions.items():
        if directory_name.partition("-")[0] not in installed_names:
            os.mkdir(f"{directory}/{directory_name}")
            for file_name, text in files.items():
                with open(f"{directory}/{directory_name}/{file_name}", "w", encoding="utf-8") as file:
                    file.write(text)


def _read_file(path: str) -> bytes:
    with io.FileIO(path) as file:
        return file.readall()
