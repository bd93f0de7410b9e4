"""The requested, granted and outdated permissions of one tool, for `toolrun grant` and `toolrun info`.

A request comes from the tool's own files. It is untrusted input, and grants nothing until the user approves it.
"""

import os
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from typing import Any

from toolrun.errors import InvalidPolicy, SetupError
from toolrun.permissions.grant_store import StoredGrant, edit_grants, read_grants
from toolrun.permissions.path_grants import ApprovedPath, PathGrants
from toolrun.permissions.permission import ALL_NETWORK_TARGET, Permission, add_permissions, remove_superseded_variables
from toolrun.permissions.risk_warnings import get_risk_warning
from toolrun.permissions.stored_grants import find_approvable_groups
from toolrun.policy import Policy, validate_policy_field
from toolrun.results import PERMISSION_FLAGS, PermissionKind
from toolrun.secret import DEFAULT_HEADERS, list_secret_grants, parse_secrets
from toolrun_runtimes.base import ToolDefinition, ToolGroup
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.launch import SetupFailure

_MAX_TARGETS_PER_KIND = 50
# Applies to each requested target, and to each error message that quotes a request.
_MAX_STRING_LENGTH = 300


class GrantStatus:
    """The permissions of one tool, computed without running its code.

    The code is hashed before its requests are read, so an approval applies to the code whose requests were shown.

    Attributes:
        other_groups: The other tool scope groups of the tool's file, which its grant does not cover.
        requested: The valid permissions that the tool's files request.
        request_errors: One message for each invalid part of the request.
        granted: The permissions stored for the tool's current code.
        outdated: The permissions stored for an earlier version of its code.
    """

    def __init__(self, definition: ToolDefinition) -> None:
        self.tool_name = definition.server_name or definition.name
        try:
            self.tool_group = definition.get_group(group_by_file=False)
            self.other_groups = find_other_groups_in_file(definition)
            self._current_hashes = {
                group: list(find_approvable_groups(group)) for group in (self.tool_group, *self.other_groups)
            }
            requested, self.request_errors = read_requested_permissions(definition)
        except SetupFailure as error:
            raise SetupError(f"`{definition.name}` cannot be read: {error}", tool=definition.name) from None
        grants = [grant for grant in read_grants() if grant.is_for_group(self.tool_group)]
        self._symlink_routes = {alias: target for grant in grants for alias, target in grant.routes.items()}
        self.granted = _collect_permissions(filter(self._is_current, grants))
        self.outdated = self.resolve_permission_paths(_collect_permissions(filterfalse(self._is_current, grants)))
        self.requested = self.resolve_permission_paths(requested)

    @property
    def pending(self) -> list[Permission]:
        """The requested and outdated permissions that are not granted."""
        candidates = dict.fromkeys(remove_superseded_variables([*self.requested, *self.outdated, *self.granted]))
        return [permission for permission in candidates if permission not in self.granted]

    def resolve_permission_paths(self, permissions: list[Permission]) -> list[Permission]:
        """Return `permissions` with each path absolute and free of symlinks. A directory path ends with a slash."""
        return [
            Permission(permission.kind, self._resolve_path(permission.target)) if permission.is_path else permission
            for permission in permissions
        ]

    def pin_permission(self, permission: Permission) -> list[Permission]:
        """Return the permissions that apply a resolved `permission` now, as a stored grant would."""
        if not permission.is_path:
            return [permission]
        target = permission.target
        aliases = [alias for alias, alias_target in self._symlink_routes.items() if alias_target == target]
        return [
            Permission(permission.kind, ApprovedPath(target, target)),
            *(Permission("read", ApprovedPath(alias, target)) for alias in aliases),
        ]

    def approve_permissions(self, permissions: list[Permission], whole_file: bool = False) -> None:
        """Add `permissions`, whose paths must be resolved, to the stored grant, and delete the outdated grants.

        With `whole_file`, do the same for each of `other_groups`.
        """
        # A read grant for a missing path is valid here: it takes effect when the path exists.
        require_grantable(
            [permission for permission in permissions if permission.kind != "read" or os.path.exists(permission.target)]
        )
        with edit_grants() as grants:
            for group in self.other_groups if whole_file else ():
                self._extend_grant(grants, group.tool_names[0], group, permissions)
            self.granted, self.outdated = self._extend_grant(grants, self.tool_name, self.tool_group, permissions), []

    @property
    def other_tool_names(self) -> list[str]:
        """The names of the tools in `other_groups`, quoted for a terminal."""
        return [quote_shell_argument(name) for group in self.other_groups for name in group.tool_names]

    def format_lines(self) -> list[str]:
        """Return the status as escaped lines for a terminal. The list is empty if there are no requests or grants."""
        pending, outdated = self.pending, self.outdated
        sections = {
            "Granted": list(map(str, self.granted)),
            "Requested, not granted": [
                format_permission_with_warning(permission) for permission in pending if permission not in outdated
            ],
            "Outdated (granted before the code changed)": [
                format_permission_with_warning(permission) for permission in pending if permission in outdated
            ],
            "Invalid requests (ignored)": self.request_errors,
        }
        if self.granted or pending:
            other_names = [quote_shell_argument(name) for name in self.tool_group.tool_names if name != self.tool_name]
            sections["A grant also applies to these tools, which share state with it"] = other_names
        return [
            line
            for title, items in sections.items()
            if items
            for line in (f"{title}:", *(f"  {item}" for item in items))
        ]

    def _extend_grant(
        self, grants: list[StoredGrant], tool_name: str, group: ToolGroup, permissions: list[Permission]
    ) -> list[Permission]:
        """Replace the grants of `group` in `grants` with one that also has `permissions`. Return its permissions."""
        hashes = self._current_hashes[group]
        current_grants = [grant for grant in grants if grant.is_for_group(group) and grant.content in hashes]
        # Keyed by variable name, so that a new value of an environment variable replaces the stored one.
        merged_permissions = {
            permission.variable_name or permission: permission
            for permission in remove_superseded_variables([*_collect_permissions(current_grants), *permissions])
        }.values()
        # A new permission may conflict with a stored one, as a secret does with unrestricted network access.
        add_permissions(Policy(), merged_permissions)
        targets = {permission.target for permission in merged_permissions}
        routes = [*(route for grant in current_grants for route in grant.routes.items()), *self._symlink_routes.items()]
        used_routes = {alias: target for alias, target in routes if target in targets}
        grants[:] = [grant for grant in grants if not grant.is_for_group(group)]
        grants.append(StoredGrant(tool_name, group.location, hashes[0], tuple(merged_permissions), used_routes))
        return list(merged_permissions)

    def _is_current(self, grant: StoredGrant) -> bool:
        return grant.is_for_group(self.tool_group) and grant.content in self._current_hashes[self.tool_group]

    def _resolve_path(self, requested_path: str) -> str:
        """Return the resolved path. If `requested_path` goes through a symlink, record it as an alias of the result."""
        absolute_path = os.path.join(os.getcwd(), os.path.expanduser(requested_path))
        real_path = os.path.realpath(absolute_path)
        is_directory = os.path.isdir(real_path) if os.path.exists(real_path) else requested_path.endswith("/")
        target = os.path.join(real_path, "") if is_directory else real_path
        if real_path != os.path.normpath(absolute_path):
            self._symlink_routes[absolute_path] = target
        return target


