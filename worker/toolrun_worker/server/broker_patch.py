"""Wraps the standard library functions that reach the broker, so that they behave as they do without it.

Until the broker has received a system call, any signal handler without `SA_RESTART` interrupts it, and Python installs
its handlers without that flag. No seccomp option prevents this. Forcing the flag would stop handlers from interrupting
a blocking `read`.

The wrappers are not a security boundary. Native code that bypasses them still reaches the broker.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import functools
import os
import select
import signal
import socket
import stat
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from toolrun_worker.import_hooks import BuiltinFunctionWrapper, register_post_import_hook
from toolrun_worker.sandbox.egress import REDIRECTED_SOCKET_MODE

_OS_FUNCTION_NAMES = ("fchmod", "chown", "fchown", "lchown", "kill", "killpg")
# Each worker replaces these with the wrappers of `denial_tracking`.
_TRACKED_OS_FUNCTION_NAMES = ("chmod", "utime")
_SIGNAL_FUNCTION_NAMES = ("pthread_kill", "raise_signal")
# libc calls `connect` to send a DNS query, and reports `EINTR` as a failed lookup.
_RESOLVER_FUNCTION_NAMES = ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo")
_OPTION_NAMES_BY_LEVEL = {
    socket.SOL_SOCKET: "SO_KEEPALIVE SO_LINGER SO_OOBINLINE SO_RCVLOWAT SO_RCVTIMEO SO_REUSEADDR SO_SNDTIMEO",
    socket.IPPROTO_TCP: "TCP_CORK TCP_KEEPCNT TCP_KEEPIDLE TCP_KEEPINTVL TCP_NOTSENT_LOWAT TCP_USER_TIMEOUT",
    socket.IPPROTO_IP: "IP_TOS IP_TTL",
}
# Each item is a (level, option) pair. A Python that was built with old headers lacks some of the constants.
_SOCKET_OPTIONS = [
    (level, getattr(socket, name))
    for level, names in _OPTION_NAMES_BY_LEVEL.items()
    for name in names.split()
    if hasattr(socket, name)
]
# The size of the largest value, `struct timeval`.
_MAX_OPTION_BYTES = 16

# The inode and the `connect` address of the last redirected socket with each file descriptor number.
_destinations_by_fd: dict[int, tuple[int, Any]] = {}


def patch_interruptible_functions() -> None:
    """Make metadata changes, signals and `mmap` repeat after `EINTR`. The fork server calls this for all workers."""
    for module, names in ((os, _OS_FUNCTION_NAMES), (signal, _SIGNAL_FUNCTION_NAMES)):
        for name in names:
            _FunctionWrapper(module, name, _call_with_retry).install()
    register_post_import_hook("mmap", _patch_mmap)


def patch_tracked_functions() -> None:
    """Do the same for the functions that `install_file_hooks` has replaced in this worker."""
    for name in _TRACKED_OS_FUNCTION_NAMES:
        _FunctionWrapper(os, name, _call_with_retry).install()


def patch_network_functions() -> None:
    """Hide the redirection of `connect`, which interrupts the call and replaces the socket."""
    for name in _RESOLVER_FUNCTION_NAMES:
        _FunctionWrapper(socket, name, _call_with_signals_blocked).install()
    for name, method in (("connect", _connect), ("connect_ex", _connect_ex), ("getpeername", _get_peer_name)):
        setattr(socket.socket, name, functools.wraps(getattr(_socket.socket, name))(method))


class _FunctionWrapper(BuiltinFunctionWrapper):
    """Calls `module.<name>` through `invoke`."""

    def __init__(self, module: Any, name: str, invoke: Callable[..., Any]) -> None:
        super().__init__(module, name)
        self._module, self._invoke = module, invoke

    def install(self) -> None:
        """Replace the function in its module, and in the sets that `shutil` checks for optional parameters."""
        setattr(self._module, self.__name__, self)
        self.copy_parameter_support()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._invoke(self.__wrapped__, *args, **kwargs)


def _patch_mmap(module: Any) -> None:
    create_mapping = module.mmap.__new__

    def create_with_retry(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return _call_with_retry(create_mapping, cls, *args, **kwargs)

    attributes = {"__new__": create_with_retry, "__slots__": (), "__module__": "mmap", "__doc__": module.mmap.__doc__}
    module.mmap = type("mmap", (module.mmap,), attributes)


def _call_with_retry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Repeat the call after `EINTR`. The interrupted call has had no effect, and the signal's handler has run."""
    while True:
        try:
            return function(*args, **kwargs)
        except InterruptedError as error:
            # A signal handler can raise its own `InterruptedError`.
            if error.errno != errno.EINTR:
                raise


