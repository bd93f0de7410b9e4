"""Redaction of text that arrives in chunks."""

import json
from itertools import pairwise
from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from toolrun.permissions.redaction import Redactor
from toolrun.permissions.stream_redaction import StreamRedactor

PRIVATE_KEY = "-----BEGIN KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n" * 5 + "-----END KEY-----"
CREDENTIALS = ("sk-live-0123456789", "/pass phrase+é€", "abababab", PRIVATE_KEY)
REDACTOR = Redactor(frozenset(CREDENTIALS))
URL = "postgres://user:hunter2@db.example/app"
SECRET_FORMS = [form for value in (*CREDENTIALS, URL) for form in (value, quote(value, safe=""), json.dumps(value))]


@given(st.lists(st.sampled_from([*SECRET_FORMS, "sk-li ", "é€", "50% ", " ", "\n"]), max_size=6), st.data())
def test_chunks_are_redacted_like_whole_text(parts, data):
    encoded = " ".join(parts).encode()
    offsets = [0, *sorted(data.draw(st.lists(st.integers(0, len(encoded)), max_size=12))), len(encoded)]
    stream = StreamRedactor(REDACTOR)
    text = "".join(stream.redact_chunk(encoded[start:end]) for start, end in pairwise(offsets))
    assert text + stream.redact_chunk(b"", is_final=True) == REDACTOR.redact_text(encoded.decode())


def test_single_bytes_are_redacted_like_whole_text():
    encoded, stream = " ".join(SECRET_FORMS).encode(), StreamRedactor(REDACTOR)
    text = "".join(stream.redact_chunk(bytes([byte])) for byte in encoded)
    assert text + stream.redact_chunk(b"", is_final=True) == REDACTOR.redact_text(encoded.decode())


def test_text_that_cannot_start_credential_is_not_held():
    stream = StreamRedactor(REDACTOR)
    assert stream.redact_chunk(b"Working...") == "Working..."
    assert stream.redact_chunk(b"see https://example.com/index\n") == "see https://example.com/index\n"
    assert stream.redact_chunk(f"{PRIVATE_KEY}\nok\n".encode()) == "[redacted]\nok\n"
