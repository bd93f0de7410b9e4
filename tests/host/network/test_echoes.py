"""A server that echoes a secret: the tool receives the placeholder instead."""

import base64
import gzip
import http.client
import itertools
import json
import re
import threading
import zlib
from compression import zstd
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.interception import PLACEHOLDER, TIMEOUT_SECONDS, VALUE, encode_chunk
from toolrun.network.content_codings import Transcoder
from toolrun.network.echo_filter import EchoFilter, build_replacements
from toolrun.network.rejections import RejectionError

CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
SPECIAL_VALUE = b"k3y/with+special =chars~???>>>"
CODECS = {
    "gzip": (gzip.compress, gzip.decompress),
    "gzip members": (lambda data: gzip.compress(data[:12]) + gzip.compress(data[12:]), gzip.decompress),
    "deflate": (zlib.compress, zlib.decompress),
    "deflate raw": (lambda data: zlib.compress(data, wbits=-15), lambda data: zlib.decompress(data, -15)),
    "zstd": (zstd.compress, zstd.decompress),
}


def build_response(body, *headers, status=b"200 OK"):
    return b"\r\n".join([b"HTTP/1.1 " + status, b"Content-Length: %d" % len(body), *headers, b"", body])


def test_echo_is_replaced_in_every_part_of_response(harness):
    response = (
        b"HTTP/1.1 103 @\r\nLink: @\r\n\r\nHTTP/1.1 401 bad @\r\nX-Key: @\r\nX-@: 1\r\nTransfer-Encoding: chunked\r\n"
        b"Connection: close\r\n\r\n22\r\n@\r\n0\r\nX-Trailer: @\r\n\r\n"
    )
    client = harness.connect_to_new_server(response.replace(b"@", VALUE))
    client.send_head()
    received = client.read_until_closed()
    assert VALUE not in received and received.count(PLACEHOLDER) == response.count(b"@")


@pytest.mark.parametrize(
    "encode",
    [
        bytes,
        lambda value: quote(value).encode(),
        lambda value: quote(value, "").encode(),
        lambda value: quote_plus(value).encode(),
        lambda value: re.sub("%..", lambda match: match[0].lower(), quote(value, "")).encode(),
        lambda value: json.dumps(value.decode()).replace("/", "\\/").encode(),
        base64.b64encode,
        base64.urlsafe_b64encode,
    ],
)
def test_encoded_echo_of_other_length_is_replaced(harness, encode):
    client = harness.connect_to_new_server(
        build_response(b"<%s>" % encode(SPECIAL_VALUE)), value=SPECIAL_VALUE.decode()
    )
    assert [client.fetch().body for _ in range(2)] == [b"<%s>" % encode(PLACEHOLDER)] * 2


@pytest.mark.parametrize("prefix", [b"", b"a", b"ab"])
def test_base64_echo_is_replaced_at_each_alignment(harness, prefix):
    body = base64.b64encode(prefix + VALUE + b"suffix")
    response = harness.connect_to_new_server(build_response(body)).fetch()
    assert PLACEHOLDER[1:-1] in base64.b64decode(response.body)
    assert response.getheader("Content-Length") == str(len(body))


def test_echo_of_basic_header_is_what_tool_sent(harness):
    def echo_credentials(connection, reader, head):
        credentials = re.search(rb"Basic (\S+)", head)[1]
        connection.sendall(build_response(credentials + b" " + base64.b64encode(credentials)))

    credentials = base64.b64encode(b"user:" + PLACEHOLDER)
    response = harness.connect_to_new_server(echo_credentials).fetch(b"GET /", b"Authorization: Basic " + credentials)
    assert response.body == credentials + b" " + base64.b64encode(credentials)


@pytest.mark.parametrize("codec", CODECS)
def test_echo_is_replaced_in_compressed_body(harness, codec):
    compress, decompress = CODECS[codec]
    client = harness.connect_to_new_server(
        build_response(compress(b"key=%s;" % VALUE), b"Content-Encoding: " + codec.split()[0].encode())
    )
    response = client.fetch(b"GET /", b"Accept-Encoding: br, gzip;q=0.5, zstd, *")
    assert decompress(response.body) == b"key=%s;" % PLACEHOLDER
    assert b"Accept-Encoding: gzip;q=0.5, zstd\r\n" in harness.server.heads[0]


@pytest.mark.parametrize(
    "response",
    [
        build_response(VALUE[::-1], b"Content-Encoding: br"),
        build_response(VALUE[::-1], b"Content-Encoding: gzip", b"Content-Encoding: gzip"),
        build_response(VALUE[:9], b"Content-Range: bytes 0-8/99", status=b"206 Partial Content"),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nbad header %s\r\n\r\n" % VALUE,
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n" + VALUE,
    ],
)
def test_unscannable_response_is_refused(harness, response):
    received = harness.connect_to_new_server(response).fetch()
    assert received.status == 502 and harness.reports
    assert VALUE[:9] not in received.body + repr(harness.reports).encode()


@pytest.mark.parametrize("body", [VALUE, gzip.compress(VALUE)[:-12]], ids=["not gzip", "truncated"])
def test_corrupt_compressed_body_is_error(harness, body):
    client = harness.connect_to_new_server(build_response(body, b"Content-Encoding: gzip"))
    with pytest.raises((http.client.HTTPException, ConnectionError)):
        client.fetch()
    assert harness.reports


