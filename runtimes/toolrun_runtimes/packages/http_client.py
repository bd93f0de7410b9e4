"""The HTTP client for archives and registries, with socket timeouts, bounded response bodies and SSRF protection.

A URL may contain a password or a signed query, so every message uses `redact_url`. The client is built on urllib
because other HTTP libraries write complete URLs to the log.
"""

import base64
import hashlib
import http.client
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPResponse
from ipaddress import ip_address
from typing import Any, cast, override
from urllib.parse import quote, unquote, urlsplit

from toolrun_runtimes.ip_addresses import IPAddress, is_public_address
from toolrun_runtimes.launch import SetupFailure

# The delay before each retry of a request.
RETRY_DELAYS_SECONDS = (0.1, 0.4)

_SAFE_URL_CHARACTERS = "%/:?@!$&'()*+,;=[]"


class HttpFailure(SetupFailure):
    """A request failed. `status` is None if no complete response arrived. `body` is the start of an error response."""

    def __init__(self, message: str, status: int | None = None, body: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.body = body

    @property
    def is_transient(self) -> bool:
        """Whether a retry may succeed."""
        return self.status is None or self.status == 429 or self.status >= 500


class SsrfGuard:
    """Prevents a public server from directing the host to a private address through a link or a redirect.

    Use one instance for a server that the user specified (the *origin*) and for every URL that it supplies.
    """

    def __init__(self) -> None:
        # The addresses at which the origin was reached. A second DNS lookup could return different ones.
        self.origin_addresses: frozenset[IPAddress] = frozenset()

    def is_address_allowed(self, address: IPAddress) -> bool:
        """Return whether `address` is public, or the origin has been reached and only at private addresses."""
        return is_public_address(address) or (
            bool(self.origin_addresses) and not any(map(is_public_address, self.origin_addresses))
        )

    def create_handlers(self, is_user_specified: bool) -> list[urllib.request.BaseHandler]:
        """Return urllib handlers that enforce this guard. A user-specified URL is exempt, but its redirects are not."""
        return [_GuardedHttpHandler(self, is_user_specified), _GuardedHttpsHandler(self, is_user_specified)]


def redact_url(url: str) -> str:
    """Return `url` without its user name, password, query and fragment. Raise `SetupFailure` if it is not HTTP(S)."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{quote(parts.netloc.rpartition('@')[2] + parts.path, _SAFE_URL_CHARACTERS)}"
    raise SetupFailure(
        "the URL must look like https://host/path, with any `/`, `?` or `#` in a password percent-encoded"
    )


def get_url_identity(url: str) -> str:
    """Return the redacted `url` with a hash of its query, which distinguishes URLs that differ only in the query."""
    redacted_url, query = redact_url(url), urlsplit(url).query
    return f"{redacted_url}#{hashlib.sha256(query.encode()).hexdigest()[:16]}" if query else redacted_url


def get_url_file_name(url: str) -> str:
    """Return the last path segment of `url`, percent-decoded."""
    return unquote(redact_url(url).rpartition("/")[2])


def send_request(
    method: str,
    url: str,
    *,
    timeout: float,
    ssrf_guard: SsrfGuard,
    headers: Mapping[str, str] | None = None,
    body: bytes | Iterable[bytes] | None = None,
    retry: bool = False,
    is_user_specified: bool = True,
) -> http.client.HTTPResponse:
    """Return the response if its status is 2xx. Raise `HttpFailure` otherwise, or `SetupFailure` for a blocked URL.

    `timeout` applies to each socket operation. If `retry` is true, a transient failure is retried, unless the attempt
    took `timeout` seconds or more. `is_user_specified` is false for a URL that the origin of `ssrf_guard` supplied.
    """
    redacted_url, parts = redact_url(url), urlsplit(url)
    query = f"?{quote(parts.query, _SAFE_URL_CHARACTERS)}" if parts.query else ""
    retry_delays = list(RETRY_DELAYS_SECONDS if retry else ())
    while True:
        request = urllib.request.Request(
            redacted_url + query, body, {"User-Agent": "toolrun", **(headers or {})}, method=method
        )
        if parts.username is not None:
            credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
        start_time = time.monotonic()
        try:
            with _translate_http_errors(url):
                opener = urllib.request.build_opener(_RedirectHandler, *ssrf_guard.create_handlers(is_user_specified))
                return cast(http.client.HTTPResponse, opener.open(request, timeout=timeout))
        except HttpFailure as error:
            if not (retry_delays and error.is_transient and time.monotonic() - start_time < timeout):
                raise
        time.sleep(retry_delays.pop(0))


def iter_response_chunks(
    response: http.client.HTTPResponse, url: str, max_bytes: int, timeout: float
) -> Iterator[bytes]:
    """Yield the body of `response` in chunks, and close it.

    Raise `SetupFailure` if the body exceeds `max_bytes`, and `HttpFailure` if it is truncated or takes more than
    `timeout` seconds in total.
    """
    deadline = time.monotonic() + timeout
    received_bytes = 0
    with response, _translate_http_errors(url):
        while chunk := response.read1(1 << 20):
            received_bytes += len(chunk)
            if received_bytes + (response.length or 0) > max_bytes:
                raise SetupFailure(f"{redact_url(url)} is larger than the limit of {max_bytes >> 20:,} MiB")
            if time.monotonic() > deadline:
                raise HttpFailure(f"{redact_url(url)} did not finish downloading in {timeout:g} s. Try again later.")
            yield chunk
        if response.length:
            raise http.client.IncompleteRead(b"")


class _GuardedHandler(urllib.request.AbstractHTTPHandler):
    """Checks the destination of each request with `ssrf_guard`, and records the addresses of the origin."""

    def __init__(self, ssrf_guard: SsrfGuard, is_user_specified: bool) -> None:
        super().__init__()
        self._ssrf_guard = ssrf_guard
        self._is_user_specified = is_user_specified

    @override
    def do_open(self, http_class: Any, req: Any, **options: Any) -> HTTPResponse:
        # urllib marks a redirected request as unverifiable.
        is_origin = self._is_user_specified and not req.unverifiable
        if req.has_proxy() or req._tunnel_host:
            # The user's proxy makes the connection, and it may resolve hostnames that this machine cannot.
            with suppress(socket.gaierror):
                addresses = self._resolve_and_validate(unquote(urlsplit(req.full_url).hostname or ""), is_origin)
                if is_origin:
                    self._ssrf_guard.origin_addresses |= set(addresses)
            return super().do_open(http_class, req, **options)

        def create_connection(host: str, **connection_options: Any) -> Any:
            connection = http_class(host, **connection_options)
            connection._create_connection = partial(self._connect_socket, is_origin)
            return connection

        return super().do_open(create_connection, req, **options)

    def _connect_socket(
        self, is_origin: bool, destination: tuple[str, int], timeout: float, _source_address: object
    ) -> socket.socket:
        """Connect to a validated IP address, so that no second DNS lookup can return a different one."""
        host, port = destination
        for address in self._resolve_and_validate(host, is_origin):
            try:
                connection = socket.create_connection((str(address), port), timeout)
            except OSError as error:
                last_error = error
                continue
            if is_origin:
                self._ssrf_guard.origin_addresses |= {address}
            return connection
        raise last_error

    def _resolve_and_validate(self, host: str, is_origin: bool) -> list[IPAddress]:
        """Return the addresses of `host`, or raise `SetupFailure` if any of them is not allowed."""
        resolved = [ip_address(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        addresses = [getattr(address, "ipv4_mapped", None) or address for address in resolved]
        for address in addresses:
            if not (is_origin or self._ssrf_guard.is_address_allowed(address)):
                raise SetupFailure(
                    f"blocked a link or redirect from a public server to the private address {address}. "
                    "If you trust that destination, pass its URL to `--tools` or `--registry`."
                )
        return addresses


class _GuardedHttpHandler(_GuardedHandler, urllib.request.HTTPHandler):
    pass


class _GuardedHttpsHandler(_GuardedHandler, urllib.request.HTTPSHandler):
    pass


class _RedirectHandler(urllib.request.HTTPRedirectHandler):
    @override
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        # Reject a redirect to FTP or a downgrade from HTTPS. Returning None makes urllib raise `HTTPError`.
        if urlsplit(newurl).scheme not in ("https", req.type):
            return None
        # Otherwise urllib would read the body of the redirect response, whose size is unbounded.
        fp.close()
        return super().redirect_request(req, fp, code, msg, headers, newurl)


@contextmanager
def _translate_http_errors(url: str) -> Iterator[None]:
    """Convert a network or HTTP error in the block to an `HttpFailure` that names the redacted `url`."""
    try:
        yield
    except urllib.error.HTTPError as error:
        body = b""
        with closing(error), suppress(OSError, http.client.HTTPException):
            body = error.read1(4096)
        reason_phrase = http.client.responses.get(error.code, "")
        raise HttpFailure(
            f"{redact_url(url)} returned HTTP {error.code} {reason_phrase}".strip(), error.code, body
        ) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise HttpFailure(
            f"{redact_url(url)} {_describe_connection_error(cause)}. Check the URL, or try again later."
        ) from None


def _describe_connection_error(cause: object) -> str:
    if isinstance(cause, TimeoutError):
        return "timed out"
    if isinstance(cause, http.client.IncompleteRead | ConnectionResetError):
        return "closed the connection before the response was complete"
    if isinstance(cause, OSError):
        return f"cannot be reached ({cause.strerror or cause})"
    return "sent an invalid HTTP response"
