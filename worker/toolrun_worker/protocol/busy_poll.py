"""Brief busy polling before a blocking wait. Waking a sleeping process takes several times as long as a whole call."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

PollEvents = list[tuple[int, int]]

_T = TypeVar("_T")

_SPIN_SECONDS = 100e-6
_MAX_BACKOFF_WAITS = 256


class BusyPoller:
    """Busy-polls with exponential backoff: each attempt without an event doubles the number of waits that skip it.

    Slow tools, infrequent calls and a loaded system therefore disable it automatically. It is off on a single core.
    """

    def __init__(self) -> None:
        self._is_enabled = len(os.sched_getaffinity(0)) > 1
        self._backoff_waits = 0
        self._remaining_skips = 0

    def poll_events(self, poll: Callable[[int], _T]) -> _T | None:
        """Call `poll(0)` for up to `_SPIN_SECONDS`. Return its first true result, or None if the caller must block."""
        if self._remaining_skips:
            self._remaining_skips -= 1
        elif self._is_enabled:
            deadline = perf_counter() + _SPIN_SECONDS
            while perf_counter() < deadline:
                if events := poll(0):
                    self._backoff_waits >>= 1
                    return events
            self._remaining_skips = self._backoff_waits
            self._backoff_waits = min(2 * self._backoff_waits + 1, _MAX_BACKOFF_WAITS)
        return None
