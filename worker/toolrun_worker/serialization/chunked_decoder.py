"""Decodes untrusted msgpack of any shape in chunks, and stops as soon as it exceeds a limit.

A *chunk* is a run of consecutive items of one list or dict, in at most `_MAX_CHUNK_BYTES` of input. msgspec's untyped
decoder cannot be interrupted, but the size of a chunk bounds its memory and time. It can also produce values that are
not normalized (a `datetime`, a tuple as a key, any depth), so each chunk is checked afterwards.

An item that is too large for a chunk, or is invalid, is read from its header. If it is a list or a dict, its members
are again decoded in chunks. That descent ends at the invalid item, for which it raises a specific error.
"""

from __future__ import annotations

from itertools import islice
from math import inf
from sys import getsizeof
from time import thread_time
from typing import Any

from msgspec import DecodeError, Raw, Struct, msgpack

from toolrun_worker.errors import LimitExceededError, SerializationError
from toolrun_worker.serialization.msgpack_codec import decode_extension, decode_value
from toolrun_worker.serialization.normalization import MAX_DEPTH, MAX_DEPTH_MESSAGE, get_members, is_normalized

# The most memory that one byte of input can need. The worst case is nested dicts of one entry each.
MAX_EXPANSION_FACTOR = 128

_MAX_CHUNK_BYTES = 32 * 1024
_MIN_CHUNK_BYTES = 256
# Approximate sizes in CPython.
_POINTER_BYTES = 8
_CONTAINER_BYTES = 64
_DICT_ENTRY_BYTES = 36
# The memory use of a longer list or dict is extrapolated from this many items.
_SAMPLE_SIZE = 100_000

# Hashes of numbers are predictable, so a worker can choose keys that make building a dict take quadratic time. Each
# step that hashes keys is therefore timed, and CPU time beyond its allowance is charged to a budget.
_HASHING_BUDGET_SECONDS = 0.5
_ALLOWED_SECONDS_PER_CHUNK_BYTE = 1e-6
_ALLOWED_SECONDS_PER_ENTRY = 3e-6
# Hashing cannot take much longer in one chunk, but a garbage collection that the chunk triggers can.
_MAX_CHARGED_SECONDS_PER_CHUNK = 0.2
_ENTRIES_PER_STEP = 64

# Maps the first byte of an item to its type, the number of bytes of its length, and its length if that number is 0.
_ITEM_FORMATS: dict[int, tuple[str, int, int]] = {
    **{0x80 + count: ("dict", 0, count) for count in range(16)},
    **{0x90 + count: ("list", 0, count) for count in range(16)},
    **{0xA0 + length: ("str", 0, length) for length in range(32)},
    **{0xC4 + index: ("bytes", 2**index, 0) for index in range(3)},
    **{0xC7 + index: ("extension", 2**index, 0) for index in range(3)},
    **{0xD4 + index: ("extension", 0, 2**index) for index in range(5)},
    **{0xD9 + index: ("str", 2**index, 0) for index in range(3)},
    **{0xDC + index: ("list", 2 << index, 0) for index in range(2)},
    **{0xDE + index: ("dict", 2 << index, 0) for index in range(2)},
}
# The headers of a `_LeadingValue` and of its list, without the list's 16-bit length.
_CHUNK_PREFIX = b"\x91\xdc"
_LIST_HEADER_BYTES = 3


class TooManyItemsError(Exception):
    """The message has more items than the `max_items` of a `ChunkedDecoder`."""


class _LeadingValueFound(Exception):
    """Its argument is the `value` of a `_LeadingValue`."""


class _LeadingValue(Struct, array_like=True):
    """Finds the end of a value without decoding it. It raises the value, before msgspec rejects the data after it."""

    value: Raw

    def __post_init__(self) -> None:
        raise _LeadingValueFound(self.value)


_raise_leading_value = msgpack.Decoder(_LeadingValue).decode


