"""Exports tools that use the host's installed packages. On another machine, they use that machine's packages."""

from functools import partial

from msgspec.structs import replace

from toolrun_runtimes.base import ExportedCode
from toolrun_runtimes.host_functions.host_environment import build_host_launch_spec
from toolrun_runtimes.launch import LaunchSpec, SetupOptions
from toolrun_runtimes.source_files.tool_group import relocate_modules
from toolrun_worker.protocol.load_specs import ModulesSpec


def export_host_modules(launch_spec: LaunchSpec) -> ExportedCode:
    """Export the project modules and pickled functions in `launch_spec`, which must use the host's packages."""
    load_spec = launch_spec.load_spec
    assert isinstance(load_spec, ModulesSpec)
    return ExportedCode(
        partial(_build_exported_launch_spec, load_spec), file_paths=tuple(load_spec.module_paths.values())
    )


def _build_exported_launch_spec(load_spec: ModulesSpec, root_directory: str, options: SetupOptions) -> LaunchSpec:
    load_spec = relocate_modules(load_spec, root_directory)
    return replace(build_host_launch_spec({}, ()), load_spec=load_spec, readable_paths=load_spec.get_readable_paths())
