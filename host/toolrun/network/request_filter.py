"""Applies rules and secrets to each request of one intercepted connection. This module does no I/O."""

from collections.abc import Callable, Sequence

import h11
from msgspec import Struct

from toolrun.network.echo_filter import EchoFilter, build_replacements
from toolrun.network.rejections import RejectionError
from toolrun.network.request_rules import CheckedRequest, check_request
from toolrun.network.response_filter import HeaderList, ResponseFilter, get_header, remove_headers
from toolrun.network.rules import LOCALHOST_ALIASES, HostAllowlist, format_endpoint, select_rules
from toolrun.network.substitution import PreparedSecret, has_placeholder, substitute_headers, substitute_query
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.ip_addresses import IPAddress

# These describe the tool's connection to the proxy. `Connection` could also make a server drop a checked header.
_HOP_BY_HOP_HEADERS = (b"connection", b"upgrade", b"http2-settings", b"proxy-connection", b"proxy-authorization")


class Destination(Struct, frozen=True):
    """Where an intercepted connection goes.

    Attributes:
        host: The host that grants are matched against. For `localhost`, it is the connected address.
        port: The TCP port.
        names: The hosts that the client may name in its TLS handshake and its requests.
        is_loopback: Whether `host` is a loopback address to which the proxy is connected directly.
    """

    host: IPAddress | str
    port: int
    names: tuple[IPAddress | str, ...]
    is_loopback: bool


class RequestFilter:
    """Checks and rewrites requests. `on_unused_secret` receives the reason why a placeholder was sent unchanged."""

    def __init__(
        self,
        destination: Destination,
        is_encrypted: bool,
        allowlist: HostAllowlist,
        secrets: Sequence[PreparedSecret],
        on_unused_secret: Callable[[str], object],
    ) -> None:
        host, port = destination.host, destination.port
        self._destination = destination
        self._can_carry_secrets = is_encrypted or destination.is_loopback
        self._rules = allowlist.find_rules(host, port)
        self._has_policy_rules = allowlist.has_http_rules(host, port)
        self._rules_by_secret = {secret: select_rules(secret.rules, host, port) for secret in secrets}
        self._on_unused_secret = on_unused_secret
        # A server can store a secret and return it later, so every response of a secret's host is scanned.
        replacements: dict[bytes, bytes] = {}
        for secret in secrets:
            if select_rules(secret.rules, host, None):
                replacements |= secret.echo_replacements
        self._echo_filter = self._basic_echo_filter = EchoFilter(replacements) if replacements else None
        self._basic_credentials: dict[bytes, bytes] = {}

    def filter_request(self, request: h11.Request) -> tuple[h11.Request, ResponseFilter]:
        """Return the request to forward, and the filter of its response. Raise `RejectionError` if denied."""
        checked_request = check_request(request, self._destination.names, self._destination.port)
        if not any(map(checked_request.matches_rule, self._rules)):
            raise self._build_rule_rejection(checked_request)
        secrets = [
            secret
            for secret, rules in self._rules_by_secret.items()
            if self._can_carry_secrets and any(map(checked_request.matches_rule, rules))
        ]
        headers, basic_credentials = substitute_headers(self._select_headers(request), secrets)
        target = substitute_query(checked_request.target, secrets)
        for secret in self._rules_by_secret:
            if has_placeholder(target, headers, secret):
                self._on_unused_secret(self._explain_unused_secret(secret, secret in secrets))
        if self._echo_filter and basic_credentials and basic_credentials != self._basic_credentials:
            self._basic_credentials = basic_credentials
            self._basic_echo_filter = self._echo_filter.add_replacements(
                build_replacements(*next(iter(basic_credentials.items())))
            )
        response_filter = ResponseFilter(request.method, self._basic_echo_filter)
        try:
            headers = response_filter.prepare_request(headers)
            return h11.Request(method=request.method, target=target, headers=headers), response_filter
        except h11.LocalProtocolError:
            # Raised outside this block, because the message of the original error quotes the header.
            pass
        raise RejectionError(400, "The value of a secret is not valid in an HTTP header.")

    def _select_headers(self, request: h11.Request) -> HeaderList:
        all_headers = request.headers.raw_items()
        headers = remove_headers(all_headers, *_HOP_BY_HOP_HEADERS)
        if request.http_version == b"1.0" and not any(name == b"host" for name, _ in request.headers):
            headers.insert(0, (b"Host", format_endpoint(self._destination.names[0], self._destination.port).encode()))
        if request.http_version == b"1.0" or b"close" in get_header(all_headers, b"connection").lower():
            headers.append((b"Connection", b"close"))
        return headers

    def _build_rule_rejection(self, request: CheckedRequest) -> RejectionError:
        # The suggestion is written like the existing rules. Without a port, it would close the host's other ports.
        host_pattern = self._rules[0].host_pattern
        host = host_pattern.host if host_pattern.host in LOCALHOST_ALIASES else self._destination.host
        rule = request.suggest_rule(host, host_pattern.port)
        if self._has_policy_rules:
            suggestion = f"`--allow-net {quote_shell_argument(rule)}`, or `Policy(network=[{rule!r}])`"
            return RejectionError(403, f"No rule allows this request. Allow it with {suggestion}.", rule)
        # A rule in `Policy.network` would replace the rules of the secret instead of adding to them.
        name = next(secret.name for secret, rules in self._rules_by_secret.items() if rules)
        suggestion = (
            f"`--allow-secret {quote_shell_argument(f'{name}@{rule}')}`, or add {rule!r} to the `hosts` of {name}"
        )
        return RejectionError(403, f"No rule allows this request. Allow it with {suggestion}.")

    def _explain_unused_secret(self, secret: PreparedSecret, is_allowed: bool) -> str:
        if is_allowed:
            cause = "it is not in one of the secret's `headers` or `query` parameters"
        elif self._rules_by_secret[secret] and not self._can_carry_secrets:
            cause = "the request does not use HTTPS"
        else:
            cause = "the request does not match the secret's `hosts`"
        return f"The placeholder of {secret.name} was sent unchanged, because {cause}."
