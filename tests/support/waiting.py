"""Polling for a condition."""

import time


def wait_until(condition, timeout=10):
    """Return the first true result of `condition()`. Raise `TimeoutError` if there is none within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {timeout} s.")
        time.sleep(0.01)
    return result
