"""Decides which requirements are installed, and which files of a local requirement its build may read.

The user's requirements are always allowed. A tool's requirements must pass `Policy.install`, and may name a URL or a
path only if the user specifies that package or location too, or if it is a path source below the project root.
"""

import os
import re
import shlex
from _blake2 import blake2b
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from toolrun_runtimes.directories import find_shared_cache_directory, get_cache_directory
from toolrun_runtimes.environments.requirement_parser import normalize_package_name, parse_requirement
from toolrun_runtimes.environments.requirements import PathSource, Requirement, RequirementSet, SkippedSource
from toolrun_runtimes.file_io import is_secret_file_name, open_regular_file
from toolrun_runtimes.formatting import log_warning, sanitize_build_output
from toolrun_runtimes.launch import SetupFailure

# A build may run git to compute its version, so it receives .git, except for the parts that may contain credentials.
_EXCLUDED_PATH_PATTERN = re.compile(r"/(__pycache__|\.git/(.*/)?(config|FETCH_HEAD|logs))$")


@lru_cache(32)
def apply_install_policy(
    requirement_set: RequirementSet, user_requirements: tuple[str, ...], install_policy: bool | tuple[str, ...]
) -> RequirementSet:
    """Return the requirements to install. Each URL or path in them is a `PathSource` or is in `user_requirements`.

    Raise `SetupFailure` if the tool's `requirement_set` has a package that `install_policy` does not allow, or a URL
    or path that the user did not specify.
    """
    parsed_user_requirements = [
        _attach_hashes(parse_requirement(text, f"--with {sanitize_build_output(text)}"), requirement_set)
        for text in user_requirements
    ]
    user_names = {requirement.name for requirement in parsed_user_requirements if requirement.name}
    user_urls = {requirement.url for requirement in parsed_user_requirements}
    tool_requirements = []
    for requirement in requirement_set.requirements:
        if requirement.source:
            if _should_install_source(requirement, parsed_user_requirements):
                tool_requirements.append(requirement)
        elif not requirement.url:
            tool_requirements.append(requirement)
        elif requirement.name not in user_names and requirement.url not in user_urls:
            raise build_url_requirement_error(requirement.origin, requirement.name)
    allowed_names: set[str] = set()
    if install_policy is not True:
        allowed_names = user_names.union(map(normalize_package_name, install_policy or ()))
        if denied := [requirement for requirement in tool_requirements if requirement.name not in allowed_names]:
            raise build_policy_error(denied[0].origin, [item.name for item in denied], install_policy or ())
    has_path_source = any(requirement.source for requirement in tool_requirements)
    constraints = tuple(constraint for constraint in requirement_set.constraints if not constraint.url)
    resolver_inputs = requirement_set.resolver_inputs
    return replace(
        requirement_set,
        requirements=(*tool_requirements, *parsed_user_requirements),
        constraints=constraints,
        resolver_inputs=replace(
            resolver_inputs,
            constraints=tuple(item for item in resolver_inputs.constraints if item.name not in user_names),
            overrides=tuple(item for item in resolver_inputs.overrides if item.name not in user_names),
            excluded_names=tuple(name for name in resolver_inputs.excluded_names if name not in user_names),
            allowed_names=tuple(sorted(allowed_names)) if has_path_source else (),
        ),
    )


def build_policy_error(origin: str, denied_names: list[str], allowed_names: tuple[str, ...]) -> SetupFailure:
    """Return the error for packages that `Policy.install` denies. `origin` requires the first of `denied_names`."""
    return SetupFailure(
        f"{origin} requires {denied_names[0]}, which the policy does not allow to be installed. "
        f"To allow the tool's requirements, use Policy(install={[*allowed_names, *sorted(set(denied_names))]})."
    )


def build_url_requirement_error(origin: str, package_name: str) -> SetupFailure:
    """Return the error for a URL or path requirement that the user did not specify. `package_name` may be empty."""
    subject, example = (f"{package_name} from ", f"{package_name} @ URL") if package_name else ("", "URL")
    return SetupFailure(
        f"{origin} requires {subject}a URL or a path, which is installed only if you specify it. "
        f"If you trust it, pass --with '{example}' or Executor(requirements=[...])."
    )


def get_local_path(requirement: Requirement) -> Path | None:
    """Return the real path of a local requirement, or None if it comes from an index or a remote URL."""
    if requirement.url.startswith("file:"):
        return Path(os.path.realpath(unquote(urlsplit(requirement.url).path)))
    if requirement.url and "://" not in requirement.url:
        return Path(os.path.realpath(os.path.expanduser(requirement.url)))
    return None


