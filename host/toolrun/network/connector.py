"""Opens the upstream connection for a tool.

A hostname is resolved once, each address is validated, and the connection goes to a validated address. A DNS record
that changes in between therefore cannot redirect it.
"""

import asyncio
import base64
import errno
import socket
from contextlib import suppress
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from toolrun.network.request_parser import HEADER_TERMINATOR, MAX_HEADER_BYTES
from toolrun.network.rules import LOCALHOST_ALIASES, HostAllowlist, format_endpoint, parse_host
from toolrun_runtimes.ip_addresses import IPAddress

_ADDRESS_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_LOOKUPS = 2
_RULE_ADDRESS_CACHE_SECONDS = 10


class ConnectionDeniedError(PermissionError):
    """The allowlist does not permit the endpoint `target`. `reason` is set if a grant for it would not help."""

    def __init__(self, target: str, reason: str | None = None) -> None:
        super().__init__(errno.EACCES, f"the sandbox does not allow a connection to {target}")
        self.target = target
        self.reason = reason


class Connector:
    """Connects to the destinations that an allowlist permits, through the host's upstream proxy if it has one."""

    def __init__(self, allowlist: HostAllowlist) -> None:
        self._allowlist = allowlist
        self._proxy_urls = getproxies_environment()
        # `getaddrinfo` runs in a thread pool that all workers share, so one worker must not exhaust it.
        self._lookup_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LOOKUPS)
        # The addresses of each hostname that has HTTP rules, and when they expire.
        self._rule_addresses: dict[IPAddress | str, tuple[list[IPAddress], float]] = {}

    async def open_connection(self, host: IPAddress | str, port: int) -> socket.socket:
        """Return a connected non-blocking socket. Raise `ConnectionDeniedError`, or another `OSError` on failure."""
        if not self._allowlist.is_host_allowed(host, port):
            raise ConnectionDeniedError(format_endpoint(host, port))
        proxy_url = self._proxy_urls.get("http" if port == 80 else "https") or self._proxy_urls.get("all")
        if proxy_url and proxy_bypass_environment(format_endpoint(host, port), self._proxy_urls):
            proxy_url = None
        try:
            addresses = await self._resolve_host(host, port)
        except socket.gaierror:
            # Behind an upstream proxy, external hostnames often do not resolve locally.
            if not proxy_url:
                raise
            addresses = []
        allowed_addresses = [
            address for address in addresses if self._allowlist.is_resolved_address_allowed(address, port)
        ]
        uses_proxy = proxy_url and not (allowed_addresses and allowed_addresses[0].is_loopback)
        # An upstream proxy chooses the address itself, so in that case every address must be allowed.
        if addresses and (not allowed_addresses or (uses_proxy and allowed_addresses != addresses)):
            raise ConnectionDeniedError(
                format_endpoint(next(address for address in addresses if address not in allowed_addresses), port)
            )
        if bypassed_host := await self._find_bypassed_host(host, port, allowed_addresses):
            raise ConnectionDeniedError(
                format_endpoint(host, port),
                f"That connection could bypass the HTTP rules of {bypassed_host}, which is reachable only by that "
                "name. To allow another service there, grant it by hostname, or give it and the rules different ports.",
            )
        if proxy_url and uses_proxy:
            return await self._open_tunnel(proxy_url, format_endpoint(host, port))
        return await _connect_to_any(allowed_addresses, port)

    async def _find_bypassed_host(self, host: IPAddress | str, port: int, addresses: list[IPAddress]) -> str | None:
        """Return a host with HTTP rules that a connection to `host`, with `addresses`, could reach without them."""
        allowlist = self._allowlist
        if not allowlist.needs_interception or allowlist.is_limited_to_http(host, port):
            return None
        for address in addresses:
            if allowlist.is_limited_to_http(address, port):
                return str(address)
        is_address = not isinstance(host, str) or host == "localhost"
        exact_patterns = [
            rule.host_pattern for rule in allowlist.find_rules(host, port) if not rule.host_pattern.is_wildcard
        ]
        # Unrelated sites share the addresses of a CDN, so a hostname that a grant names is not compared.
        if not is_address and (exact_patterns or allowlist.is_intercepted(host, port)):
            return None
        is_port_granted = any(pattern.port for pattern in exact_patterns)
        for pattern in dict.fromkeys(rule.host_pattern for rule in allowlist.http_rules):
            if is_port_granted and pattern.port not in (None, port):
                continue
            if not pattern.is_wildcard:
                if set(addresses).intersection(await self._resolve_rule_host(pattern.host)):
                    return str(pattern.host)
            elif is_address and pattern.host:
                # The addresses of all subdomains cannot be looked up.
                return f"*.{pattern.host}"
        return None

    async def _resolve_rule_host(self, host: IPAddress | str) -> list[IPAddress]:
        addresses, expires_at = self._rule_addresses.get(host, ([], 0))
        if (now := asyncio.get_running_loop().time()) >= expires_at:
            with suppress(socket.gaierror):
                addresses = await self._resolve_host("localhost" if host in LOCALHOST_ALIASES else host, 0)
            self._rule_addresses[host] = addresses, now + _RULE_ADDRESS_CACHE_SECONDS
        return addresses

    async def _resolve_host(self, host: IPAddress | str, port: int) -> list[IPAddress]:
        if not isinstance(host, str):
            return [host]
        async with self._lookup_semaphore:
            address_infos = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = (parse_host(str(address_info[4][0]).partition("%")[0]) for address_info in address_infos)
        return [address for address in dict.fromkeys(addresses) if not isinstance(address, str)]

    async def _open_tunnel(self, proxy_url: str, target: str) -> socket.socket:
        """Open a CONNECT tunnel to `target` through the upstream proxy.

        Unencrypted HTTP is tunneled too. Otherwise the tool could send the proxy further requests for any other host.
        """
        url = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if url.scheme != "http" or not url.hostname:
            raise OSError(errno.EPROTONOSUPPORT, "the upstream proxy URL must use the http:// scheme")
        request_lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
        if url.username:
            credentials = base64.b64encode(f"{unquote(url.username)}:{unquote(url.password or '')}".encode())
            request_lines.append(f"Proxy-Authorization: Basic {credentials.decode()}")
        loop, port = asyncio.get_running_loop(), url.port or 80
        server = await _connect_to_any(await self._resolve_host(url.hostname, port), port)
        try:
            await loop.sock_sendall(server, "\r\n".join(request_lines).encode() + HEADER_TERMINATOR)
            response_head = b""
            # Read one byte at a time, because the data after the response head belongs to the tool.
            while (
                not response_head.endswith(HEADER_TERMINATOR)
                and len(response_head) < MAX_HEADER_BYTES
                and (byte := await loop.sock_recv(server, 1))
            ):
                response_head += byte
            if response_head[9:10] != b"2":
                raise ConnectionRefusedError(
                    errno.ECONNREFUSED, f"the upstream proxy returned status {response_head[9:12]!r}"
                )
        except BaseException:
            server.close()
            raise
        return server


async def _connect_to_any(addresses: list[IPAddress], port: int) -> socket.socket:
    *earlier_addresses, last_address = addresses
    for address in earlier_addresses:
        try:
            async with asyncio.timeout(_ADDRESS_TIMEOUT_SECONDS):
                return await _connect_to_address(address, port)
        except OSError:
            continue
    return await _connect_to_address(last_address, port)


async def _connect_to_address(address: IPAddress, port: int) -> socket.socket:
    server = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        server.setblocking(False)
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(server, (str(address), port))
    except BaseException:
        server.close()
        raise
    return server
