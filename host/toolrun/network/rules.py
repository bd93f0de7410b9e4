"""Parses host patterns and HTTP rules, and matches destinations against them. This module does no I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from msgspec import Struct

from toolrun.network.url_paths import ANY_PATH, parse_path_pattern
from toolrun_runtimes.ip_addresses import IPAddress, is_public_address

_MAX_HOSTNAME_LENGTH = 253
# The last label cannot start with a digit, because libc parses names such as `2130706433` and `0x7f.1` as addresses.
_HOSTNAME_PATTERN = re.compile(r"(?:[a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z_][a-z0-9_-]{0,62}")
_ENDPOINT_PATTERN = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:]+))(?::(?P<port>[0-9]{1,5}))?")
_LOCALHOST_ADDRESSES = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
LOCALHOST_ALIASES: tuple[IPAddress | str, ...] = ("localhost", *_LOCALHOST_ADDRESSES)
# These are reserved, so they contain no public hostname.
_PRIVATE_TOP_LEVEL_DOMAINS = ("example", "internal", "local", "localhost", "test")
ANY_METHOD = "*"
# The methods that a rule can name. A fixed list makes a misspelled method an error.
RULE_METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH", "PURGE"),
)


def parse_host(host: str) -> IPAddress | str:
    """Return `host` as an IP address or a lowercase ASCII hostname. Raise `ValueError` if it is neither."""
    # Checked first, because IDNA encoding takes quadratic time.
    if len(host) > _MAX_HOSTNAME_LENGTH + 1:
        raise ValueError(f"{host[:100]!r} is too long for a hostname")
    if "%" not in host:
        with suppress(ValueError):
            address = ip_address(host)
            return getattr(address, "ipv4_mapped", None) or address
    name = (host if host.isascii() else host.encode("idna").decode()).lower().removesuffix(".")
    if len(name) > _MAX_HOSTNAME_LENGTH or not _HOSTNAME_PATTERN.fullmatch(name):
        raise ValueError(f"{host[:100]!r} is not a hostname or an IP address")
    return name


def split_endpoint(endpoint: str) -> tuple[str, int | None]:
    """Split `host`, `host:port`, `[ipv6]:port` or a bare IPv6 address into the host and the optional port."""
    if endpoint.count(":") > 1 and not endpoint.startswith("["):
        return endpoint, None
    match = _ENDPOINT_PATTERN.fullmatch(endpoint)
    if not match or (match["port"] and not 0 < int(match["port"]) < 65536):
        raise ValueError(f"{endpoint[:100]!r} is not a host with an optional port")
    return match["ipv6"] or match["host"], int(match["port"]) if match["port"] else None


def format_endpoint(host: IPAddress | str, port: int | None) -> str:
    """Return `host` or `host:port`, with an IPv6 address in brackets."""
    name = f"[{host}]" if isinstance(host, IPv6Address) else str(host)
    return f"{name}:{port}" if port else name


class HostPattern(Struct, frozen=True):
    """The hosts and the port of a `NetworkRule`.

    If `is_wildcard` is true, only the subdomains of `host` match, and an empty `host` matches every hostname and
    public address. If `port` is None, every port matches.
    """

    host: IPAddress | str
    is_wildcard: bool
    port: int | None

    @classmethod
    def from_string(cls, pattern: str) -> HostPattern:
        """Parse a pattern such as `*.example.org:443`. Raise `ValueError` if it is malformed."""
        host, port = split_endpoint(pattern.strip())
        if host == "*":
            return cls("", True, port)
        parsed_host = parse_host(host.removeprefix("*."))
        if host.startswith("*.") and not isinstance(parsed_host, str):
            raise ValueError(f"{pattern!r} has a wildcard before an IP address")
        return cls(parsed_host, host.startswith("*."), port)

    def matches_host(self, host: IPAddress | str, port: int | None) -> bool:
        """Return whether the pattern matches a host from `parse_host`. If `port` is None, it is not compared."""
        if None not in (port, self.port) and port != self.port:
            return False
        if isinstance(host, str):
            return (not self.host or host.endswith(f".{self.host}")) if self.is_wildcard else host == self.host
        if self.is_wildcard:
            return not self.host and is_public_address(host)
        return host == self.host or (self.host == "localhost" and host in _LOCALHOST_ADDRESSES)


class NetworkRule(Struct, frozen=True):
    """One entry of `Policy.network` or of a secret's `hosts`.

    It is a host pattern alone, in which case `method` is None, or an HTTP rule such as `GET api.example.com/repos/*`.
    """

    host_pattern: HostPattern
    method: str | None = None
    path_pattern: str = ANY_PATH

    @classmethod
    def from_string(cls, rule: str) -> NetworkRule:
        """Parse `HOST[:PORT]` or `METHOD HOST[:PORT][/PATH]`. Raise `ValueError`, with the cause, if malformed."""
        *methods, location = rule.strip().split(" ", 1)
        endpoint, slash, path = location.lstrip(" ").partition("/")
        if endpoint.endswith(":") and path.startswith("/"):
            raise ValueError(f"{rule[:100]!r} has a URL scheme")
        if not methods:
            if slash:
                raise ValueError(f"{rule[:100]!r} has a path but no method, such as GET or `*`")
            if endpoint in RULE_METHODS:
                raise ValueError(f"{rule[:100]!r} has a method but no host. Write one rule for each method")
            return cls(HostPattern.from_string(endpoint))
        if methods[0] not in (ANY_METHOD, *RULE_METHODS):
            raise ValueError(f"{rule[:100]!r} does not start with one uppercase HTTP method, such as GET, or `*`")
        try:
            path_pattern = parse_path_pattern(slash + path) if slash else ANY_PATH
        except ValueError as error:
            raise ValueError(f"the path of {rule[:100]!r} {error}") from None
        return cls(HostPattern.from_string(endpoint), methods[0], path_pattern)

    @property
    def is_http_rule(self) -> bool:
        """Whether the entry names a method, so that it allows HTTP requests only."""
        return self.method is not None


def parse_secret_host(rule: str) -> NetworkRule:
    """Parse one of a secret's `hosts`. Raise `ValueError` if it is malformed or is as wide as `*` or `*.com`."""
    parsed_rule = NetworkRule.from_string(rule)
    domain = str(parsed_rule.host_pattern.host)
    if parsed_rule.host_pattern.is_wildcard and "." not in domain and domain not in _PRIVATE_TOP_LEVEL_DOMAINS:
        raise ValueError(f"{rule[:100]!r} would let the tool send the secret to a host of its choice")
    return parsed_rule


