"""Round trips through the msgpack encoder and both decoders."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hypothesis import given

from support.plain_values import build_nested_list, builtin_values
from toolrun_worker.serialization import MAX_DEPTH, EncodedValue, decode_untrusted, decode_value, encode_value


@given(builtin_values)
def test_builtin_values_round_trip_through_both_decoders(value):
    data = encode_value(value)
    assert repr(decode_value(data)) == repr(value)
    assert repr(decode_untrusted(data, 2**30)) == repr(value)


def test_value_at_max_depth_round_trips():
    for value in (build_nested_list(MAX_DEPTH), build_nested_list(MAX_DEPTH, 2**70)):
        assert decode_untrusted(encode_value(value), 2**30) == value


def test_decoded_value_shares_no_memory_with_buffer():
    value = [b"bytes", "text", "\ud800", 2**70, -math.inf]
    buffer = bytearray(encode_value(value))
    results = decode_value(memoryview(buffer)), decode_untrusted(memoryview(buffer), 2**30)
    buffer.clear()
    assert results == (value, value)


def test_encoding_and_decoding_are_thread_safe():
    values = [[index, Path(str(index)), 2**70 + index] * 50 for index in range(200)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda value: decode_untrusted(encode_value(value), 2**30), values))
    assert results == [[index, str(index), 2**70 + index] * 50 for index in range(200)]


def test_encoded_value_is_not_encoded_again():
    encoded_value = EncodedValue({"items": {1}})
    assert encode_value(encoded_value) is encoded_value.data
    assert decode_value(encoded_value.data) == {"items": [1]}
