"""Provides the interpreter and venv that satisfy a tool's requirements, within the limits of the user's options.

The venv is either built in the cache or specified by the user. A specified venv is only read: none of its files run
outside the sandbox.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from toolrun_runtimes.environments.interpreters import (
    build_interpreter,
    find_installed_pythons,
    get_host_python,
    inspect_python,
    select_python,
    validate_python_version,
)
from toolrun_runtimes.environments.project_python import apply_python_requirement, find_pinned_python
from toolrun_runtimes.environments.requirement_parser import parse_requirement
from toolrun_runtimes.environments.requirements import (
    Requirement,
    RequirementSet,
    SkippedSource,
    merge_requirement_sets,
)
from toolrun_runtimes.environments.tool_context import ToolContext
from toolrun_runtimes.environments.venv import InstallJob, describe_venv, get_site_packages_path
from toolrun_runtimes.file_io import read_project_text, resolve_project_file
from toolrun_runtimes.formatting import log_warning_once
from toolrun_runtimes.launch import Interpreter, SetupFailure, SetupOptions
from toolrun_runtimes.shared_cache import is_cache_read_only
from toolrun_worker.protocol.messages import Venv

_UNKNOWN_CONTEXT = ToolContext()


def prepare_environment(
    requirement_set: RequirementSet, options: SetupOptions, context: ToolContext = _UNKNOWN_CONTEXT
) -> tuple[Interpreter, Venv]:
    """Select an interpreter, and find or build a venv for it. If both are cached, no process is started.

    Args:
        requirement_set: The requirements that the tool declares.
        options: The user's interpreter, venv and installation settings.
        context: The tool's imports, and the interpreter that its project asks for.

    Returns:
        The base interpreter, prepared to run workers, and the venv.

    Raises:
        SetupFailure: The policy denies a requirement, no interpreter matches, `options.venv` is unusable, or the
            installation fails or times out. With `options.is_strict`, also if a requirement would be skipped.
    """
    if options.venv:
        return _use_existing_venv(Path(os.path.realpath(os.path.expanduser(options.venv))), requirement_set, options)
    if options.is_strict:
        requirement_set = _forbid_omissions(requirement_set)
    deadline = time.monotonic() + options.timeout_seconds
    interpreter, venv = _prepare_cached_venv(requirement_set, options, context, deadline)
    # Only an installed venv shows whether a declared package already provides an imported module.
    if additions := _list_missing_requirements(requirement_set, context, venv):
        try:
            extended_set = merge_requirement_sets([requirement_set, RequirementSet(additions)])
            return _prepare_cached_venv(extended_set, options, context, deadline)
        except SetupFailure as failure:
            options.cancellation.raise_if_cancelled()
            if options.is_strict:
                raise
            # The tool may not reach that import, or may handle its failure.
            log_warning_once(f"Continuing without {', '.join(item.name for item in additions)}. {failure}")
    return interpreter, venv


def find_msgspec_venv(interpreter: Interpreter) -> Venv | None:
    """Return the venv from which the prepared `interpreter` imports msgspec, or None if it uses the host's."""
    if interpreter.abi_name == get_host_python().abi_name:
        return None
    return _describe_cached_venv(Path(interpreter.msgspec_directory).parents[3], interpreter)


def _forbid_omissions(requirement_set: RequirementSet) -> RequirementSet:
    """Treat each skipped source as one that the tool imports. Raise `SetupFailure` for an invalid requirement."""
    if requirement_set.skipped_errors:
        raise SetupFailure(requirement_set.skipped_errors[0])
    requirements = tuple(
        replace(item, source=replace(item.source, is_imported=True)) if isinstance(item.source, SkippedSource) else item
        for item in requirement_set.requirements
    )
    return replace(requirement_set, requirements=requirements)


def _prepare_cached_venv(
    requirement_set: RequirementSet, options: SetupOptions, context: ToolContext, deadline: float
) -> tuple[Interpreter, Venv]:
    def create_job(python: Interpreter) -> InstallJob:
        return InstallJob(_prepare_interpreter(python, options, deadline), options, deadline, _run_installer)

    if requirement_set.requirements or options.requirements:
        requirement_set = _apply_policy(requirement_set, options, context)
    if options.python:
        job, is_python_fixed = create_job(select_python(options.python, requirement_set)), True
    else:
        requirement_set, job, is_python_fixed = _create_preferred_job(requirement_set, options, context, create_job)
    if not requirement_set.requirements:
        return job.python, describe_venv(job.get_or_build_venv(requirement_set), job.python)
    # This import would slow the start-up of a tool without requirements.
    from toolrun_runtimes.environments.planning import EnvironmentPlanner

    interpreter, prefix = EnvironmentPlanner(
        requirement_set, context, job, is_python_fixed, create_job
    ).get_or_build_venv()
    return interpreter, _describe_cached_venv(prefix, interpreter)


def _describe_cached_venv(prefix: Path, interpreter: Interpreter) -> Venv:
    venv = describe_venv(prefix, interpreter)
    return replace(venv, caches_bytecode=os.access(venv.site_packages[0], os.W_OK) and not is_cache_read_only())


def _apply_policy(requirement_set: RequirementSet, options: SetupOptions, context: ToolContext) -> RequirementSet:
    # These imports would slow the start-up of a tool without requirements.
    from toolrun_runtimes.environments.install_policy import apply_install_policy

    try:
        return apply_install_policy(requirement_set, options.requirements, options.install)
    except SetupFailure:
        if options.is_strict:
            raise
        from toolrun_runtimes.environments.partial_install import omit_denied_requirements

        requirement_set = omit_denied_requirements(requirement_set, options, context)
    return apply_install_policy(requirement_set, options.requirements, options.install)