def find_other_groups_in_file(definition: ToolDefinition) -> list[ToolGroup]:
    """Return the tool scope groups of the source file of `definition`, except its own."""
    path = definition.get_source_path()
    groups = definition.get_group(group_by_file=True).get_tool_scope_groups() if path else []
    return [group for group in groups if group.location == path and definition.name not in group.tool_names]


def read_requested_permissions(definition: ToolDefinition) -> tuple[list[Permission], list[str]]:
    """Return the valid permissions that `definition` requests, and an error message for each invalid part."""
    request = definition.get_requested_permissions()
    if not isinstance(request, Mapping):
        return [], ["`[tool.toolrun]` must be a table."]
    permissions, errors = [], []
    if unknown_keys := [key for key in request if key not in PERMISSION_FLAGS]:
        errors.append(
            f"Only {', '.join(PERMISSION_FLAGS)} can be requested, "
            f"not {ascii(unknown_keys)[1:-1][:_MAX_STRING_LENGTH]}."
        )
    for kind in PERMISSION_FLAGS:
        try:
            permissions += [Permission(kind, target) for target in _parse_targets(kind, request.get(kind))]
        except InvalidPolicy as error:
            errors.append(str(error)[:_MAX_STRING_LENGTH].replace("\n", " "))
    return permissions, errors


def get_permission_summary(definition: ToolDefinition) -> dict[str, list[str]]:
    """Return the requested, granted and outdated permissions of a tool, under their `toolrun info --json` keys."""
    status = GrantStatus(definition)
    return {
        "requests": [*map(format_permission_with_warning, status.requested), *status.request_errors],
        "stored": list(map(str, status.granted)),
        "lapsed": list(map(str, status.outdated)),
    }


def format_permission_with_warning(permission: Permission) -> str:
    """Return the flag for `permission`, followed by its risk warning if it has one."""
    warning = get_risk_warning(permission)
    return f"{permission}  (DANGER: {warning})" if warning else str(permission)


def require_grantable(permissions: list[Permission]) -> None:
    """Raise `InvalidPolicy` if `permissions` would be rejected when a worker starts."""
    PathGrants(add_permissions(Policy(), permissions), os.getcwd()).remove_unused_placeholders()


def _parse_targets(kind: PermissionKind, value: Any) -> list[str]:
    if kind == "network" and value is True:
        return [ALL_NETWORK_TARGET]
    if not value:
        return []
    targets = [value] if isinstance(value, str) else value
    if kind == "secrets" and isinstance(value, Mapping):
        secrets = parse_secrets(value)
        if any(secret.query or secret.headers != DEFAULT_HEADERS for secret in secrets.values()):
            raise InvalidPolicy("A request can name only the `hosts` of a secret. A policy file can set the rest.")
        targets = list_secret_grants(secrets)
    if not isinstance(targets, list) or len(targets) > _MAX_TARGETS_PER_KIND:
        raise InvalidPolicy(f"`{kind}` must be a list of at most {_MAX_TARGETS_PER_KIND} items.")
    if not all(
        isinstance(target, str) and target.isprintable() and len(target) <= _MAX_STRING_LENGTH for target in targets
    ):
        raise InvalidPolicy(
            f"Each item of `{kind}` must be a printable string of at most {_MAX_STRING_LENGTH} characters."
        )
    validate_policy_field(kind, targets)
    return targets


def _collect_permissions(grants: Iterable[StoredGrant]) -> list[Permission]:
    return [permission for grant in grants for permission in grant.permissions]
