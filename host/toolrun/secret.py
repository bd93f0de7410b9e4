"""`Secret`, and the parsing of `Policy.secrets`. No error message quotes a value, or text that may be one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from toolrun.errors import InvalidPolicy

# Servers do not echo these, unlike `User-Agent` or a request ID.
DEFAULT_HEADERS = (
    "authorization",
    "api-key",
    "apikey",
    "ocp-apim-subscription-key",
    "private-token",
    "x-api-key",
    "x-api-token",
    "x-auth-token",
    "x-goog-api-key",
    "x-subscription-token",
    "xi-api-key",
)
MAX_VALUE_BYTES = 8192

_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]{0,254}"
_HEADER_NAME_PATTERN = r"[a-z0-9!#$%&'*+.^_`|~-]+"
# The proxy routes and frames a request by these.
_RESERVED_HEADERS = frozenset({"connection", "content-length", "host", "transfer-encoding", "upgrade"})
_TABLE_KEYS = frozenset({"hosts", "headers", "query"})


@dataclass(frozen=True, repr=False)
class Secret:
    """A credential that a tool can use but cannot read.

    The tool's variable holds a random placeholder, which the egress proxy replaces in requests to `hosts`. `repr`
    hides `value`.

    Attributes:
        hosts: The host patterns or rules, as in `Policy.network`, whose requests receive the value. They are also
            granted, except where `Policy.network` has a rule for the host.
        value: The credential, without surrounding whitespace. None selects the host's variable of the secret's name.
        headers: The request headers in which the placeholder is replaced.
        query: The query parameters in which the placeholder is replaced.

    Raises:
        InvalidPolicy: There is no host, a host is `*` or malformed, or a header cannot contain `value`.
    """

    hosts: Iterable[str]
    value: str | None = None
    headers: Iterable[str] = DEFAULT_HEADERS
    query: Iterable[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "hosts", _parse_hosts(self.hosts))
        object.__setattr__(self, "headers", _parse_headers(self.headers))
        object.__setattr__(self, "query", _parse_string_list("query", self.query))
        if self.value is not None:
            object.__setattr__(self, "value", parse_secret_value(self.value, "The `value` of a secret"))
        if not self.headers and not self.query:
            raise InvalidPolicy("A secret needs at least one item in `headers` or `query`.")

    def __repr__(self) -> str:
        arguments = [f"hosts={self.hosts!r}"]
        arguments += ["value='...'"] if self.value is not None else []
        arguments += [f"headers={self.headers!r}"] if self.headers != DEFAULT_HEADERS else []
        arguments += [f"query={self.query!r}"] if self.query else []
        return f"Secret({', '.join(arguments)})"


def parse_secret_value(value: object, subject: str) -> str:
    """Return `value` without surrounding whitespace, such as the final newline of a file. `subject` starts an error."""
    if not isinstance(value, str):
        raise InvalidPolicy(f"{subject} must be a string, not {type(value).__name__}.")
    if not (value := value.strip()):
        raise InvalidPolicy(f"{subject} is empty.")
    if not value.isprintable() or len(value.encode()) > MAX_VALUE_BYTES:
        raise InvalidPolicy(
            f"{subject} cannot be sent in an HTTP header: it must be one line of printable text, of at most "
            f"{MAX_VALUE_BYTES:,} bytes. For a value such as a private key, use `--allow-env` or `Policy(env=...)`."
        )
    return value


def parse_secrets(value: Any) -> dict[str, Secret]:
    """Parse a mapping from names to secrets, or a list of `NAME@HOST` strings. Raise `InvalidPolicy` if it is invalid.

    As in TOML, a secret may also be a list of hosts, or a mapping of the arguments of `Secret` other than `value`.
    """
    if isinstance(value, Mapping):
        return {_parse_name(name): _parse_secret(name, secret) for name, secret in value.items()}
    return add_secret_grants({}, [value] if isinstance(value, str) or not isinstance(value, Iterable) else value)


def add_secret_grants(secrets: Mapping[str, Secret], grants: Iterable[object]) -> dict[str, Secret]:
    """Return `secrets` with each `NAME@HOST` of `grants`. A secret that exists gains the host."""
    merged_secrets = dict(secrets)
    for grant in grants:
        if not isinstance(grant, str) or "@" not in grant:
            raise InvalidPolicy(
                "A secret needs a name and a host: `--allow-secret NAME@HOST`, or "
                '`Policy(secrets={"NAME": Secret(hosts=["HOST"])})`.'
            )
        name, _, host = grant.partition("@")
        secret = merged_secrets.get(_parse_name(name))
        merged_secrets[name] = replace(secret, hosts=(*secret.hosts, host)) if secret else Secret([host])
    return merged_secrets


def list_secret_grants(secrets: Mapping[str, Secret]) -> list[str]:
    """Return `NAME@HOST` for each host of each secret."""
    return [f"{name}@{host}" for name, secret in secrets.items() for host in secret.hosts]


def _parse_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(_NAME_PATTERN, name):
        raise InvalidPolicy(
            "The name of a secret must be that of an environment variable, such as API_KEY. Put the value in that "
            "variable, in an env file or in `Secret(value=...)`."
        )
    return name


def _parse_secret(name: str, secret: object) -> Secret:
    if isinstance(secret, Secret):
        return secret
    if isinstance(secret, list | tuple):
        return Secret(secret)
    if isinstance(secret, Mapping) and "hosts" in secret and secret.keys() <= _TABLE_KEYS:
        return Secret(**secret)
    raise InvalidPolicy(
        f"The secret `{name}` must be a `Secret`, a list of hosts, or a table with `hosts` and optionally `headers` "
        f"and `query`. Its value comes from the variable {name}, an env file or `Secret(value=...)`."
    )


def _parse_string_list(field_name: str, value: object) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    strings = [item for item in items if isinstance(item, str) and item]
    if len(strings) != len(items):
        raise InvalidPolicy(f"The `{field_name}` of a secret must be a list of non-empty strings.")
    return tuple(dict.fromkeys(strings))


def _parse_headers(value: object) -> tuple[str, ...]:
    headers = tuple(dict.fromkeys(map(str.lower, _parse_string_list("headers", value))))
    if not all(re.fullmatch(_HEADER_NAME_PATTERN, header) and header not in _RESERVED_HEADERS for header in headers):
        raise InvalidPolicy(
            f"The `headers` of a secret must be header names, other than {', '.join(sorted(_RESERVED_HEADERS))}."
        )
    return headers


def _parse_hosts(value: object) -> tuple[str, ...]:
    # Imported here for start-up time: most policies have no secrets.
    from toolrun.network.rules import NetworkRule, parse_secret_host

    if not (hosts := _parse_string_list("hosts", value)):
        raise InvalidPolicy('A secret needs at least one host, such as `Secret(hosts=["api.example.com"])`.')
    for host in hosts:
        try:
            NetworkRule.from_string(host)
        except ValueError:
            raise InvalidPolicy(
                'Each host of a secret must be a host such as "api.example.com", or a rule such as '
                '"GET api.example.com/v1/*", with no scheme.'
            ) from None
        try:
            # On the command line, `all` stands for every host.
            parse_secret_host("*" if host == "all" else host)
        except ValueError:
            raise InvalidPolicy(
                f"The host of a secret cannot be {host!r}: the tool could send the value to its own server. "
                "Name the hosts that need it."
            ) from None
    return hosts