def _create_preferred_job(
    requirement_set: RequirementSet,
    options: SetupOptions,
    context: ToolContext,
    create_job: Callable[[Interpreter], InstallJob],
) -> tuple[RequirementSet, InstallJob, bool]:
    """Return `requirement_set` with the project's `requires-python`, the job, and whether its interpreter is pinned."""
    default_python = select_python(None, requirement_set)
    project_set = apply_python_requirement(requirement_set, context.python_preference)
    pinned_python = find_pinned_python(project_set, context.python_preference)
    python = pinned_python or select_python(None, project_set)
    try:
        return project_set, create_job(python), pinned_python is not None
    except SetupFailure as failure:
        if python == default_python or requirement_set.requirements or options.is_strict:
            raise
        # A tool without requirements must not depend on an index, from which msgspec is installed.
        log_warning_once(
            f"Falling back from Python {python.minor_version} to {default_python.minor_version}. {failure}"
        )
    return requirement_set, create_job(default_python), False


def _list_missing_requirements(
    requirement_set: RequirementSet, context: ToolContext, venv: Venv
) -> tuple[Requirement, ...]:
    """Return the dependency groups' and frameworks' requirements for the imported modules that `venv` lacks."""

    def is_missing(module_name: str) -> bool:
        path = Path(venv.site_packages[0], *module_name.split("."))
        return not (path.is_dir() or any(path.parent.glob(f"{path.name}.*")))

    requirements = {item.pep508_string: item for name, item in requirement_set.group_requirements if is_missing(name)}
    for module_name, text in context.framework_requirements.items():
        if is_missing(module_name):
            requirements[text] = parse_requirement(text, f"`import {module_name}`")
    declared_names = {item.name for item in requirement_set.requirements}
    declared_names.update(requirement_set.resolver_inputs.excluded_names)
    return tuple(replace(item, is_shared=True) for item in requirements.values() if item.name not in declared_names)


def _run_installer(requirement_set: RequirementSet, output_directory: Path, job: InstallJob) -> None:
    # The installer is slow to import, and is needed only if a venv is missing.
    from toolrun_runtimes.environments.installer.install import install_requirements

    install_requirements(requirement_set, output_directory, job)


def _prepare_interpreter(python: Interpreter, options: SetupOptions, deadline: float) -> Interpreter:
    """Prepare `python` to run workers. If its ABI differs from the host's, install a separate msgspec for it."""
    if python.abi_name == get_host_python().abi_name:
        return build_interpreter(python)
    requirement = Requirement("msgspec", f"msgspec>=0.21,<={msgspec.__version__}", "toolrun's worker")
    # The index of a `uvx` command may lack msgspec.
    options = replace(options, index_arguments=())
    prefix = InstallJob(python, options, deadline, _run_installer).get_or_build_venv(RequirementSet((requirement,)))
    return build_interpreter(python, f"{get_site_packages_path(prefix, python)}/msgspec")


def _use_existing_venv(
    prefix: Path, requirement_set: RequirementSet, options: SetupOptions
) -> tuple[Interpreter, Venv]:
    if options.requirements:
        raise SetupFailure(
            f"The venv {prefix} is used read-only, so --with cannot add packages to it. "
            "Install them there yourself, or omit --venv."
        )
    python, symlink_paths = _inspect_venv(prefix, options.python, requirement_set)
    interpreter = _prepare_interpreter(python, options, time.monotonic() + options.timeout_seconds)
    return interpreter, describe_venv(prefix, python, *symlink_paths)


def _inspect_venv(
    prefix: Path, requested_python: str | None, requirement_set: RequirementSet
) -> tuple[Interpreter, list[str]]:
    """Return the base interpreter of the venv at `prefix`, and the paths through which the venv refers to it.

    The venv is untrusted, so its base interpreter must be an installed one, or the path in `requested_python`.
    """
    config_path = prefix / "pyvenv.cfg"
    if not os.path.lexists(config_path):
        raise SetupFailure(f"{prefix} is not a venv: it has no pyvenv.cfg. Pass the venv's root directory to --venv.")
    lines = read_project_text(resolve_project_file(config_path, prefix, (".cfg",))).replace("\0", "").splitlines()
    settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
    candidate_paths = [f"{prefix}/bin/python"]
    # A venv that was created with --copies has no symlink to its base interpreter, so also look in `home`.
    candidate_paths += [f"{settings.get('home')}/{directory.name}" for directory in prefix.glob("lib/python3.*")]
    real_paths = set(map(os.path.realpath, candidate_paths))
    if requested_python and "/" in requested_python:
        python = select_python(requested_python, requirement_set)
    elif base_executable := next((path for path in find_installed_pythons() if path in real_paths), None):
        python = inspect_python(base_executable)
        validate_python_version(python, requirement_set)
    else:
        raise SetupFailure(
            f"The venv {prefix} is based on {os.path.realpath(candidate_paths[0])!r}, which is not among the "
            "installed Pythons. If you trust that interpreter, also pass its path to --python."
        )
    site_packages = Path(os.path.realpath(get_site_packages_path(prefix, python)))
    if not (site_packages.is_relative_to(prefix) and site_packages.is_dir()):
        raise SetupFailure(
            f"The venv {prefix} contains no site-packages directory for Python {python.version_string}. Recreate it."
        )
    if requested_python and select_python(requested_python, requirement_set).abi_name != python.abi_name:
        raise SetupFailure(
            f"The venv {prefix} is for Python {python.version_string}, not {requested_python}. Omit --python."
        )
    return python, [path for path in candidate_paths if os.path.realpath(path) == python.executable]
