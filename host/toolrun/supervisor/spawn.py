"""Spawns a fork server process.

This module has minimal imports, so that the CLI can start the server first and import the rest while it boots.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import sys
from importlib.machinery import PathFinder

import toolrun_worker

# The server's PID, and the file descriptor of the host's socket.
SpawnedServer = tuple[int, int]

_prestarted_servers: dict[tuple[str, str], SpawnedServer] = {}


def spawn_fork_server(executable: str, msgspec_directory: str, *boot_flags: str) -> SpawnedServer:
    """Spawn a fork server with the interpreter `executable`, or return the matching prestarted one."""
    if prestarted_server := _prestarted_servers.pop((executable, msgspec_directory), None):
        return prestarted_server
    boot_script = os.path.join(os.path.dirname(os.path.realpath(toolrun_worker.__file__)), "boot.py")
    host_socket, child_socket = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        # If the application has called `socket.setdefaulttimeout`, both sockets start as non-blocking.
        child_socket.setblocking(True)
        pid = os.posix_spawn(
            executable,
            [executable, "-ISu", "-Xutf8", boot_script, msgspec_directory, *boot_flags],
            {},
            file_actions=[(os.POSIX_SPAWN_DUP2, child_socket.fileno(), stdio_fd) for stdio_fd in range(3)],
            # The server must not receive the terminal's SIGINT, or inherit blocked or ignored signals.
            setpgroup=0,
            setsigmask=(),
            setsigdef=_signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP},
        )
        return pid, host_socket.detach()
    finally:
        host_socket.close()
        child_socket.close()


def find_host_server_key() -> tuple[str, str] | None:
    """Return the executable and the msgspec directory for the host's interpreter, without importing or probing it."""
    # After the import, `sys.path` may have gained a directory with an untrusted package of that name.
    spec = sys.modules["msgspec"].__spec__ if "msgspec" in sys.modules else PathFinder.find_spec("msgspec")
    if sys.platform == "linux" and spec and spec.origin:
        return os.path.realpath(vars(sys)["_base_executable"]), os.path.dirname(spec.origin)
    return None


def prestart_fork_server(runs_only_commands: bool) -> None:
    """Spawn the server for the host's interpreter, which most tools use. If unused, it exits with the host."""
    if key := find_host_server_key():
        _prestarted_servers[key] = spawn_fork_server(*key, *["--commands"] * runs_only_commands)


def has_prestarted_server() -> bool:
    """Return whether `prestart_fork_server` has spawned a server that is still unused."""
    return bool(_prestarted_servers)
