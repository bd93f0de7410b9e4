"""Converts an `npx` command to a program in a cached installation. `npx` never runs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from toolrun_runtimes import build_cache
from toolrun_runtimes.formatting import sanitize_build_output
from toolrun_runtimes.launch import SetupFailure, SetupOptions
from toolrun_runtimes.programs.dependencies import find_dependencies
from toolrun_runtimes.programs.launcher_options import parse_launcher_options
from toolrun_runtimes.programs.npm_settings import find_node_installation, get_registry_identity
from toolrun_runtimes.programs.npm_types import MANIFEST_NAME, PROJECT_NAME, InstalledPackages, NpmRequest, PackageSpec
from toolrun_runtimes.programs.program import ConsentRequired, Program, ProgramUnavailable
from toolrun_runtimes.programs.search import get_search_directories

_CACHE_KIND = "node-packages"
_NAME_PATTERN = r"(?:@[\w~-][\w.~-]*/)?[A-Za-z0-9][\w.~-]*"
# A version, a range or a tag. npm takes anything else after `@` for an alias, a URL, a repository or a path.
_VERSION_PATTERN = r"(?!\.)[\w.+*^~<>=| -]*"
_ARCHIVE_PATTERN = r"(?i).*\.(tgz|tar.gz|tar)"
_GIT_PATTERN = r"git[+:@]|(github|gitlab|bitbucket|gist|ssh):|[\w-][\w.-]*/[\w.-]+(#.*)?$|https?://.*\.git(#.*)?$"


def prepare_npx_program(
    launcher: str, arguments: Sequence[str], options: SetupOptions, cwd: str, is_trusted: bool
) -> Program:
    """Install what `LAUNCHER ARGUMENTS` would, and return the program that it would run. See `prepare_program`."""
    values, (command, *program_arguments) = parse_launcher_options("npx", arguments, is_trusted)
    flags = {name for name, option_values in values.items() if option_values[-1] in ("", "true")}
    packages = tuple(_parse_package(text, cwd) for text in values.get("--package", [command]))
    _validate_packages(packages, options.install, is_trusted)
    request = NpmRequest(
        packages,
        find_node_installation(launcher, cwd),
        values.get("--registry", [""])[-1],
        runs_scripts="--ignore-scripts" not in flags,
        ignores_peers="--legacy-peer-deps" in flags,
    )
    dependencies = find_dependencies(request.node.executable, get_search_directories(), cwd)

    def install_packages(directory: Path) -> None:
        # The installer is slow to import, and is needed only if the packages are missing.
        from toolrun_runtimes.programs.npm_installer import install_npm_packages

        is_offline = "--offline" in flags
        install_npm_packages(request, directory, dependencies, msgspec.structs.replace(options, is_offline=is_offline))

    directory = build_cache.get_or_build_entry(
        _CACHE_KIND, _compute_cache_key(request), install_packages, options.timeout_seconds, options.cancellation
    )
    installed = msgspec.json.decode((directory / MANIFEST_NAME).read_bytes(), type=InstalledPackages)
    bin_directory = f"{directory}/{PROJECT_NAME}/node_modules/.bin"
    if "--package" in values and command == "node" and command not in installed.program_names:
        executable = request.node.executable
    else:
        executable = f"{bin_directory}/{_select_program(installed, command if '--package' in values else None)}"
    return Program(
        (executable, *program_arguments),
        (*dependencies.readable_paths, f"{directory}/{PROJECT_NAME}"),
        dependencies.symlinks,
        dependencies.build_env(bin_directory, os.path.dirname(request.node.executable)),
        dependencies.file_versions,
    )


def _parse_package(text: str, cwd: str) -> PackageSpec:
    if not re.fullmatch(_ARCHIVE_PATTERN, text):
        if match := re.fullmatch(rf"({_NAME_PATTERN})(?:@({_VERSION_PATTERN}))?", text, re.ASCII):
            return PackageSpec(f"{match[1]}@{match[2]}" if match[2] not in (None, "", "latest") else match[1], match[1])
        location = re.sub(rf"^{_NAME_PATTERN}@(?=[\w+]+:|[./~])", "", text)
        if re.match(_GIT_PATTERN, text) or re.match(_GIT_PATTERN, location):
            return PackageSpec(text, is_git=True)
    if re.match(rf"({_NAME_PATTERN}@)?https?://", text):
        return PackageSpec(text)
    if re.match(r"[./~]|file:", text) or ("@" not in text and re.fullmatch(_ARCHIVE_PATTERN, text)):
        # This import would slow the start-up of a package from the registry.
        from urllib.parse import unquote

        path = unquote(re.sub("^file:(//)?", "", text)) if text.startswith("file:") else os.path.expanduser(text)
        return PackageSpec(os.path.normpath(os.path.join(cwd, path)))
    raise SetupFailure(
        f"{sanitize_build_output(text)!r} is not a valid npx package. Use a form such as `name`, `name@1.2` or "
        "`@scope/name`."
    )


def _validate_packages(packages: Sequence[PackageSpec], install: bool | tuple[str, ...], is_trusted: bool) -> None:
    for package in packages:
        if not package.name and not is_trusted:
            raise ConsentRequired("The package of the npx command")
        if package.is_git:
            raise SetupFailure(
                "toolrun does not install an npx package from git, because npm builds it outside the sandbox. "
                "Give a release on the registry, or the path of a checkout that you have built."
            )
        if install is not True and package.name not in (install or ()):
            allowed_names = [*(install or ()), package.name] if package.name else True
            raise SetupFailure(
                f"npx requires {package.name or 'a URL or a path'}, which the policy does not allow to be installed. "
                f"To allow it, use Policy(install={allowed_names})."
            )


def _compute_cache_key(request: NpmRequest) -> str:
    """Hash the request, the registry settings, and the versions of Node and of the files of a local package."""
    fingerprints = []
    for path in (package.text for package in request.packages if package.text.startswith("/")):
        # These imports would slow the start-up of a package from the registry.
        from toolrun_runtimes.environments.install_policy import compute_local_fingerprint
        from toolrun_runtimes.environments.requirements import Requirement, RequirementSet

        if not os.path.exists(path):
            raise SetupFailure(f"The npx package {path!r} does not exist. Check the path.")
        fingerprints.append(compute_local_fingerprint(RequirementSet((Requirement("", path, "npx", path),))))
    # An install script may build an addon for one version of Node.
    node_version = os.stat(request.node.executable).st_mtime_ns
    return build_cache.compute_cache_key(request, node_version, get_registry_identity(), fingerprints)


def _select_program(installed: InstalledPackages, requested_name: str | None) -> str:
    """Return `requested_name`, or else the program that npx selects for a package."""
    if requested_name is None:
        # npx runs the only program, under any of its aliases, or else the one that has the package's name.
        names_by_path = {path: name for name, path in reversed(installed.own_programs.items())}
        unscoped_name = installed.package_name.rpartition("/")[2]
        name = next(iter(names_by_path.values())) if len(names_by_path) == 1 else unscoped_name
        if name in installed.own_programs and name in installed.program_names:
            return name
        problem, names = "has no default program", list(installed.own_programs)
    elif requested_name in installed.program_names:
        return requested_name
    else:
        problem, names = f"provides no program named {requested_name!r}", installed.program_names
    suggestion = f"Use `npx -p PACKAGE PROGRAM` with one of: {', '.join(map(repr, names[:10]))}."
    raise ProgramUnavailable(
        f"The npx package {installed.package_name!r} {problem}. "
        + (suggestion if names else "It has no programs at all: check its name.")
    )
