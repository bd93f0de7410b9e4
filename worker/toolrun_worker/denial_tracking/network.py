"""Records the hosts that a tool is not allowed to connect to.

Under a grant by hostname, the host's proxy also records each denial, but does not know which call caused it.
"""

from __future__ import annotations

import _socket
import errno
import os
import socket
from collections.abc import Callable
from typing import Any

from toolrun_worker import denial_tracking
from toolrun_worker.protocol.messages import DeniedAccess
from toolrun_worker.sandbox.egress import has_loopback_listener

# The proxy resolves each granted hostname to an address with this prefix.
_SYNTHETIC_ADDRESS_PREFIX = "198.18."
_hostnames_by_synthetic_address: dict[str, str] = {}


def install_network_hooks(has_network_namespace: bool) -> None:
    """Wrap the name resolution functions and the `connect` methods of `socket`, for a tool without a network grant."""
    vars(_socket)["getaddrinfo"] = _wrap_resolver(_socket.getaddrinfo)
    for name in ("gethostbyname", "gethostbyname_ex"):
        setattr(socket, name, _wrap_resolver(getattr(socket, name)))
    for name in ("connect", "connect_ex"):
        setattr(socket.socket, name, _wrap_connect(getattr(_socket.socket, name), has_network_namespace))


def install_proxy_hooks() -> None:
    """Wrap `getaddrinfo` and `connect`, for a grant by hostname. The wrappers change no argument, result or error."""
    getaddrinfo, connect = _socket.getaddrinfo, socket.socket.connect

    def getaddrinfo_with_tracking(host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            addresses = getaddrinfo(host, port, *args, **kwargs)
        except socket.gaierror:
            # `args` is (family, type, proto, flags). The host ignores a record for a granted hostname.
            if host and not (args[3:] and args[3] & socket.AI_NUMERICHOST):
                _record_denied_connection(os.fsdecode(host), None)
            raise
        for *_, (address, *_) in addresses:
            if host and str(address).startswith(_SYNTHETIC_ADDRESS_PREFIX) and address != os.fsdecode(host):
                _hostnames_by_synthetic_address[str(address)] = os.fsdecode(host)
        return addresses

    def connect_with_tracking(self: socket.socket, address: Any) -> None:
        try:
            connect(self, address)
        except PermissionError:
            if self.family in (socket.AF_INET, socket.AF_INET6) and self.type == socket.SOCK_STREAM:
                host = os.fsdecode(_hostnames_by_synthetic_address.get(address[0], address[0]))
                if not host.startswith(_SYNTHETIC_ADDRESS_PREFIX):
                    _record_denied_connection(host, address[1])
            raise

    vars(_socket)["getaddrinfo"] = getaddrinfo_with_tracking
    socket.socket.connect = connect_with_tracking  # type: ignore[method-assign, assignment]


def _wrap_resolver(resolve: Callable[..., Any]) -> Callable[..., Any]:
    def resolve_with_tracking(host: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return resolve(_normalize_host(host), *args, **kwargs)
        except socket.gaierror:
            # For `getaddrinfo`, `args` is (port, family, type, proto, flags).
            is_numeric_only = args[4:] and args[4] & socket.AI_NUMERICHOST
            if not host or is_numeric_only or _normalize_host(host).replace(".", "").isdigit():
                raise
        raise _record_denied_connection(_normalize_host(host), args[0] if args else None)

    return resolve_with_tracking


def _wrap_connect(connect: Callable[..., Any], has_network_namespace: bool) -> Callable[..., Any]:
    def connect_with_tracking(self: socket.socket, address: Any) -> Any:
        if self.family not in (socket.AF_INET, socket.AF_INET6) or self.type != socket.SOCK_STREAM:
            return connect(self, address)
        host, port = _normalize_host(address[0]), address[1]
        if has_network_namespace and has_loopback_listener(host, port):
            return connect(self, (host, *address[1:]))
        error: OSError = _record_denied_connection(host, port)
        if has_network_namespace and (host.startswith("127.") or host == "::1"):
            # The tool may be retrying until a server that it has started is listening.
            error = ConnectionRefusedError(errno.ECONNREFUSED, error.strerror)
        if connect is _socket.socket.connect_ex:
            return error.errno
        raise error

    return connect_with_tracking


def _record_denied_connection(host: str, port: object) -> PermissionError:
    """Record the denial, and return the error to raise."""
    target = f"[{host}]" if ":" in host else host
    target += f":{port}" if str(port).isdigit() and port else ""
    denial_tracking.record_denial(DeniedAccess("network", target.encode(errors="replace")))
    return PermissionError(errno.EACCES, f"The sandbox does not allow a connection to {target}")


def _normalize_host(host: Any) -> Any:
    """Decode `host`, and map the local hostnames to 127.0.0.1. Without namespaces, /etc/hosts is not readable."""
    name = host.decode() if isinstance(host, bytes) else host
    return "127.0.0.1" if name in ("localhost", os.uname().nodename) else name