def select_rules(rules: Iterable[NetworkRule], host: IPAddress | str, port: int | None) -> list[NetworkRule]:
    """Return the `rules` whose host pattern matches `host` and `port`. `localhost` also stands for its addresses."""
    hosts = LOCALHOST_ALIASES if host == "localhost" else (host,)
    return [rule for rule in rules if any(rule.host_pattern.matches_host(alias, port) for alias in hosts)]


class HostAllowlist:
    """The destinations that the entries of `Policy.network` and the `hosts` of its secrets allow.

    HTTP rules in `patterns` take precedence: no host pattern and no secret allows more on a host that has one. Only a
    host pattern that names both that host and another port still applies.
    """

    def __init__(self, patterns: Iterable[str], secret_hosts: Iterable[str] = ()) -> None:
        rules = [NetworkRule.from_string(pattern) for pattern in patterns]
        self.http_rules = [rule for rule in rules if rule.is_http_rule]
        self._host_rules = [rule for rule in rules if not rule.is_http_rule]
        self._secret_rules = [NetworkRule.from_string(pattern) for pattern in secret_hosts]

    def find_rules(self, host: IPAddress | str, port: int | None) -> list[NetworkRule]:
        """Return the entries that apply to `host` on `port`. A request is allowed if it matches any of them."""
        if http_rules := select_rules(self.http_rules, host, port):
            return http_rules
        rules = select_rules([*self._host_rules, *self._secret_rules], host, port)
        if self.has_http_rules(host):
            return [rule for rule in rules if rule.host_pattern.port and not rule.host_pattern.is_wildcard]
        if self.http_rules and not isinstance(host, str):
            # Any address could belong to a host that has rules, so `*` does not match addresses.
            return [rule for rule in rules if not rule.host_pattern.is_wildcard]
        return rules

    def has_http_rules(self, host: IPAddress | str, port: int | None = None) -> bool:
        """Return whether `Policy.network` has an HTTP rule for `host` on `port`, or on any port if `port` is None."""
        return bool(select_rules(self.http_rules, host, port))

    def is_limited_to_http(self, host: IPAddress | str, port: int) -> bool:
        """Return whether `host` is allowed on `port`, but only by HTTP rules."""
        rules = self.find_rules(host, port)
        return bool(rules) and all(rule.is_http_rule for rule in rules)

    @property
    def needs_interception(self) -> bool:
        """Whether any host has an HTTP rule or a secret."""
        return bool(self.http_rules or self._secret_rules)

    def is_intercepted(self, host: IPAddress | str, port: int) -> bool:
        """Return whether `host` has an HTTP rule or a secret on `port`."""
        return bool(select_rules([*self.http_rules, *self._secret_rules], host, port))

    def is_host_allowed(self, host: IPAddress | str, port: int | None) -> bool:
        """Return whether the tool may connect to `host` on `port`, or on at least one port if `port` is None."""
        return bool(self.find_rules(host, port))

    def is_resolved_address_allowed(self, address: IPAddress, port: int) -> bool:
        """Return whether an allowed hostname may resolve to `address`. A private address needs its own grant."""
        return is_public_address(address) or self.is_host_allowed(address, port)
