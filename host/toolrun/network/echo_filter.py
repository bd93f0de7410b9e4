"""Replaces a secret's value with its placeholder where a server echoes it. This module does no I/O."""

import base64
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

# A shorter part of a base64 text would occur by chance.
_MIN_BASE64_LENGTH = 6
_MIN_PREFILTERED_BYTES = 2**14
# The tool can observe which bytes wait for the next chunk. If that depended on the whole of a form, a server that
# returns the tool's own text would let it guess the value byte by byte.
_COMPARED_PREFIX_LENGTH = 3
_DELIMITERS = b'\n "'
_URL_SAFE_CHARACTER_SETS = ("", "/", "!*'()", "!#$&'()*+,/:;=?@[]")


def build_replacements(value: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """Map the literal, URL, JSON and base64 forms of `value` to the same forms of `placeholder`."""
    replacements: dict[bytes, bytes] = {}
    for form, replacement in zip(_iter_text_forms(value), _iter_text_forms(placeholder), strict=True):
        replacements.setdefault(form, replacement)
    for form, replacement in zip(_iter_base64_forms(value), _iter_base64_forms(placeholder), strict=True):
        if len(form) >= _MIN_BASE64_LENGTH:
            replacements.setdefault(form, replacement)
    return replacements


def _iter_text_forms(value: bytes) -> Iterator[bytes]:
    yield value
    for url_form in (quote_plus(value), *(quote(value, safe) for safe in _URL_SAFE_CHARACTER_SETS)):
        yield url_form.encode()
        yield url_form.replace("~", "%7E").encode()
        yield re.sub("%..", lambda match: match[0].lower(), url_form).encode()
    # Many servers decode a header as Latin-1.
    for encoding in ("utf-8", "latin-1"):
        json_form = json.dumps(value.decode(encoding, "replace"))[1:-1].encode()
        yield json_form
        yield json_form.replace(b"/", b"\\/")


def _iter_base64_forms(value: bytes) -> Iterator[bytes]:
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(value)
        # Inside a longer text, `value` has one of three alignments. These are the characters that it alone determines.
        for offset in range(3):
            yield encode(bytes(offset) + value)[(offset * 8 + 5) // 6 : (offset + len(value)) * 8 // 6]


class EchoFilter:
    """Replaces each key of `replacements` with its value. The leftmost match wins, and then the longest."""

    def __init__(self, replacements: dict[bytes, bytes]) -> None:
        self._replacements = replacements
        # Every form contains one of these, so data without them needs no further search.
        self._minimal_forms = [
            form
            for form in replacements
            if not any(substring in form for substring in replacements if substring != form)
        ]
        self.max_form_length = max(map(len, replacements))
        self.preserves_length = all(len(form) == len(replacement) for form, replacement in replacements.items())

    def add_replacements(self, replacements: dict[bytes, bytes]) -> EchoFilter:
        """Return a filter that also applies `replacements`."""
        return EchoFilter(replacements | self._replacements)

    def fit_replacements(self) -> EchoFilter:
        """Return a filter whose replacements are truncated or padded to the length of what they replace."""
        return EchoFilter({form: new[: len(form)].ljust(len(form), b"_") for form, new in self._replacements.items()})

    def has_echo(self, data: bytes) -> bool:
        """Return whether `data` contains any form."""
        if len(data) < _MIN_PREFILTERED_BYTES:
            return any(map(data.__contains__, self._minimal_forms))
        # A search in a run of one byte can be ten times slower than usual. Two searches for a byte rule that case out.
        return any(min(form) in data and max(form) in data and form in data for form in self._minimal_forms)

    def replace_echoes(self, data: bytes) -> bytes:
        """Return the complete text `data` with all forms replaced."""
        return self.split_stream(data, is_final=True)[0]

    def split_stream(self, data: bytes, is_final: bool) -> tuple[bytes, bytes]:
        """Return the filtered bytes that can be sent, and the suffix that must precede the next bytes of the stream.

        The suffix starts like a form and has no line break, so a complete event is never delayed.
        """
        suffix_start = len(data) if is_final else self._find_partial_form(data, 0)
        if not self.has_echo(data):
            return data[:suffix_start], data[suffix_start:]
        parts: list[bytes] = []
        offset = 0
        matches = [(index, -len(form), form) for form in self._replacements if (index := data.find(form)) >= 0]
        while matches and (match := min(matches))[0] < suffix_start:
            start, _, form = match
            parts += (data[offset:start], self._replacements[form])
            offset = start + len(form)
            if offset > suffix_start:
                suffix_start = self._find_partial_form(data, offset)
            matches = [
                (next_index, rank, form)
                for index, rank, form in matches
                if (next_index := index if index >= offset else data.find(form, offset)) >= 0
            ]
        return b"".join([*parts, data[offset:suffix_start]]), data[suffix_start:]

    def _find_partial_form(self, data: bytes, min_index: int) -> int:
        """Return the first index from which the rest of `data` could be a proper prefix of a form, or `len(data)`."""
        first_index = len(data)
        for form in self._replacements:
            index = max(min_index, len(data) - len(form) + 1)
            while (index := data.find(form[0], index, first_index)) >= 0:
                if form.startswith(data[index : index + _COMPARED_PREFIX_LENGTH]) and not any(
                    delimiter not in form and data.find(delimiter, index) >= 0 for delimiter in _DELIMITERS
                ):
                    first_index = index
                index += 1
        return first_index
