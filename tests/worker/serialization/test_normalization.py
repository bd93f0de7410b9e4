"""Detection of values that need conversion, and errors for values that cannot be normalized."""

import dataclasses
import enum
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec
import pytest
from hypothesis import given

from support.plain_values import build_nested_list, builtin_values
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import MAX_DEPTH, decode_value, encode_value, normalization

AWARE_DATETIME = datetime(2030, 1, 31, 9, 30, tzinfo=timezone(timedelta(hours=5, minutes=30)))


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Event:
    when: datetime
    _note: str = "private"


def test_utc_offset_is_preserved_in_dict_of_live_instance():
    event = Event(AWARE_DATETIME)
    assert decode_value(encode_value(vars(event)))["when"].endswith("+05:30")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "type object cannot be serialized"),
        ({"rows": [1, 2j]}, r"at \['rows'\]\[1\]: a value of type complex"),
        (iter([]), "list_iterator"),
        (Event, "type type"),
        (msgspec.Raw(b"\x01"), "msgspec.Raw"),
        (msgspec.msgpack.Ext(1, b"\x01"), "Ext"),
        ([{(1, 2): 3}], "tuple cannot be a dict key"),
        ({frozenset(): 3}, "frozenset cannot be a dict key"),
        ({Color.RED: 1, "red": 2}, "both become 'red'"),
        ({Path("\udc80"): 1, "\udc80": 2}, "both become .*udc80"),
        (build_nested_list(MAX_DEPTH + 1), "nested more than 200"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsupported_value_is_rejected_with_cause(value, message):
    with pytest.raises(SerializationError, match=message):
        encode_value(value)


def test_branching_cycle_is_rejected():
    cycle = []
    cycle += [cycle, cycle]
    with pytest.raises(SerializationError, match="contains itself"):
        encode_value(cycle)


@given(builtin_values)
def test_gc_and_iteration_return_same_members(value):
    def get_non_string_ids(members):
        return sorted(id(member) for member in members if type(member) is not str)

    assert get_non_string_ids(normalization.get_members(value)) == get_non_string_ids(
        normalization._get_members_by_iteration(value)
    )


@pytest.mark.parametrize("depth", [3, 4, 5, 100])
@pytest.mark.parametrize("leaf", [{1}, {(1,): 2}, [*range(600), {1}], [[{(1,): 2}]] * 600])
def test_value_that_needs_conversion_is_found_at_any_depth(depth, leaf):
    for _ in range(depth):
        leaf = [leaf, (1, {2: 3})]
    assert not normalization.is_normalized(leaf)


@pytest.mark.parametrize("last_row", [{"a": 1}, (1, 2), {"a": (1,)}, {1: b"a"}])
def test_long_list_of_rows_is_copied_like_short_one(last_row):
    rows = [{"a": 1}, [2]] * 300 + [last_row]
    normalized_rows = normalization.normalize_value(rows, {bytes: bytes.hex}, {})
    assert normalized_rows == [normalization.normalize_value(row, {bytes: bytes.hex}, {}) for row in rows]
    assert normalized_rows[0] is not rows[0]
