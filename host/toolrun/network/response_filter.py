"""Removes secrets from one HTTP response, as it streams. This module does no I/O."""

from collections.abc import Iterable, Iterator

import h11

from toolrun.network.byte_ranges import UNSCANNABLE_RANGE_REASON, BodySlice, ByteRange
from toolrun.network.content_codings import Transcoder, parse_content_encoding, restrict_accept_encoding
from toolrun.network.echo_filter import EchoFilter
from toolrun.network.rejections import RejectionError

HeaderList = list[tuple[bytes, bytes]]


def remove_headers(headers: HeaderList, *names: bytes) -> HeaderList:
    """Return `headers` without those that have one of the lowercase `names`."""
    return [header for header in headers if header[0].lower() not in names]


def get_header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    """Return the values of all headers with the lowercase `name`, joined by commas."""
    return b",".join([value for header_name, value in headers if header_name.lower() == name])


class ResponseFilter:
    """Filters the response to a request with `method`. Without an `echo_filter`, the content is unchanged."""

    def __init__(self, method: bytes, echo_filter: EchoFilter | None) -> None:
        self._method = method
        self._echo_filter = echo_filter
        self._byte_range: ByteRange | None = None
        self._body_slice: BodySlice | None = None
        self._transcoder: Transcoder | None = None
        self._held_suffix = b""
        self._body_offset = 0

    @property
    def allows_trailers(self) -> bool:
        """Whether a chunked response is still chunked after `filter_head`."""
        return self._body_slice is None

    def prepare_request(self, headers: HeaderList) -> HeaderList:
        """Return the request's `headers`, changed so that they ask for a response that can be scanned."""
        if not self._echo_filter:
            return headers
        # Without this header, a server may choose any coding.
        accept_encoding = restrict_accept_encoding(get_header(headers, b"accept-encoding"))
        if (range_header := get_header(headers, b"range")).lower().startswith(b"bytes"):
            # HTTP allows a complete response to any range request, so an unsupported range is dropped.
            headers = remove_headers(headers, b"range")
            if self._method == b"GET":
                self._byte_range = ByteRange.from_header(range_header, self._echo_filter.max_form_length)
            if self._byte_range:
                headers.append((b"Range", self._byte_range.format_widened_header()))
                accept_encoding = b"identity"
        return [*remove_headers(headers, b"accept-encoding"), (b"Accept-Encoding", accept_encoding)]

    def filter_interim_head(self, response: h11.InformationalResponse) -> h11.InformationalResponse:
        """Return the 1xx response to send to the tool."""
        headers, reason = self.filter_headers(response.headers.raw_items()), self._filter_text(response.reason)
        return h11.InformationalResponse(status_code=response.status_code, headers=headers, reason=reason)

    def filter_head(self, response: h11.Response) -> h11.Response:
        """Return the head to send to the tool. Raise `RejectionError` if the body cannot be scanned."""
        status_code, reason, headers = response.status_code, response.reason, response.headers.raw_items()
        has_body = self._method != b"HEAD" and status_code not in (204, 304)
        is_chunked, content_length = get_header(headers, b"transfer-encoding"), get_header(headers, b"content-length")
        if is_chunked:
            headers = remove_headers(headers, b"content-length")
        if response.http_version < b"1.1" or (has_body and not is_chunked and not content_length):
            headers = [*remove_headers(headers, b"connection"), (b"Connection", b"close")]
        if self._echo_filter and has_body and (is_chunked or content_length != b"0"):
            if coding := parse_content_encoding(get_header(headers, b"content-encoding")):
                self._transcoder = Transcoder(coding)
            if status_code == 206 and (body_slice := self._select_slice(headers)):
                self._body_slice, self._echo_filter = body_slice, self._echo_filter.fit_replacements()
                headers = remove_headers(headers, b"content-length", b"transfer-encoding", b"content-range")
                headers.append((b"Content-Range", body_slice.content_range))
                headers.append((b"Content-Length", b"%d" % body_slice.length))
                if not body_slice.length:
                    status_code, reason = 416, b"Range Not Satisfiable"
            elif self._transcoder or not self._echo_filter.preserves_length:
                # h11 then sends the body in chunks.
                headers = remove_headers(headers, b"content-length")
        headers, reason = self.filter_headers(headers), self._filter_text(reason)
        # A new event would validate every header again.
        if reason == response.reason and headers == response.headers.raw_items() and response.http_version == b"1.1":
            return response
        return h11.Response(status_code=status_code, headers=headers, reason=reason)

    def _select_slice(self, headers: HeaderList) -> BodySlice | None:
        """Return None for a range of other units than bytes, which some APIs use for pagination."""
        content_range = get_header(headers, b"content-range")
        if content_range and not content_range.lower().startswith(b"bytes"):
            return None
        if not self._byte_range or self._transcoder:
            raise RejectionError(502, UNSCANNABLE_RANGE_REASON)
        return self._byte_range.select_slice(content_range)

    def filter_headers(self, headers: HeaderList) -> HeaderList:
        """Return the headers or trailers with echoes replaced."""
        if not self._echo_filter or not self._echo_filter.has_echo(b"\n".join(map(b"\n".join, headers))):
            return headers
        return [(self._filter_text(name), self._filter_text(value)) for name, value in headers]

    def _filter_text(self, text: bytes) -> bytes:
        return self._echo_filter.replace_echoes(text) if self._echo_filter else text

    def filter_body(self, data: bytes, is_final: bool) -> Iterator[bytes]:
        """Yield what the tool receives for the next `data` of the body, in pieces of bounded size."""
        if not self._transcoder:
            yield self._filter_content(data, is_final)
            return
        for content in self._transcoder.decode_chunk(data):
            yield self._transcoder.encode_chunk(self._filter_content(content, is_final=False))
        if is_final:
            yield (
                self._transcoder.encode_chunk(self._filter_content(b"", is_final=True)) + self._transcoder.finish_body()
            )

    def _filter_content(self, content: bytes, is_final: bool) -> bytes:
        if self._echo_filter:
            content, self._held_suffix = self._echo_filter.split_stream(self._held_suffix + content, is_final)
        if not self._body_slice:
            return content
        start = self._body_slice.offset - self._body_offset
        self._body_offset += len(content)
        return content[max(start, 0) : max(start + self._body_slice.length, 0)]
