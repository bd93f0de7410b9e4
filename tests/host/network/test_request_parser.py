"""Parsing of HTTP proxy requests. No test opens a connection."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from toolrun.network.request_parser import parse_proxy_request


def test_http_request_is_rewritten_for_single_server():
    request = parse_proxy_request(
        b"GET http://u:p@A.example:81?q HTTP/1.1\r\nHost: a\r\nProxy-Connection: x\r\nConnection: keep-alive"
    )
    assert (request.host, request.port) == ("a.example", 81)
    assert request.forwarded_head == b"GET /?q HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"


@given(
    st.sampled_from([b"", b"CONNECT ", b"GET http://"]),
    st.binary(max_size=30) | st.text("a1.:[]@%/ \r\n").map(str.encode),
)
def test_arbitrary_request_is_rejected_or_has_valid_host(prefix, target):
    with contextlib.suppress(ValueError):
        request = parse_proxy_request(prefix + target + b" HTTP/1.1")
        assert set(str(request.host)) <= set("abcdefghijklmnopqrstuvwxyz0123456789.-_:") and 0 < request.port < 65536
