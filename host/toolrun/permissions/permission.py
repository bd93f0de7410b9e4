"""`Permission`, the unit in which access is requested, granted and stored."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from toolrun.errors import InvalidPolicy
from toolrun.permissions.credentials import ConfiguredValue
from toolrun.policy import Policy, is_http_rule, validate_policy_field
from toolrun.results import PERMISSION_FLAGS, PermissionKind
from toolrun.secret import add_secret_grants
from toolrun_runtimes.formatting import quote_shell_argument

ALL_NETWORK_TARGET = "all"


class Permission(Struct, frozen=True, forbid_unknown_fields=True):
    """The access that one `--allow-*` flag grants."""

    kind: PermissionKind
    # For `read` and `write`, a path. For `network`, a host pattern, a rule or "all". For `env`, NAME or NAME=VALUE.
    # For `secrets`, NAME@HOST.
    target: str

    @property
    def is_path(self) -> bool:
        """Whether `target` is a file system path."""
        return self.kind in ("read", "write")

    @property
    def variable_name(self) -> str | None:
        """The name of the environment variable, or None if `kind` is not `env`."""
        return self.target.partition("=")[0] if self.kind == "env" else None

    @property
    def secret_name(self) -> str | None:
        """The name of the secret, or None if `kind` is not `secrets`."""
        return self.target.partition("@")[0] if self.kind == "secrets" else None

    def __str__(self) -> str:
        """Return the equivalent flag as a single line, with the value of an environment variable redacted."""
        has_value = self.kind == "env" and "=" in self.target
        target = f"{self.variable_name}=..." if has_value else self.target
        return f"{PERMISSION_FLAGS[self.kind]} {quote_shell_argument(target)}"


def add_permissions(policy: Policy, permissions: Iterable[Permission]) -> Policy:
    """Return a copy of `policy` that also grants `permissions`. The last value of an environment variable wins."""
    targets: dict[PermissionKind, list[str]] = {kind: [] for kind in PERMISSION_FLAGS}
    for permission in permissions:
        targets[permission.kind].append(permission.target)
    assignments = [target.partition("=") for target in targets["env"]]
    variables = {name: ConfiguredValue(value) if separator else None for name, separator, value in assignments}
    return replace(
        policy,
        read=(*policy.get_paths("read"), *targets["read"]),
        write=(*policy.get_paths("write"), *targets["write"]),
        network=_merge_network_grants(policy, targets["network"]),
        env=policy.get_env_variables() | variables,
        secrets=add_secret_grants(policy.secrets, targets["secrets"]),
    )


def remove_superseded_variables(permissions: Iterable[Permission]) -> list[Permission]:
    """Return `permissions` without each environment variable that is also a secret."""
    permissions = list(permissions)
    secret_names = {permission.secret_name for permission in permissions} - {None}
    return [permission for permission in permissions if permission.variable_name not in secret_names]


def _merge_network_grants(policy: Policy, hosts: list[str]) -> bool | list[str]:
    # Validated first, so that a malformed pattern is rejected even if "all" is also present.
    patterns = validate_policy_field(
        "network", [*policy.get_host_patterns(), *(host for host in hosts if host != ALL_NETWORK_TARGET)]
    )
    if policy.network is not True and ALL_NETWORK_TARGET not in hosts:
        return patterns or False
    if rule := next(filter(is_http_rule, patterns or ()), None):
        raise InvalidPolicy(
            f"The rule {rule!r} cannot be combined with `network=True` or `--allow-net all`, under which connections "
            'bypass the proxy that enforces it. List the hosts instead. "*" matches every public host.'
        )
    return True
