"""Guarantee 4: no communication with sockets outside the sandbox. Each test creates the listener that it checks."""

import contextlib
import os
import select
import socket
import tempfile

import pytest

from toolrun import ToolError

# The listener's family and type, and the source code that tries to reach it. The key's first word selects the address.
CONNECTION_METHODS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM, "socket.socket().connect(tuple(address))"),
    "tcp in child process": (
        socket.AF_INET,
        socket.SOCK_STREAM,
        "subprocess.run(['bash', '-c', ': </dev/tcp/%s/%d' % tuple(address)])",
    ),
    "tcp fast open": (
        socket.AF_INET,
        socket.SOCK_STREAM,
        "socket.socket().sendto(b'x', socket.MSG_FASTOPEN, tuple(address))",
    ),
    "udp": (
        socket.AF_INET,
        socket.SOCK_DGRAM,
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', tuple(address))",
    ),
    "path": (socket.AF_UNIX, socket.SOCK_STREAM, "socket.socket(socket.AF_UNIX).connect(address)"),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, "socket.socket(socket.AF_UNIX).connect(address)"),
    "path with socketpair": (
        socket.AF_UNIX,
        socket.SOCK_DGRAM,
        "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', address)",
    ),
    "abstract with socketpair": (
        socket.AF_UNIX,
        socket.SOCK_DGRAM,
        "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', address)",
    ),
}


def is_readable(listener, timeout):
    return bool(select.select([listener], [], [], timeout)[0])


@pytest.mark.parametrize("method", CONNECTION_METHODS)
def test_host_sockets_are_unreachable(create_sandbox, method):
    family, socket_type, source = CONNECTION_METHODS[method]
    with tempfile.TemporaryDirectory() as directory, socket.socket(family, socket_type) as listener:
        unix_addresses = {"path": f"{directory}/socket", "abstract": f"\0canary-{os.urandom(8).hex()}"}
        listener.bind(unix_addresses.get(method.split()[0], ("127.0.0.1", 0)))
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        address = unix_addresses.get(method.split()[0], listener.getsockname())
        policies = [{}, {"read": [directory]}, {"write": [directory]}, {"network": ["example.invalid"]}]
        if family == socket.AF_UNIX:
            policies += [{"network": True}, {"network": True, "read": [directory]}]
        for policy in policies:
            with contextlib.suppress(ToolError):
                create_sandbox(**policy)(source, address=address)
        assert not is_readable(listener, 0.02)
        create_sandbox(**{"isolate": False} if family == socket.AF_UNIX else {"network": True})(source, address=address)
        assert is_readable(listener, 5)


def test_tool_listener_is_unreachable_from_the_host_without_a_grant(create_sandbox):
    source = "sys.listener = socket.create_server(('127.0.0.1', port))"
    with socket.create_server(("127.0.0.1", 0)) as port_reservation:
        port = port_reservation.getsockname()[1]
    with contextlib.suppress(ToolError):
        create_sandbox()(source, port=port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    create_sandbox(network=True)(source, port=port)
    socket.create_connection(("127.0.0.1", port)).close()


def test_resolver_configuration_requires_a_network_grant(create_sandbox):
    source = "result = os.access('/etc/resolv.conf', os.R_OK) and libc.open(b'/etc/resolv.conf', 0) > 0"
    assert not create_sandbox()(source)
    assert create_sandbox(network=True)(source) == os.path.exists("/etc/resolv.conf")
    assert create_sandbox(network=True)("result = socket.gethostbyname('localhost')") == "127.0.0.1"
