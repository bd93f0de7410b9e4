"""Decodes a compressed response body so that it can be scanned, and encodes it again. This module does no I/O."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from toolrun.network.rejections import RejectionError

_MAX_OUTPUT_BYTES = 2**17
# The limit of RFC 9659: 8 MiB.
_MAX_ZSTD_WINDOW_LOG = 23
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS

# IANA's HTTP content codings, except `identity`.
_REGISTERED_CODINGS = frozenset(
    b"aes128gcm br compress dcb dcz deflate exi gzip pack200-gzip x-compress x-gzip zstd".split()
)
SUPPORTED_CODINGS = {b"gzip", b"x-gzip", b"deflate"}
_DECODING_ERRORS: tuple[type[Exception], ...] = (zlib.error,)
# The module is optional in a build of Python.
with suppress(ImportError):
    from compression import zstd

    SUPPORTED_CODINGS.add(b"zstd")
    _DECODING_ERRORS += (zstd.ZstdError,)


def restrict_accept_encoding(header_value: bytes) -> bytes:
    """Return the value of an `Accept-Encoding` header without the codings that `Transcoder` does not support."""
    items = [item.strip() for item in header_value.split(b",")]
    supported_items = [item for item in items if item.partition(b";")[0].strip().lower() in SUPPORTED_CODINGS]
    return b", ".join(supported_items) or b"identity"


def parse_content_encoding(header_value: bytes) -> bytes:
    """Return the codings of a `Content-Encoding` header that transform the body, joined by commas.

    Clients ignore any other label, such as `identity`, or the `utf-8` and `aws-chunked` of some object stores.
    """
    labels = (label.strip() for label in header_value.lower().split(b","))
    return b",".join([label for label in labels if label in _REGISTERED_CODINGS])


class Transcoder:
    """The decoder and the encoder of one body. Raises `RejectionError` if `coding` is not in `SUPPORTED_CODINGS`."""

    def __init__(self, coding: bytes) -> None:
        if coding not in SUPPORTED_CODINGS:
            raise RejectionError(
                502,
                "The response has a Content-Encoding other than gzip, deflate or zstd, "
                "so the proxy cannot scan it for secrets.",
            )
        self._coding = coding
        self._decoder: Any = None
        self._encoder: Any = None
        self._pending_input = b""

    def decode_chunk(self, data: bytes) -> Iterator[bytes]:
        """Yield the decoded bytes in pieces of bounded size, however high the compression ratio is."""
        data, self._pending_input = self._pending_input + data, b""
        has_output = False
        while data or has_output:
            # A body can consist of several gzip members or zstd frames.
            if self._decoder is None or self._decoder.eof:
                if len(data) < 2:
                    self._pending_input = data
                    return
                self._start_member(data)
            try:
                output = self._decoder.decompress(data, _MAX_OUTPUT_BYTES)
            except _DECODING_ERRORS:
                raise RejectionError(502, "The body of the response does not match its Content-Encoding.") from None
            data = self._decoder.unused_data if self._decoder.eof else getattr(self._decoder, "unconsumed_tail", b"")
            has_output = bool(output)
            yield output

    def _start_member(self, data: bytes) -> None:
        if self._coding == b"zstd":
            self._decoder = zstd.ZstdDecompressor(
                options={zstd.DecompressionParameter.window_log_max: _MAX_ZSTD_WINDOW_LOG}
            )
            self._encoder = self._encoder or zstd.ZstdCompressor(level=-100)
            return
        window_bits = _GZIP_WINDOW_BITS
        if self._coding == b"deflate":
            # Some servers omit the zlib header, whose two bytes are a multiple of 31.
            has_header = data[0] & 0x0F == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0
            window_bits = zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
        self._decoder = zlib.decompressobj(window_bits)
        # The output crosses only a loopback connection, so it is framed but not compressed.
        self._encoder = self._encoder or zlib.compressobj(0, wbits=window_bits)

    def encode_chunk(self, data: bytes) -> bytes:
        """Return `data` in the body's coding, flushed so that the client can decode all of it."""
        if not data:
            return b""
        flush_mode = zstd.ZstdCompressor.FLUSH_BLOCK if self._coding == b"zstd" else zlib.Z_SYNC_FLUSH
        return bytes(self._encoder.compress(data) + self._encoder.flush(flush_mode))

    def finish_body(self) -> bytes:
        """Return the last bytes of the encoded body. Raise `RejectionError` if the server's body was incomplete."""
        if self._pending_input or (self._decoder and not self._decoder.eof):
            raise RejectionError(502, "The compressed body of the response is truncated.")
        return self._encoder.flush() if self._encoder else b""
