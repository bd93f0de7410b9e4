"""The private directories of one executor's workspaces.

    <temporary directory>/toolrun-workspaces-RANDOM/
        NUMBER/         One workspace. All of it counts toward `Policy.disk`.
            files/      The working directory, unless the caller provides one
            home/       HOME
            tmp/        Mounted at /tmp, if the sandbox has namespaces

They outlive each worker, so no reaper can delete them. A *directory cleaner* process does, once its socket to the host
is closed.
"""

import itertools
import os
import signal
import socket
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import toolrun_worker
from toolrun.execution.background import run_in_background
from toolrun_runtimes.file_io import delete_tree
from toolrun_worker.sandbox.syscalls import syscall

_CLEANER_SOURCE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from toolrun_worker.processes.directory_cleaner import run_cleaner; run_cleaner(sys.argv[2])"
)

_cleaner_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class WorkspaceStorage:
    """The parent of the private directories, and its cleaner. The constructor raises `OSError` if either fails."""

    def __init__(self) -> None:
        self._root = os.path.realpath(tempfile.mkdtemp(prefix="toolrun-workspaces-"))
        self._directory_numbers = itertools.count(1)
        try:
            self._socket, self._cleaner_pid = _spawn_cleaner(self._root)
        except BaseException:
            os.rmdir(self._root)
            raise

    def create_directory(self) -> str:
        """Return a new directory with the subdirectories of one workspace."""
        directory = f"{self._root}/{next(self._directory_numbers)}"
        for name in ("", "files", "home", "tmp"):
            os.mkdir(f"{directory}/{name}", 0o700)
        return directory

    def register_reaper(self, reaper_pid: int) -> None:
        """Make the cleaner wait for the exit of a sandbox, whose processes could otherwise race with the deletion."""
        with suppress(OSError), open(syscall("pidfd_open", reaper_pid, 0), "rb", buffering=0) as pidfd:
            socket.send_fds(self._socket, [b"P"], [pidfd.fileno()])

    def close(self, wait: bool) -> None:
        """Delete all directories once the workers have exited. With `wait`, block until that is done."""
        self._socket.close()
        if wait:
            self._wait_for_cleaner()
        else:
            run_in_background(self._wait_for_cleaner)

    def _wait_for_cleaner(self) -> None:
        with suppress(ChildProcessError):
            os.waitpid(self._cleaner_pid, 0)
        # Another process may have killed the cleaner.
        delete_tree(Path(self._root))


def _spawn_cleaner(directory: str) -> tuple[socket.socket, int]:
    executable = vars(sys)["_base_executable"]
    import_path = os.path.dirname(os.path.dirname(os.path.realpath(toolrun_worker.__file__)))
    host_socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    _cleaner_sockets.add(host_socket)
    with child_socket:
        host_socket.setblocking(True)
        child_socket.setblocking(True)
        try:
            return host_socket, os.posix_spawn(
                executable,
                [executable, "-ISc", _CLEANER_SOURCE, import_path, directory],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, child_socket.fileno(), fd) for fd in range(3)],
                # A signal to the host's process group or to all processes of its service must not end the cleaner.
                setpgroup=0,
                setsigmask=(signal.SIGTERM, signal.SIGHUP, signal.SIGINT),
            )
        except BaseException:
            host_socket.close()
            raise


def _close_cleaner_sockets() -> None:
    """A forked child's copy of a socket would hide the parent's exit from the cleaner."""
    for cleaner_socket in list(_cleaner_sockets):
        cleaner_socket.close()


os.register_at_fork(after_in_child=_close_cleaner_sockets)
