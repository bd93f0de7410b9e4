"""The default start method of `multiprocessing`."""

from types import ModuleType


def make_fork_default(multiprocessing: ModuleType) -> None:
    """Make "fork" the default. Code can still call `set_start_method`."""
    default_context = multiprocessing.context._default_context
    default_context._default_context = default_context.get_context("fork")