@pytest.mark.parametrize("is_compressed", [False, True])
def test_event_is_not_delayed_and_split_echo_is_replaced(harness, is_compressed):
    has_first_event, compressor = threading.Event(), zlib.compressobj()

    def encode_event(data, flush_mode):
        return encode_chunk(compressor.compress(data) + compressor.flush(flush_mode) if is_compressed else data)

    def send_response(connection, reader, head):
        connection.sendall(CHUNKED_HEAD + b"Content-Encoding: deflate\r\n" * is_compressed + b"\r\n")
        connection.sendall(encode_event(b"data: 1\n\n" + VALUE[:20], zlib.Z_SYNC_FLUSH))
        has_first_event.wait(TIMEOUT_SECONDS * 2)
        connection.sendall(encode_event(VALUE[20:] + b" sk-", zlib.Z_FINISH) + encode_chunk(b""))

    client = harness.connect_to_new_server(send_response)
    client.send_head()
    response, decode = client.receive_head(), zlib.decompressobj().decompress if is_compressed else bytes
    assert decode(response.read1()) == b"data: 1\n\n"
    has_first_event.set()
    assert decode(response.read()) == PLACEHOLDER + b" sk-"


def test_held_bytes_do_not_confirm_a_guessed_prefix():
    echo_filter = EchoFilter(build_replacements(VALUE, PLACEHOLDER))
    for index in range(3, len(VALUE) - 1):
        guesses = [b"text " + VALUE[:index] + bytes([byte]) for byte in (VALUE[index], ord("Z"))]
        assert [echo_filter.split_stream(guess, is_final=False)[0] for guess in guesses] == [b"text "] * 2
    for text in (b"data: sk-re\n", b'{"text":"task-r"}', b"risk-r 1"):
        assert echo_filter.split_stream(text, is_final=False) == (text, b"")


@pytest.mark.parametrize(("label", "codec"), [(b"UTF-8", (bytes, bytes)), (b"gzip, aws-chunked", CODECS["gzip"])])
def test_label_that_is_no_content_coding_is_ignored(harness, label, codec):
    response = harness.connect_to_new_server(build_response(codec[0](VALUE), b"Content-Encoding: " + label)).fetch()
    assert (response.status, codec[1](response.body)) == (200, PLACEHOLDER)


def test_range_requests_cannot_read_echo_in_pieces(harness):
    document = b"a" * 100 + VALUE + b"z" * 100

    def serve_range(connection, reader, head):
        if not (match := re.search(rb"Range: bytes=(\d*)-(\d*)", head)):
            return connection.sendall(build_response(document))
        first = int(match[1]) if match[1] else max(len(document) - int(match[2]), 0)
        body = document[first : int(match[2]) + 1 if match[1] and match[2] else None]
        content_range = b"Content-Range: bytes %d-%d/%d" % (first, first + len(body) - 1, len(document))
        return connection.sendall(build_response(body, content_range, status=b"206 Partial Content"))

    client, expected = harness.connect_to_new_server(serve_range), document.replace(VALUE, PLACEHOLDER)
    pieces = [client.fetch(b"GET /", b"Range: bytes=%d-%d" % (first, first + 9)) for first in range(0, 240, 10)]
    assert b"".join(piece.body for piece in pieces) == expected
    assert (pieces[11].status, pieces[11].getheader("Content-Range")) == (206, "bytes 110-119/234")
    assert client.fetch(b"GET /", b"Range: bytes=-110").body == expected[-110:]
    assert client.fetch(b"GET /", b"Range: bytes=110-").body == expected[110:]
    assert client.fetch(b"GET /", b"Range: bytes=100-110,111-140").body == expected
    assert client.fetch(b"GET /", b"Range: bytes=240-").status == 416


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_decompression_is_incremental(codec):
    lengths = list(map(len, Transcoder(codec.encode()).decode_chunk(CODECS[codec][0](bytes(2**23)))))
    assert sum(lengths) == 2**23 and max(lengths) <= 2**17


@given(st.sampled_from([b"gzip", b"deflate", b"zstd"]), st.lists(st.binary(max_size=20), max_size=4))
def test_arbitrary_compressed_body_raises_only_rejection(coding, chunks):
    transcoder = Transcoder(coding)
    try:
        for chunk in chunks:
            list(map(transcoder.encode_chunk, transcoder.decode_chunk(chunk)))
        transcoder.finish_body()
    except RejectionError as rejection:
        assert rejection.status_code == 502


@given(st.data(), st.sampled_from([VALUE, SPECIAL_VALUE, b"abababab"]))
def test_result_does_not_depend_on_chunk_boundaries(data, value):
    replacements = build_replacements(value, PLACEHOLDER)
    fragments = [*replacements, value[:5], value[5:], b"\n", b"="]
    text = b"".join(data.draw(st.lists(st.sampled_from(fragments), max_size=6)))
    boundaries = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8))), len(text)]
    echo_filter, output, suffix = EchoFilter(replacements), b"", b""
    for start, end in itertools.pairwise(boundaries):
        piece, suffix = echo_filter.split_stream(suffix + text[start:end], is_final=False)
        assert not suffix or any(form.startswith(suffix[:3]) and len(suffix) < len(form) for form in replacements)
        output += piece
    pattern = b"|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    assert output + echo_filter.replace_echoes(suffix) == re.sub(pattern, lambda match: replacements[match[0]], text)
