"""Selects the interpreter for which the requirements have wheels, so that no source build is needed.

The installation starts on the preferred interpreter. Before it builds a release from the index, it checks which other
interpreters have a wheel of that release, and restarts on the newest of those. Each restart narrows the candidates.
"""

import re
from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from toolrun_runtimes.environments.failure_causes import is_transient_failure
from toolrun_runtimes.environments.interpreters import list_allowed_versions, list_matching_pythons
from toolrun_runtimes.environments.requirements import RequirementSet
from toolrun_runtimes.environments.venv import InstallJob
from toolrun_runtimes.formatting import log_warning_once
from toolrun_runtimes.launch import Interpreter, SetupFailure

# uv has no machine-readable errors. These phrases mean that another interpreter may have a solution.
_INCOMPATIBLE_PYTHON_PATTERN = r"matching Python (ABI|version|implementation) tag|current Python version \("


class _WheelFound(Exception):
    """Ends an installation before a source build, because other interpreters have a wheel of that release."""


class WheelSearch:
    """Runs an installation step with `preferred_job`, or on another interpreter that satisfies `requirement_set`.

    `create_job` prepares an interpreter. If `is_python_fixed` is true, other interpreters are only suggested.
    """

    def __init__(
        self,
        requirement_set: RequirementSet,
        preferred_job: InstallJob,
        is_python_fixed: bool,
        create_job: Callable[[Interpreter], InstallJob],
    ) -> None:
        self._requirement_set = requirement_set
        self._preferred_job = preferred_job
        self._is_python_fixed = is_python_fixed
        self._create_job = create_job
        # The minor versions that must not be tried again in this step.
        self._excluded_versions: set[str] = set()
        # How to avoid the most recent source build. Empty if no other Python version has a wheel.
        self._suggestion = ""

    def run_step[T](self, step: Callable[[InstallJob], T]) -> T:
        """Call `step` with a job for one interpreter after another, and return its first result.

        If no interpreter has every wheel, the first one that needed a source build runs it.
        """
        self._excluded_versions = set()
        job: InstallJob | None = self._preferred_job
        fallback_job, failures = None, []
        while job:
            self._excluded_versions.add(job.python.minor_version)
            try:
                return self._run_job(step, job)
            except _WheelFound:
                fallback_job = fallback_job or job
            except SetupFailure as failure:
                if is_transient_failure(failure) or not re.search(_INCOMPATIBLE_PYTHON_PATTERN, str(failure)):
                    raise
                failures.append(failure)
            job = self._create_next_job()
        if fallback_job:
            return self._run_job(step, fallback_job)
        raise SetupFailure(f"{failures[0]}{self._suggest_version_from_tags(failures[0])}")

    def _run_job[T](self, step: Callable[[InstallJob], T], job: InstallJob) -> T:
        self._suggestion = ""
        try:
            return step(replace(job, on_missing_wheel=self._handle_missing_wheel))
        except SetupFailure as failure:
            if self._suggestion:
                raise SetupFailure(f"{failure}\n{self._suggestion}") from None
            raise

    def _create_next_job(self) -> InstallJob | None:
        for python in self._list_candidates():
            try:
                return self._create_job(python)
            except SetupFailure as failure:
                if is_transient_failure(failure):
                    raise
                # msgspec cannot be installed for it.
                self._excluded_versions.add(python.minor_version)
        return None

    def _handle_missing_wheel(self, python: Interpreter, release: str, has_wheel: Callable[[str], bool]) -> None:
        """Raise `_WheelFound` if a candidate has a wheel of `release`. Otherwise warn if any Python version has one."""
        candidate_versions = {candidate.minor_version for candidate in self._list_candidates()}
        versions = [
            version
            for version in list_allowed_versions(self._requirement_set)
            if version != python.minor_version and has_wheel(version)
        ]
        if candidate_versions.intersection(versions):
            self._excluded_versions |= candidate_versions.difference(versions)
            raise _WheelFound
        if versions := [version for version in versions if version not in self._excluded_versions]:
            self._suggestion = (
                f"{release} has no wheel for Python {python.minor_version}. {self._suggest_version(versions)}"
            )
            log_warning_once(f"Building from source, which may take minutes. {self._suggestion}")

    def _suggest_version_from_tags(self, failure: SetupFailure) -> str:
        """Return a line that suggests a Python version among the wheel tags in `failure`, or an empty string."""
        tagged_versions = {f"3.{minor}" for minor in re.findall(r"`cp3(\d+)`", str(failure))} - self._excluded_versions
        versions = [version for version in list_allowed_versions(self._requirement_set) if version in tagged_versions]
        return f"\n{self._suggest_version(versions)}" if versions else ""

    def _suggest_version(self, versions: list[str]) -> str:
        """Return the sentence that explains how to run on one of `versions`, which are sorted newest first."""
        if version := next((version for version in versions if version in self._installed_pythons), None):
            return f"Python {version} has a wheel: pass `--python {version}`."
        selection = f", and pass `--python {versions[0]}`" * self._is_python_fixed
        return f"Python {versions[0]} has a wheel: run `uv python install {versions[0]}`{selection}."

    def _list_candidates(self) -> list[Interpreter]:
        if self._is_python_fixed:
            return []
        return [python for version, python in self._installed_pythons.items() if version not in self._excluded_versions]

    @cached_property
    def _installed_pythons(self) -> dict[str, Interpreter]:
        """The best interpreter of each minor version, newest first. Free-threaded builds need other wheels."""
        pythons: dict[str, Interpreter] = {}
        for python in list_matching_pythons(self._requirement_set):
            if not python.abi_name.endswith("t"):
                pythons.setdefault(python.minor_version, python)
        return pythons
