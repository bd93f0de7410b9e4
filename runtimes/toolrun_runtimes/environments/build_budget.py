"""Limits the time that source builds of packages which the tool may not need can take from its installation."""

import time
from collections.abc import Callable, Iterable

from toolrun_runtimes.launch import SetupFailure

MAX_UNRELATED_BUILD_SECONDS = 30


class BuildBudget:
    """The time that all source builds share, except those of `exempt_names`. It depends on the `setup_timeout`.

    Attributes:
        exempt_names: The packages that the tool is known to need.
        is_exhausted: Whether a build was stopped or not started.
    """

    def __init__(self, exempt_names: Iterable[str], setup_timeout_seconds: float) -> None:
        self.exempt_names = set(exempt_names)
        self.is_exhausted = False
        self._total_seconds = self._remaining_seconds = min(MAX_UNRELATED_BUILD_SECONDS, setup_timeout_seconds / 3)
        # The error of each failed build, by cache key, because a bisection requests the same build several times.
        self._errors: dict[str, str] = {}

    def run_build(self, name: str, cache_key: str, deadline: float, build: Callable[[float], object]) -> None:
        """Call `build` with the deadline for the package `name`, which is at most the installation's `deadline`."""
        if name in self.exempt_names:
            build(deadline)
            return
        if cache_key in self._errors:
            raise SetupFailure(self._errors[cache_key])
        build_deadline = time.monotonic() + self._remaining_seconds
        try:
            if self._remaining_seconds > 0:
                build(min(deadline, build_deadline))
                return
        except SetupFailure as failure:
            if time.monotonic() < build_deadline:
                self._errors[cache_key] = str(failure)
                raise
        finally:
            self._remaining_seconds = build_deadline - time.monotonic()
        self.is_exhausted = True
        raise SetupFailure(
            f"{name} has no wheel, and builds of packages that the tool does not import are limited to "
            f"{self._total_seconds:.0f} s in total. To build it without that limit, pass --with {name}."
        )
