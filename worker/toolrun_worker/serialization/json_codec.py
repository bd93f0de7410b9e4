"""Encodes values as JSON, and decodes JSON. Integers stay exact up to `MAX_INTEGER_DIGITS` digits."""

from __future__ import annotations

from binascii import b2a_base64
from decimal import MAX_EMAX, MAX_PREC, Context, Decimal
from math import isfinite
from typing import Any

from msgspec import DecodeError, Raw, json

from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.normalization import (
    MAX_DEPTH,
    SCALAR_TYPES,
    ScalarEncoders,
    get_key_types,
    is_normalized,
    normalize_value,
)

# Conversion between binary and decimal takes superlinear time, so the length is limited.
MAX_INTEGER_DIGITS = 1_000_000
_INTEGER_TOO_LONG_MESSAGE = (
    f"an integer of more than {MAX_INTEGER_DIGITS:,} digits is too long for JSON: use bytes or a string"
)
_EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX)

_encode = json.Encoder().encode
_decode = json.Decoder().decode


def to_json(value: object) -> bytes:
    """Encode `value` as compact UTF-8 JSON.

    Bytes become base64 strings, and non-finite floats become the strings "Infinity", "-Infinity" and "NaN".

    Raises:
        SerializationError: `value` cannot be normalized, two keys of a dict have the same JSON form, or an integer
            is too long.
    """
    try:
        encoded = _encode(value)
    except Exception:
        pass
    else:
        # Inside a list, a top-level float is a member too.
        if is_normalized([value], MAX_DEPTH + 1, _is_encoded_exactly):
            return encoded
        del encoded
    value = normalize_value(value, _VALUE_ENCODERS, _KEY_ENCODERS)
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode_with_surrogates(value)


def format_json(value: object, indent: int = 0) -> str:
    """Return the JSON of `to_json` with a space after each separator, or on several lines if `indent` is positive."""
    # msgspec rejects the escape of a lone surrogate, but copies strings verbatim. So each such escape is masked with a
    # valid one and the byte 0xFF, which never occurs in UTF-8.
    masked = to_json(value).replace(b"\\ud", b"\\/\xff")
    return json.format(masked, indent=indent).replace(b"\\/\xff", b"\\ud").decode()


def _is_encoded_exactly(parents: list[Any], members: list[Any], member_types: set[type]) -> bool:
    """msgspec encodes `inf` and `nan` as null, and the keys 1 and "1" identically."""
    if float in member_types and not all(map(isfinite, [member for member in members if type(member) is float])):
        return False
    key_types = get_key_types(parents)
    if key_types == {str, int}:
        return all(len(set(map(type, parent))) <= 1 for parent in parents if type(parent) is dict)
    return key_types <= {str, int}


def _encode_float(number: float) -> object:
    return number if isfinite(number) else "NaN" if number != number else "Infinity" if number > 0 else "-Infinity"


def _encode_bytes(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def _encode_integer(integer: int) -> object:
    if integer.bit_length() <= 64:
        return integer
    # A decimal digit holds log2(10) = 3.322 bits.
    if integer.bit_length() > MAX_INTEGER_DIGITS * 3.322:
        raise SerializationError(_INTEGER_TOO_LONG_MESSAGE)
    return Raw(str(_convert_to_decimal(integer)))


def _encode_key(scalar: Any) -> str:
    key = _VALUE_ENCODERS[type(scalar)](scalar) if type(scalar) in _VALUE_ENCODERS else scalar
    return key if isinstance(key, str) else _encode(key).decode()


_VALUE_ENCODERS: ScalarEncoders = {float: _encode_float, bytes: _encode_bytes, int: _encode_integer}
_KEY_ENCODERS: ScalarEncoders = dict.fromkeys(SCALAR_TYPES - {str}, _encode_key)


def _encode_with_surrogates(value: Any) -> bytes:
    """Encode the normalized `value` with `\\uXXXX` escapes for lone surrogates, which UTF-8 cannot represent."""
    from json import dumps

    if type(value) is list:
        return b"[%b]" % b",".join(map(_encode_with_surrogates, value))
    if type(value) is dict:
        members = zip(map(_encode_with_surrogates, value), map(_encode_with_surrogates, value.values()), strict=True)
        return b"{%b}" % b",".join(map(b":".join, members))
    if type(value) is str:
        return dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")
    return _encode(value)


def from_json(text: str | bytes) -> Any:
    """Decode JSON from a string, or from bytes in UTF-8, UTF-16 or UTF-32, with or without a BOM.

    Raises:
        SerializationError: `text` is not valid JSON, is nested too deeply, or has an integer that is too long.
    """
    text = text.removeprefix("\ufeff") if isinstance(text, str) else text
    try:
        try:
            value = _decode(text)
        except (DecodeError, ValueError):
            # The standard library accepts more input than msgspec, and reports the line and column of an error.
            from json import loads

            value = loads(text, parse_int=_parse_integer)
    except ValueError as error:
        raise SerializationError(f"not valid JSON: {error}") from None
    except RecursionError:
        pass
    else:
        if is_normalized(value):
            return value
    raise SerializationError(f"the JSON is nested more than {MAX_DEPTH} levels deep")


# `str` and `int` reject more than 4,300 digits, because their algorithms take quadratic time. The next two functions
# use divide and conquer instead.


def _convert_to_decimal(integer: int) -> Decimal:
    half = integer.bit_length() // 2
    if half < 2000:
        return Decimal(integer)
    high, low = integer >> half, integer & ((1 << half) - 1)
    return _EXACT_CONTEXT.fma(_convert_to_decimal(high), _EXACT_CONTEXT.power(2, half), _convert_to_decimal(low))


def _parse_integer(digits: str) -> int:
    if len(digits) < 600:
        return int(digits)
    if digits[0] == "-":
        return -_parse_integer(digits[1:])
    if len(digits) > MAX_INTEGER_DIGITS:
        raise SerializationError(_INTEGER_TOO_LONG_MESSAGE)
    half = len(digits) // 2
    return int(_parse_integer(digits[:-half]) * 10**half + _parse_integer(digits[-half:]))
