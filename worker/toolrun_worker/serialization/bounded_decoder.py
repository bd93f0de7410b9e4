"""Decodes msgpack from an untrusted worker within a memory limit.

There are two decoders, and both can produce only normalized values:

- The typed decoder is msgspec, with a type that accepts JSON values down to a fixed depth. It cannot be interrupted,
  so it runs only on input whose worst-case memory use is acceptable. It accepts only string keys, whose hashes are
  randomized, so a worker cannot choose keys that collide.
- `ChunkedDecoder` handles all other input in small chunks, and checks types, memory and hashing time after each.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import GenericAlias
from typing import Any

from msgspec import DecodeError, Raw, msgpack

from toolrun_worker.serialization.chunked_decoder import MAX_EXPANSION_FACTOR, ChunkedDecoder, TooManyItemsError

# Smaller messages use a shallower typed decoder, which is cheaper to build.
_SMALL_MESSAGE_BYTES = 16 * 1024
# A large message with at most this many items is decoded without estimating its memory use first.
_MAX_ITEMS_WITHOUT_ESTIMATE = 1000

_POINTER_BYTES = 8
# A dict entry can take two bytes of input and 56 bytes of memory. If its key is a string, the estimate covers that.
_NON_STRING_KEY_EXPANSION_FACTOR = 20
_SIZE_UNIT_BYTES = 32
_ESTIMATE_BLOCK_BYTES = 2**16
# The size of the object that a msgpack item decodes to, in units of `_SIZE_UNIT_BYTES`, by the item's first byte. The
# other items are singletons: small integers, "", None, False and True.
_SIZE_UNITS = {
    **dict.fromkeys([*range(0xCA, 0xD4), *range(0xE0, 0x100)], 1),  # Numbers.
    **dict.fromkeys([*range(0xA1, 0xC0), *range(0xC4, 0xCA), *range(0xD4, 0xDC)], 2),  # Strings, bytes and extensions.
    **dict.fromkeys([*range(0x90, 0xA0), 0xDC, 0xDD, 0x80], 2),  # Lists and the empty dict.
    **dict.fromkeys([*range(0x81, 0x90), 0xDE, 0xDF], 6),  # Dicts.
}
# Translates a first byte to a byte with one bit set for each unit, so that `int.bit_count` can add up the sizes.
_SIZE_BITS = bytes(2 ** _SIZE_UNITS.get(byte, 0) - 1 for byte in range(256))


def decode_untrusted(data: bytes | memoryview | Raw, max_memory_bytes: int) -> Any:
    """Decode `data` to a normalized value.

    The limit is approximate: a value that needs up to about twice `max_memory_bytes` may be accepted.

    Raises:
        SerializationError: `data` is malformed, is nested too deeply, or has dict keys with colliding hashes.
        LimitExceededError: The value would need more than `max_memory_bytes` of memory.
    """
    size, may_exceed_limit = len(data), False
    if size * MAX_EXPANSION_FACTOR > max_memory_bytes:
        # Decoding a few long strings is faster than scanning their bytes for the estimate.
        try:
            return ChunkedDecoder(data, max_memory_bytes, max_items=_MAX_ITEMS_WITHOUT_ESTIMATE).decode_message()
        except TooManyItemsError:
            pass
        # The estimate is several times too high for typical data, so it may exceed the limit by a factor of two.
        headroom_bytes = 2 * max_memory_bytes - _estimate_max_memory(memoryview(data))
        if headroom_bytes < 0:
            return ChunkedDecoder(data, max_memory_bytes).decode_message()
        may_exceed_limit = size * _NON_STRING_KEY_EXPANSION_FACTOR > headroom_bytes
    try:
        return _get_typed_decoder(4 if size < _SMALL_MESSAGE_BYTES else 8)(data)
    except (DecodeError, UnicodeDecodeError, MemoryError):
        pass
    return ChunkedDecoder(data, max_memory_bytes, measures_chunks=may_exceed_limit).decode_message()


@cache
def _get_typed_decoder(max_depth: int) -> Callable[[Any], Any]:
    """Return a msgspec decode function for JSON values that are nested at most `max_depth` levels deep.

    msgspec does not support recursive unions, so the type is unrolled. Each level doubles its size. It does not support
    a union of `str` and `bytes` either.
    """
    scalar_type: Any = bool | int | float | str | None
    value_type = scalar_type
    for _ in range(max_depth):
        value_type = scalar_type | GenericAlias(list, value_type) | GenericAlias(dict, (str, value_type))
    return msgpack.Decoder(value_type).decode


def _estimate_max_memory(data: memoryview) -> int:
    """Return the bytes that decoding would allocate if every byte of `data` were the first byte of an item."""
    blocks = (data[start : start + _ESTIMATE_BLOCK_BYTES] for start in range(0, len(data), _ESTIMATE_BLOCK_BYTES))
    unit_count = sum(int.from_bytes(bytes(block).translate(_SIZE_BITS), "little").bit_count() for block in blocks)
    return _POINTER_BYTES * len(data) + _SIZE_UNIT_BYTES * unit_count
