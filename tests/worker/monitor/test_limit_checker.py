"""`LimitChecker`, applied to a process tree that the test controls."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from support.waiting import wait_until
from toolrun_worker.monitor import disk_usage
from toolrun_worker.monitor.limit_checker import LimitChecker
from toolrun_worker.protocol.control import MonitorConfig
from toolrun_worker.protocol.shared_page import PAGE_BYTES, RECOUNTED_MAPPING_BYTES, SHARED_MAPPING_BYTES

# The parent has the role of the reaper. The child runs the workload, and then sleeps until stdin is closed.
PROGRAM = """
import os, sys, tempfile
if os.fork():
    os.wait()
else:
    exec(sys.argv[1])
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def page():
    return memoryview(bytearray(PAGE_BYTES)).cast("d")


@pytest.fixture
def create_checker(tmp_path, page):
    processes = []

    def start_process_tree(workload, request_recount=None):
        command = [sys.executable, "-c", PROGRAM, workload]
        process = subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        processes.append(process)
        process.stdout.readline()
        wait_until(lambda: psutil.Process(process.pid).children()[0].status() == psutil.STATUS_SLEEPING)
        config = MonitorConfig(2**26, 2**20, 8, None, 1, [os.fsencode(tmp_path)], 0, is_sandboxed=True)
        return LimitChecker(config, page, process.pid, tmpfs_fd=None, request_recount=request_recount)

    yield start_process_tree
    for process in processes:
        process.communicate()


@pytest.mark.parametrize(
    "workload",
    [
        "for n in range(300): open(str(n), 'w').close()",
        "file = tempfile.TemporaryFile(dir=os.getcwd(), buffering=0); file.write(bytes(2**21))",
    ],
    ids=["empty files", "deleted files"],
)
def test_disk_limit_applies_to_sleeping_worker_when_free_space_is_unchanged(create_checker, monkeypatch, workload):
    """Other processes can free as much space as the worker uses, and some file systems report no inode counts."""
    monkeypatch.setattr(disk_usage.DiskUsageSampler, "_measure_free_space", lambda self: 0)
    checker = create_checker(workload)
    violations = []

    def run_check():
        if not checker.is_usage_unchanged() and (violation := checker.run_periodic_check(time.monotonic())):
            violations.append(violation.kind)
        return violations

    wait_until(run_check)
    assert violations == ["disk"]


def test_shared_mappings_count_against_limit_once_the_reaper_has_recounted_them(create_checker, page):
    recount_requests = []
    checker = create_checker("pass", request_recount=lambda: recount_requests.append(True))
    assert checker.check_usage(exact=True) is None
    page[SHARED_MAPPING_BYTES] = 2**26
    assert checker.check_usage(exact=True) is checker.check_usage(exact=True) is None
    assert len(recount_requests) == 1 and not checker.is_usage_unchanged()
    page[RECOUNTED_MAPPING_BYTES] = 2**26
    assert checker.check_usage(exact=True).kind == "memory"
