"""The sandbox configuration, and the messages on the sockets of the host, the monitor and a reaper, one per packet.

Tool code never holds these sockets, so the host trusts their messages.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from toolrun_worker.paths import is_under_any

# No network access, access to the granted hostnames, or unrestricted access.
NetworkMode = Literal["none", "hosts", "all"]
# After a failure in "namespaces", the host retries without them. "sandbox" means that the platform cannot isolate a
# worker, and "worker" covers every other failure.
SetupStep = Literal["namespaces", "sandbox", "worker"]

MAX_PACKET_BYTES = 2**18
# A worker could not write its buffered data during shutdown. CPython uses the same code.
FLUSH_FAILED_EXIT_CODE = 120
# With namespaces, the scratch directory is a tmpfs at this path.
SCRATCH_MOUNT_PATH = "/.toolrun"
# With a private /tmp, each of `SandboxConfig.relocated_paths` is mounted at this prefix followed by its own path.
RELOCATION_PREFIX = "/.grants"
# The address of the egress proxy, as seen by a tool with a grant by hostname.
PROXY_ADDRESS = ("127.77.0.1", 3128)
# The name server that libc uses when there is no /etc/resolv.conf.
DNS_ADDRESS = ("127.0.0.1", 53)
# The interval at which the monitor and the host's watchdog check an active worker.
CHECK_TICK_SECONDS = 0.01


def compute_scan_interval(worker_count: int) -> float:
    """Return the seconds between two checks of all workers. It grows, to keep their cost a small fraction of a core."""
    return min(max(0.04, 0.003 * worker_count), 0.3)


def remove_relocation_prefix(path: str) -> str:
    """Return the host's path for the absolute `path` of a worker that may have relocated grants."""
    return path.removeprefix(RELOCATION_PREFIX) if path.startswith(f"{RELOCATION_PREFIX}/tmp/") else path


class SandboxMode(Struct, frozen=True, array_like=True):
    """The only information about a worker that the fork server receives, because every child inherits its memory."""

    is_isolated: bool
    uses_namespaces: bool
    network: NetworkMode
    # Caps the Landlock ABI version, so that the rules for an older kernel can be tested on a newer one.
    max_landlock_abi: int


class PathProtection(Struct):
    """The paths that one worker cannot access although a grant may cover them, and the mounts that enforce this."""

    # These can be neither read nor changed.
    denied_paths: list[str]
    # These cannot be changed, except for `writable_subpaths`.
    read_only_paths: list[str]
    writable_subpaths: list[str]
    # The members of those three lists that need a mount, because they exist and the sandbox would expose them.
    masked_paths: list[str]
    read_only_mounts: list[str]
    writable_mounts: list[str]
    # The directories and symlinks inside a writable path that lead to a protected path. They cannot be renamed.
    pinned_paths: list[str]

    def is_protected(self, real_path: str, is_write: bool) -> bool:
        """Return whether `real_path` is protected against reading or, with `is_write`, against a change."""
        return is_under_any(real_path, self.denied_paths) or (
            is_write
            and is_under_any(real_path, self.read_only_paths)
            and not is_under_any(real_path, self.writable_subpaths)
        )

    def get_mount_points(self) -> list[str]:
        """Return every path that needs a mount."""
        return [*self.masked_paths, *self.read_only_mounts, *self.writable_mounts, *self.pinned_paths]


class SandboxConfig(Struct):
    """The paths and resource limits of one worker. No path has a symlink in any component."""

    readable_paths: list[str]
    writable_paths: list[str]
    # Maps each symlink that leads to one of those paths to its target.
    symlinks: dict[str, str]
    cwd: str
    # The worker creates `tmp`, `shm` and `home` in it.
    scratch_directory: str
    max_memory_bytes: int
    max_processes: int
    max_disk_bytes: int
    # Whether a directory is granted. It could contain a Unix socket of a process outside the sandbox.
    has_directory_grants: bool
    # Whether the tool may write files outside the scratch directory.
    has_write_grants: bool
    # With namespaces, a directory that is also mounted at /tmp: one of `writable_paths`, or `COMMAND_TMP_PATH`.
    private_tmp_directory: str | None = None
    protection: PathProtection | None = None
    # The read grants below /tmp that are a FIFO or could contain one. Empty without `private_tmp_directory`.
    relocated_paths: list[str] = []
    # With namespaces, whether the worker runs no untrusted code itself, and its children must not read its memory.
    runs_commands: bool = False


