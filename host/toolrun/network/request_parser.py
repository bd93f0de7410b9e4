"""Parses the first request on an HTTP proxy connection, and rewrites the head of its response.

A head is the start line and the headers. The proxy relays all other bytes without parsing them.
"""

import re

from msgspec import Struct

from toolrun.network.rules import parse_host, split_endpoint
from toolrun_runtimes.ip_addresses import IPAddress

MAX_HEADER_BYTES = 65536
HEADER_TERMINATOR = b"\r\n\r\n"

_CONNECT_LINE_PATTERN = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]")
_HTTP_LINE_PATTERN = re.compile(rb"([A-Z-]+) (?i:http)://(?:[^/?#@ ]*@)?([^/?#@ ]+)([/?][^ \r\n]*)? (HTTP/1\.[01])")


class ProxyRequest(Struct, frozen=True):
    """The destination of a proxy request."""

    host: IPAddress | str
    port: int
    # The head to send to the server, or None for a CONNECT request.
    forwarded_head: bytes | None


def rewrite_response_head(head: bytes) -> bytes:
    """Return the head of a final (not 1xx) response with `Connection: close` and the terminator."""
    return b"\r\n".join(_set_connection_close(head.split(b"\r\n"))) + HEADER_TERMINATOR


def parse_proxy_request(head: bytes) -> ProxyRequest:
    """Parse a CONNECT request or a request for an absolute `http://` URL. Raise `ValueError` for any other."""
    request_line, *headers = head.split(b"\r\n")
    if connect_match := _CONNECT_LINE_PATTERN.fullmatch(request_line):
        host, port = split_endpoint(connect_match[1].decode("ascii"))
        return ProxyRequest(parse_host(host), port or 443, None)
    if not (http_match := _HTTP_LINE_PATTERN.fullmatch(request_line)):
        raise ValueError("expected a CONNECT request or a request for an absolute http:// URL")
    method, authority, path, version = http_match.groups(b"")
    host, port = split_endpoint(authority.decode("ascii"))
    headers = [header for header in headers if not header.lower().startswith(b"proxy-")]
    if not any(header.lower().startswith(b"upgrade:") for header in headers):
        headers = _set_connection_close(headers)
    forwarded_line = b"%s /%s %s" % (method, path.removeprefix(b"/"), version)
    return ProxyRequest(parse_host(host), port or 80, b"\r\n".join([forwarded_line, *headers]) + HEADER_TERMINATOR)


def _set_connection_close(headers: list[bytes]) -> list[bytes]:
    """The connection is bound to one server, so the client must not reuse it for requests to other hosts."""
    return [*(header for header in headers if not header.lower().startswith(b"connection:")), b"Connection: close"]
