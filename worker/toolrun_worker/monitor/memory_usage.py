"""Adds up the memory of one worker: its processes, its anonymous shared mappings and its kernel buffers."""

from __future__ import annotations

import time
from collections.abc import Callable

from toolrun_worker.monitor.kernel_buffers import KernelBufferSampler
from toolrun_worker.monitor.process_tree import ProcessTreeSampler
from toolrun_worker.protocol.shared_page import RECOUNTED_MAPPING_BYTES, SHARED_MAPPING_BYTES, SharedPage

# A recount normally takes less than a millisecond. A later check reads a result that takes longer than this.
_RECOUNT_TIMEOUT_SECONDS = 0.02
_RECOUNT_POLL_SECONDS = 0.0002


class MemoryUsageSampler:
    """Measures one worker. `request_recount` sends `RecountMappings` to its reaper."""

    def __init__(self, process_tree: ProcessTreeSampler, page: SharedPage, request_recount: Callable[[], None]) -> None:
        self._process_tree = process_tree
        self._page = page
        self._request_recount = request_recount
        self._buffers = KernelBufferSampler()
        self._is_recount_requested = False

    @property
    def is_stale(self) -> bool:
        """Whether a later measurement can be higher, even if the worker does not run."""
        return self._buffers.is_stale or self._is_recount_requested

    def mark_stale(self) -> None:
        """Record that the worker has run."""
        self._buffers.is_stale = True

    def measure_usage(self, limit_bytes: int, exact: bool) -> int:
        """Return the usage in bytes if it exceeds `limit_bytes`, or else a value within that limit.

        `exact` forces a scan of the kernel buffers.
        """
        buffers, mapping_bytes = self._buffers, int(self._page[SHARED_MAPPING_BYTES])
        used_bytes = self._sum_usage(limit_bytes, mapping_bytes)
        proc_directories = self._process_tree.proc_directories
        if buffers.is_stale and (
            exact or used_bytes > limit_bytes or buffers.is_scan_due(proc_directories, limit_bytes - used_bytes)
        ):
            previous_buffer_bytes = buffers.used_bytes
            buffers.scan_buffers(proc_directories, exact or used_bytes > limit_bytes)
            if buffers.used_bytes != previous_buffer_bytes:
                used_bytes = self._sum_usage(limit_bytes, mapping_bytes)
        if used_bytes <= limit_bytes or not mapping_bytes:
            self._is_recount_requested = False
            return used_bytes
        # `mapping_bytes` includes mappings that the tool has unmapped since the last recount.
        return self._sum_usage(limit_bytes, self._recount_mappings())

    def close(self) -> None:
        """Release the resources of the buffer measurement."""
        self._buffers.close()

    def _sum_usage(self, limit_bytes: int, mapping_bytes: int) -> int:
        charged_bytes = mapping_bytes + self._buffers.used_bytes
        used_bytes = charged_bytes + self._process_tree.measure_memory(limit_bytes - charged_bytes)
        if used_bytes <= limit_bytes:
            return used_bytes
        # The resident pages of a shared mapping are in both figures.
        return used_bytes - min(mapping_bytes, self._process_tree.shared_memory_bytes)

    def _recount_mappings(self) -> int:
        """Return the total length of the shared mappings, or 0 if the reaper has not finished counting them."""
        page = self._page
        if not self._is_recount_requested:
            if page[RECOUNTED_MAPPING_BYTES] >= 0:
                page[RECOUNTED_MAPPING_BYTES] = -1
                self._request_recount()
            deadline = time.monotonic() + _RECOUNT_TIMEOUT_SECONDS
            while page[RECOUNTED_MAPPING_BYTES] < 0 and time.monotonic() < deadline:
                time.sleep(_RECOUNT_POLL_SECONDS)
        recounted_bytes = int(page[RECOUNTED_MAPPING_BYTES])
        self._is_recount_requested = recounted_bytes < 0
        return max(recounted_bytes, 0)
