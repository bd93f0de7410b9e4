"""Omits the requirements of a project's manifest that cannot be installed, if the tool does not import them.

A module name does not identify its distribution, and a library may load another one on demand. So every requirement
that can be installed within the `BuildBudget` is kept, and the tool's imports decide which failures are fatal.
"""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from toolrun_runtimes.environments.build_budget import BuildBudget
from toolrun_runtimes.environments.failure_causes import is_transient_failure
from toolrun_runtimes.environments.imported_packages import (
    has_unmatched_import,
    is_package_required,
    list_package_names,
    warn_about_omissions,
)
from toolrun_runtimes.environments.install_policy import apply_install_policy
from toolrun_runtimes.environments.requirements import Requirement, RequirementSet
from toolrun_runtimes.environments.tool_context import ToolContext
from toolrun_runtimes.launch import SetupFailure, SetupOptions


def omit_denied_requirements(
    requirement_set: RequirementSet, options: SetupOptions, context: ToolContext
) -> RequirementSet:
    """Return `requirement_set` without the omissible requirements that `apply_install_policy` rejects, and warn."""
    reasons = {}
    for requirement in requirement_set.requirements:
        try:
            apply_install_policy(RequirementSet((requirement,)), options.requirements, options.install)
        except SetupFailure as failure:
            if _is_omissible(requirement, context):
                reasons[requirement] = str(failure)
    # A denied package is still installed if an allowed one depends on it, and then its version and hashes apply.
    constraints = [requirement for requirement in reasons if not (requirement.url or requirement.extras)]
    return replace(
        omit_requirements(requirement_set, reasons), constraints=(*requirement_set.constraints, *constraints)
    )


def omit_requirements(requirement_set: RequirementSet, reasons: Mapping[Requirement, str]) -> RequirementSet:
    """Return `requirement_set` without the keys of `reasons`, and warn. The index never replaces an omitted URL."""
    warn_about_omissions([(_get_label(requirement), reason) for requirement, reason in reasons.items()])
    url_names = [_get_label(requirement) for requirement in reasons if requirement.url]
    inputs = requirement_set.resolver_inputs
    return replace(
        requirement_set,
        requirements=tuple(requirement for requirement in requirement_set.requirements if requirement not in reasons),
        resolver_inputs=replace(inputs, excluded_names=(*inputs.excluded_names, *url_names)),
    )


def create_build_budget(
    requirement_set: RequirementSet, options: SetupOptions, context: ToolContext
) -> BuildBudget | None:
    """Return the budget for the source builds that the tool may not need, or None if nothing can be omitted."""
    required_names = [item.name for item in requirement_set.requirements if not _is_omissible(item, context)]
    if options.is_strict or len(required_names) == len(requirement_set.requirements):
        return None
    imported_names = (name for module in context.library_importers or () for name in list_package_names(module))
    return BuildBudget((*required_names, *imported_names), options.timeout_seconds)


def find_uninstallable_requirements(
    requirement_set: RequirementSet,
    failure: SetupFailure,
    context: ToolContext,
    budget: BuildBudget | None,
    check_requirements: Callable[[RequirementSet, BuildBudget | None], list[str]],
) -> dict[Requirement, str]:
    """Return the requirements to omit after `failure`, with the error of each. The earlier of two in conflict is kept.

    `check_requirements` returns the packages that a subset resolves to, or raises `SetupFailure` if it cannot be
    installed. Return nothing if `budget` stopped only builds that the tool may need. Raise `SetupFailure` if no
    omission can help.
    """
    omissible_requirements = [item for item in requirement_set.requirements if _is_omissible(item, context)]
    if not budget or is_transient_failure(failure):
        raise failure
    omissible_set = set(omissible_requirements)
    kept_requirements = [item for item in requirement_set.requirements if item not in omissible_set]
    was_build_stopped = budget.is_exhausted
    needed_names = check_requirements(replace(requirement_set, requirements=tuple(kept_requirements)), None)
    budget.exempt_names.update(needed_names)
    package_names = {*needed_names, *(item.name for item in omissible_requirements)}
    if has_unmatched_import(package_names, context.library_importers or {}):
        # Any requirement could provide that module.
        budget = None
    reasons = {}
    # A bisection takes about 2 log(n) checks for each requirement that fails.
    pending_groups = [omissible_requirements]
    while pending_groups:
        group = pending_groups.pop()
        try:
            check_requirements(replace(requirement_set, requirements=(*kept_requirements, *group)), budget)
        except SetupFailure as group_failure:
            if is_transient_failure(group_failure):
                raise
            if len(group) == 1:
                reasons[group[0]] = str(group_failure)
            else:
                pending_groups += (group[len(group) // 2 :], group[: len(group) // 2])
        else:
            kept_requirements += group
    if not reasons and not was_build_stopped:
        raise failure
    return reasons


def _is_omissible(requirement: Requirement, context: ToolContext) -> bool:
    """Return whether `requirement` is not specific to the tool, and provides no module that the tool needs."""
    return requirement.is_shared and not is_package_required(_get_label(requirement), context.library_importers)


def _get_label(requirement: Requirement) -> str:
    """Return the package name. For a bare URL or path, return the name of its repository, directory or archive."""
    file_name = re.split(r"[?#]", requirement.url)[0].rstrip("/").rpartition("/")[2]
    # The last component of a URL without a path is its host, which may follow credentials.
    match = re.match(r"[A-Za-z0-9]+([-_][A-Za-z]\w*)*", file_name) if requirement.url.count("/") != 2 else None
    return requirement.name or (match[0].lower().replace("_", "-") if match else "unnamed")
