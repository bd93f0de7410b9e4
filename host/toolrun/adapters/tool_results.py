"""Converts the outcome of a call to a `Reply` for a model: the value or the error message, and any denials."""

import re
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from toolrun.adapters.truncation import join_paragraphs
from toolrun.errors import ToolError, ToolrunError
from toolrun.results import Result
from toolrun.supervisor.images import IMAGE_SIGNATURE
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.json_codec import to_json
from toolrun_worker.serialization.normalization import normalize_value

_IMAGE_SIGNATURE = re.compile(IMAGE_SIGNATURE)
# 5 MB in base64.
_MAX_IMAGE_BYTES = 3_750_000
_MAX_IMAGE_COUNT = 20


class Image(msgspec.Struct, frozen=True):
    """An image that was extracted from a tool's return value."""

    mime_type: str
    base64_data: str

    @property
    def data_url(self) -> str:
        """The image as a `data:` URL."""
        return f"data:{self.mime_type};base64,{self.base64_data}"


class Reply(msgspec.Struct, frozen=True):
    """The outcome of a call. Any JSON library can serialize `text` and `data`, for any return value of the tool."""

    text: str
    # The return value, or `text` if that has more information. A reader of `data` therefore cannot miss a denial.
    data: Any
    is_error: bool = False
    images: tuple[Image, ...] = ()


def build_reply_with_images(
    outcome: Result | ToolrunError,
    *,
    include_diagnostics: bool = False,
    max_characters: int | None = None,
    has_image_limits: bool = False,
) -> Reply:
    """Like `build_reply`, but move image bytes at any depth to `Reply.images`, leaving `[image N]` in the value.

    `Reply.images` also gets the images that the call displayed. `has_image_limits` omits each image for which a
    model API could reject the entire request.
    """
    images: list[Image] = []
    seen_images: set[bytes] = set()

    def extract_image(scalar: bytes) -> bytes | str:
        if not (match := _IMAGE_SIGNATURE.match(scalar)):
            return scalar
        seen_images.add(scalar)
        if has_image_limits and len(scalar) > _MAX_IMAGE_BYTES:
            return f"[image omitted: it has {len(scalar):,} bytes, and the limit is {_MAX_IMAGE_BYTES:,}]"
        if has_image_limits and len(images) == _MAX_IMAGE_COUNT:
            return f"[image omitted: the limit is {_MAX_IMAGE_COUNT} images in one result]"
        images.append(Image(f"image/{match.lastgroup}", b64encode(scalar).decode()))
        return f"[image {len(images)}]"

    notes = []
    if isinstance(outcome, Result):
        value = normalize_value(outcome.value, {bytes: extract_image})
        labels = [extract_image(image) for image in outcome.images if image not in seen_images]
        if labels := [label for label in labels if isinstance(label, str)]:
            notes.append(f"displayed: {', '.join(labels)}")
        outcome = msgspec.structs.replace(outcome, value=value)
    reply = build_reply(outcome, include_diagnostics=include_diagnostics, max_characters=max_characters, notes=notes)
    return reply if reply.is_error else msgspec.structs.replace(reply, images=tuple(images))


def build_reply(
    outcome: Result | ToolrunError,
    *,
    include_diagnostics: bool = False,
    max_characters: int | None = None,
    notes: Sequence[str] = (),
) -> Reply:
    """Convert a redacted result or error to a `Reply`, whose text is truncated at `max_characters`.

    `include_diagnostics` appends stdout, stderr and the traceback. These can contain private data other than
    credentials, so set it only for code that the model wrote. `notes` are paragraphs to put after the value.
    """
    diagnostics = _format_diagnostics(outcome) if include_diagnostics else []
    if isinstance(outcome, ToolrunError):
        # The error message already includes the denials.
        return _build_text_reply([f"Error: {outcome}", *diagnostics], max_characters, is_error=True)
    files = f"created or changed files: {to_json(outcome.files).decode()}" if outcome.files else ""
    extra_paragraphs = list(filter(None, ["\n\n".join(map(str, outcome.denied)), *diagnostics, *notes, files]))
    try:
        value_json = to_json(outcome.value)
    except SerializationError as error:
        message = f"Error: the tool ran, but its result cannot be serialized as JSON: {error}"
        return _build_text_reply([message, *extra_paragraphs], max_characters, is_error=True)
    text = outcome.value if isinstance(outcome.value, str) else value_json.decode()
    if not extra_paragraphs and (max_characters is None or len(text) <= max_characters):
        # JSON libraries reject a lone surrogate, and an integer with thousands of digits.
        with suppress(ValueError):
            return Reply(text, msgspec.json.decode(value_json))
    return _build_text_reply([text, *extra_paragraphs], max_characters)


def _format_diagnostics(outcome: Result | ToolrunError) -> list[str]:
    traceback = outcome.traceback if isinstance(outcome, ToolError) else ""
    sections = {"stdout": outcome.stdout, "stderr": outcome.stderr, "traceback": traceback}
    return [f"{name}:\n{text.rstrip()}" for name, text in sections.items() if text.strip()]


def _build_text_reply(paragraphs: list[str], max_characters: int | None, is_error: bool = False) -> Reply:
    paragraphs = [paragraph.encode(errors="backslashreplace").decode() for paragraph in paragraphs]
    text = join_paragraphs(paragraphs, max_characters)
    return Reply(text, text, is_error)
