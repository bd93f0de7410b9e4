"""Creates a venv from a `RequirementSet`, and shows the progress on the terminal.

uv installs only wheels. Each package that lacks one is first built in the sandbox.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

import packaging.requirements
from msgspec.structs import replace
from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from toolrun_runtimes.environments import venv
from toolrun_runtimes.environments.failure_causes import is_transient_failure
from toolrun_runtimes.environments.imported_packages import extract_package_name
from toolrun_runtimes.environments.install_policy import build_policy_error, build_url_requirement_error, get_local_path
from toolrun_runtimes.environments.installer.progress import show_progress
from toolrun_runtimes.environments.installer.source_builds import build_wheel, extract_path_source, read_wheel_metadata
from toolrun_runtimes.environments.installer.uv import UvFailure, UvRunner
from toolrun_runtimes.environments.installer.versions import VersionSelector
from toolrun_runtimes.environments.requirement_parser import evaluate_marker, parse_requirement
from toolrun_runtimes.environments.requirements import Requirement, RequirementSet, append_hash_options
from toolrun_runtimes.environments.venv import InstallJob
from toolrun_runtimes.file_io import delete_tree
from toolrun_runtimes.formatting import log_warning_once, sanitize_build_output
from toolrun_runtimes.launch import SetupFailure


def install_requirements(requirement_set: RequirementSet, output_directory: Path, job: InstallJob) -> None:
    """Create a venv with `requirement_set` at `output_directory/venv`, or raise `SetupFailure`."""
    prefix, working_directory = output_directory / "venv", output_directory / "work"
    if requirement_set.ignored_options:
        ignored_options = sanitize_build_output(", ".join(requirement_set.ignored_options))
        log_warning_once(
            f"Ignoring {ignored_options}: only your own index settings apply. Set UV_INDEX to add another index."
        )
    with show_progress(f"Installing {_summarize_requirements(requirement_set)}") as report_progress:
        # The staging prefix has no interpreter. So uv never starts one that would run the packages' .pth files, and
        # no package can write a file through the interpreter's symlink.
        staging_prefix = working_directory / "staged"
        venv.create_venv_directories(staging_prefix, job.python)
        with _explain_uv_failure(requirement_set):
            uv = UvRunner(job, working_directory, prefix, report_progress)
            _Installation(requirement_set, uv).install_packages(staging_prefix)
        delete_tree(prefix)
        staging_prefix.rename(prefix)
        delete_tree(working_directory)
        venv.write_venv_launchers(prefix, job.python)


def check_requirements(requirement_set: RequirementSet, job: InstallJob) -> list[str]:
    """Return the packages that `requirement_set` resolves to, after their source builds. Install nothing."""
    with (
        TemporaryDirectory(prefix="toolrun-", ignore_cleanup_errors=True) as directory,
        show_progress(f"Checking {_summarize_requirements(requirement_set)}") as report_progress,
        _explain_uv_failure(requirement_set),
    ):
        working_directory = Path(directory).resolve()
        uv = UvRunner(job, working_directory, working_directory / "venv", report_progress)
        return list(map(extract_package_name, _Installation(requirement_set, uv).prepare_wheel_lines()))


class _Installation:
    """Resolves one `RequirementSet` to wheels, and installs them."""

    def __init__(self, requirement_set: RequirementSet, uv: UvRunner) -> None:
        self._requirement_set = requirement_set
        self._uv = uv
        self._version_selector = VersionSelector(requirement_set, uv.job.python.version)
        # The wheel URL of each package that the user specified by URL or path.
        self._wheel_urls: dict[str, str] = {}
        # The expected hashes of those wheels. Empty for a wheel built from source, which is verified on download.
        self._wheel_hashes: dict[str, tuple[str, ...]] = {}
        # Entries for uv's `dependency-metadata` setting, so that uv need not run package code to obtain them.
        self._dependency_metadata: list[dict[str, object]] = []
        self._reported_releases: set[str] = set()

    def install_packages(self, prefix: Path) -> None:
        """Install the requirements and their dependencies under `prefix`."""
        if wheel_lines := self.prepare_wheel_lines():
            self._uv.report_progress("downloading")
            arguments = ["install", "--no-build", "--no-deps", f"--prefix={prefix}", "-r"]
            with self._version_selector.explain_hash_mismatch():
                self._uv.run_pip(arguments, wheel_lines, self._uv.cache_directory)

    def prepare_wheel_lines(self) -> list[str]:
        """Resolve the requirements, build the missing wheels, and return a requirement line for each package."""
        requirement_lines = [
            requirement.pep508_string for requirement in self._requirement_set.requirements if not requirement.url
        ] + self._prepare_url_requirements()
        with self._version_selector.explain_hash_mismatch():
            packages = self._resolve_packages(requirement_lines)
            for package in packages:
                if "sdist" in package and "wheels" not in package:
                    self._report_missing_wheel(package["name"], package["version"])
            return list(map(self._prepare_wheel_line, packages))

    def _prepare_url_requirements(self) -> list[str]:
        """Return a line that points to a wheel for each URL or path requirement. Build those that are not wheels."""
        requirement_lines, local_wheels = [], []
        # Several members of a workspace can require the same path source.
        built_wheels: dict[tuple[str, str, tuple[str, ...]], Path] = {}
        for declaration in (requirement for requirement in self._requirement_set.requirements if requirement.url):
            requirement = extract_path_source(declaration, self._uv.working_directory)
            file_name = unquote(urlsplit(requirement.url).path).rpartition("/")[2]
            is_wheel = file_name.endswith(".whl")
            build_key = (requirement.name, requirement.url, requirement.hashes)
            if not is_wheel and build_key not in built_wheels:
                built_wheels[build_key] = build_wheel(requirement, self._uv.working_directory, self._uv)
            wheel_path = get_local_path(requirement) if is_wheel else built_wheels[build_key]
            name = _parse_wheel_name(wheel_path.name if wheel_path else file_name)
            self._wheel_urls[name] = wheel_path.as_uri() if wheel_path else requirement.url
            self._wheel_hashes[name] = requirement.hashes if is_wheel else ()
            marker = _parse_marker(requirement)
            requirement_lines.append(
                f"{name}[{','.join(requirement.extras)}] @ {self._wheel_urls[name]}" + f" ; {marker}" * bool(marker)
            )
            if wheel_path:
                local_wheels.append((wheel_path, declaration))
        for wheel_path, declaration in local_wheels:
            metadata = read_wheel_metadata(wheel_path, declaration.extras, self._wheel_urls)
            if declaration.source:
                dependencies = list(map(self._remove_source_specifier, metadata["requires-dist"]))
                metadata["requires-dist"] = self._select_allowed_dependencies(declaration, dependencies)
            self._dependency_metadata.append(metadata)
        return requirement_lines

    def _remove_source_specifier(self, text: str) -> str:
        """Remove the version range from a dependency on a source, as uv does. Its version may be `0+unknown`."""
        dependency = packaging.requirements.Requirement(text)
        if extract_package_name(text) in self._wheel_urls:
            dependency.specifier = SpecifierSet()
        return str(dependency)

    def _select_allowed_dependencies(self, path_source: Requirement, dependencies: list[str]) -> list[str]:
        """Return the `dependencies` that the policy allows. Raise `SetupFailure` if `path_source` needs another.

        The project declares them, and can give its path source the name of any allowed package.
        """
        inputs = self._requirement_set.resolver_inputs
        if not inputs.allowed_names:
            return dependencies
        allowed_names = {*inputs.allowed_names, *inputs.excluded_names, *self._wheel_urls}
        denied_dependencies = [text for text in dependencies if extract_package_name(text) not in allowed_names]
        if denied_names := [
            extract_package_name(text)
            for text in denied_dependencies
            for marker in [packaging.requirements.Requirement(text).marker]
            if any(
                evaluate_marker(str(marker or ""), self._uv.job.python.version, extra)
                for extra in ("", *path_source.extras)
            )
        ]:
            raise build_policy_error(f"The path source {path_source.name}", denied_names, inputs.allowed_names)
        return [text for text in dependencies if text not in denied_dependencies]

    def _resolve_packages(self, requirement_lines: list[str]) -> list[dict[str, Any]]:
        """Return the locked packages. Whenever uv fails on a blocked build, run that build in the sandbox and retry."""
        handled_errors = set()
        while True:
            self._uv.report_progress("resolving")
            try:
                return self._version_selector.resolve_packages(
                    self._uv, requirement_lines, self._wheel_urls, dependency_metadata=self._dependency_metadata
                )
            except UvFailure as failure:
                match = re.search(r"Failed to [a-z ]*build `([\w.-]+)==([\w.!+-]+)`", failure.output)
                if not match or not failure.is_build_blocked or match[0] in handled_errors:
                    raise
            handled_errors.add(match[0])
            self._report_missing_wheel(match[1], match[2])
            wheel_path = self._get_or_build_wheel(match[1], match[2])
            self._dependency_metadata.append(
                read_wheel_metadata(wheel_path, (), self._wheel_urls) | {"version": match[2]}
            )

    def _report_missing_wheel(self, name: str, version: str) -> None:
        """Call the job's `on_missing_wheel`, once for each release."""
        job, release = self._uv.job, f"{name}=={version}"

        def has_wheel(python_version: str) -> bool:
            try:
                self._uv.resolve_packages([release], "--no-deps", "--no-build", f"--python-version={python_version}")
            except UvFailure as failure:
                if is_transient_failure(failure):
                    raise
                return False
            return True

        if job.on_missing_wheel and not job.build_stack and release not in self._reported_releases:
            self._reported_releases.add(release)
            job.on_missing_wheel(job.python, release, has_wheel)

    def _prepare_wheel_line(self, package: dict[str, Any]) -> str:
        """Return the requirement line that installs the locked `package` from a wheel, and build one if necessary."""
        name = package["name"]
        if name in self._wheel_urls:
            return append_hash_options(f"{name} @ {self._wheel_urls[name]}", self._wheel_hashes[name])
        if "wheels" in package:
            return str(self._pin_requirement(name, package["version"]))
        if "sdist" in package:
            return f"{name} @ {self._get_or_build_wheel(name, package['version']).as_uri()}"
        raise build_url_requirement_error("A wheel that you specified", name)

    def _pin_requirement(self, name: str, version: str) -> Requirement:
        """Return `name==version`, with every hash that is declared for `name`, or else those in the lock file."""
        declarations = (*self._requirement_set.requirements, *self._requirement_set.constraints)
        hashes = {digest for requirement in declarations if requirement.name == name for digest in requirement.hashes}
        return parse_requirement(
            f"{name}=={version}", "The index", hashes or self._version_selector.get_locked_hashes(name, version)
        )

    def _get_or_build_wheel(self, name: str, version: str) -> Path:
        """Return the cached wheel of a release that has only an sdist. No other package's build can modify it."""
        requirement, job = self._pin_requirement(name, version), self._uv.job
        if requirement.pep508_string in job.build_stack:
            raise SetupFailure(
                f"{requirement.pep508_string} has a circular build dependency on itself. Pass a wheel of it to --with."
            )

        key = job.compute_cache_key(RequirementSet((requirement,)))

        def build_entry(output_directory: Path) -> None:
            def build_with_deadline(deadline: float) -> None:
                uv = copy(self._uv)
                uv.job = replace(job, deadline=deadline, build_budget=None)
                build_wheel(requirement, output_directory, uv)

            if job.build_budget and not job.build_stack:
                job.build_budget.run_build(name, key, job.deadline, build_with_deadline)
            else:
                build_with_deadline(job.deadline)

        return next(job.get_or_build_entry("wheels", key, build_entry).iterdir())


