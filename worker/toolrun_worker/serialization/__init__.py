"""Serialization of arguments and results as msgpack and JSON. Every function is thread-safe.

A *normalized* value consists only of None, bool, int, float, str, bytes, lists, and dicts with scalar keys, nested at
most `MAX_DEPTH` levels deep. Encoders normalize their input, and decoders return only normalized values.

- `normalization`: converts a value to its normalized form, and checks whether a value already has that form.
- `type_conversions`: the conversion for each other supported type.
- `durations`: formats a `timedelta`.
- `sentinels`: recognizes sentinel objects, which cannot be serialized.
- `msgpack_codec`: the wire format between host and worker.
- `bounded_decoder`: decodes untrusted msgpack within a memory limit.
- `chunked_decoder`: its decoder for values that are not JSON values, are deeply nested, or may exceed the limit.
- `json_codec`: JSON.

This package is on the hot path of every call, and the fork server imports it. Modules that only a slow path needs
are imported inside the functions that use them.
"""

from toolrun_worker.serialization import durations  # noqa: F401
from toolrun_worker.serialization.bounded_decoder import decode_untrusted
from toolrun_worker.serialization.json_codec import from_json, to_json
from toolrun_worker.serialization.msgpack_codec import EncodedValue, decode_value, encode_value
from toolrun_worker.serialization.normalization import MAX_DEPTH, normalize_value

__all__ = [
    "MAX_DEPTH",
    "EncodedValue",
    "decode_untrusted",
    "decode_value",
    "encode_value",
    "from_json",
    "normalize_value",
    "to_json",
]