class ReaperConfig(Struct, tag=True):
    """From the host to the reaper, before the `StartRequest`.

    The packet carries the file descriptor of the shared page. With a grant by hostname, it also carries the proxy
    socket, for `ConnectRequest` and `ConnectResponse`.
    """

    writable_paths: list[str]
    # The reaper deletes this directory after all processes of the tool have exited.
    temporary_directory: str | None
    # As in `SandboxConfig`.
    private_tmp_directory: str | None = None
    protection: PathProtection | None = None


class MonitorConfig(Struct):
    """From the host to the monitor, before the `StartRequest`: the registration of a worker.

    The packet carries six file descriptors: the monitor's sockets to the host and to the reaper, the shared page, and
    the read ends of the response, stdout and stderr pipes.
    """

    max_memory_bytes: int
    max_disk_bytes: int
    max_processes: int
    # For each call.
    max_cpu_seconds: float | None
    # The processes of the tree that do not count against `max_processes`.
    overhead_process_count: int
    # The directories that count against `max_disk_bytes`, other than a tmpfs, and their size before the worker started.
    measured_directories: list[bytes]
    initial_disk_bytes: int
    is_sandboxed: bool
    # Whether the tool's connections pass through the host.
    has_egress_proxy: bool = False
    is_workspace: bool = False


class UsageViolation(Struct, tag=True):
    """From the monitor to the reaper, which kills the process tree and passes this message on in `WorkerExited`."""

    kind: Literal[
        "processes",
        "memory",
        "disk",
        "cpu",
        "idle_cpu",
        "unmeasurable_disk",
        "deadline",
        "hidden_from_proc",
        "monitor_failure",
    ]
    # The measured usage, in the unit of the limit.
    amount: float = 0
    # The call whose CPU time exceeded the limit.
    call_id: int | None = None
    # The error that prevented a measurement, or the directories that exceed the disk limit.
    detail: str = ""


class SuspendTree(Struct, tag=True):
    """From the monitor to the reaper: send SIGSTOP, or else SIGCONT, to the tool's processes."""

    is_suspended: bool


class RecountMappings(Struct, tag=True):
    """From the monitor to the reaper: update `RECOUNTED_MAPPING_BYTES` in the shared page."""


class UsageRequest(Struct, array_like=True):
    """From the host to the monitor: check the limits immediately. A nil packet only makes the worker active."""

    id: int
    # The call that has ended. None requests `UsageReport.memory_bytes` instead.
    call_id: int | None
    # Whether to run a complete disk scan.
    is_exact: bool


class UsageReport(Struct, array_like=True):
    """From the monitor to the host: the result of the `UsageRequest` with the same `id`."""

    id: int
    # Why the monitor has killed the worker, in this check or in an earlier one.
    violation: UsageViolation | None
    memory_bytes: int


class ConnectRequest(Struct, array_like=True):
    """From the reaper to the proxy. The packet carries the proxy's socket of the connection that the tool will get."""

    id: int
    address: str
    port: int
    # Whether the tool's socket is in blocking mode.
    is_blocking: bool


class ConnectResponse(Struct, array_like=True):
    """From the proxy to the reaper: the result of the `ConnectRequest` with the same `id`."""

    id: int
    # 0 on success.
    errno: int


class SandboxReady(Struct, tag=True):
    """From the worker to the monitor and to the host, immediately before tool code is loaded.

    The monitor's packet carries a file descriptor for the scratch directory. With a grant by hostname and no broker,
    the host's packet carries a listening socket for the proxy. With `has_handshake_socket`, it ends with that socket.
    """

    # In the host's PID namespace.
    reaper_pid: int
    # The tool's process group, or None if the worker has a PID namespace.
    process_group_id: int | None
    landlock_abi: int
    has_broker: bool
    has_handshake_socket: bool = False
    # The inode of the worker's end of that socket, which receives only from the host.
    handshake_inode: int = 0


class SandboxSetupFailed(Struct, tag=True):
    """From a child process to the host: sandbox setup failed at `step`, and no tool code has run."""

    step: SetupStep
    reason: str


class WorkerExited(Struct, tag=True):
    """From the reaper to the host, after the worker's whole process tree has exited."""

    # -N means that signal N killed the worker.
    exit_code: int
    # Set if the reaper killed the tree on the monitor's request, or because the monitor exited.
    violation: UsageViolation | None = None


StatusReport = SandboxReady | SandboxSetupFailed | WorkerExited
