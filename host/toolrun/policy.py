"""`Policy` and the validation of its fields. Only the caller creates a policy, never a tool's own files."""

# ruff: noqa: RUF009

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from toolrun.errors import InvalidPolicy
from toolrun.secret import Secret, parse_secrets

ByteSize = int | str
PathList = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MAX_SIZE_BYTES = 2**50
_MAX_COUNT = 2**22


# The field parsers precede `Policy` because its class body refers to them. Each returns the normalized value, or raises
# a `ValueError` whose message describes the expected value.


def _parse_seconds(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= math.inf:
        raise ValueError("a positive number of seconds")
    return value


def _parse_count(value: Any) -> int:
    if type(value) is not int or not 0 < value <= _MAX_COUNT:
        raise ValueError(f"an integer from 1 to {_MAX_COUNT:,}")
    return value


def _parse_size(value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d*\.?\d+) *(?:([KMGT])(I)?)?(B)?", value.strip().upper())):
        magnitude, prefix, binary_marker, byte_suffix = match.groups()
        # As in `docker --memory`, "512M" is binary. "512MB" is decimal.
        value = float(magnitude) * (1000 if byte_suffix and not binary_marker else 1024) ** " KMGT".index(prefix or " ")
    if type(value) not in (int, float) or not 1 <= value <= _MAX_SIZE_BYTES:
        raise ValueError('a positive number of bytes, or a string such as "512MiB" or "2GB"')
    return int(value)


def _parse_strings(value: Any, expected: str) -> tuple[str, ...]:
    is_single_item = isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)
    items = [
        os.fspath(item) if isinstance(item, os.PathLike) else item for item in ([value] if is_single_item else value)
    ]
    if not all(isinstance(item, str) and item and "\0" not in item for item in items):
        raise ValueError(expected)
    return tuple(items)


def _parse_paths(value: Any) -> tuple[str, ...]:
    return _parse_strings(value, "a list of paths")


def _parse_env(value: Any) -> tuple[str, ...] | dict[str, str | None]:
    expected = "a list of variable names, or a mapping of names to strings"
    names = _parse_strings(value, expected)
    env_values = list(value.values()) if isinstance(value, Mapping) else []
    if any("=" in name for name in names):
        raise ValueError(expected)
    if not all(env_value is None or (isinstance(env_value, str) and "\0" not in env_value) for env_value in env_values):
        raise ValueError(expected)
    return dict(value) if isinstance(value, Mapping) else names


