"""Validates the path of an HTTP request and matches it against the path pattern of a rule. This module does no I/O.

Servers differ in how often they decode a path and in what they treat as a delimiter. A path is therefore compared in
its encoded form, and it is rejected if any decoding could move it to another directory.
"""

import re
import unicodedata
from urllib.parse import unquote

ANY_PATH = "/*"
_MAX_DECODING_PASSES = 3
_PATH_PATTERN = re.compile(r"/(?:[^\x00- \x7f-\U0010ffff%?#\\]|%[0-9A-Fa-f]{2})*")
_ESCAPE_PATTERN = re.compile(r"%[0-9A-Fa-f]{2}")
# Some servers strip parameters (`..;x`) or trailing spaces and dots from a segment before they resolve it.
_DOT_SEGMENT_PATTERN = re.compile(r"/ *\.[. ]*(?:[/;?#]|\Z)")
_FORBIDDEN_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f\\]")
_DELIMITERS = "/;?#"


def normalize_path(path: str) -> str:
    """Return `path` with uppercase percent-escapes. Raise `ValueError` if servers may disagree on its meaning."""
    if not _PATH_PATTERN.fullmatch(path):
        raise ValueError("has a malformed percent-escape, or a character that must be percent-encoded")
    if "//" in path:
        raise ValueError("has an empty segment")
    decoded_path = _decode_fully(path)
    if _FORBIDDEN_CHARACTER_PATTERN.search(decoded_path):
        raise ValueError("has an encoded backslash or control character")
    if _DOT_SEGMENT_PATTERN.search(decoded_path):
        raise ValueError("has a dot segment")
    return _ESCAPE_PATTERN.sub(lambda match: match[0].upper(), path)


def parse_path_pattern(pattern: str) -> str:
    """Return the normalized path pattern of a rule. Raise `ValueError` if it is malformed."""
    if "?" in pattern:
        raise ValueError("has a query, which rules do not compare")
    if any(segment.count("*") > 1 for segment in pattern.split("/")):
        raise ValueError("has more than one `*` in a segment")
    return normalize_path(pattern)


def escape_wildcards(path: str) -> str:
    """Return the pattern that matches only the normalized `path`."""
    return path.replace("*", "%2A")


def matches_path(pattern: str, path: str) -> bool:
    """Return whether the normalized `path` matches `pattern`.

    A `*` matches within one segment, and at the end of `pattern` it also matches any further segments. It does not
    match `;` or an encoded delimiter such as `%2F`, except in `ANY_PATH`.
    """
    if pattern == ANY_PATH:
        return True
    pattern_segments = pattern.split("/")
    segments = escape_wildcards(path).split("/", len(pattern_segments) - 1 if pattern.endswith("*") else -1)
    if len(segments) != len(pattern_segments):
        return False
    return all(map(_matches_segment, pattern_segments, segments, strict=True))


def _matches_segment(pattern: str, segment: str) -> bool:
    prefix, wildcard, suffix = pattern.partition("*")
    if not wildcard:
        return segment == pattern
    if len(segment) < len(prefix) + len(suffix) or not (segment.startswith(prefix) and segment.endswith(suffix)):
        return False
    try:
        matched_text = _decode_fully(segment[len(prefix) : len(segment) - len(suffix)].replace("/", "-"))
    except ValueError:
        return False
    return not any(delimiter in matched_text for delimiter in _DELIMITERS)


def _decode_fully(text: str) -> str:
    """Apply percent-decoding and Unicode normalization until `text` no longer changes."""
    for _ in range(_MAX_DECODING_PASSES):
        try:
            decoded_text = unicodedata.normalize("NFKC", unquote(text, errors="strict"))
        except UnicodeDecodeError:
            raise ValueError("is not valid UTF-8 when decoded") from None
        if re.search(r"%u[0-9A-Fa-f]{4}", decoded_text):
            break
        if decoded_text == text:
            return text
        text = decoded_text
    raise ValueError("has nested percent-escapes")
