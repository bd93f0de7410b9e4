"""Parsing of the records in a worker's output pipes, and the bounds on what they can change."""

import math
from time import monotonic

from hypothesis import given
from hypothesis import strategies as st

from toolrun.supervisor.protocol import HostProtocol
from toolrun_worker.protocol.messages import CANCELLATION_GRACE_SECONDS, CallRequest
from toolrun_worker.protocol.output_records import DEADLINE, DEADLINE_PAYLOAD, TEXT, build_record


def create_protocol(call_count, started_at):
    protocol = HostProtocol(2**20, 2**20)
    calls = [protocol.create_request(CallRequest, "tool", b"\xc0", started_at, 1)[0] for _ in range(call_count)]
    return protocol.output_router, calls


@given(
    st.lists(st.tuples(st.sampled_from([None, 0, 1]), st.text("ab\0", max_size=30)), max_size=8), st.integers(1, 100)
)
def test_output_is_routed_from_any_chunking(writes, chunk_size):
    router, calls = create_protocol(2, 0)
    data = b"".join(
        text.encode() if index is None else build_record(router.marker, TEXT, calls[index].id, text.encode())
        for index, text in writes
    )
    for offset in range(0, len(data), chunk_size):
        router.receive_output(1, data[offset : offset + chunk_size], is_pipe_empty=False)
    router.receive_output(1, b"", is_pipe_empty=True)
    for call_index, call in enumerate(calls):
        actual_text = call.ensure_captured_output().get_text(1)
        assert actual_text == "".join(text for index, text in writes if (index or 0) == call_index)


@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.integers(0, 4), st.binary(max_size=20) | st.tuples(st.floats(), st.floats()))
    )
)
def test_forged_records_leave_one_bounded_deadline(records):
    router, calls = create_protocol(3, monotonic())
    for record_type, request_id, payload in records:
        if isinstance(payload, tuple):
            record_type, payload = DEADLINE, DEADLINE_PAYLOAD.pack(*payload)
        router.receive_output(1, build_record(router.marker, record_type, request_id, payload), is_pipe_empty=True)
    [deadline] = [call.deadline for call in calls if call.deadline != math.inf]
    assert deadline <= monotonic() + 1 + CANCELLATION_GRACE_SECONDS


def test_repeated_reports_do_not_postpone_the_deadline_of_a_single_call():
    started_at = monotonic() - 100
    router, [call] = create_protocol(1, started_at)
    payload = DEADLINE_PAYLOAD.pack(monotonic(), monotonic() + 1)
    router.receive_output(1, build_record(router.marker, DEADLINE, call.id, payload), is_pipe_empty=True)
    assert call.deadline == started_at + (1 + CANCELLATION_GRACE_SECONDS)
