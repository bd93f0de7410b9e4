"""Reads the requirements that a tool declares, and provides the interpreter and venv that satisfy them.

    read_declared_requirements() --> RequirementSet --prepare_environment()--> Interpreter, Venv

Modules:
    requirements        `Requirement` and `RequirementSet`
    declarations        finds the file that declares a tool's requirements; reads PEP 723 blocks
    manifests           parses requirements.txt and pyproject.toml
    project_sources     applies a project's sources and version settings to its requirements
    workspaces          reads `[tool.uv]`, workspace members and Poetry's sources
    path_sources        takes a snapshot of a package below the project root
    lock_files          parses uv.lock, pylock.toml and poetry.lock
    project_metadata    derives the `.dist-info` files of the tool's own project
    requirement_parser  parses one requirement or version range, with a disk cache
    project_python      applies a project's `requires-python` and `.python-version`
    tool_context        what is known about a tool in addition to its requirements
    imported_packages   decides whether a tool's imports need a package
    preparation         `prepare_environment`
    planning            finds or builds the venv, and caches any deviation from the declared environment
    wheel_search        selects the interpreter for which the requirements have wheels
    partial_install     omits unrelated requirements that cannot be installed
    build_budget        limits the duration of their source builds
    failure_causes      recognizes transient installation failures
    cache_publishing    builds a shared cache
    install_policy      applies `Policy.install` and the user's own requirements
    venv                the venv layout and `InstallJob`
    installer           installs packages into a new venv
    uv_settings         the user's index, proxy and certificate settings
    interpreters        finds, probes and selects interpreters
    interpreter_probe   the script that describes an interpreter
    shared_libraries    the ELF dependencies of an interpreter
    certificates        exposes CA certificates to workers
    ca_bundle           adds the egress proxy's CA to a worker's root certificates

The parsers, the installer and `subprocess` are slow to import, so this package imports them inside the functions that
need them. A tool without requirements loads no parser, and the installer is loaded only if a venv is missing.
"""

# A command without requirements needs neither module. Python 3.14 ignores this list.
__lazy_modules__ = ["toolrun_runtimes.environments.declarations", "toolrun_runtimes.environments.preparation"]

from toolrun_runtimes.environments.declarations import (
    read_declared_requirements,
    read_package_requirements,
    read_script_metadata,
)
from toolrun_runtimes.environments.interpreters import get_host_interpreter
from toolrun_runtimes.environments.preparation import prepare_environment
from toolrun_runtimes.environments.requirements import RequirementSet

__all__ = [
    "RequirementSet",
    "get_host_interpreter",
    "prepare_environment",
    "read_declared_requirements",
    "read_package_requirements",
    "read_script_metadata",
]
