"""Shortens the text that a model receives.

The text must already be redacted, because a credential is not recognized once a part of it has been removed.
"""


def join_paragraphs(paragraphs: list[str], max_characters: int | None) -> str:
    """Join `paragraphs` with blank lines. If that exceeds `max_characters`, truncate the longest ones equally.

    A long value or long output therefore cannot displace a denial or a traceback.
    """
    if max_characters is not None:
        paragraphs, remaining_characters = paragraphs.copy(), max_characters - 2 * (len(paragraphs) - 1)
        indexes = sorted(range(len(paragraphs)), key=lambda index: len(paragraphs[index]))
        for done_count, index in enumerate(indexes):
            paragraphs[index] = truncate_text(paragraphs[index], remaining_characters // (len(indexes) - done_count))
            remaining_characters -= len(paragraphs[index])
    return "\n\n".join(paragraphs)


def truncate_text(text: str, max_characters: int) -> str:
    """Replace the middle of a `text` that exceeds `max_characters` with a marker, which counts toward that limit."""
    if len(text) <= max_characters:
        return text
    # The number in the marker has at most as many digits as `len(text)`.
    kept_count = max(max_characters - len(_format_marker(len(text))), 0)
    tail_count = kept_count // 4
    truncated = (
        text[: kept_count - tail_count] + _format_marker(len(text) - kept_count) + text[len(text) - tail_count :]
    )
    return min(text, truncated, key=len)


def _format_marker(omitted_count: int) -> str:
    return f"\n[toolrun truncated {omitted_count:,} characters here]\n"
