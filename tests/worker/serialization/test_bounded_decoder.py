"""Decoding of malformed, oversized and adversarial msgpack."""

import itertools
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.plain_values import builtin_values
from toolrun_worker.errors import LimitExceededError, SerializationError
from toolrun_worker.serialization import MAX_DEPTH, chunked_decoder, decode_untrusted, encode_value
from toolrun_worker.serialization.chunked_decoder import ChunkedDecoder
from toolrun_worker.serialization.normalization import is_normalized

MIB = 2**20


def build_msgpack_array(item, count):
    return b"\xdd" + struct.pack(">I", count) + item * count


def measure_peak_memory(data, max_memory_bytes, expected_error=LimitExceededError):
    tracemalloc.start()
    try:
        with suppress(expected_error):
            decode_untrusted(data, max_memory_bytes)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def build_msgpack_map(keys):
    return b"\xdf" + struct.pack(">I", len(keys)) + b"".join(encode_value(key) + b"\x00" for key in keys)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated"),
        (b"\xc1", "not msgpack"),
        (b"\x01\x01", "length does not match"),
        (b"\xa5ab", "length does not match"),
        (b"\xa1\xff", "not UTF-8"),
        (b"\xd4\x02\xff", "not UTF-8"),
        (b"\xdd\xff\xff\xff\xff\x01", "truncated"),
        (b"\xdf\xff\xff\xff\xff\x01", "truncated"),
        (b"\xc6\xff\xff\xff\xff\x01", "length does not match"),
        (b"\xd4\x09\x00", "extension type 9"),
        (b"\x91\xd6\xff\x00\x00\x00\x01", "extension type 255"),
        (b"\x81\x91\x01\x01", "list as a key"),
        (b"\x81\x80\x01", "dict as a key"),
        (b"\x91" * 100_000 + b"\x01", "nested more than"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_malformed_data_is_rejected(data, message):
    with pytest.raises(SerializationError, match=message):
        decode_untrusted(data, 1024 * MIB)


def test_deep_nesting_does_not_overflow_stack_with_high_recursion_limit():
    script = """if True:
        import sys
        from toolrun_worker.serialization import decode_untrusted
        sys.setrecursionlimit(10**8)
        decode_untrusted(b"\\x91" * 5_000_000 + b"\\x01", 2**30)
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, "nested more than" in process.stderr) == (1, True)


@pytest.mark.parametrize("item", [b"\x90", b"\x80", b"\xa2ab", b"\x81\xa0" * 3 + b"\x00", b"\xc4\x02ab", b"\xc0"])
@pytest.mark.parametrize("count", [100_000, 1_000_000])
def test_many_small_items_cannot_exhaust_host_memory(item, count):
    assert measure_peak_memory(build_msgpack_array(item, count), 3 * MIB) < 2.2 * 3 * MIB


def test_value_over_memory_limit_exceeds_output_limit():
    with pytest.raises(LimitExceededError) as error:
        decode_untrusted(build_msgpack_array(b"\x90", 64 * MIB), 1024 * MIB)
    assert error.value.limit_name == "output"


def test_integer_keys_with_colliding_hashes_are_rejected():
    with pytest.raises(SerializationError, match="colliding hashes"):
        decode_untrusted(build_msgpack_map([index * sys.hash_info.modulus for index in range(50_000)]), 1024 * MIB)


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: "x" * (6 * MIB),
        lambda: {"file": b"\x90" * (6 * MIB)},
        lambda: ["漢字の文章" * 200] * 2000,
        lambda: [{"id": index, "name": f"name {index}", "score": index / 7, "tags": ["a"]} for index in range(100_000)],
        lambda: [{"id": index, "digest": b"12345678"} for index in range(20_000)],
        lambda: [b""] * 150_000,
        lambda: {index << 20: index for index in range(50_000)},
    ],
)
def test_large_values_within_limit_are_decoded(create_value):
    value = create_value()
    assert decode_untrusted(encode_value(value), 100 * MIB) == value


def test_msgspec_raw_input_is_decoded():
    [raw] = msgspec.msgpack.decode(encode_value([[1, b"two"]]), type=list[msgspec.Raw])
    assert decode_untrusted(raw, MIB) == [1, b"two"]


@settings(max_examples=300)
@given(builtin_values, st.integers(0, 300), st.binary(max_size=8), st.integers(0, 4), st.sampled_from([500, MIB]))
def test_corrupted_data_yields_normalized_value_or_typed_error(
    value, offset, inserted_bytes, deleted_count, max_memory_bytes
):
    data = encode_value(value)
    offset %= len(data)
    with suppress(SerializationError, LimitExceededError):
        assert is_normalized(
            decode_untrusted(data[:offset] + inserted_bytes + data[offset + deleted_count :], max_memory_bytes)
        )


def build_nested_list(depth, leaf):
    return [build_nested_list(depth - 1, leaf)] if depth else leaf


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: [b"%d" % index for index in range(50_000)],
        lambda: [{"id": index, "digest": b"12345678", 7: 2**70} for index in range(10_000)],
        lambda: {index: [index] for index in range(50_000)},
        lambda: build_nested_list(150, b""),
    ],
)
def test_items_that_are_not_json_are_decoded_without_a_python_call_each(create_value):
    value = create_value()
    data, function_names = encode_value(value), []
    sys.setprofile(lambda frame, event, _: event == "call" and function_names.append(frame.f_code.co_name))
    try:
        decoded_value = decode_untrusted(data, 1024 * MIB)
    finally:
        sys.setprofile(None)
    assert decoded_value == value
    assert len(function_names) - function_names.count("decode_extension") < 100 + len(data) // 100


@settings(max_examples=60)
@given(st.lists(builtin_values, max_size=8), st.integers(16, 300), st.booleans())
def test_value_does_not_depend_on_chunk_boundaries(values, chunk_bytes, measures_chunks):
    data = encode_value({index: values * index for index in range(4)})
    with mock.patch.multiple(chunked_decoder, _MIN_CHUNK_BYTES=16, _MAX_CHUNK_BYTES=chunk_bytes):
        decoded_value = ChunkedDecoder(data, 1024 * MIB, measures_chunks=measures_chunks).decode_message()
    assert encode_value(decoded_value) == data


def test_containers_around_large_item_do_not_scan_it_repeatedly():
    data = encode_value(build_nested_list(190, [b""] * 50_000))
    with mock.patch.object(chunked_decoder, "_find_encoded_list", wraps=chunked_decoder._find_encoded_list) as spy:
        decode_untrusted(data, 1024 * MIB)
    assert sum(len(call.args[0]) for call in spy.call_args_list) < 4 * len(data)


@pytest.mark.parametrize("leaf", [b"", b"x" * 100_000, [b"ab"] * 20_000], ids=["small", "long bytes", "long list"])
def test_depth_limit_is_exact_across_chunks(leaf):
    value = build_nested_list(MAX_DEPTH - (type(leaf) is list), leaf)
    assert decode_untrusted(encode_value(value), 1024 * MIB) == value
    with pytest.raises(SerializationError, match="nested more than"):
        decode_untrusted(b"\x91" + encode_value(value), 1024 * MIB)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (b"\xd6\xff\x00\x00\x00\x01", "extension type 255"),
        (b"\x81\x91\x01\x01", "list as a key"),
        (b"\x81\x80\x01", "dict as a key"),
        (b"\xa1\xff", "not UTF-8"),
    ],
)
@pytest.mark.parametrize("depth", [0, 20])
def test_invalid_item_inside_chunk_is_rejected(item, message, depth):
    padding = b"\xc4\x01a" * 20_000
    with pytest.raises(SerializationError, match=message):
        decode_untrusted(b"\xdc" + struct.pack(">H", 40_001) + padding + b"\x91" * depth + item + padding, 1024 * MIB)


@pytest.mark.parametrize("entry_count", [1, 11, 86])
@pytest.mark.parametrize("size", [70_000, 200_000, 400_000])
def test_dicts_with_integer_keys_cannot_exhaust_host_memory(entry_count, size):
    item = encode_value(dict.fromkeys(range(entry_count)))
    assert measure_peak_memory(build_msgpack_array(item, size // len(item)), 3 * MIB) < 2.2 * 3 * MIB


def test_nested_headers_with_false_lengths_cannot_exhaust_host_memory():
    data = b"\x92\xc4\x00" + b"\xdc\x10\x00" * 2000 + b"\x00" * 0x1000
    assert measure_peak_memory(data, 1024 * MIB, SerializationError) < 10 * MIB


def test_hashing_time_inside_chunks_is_limited(monkeypatch):
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(chunked_decoder, "thread_time", lambda: next(clock))
    with pytest.raises(SerializationError, match="colliding hashes"):
        decode_untrusted(encode_value([dict.fromkeys(range(1000))] * 100), 1024 * MIB)
