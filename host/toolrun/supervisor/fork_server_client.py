"""The clients of the fork servers, one for each interpreter. The host process itself never forks."""

import os
import select
import signal
import socket
from contextlib import suppress
from time import monotonic

import msgspec

from toolrun.errors import SetupError
from toolrun.supervisor.locks import InterruptSafeLock
from toolrun.supervisor.pipes import WorkerPipes, close_all_pipes
from toolrun.supervisor.spawn import find_host_server_key, spawn_fork_server
from toolrun_runtimes.environments.interpreters import get_host_interpreter
from toolrun_runtimes.launch import Interpreter, SetupFailure
from toolrun_worker.protocol.control import MonitorConfig, SandboxMode

# If two fork requests are closer together than this, more will probably follow.
_BURST_INTERVAL_SECONDS = 0.015
_MAX_STDERR_PACKETS = 1000

# The key is the executable and the msgspec directory.
_clients: dict[tuple[str, str], ForkServerClient] = {}
_clients_lock = InterruptSafeLock()


class ForkServerClient:
    """Owns one fork server, its monitor and at most one preforked worker. Restarts a process that has exited."""

    def __init__(self, executable: str, msgspec_directory: str) -> None:
        self._executable, self._msgspec_directory = executable, msgspec_directory
        # The interpreter whose paths the server has received. It can boot without them.
        self._interpreter: Interpreter | None = None
        self._lock = InterruptSafeLock()
        self._preforked_worker: tuple[SandboxMode, WorkerPipes] | None = None
        self._monitor_socket: socket.socket | None = None
        # By `uses_namespaces`, so that a first worker's retry without namespaces does not count as a second worker.
        self._request_counts = {True: 0, False: 0}
        self._last_request_at = 0.0
        self._start_server()

    def acquire_worker(self, interpreter: Interpreter, mode: SandboxMode) -> WorkerPipes:
        """Return the pipes of a worker that is waiting for its `StartRequest`.

        The server restarts if the paths of `interpreter` have changed.
        """
        with self._lock:
            if self._interpreter is None and self._socket.fileno() >= 0:
                self._interpreter = interpreter
                self._send_interpreter_paths()
            elif interpreter != self._interpreter:
                self.stop_server()
                self._interpreter = interpreter
            preforked_worker, self._preforked_worker = self._preforked_worker, None
            if preforked_worker:
                preforked_mode, pipes = preforked_worker
                if preforked_mode == mode:
                    return pipes
                pipes.close()
            return self._request_fork(mode, is_urgent=True)

    def prefork_worker(self, mode: SandboxMode) -> None:
        """Fork the next worker and begin its sandbox setup in advance, once the host has needed more than one."""
        with self._lock, suppress(OSError, SetupError):
            if self._request_counts[mode.uses_namespaces] > 1 and self._preforked_worker is None:
                is_urgent = monotonic() < self._last_request_at + _BURST_INTERVAL_SECONDS
                self._preforked_worker = mode, self._request_fork(mode, is_urgent)

    def prefork_first_worker(self, interpreter: Interpreter, mode: SandboxMode) -> None:
        """Fork the monitor, and the worker that the next `acquire_worker` with the same arguments returns."""
        with self._lock:
            self._preforked_worker = mode, self.acquire_worker(interpreter, mode)
            self._start_monitor()

    def register_with_monitor(self, config: MonitorConfig, pipes: WorkerPipes, page_fd: int) -> None:
        """Make the monitor enforce `config` for the worker of `pipes`. Start a monitor if none is running."""
        packet = [msgspec.msgpack.encode(config)]
        fds = [*pipes.monitor_fds, page_fd, pipes.response_fd, pipes.stdout_fd, pipes.stderr_fd]
        with self._lock:
            try:
                socket.send_fds(self._monitor_socket or self._start_monitor(), packet, fds)
            except ConnectionError:
                # If this fails too, the worker exits before it runs tool code.
                with suppress(ConnectionError):
                    socket.send_fds(self._start_monitor(), packet, fds)
        pipes.close_monitor_fds()

    def read_stderr(self) -> str:
        """Return the output of the server, which is empty unless it has failed."""
        output = b""
        poller = select.poll()
        with self._lock, suppress(OSError, ValueError):
            poller.register(self._socket, select.POLLIN)
            # An empty packet is either EOF or an empty write, so it cannot end the loop.
            for _ in range(_MAX_STDERR_PACKETS):
                if not poller.poll(0):
                    break
                output += self._socket.recv(65536)
        return output.decode(errors="replace").strip()

    def close_sockets(self) -> None:
        """Close this process's copies of the sockets. The monitor exits after its last worker."""
        self._socket.close()
        if self._monitor_socket:
            self._monitor_socket.close()
            self._monitor_socket = None

    def stop_server(self) -> None:
        """Kill the server and discard the preforked worker. Running workers are not affected."""
        if self._preforked_worker:
            self._preforked_worker[1].close()
            self._preforked_worker = None
        if self._socket.fileno() < 0:
            return
        self._socket.close()
        with suppress(ChildProcessError):
            if not os.waitpid(self._server_pid, os.WNOHANG)[0]:
                os.kill(self._server_pid, signal.SIGKILL)
                os.waitpid(self._server_pid, 0)

    def _start_server(self) -> None:
        try:
            self._server_pid, socket_fd = spawn_fork_server(self._executable, self._msgspec_directory)
        except OSError as error:
            raise SetupError(f"Could not start {self._executable}: {error.strerror}.") from None
        self._socket = socket.socket(fileno=socket_fd)
        self._send_interpreter_paths()

    def _send_interpreter_paths(self) -> None:
        if (interpreter := self._interpreter) is None:
            return
        readable_paths = [os.fsencode(path) for path in (interpreter.msgspec_directory, *interpreter.readable_paths)]
        hidden_paths = [os.fsencode(path) for path in interpreter.hidden_paths]
        with suppress(ConnectionError):
            self._socket.send(msgspec.msgpack.encode([readable_paths, hidden_paths]))

    def _start_monitor(self) -> socket.socket:
        host_socket, child_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        previous_socket, self._monitor_socket = self._monitor_socket, host_socket
        if previous_socket:
            previous_socket.close()
        with child_socket:
            # If the application has called `socket.setdefaulttimeout`, both sockets start as non-blocking.
            host_socket.setblocking(True)
            child_socket.setblocking(True)
            self._send_fork_request(None, True, [child_socket.fileno()])
        return host_socket

    def _send_fork_request(self, mode: SandboxMode | None, is_urgent: bool, fds: list[int]) -> None:
        if self._socket.fileno() < 0:
            self._start_server()
        packet = [msgspec.msgpack.encode((mode, is_urgent))]
        try:
            socket.send_fds(self._socket, packet, fds)
        except ConnectionError:
            self.stop_server()
            self._start_server()
            socket.send_fds(self._socket, packet, fds)

    def _request_fork(self, mode: SandboxMode, is_urgent: bool) -> WorkerPipes:
        self._request_counts[mode.uses_namespaces] += 1
        self._last_request_at = monotonic()
        pipes = WorkerPipes()
        try:
            self._send_fork_request(mode, is_urgent, pipes.child_fds)
        except BaseException:
            pipes.close()
            raise
        pipes.close_child_fds()
        return pipes


