"""A lock that a `KeyboardInterrupt` cannot leave acquired, which would block the watchdog thread indefinitely."""

import _thread
import sys
from collections.abc import Callable


class InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock that is released if a signal handler raises while it is being acquired.

    Before 3.15, Python runs signal handlers between a C `__enter__` and the `with` block, and then skips `__exit__`.
    """

    _recursion_count: Callable[[], int]

    if sys.version_info < (3, 15):

        def __enter__(self) -> None:  # type: ignore[override]
            initial_count = self._recursion_count()
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > initial_count:
                    self.release()
                raise