def iter_source_paths(directory: Path) -> Iterator[Path]:
    """Yield the directories, regular files and symlinks of a source tree that its build may read, parents first."""
    cache_directories = (get_cache_directory(), find_shared_cache_directory())
    for parent, directory_names, file_names in os.walk(directory):
        if Path(parent) in cache_directories or "pyvenv.cfg" in file_names:
            directory_names.clear()
            continue
        directory_names[:] = sorted(name for name in directory_names if not _is_excluded(Path(parent, name), directory))
        for path in (Path(parent, name) for name in (*directory_names, *sorted(file_names))):
            if not _is_excluded(path, directory) and (path.is_symlink() or path.is_dir() or path.is_file()):
                yield path


def compute_local_fingerprint(requirement_set: RequirementSet, hash_content: bool = False) -> list[object]:
    """Return a value that changes if the resolver inputs or a file of a local requirement do.

    A file is identified by its content if `hash_content` is true, and otherwise by its modification time.
    Raise `SetupFailure` for a missing path.
    """
    inputs = requirement_set.resolver_inputs
    fingerprint: list[object] = [blake2b(lock_file.content).digest() for lock_file in inputs.lock_files]
    if inputs.constraints or inputs.overrides or inputs.excluded_names:
        fingerprint.append(([*map(str, inputs.constraints)], [*map(str, inputs.overrides)], inputs.excluded_names))
    fingerprint += inputs.allowed_names
    # The string form of a requirement includes the digest of its path source.
    local_paths = (
        get_local_path(requirement) for requirement in requirement_set.requirements if not requirement.source
    )
    for path in filter(None, local_paths):
        if not path.exists():
            raise SetupFailure(f"{path} does not exist, so it cannot be installed. Check --with.")
        for file in iter_source_paths(path) if path.is_dir() else [path]:
            if not (file.is_dir() or file.is_relative_to(path / ".git")):
                version = _hash_file(file) if hash_content else file.lstat().st_mtime_ns
                fingerprint.append((str(file), version, file.lstat().st_size))
    return fingerprint


def _hash_file(path: Path) -> str:
    """Return the digest of a regular file, or the target of a symlink."""
    if path.is_symlink():
        return os.readlink(path)
    # This import would slow the start-up of a tool without local requirements.
    import hashlib

    with open_regular_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _should_install_source(requirement: Requirement, user_requirements: list[Requirement]) -> bool:
    """Return whether to install `requirement` from its source, which a user's requirement takes precedence over.

    Raise `SetupFailure` if the tool imports a package that only the user can supply, and the user has not.
    """
    source = requirement.source
    if any(user_requirement.name == requirement.name for user_requirement in user_requirements):
        return False
    if isinstance(source, PathSource):
        return Path(source.path) not in map(get_local_path, user_requirements)
    # The package in a bare URL or path is unknown until it is built.
    if isinstance(source, SkippedSource) and source.description and all(other.name for other in user_requirements):
        message = (
            f"{requirement.origin} takes {requirement.name} from {source.description}, so it is installed only if you "
            f"specify it. If you trust it, pass --with {shlex.quote(source.suggestion)} or "
            "Executor(requirements=[...])."
        )
        if source.is_imported:
            raise SetupFailure(message)
        log_warning(message)
    return False


def _attach_hashes(user_requirement: Requirement, requirement_set: RequirementSet) -> Requirement:
    """Add the hashes in the fragment of the requirement's URL, or else those that the tool declares for that URL."""
    url_hashes = [
        f"{algorithm}:{digest}" for algorithm, digest in re.findall(r"[#&](sha\d+)=(\w+)", user_requirement.url)
    ]
    declared_hashes = [
        digest
        for requirement in requirement_set.requirements
        if requirement.url == user_requirement.url != ""
        for digest in requirement.hashes
    ]
    return replace(user_requirement, hashes=tuple(url_hashes or declared_hashes))


def _is_excluded(path: Path, source_root: Path) -> bool:
    # In a subdirectory, a file that is not hidden, such as `defaults.env`, is package data.
    is_secret = is_secret_file_name(path.name) and (path.parent == source_root or path.name.startswith("."))
    return is_secret or _EXCLUDED_PATH_PATTERN.search(str(path)) is not None
