"""`HostProtocol`, and its robustness against anything that a tool writes, reads, spawns or forges."""

import io
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.snippets import SNIPPET_TOOL_SOURCE, SnippetRunner
from toolrun import WorkerCrashed
from toolrun.supervisor.protocol import CallAborted, CallFailed, CallSucceeded, HostProtocol, ProtocolError
from toolrun_worker.protocol.framing import FrameReader, build_frame, get_unsent_buffers
from toolrun_worker.protocol.messages import CallRequest

FIND_RESPONSE_FD = """
frame = sys._getframe(1)
while not hasattr(frame.f_locals.get("self"), "_connection"):
    frame = frame.f_back
response_fd = frame.f_locals["self"]._connection._response_fd
"""


def encode_frame(message):
    return b"".join(build_frame(msgspec.msgpack.encode(message)))


def receive_bytes(protocol, data):
    protocol.frame_reader.receive_buffer[: len(data)] = data
    return protocol.receive_data(len(data))


def create_calls(protocol, count):
    return [protocol.create_request(CallRequest, "tool", b"\xc0", 0, 1)[0] for _ in range(count)]


@pytest.mark.parametrize(
    "source",
    [
        "print('\\0\\0\\0\\5junk'); os.write(1, bytes(range(256)) * 999); os.write(2, b'\\xff')",
        "assert sys.stdin.read() == '' and os.read(0, 9) == b''",
        "subprocess.run('cat; echo junk', shell=True, close_fds=False)",
        "subprocess.Popen(['sleep', '20'], close_fds=False)",
        "os.fork()",
        "sys.stdout.close(); os.close(1); os.close(2)",
        "import asyncio; asyncio.run(asyncio.sleep(0))",
    ],
)
def test_response_is_unaffected_by_tool_stdio(create_executor, source):
    run_snippet = SnippetRunner(create_executor(SNIPPET_TOOL_SOURCE, timeout=10))
    assert [run_snippet(f"{source}\nresult = 1"), run_snippet("result = 2"), run_snippet("result = 3")] == [1, 2, 3]


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">I", 2**32 - 1),
        b"unframed text",
        encode_frame("not a message"),
        encode_frame([0, 999, None, "unknown request ID"]),
        encode_frame([0, 1, [["read", 5]], "invalid denied access"]),
        encode_frame([1, 1, "other", "unknown error category"]),
        b"".join(build_frame(b"\x94\x00\x01\xc0" + b"\x91" * 100_000 + b"\xc0")),
        b"".join(build_frame(b"\x94\x00\x01\xc0\xdd\xff\xff\xff\xff")),
    ],
    ids=lambda data: data[:12].hex(),
)
def test_forged_frame_kills_only_that_worker(create_executor, data):
    run_snippet = SnippetRunner(create_executor(SNIPPET_TOOL_SOURCE))
    with pytest.raises(WorkerCrashed, match="violated the protocol"):
        run_snippet(f"{FIND_RESPONSE_FD}os.write(response_fd, data); time.sleep(20)", data=data)
    assert run_snippet("result = 1") == 1


@pytest.mark.parametrize(("source", "cause"), [("os._exit(7)", "code 7"), ("ctypes.string_at(0)", "SIGSEGV")])
def test_crash_error_includes_cause_and_output(create_executor, source, cause):
    with pytest.raises(WorkerCrashed, match=cause) as caught:
        SnippetRunner(create_executor(SNIPPET_TOOL_SOURCE))(
            f"subprocess.Popen(['sleep', '20']); print('before crash'); {source}"
        )
    assert caught.value.stdout == "before crash\n"


def test_large_values_round_trip_while_tool_floods_stdout(create_executor):
    executor = create_executor("def echo(value):\n    print('x' * 2**21)\n    return value")
    for value in ("é" * 2**24, bytes(2**25), [{"n": n} for n in range(100_000)], "small"):
        assert executor.run("echo", {"value": value}) == value


@given(
    st.lists(st.binary(max_size=40) | st.integers(0, 20_000).map(bytes)),
    st.lists(st.integers(1, 9000), min_size=1),
)
def test_frames_are_reassembled_from_any_chunking(messages, chunk_sizes):
    stream, reader, frames = [buffer for message in messages for buffer in build_frame(message)], FrameReader(), []
    while any(stream):
        chunk_sizes = [*chunk_sizes[1:], chunk_sizes[0]]
        chunk = b"".join(stream)[: min(chunk_sizes[0], len(reader.receive_buffer))]
        reader.receive_buffer[: len(chunk)] = chunk
        frames += map(bytes, reader.extract_frames(len(chunk)))
        stream = get_unsent_buffers(stream, len(chunk))
    assert frames == messages


def test_large_frames_are_received_intact_in_new_and_reused_buffers():
    reader = FrameReader()
    for message in (b"a" * 5_000_000, b"b" * 4_500_000, b"c", b"d" * 6_000_000):
        stream, frames = io.BytesIO(b"".join(build_frame(message))), []
        while byte_count := stream.readinto(reader.receive_buffer):
            frames += map(bytes, reader.extract_frames(byte_count))
        assert frames == [message]


@given(st.sampled_from([b"", b"\x94\x00\x01", b"\x94\x00\x01\xc0", b"\x94\x01\x01"]), st.binary(max_size=60))
def test_any_frame_completes_call_or_raises_protocol_error(prefix, suffix):
    protocol = HostProtocol(2**20, 2**20)
    call, _ = protocol.create_request(CallRequest, "tool", b"\xc0", 0, 1)
    try:
        for event in receive_bytes(protocol, b"".join(build_frame(prefix + suffix))):
            event.dispatch()
    except ProtocolError:
        assert not call.is_done
    else:
        assert call.is_done


def test_events_change_calls_only_when_dispatched():
    protocol = HostProtocol(2**20, 2**20)
    calls = succeeded, failed, aborted = create_calls(protocol, 3)
    data = encode_frame([0, succeeded.id, None, "value"]) + encode_frame([1, failed.id, "tool", "message"])
    events = [*receive_bytes(protocol, data), *protocol.receive_eof()]
    assert [type(event) for event in events] == [CallSucceeded, CallFailed, CallAborted]
    assert not protocol.pending_calls and not any(call.is_done for call in calls)
    for event in events:
        event.dispatch()
    assert (succeeded.value, failed.error_response.message, aborted.is_aborted) == ("value", "message", True)
    assert all(call.is_done for call in calls)


def test_valid_response_is_yielded_before_duplicate_raises():
    protocol = HostProtocol(2**20, 2**20)
    [call] = create_calls(protocol, 1)
    events = receive_bytes(protocol, encode_frame([0, call.id, None, "value"]) * 2)
    assert next(events).value == "value"
    with pytest.raises(ProtocolError, match="no pending request"):
        next(events)


def test_call_is_aborted_if_interrupt_discards_its_event():
    protocol = HostProtocol(2**20, 2**20)
    [call] = create_calls(protocol, 1)
    next(receive_bytes(protocol, encode_frame([0, call.id, None, "value"])))
    assert list(protocol.receive_eof()) == [CallAborted(call)]
