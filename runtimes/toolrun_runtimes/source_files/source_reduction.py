"""Shrinks the data literals of a large source file before it is parsed, and limits the tokens that remain.

Python's parser needs about 500 bytes per token, but its tokenizer is a stream. The *shape* of a comma-separated element
is its sequence of tokens, with all constants treated as equal. An element that repeats the shape of an earlier one in
the same brackets references no new name and nests no deeper, so removing it does not change the static analysis:

    POINTS = [Point(1, "a"), ..., Point(2, "b"), Point(3, "c"), origin]  ->  [Point(1, "a"), ..., origin]

Line numbers are preserved. Only the host's analysis sees the result: a worker loads the original file.
"""

import io
import tokenize
from array import array
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from importlib.util import decode_source

from msgspec import Struct, field

MAX_TOKEN_COUNT = 150_000

# Nothing is removed from brackets with fewer tokens than this, so the arguments of a call keep their positions.
_MIN_BRACKET_TOKEN_COUNT = 64
# The tokenizer copies the rest of the line for each level of nested f-strings, and so does the parser.
_MAX_STRING_NESTING_DEPTH = 8
_STRING_DEPTH_CHANGES = {
    tokenize.FSTRING_START: 1,
    tokenize.TSTRING_START: 1,
    tokenize.FSTRING_END: -1,
    tokenize.TSTRING_END: -1,
}
# The analysis reads the constants that follow these tokens in a statement: defaults, decorator arguments, module names.
_VERBATIM_TOKENS = frozenset({"def", "@", "import_module", "__import__"})
_CONSTANT_NAMES = frozenset({"True", "False", "None"})


class _Bracket(Struct):
    """An open bracket, and the element in it that is being read."""

    # The number of tokens that are retained before the bracket, and before the current element.
    start_token_count: int
    element_start_token_count: int
    # The offset of the current element in the text.
    element_start_offset: int
    # The text of each name and operator, `""` for a constant, and the shape of each nested bracket.
    element_shape: list[Hashable] = field(default_factory=list)
    # The distinct shapes of the completed elements, in order.
    shapes: dict[tuple[Hashable, ...], None] = field(default_factory=dict)
    # False after `lambda` or `for`, whose commas do not separate elements.
    is_reducible: bool = True

    def compute_shape(self, closing_bracket: str) -> Hashable:
        """Return the shape of the closed bracket. For JSON-like data, that is only its nesting depth."""
        shapes = (*self.shapes, tuple(self.element_shape))
        parts: list[Hashable] = [part for shape in shapes for part in shape if part not in ("", ":", "-")]
        depths = [part for part in parts if isinstance(part, int)]
        if closing_bracket != ")" and len(depths) == len(parts):
            return max(depths, default=0) + 1
        return (*shapes, closing_bracket)


@lru_cache(maxsize=8)
def reduce_source(source: bytes, is_verbatim_variable: Callable[[str], bool]) -> str:
    """Decode `source`, and remove the elements that repeat a shape.

    Nothing is removed from the value of a variable for whose name `is_verbatim_variable` returns True.

    Raises:
        SyntaxError: `source` cannot be tokenized, or more than `MAX_TOKEN_COUNT` tokens remain.
        ValueError: `source` cannot be decoded.
    """
    try:
        text = decode_source(source)
        removed_spans = _find_repeated_elements(text, is_verbatim_variable)
    except LookupError as error:
        raise ValueError(error) from None
    except tokenize.TokenError as error:
        message, (line_number, _) = error.args
        raise _build_syntax_error(message, line_number) from None
    parts: list[str] = []
    offset = 0
    for start_offset, end_offset in removed_spans:
        parts += (text[offset:start_offset], "\n" * text.count("\n", start_offset, end_offset))
        offset = end_offset
    return "".join([*parts, text[offset:]])


def _find_repeated_elements(text: str, is_verbatim_variable: Callable[[str], bool]) -> list[tuple[int, int]]:
    """Return the (start, end) offsets of each run of elements to remove, with their trailing commas, in order."""
    removed_spans: list[tuple[int, int]] = []
    brackets: list[_Bracket] = []
    token_count, is_verbatim, previous_string = 0, False, ""
    for token, end_offset in _iter_tokens(text):
        string = token.string if token.type in (tokenize.OP, tokenize.NAME) else ""
        token_count += 1
        if token_count > MAX_TOKEN_COUNT:
            raise _build_syntax_error(
                f"the file exceeds the limit of {MAX_TOKEN_COUNT:,} tokens: split it, or move its data to a data file",
                token.start[0],
            )
        if string in ("(", "[", "{"):
            brackets.append(_Bracket(token_count, token_count, end_offset))
        elif brackets and string in (")", "]", "}"):
            bracket = brackets.pop()
            if brackets:
                brackets[-1].element_shape.append(bracket.compute_shape(string))
        elif brackets and string == ",":
            bracket, shape = brackets[-1], tuple(brackets[-1].element_shape)
            is_large = token_count - bracket.start_token_count > _MIN_BRACKET_TOKEN_COUNT
            if is_large and shape in bracket.shapes and bracket.is_reducible and not is_verbatim:
                _add_span(removed_spans, bracket.element_start_offset, end_offset)
                token_count = bracket.element_start_token_count
            bracket.shapes[shape] = None
            bracket.element_shape.clear()
            bracket.element_start_token_count, bracket.element_start_offset = token_count, end_offset
        elif brackets:
            brackets[-1].element_shape.append("" if string in _CONSTANT_NAMES else string)
            brackets[-1].is_reducible &= string not in ("lambda", "for")
        elif token.type == tokenize.NEWLINE:
            is_verbatim = False
        if string in _VERBATIM_TOKENS or (string in ("=", "+=", ":") and is_verbatim_variable(previous_string)):
            is_verbatim = True
        previous_string = string
    return removed_spans


def _add_span(spans: list[tuple[int, int]], start_offset: int, end_offset: int) -> None:
    """Append a span to `spans`, and merge into it those that it contains or directly follows."""
    while spans and spans[-1][1] >= start_offset:
        start_offset = min(start_offset, spans.pop()[0])
    spans.append((start_offset, end_offset))


def _iter_tokens(text: str) -> Iterator[tuple[tokenize.TokenInfo, int]]:
    """Yield each token that the parser would store, and the offset of its end in `text`."""
    # The tokenizer would print a warning for a backslash before a brace in an f-string.
    stream = io.StringIO(text.replace("\\{", " {").replace("\\}", " }"))
    line_offsets = array("I")

    def read_line() -> str:
        line_offsets.append(stream.tell())
        return stream.readline()

    string_depth = 0
    for token in tokenize.generate_tokens(read_line):
        string_depth += _STRING_DEPTH_CHANGES.get(token.type, 0)
        if string_depth > _MAX_STRING_NESTING_DEPTH:
            raise _build_syntax_error(f"more than {_MAX_STRING_NESTING_DEPTH} nested f-strings", token.start[0])
        if token.type not in (tokenize.COMMENT, tokenize.NL):
            yield token, line_offsets[token.end[0] - 1] + token.end[1]


def _build_syntax_error(message: str, line_number: int) -> SyntaxError:
    return SyntaxError(message, (None, line_number, None, None))
