"""Recognizes Python 3.15 syntax on an older interpreter, whose parser rejects it.

The host rewrites such syntax so that it can scan the file, and a worker detects it to explain a `SyntaxError`.
Rewritten source is only parsed, never executed. Rewriting takes one pass of the tokenizer.
"""

from __future__ import annotations

import io
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import decode_source
from typing import NamedTuple

NEW_SYNTAX_VERSION = (3, 15)

_IGNORED_TOKENS = (tokenize.COMMENT, tokenize.NL)
_STATEMENT_BOUNDARIES = (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)
_PATTERN_PREFIXES = frozenset({"case", "(", "[", "{", ",", "|", ":", "="})


class TokenReplacement(NamedTuple):
    """The replacement of one token by `text`.

    `line_number` starts at 1, and the columns count characters. `feature` names the syntax for error messages.
    """

    line_number: int
    start_column: int
    end_column: int
    text: str
    feature: str


def rewrite_new_syntax(source: bytes) -> tuple[str, list[TokenReplacement]]:
    """Return `source` rewritten in the Python 3.14 grammar, and the replacements that were made.

    Names, imports and line numbers are preserved. If `source` cannot be decoded, the result is `("", [])`.
    """
    try:
        text = decode_source(source)
    except (SyntaxError, ValueError, LookupError):
        return "", []
    replacements: list[TokenReplacement] = []
    # Keep the replacements that precede an invalid token, so that the parser reaches that token and reports it.
    with suppress(tokenize.TokenError, SyntaxError, ValueError):
        for replacement in _find_replacements(text):
            replacements.append(replacement)
    replacements.sort()
    line_offsets = [0]
    for line in text.split("\n"):
        line_offsets.append(line_offsets[-1] + len(line) + 1)
    parts: list[str] = []
    position = 0
    for replacement in replacements:
        line_offset = line_offsets[replacement.line_number - 1]
        parts += (text[position : line_offset + replacement.start_column], replacement.text)
        position = line_offset + replacement.end_column
    return "".join([*parts, text[position:]]), replacements


def _build_replacement(token: tokenize.TokenInfo, text: str, feature: str) -> TokenReplacement:
    return TokenReplacement(token.start[0], token.start[1], token.end[1], text, feature)


def _find_replacements(text: str) -> Iterator[TokenReplacement]:
    # One entry per open bracket: the `*` or `**` token that directly follows it, or None.
    bracket_stack: list[tokenize.TokenInfo | None] = []
    previous_token = second_previous_token = statement_start = tokenize.TokenInfo(
        tokenize.NEWLINE, "", (0, 0), (0, 0), ""
    )
    # The tokenizer would print a warning for a backslash before a brace in an f-string.
    text = text.replace("\\{", " {").replace("\\}", " }")
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type in _IGNORED_TOKENS:
            continue
        if token.type not in (tokenize.OP, tokenize.NAME):
            # The literal part of an f-string may look like an operator or a keyword.
            token = token._replace(string="")
        if previous_token.type in _STATEMENT_BOUNDARIES or (previous_token.string in (";", ":") and not bracket_stack):
            statement_start = token
        is_signed_number = token.type == tokenize.NUMBER and previous_token.string == "+"
        if token.string in ("(", "[", "{"):
            bracket_stack.append(None)
        elif token.string in (")", "]", "}"):
            del bracket_stack[-1:]
        elif previous_token.string in ("(", "[", "{") and (
            token.string == "*" or previous_token.string + token.string == "{**"
        ):
            bracket_stack[-1] = token
        elif token.string == "for" and bracket_stack and (star_token := bracket_stack[-1]):
            bracket_stack[-1] = None
            yield _build_replacement(
                star_token, " " if star_token.string == "*" else "0:", "unpacking in a comprehension"
            )
        elif (
            token.string in ("import", "from") and previous_token is statement_start and previous_token.string == "lazy"
        ):
            yield _build_replacement(previous_token, token.string, "a lazy import")
            yield _build_replacement(token, "", "a lazy import")
        elif (
            statement_start.string == "case" and is_signed_number and second_previous_token.string in _PATTERN_PREFIXES
        ):
            yield _build_replacement(previous_token, " ", "a unary plus in a pattern")
        second_previous_token, previous_token = previous_token, token
