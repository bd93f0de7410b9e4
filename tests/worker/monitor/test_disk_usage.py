"""Scanning a worker's directories: the file descriptors that a scan needs and holds."""

import errno
import os
import resource
from types import SimpleNamespace

import pytest

from support.waiting import wait_until
from toolrun_worker.monitor.disk_usage import DiskUsageSampler


def test_scan_restarts_after_file_descriptor_exhaustion(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    sampler = DiskUsageSampler([str(tmp_path)], initial_bytes=0, is_sandboxed=True)
    process_tree = SimpleNamespace(proc_directories=[])
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, original_limits[1]))
            sampler.measure_usage(process_tree, 2**40, exact=True)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)
    assert sampler.is_stale
    wait_until(lambda: sampler.measure_usage(process_tree, 2**40, exact=False) == 3 * 4096)


def test_close_releases_directory_of_incomplete_scan(tmp_path):
    (tmp_path / "file").touch()
    sampler = DiskUsageSampler([str(tmp_path)], initial_bytes=0, is_sandboxed=True)

    def is_directory_open():
        return str(tmp_path) in {os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")}

    sampler.measure_usage(SimpleNamespace(proc_directories=[]), limit_bytes=1, exact=True)
    assert is_directory_open()
    sampler.close()
    assert not is_directory_open()
