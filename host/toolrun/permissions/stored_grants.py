"""Adds the grants that are stored for a tool's code to the policy of a worker that is starting.

The store is read and the code is hashed for each worker. A worker that starts after `toolrun revoke`, or with edited
code, therefore receives no stored grant, even in a long-running executor.
"""

import os
from contextlib import suppress

from msgspec import Struct

from toolrun.errors import InvalidPolicy
from toolrun.permissions.grant_store import StoredGrant, read_grants
from toolrun.permissions.path_grants import ApprovedPath
from toolrun.permissions.permission import Permission, add_permissions
from toolrun.policy import Policy
from toolrun_runtimes.base import ToolGroup
from toolrun_runtimes.formatting import log_warning_once, quote_shell_argument
from toolrun_worker.paths import is_under_any, resolve_symlinks

# Logs each distinct message once per process, instead of once per worker.


class AppliedGrants(Struct, frozen=True):
    """The effective policy, and the code to which it applies."""

    policy: Policy
    tool_group: ToolGroup
    # The hash that `tool_group` must still have after its worker has loaded it. None if the code is pinned.
    expected_hash: str | None


def apply_stored_grants(tool_group: ToolGroup, policy: Policy, cwd: str) -> AppliedGrants | None:
    """Add the stored grants that match the current code of `tool_group` to `policy`. Return None if none match.

    A grant covers one tool scope group. A worker for several of those gets only the permissions that all of them have.
    """
    stored_grants = _read_grants_or_warn()
    if not any(grant.tool in tool_group.tool_names for grant in stored_grants):
        return None
    # Hashed first, so that the check after startup detects any change since the comparisons below.
    hashes_by_group = {group: group.compute_grant_hash() for group in (tool_group, *tool_group.get_fallback_groups())}
    approved_group = tool_group
    permission_lists = []
    for group in tool_group.get_tool_scope_groups():
        grants, matched_group = _find_current_grants(group, stored_grants)
        if not grants:
            return None
        if matched_group is not group:
            approved_group = list(hashes_by_group)[-1]
        permission_lists.append(_select_permissions(grants, policy, cwd))
    common_permissions = set(permission_lists[0]).intersection(*permission_lists)
    try:
        policy = add_permissions(policy, [item for item in permission_lists[0] if item in common_permissions])
    except InvalidPolicy as error:
        tool_name = tool_group.tool_names[0]
        raise InvalidPolicy(
            f"The stored grant of `{tool_name}` conflicts with its policy. {error} To delete the grant, run "
            f"`toolrun revoke {quote_shell_argument(tool_name)}`.",
            tool=tool_name,
        ) from None
    if pinned_group := approved_group.pin_code(hashes_by_group[approved_group]):
        return AppliedGrants(policy, pinned_group, expected_hash=None)
    return AppliedGrants(policy, approved_group, expected_hash=hashes_by_group[approved_group])


def find_stored_permissions(tool_group: ToolGroup) -> frozenset[Permission]:
    """Return the permissions that are stored for the current code of `tool_group`, which is a tool scope group."""
    grants, _ = _find_current_grants(tool_group, _read_grants_or_warn())
    return frozenset(permission for grant in grants for permission in grant.permissions)


def find_approvable_groups(tool_group: ToolGroup) -> dict[str, ToolGroup]:
    """Map each hash that a current grant may have to the group that it covers. The first is that of `tool_group`."""
    groups_by_hash: dict[str, ToolGroup] = {}
    for candidate in (tool_group, *tool_group.get_fallback_groups()):
        groups_by_hash.setdefault(candidate.compute_grant_hash(), candidate)
    return groups_by_hash


def _read_grants_or_warn() -> list[StoredGrant]:
    try:
        return read_grants()
    except InvalidPolicy as error:
        log_warning_once(f"Ignoring all stored grants. {error}")
        return []


def _find_current_grants(
    tool_group: ToolGroup, stored_grants: list[StoredGrant]
) -> tuple[list[StoredGrant], ToolGroup]:
    """Return the grants that apply, which all have the same hash, and the group that this hash covers."""
    grants = [grant for grant in stored_grants if grant.is_for_group(tool_group)]
    groups_by_hash = find_approvable_groups(tool_group) if grants else {}
    matched_hash = next(
        (grant_hash for grant_hash in groups_by_hash if any(grant.content == grant_hash for grant in grants)), ""
    )
    for grant in grants:
        if grant.content != matched_hash:
            log_warning_once(
                f"The code of `{grant.tool}` in {quote_shell_argument(grant.location)} has changed, so its stored "
                f"grant is ignored. If you trust the new code, run `toolrun grant {quote_shell_argument(grant.tool)}` "
                "again."
            )
    return (
        [grant for grant in grants if matched_hash and grant.content == matched_hash],
        groups_by_hash.get(matched_hash, tool_group),
    )


def _select_permissions(grants: list[StoredGrant], policy: Policy, cwd: str) -> list[Permission]:
    """Return the permissions of `grants` to add to `policy`. A variable or secret in `policy` takes precedence."""
    permissions = [permission for grant in grants for permission in grant.permissions]
    write_targets = [
        *policy.get_paths("write"),
        *(permission.target for permission in permissions if permission.kind == "write"),
    ]
    writable_paths = [os.path.normpath(os.path.join(cwd, os.path.expanduser(path))) for path in write_targets]
    path_permissions = [
        Permission(permission.kind, ApprovedPath(permission.target, permission.target))
        for permission in permissions
        if permission.is_path and _is_path_usable(permission, writable_paths)
    ]
    targets = {permission.target for permission in path_permissions}
    # An alias adds no access. It only lets the tool open a granted path through the symlink that the user approved.
    alias_permissions = [
        Permission("read", ApprovedPath(alias, target))
        for grant in grants
        for alias, target in grant.routes.items()
        if target in targets and _is_alias_valid(alias, target, writable_paths)
    ]
    # The user approved a stored host for the variable, and not for a value that a program supplies.
    code_secret_names = [name for name, secret in policy.secrets.items() if secret.value is not None]
    other_permissions = [
        permission
        for permission in permissions
        if not permission.is_path
        and permission.variable_name not in (*policy.get_env_variables(), *policy.secrets)
        and permission.secret_name not in code_secret_names
    ]
    return [*path_permissions, *alias_permissions, *other_permissions]


def _is_path_usable(permission: Permission, writable_paths: list[str]) -> bool:
    path = os.path.normpath(permission.target)
    # A path in a writable directory is already accessible, and the tool could replace it with a symlink at any time.
    if is_under_any(os.path.dirname(path), writable_paths):
        return False
    if (real_path := os.path.realpath(path)) != path:
        log_warning_once(
            f"Ignoring the stored grant `{permission}`: the path now resolves to {quote_shell_argument(real_path)}."
        )
        return False
    return permission.kind == "write" or os.path.exists(path)


def _is_alias_valid(alias: str, target: str, writable_paths: list[str]) -> bool:
    """Return whether `alias` resolves to `target`, and only through symlinks that the tool cannot modify."""
    symlinks: dict[str, str] = {}
    with suppress(OSError):
        is_same_path = resolve_symlinks(alias, symlinks) == os.path.normpath(target)
        return is_same_path and not any(is_under_any(symlink, writable_paths) for symlink in symlinks)
    return False
