"""The DNS responder. No test opens a connection."""

import contextlib
import struct
from ipaddress import IPv4Address

from hypothesis import given
from hypothesis import strategies as st

from toolrun.network import dns


@given(st.lists(st.binary(max_size=70), max_size=4), st.binary(max_size=6))
def test_arbitrary_query_is_rejected_or_answered_with_its_id(labels, tail):
    query = (
        struct.pack(">6H", 7, 0, 1, 0, 0, 0) + b"".join(bytes([len(label)]) + label for label in labels) + b"\0" + tail
    )
    with contextlib.suppress(ValueError):
        assert dns.build_response(query, lambda name: IPv4Address("198.18.0.1"))[:2] == b"\0\7"
