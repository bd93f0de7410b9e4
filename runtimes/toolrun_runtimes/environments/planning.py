"""Provides a venv for a tool's requirements, on another interpreter or without some of them if that is necessary.

Such a deviation takes several resolutions to find, so it is stored in the cache as a *plan*. Later runs follow the plan
without uv or network access. Requirements that install as declared have no plan.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from toolrun_runtimes import build_cache
from toolrun_runtimes.environments.failure_causes import is_killed_build
from toolrun_runtimes.environments.interpreters import inspect_python
from toolrun_runtimes.environments.requirements import Requirement, RequirementSet
from toolrun_runtimes.environments.tool_context import ToolContext
from toolrun_runtimes.environments.venv import InstallJob
from toolrun_runtimes.environments.wheel_search import WheelSearch
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.launch import Interpreter, SetupFailure

if TYPE_CHECKING:
    from toolrun_runtimes.environments.build_budget import BuildBudget

_PLAN_KIND = "plans"
_PLAN_FILE_NAME = "plan.json"


class _Plan(msgspec.Struct, frozen=True):
    """How the installation deviates from the preferred interpreter and the declared requirements."""

    executable: str
    # The error of each omitted requirement, by `_get_requirement_key`.
    omissions: dict[str, str] = {}


class EnvironmentPlanner:
    """Finds or builds the venv for `requirement_set`, to which the install policy has been applied.

    `preferred_job` is for the preferred interpreter, and `create_job` prepares another one. If `is_python_fixed` is
    true, no other interpreter is used.
    """

    def __init__(
        self,
        requirement_set: RequirementSet,
        context: ToolContext,
        preferred_job: InstallJob,
        is_python_fixed: bool,
        create_job: Callable[[Interpreter], InstallJob],
    ) -> None:
        self._requirement_set = requirement_set
        self._context = context
        self._preferred_job = preferred_job
        self._is_python_fixed = is_python_fixed
        self._create_job = create_job
        self._wheel_search = WheelSearch(requirement_set, preferred_job, is_python_fixed, create_job)

    def get_or_build_venv(self) -> tuple[Interpreter, Path]:
        """Return the interpreter and the prefix of the venv, or raise `SetupFailure`."""
        venv_key = self._preferred_job.compute_cache_key(self._requirement_set)
        base_key = build_cache.compute_cache_key(venv_key, self._requirement_set.requires_python, self._is_python_fixed)
        # Which requirements may be omitted depends on the tool.
        omission_key = build_cache.compute_cache_key(
            base_key,
            sorted(self._context.library_importers or ()),
            sorted(str(item) for item in self._requirement_set.requirements if not item.is_shared),
        )
        complete_plan, base_key = _read_plan(base_key)
        partial_plan, omission_key = _read_plan(omission_key)
        is_strict = self._preferred_job.options.is_strict
        if partial_plan and (is_strict or build_cache.find_entry("venvs", venv_key)):
            partial_plan = None
        if plan := complete_plan or partial_plan:
            job = self._create_job(inspect_python(plan.executable))
            return job.python, job.get_or_build_venv(self._apply_omissions(plan.omissions))
        omissions: dict[str, str] = {}
        budget = None if build_cache.find_entry("venvs", venv_key) else self._create_build_budget()
        try:
            python, prefix = self._install_venv(self._requirement_set, budget)
        except SetupFailure as failure:
            if is_strict:
                raise
            omissions = self._find_omissions(failure, budget)
            python, prefix = self._install_venv(self._apply_omissions(omissions))
        if has_switched := python.executable != self._preferred_job.python.executable:
            log_warning(
                f"Using Python {python.minor_version}, because some requirements have no wheel for Python "
                f"{self._preferred_job.python.minor_version}. To select a version, use --python or .python-version."
            )
        if (has_switched or omissions) and not any(map(is_killed_build, omissions.values())):
            content = msgspec.json.encode(_Plan(python.executable, omissions))

            def write_plan(directory: Path) -> None:
                (directory / _PLAN_FILE_NAME).write_bytes(content)

            self._preferred_job.get_or_build_entry(_PLAN_KIND, omission_key if omissions else base_key, write_plan)
        return python, prefix

    def _create_build_budget(self) -> BuildBudget | None:
        # Most runs find a cached venv, so this import is deferred.
        from toolrun_runtimes.environments.partial_install import create_build_budget

        return create_build_budget(self._requirement_set, self._preferred_job.options, self._context)

    def _install_venv(
        self, requirement_set: RequirementSet, budget: BuildBudget | None = None
    ) -> tuple[Interpreter, Path]:
        return self._wheel_search.run_step(
            lambda job: (job.python, replace(job, build_budget=budget).get_or_build_venv(requirement_set))
        )

    def _find_omissions(self, failure: SetupFailure, budget: BuildBudget | None) -> dict[str, str]:
        # The installer is slow to import.
        from toolrun_runtimes.environments.installer.install import check_requirements
        from toolrun_runtimes.environments.partial_install import find_uninstallable_requirements

        reasons = find_uninstallable_requirements(
            self._requirement_set,
            failure,
            self._context,
            budget,
            lambda subset, subset_budget: self._wheel_search.run_step(
                lambda job: check_requirements(subset, replace(job, build_budget=subset_budget))
            ),
        )
        return {
            _get_requirement_key(requirement): f"{reason} To try again, run `toolrun cache prune`."
            for requirement, reason in reasons.items()
        }

    def _apply_omissions(self, omissions: dict[str, str]) -> RequirementSet:
        """Return the requirements that are not in `omissions`, and warn about the others."""
        if not omissions:
            return self._requirement_set
        # Most tools omit nothing, so this import is deferred.
        from toolrun_runtimes.environments.partial_install import omit_requirements

        keys = {requirement: _get_requirement_key(requirement) for requirement in self._requirement_set.requirements}
        reasons = {requirement: omissions[key] for requirement, key in keys.items() if key in omissions}
        return omit_requirements(self._requirement_set, reasons)


def _get_requirement_key(requirement: Requirement) -> str:
    """Return a hash, because a URL may contain credentials. An equal requirement of the tool itself has another."""
    return build_cache.compute_cache_key(str(requirement), requirement.is_shared)


def _read_plan(key: str) -> tuple[_Plan | None, str]:
    """Return the plan for `key`, or None, and the key under which to store a new one.

    A cache entry cannot be replaced, so the successor of a plan whose interpreter was removed has a derived key.
    """
    while directory := build_cache.find_entry(_PLAN_KIND, key):
        with suppress(OSError, msgspec.DecodeError):
            plan = msgspec.json.decode((directory / _PLAN_FILE_NAME).read_bytes(), type=_Plan)
            if os.path.exists(plan.executable):
                return plan, key
        key = build_cache.compute_cache_key(key)
    return None, key
