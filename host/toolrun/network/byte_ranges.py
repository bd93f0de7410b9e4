"""Keeps a tool from reading an echoed secret in pieces with `Range` requests. This module does no I/O.

The proxy requests a margin on both sides of the range, so that it sees the whole of any secret that overlaps the range.
It removes the margins after it has replaced the secret.
"""

import re

from msgspec import Struct

from toolrun.network.rejections import RejectionError

_RANGE_PATTERN = re.compile(rb"bytes=(?:(\d{1,18})-(\d{1,18})?|-(\d{1,18}))", re.IGNORECASE)
_CONTENT_RANGE_PATTERN = re.compile(rb"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})", re.IGNORECASE)
UNSCANNABLE_RANGE_REASON = (
    "The response is a partial one that the proxy cannot scan for secrets. Request one byte range with a Range header."
)


class BodySlice(Struct, frozen=True):
    """The part of a response body that the tool requested, and its `Content-Range`. It is empty if unsatisfiable."""

    offset: int
    length: int
    content_range: bytes


class ByteRange(Struct, frozen=True):
    """The range from `first` to `last`, inclusive. A negative `first` counts from the end, and None means the end."""

    first: int
    last: int | None
    margin: int

    @classmethod
    def from_header(cls, header_value: bytes, margin: int) -> ByteRange | None:
        """Parse a `Range` header. Return None unless it has exactly one valid byte range."""
        if not (match := _RANGE_PATTERN.fullmatch(header_value)):
            return None
        if match[3]:
            return cls(-int(match[3]), None, margin) if int(match[3]) else None
        first, last = int(match[1]), int(match[2]) if match[2] else None
        return cls(first, last, margin) if last is None or first <= last else None

    def format_widened_header(self) -> bytes:
        """Return the `Range` header that includes the margins."""
        if self.first < 0:
            return b"bytes=%d" % (self.first - self.margin)
        last = b"" if self.last is None else b"%d" % (self.last + self.margin)
        return b"bytes=%d-%s" % (max(self.first - self.margin, 0), last)

    def select_slice(self, content_range: bytes) -> BodySlice:
        """Locate this range in a response with `content_range`. Raise `RejectionError` if that lacks the margins."""
        if not (match := _CONTENT_RANGE_PATTERN.fullmatch(content_range)):
            raise RejectionError(502, UNSCANNABLE_RANGE_REASON)
        body_first, body_last, total_length = map(int, match.groups())
        first = self.first if self.first >= 0 else max(total_length + self.first, 0)
        if first >= total_length:
            return BodySlice(0, 0, b"bytes */%d" % total_length)
        last = body_last if body_last == total_length - 1 else body_last - self.margin
        last = last if self.last is None else min(last, self.last)
        if body_first > max(first - self.margin, 0) or last < first:
            raise RejectionError(502, UNSCANNABLE_RANGE_REASON)
        return BodySlice(first - body_first, last - first + 1, b"bytes %d-%d/%d" % (first, last, total_length))
