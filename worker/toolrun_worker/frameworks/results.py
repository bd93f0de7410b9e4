"""Converts the result types of frameworks to what a model receives: text, media as `bytes`, or plain data."""

from __future__ import annotations

from binascii import a2b_base64
from typing import Any

from toolrun_worker.errors import ErrorResult
from toolrun_worker.frameworks import find_class_adapter
from toolrun_worker.frameworks.adapter import ResultParts
from toolrun_worker.protocol.declarations import ModelResult


def check_result(result: Any, tool: Any) -> ResultParts | None:
    """Return the parts of a framework's result type, or None for any other `result` of `tool`.

    Raises:
        ErrorResult: The result reports a failure.
    """
    parts = None
    for candidate in filter(None, (find_class_adapter(type(result)), find_class_adapter(type(tool)))):
        parts = parts or candidate.split_result(result, tool)
    if parts and parts.is_error:
        content = _convert_content(parts.content)
        blocks = content if isinstance(content, list) else [content]
        raise ErrorResult("\n".join(str(block) for block in blocks if not isinstance(block, bytes)))
    return parts


def build_model_result(result: Any, parts: ResultParts | None) -> ModelResult:
    """Return the part of `result` that is for a model. `parts` is what `check_result` returned for it."""
    if parts:
        content = _convert_content(parts.content)
        has_content = content != [] or parts.structured_content is None
        return ModelResult(content if has_content else parts.structured_content, parts.structured_content)
    if isinstance(result, (list, tuple)):
        return ModelResult([_convert_block(item) if find_class_adapter(type(item)) else item for item in result])
    return ModelResult(_convert_block(result) if find_class_adapter(type(result)) else result)


def _convert_content(content: Any) -> Any:
    """Convert a list of content blocks. A single block becomes its own value."""
    if not isinstance(content, list):
        return _convert_block(content) if find_class_adapter(type(content)) else content
    blocks = [_convert_block(block) for block in content]
    return blocks[0] if len(blocks) == 1 else blocks


def _convert_block(block: Any) -> Any:
    """Return the text or the image bytes in a content block. Any other block is returned unchanged."""

    def get_field(name: str) -> Any:
        return block.get(name) if isinstance(block, dict) else getattr(block, name, None)

    block_type = get_field("type") or get_field("block_type")
    if block_type == "text" and isinstance(get_field("text"), str):
        return get_field("text")
    if block_type == "image" and isinstance(encoded_data := get_field("data") or get_field("base64"), str):
        return a2b_base64(encoded_data)
    is_image = "Image" in type(block).__name__ or str(get_field("media_type")).startswith("image/")
    for name in ("data", "content") if is_image else ():
        if isinstance(get_field(name), bytes):
            return get_field(name)
    url = get_field("image_url") or get_field("uri")
    url = url.get("url") if isinstance(url, dict) else url
    if isinstance(url, str) and url.startswith("data:image/") and ";base64," in url:
        return a2b_base64(url.partition(";base64,")[2])
    return block
