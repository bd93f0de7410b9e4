"""Loads tools from Python modules and from pickled host functions.

Each module is imported under its real name. An error in importing one module, or in preparing one tool, leaves the
worker's other tools callable.
"""

from __future__ import annotations

import sys
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

from toolrun_worker.errors import ToolLoadError, WorkerError
from toolrun_worker.frameworks import RUN_METHOD_NAMES
from toolrun_worker.frameworks.declarations import RegistrationIndex
from toolrun_worker.frameworks.declared_tool import DeclaredTool
from toolrun_worker.frameworks.members import find_member_tool, instantiate_tool_class
from toolrun_worker.frameworks.unwrapping import create_loaded_tool
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.entry_point_source import create_tool_source
from toolrun_worker.loaders.missing_modules import load_with_import_suggestion
from toolrun_worker.loaders.project_modules import ProjectModuleFinder
from toolrun_worker.protocol.load_specs import ModulesSpec, ToolLocator


def load_tools(spec: ModulesSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Install the import hook for the project's modules, and load every tool in `spec.tool_locators`."""
    ProjectModuleFinder(spec).install_import_hook()
    return load_with_import_suggestion(lambda: _create_tools(spec), _get_import_suggestion(spec))


def _create_tools(spec: ModulesSpec) -> dict[str, LoadedTool]:
    module_names = dict.fromkeys(locator.module for locator in spec.tool_locators.values())
    containers: dict[str | None, object] = {}
    import_errors: dict[str | None, Exception] = {}
    for module_name in module_names:
        try:
            containers[module_name] = _load_container(module_name, spec)
        except Exception as error:
            import_errors[module_name] = error
            if len(import_errors) == len(module_names):
                raise
    registration_index = RegistrationIndex([*spec.module_paths, *filter(None, module_names)])
    tools: dict[str, LoadedTool] = {}
    # Tools that are methods of the same class share one instance.
    instances: dict[type, object] = {}
    for name, locator in spec.tool_locators.items():
        try:
            if locator.module in import_errors:
                raise import_errors[locator.module]
            tool, get_instance = _resolve_locator(containers[locator.module], locator), None
            if locator.method is not None:
                get_instance = partial(_get_instance, tool, instances)
                tool = find_member_tool(tool, locator.method, get_instance)
            if isinstance(tool, type) and any(hasattr(tool, method_name) for method_name in RUN_METHOD_NAMES):
                tool = instantiate_tool_class(tool)
            loaded_tool = create_loaded_tool(tool, locator, spec.validator_directory, name, get_instance)
            tools[name] = DeclaredTool(loaded_tool, tool, name, registration_index)
        except Exception as error:
            if len(spec.tool_locators) == 1:
                raise
            is_missing_module = isinstance(error, ModuleNotFoundError)
            tools[name] = _FailedTool(
                ToolLoadError(f"{error}. {_get_import_suggestion(spec)}") if is_missing_module else error
            )
    return tools


def _load_container(module_name: str | None, spec: ModulesSpec) -> object:
    """Import the module `module_name`. If it is None, unpickle the host functions instead."""
    if module_name is not None:
        # Unlike `import_module`, `__import__` removes the frames of importlib from a traceback.
        __import__(module_name)
        return sys.modules[module_name]
    import pickle

    return pickle.loads(spec.pickled_functions)


def _resolve_locator(container: Any, locator: ToolLocator) -> object:
    tool = container if not locator.attribute else attrgetter(locator.attribute)(container)
    if locator.item_key is not None:
        tool = tool[locator.item_key]
    if locator.lookup_name is not None:
        tool = create_tool_source(tool).lookup(locator.lookup_name)
    return tool


def _get_instance(owner: object, instances: dict[type, object]) -> object:
    """Return the shared instance of the class `owner`, or `owner` itself if it is not a class."""
    if not isinstance(owner, type):
        return owner
    return instances[owner] if owner in instances else instances.setdefault(owner, instantiate_tool_class(owner))


def _get_import_suggestion(spec: ModulesSpec) -> str:
    if spec.uses_host_packages:
        return "The tool uses the host's Python environment: install the package that provides the module there"
    return (
        "Declare the package that provides it: in requirements.txt or pyproject.toml, in a "
        "`# /// script` block at the top of the tool's file, or with `--with` (`requirements=` in Python). "
        "A project module must be inside the project directory, and be named in an `import` statement"
    )


class _FailedTool(LoadedTool):
    """A tool that failed to load. Using it raises `ToolLoadError` with the message of the original error."""

    def __init__(self, error: Exception) -> None:
        self._message = str(error) if isinstance(error, WorkerError) else f"{type(error).__name__}: {error}"

    def _raise_load_error(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ToolLoadError(self._message)

    call_tool = parse_string_arguments = describe_tool = get_declaration = _raise_load_error