def _call_with_signals_blocked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Block the signals that have a Python handler. This delays no handler, because none can run inside libc."""
    handled_signals = [
        signal_number for signal_number in range(1, _signal.NSIG) if callable(_signal.getsignal(signal_number))
    ]
    # `pthread_sigmask` runs pending handlers, which may raise, so the call that changes the mask is inside the `try`.
    original_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, handled_signals)
        return function(*args, **kwargs)
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, original_mask)


def _connect(self: socket.socket, address: Any, /) -> None:
    _connect_through_broker(_socket.socket.connect, self, address)


def _connect_ex(self: socket.socket, address: Any, /) -> Any:
    return _connect_through_broker(_socket.socket.connect_ex, self, address)


def _connect_through_broker(connect: Callable[..., Any], client: socket.socket, address: Any) -> Any:
    """Call `connect` until it is not interrupted. Then restore what the broker's replacement socket lacks."""
    is_tcp = client.family in (socket.AF_INET, socket.AF_INET6) and client.type == socket.SOCK_STREAM
    changed_options = _read_options(client).items() - _get_default_options().items() if is_tcp else ()
    while True:
        result = _call_with_retry(connect, client, address)
        # After `EINTR`, Python waits until a blocking socket is writable, and reports success. An unconnected socket is
        # writable at once.
        if result != errno.EINTR and (result or _has_connected(client, address)):
            break
    if not result and _is_redirected(socket_stat := os.fstat(client.fileno())):
        _destinations_by_fd[client.fileno()] = socket_stat.st_ino, address
        for (level, option), value in changed_options:
            with suppress(OSError):
                client.setsockopt(level, option, value)
    return result


def _has_connected(client: socket.socket, address: Any) -> bool:
    """Return whether `connect` has taken effect, even if the peer has reset the connection since."""
    if _is_redirected(os.fstat(client.fileno())):
        return True
    with suppress(OSError):
        _socket.socket.getpeername(client)
        return True
    # `getpeername` fails for a UDP socket that is connected to port 0.
    if client.family != socket.AF_UNIX and not address[1]:
        return True
    # A reset shuts the socket down for reading. An unconnected socket does not report that.
    poller = select.poll()
    poller.register(client, select.POLLRDHUP)
    return any(event_mask & select.POLLRDHUP for _, event_mask in poller.poll(0))


def _is_redirected(socket_stat: os.stat_result) -> bool:
    return stat.S_IMODE(socket_stat.st_mode) == REDIRECTED_SOCKET_MODE


def _get_peer_name(self: socket.socket, /) -> Any:
    """Return the address that was passed to `connect`, instead of the address of the proxy's socket."""
    peer_address, inode = _socket.socket.getpeername(self), os.fstat(self.fileno()).st_ino
    for destination_inode, destination in list(_destinations_by_fd.values()):
        if destination_inode == inode:
            with suppress(OSError):
                return socket.getaddrinfo(destination[0], destination[1], self.family, self.type)[0][4]
    return peer_address


def _read_options(tcp_socket: _socket.socket) -> dict[tuple[int, int], bytes]:
    """Return the values of the `_SOCKET_OPTIONS` that the kernel supports."""
    values = {}
    for level, option in _SOCKET_OPTIONS:
        try:
            values[level, option] = tcp_socket.getsockopt(level, option, _MAX_OPTION_BYTES)
        except OSError:
            continue
    return values


@functools.cache
def _get_default_options() -> dict[tuple[int, int], bytes]:
    with closing(_socket.socket()) as new_socket:
        return _read_options(new_socket)