def _parse_wheel_name(file_name: str) -> str:
    """Return the normalized package name in a wheel's `file_name`."""
    try:
        return parse_wheel_filename(file_name)[0]
    except InvalidWheelFilename as error:
        raise SetupFailure(sanitize_build_output(f"{file_name} is not a valid wheel: {error}")) from None


def _parse_marker(requirement: Requirement) -> Marker | None:
    try:
        return packaging.requirements.Requirement(requirement.pep508_string).marker
    except packaging.requirements.InvalidRequirement:
        # A bare URL or path has no marker.
        return None


def _summarize_requirements(requirement_set: RequirementSet) -> str:
    names = list(
        dict.fromkeys(
            requirement.name or sanitize_build_output(requirement.url) for requirement in requirement_set.requirements
        )
    )
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


@contextmanager
def _explain_uv_failure(requirement_set: RequirementSet) -> Iterator[None]:
    """Convert a `UvFailure` to an error that names the requirements and the remedy."""
    try:
        yield
    except UvFailure as failure:
        summary = _summarize_requirements(requirement_set)
        raise SetupFailure(f"Cannot install {summary}. {failure}\n{_suggest_fix(failure, requirement_set)}") from None


def _suggest_fix(failure: UvFailure, requirement_set: RequirementSet) -> str:
    if re.search("No space left|quota exceeded|Read-only file system", failure.output):
        return "Free disk space for toolrun's cache, or set TOOLRUN_CACHE_DIR to a writable directory."
    requirements = requirement_set.requirements
    mentioned_origins = [
        requirement.origin for requirement in requirements if requirement.name and requirement.name in failure.output
    ]
    origins = "; ".join(
        list(dict.fromkeys(mentioned_origins or (requirement.origin for requirement in requirements)))[:5]
    )
    return f"Check the requirements ({origins}), and that your index (UV_DEFAULT_INDEX, UV_INDEX) is reachable."
