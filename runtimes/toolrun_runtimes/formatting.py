"""Text decoding, escaping of untrusted text for display, and the `toolrun` logger.

Each log function passes its message through `sanitize_message`. Function-level imports reduce the start-up time.
"""

import re
import sys
from functools import cache

# Control characters other than tab and newline, bidirectional formatting characters, and lone surrogates.
UNSAFE_CHARACTER_PATTERN = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
REDACTION_PLACEHOLDER = "[redacted]"
# Group 1 precedes the password. Path normalization reduces `//` to `/`. The lookaheads exclude a port number
# that an email address follows, and the tag of a container image.
_URL_PASSWORD_PATTERN = r"(://?[\w.~%+@-]*+:)(?!\d+[,;?#])[\w.~%!$&()*+,;=:@^#?-]+(?=@(?!sha256:))"
_ENCODED_URL_PASSWORD_PATTERN = r"(?i)(%3A(?:%2F%2F|//)(?:[\w.~+-]|%25|%40)*+%3A)(?:[\w.~+-]|%(?!2F))+(?=%40)"
_MAX_BUILD_OUTPUT_LINES = 30
_MAX_BUILD_LINE_LENGTH = 1000


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode `data` as UTF-8, with or without a BOM, or as the UTF-16 that PowerShell's `>` operator writes."""
    from json import detect_encoding

    return data.decode(detect_encoding(data), errors)


def escape_control_characters(text: str) -> str:
    """Replace each character of `text` that could control a terminal with an escape sequence, such as `\\x1b`."""
    if text.isprintable():
        return text
    return re.sub(UNSAFE_CHARACTER_PATTERN, lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def redact_url_passwords(text: str) -> str:
    """Replace the password of each URL in `text`, including a percent-encoded URL, with `REDACTION_PLACEHOLDER`."""
    if "@" in text:
        text = re.sub(_URL_PASSWORD_PATTERN, rf"\1{REDACTION_PLACEHOLDER}", text)
    if "%40" in text:
        text = re.sub(_ENCODED_URL_PASSWORD_PATTERN, rf"\1{REDACTION_PLACEHOLDER}", text)
    return text


def sanitize_message(message: str) -> str:
    """Redact the URL passwords in an error message or a log message, and escape its control characters."""
    return escape_control_characters(redact_url_passwords(message))


def quote_shell_argument(text: str) -> str:
    """Quote `text` as one shell argument. If it has unprintable characters, return its `ascii()` form instead."""
    import shlex

    return shlex.quote(text) if text.isprintable() else ascii(text)


def sanitize_build_output(text: str) -> str:
    """Return the last lines of the output of uv or a build, with unprintable characters replaced by spaces.

    Each remote URL is reduced to its scheme and host, because any other component may contain credentials.
    """
    lines = [_truncate_build_line(line) for line in text.strip().splitlines()[-_MAX_BUILD_OUTPUT_LINES:]]
    text = "\n".join("".join(char if char.isprintable() else " " for char in line) for line in lines)
    return re.sub(r"(?<!file)://(?:\S*@(?=[^\s/@]*/)|[^\s/]*@)?([^\s/?`'\")]*)[^\s`'\")]*", r"://\1/...", text)


def _truncate_build_line(line: str) -> str:
    """A truncated URL is removed, because without the `@` its password would be taken for the host."""
    if len(line) <= _MAX_BUILD_LINE_LENGTH:
        return line
    return re.sub(r"://\S*$", "://", line[:_MAX_BUILD_LINE_LENGTH])


def format_size(size_bytes: float) -> str:
    """Format `size_bytes` with a binary unit, such as `1.5 MiB`."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:,.1f} TiB"


def log_exception(message: str) -> None:
    """Log `message` at the ERROR level, with the traceback of the current exception."""
    import logging

    logging.getLogger("toolrun").exception("%s", sanitize_message(message))


def log_warning(message: str) -> None:
    """Log `message` at the WARNING level."""
    import logging

    logging.getLogger("toolrun").warning("%s", sanitize_message(message))


@cache
def log_warning_once(message: str) -> None:
    """Like `log_warning`, unless this process has already passed the same `message` to this function."""
    log_warning(message)


def log_info(message: str) -> None:
    """Log `message` at the INFO level. If `logging` is not imported, no handler can exist, so do nothing."""
    if "logging" in sys.modules:
        # Unlike a lookup in `sys.modules`, this waits for another thread that is still importing the module.
        import logging

        logging.getLogger("toolrun").info("%s", sanitize_message(message))
