"""Recognition of sentinels: unique objects that represent an omitted value and cannot be serialized."""

from __future__ import annotations

_SENTINEL_CLASSES = frozenset(
    {
        ("builtins", "sentinel"),
        ("typing_extensions", "sentinel"),
        ("typing_extensions", "Sentinel"),
        ("msgspec", "UnsetType"),
    }
)


def is_sentinel_class(value_type: type) -> bool:
    """Return whether direct instances of `value_type` are sentinels."""
    return value_type is object or (value_type.__module__, value_type.__name__) in _SENTINEL_CLASSES


def is_sentinel(value: object) -> bool:
    """Return whether `value` is a PEP 661 sentinel, `msgspec.UNSET` or a bare `object()`."""
    return is_sentinel_class(type(value))