def _parse_bool(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _parse_network(value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    expected = (
        'True, False or a list of hosts such as "api.example.com", "*.example.org:443" or "10.0.0.5:5432", with no '
        'scheme or path, or of rules such as "GET api.example.com/v1/*"'
    )
    if not (patterns := _parse_strings(value, expected)):
        return False
    # Imported here for start-up time: most policies have no host patterns.
    from toolrun.network.rules import NetworkRule

    try:
        for pattern in patterns:
            NetworkRule.from_string(pattern)
    except ValueError as error:
        raise ValueError(f"{expected} ({error})") from None
    return patterns


def _parse_install(value: Any) -> bool | tuple[str, ...]:
    return value if isinstance(value, bool) else _parse_strings(value, "True, False or a list of package names")


def _parse_scope(value: Any) -> Any:
    if value not in ("tool", "file", "call"):
        raise ValueError('"tool", "file" or "call"')
    return value


def _define_field(default: Any, parser: Callable[[Any], Any]) -> Any:
    return field(default=default, metadata={"parser": parser})


def is_http_rule(network_entry: str) -> bool:
    """Return whether a valid entry of `Policy.network` is a rule, which starts with a method, and not a host."""
    return " " in network_entry.strip()


def validate_policy_field(field_name: str, value: Any) -> Any:
    """Return `value` normalized for the `Policy` field `field_name`. Raise `InvalidPolicy` if it is invalid."""
    policy_field = Policy.__dataclass_fields__[field_name]
    if value is None and policy_field.default is None:
        return None
    try:
        return policy_field.metadata["parser"](value)
    except InvalidPolicy:
        raise
    except ValueError as expected:
        # The value of `env` may contain secrets.
        actual = "" if field_name == "env" else f", not {value!r}"
        raise InvalidPolicy(f"`{field_name}` must be {expected}{actual}.") from None


@dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """The immutable resource limits and grants of a tool.

    Relative paths are resolved against the executor's working directory. A size is a number of bytes or a string:
    `"512MiB"` and `"512M"` are binary units, and `"512MB"` is decimal. `repr` hides the values of `env` and
    `secrets`.

    Attributes:
        timeout: Seconds per call, counted from when the worker receives it.
        setup_timeout: The timeout in seconds, applied separately to installing and to importing the tool.
        cpu: CPU seconds per call for the whole process tree, or None for no limit.
        memory: The maximum physical memory of the process tree. Also the maximum size of a call's arguments.
        processes: The maximum number of processes and threads.
        disk: The maximum total size of `HOME` and `TMPDIR`.
        output: The maximum size of one result.
        read: The files and directories that the tool can read.
        write: The files and directories that the tool can read and write. A missing path is created, as a directory if
            it ends with `/`.
        deny: The files and directories that the tool can neither read nor change, whatever it is granted. They must
            exist. The `deny` of an executor's default policy also applies to its other policies.
        env: The names of the host's environment variables to pass to the tool, or a mapping from names to values. In
            a mapping, None selects the host's value.
        network: The host patterns that the tool can connect to, such as `"*.example.org:443"`, and rules that allow
            one HTTP method and path pattern, such as `"GET api.example.com/v1/*"`. True grants unrestricted access,
            and False none.
        secrets: The credentials that the tool can use but cannot read: a mapping from variable names to `Secret`s.
            A secret takes precedence over the same name in `env`.
        install: The requirements that the tool may declare: any (True), a list of package names, or none (False).
        scope: With `"file"`, the tools of a file share a worker. `"tool"` gives each tool its own, unless tools share a
            variable. `"call"` starts a new process for each call.
        workers: The maximum number of replicas of a worker. None means 8 for a file that is proved stateless, the
            `workers` in the file's `[tool.toolrun]` if it has one, and otherwise 1.
        isolate: False turns off the sandbox and passes the host's environment variables. Resource limits still apply.

    Raises:
        InvalidPolicy: A field has an invalid value, or `secrets` is combined with `network=True` or `isolate=False`.
    """

    timeout: float = _define_field(30, _parse_seconds)
    setup_timeout: float = _define_field(600, _parse_seconds)
    cpu: float | None = _define_field(None, _parse_seconds)
    memory: ByteSize = _define_field(2**30, _parse_size)
    processes: int = _define_field(128, _parse_count)
    disk: ByteSize = _define_field(512 * 2**20, _parse_size)
    output: ByteSize = _define_field(64 * 2**20, _parse_size)
    read: PathList = _define_field((), _parse_paths)
    write: PathList = _define_field((), _parse_paths)
    deny: PathList = _define_field((), _parse_paths)
    env: Iterable[str] | Mapping[str, str | None] = _define_field((), _parse_env)
    network: bool | Iterable[str] = _define_field(False, _parse_network)
    secrets: Mapping[str, Secret] = _define_field((), parse_secrets)
    install: bool | Iterable[str] = _define_field(True, _parse_install)
    scope: Literal["tool", "file", "call"] = _define_field("file", _parse_scope)
    workers: int | None = _define_field(None, _parse_count)
    isolate: bool = _define_field(True, _parse_bool)

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            object.__setattr__(self, name, validate_policy_field(name, getattr(self, name)))
        if self.secrets and (self.network is True or not self.isolate):
            conflict, suggestion = (
                ("`network=True` or `--allow-net all`", 'List the hosts instead. "*" matches every public host.')
                if self.isolate
                else ("`isolate=False` or `--no-isolate`", "Keep the sandbox, or pass the variable without a secret.")
            )
            raise InvalidPolicy(
                f"The secret `{next(iter(self.secrets))}` cannot be combined with {conflict}, under which connections "
                f"bypass the proxy that inserts its value. {suggestion}"
            )

    @property
    def uses_egress_proxy(self) -> bool:
        """Whether the tool's connections go through the egress proxy."""
        return self.isolate and bool(self.get_host_patterns() or self.secrets)

    @property
    def uses_interception(self) -> bool:
        """Whether the egress proxy reads the tool's requests to some host, for a secret or an HTTP rule."""
        return self.isolate and (bool(self.secrets) or any(map(is_http_rule, self.get_host_patterns())))

    def get_paths(self, access: Literal["read", "write", "deny"]) -> tuple[str, ...]:
        """Return the paths of the field named by `access`, unresolved."""
        return _parse_paths(getattr(self, access))

    def get_host_patterns(self) -> tuple[str, ...]:
        """Return the host patterns of `network`, or an empty tuple if it is True or False."""
        return () if isinstance(self.network, bool) else tuple(self.network)

    def get_secret_hosts(self) -> tuple[str, ...]:
        """Return the `hosts` of all secrets."""
        return tuple(host for secret in self.secrets.values() for host in secret.hosts)

    def get_env_variables(self) -> dict[str, str | None]:
        """Return each granted environment variable with its value. None selects the host's value."""
        return dict(self.env) if isinstance(self.env, Mapping) else dict.fromkeys(self.env)

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, name) for name in self.__dataclass_fields__ if name not in ("env", "secrets")))

    def __repr__(self) -> str:
        values = {policy_field.name: getattr(self, policy_field.name) for policy_field in fields(self)}
        non_default_values = {
            policy_field.name: values[policy_field.name]
            for policy_field in fields(self)
            if values[policy_field.name] != policy_field.default
        }
        if not self.secrets:
            del non_default_values["secrets"]
        if isinstance(non_default_values.get("env"), Mapping):
            non_default_values["env"] = dict.fromkeys(self.env, "...")
        return f"Policy({', '.join(f'{name}={value!r}' for name, value in non_default_values.items())})"


def inherit_denied_paths(policy: Policy, *overridden_policies: Policy | None) -> Policy:
    """Return `policy` with the `deny` paths of the policies that it takes precedence over added to its own."""
    inherited_paths = [
        path for other in overridden_policies if other and other.deny for path in other.get_paths("deny")
    ]
    if not inherited_paths:
        return policy
    return replace(policy, deny=tuple(dict.fromkeys([*policy.get_paths("deny"), *inherited_paths])))
