"""The lifecycle states of a worker, and the reasons for which the host kills one."""

from enum import Enum, auto

from msgspec import Struct

from toolrun.limits.violation import LimitViolation


class WorkerState(Enum):
    """The lifecycle state of a worker. A worker may skip a state, but never returns to an earlier one."""

    # It accepts requests.
    RUNNING = auto()
    # The host has killed it or requested a shutdown, and its processes may still exist.
    STOPPING = auto()
    # Its processes have exited, and no call is pending.
    EXITED = auto()
    # The host has closed its file descriptors.
    CLOSED = auto()


class KillCause(Enum):
    """The category of a `KillReason`."""

    # The caller cancelled a call, removed the tool or closed the executor.
    CALLER_REQUEST = auto()
    LIMIT_VIOLATION = auto()
    # The worker exceeded a limit while it was finalizing its tool.
    SHUTDOWN_LIMIT = auto()
    PROTOCOL_VIOLATION = auto()
    # /proc is mounted with `hidepid`, so no limit can be enforced.
    HIDDEN_FROM_PROC = auto()
    # The monitor could not measure the worker, or the host could not receive its file descriptors.
    HOST_FAILURE = auto()
    # The tool's code no longer matches the hash of its stored grants.
    CODE_CHANGED = auto()
    # The mounts of the sandbox no longer cover a path of `deny`, or `.git`.
    PROTECTED_PATH_CHANGED = auto()


class KillReason(Struct, frozen=True):
    """Why the host killed a worker."""

    cause: KillCause
    # For messages only. It completes the sentence "The worker ...", including the full stop.
    description: str
    # Set if `cause` is `LIMIT_VIOLATION`.
    violation: LimitViolation | None = None


STOPPED_BY_CALLER = KillReason(KillCause.CALLER_REQUEST, "was stopped by its caller.")
CALL_CANCELLED = KillReason(KillCause.CALLER_REQUEST, "was stopped because a call was cancelled.")
HIDDEN_FROM_PROC = KillReason(KillCause.HIDDEN_FROM_PROC, "was stopped because /proc hides its processes.")