class ChunkedDecoder:
    """Decodes one message.

    Args:
        max_items: `TooManyItemsError` is raised if the message has more items than this.
        measures_chunks: False if the caller knows that the value fits in `max_memory_bytes`.
    """

    def __init__(
        self,
        data: bytes | memoryview | Raw,
        max_memory_bytes: int,
        *,
        max_items: float = inf,
        measures_chunks: bool = True,
    ) -> None:
        self._data = memoryview(data)
        self._offset = 0
        self._max_memory_bytes = max_memory_bytes
        self._max_chunk_bytes = max(_MIN_CHUNK_BYTES, min(_MAX_CHUNK_BYTES, max_memory_bytes // MAX_EXPANSION_FACTOR))
        self._measures_chunks = measures_chunks
        self._used_bytes = 0
        self._remaining_items = max_items
        self._remaining_hashing_seconds = _HASHING_BUDGET_SECONDS

    def decode_message(self) -> Any:
        """Decode the message, which must consist of exactly one value."""
        try:
            [value] = self._decode_chunk(1, self._max_chunk_bytes, 0) or [self._decode_item(0)]
        except UnicodeDecodeError:
            raise _build_malformed_error("a string is not UTF-8") from None
        except RecursionError:
            raise SerializationError(MAX_DEPTH_MESSAGE) from None
        if self._offset != len(self._data):
            raise _build_malformed_error("its encoded length does not match the size of the data")
        return value

    def _decode_chunk(self, item_count: int, max_bytes: int, depth: int) -> list[Any] | None:
        """Decode the next `item_count` items. Return None if they exceed `max_bytes`, or if one is invalid."""
        encoded_list = _find_encoded_list(self._data[self._offset : self._offset + max_bytes], item_count)
        if encoded_list is None:
            return None
        chunk_bytes, start_time = len(encoded_list) - _LIST_HEADER_BYTES, thread_time()
        try:
            items: list[Any] | None = decode_value(encoded_list)
        except (DecodeError, SerializationError, ValueError, TypeError, OverflowError, RecursionError):
            items = None
        elapsed_seconds = min(thread_time() - start_time, _MAX_CHARGED_SECONDS_PER_CHUNK)
        self._charge_hashing_time(elapsed_seconds - chunk_bytes * _ALLOWED_SECONDS_PER_CHUNK_BYTE)
        if items is None or not is_normalized(items, max_depth=MAX_DEPTH - depth + 1):
            return None
        self._offset += chunk_bytes
        if self._measures_chunks:
            self._charge_objects(items)
        return items

    def _decode_item(self, depth: int) -> Any:
        """Decode the next item from its header."""
        data, start = self._data, self._offset + 1
        if start > len(data):
            raise _build_malformed_error("the data is truncated")
        if data[start - 1] not in _ITEM_FORMATS:
            raise _build_malformed_error("the data is not msgpack")
        item_type, length_bytes, length = _ITEM_FORMATS[data[start - 1]]
        length += int.from_bytes(data[start : start + length_bytes], "big")
        self._offset = start = start + length_bytes
        if item_type == "list":
            return self._decode_members(length, depth + 1)
        if item_type == "dict":
            return self._decode_dict(length, depth + 1)

        self._offset = end = start + length + (item_type == "extension")
        if end > len(data):
            raise _build_malformed_error("its encoded length does not match the size of the data")
        self._charge_memory(length)
        if item_type == "bytes":
            return bytes(data[start:end])
        scalar = (
            str(data[start:end], "utf-8")
            if item_type == "str"
            else decode_extension(data[start], data[start + 1 : end])
        )
        self._charge_memory(getsizeof(scalar) - length)
        return scalar

    def _decode_members(self, item_count: int, depth: int) -> list[Any]:
        """Decode the `item_count` members of a container. A dict's keys and values alternate."""
        if depth > MAX_DEPTH:
            raise SerializationError(MAX_DEPTH_MESSAGE)
        # Every member takes at least one byte.
        if item_count > len(self._data) - self._offset:
            raise _build_malformed_error("the data is truncated")
        self._charge_items(item_count)
        self._charge_memory(_CONTAINER_BYTES + _POINTER_BYTES * item_count)
        initial_used_bytes, initial_offset, is_sampled = self._used_bytes, self._offset, False
        items: list[Any] = []
        chunk_length, max_bytes = 1, _MIN_CHUNK_BYTES
        while remaining_count := item_count - len(items):
            start, chunk_length = self._offset, min(chunk_length, remaining_count)
            chunk = self._decode_chunk(chunk_length, max_bytes, depth)
            if chunk is None and chunk_length > 1:
                chunk_length = chunk_length // 4 or 1
                continue
            items += chunk or [self._decode_item(depth)]
            # Chunks start small and grow. Otherwise each of the containers around a large item would scan a full one.
            max_bytes = min(_MIN_CHUNK_BYTES + 8 * (self._offset - initial_offset), self._max_chunk_bytes)
            # The next chunk fills three quarters of `max_bytes`, if its items are as large as these.
            chunk_length = 3 * max_bytes * chunk_length // (4 * (self._offset - start)) or 1
            if len(items) >= _SAMPLE_SIZE and not is_sampled:
                # Fail early. The sample is extrapolated by item count and by input size, whichever predicts less.
                is_sampled = True
                input_scale = (len(self._data) - initial_offset) / (self._offset - initial_offset)
                scale = min(item_count / len(items), input_scale)
                if (self._used_bytes - initial_used_bytes) * scale > 2 * self._max_memory_bytes:
                    raise self._build_limit_error()
        return items

    def _decode_dict(self, entry_count: int, depth: int) -> dict[Any, Any]:
        members = self._decode_members(2 * entry_count, depth)
        for key_type in {list, dict}.intersection(map(type, islice(members, 0, None, 2))):
            raise _build_malformed_error(f"it has a {key_type.__name__} as a key")
        # The dict replaces the list of members.
        self._charge_memory((_DICT_ENTRY_BYTES - 2 * _POINTER_BYTES) * entry_count)
        mapping: dict[Any, Any] = {}
        member_iterator = iter(members)
        entries = zip(member_iterator, member_iterator, strict=True)
        for _ in range(0, entry_count, _ENTRIES_PER_STEP):
            start_time = thread_time()
            mapping.update(islice(entries, _ENTRIES_PER_STEP))
            self._charge_hashing_time(thread_time() - start_time - _ENTRIES_PER_STEP * _ALLOWED_SECONDS_PER_ENTRY)
        return mapping

    def _charge_objects(self, objects: list[Any]) -> None:
        """Charge the memory of `objects` and their members, one level at a time. Shared objects count once a level."""
        while objects:
            distinct_objects = dict(zip(map(id, objects), objects, strict=True)).values()
            self._charge_memory(sum(map(getsizeof, distinct_objects)))
            objects = get_members(*distinct_objects)
            self._charge_items(len(objects))
            # `get_members` may omit string keys.
            objects += [key for item in distinct_objects if type(item) is dict for key in item]

    def _charge_items(self, item_count: int) -> None:
        self._remaining_items -= item_count
        if self._remaining_items < 0:
            raise TooManyItemsError

    def _charge_memory(self, size: int) -> None:
        self._used_bytes += size
        if self._used_bytes > self._max_memory_bytes:
            raise self._build_limit_error()

    def _charge_hashing_time(self, excess_seconds: float) -> None:
        self._remaining_hashing_seconds -= excess_seconds
        if self._remaining_hashing_seconds < 0:
            raise SerializationError("the keys of a dict have colliding hashes: use strings as keys")

    def _build_limit_error(self) -> LimitExceededError:
        return LimitExceededError(
            "output", f"the result would take more than {self._max_memory_bytes:,} bytes of memory"
        )


def _find_encoded_list(window: memoryview, item_count: int) -> Raw | None:
    """Return the first `item_count` items of `window` as an encoded list, or None if `window` does not hold them."""
    try:
        _raise_leading_value(b"".join((_CHUNK_PREFIX, item_count.to_bytes(2, "big"), window)))
    except _LeadingValueFound as found:
        encoded_list: Raw = found.args[0]
        return encoded_list
    except (DecodeError, RecursionError):
        pass
    return None


def _build_malformed_error(reason: str) -> SerializationError:
    return SerializationError(f"the value is malformed: {reason}")
