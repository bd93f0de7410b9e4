"""Formats a `timedelta` with msgspec.

The package imports this module eagerly, which binds the worker's copy of msgspec. `type_conversions` is imported on
demand, when `import msgspec` would find the tool's copy, or fail.
"""

from datetime import timedelta

from msgspec import to_builtins


def format_iso_duration(duration: timedelta) -> str:
    """Return `duration` in ISO 8601 form, such as `P1DT1.5S`."""
    # msgspec rejects subclasses of `timedelta`.
    return str(to_builtins(timedelta(duration.days, duration.seconds, duration.microseconds)))
