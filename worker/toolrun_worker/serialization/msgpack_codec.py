"""Encodes values as msgpack, and decodes trusted msgpack.

Two extension types represent what msgpack cannot: integers beyond 64 bits, and strings with lone surrogates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw, msgpack

from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.normalization import (
    SCALAR_TYPES,
    ScalarEncoders,
    get_members,
    is_normalized,
    normalize_value,
)

EXT_BIG_INT = 1  # Big-endian two's complement.
EXT_SURROGATE_STRING = 2  # UTF-8 that may contain lone surrogates.

_FLAT_TYPES = SCALAR_TYPES | {dict, list}
_MAX_LOOP_CHECKED_BYTES = 1024

# Bound at import time, to the worker's copy of msgspec. A later import would get the tool's copy.
_Ext = msgpack.Ext


class EncodedValue:
    """The output of `encode_value`, which a second call returns unchanged. It cannot be a member of a container."""

    def __init__(self, value: object) -> None:
        self.data = encode_value(value)


class _HashableExt:
    """Wraps an `Ext`, which is not hashable, so that it can be a dict key."""

    def __init__(self, code: int, data: bytes) -> None:
        self.ext = _Ext(code, data)
        self.comparison_key = (code, data)

    def __hash__(self) -> int:
        return hash(self.comparison_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashableExt) and self.comparison_key == other.comparison_key


def _encode_string(string: str) -> object:
    """Return an extension value if `string` has a lone surrogate, and otherwise `string` itself."""
    if not string.isascii():
        try:
            string.encode()
        except UnicodeEncodeError:
            return _HashableExt(EXT_SURROGATE_STRING, string.encode("utf-8", "surrogatepass"))
    return string


def _encode_integer(integer: int) -> object:
    """Return an extension value if `integer` needs more than 64 bits, and otherwise `integer` itself."""
    if -(2**63) <= integer < 2**64:
        return integer
    return _HashableExt(EXT_BIG_INT, integer.to_bytes(integer.bit_length() // 8 + 1, "big", signed=True))


def decode_extension(code: int, data: memoryview) -> int | str:
    """Decode the payload of an extension value. Raises `SerializationError` if `code` is unknown."""
    if code == EXT_BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    if code == EXT_SURROGATE_STRING:
        return str(data, "utf-8", "surrogatepass")
    raise SerializationError(f"the value is malformed: it has the unknown extension type {code}")


_EXTENSION_ENCODERS: ScalarEncoders = {str: _encode_string, int: _encode_integer}

_encode = msgpack.Encoder().encode
_encode_with_extensions = msgpack.Encoder(enc_hook=lambda wrapper: wrapper.ext).encode


def encode_value(value: object) -> bytes:
    """Encode `value` as msgpack. Raises `SerializationError` if it cannot be normalized."""
    # Fast path. msgspec also accepts values that it would alter, such as an aware datetime, so its output is used
    # only if `value` is normalized. It runs first because it detects cycles, which `is_normalized` does not.
    try:
        data = _encode(value)
    except Exception:
        if type(value) is EncodedValue:
            return value.data
    else:
        # Most arguments and results are small and flat, for which a loop is the fastest check.
        if len(data) < _MAX_LOOP_CHECKED_BYTES and type(value) in _FLAT_TYPES:
            for member in get_members(value):
                if type(member) not in SCALAR_TYPES:
                    break
            else:
                return data
        if is_normalized(value):
            return data
        del data
    value = normalize_value(value)
    try:
        return _encode(value)
    except (OverflowError, UnicodeEncodeError):
        return _encode_with_extensions(normalize_value(value, _EXTENSION_ENCODERS, _EXTENSION_ENCODERS))


def encode_normalized_values(values: Iterator[object], max_bytes: int) -> tuple[list[object], list[bytes] | None]:
    """Read and encode `values` until their total size exceeds `max_bytes`. Return them and their encodings.

    The encodings are None if any value needs `encode_value`. All values are checked together, which is several times
    faster, so advancing `values` must not modify an earlier one.
    """
    read_values, encoded_values = [], []
    for value in values:
        read_values.append(value)
        try:
            encoded_values.append(data := _encode(value))
        except Exception:
            return read_values, None
        if (max_bytes := max_bytes - len(data)) < 0:
            break
    return read_values, encoded_values if is_normalized(read_values) else None


# Decodes the result of a trusted `encode_value` call. The value shares no memory with the data.
decode_value: Callable[[bytes | memoryview | Raw], Any] = msgpack.Decoder(ext_hook=decode_extension).decode
