"""`Redactor`: replaces credentials in text and in values with `[redacted]`.

A credential matches in any mix of literal, percent-encoded and backslash-escaped characters, because each URL library
encodes a different set. The host sees some text only after it has been truncated, by the worker, by the capture limit
or by a library. Therefore the start of a credential also matches before a truncation marker, and its end after one.

This prevents accidental disclosure only. A tool that can read a credential can return it in any other encoding.
"""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from os.path import normpath
from typing import Any, override

from msgspec import Struct
from msgspec.structs import replace

from toolrun.permissions.credentials import MIN_CREDENTIAL_LENGTH, UnreadableCredential
from toolrun.results import Denial
from toolrun_runtimes.formatting import REDACTION_PLACEHOLDER, redact_url_passwords

OUTPUT_TRUNCATION_MARKER = "\n[toolrun truncated this output at 1 MiB]\n"
# The second is the worker's marker in a long error message or traceback.
_TRUNCATION_MARKERS = (OUTPUT_TRUNCATION_MARKER, "\n[...]\n")
# `reprlib` and pydantic mark a truncation with an ellipsis. Prose has ellipses too, so a shorter fragment is ignored.
_ELLIPSIS = "..."
_MIN_ELLIPSIS_FRAGMENT_LENGTH = 4
# A fragment pattern for a whole private key would take seconds to compile. If this many characters match, any text
# up to the marker is redacted, within the length of the percent-encoded credential.
_MAX_COMPARED_FRAGMENT_LENGTH = 64
_MAX_ENCODING_FACTOR = 3
# The longest form of one character: four bytes, percent-encoded twice.
_MAX_ESCAPE_LENGTH = 20
# What remains of an escape sequence or a UTF-8 sequence that was truncated.
_PARTIAL_ESCAPE_PATTERN = r"[%\\0-9A-Fa-fnrtux\ufffd]{0,11}"
_STRUCTURAL_KEYWORDS = ("type", "required", "$ref")

_Span = tuple[int, int]


class Redactor(Struct, frozen=True):
    """Redacts `credentials`, and the password of any URL. It can be pickled, and its `repr` hides the credentials."""

    credentials: frozenset[str] = frozenset()

    @override
    def __repr__(self) -> str:
        return f"<Redactor of {len(self.credentials)} credentials>"

    def redact_text(self, text: str) -> str:
        """Redact a message or captured output, which may have been truncated."""
        if not text:
            return text
        text = _replace_credentials(text, self.credentials, sorted(_find_fragment_spans(text, self.credentials)))
        return _redact_truncated_urls(redact_url_passwords(text))

    def redact_value(self, value: Any) -> Any:
        """Return a redacted copy of `value`, which consists of built-in types. `value` is not modified."""
        if isinstance(value, str):
            return redact_url_passwords(_replace_credentials(value, self.credentials) if self.credentials else value)
        if isinstance(value, (list, tuple)):
            return [self.redact_value(member) for member in value]
        if isinstance(value, dict):
            return self._redact_dict(value)
        if isinstance(value, bytes):
            return self._redact_bytes(value)
        # `str` fails for an integer with thousands of digits.
        if self.credentials and type(value) is int and value.bit_length() < 1024 and str(value) in self.credentials:
            return REDACTION_PLACEHOLDER
        return value

    def find_credential_spans(self, text: str) -> list[_Span]:
        """Return the span of each complete credential in `text`."""
        return [match.span() for value in self.credentials for match in _compile_credential(value).finditer(text)]

    def find_incomplete_credential(self, text: str) -> int:
        """Return the index from which the rest of `text` may be the start of a credential, or else its length."""
        index, marked_text = len(text), text + OUTPUT_TRUNCATION_MARKER
        for credential in self.credentials:
            min_index = max(len(text) - _MAX_ESCAPE_LENGTH * (len(credential) + 1), 0)
            # The fragment pattern of a long credential would also match the text after a complete one.
            for match in _compile_credential(credential).finditer(text, min_index):
                min_index = match.end() if match.end() < len(text) else match.start()
            for match in _compile_fragment(credential, 1).finditer(marked_text, min_index):
                index = min(index, match.start()) if match.end() == len(text) else index
            # A fragment pattern needs the whole first character.
            if not credential[0].isascii() or not credential[0].isalnum():
                escape = re.compile(rf"[%\\]{_PARTIAL_ESCAPE_PATTERN}\Z").search(text, min_index)
                index = min(index, escape.start()) if escape else index
        return index

    def redact_schema(self, schema: Any) -> Any:
        """Like `redact_value`, but keep names and types, so that a password such as "password" renames no parameter."""
        if isinstance(schema, list):
            return [self.redact_schema(member) for member in schema]
        if not isinstance(schema, dict):
            return self.redact_value(schema)
        return {
            key: member if key in _STRUCTURAL_KEYWORDS and not isinstance(member, dict) else self.redact_schema(member)
            for key, member in schema.items()
        }

    def redact_denials(self, denials: tuple[Denial, ...]) -> tuple[Denial, ...]:
        """Redact the target and the grant of each denial, in which a hostname is lowercase and a path is normalized."""
        if not denials:
            return denials
        redactor = Redactor(self.credentials.union(map(str.lower, self.credentials), map(normpath, self.credentials)))
        return tuple(
            replace(
                denial,
                target=redactor.redact_text(denial.target),
                grant=redactor.redact_text(denial.grant),
                reason=redactor.redact_text(denial.reason),
                secret_hosts=tuple(map(redactor.redact_text, denial.secret_hosts)),
            )
            for denial in denials
        )

    def _redact_dict(self, mapping: dict[Any, Any]) -> dict[Any, Any]:
        redacted_mapping: dict[Any, Any] = {}
        for index, (key, member) in enumerate(mapping.items()):
            redacted_key = self.redact_value(key)
            # A NaN key is not equal to itself.
            is_changed = redacted_key is not key and redacted_key != key
            # Two keys can have the same redacted form, and neither entry may be lost.
            while is_changed and (redacted_key in redacted_mapping or redacted_key in mapping):
                redacted_key = f"{redacted_key} ({index})"
            redacted_mapping[redacted_key] = self.redact_value(member)
        return redacted_mapping

    def _redact_bytes(self, data: bytes) -> bytes:
        try:
            text: str = self.redact_value(data.decode())
        except UnicodeDecodeError:
            # Binary data, such as an image, can match a short password or the URL pattern by chance.
            credentials = [credential for credential in self.credentials if len(credential) >= MIN_CREDENTIAL_LENGTH]
            if not credentials:
                return data
            text = _replace_credentials(data.decode(errors="surrogateescape"), credentials)
        return text.encode(errors="surrogateescape")


