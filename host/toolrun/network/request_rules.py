"""Decides whether the proxy forwards an intercepted HTTP request. This module does no I/O."""

import re
from urllib.parse import unquote_plus

import h11
from msgspec import Struct

from toolrun.network.rejections import RejectionError
from toolrun.network.request_parser import MAX_HEADER_BYTES
from toolrun.network.rules import ANY_METHOD, RULE_METHODS, NetworkRule, format_endpoint, parse_host, split_endpoint
from toolrun.network.url_paths import escape_wildcards, matches_path, normalize_path
from toolrun_runtimes.ip_addresses import IPAddress

NOT_HTTP_REASON = "The client did not send HTTP/1.1, which is the only protocol for a host that has a secret or a rule."
OVERSIZED_HEAD_REASON = f"The request line and headers exceed {MAX_HEADER_BYTES:,} bytes."
_MAX_SUGGESTED_PATH_LENGTH = 1000
_ABSOLUTE_TARGET_PATTERN = re.compile(rb"https?://([^/?#]*)/?(.*)", re.IGNORECASE)
_METHOD_PARAMETER_PATTERN = re.compile(r"(?:\A|[&;]) *(?:[_.]method|\$?httpmethod|x.http.method.override)\b", re.I)
_METHOD_HEADERS = {b"x-http-method-override", b"x-http-method", b"x-method-override", b"x-original-method"}
_PATH_HEADERS = {b"x-original-url", b"x-original-uri", b"x-rewrite-url", b"x-forwarded-uri", b"x-forwarded-prefix"}
_HOST_HEADERS = {b"x-forwarded-host", b"x-host", b"x-original-host", b"x-http-host-override", b"x-forwarded-server"}
_FRAMING_HEADERS = {b"content-length", b"transfer-encoding"}
# A trailer with one of these names could change the meaning of a request after it was checked.
ROUTING_HEADERS = {b"host", b"forwarded", *_METHOD_HEADERS, *_PATH_HEADERS, *_HOST_HEADERS, *_FRAMING_HEADERS}
# The server sends these requests back, with the secret in them.
_ECHO_METHODS = (b"TRACE", b"TRACK")


class CheckedRequest(Struct, frozen=True):
    """A well-formed request for the host of its connection.

    `override` describes a part of the request from which a server may take another method or path.
    """

    method: str
    target: bytes
    has_body: bool
    override: str | None

    def matches_rule(self, rule: NetworkRule) -> bool:
        """Return whether `rule`, whose host pattern matches, allows this request."""
        if not rule.is_http_rule:
            return True
        try:
            path = self._get_unambiguous_path(rule.method != ANY_METHOD)
        except RejectionError:
            return False
        return rule.method in (ANY_METHOD, self.method) and matches_path(rule.path_pattern, path)

    def suggest_rule(self, host: IPAddress | str, port: int | None) -> str:
        """Return the narrowest rule that allows this request. Raise `RejectionError` if no rule for its method can."""
        path = escape_wildcards(self._get_unambiguous_path(is_method_restricted=True))
        if len(path) > _MAX_SUGGESTED_PATH_LENGTH:
            path = path[: path.rindex("/", 0, _MAX_SUGGESTED_PATH_LENGTH)] + "/*"
        return f"{self.method if self.method in RULE_METHODS else ANY_METHOD} {format_endpoint(host, port)}{path}"

    def _get_unambiguous_path(self, is_method_restricted: bool) -> str:
        if self.override:
            raise RejectionError(403, f"The request has {self.override}, with which a server could bypass the rules.")
        if is_method_restricted and self.has_body and self.method in ("GET", "HEAD"):
            raise RejectionError(403, f"A rule for {self.method} does not allow a request body.")
        try:
            return normalize_path(self.target.partition(b"?")[0].decode("latin-1"))
        except ValueError as error:
            raise RejectionError(403, f"The request path {error}, so a server might read it differently.") from None


def check_request(request: h11.Request, hosts: tuple[IPAddress | str, ...], port: int) -> CheckedRequest:
    """Raise `RejectionError` unless `request` is unambiguous and names one of `hosts`, whatever the rules are."""
    if not request.http_version.startswith(b"1."):
        raise RejectionError(505, NOT_HTTP_REASON)
    if request.method.upper() in (*_ECHO_METHODS, b"CONNECT"):
        raise RejectionError(403, f"{request.method.decode()} is not allowed for a host that has a secret or a rule.")
    target, override, framing_headers = request.target, None, {}
    if match := _ABSOLUTE_TARGET_PATTERN.fullmatch(target):
        _check_authority(match[1], hosts, port)
        target = b"/" + match[2]
    if not target.startswith(b"/") or b"#" in target:
        raise RejectionError(400, "The request target must be a path with an optional query.")
    head_length = len(request.method) + len(target)
    for raw_name, value in request.headers:
        head_length += len(raw_name) + len(value) + 4
        # CGI and its descendants do not distinguish `_` from `-`.
        name = raw_name.replace(b"_", b"-")
        if name == b"host" or name in _HOST_HEADERS:
            _check_authority(value, hosts, port)
        elif name == b"forwarded":
            for authority in re.findall(rb'host\s*=\s*"?([^";,]*)', value, re.IGNORECASE):
                _check_authority(authority, hosts, port)
        elif name in _FRAMING_HEADERS:
            framing_headers[raw_name] = value
        elif name in _METHOD_HEADERS and any(method in value.upper() for method in _ECHO_METHODS):
            raise RejectionError(403, "TRACE is not allowed for a host that has a secret or a rule.")
        elif name in _METHOD_HEADERS or name in _PATH_HEADERS:
            override = f"the header {name.decode()}"
        elif name == b"upgrade" and value.lower() != b"h2c":
            # The offer of `h2c` is optional for the client, so the proxy removes it instead.
            raise RejectionError(
                403, "A protocol upgrade, such as to WebSocket, is not allowed for a host that has a secret or a rule."
            )
    if head_length > MAX_HEADER_BYTES:
        raise RejectionError(431, OVERSIZED_HEAD_REASON)
    if len(framing_headers) > 1 or not framing_headers.keys() <= _FRAMING_HEADERS:
        raise RejectionError(400, "The request has conflicting Content-Length and Transfer-Encoding headers.")
    if (query := target.partition(b"?")[2]) and _METHOD_PARAMETER_PATTERN.search(unquote_plus(query.decode("latin-1"))):
        override = "a query parameter that overrides the method"
    has_body = any(value.strip(b"0") for value in framing_headers.values())
    return CheckedRequest(request.method.decode(), target, has_body, override)


def _check_authority(authority: bytes, hosts: tuple[IPAddress | str, ...], port: int) -> None:
    if authority == b"%s:%d" % (host_name := str(hosts[0]).encode(), port) or authority == host_name:
        return
    try:
        named_host, named_port = split_endpoint(authority.decode("ascii"))
        if parse_host(named_host) in hosts and named_port in (None, port):
            return
    except ValueError:
        pass
    raise RejectionError(
        421, f"The request names the host {authority[:100].decode('latin-1')!a}, which differs from its connection's."
    )
