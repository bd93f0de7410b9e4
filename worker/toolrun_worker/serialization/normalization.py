"""Converts a value to built-in types, or reports the path of the part that cannot be converted."""

from __future__ import annotations

import gc
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from toolrun_worker.errors import SerializationError

# Low enough that Python's recursive functions (repr, ==, json, pickle) can process any normalized value.
MAX_DEPTH = 200
MAX_DEPTH_MESSAGE = f"the value contains itself, or is nested more than {MAX_DEPTH} levels deep"

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINER_TYPES = frozenset({list, tuple, dict})
_BUILTIN_TYPES = SCALAR_TYPES | _CONTAINER_TYPES
# The number of values that `is_normalized` expands at a time. Small enough to stay in the CPU cache.
_BATCH_SIZE = 512
# From this depth on, `is_normalized` checks several small levels together.
_MIN_DEPTH_TO_MERGE_LEVELS = 4

# Maps a scalar type to the function that replaces its values.
ScalarEncoders = Mapping[type, Callable[[Any], Any]]
_NO_ENCODERS: ScalarEncoders = {}
# Takes a batch of values, their members as `get_members` returns them, and the types of those members.
BatchCheck = Callable[[list[Any], list[Any], set[type]], bool]


class _NormalizationError(Exception):
    """Collects the keys and indexes that lead to the invalid value, innermost first, while the stack unwinds."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def normalize_value(
    value: object, value_encoders: ScalarEncoders = _NO_ENCODERS, key_encoders: ScalarEncoders = _NO_ENCODERS
) -> Any:
    """Return a normalized copy of `value`.

    A codec passes `value_encoders` and `key_encoders` to replace the scalar values and dict keys that its format
    cannot represent.

    Raises:
        SerializationError: Part of `value` has no conversion, a dict key is invalid or becomes a duplicate, or
            `value` is cyclic or nested more than `MAX_DEPTH` levels deep.
    """
    # Deferred for start-up time: most workers serialize only built-in types.
    from toolrun_worker.serialization.type_conversions import get_conversion

    # Members of these types are copied without a function call.
    verbatim_types, verbatim_key_types = SCALAR_TYPES.difference(value_encoders), SCALAR_TYPES.difference(key_encoders)

    def normalize_item(item: Any, depth: int, encoders: ScalarEncoders) -> Any:
        # A conversion may return a value that needs another conversion.
        for _ in range(MAX_DEPTH):
            item_type: type = type(item)
            if item_type in SCALAR_TYPES:
                return encoders[item_type](item) if item_type in encoders else item
            if item_type in _BUILTIN_TYPES:
                break
            try:
                item = get_conversion(item_type)(item)
            except SerializationError as error:
                raise _NormalizationError(str(error)) from None
            except Exception as error:
                raise _NormalizationError(
                    f"cannot convert a value of type {item_type.__name__} to built-in types: {error!r}"
                ) from error
        if depth == MAX_DEPTH or item_type not in _BUILTIN_TYPES:
            raise SerializationError(MAX_DEPTH_MESSAGE)

        if item_type is dict:
            return normalize_dict(item, depth + 1)
        if len(item) > _BATCH_SIZE and depth + 1 < MAX_DEPTH and _is_table(item, verbatim_types & verbatim_key_types):
            return [row.copy() for row in item]
        normalized: list[object] = []
        try:
            for member in item:
                normalized.append(
                    member if type(member) in verbatim_types else normalize_item(member, depth + 1, value_encoders)
                )
        except _NormalizationError as error:
            error.path.append(len(normalized))
            raise
        return normalized

    def normalize_key(key: Any, depth: int) -> Any:
        normalized_key = normalize_item(key, depth, key_encoders)
        if type(normalized_key) in (list, dict):
            raise _NormalizationError(f"a {type(key).__name__} cannot be a dict key: use a string or a number")
        return normalized_key

    def normalize_dict(mapping: dict[Any, Any], depth: int) -> dict[Any, Any]:
        normalized = {}
        for key, member in mapping.items():
            normalized_key = key if type(key) in verbatim_key_types else normalize_key(key, depth)
            if normalized_key in normalized:
                raise _NormalizationError(
                    f"two keys of a dict would both become {reprlib.repr(normalize_item(key, depth, _NO_ENCODERS))}"
                )
            try:
                normalized[normalized_key] = (
                    member if type(member) in verbatim_types else normalize_item(member, depth, value_encoders)
                )
            except _NormalizationError as error:
                error.path.append(key)
                raise
        return normalized

    try:
        return normalize_item(value, 0, value_encoders)
    except _NormalizationError as error:
        location = "".join(f"[{reprlib.repr(subscript)}]" for subscript in reversed(error.path))
        raise SerializationError(f"at {location}: {error.reason}" if location else error.reason) from error.__cause__
    except RecursionError:
        raise SerializationError(MAX_DEPTH_MESSAGE) from None


def _is_table(rows: Sequence[Any], cell_types: frozenset[type]) -> bool:
    """Return whether `rows` has only lists and dicts, whose members all have one of `cell_types`."""
    return (
        str in cell_types
        and {list, dict}.issuperset(map(type, rows))
        and all(
            cell_types.issuperset(map(type, get_members(*rows[start : start + _BATCH_SIZE])))
            for start in range(0, len(rows), _BATCH_SIZE)
        )
    )


def is_deeper_than(value: object, max_depth: int) -> bool:
    """Return whether `value` has lists or dicts nested more than `max_depth` levels deep."""
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (max_depth == 0 or any(is_deeper_than(item, max_depth - 1) for item in value))


def is_normalized(value: object, max_depth: int = MAX_DEPTH, check_batch: BatchCheck | None = None) -> bool:
    """Return whether `value` can be encoded without conversion. `value` must not contain a cycle.

    Tuples count as lists, and subclasses of built-in types do not qualify. `check_batch` adds a codec's conditions.
    """
    if type(value) not in _CONTAINER_TYPES:
        return type(value) in SCALAR_TYPES
    return _are_members_normalized([value], 1, max_depth, check_batch)


def _are_members_normalized(parents: list[Any], depth: int, max_depth: int, check_batch: BatchCheck | None) -> bool:
    """Check the descendants of `parents`, whose containers are at the nesting level `depth`."""
    members = last_level = get_members(*parents)
    if depth >= _MIN_DEPTH_TO_MERGE_LEVELS:
        # The levels of a deep value are mostly small, and checking one costs more than expanding it.
        while last_level and depth < max_depth and len(members) < _BATCH_SIZE:
            last_level = get_members(*last_level)
            members += last_level
            depth += 1
        parents = parents + members[: len(members) - len(last_level)]
    member_types = set(map(type, members))
    if not member_types <= _BUILTIN_TYPES or (check_batch and not check_batch(parents, members, member_types)):
        return False
    # `members` mixes keys with values, and a tuple is valid only as a value.
    if tuple in member_types and tuple in get_key_types(parents):
        return False
    if member_types <= SCALAR_TYPES:
        return True
    if depth == max_depth:
        return SCALAR_TYPES.issuperset(map(type, last_level))
    if 0 < len(last_level) <= _BATCH_SIZE:
        return _are_members_normalized(last_level, depth + 1, max_depth, check_batch)
    for start in range(0, len(last_level), _BATCH_SIZE):
        if not _are_members_normalized(last_level[start : start + _BATCH_SIZE], depth + 1, max_depth, check_batch):
            return False
    return True


def get_key_types(items: Iterable[Any]) -> set[type]:
    """Return the types of the keys of the dicts among `items`."""
    return {type(key) for item in items if type(item) is dict for key in item}


def _get_members_by_iteration(*parents: Any) -> list[Any]:
    members: list[Any] = []
    for item in parents:
        if type(item) in _CONTAINER_TYPES:
            members += item
            if type(item) is dict:
                members += item.values()
    return members


def _can_gc_list_all_members() -> bool:
    """Return False on Python versions where `gc.get_referents` omits the values of an instance's `__dict__`."""
    probe = type("Probe", (), {})()
    probe.member = ...
    return ... in gc.get_referents(vars(probe))


# `gc.get_referents` returns list items, dict values and dict keys several times faster than a Python loop. It may omit
# keys of the exact type `str`, which need no check.
get_members = gc.get_referents if _can_gc_list_all_members() else _get_members_by_iteration