def _replace_credentials(text: str, credentials: Iterable[str], fragment_spans: Sequence[_Span] = ()) -> str:
    """Replace each credential, and each of the sorted `fragment_spans`. Overlapping matches share one placeholder."""
    patterns = [pattern for pattern in map(_compile_credential, credentials) if pattern.search(text)]
    if not patterns and not fragment_spans:
        return text
    # Imported here for start-up time.
    import heapq

    # A value can have millions of matches, so their spans are not stored.
    spans = heapq.merge(fragment_spans, *((match.span() for match in pattern.finditer(text)) for pattern in patterns))
    output, position = io.StringIO(), 0
    for start, end in spans:
        if start >= position:
            output.write(text[position:start] + REDACTION_PLACEHOLDER)
        position = max(position, end)
    return output.getvalue() + text[position:]


def _find_fragment_spans(text: str, credentials: frozenset[str]) -> Iterator[_Span]:
    """Yield the spans of truncated credentials. The end of a credential is found as a start in the reversed `text`."""
    if not credentials or not any(marker in text for marker in (*_TRUNCATION_MARKERS, _ELLIPSIS)):
        return
    reversed_text = text[::-1]
    for credential in credentials:
        if isinstance(credential, UnreadableCredential):
            continue
        for match in _compile_fragment(credential, 1).finditer(text):
            yield match.span()
        for match in _compile_fragment(credential, -1).finditer(reversed_text):
            yield len(text) - match.end(), len(text) - match.start()


def _redact_truncated_urls(text: str) -> str:
    """Redact what may be part of a URL's password, directly before or after a truncation marker."""
    for marker in _TRUNCATION_MARKERS:
        if marker in text:
            pattern = re.escape(marker)
            text = re.sub(rf"(://[^\s/:]*:)[^\s/@]++(?={pattern})", rf"\1{REDACTION_PLACEHOLDER}", text)
            text = re.sub(rf"({pattern})[^\s/]+(?=@)", rf"\1{REDACTION_PLACEHOLDER}", text)
    return text


@lru_cache(maxsize=1024)
def _compile_credential(credential: str) -> re.Pattern[str]:
    pattern = "".join(_build_character_pattern(character, 1) for character in credential)
    if len(credential) < MIN_CREDENTIAL_LENGTH:
        # A short URL password would match inside unrelated words. The lookbehinds accept a preceding escape sequence.
        pattern = rf"(?:(?<![^\W_])|(?<=%[0-9A-Fa-f]{{2}})|(?<=\\[nrt])){pattern}(?![^\W_])"
    return re.compile(pattern)


@lru_cache(maxsize=1024)
def _compile_fragment(credential: str, step: int) -> re.Pattern[str]:
    """Match a prefix of `credential` before a marker. If `step` is -1, match a suffix, in reversed text."""
    markers = "|".join(re.escape(marker[::step]) for marker in _TRUNCATION_MARKERS)
    prefix = credential[::step][:_MAX_COMPARED_FRAGMENT_LENGTH]
    first_character, *characters = (_build_character_pattern(character, step) for character in prefix)
    # Once the match has reached a marker, each remaining character matches the empty string.
    parts = [first_character]
    for length, character in enumerate(characters, 1):
        ellipsis = f"|{re.escape(_ELLIPSIS)}" if length >= _MIN_ELLIPSIS_FRAGMENT_LENGTH else ""
        parts.append(f"(?:{character}|{_PARTIAL_ESCAPE_PATTERN}(?={markers}{ellipsis}))")
    parts.append(f"(?s:.{{0,{_MAX_ENCODING_FACTOR * (len(credential) - len(prefix))}}}?)")
    return re.compile("".join(parts) + f"(?={markers}|{re.escape(_ELLIPSIS)})")


def _build_character_pattern(character: str, step: int) -> str:
    """Return a pattern for each form of `character`. If `step` is -1, the forms are reversed."""
    if character.isascii() and character.isalnum():
        return character
    # Imported here for start-up time.
    import json

    encoded = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass")
    percent_forms = ["".join(f"%{byte:{case}}" for byte in encoded) for case in ("02X", "02x")]
    escaped_forms = [json.dumps(character)[1:-1], ascii(character)[1:-1], repr(encoded)[2:-1], f"\\{character}"]
    forms = {character, encoded.decode(errors="replace"), *percent_forms, *escaped_forms}
    # A URL in a query is encoded twice, and so is a `repr` in JSON.
    forms.update(form.replace("%", "%25") for form in percent_forms)
    forms.update(form.replace("\\", "\\\\") for form in escaped_forms)
    forms.update(("+", "%2B") if character == " " else ())
    return f"(?:{'|'.join(re.escape(form[::step]) for form in sorted(forms, key=len, reverse=True))})"
