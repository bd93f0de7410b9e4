"""A call without a timeout, in which a server may wait for days."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.waiting import wait_until
from toolrun import Executor, LimitExceeded, Policy
from toolrun.supervisor.watchdog import watchdog

SOURCE = """
import time
open("signals/started", "w").close()
open("signals/continue").read()
data = b"x" * 300 * 2**20
time.sleep(20)
"""


def test_waiting_call_is_polled_slowly_and_keeps_its_limits(project):
    (project / "signals").mkdir()
    os.mkfifo(project / "signals/continue")
    policy = Policy(timeout=math.inf, memory="100MiB", write=["signals"], workers=1)
    with ThreadPoolExecutor() as threads, Executor(policy=policy) as executor:
        future = threads.submit(executor.run_code, SOURCE)
        wait_until((project / "signals/started").exists)
        wait_until(lambda: not any(worker.pending_call_count for worker in watchdog._active_workers.copy()))
        (project / "signals/continue").write_text("")
        with pytest.raises(LimitExceeded, match="memory"):
            future.result()
