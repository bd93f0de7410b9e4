"""`StreamRedactor`: redacts text that arrives in chunks, so a credential may be split between any two of them."""

import codecs
import re

from toolrun.permissions.redaction import Redactor

# The password of a URL is recognized only by the `@` after it. A longer URL is not held back.
_MAX_URL_LENGTH = 4096
# The end of the text, if it may become the scheme separator, user and password of a plain or percent-encoded URL.
_URL_START_PATTERN = r"(?i)(?:://?[\w.~%!$&()*+,;=:@^#?-]*+|%3A[\w.~+%/-]*+|:|%3?)\Z"


class StreamRedactor:
    """Decodes and redacts one stream. Text that may be the start of a credential is held until that is decided."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_text = ""

    def redact_chunk(self, data: bytes | bytearray, is_final: bool = False) -> str:
        """Append `data` to the stream, and return the text that no later data can turn into a credential."""
        text = self._held_text + self._decoder.decode(data, is_final)
        end = len(text) if is_final else self._find_safe_end(text)
        self._held_text = text[end:]
        return self._redactor.redact_text(text[:end])

    def _find_safe_end(self, text: str) -> int:
        end = self._redactor.find_incomplete_credential(text)
        spans = sorted(self._redactor.find_credential_spans(text), reverse=True)
        # Moving `end` out of a URL can move it into a credential, and the reverse.
        for _ in range(2):
            if match := re.compile(_URL_START_PATTERN).search(text, max(end - _MAX_URL_LENGTH, 0), end):
                end = match.start()
            for span_start, span_end in spans:
                if span_start < end < span_end:
                    end = span_start
        return end
