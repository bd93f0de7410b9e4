"""The faults that Python code injects from inside a sandbox."""

import ctypes
import os
import signal
import sys
import threading
import time

# Longer than every timeout of the soak test.
HANG_SECONDS = 100


def inject_fault(fault, memory_mib=80):
    """Cause `fault`, and do nothing for an unknown one. `memory_mib` must exceed the `memory` limit."""
    if fault == "raise":
        raise ValueError("injected fault")
    if fault == "exit":
        os._exit(3)
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "delay":
        time.sleep(0.05)
    if fault == "large_output":
        os.write(1, b"x" * 1_200_000)
    if fault == "corrupt_frame":
        frame = sys._getframe()
        while not hasattr(frame.f_locals.get("self"), "_connection"):
            frame = frame.f_back
        os.write(frame.f_locals["self"]._connection._response_fd, b"not a valid frame")
    if fault == "memory":
        _allocation = b"x" * (memory_mib * 2**20)
    if fault == "threads":
        for _ in range(80):
            threading.Thread(target=time.sleep, args=[HANG_SECONDS]).start()
    if fault == "ignore_interrupt":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if fault in ("hang", "cancel", "ignore_interrupt", "corrupt_frame", "memory", "threads"):
        time.sleep(HANG_SECONDS)
