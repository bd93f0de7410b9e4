"""The layout of the memory that the host, the monitor and the reaper share for one worker. Tool code cannot access it.

The page is an array of doubles, so a store is atomic and needs no system call. The constants are indexes into it.
Times are `time.monotonic()` values.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import TypeAlias

SharedPage: TypeAlias = "memoryview[float]"

PAGE_BYTES = 4096

# Written by the host.
# The earliest deadline of the pending calls, or 0 if no call is pending. A shutdown counts as a call.
DEADLINE = 0
# The ID of the oldest pending call. It keeps its value when no call is pending.
REQUEST_ID = 1
# When the watchdog last checked the worker, or 0 while the host considers the worker idle.
HEARTBEAT = 2
# 1 while a part of a request is still in the host's buffers, or else 0.
HAS_UNSENT_REQUEST = 3

# Since when the worker has been waiting for the host, or 0. The monitor sets it, and the host resets it.
WAITING_SINCE = 4

# Written by the reaper: an upper bound for the total length of the tool's anonymous shared mappings.
SHARED_MAPPING_BYTES = 5
# The exact total, which the reaper writes after `RecountMappings`. The monitor sets it to -1 before it sends that.
RECOUNTED_MAPPING_BYTES = 6

# Written by the host: the number of commands that it has started in a workspace.
COMMAND_COUNT = 7
