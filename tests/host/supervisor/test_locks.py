"""`InterruptSafeLock` with real signals."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(60)


def test_signal_handler_exception_never_leaves_lock_acquired():
    program = """if True:
        import random, signal
        from toolrun.supervisor.locks import InterruptSafeLock
        def acquire_and_release():
            with lock:
                pass
        lock = InterruptSafeLock()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
                while True:
                    acquire_and_release()
            except KeyboardInterrupt:
                assert not lock._is_owned()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
