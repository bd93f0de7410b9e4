"""Capabilities and rlimits.

The monitor enforces the limits of the policy. The rlimits are higher, and are a second line of defense.
"""

from __future__ import annotations

import ctypes
import os
import re
import resource
import struct
from contextlib import suppress

from toolrun_worker.protocol.control import SandboxConfig
from toolrun_worker.sandbox.syscalls import syscall

CAP_SYS_PTRACE_MASK = 1 << 19

_CAPABILITY_VERSION_3 = 0x20080522
# The version and the PID.
_CapabilityHeader = ctypes.c_uint32 * 2
# The effective, permitted and inheritable sets for capabilities 0 to 31, then the same for 32 to 63.
_CapabilitySets = ctypes.c_uint32 * 6
_THREAD_STACK_BYTES = 8 * 2**20
_MAX_OPEN_FILES = 4096
# If RLIMIT_NPROC counts all of the user's processes, the user's other programs may start this many more.
_OTHER_PROCESS_HEADROOM = 4096
_IS_NPROC_PER_USER_NAMESPACE = [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [5, 14]


def drop_capabilities(retained_mask: int = 0) -> None:
    """Drop all capabilities that are not in `retained_mask`. With `no_new_privs`, not even root regains any by exec."""
    retained = _get_permitted_capabilities() & retained_mask
    syscall("capset", _CapabilityHeader(_CAPABILITY_VERSION_3, 0), struct.pack("6I", retained, retained, 0, 0, 0, 0))


def can_trace_descendants(has_user_namespace: bool) -> bool:
    """Return whether Yama lets the broker read a tool's memory.

    A `ptrace_scope` of 2 requires `CAP_SYS_PTRACE`, which the reaper always has in a new user namespace. With a scope
    of 3, no process can read another's memory.
    """
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope_file:
            scope = int(scope_file.read())
    except OSError:
        return True
    return scope < 2 or (
        scope == 2 and (has_user_namespace or bool(_get_permitted_capabilities() & CAP_SYS_PTRACE_MASK))
    )


def maximize_oom_score() -> None:
    """Make the kernel's OOM killer choose this process and its future descendants before the host."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score_file:
        score_file.write(b"1000")


def set_rlimits(config: SandboxConfig, has_user_namespace: bool) -> None:
    """Set the soft and hard rlimits for `config`. No hard limit is raised."""
    # Up to three processes are toolrun's. One more lets the monitor observe that the limit was exceeded.
    # The kernel does not apply RLIMIT_NPROC to root.
    max_processes = config.max_processes + 4
    if not (has_user_namespace and _IS_NPROC_PER_USER_NAMESPACE):
        # The fourth field is "<runnable>/<total>". The system's task total is an upper bound for the user's tasks.
        with open("/proc/loadavg", "rb") as loadavg_file:
            max_processes += int(loadavg_file.read().split()[3].partition(b"/")[2]) + _OTHER_PROCESS_HEADROOM
    limits = {
        # 1 byte is too small for a core file. Unlike 0, it also prevents a dump that is piped to a crash reporter.
        resource.RLIMIT_CORE: 1,
        resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
        resource.RLIMIT_NPROC: max_processes,
        # RLIMIT_DATA also counts thread stacks and mapped pages that are never touched, so it needs headroom.
        resource.RLIMIT_DATA: 2 * config.max_memory_bytes + config.max_processes * _THREAD_STACK_BYTES + 2**29,
    }
    # RLIMIT_FSIZE applies to every file, but the disk limit does not apply to write grants.
    if not config.has_write_grants:
        limits[resource.RLIMIT_FSIZE] = config.max_disk_bytes + 4096
    for resource_id, requested_limit in limits.items():
        hard_limit = resource.getrlimit(resource_id)[1]
        limit = requested_limit if hard_limit == resource.RLIM_INFINITY else min(requested_limit, hard_limit)
        resource.setrlimit(resource_id, (limit, limit))


def _get_permitted_capabilities() -> int:
    """Return the permitted set for capabilities 0 to 31, as a bit mask."""
    capability_sets = _CapabilitySets()
    syscall("capget", _CapabilityHeader(_CAPABILITY_VERSION_3, 0), capability_sets)
    return int(capability_sets[1])