def get_fork_server(interpreter: Interpreter) -> ForkServerClient:
    """Return the client for `interpreter`, and start its server on first use."""
    return _get_client(interpreter.executable, interpreter.msgspec_directory)


def start_host_fork_server() -> None:
    """Start the server for the host's interpreter, unless any server is running.

    It then boots while the host scans the tool, probes the interpreter and builds the venv. Raises no error, because
    the start of a worker repeats it.
    """
    if not _clients and (key := find_host_server_key()):
        with suppress(SetupError):
            _get_client(*key)


def prefork_host_worker(mode: SandboxMode) -> None:
    """Begin the sandbox setup of this process's first worker, for the host's interpreter. Raises no error either."""
    with suppress(OSError, SetupError, SetupFailure):
        interpreter = get_host_interpreter()
        get_fork_server(interpreter).prefork_first_worker(interpreter, mode)


def _get_client(executable: str, msgspec_directory: str) -> ForkServerClient:
    key = executable, msgspec_directory
    with _clients_lock:
        if key not in _clients:
            _clients[key] = ForkServerClient(*key)
        return _clients[key]


def stop_fork_servers() -> None:
    """Stop all fork servers. They restart on demand."""
    with _clients_lock:
        while _clients:
            client = _clients.popitem()[1]
            client.stop_server()
            client.close_sockets()


def reset_after_fork() -> None:
    """Close the inherited sockets and pipes, which would keep the parent's workers alive after the parent exits."""
    global _clients_lock
    _clients_lock = InterruptSafeLock()
    # First, because a client holds the only reference to the pipes of its preforked worker.
    close_all_pipes()
    while _clients:
        _clients.popitem()[1].close_sockets()
