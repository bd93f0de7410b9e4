"""The response values of `DeclarationRequest` and `ModelCallRequest`."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class ToolDeclaration(Struct, frozen=True):
    """What a tool declares to its framework about a model's use of it."""

    needs_approval: bool = False
    # Why a model must not be offered the tool, such as "it is disabled". Empty if the tool is available.
    unavailable_reason: str = ""
    # Whether a model's result can differ from the return value, so that a model's call is a `ModelCallRequest`.
    has_model_results: bool = False
    # The fields of the same names in an MCP tool.
    title: str | None = None
    annotations: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None


class ModelResult(Struct, frozen=True):
    """The part of a tool's return value that its framework gives to a model."""

    value: Any
    # The `structuredContent` of an MCP result.
    structured_content: dict[str, Any] | None = None
    # The `content` of an MCP server's result, with binary data as `bytes`.
    content_blocks: list[dict[str, Any]] | None = None
