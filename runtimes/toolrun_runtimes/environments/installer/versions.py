"""Translates a project's `ResolverInputs` to uv's settings, and checks the result against its lock files.

uv resolves the declared requirements from the user's index, so a lock file adds no package. A current lock file pins
every version. A stale one only supplies preferences, and so does any lock file if the user or an adapter adds a
requirement. In both cases, a release that is locked must match the locked hashes.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import packaging.requirements
from packaging.version import Version

from toolrun_runtimes.environments.installer.uv import UvFailure, UvRunner
from toolrun_runtimes.environments.lock_files import LockedPackage, get_lock_command, parse_lock_file
from toolrun_runtimes.environments.requirement_parser import evaluate_marker, split_marker
from toolrun_runtimes.environments.requirements import LockFile, Requirement, RequirementSet
from toolrun_runtimes.formatting import log_warning_once
from toolrun_runtimes.launch import SetupFailure

# The second alternative is the error of `build_wheel`, because uv identifies a source distribution only by its URL.
_HASH_MISMATCH_PATTERN = re.compile(
    r"(?:Hash mismatch for `|Cannot build (?=\S+ from source\. Output of uv:.*Hash mismatch))([\w.-]+)==([\w.!+-]+)",
    re.DOTALL,
)


class VersionSelector:
    """Resolves the requirements of one installation. The constructor raises `SetupFailure` for a malformed lock."""

    def __init__(self, requirement_set: RequirementSet, python_version: tuple[int, ...]) -> None:
        self._requirement_set = requirement_set
        self._inputs = requirement_set.resolver_inputs
        self._python_version = python_version
        # The releases of each package that apply to this interpreter, with their lock files.
        self._releases: dict[str, list[tuple[LockedPackage, LockFile]]] = defaultdict(list)
        for lock_file in self._inputs.lock_files:
            for package in parse_lock_file(lock_file):
                if any(evaluate_marker(marker, python_version) for marker in package.markers or [""]):
                    self._releases[package.name].append((package, lock_file))
        self._stale_reason = self._find_stale_reason()
        declared_requirements = {item for lock in self._inputs.lock_files for item in lock.declared_requirements}
        self._has_added_requirements = not declared_requirements.issuperset(requirement_set.requirements)

    def resolve_packages(
        self, uv: UvRunner, requirement_lines: list[str], url_names: Collection[str], **settings: object
    ) -> list[dict[str, Any]]:
        """Call `uv.resolve_packages` with the project's settings. `url_names` are the packages given by URL or path."""
        inputs = self._inputs
        versions = {
            name: {package.version for package, _ in releases}
            for name, releases in self._releases.items()
            if name not in url_names
        }
        constraints = [constraint.pep508_string for constraint in self._requirement_set.constraints]
        constraints += [
            constraint.pep508_string for constraint in inputs.constraints if constraint.name not in url_names
        ]

        def resolve_with_pins(pins: list[str]) -> list[dict[str, Any]]:
            return uv.resolve_packages(
                requirement_lines,
                preferences=[(name, version) for name in versions for version in versions[name]],
                constraint_dependencies=constraints + pins,
                override_dependencies=[item.pep508_string for item in inputs.overrides if item.name not in url_names],
                exclude_dependencies=[name for name in inputs.excluded_names if name not in url_names],
                **settings,
            )

        if not versions or self._stale_reason or self._has_added_requirements:
            packages = resolve_with_pins([])
        else:
            try:
                packages = resolve_with_pins(
                    [f"{name}=={min(found)}" for name, found in versions.items() if len(found) == 1]
                )
            except UvFailure as failure:
                if failure.is_build_blocked:
                    raise
                # The metadata of a path source, a constraint or an extra can also contradict the lock.
                packages = resolve_with_pins([])
                self._check_releases_exist(uv, packages)
        self._warn_if_stale([package for package in packages if package["name"] not in url_names])
        return list(map(self._remove_unlocked_wheels, packages))

    def get_locked_hashes(self, name: str, version: str) -> set[str]:
        """Return the hashes of the files of a release, or an empty set if it is not locked."""
        return {digest for package, _ in self._find_releases(name, version) for digest in package.hashes}

    @contextmanager
    def explain_hash_mismatch(self) -> Iterator[None]:
        """Replace uv's report that a locked release has another hash with an error that names the lock file."""
        try:
            yield
        except SetupFailure as failure:
            match = _HASH_MISMATCH_PATTERN.search(str(failure))
            if not (match and (releases := self._find_releases(match[1], match[2]))):
                raise
            lock_file = releases[0][1]
            raise SetupFailure(
                f"Hash mismatch: the file of {match[1]}=={match[2]} on your index is not one that {lock_file.path} "
                "records. Check that your index (UV_DEFAULT_INDEX, UV_INDEX) is the one that the project was locked "
                f"with. If you trust the file, delete the lock file and run `{get_lock_command(lock_file)}`."
            ) from None

    def _find_releases(self, name: str, version: str) -> list[tuple[LockedPackage, LockFile]]:
        return [release for release in self._releases.get(name, ()) if Version(release[0].version) == Version(version)]

    def _find_stale_reason(self) -> str:
        """Describe a declared requirement that no locked release satisfies, or return an empty string."""
        exempt_names = {*self._inputs.excluded_names, *(override.name for override in self._inputs.overrides)}
        for lock_file in self._inputs.lock_files:
            for requirement in lock_file.declared_requirements:
                is_from_index = not (requirement.url or requirement.source or requirement.name in exempt_names)
                if is_from_index and not self._is_satisfied(requirement):
                    return f"it does not satisfy {requirement.pep508_string} ({requirement.origin})"
        return ""

    def _is_satisfied(self, requirement: Requirement) -> bool:
        specifier = packaging.requirements.Requirement(requirement.pep508_string).specifier
        return not evaluate_marker(split_marker(requirement)[1], self._python_version) or any(
            specifier.contains(package.version, prereleases=True)
            for package, _ in self._releases.get(requirement.name, ())
        )

    def _check_releases_exist(self, uv: UvRunner, packages: list[dict[str, Any]]) -> None:
        """Raise `SetupFailure` if `packages` differ from the lock because the index lacks a locked release."""
        for package in packages:
            releases = self._releases.get(package["name"])
            if releases and "version" in package and not self._find_releases(package["name"], package["version"]):
                pin, lock_file = f"{package['name']}=={releases[0][0].version}", releases[0][1]
                try:
                    uv.resolve_packages([pin], "--no-deps")
                except UvFailure as failure:
                    if not failure.is_build_blocked:
                        raise SetupFailure(
                            f"Cannot install {pin}, which {lock_file.path} pins. {failure}\nCheck your index "
                            "(UV_DEFAULT_INDEX, UV_INDEX), select another interpreter with --python, or delete the "
                            f"lock file and run `{get_lock_command(lock_file)}`."
                        ) from None

    def _warn_if_stale(self, packages: list[dict[str, Any]]) -> None:
        reasons = [self._stale_reason] + [
            f"it lacks {package['name']}=={package['version']}"
            for package in packages
            if not self._has_added_requirements
            and "version" in package
            and not self._find_releases(package["name"], package["version"])
        ]
        for lock_file in {lock_file.path: lock_file for lock_file in self._inputs.lock_files}.values():
            if reason := next(filter(None, reasons), None):
                log_warning_once(
                    f"{lock_file.path} is stale: {reason}. Its versions are used only as preferences. "
                    f"Run `{get_lock_command(lock_file)}` to update it."
                )

    def _remove_unlocked_wheels(self, package: dict[str, Any]) -> dict[str, Any]:
        """Select the locked sdist of a release whose only compatible wheels were published after it was locked."""
        hashes = self.get_locked_hashes(package["name"], package["version"]) if "version" in package else set()

        def is_locked(artifact: dict[str, Any]) -> bool:
            return any(f"{algorithm}:{digest}" in hashes for algorithm, digest in artifact.get("hashes", {}).items())

        wheels = package.get("wheels", ())
        if is_locked(package.get("sdist", {})) and all(
            wheel.get("hashes") and not is_locked(wheel) for wheel in wheels
        ):
            return {key: value for key, value in package.items() if key != "wheels"}
        return package
