"""Each model API's format for tool declarations, calls and results, and its restrictions on names and schemas.

To support another API, subclass `ModelFormat` and add an instance to `FORMATS`. This module imports no vendor's SDK.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from math import inf
from typing import Any, override

from msgspec import Struct

from toolrun.adapters.fields import get_field, list_fields
from toolrun.adapters.tool_results import Image, Reply
from toolrun.errors import InvalidArguments
from toolrun.results import ToolSpec

JsonObject = dict[str, Any]

_GEMINI_PARTIAL_CALL_FIELDS = ("partial_args", "partialArgs", "will_continue", "willContinue")
_GEMINI_CALL_FIELDS = frozenset(("id", "name", "args", *_GEMINI_PARTIAL_CALL_FIELDS))

_MAX_NAME_LENGTH = 64
_BRANCH_KEYWORDS = ("allOf", "anyOf", "oneOf")
# OpenAI and Anthropic reject these at the top level of a schema. The worker's argument validation still applies them.
_UNSUPPORTED_TOP_LEVEL_KEYWORDS = (*_BRANCH_KEYWORDS, "not", "enum")
# The values of these keywords are instance data, not schemas.
_DATA_KEYWORDS = ("default", "const", "enum", "examples")
# The values of these keywords map arbitrary names to schemas.
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class ToolCall(Struct, frozen=True):
    """A function call from a model. `id`, `name` and `arguments` are not validated, and may have any type."""

    id: Any
    name: Any
    arguments: Any
    # Why the call must not run, such as "status is 'failed'". None if the call and its response are complete.
    skip_reason: str | None = None
    # The fields of the call that its result message must repeat.
    echoed_fields: JsonObject = {}

    @property
    def qualified_name(self) -> Any:
        """`name`, prefixed with any namespace or toolset. toolrun declares neither, so a prefixed name is not found."""
        group = self.echoed_fields.get("namespace") or self.echoed_fields.get("toolset_name")
        return f"{group}.{self.name}" if group else self.name


CallReplyPairs = list[tuple[ToolCall, Reply]]


class ModelFormat(ABC):
    """The function calling format of one model API."""

    # The regular expression that parameter names must match, or None if the API accepts any name.
    parameter_name_pattern: str | None = None
    max_tools: float = inf

    @abstractmethod
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        """Return the `tools` parameter of a request."""

    @abstractmethod
    def parse_call(self, item: object) -> ToolCall | None:
        """Return the call in a response item, or None if `item` is not a function call in this format."""

    @abstractmethod
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        """Return the messages to append to the conversation."""


class ChatCompletionsFormat(ModelFormat):
    """OpenAI's Chat Completions API."""

    max_tools = 128

    @override
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        return [{"type": "function", "function": _build_declaration(spec, "parameters")} for spec in specs]

    @override
    def parse_call(self, item: object) -> ToolCall | None:
        if (function := get_field(item, "function")) is None:
            return None
        return ToolCall(get_field(item, "id"), get_field(function, "name"), get_field(function, "arguments"))

    @override
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        messages = [{"role": "tool", "tool_call_id": call.id, "content": reply.text} for call, reply in call_replies]
        # A tool message holds only text, and no other message may come between the tool messages.
        image_parts = [
            part
            for call, reply in call_replies
            for number, image in enumerate(reply.images, 1)
            for part in (
                {"type": "text", "text": f"[image {number}] in the result of the tool call {call.id}:"},
                {"type": "image_url", "image_url": {"url": image.data_url}},
            )
        ]
        return [*messages, {"role": "user", "content": image_parts}] if image_parts else messages


class ResponsesFormat(ModelFormat):
    """OpenAI's Responses API."""

    @override
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        # Strict mode would make every optional parameter required.
        return [{"type": "function", **_build_declaration(spec, "parameters"), "strict": False} for spec in specs]

    @override
    def parse_call(self, item: object) -> ToolCall | None:
        if get_field(item, "type") != "function_call" or get_field(item, "call_id") is None:
            return None
        call_id, name, arguments = (get_field(item, field) for field in ("call_id", "name", "arguments"))
        echoed_fields = _get_nonempty_fields(item, "namespace")
        if caller := get_field(item, "caller"):
            echoed_fields["caller"] = _get_nonempty_fields(caller, "type", "caller_id")
        return ToolCall(call_id, name, arguments, echoed_fields=echoed_fields)

    @override
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        return [
            {
                "type": "function_call_output",
                "call_id": call.id,
                "output": _build_content(reply, "input_text", self._build_image),
                **call.echoed_fields,
            }
            for call, reply in call_replies
        ]

    def _build_image(self, image: Image) -> JsonObject:
        return {"type": "input_image", "image_url": image.data_url}


class AnthropicFormat(ModelFormat):
    """Anthropic's Messages API."""

    parameter_name_pattern = "[a-zA-Z0-9_.-]{1,64}"

    @override
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        return [_build_declaration(spec, "input_schema") for spec in specs]

    @override
    def parse_call(self, item: object) -> ToolCall | None:
        if get_field(item, "type") != "tool_use":
            return None
        return ToolCall(
            get_field(item, "id"),
            get_field(item, "name"),
            get_field(item, "input"),
            echoed_fields=_get_nonempty_fields(item, "toolset_name"),
        )

    @override
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": call.id,
                "content": _build_content(reply, "text", self._build_image),
                "is_error": reply.is_error,
                **call.echoed_fields,
            }
            for call, reply in call_replies
        ]
        return [{"role": "user", "content": blocks}]

    def _build_image(self, image: Image) -> JsonObject:
        return {"type": "image", "source": {"type": "base64", "media_type": image.mime_type, "data": image.base64_data}}


class GeminiFormat(ModelFormat):
    """Gemini's `generateContent` API."""

    @override
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        # The `parameters` field supports only a subset of JSON Schema.
        declarations = [_build_declaration(spec, "parameters_json_schema") for spec in specs]
        return [{"function_declarations": declarations}] if specs else []

    @override
    def parse_call(self, item: object) -> ToolCall | None:
        call = get_field(item, "function_call") or get_field(item, "functionCall")
        # A `FunctionCall` outside a part has no discriminator, so only its field names identify it.
        if call is None and list_fields(item).keys() <= _GEMINI_CALL_FIELDS:
            call = item
        if get_field(call, "name") is None or get_field(item, "type") or get_field(item, "role"):
            return None
        skip_reason = (
            "its arguments are still streaming" if _get_nonempty_fields(call, *_GEMINI_PARTIAL_CALL_FIELDS) else None
        )
        return ToolCall(get_field(call, "id"), get_field(call, "name"), get_field(call, "args"), skip_reason)

    @override
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        responses = [
            {"name": call.name, "response": {"error" if reply.is_error else "output": _get_gemini_output(reply)}}
            | ({"id": call.id} if call.id else {})
            | ({"parts": list(map(self._build_image, reply.images))} if reply.images else {})
            for call, reply in call_replies
        ]
        return [{"role": "user", "parts": [{"function_response": response} for response in responses]}]

    def _build_image(self, image: Image) -> JsonObject:
        return {"inline_data": {"mime_type": image.mime_type, "data": image.base64_data}}


class GeminiInteractionsFormat(ModelFormat):
    """Gemini's Interactions API."""

    @override
    def build_tool_declarations(self, specs: list[ToolSpec]) -> list[JsonObject]:
        return [{"type": "function", **_build_declaration(spec, "parameters")} for spec in specs]

    @override
    def parse_call(self, item: object) -> ToolCall | None:
        # OpenAI's Responses API uses the same `type`, and identifies the call by `call_id`.
        if get_field(item, "type") != "function_call" or _get_nonempty_fields(item, "id", "call_id").keys() != {"id"}:
            return None
        return ToolCall(get_field(item, "id"), get_field(item, "name"), get_field(item, "arguments"))

    @override
    def build_result_messages(self, call_replies: CallReplyPairs) -> list[JsonObject]:
        return [
            {
                "type": "function_result",
                "call_id": call.id,
                "name": call.name,
                "result": _build_content(reply, "text", self._build_image),
                "is_error": reply.is_error,
            }
            for call, reply in call_replies
        ]

    def _build_image(self, image: Image) -> JsonObject:
        return {"type": "image", "mime_type": image.mime_type, "data": image.base64_data}


FORMATS: dict[str, ModelFormat] = {
    "openai": ChatCompletionsFormat(),
    "openai-responses": ResponsesFormat(),
    "anthropic": AnthropicFormat(),
    "gemini": GeminiFormat(),
    "gemini-interactions": GeminiInteractionsFormat(),
}


def get_model_format(name: str) -> ModelFormat:
    """Return `FORMATS[name]`, or raise `InvalidArguments`."""
    if name not in FORMATS:
        raise InvalidArguments(f"The format must be one of {', '.join(map(repr, FORMATS))}, not {name!r}.")
    return FORMATS[name]


def sanitize_function_names(requested_names: Iterable[str]) -> list[str]:
    """Return a unique name that the APIs accept for each of `requested_names`.

    If names collide, the first is unchanged and the later ones get the suffixes `_2`, `_3` and so on.
    """
    unique_names: dict[str, None] = {}
    last_suffixes: dict[str, int] = {}
    for requested_name in requested_names:
        name = stem = re.sub("[^a-zA-Z0-9_-]", "_", requested_name)[:_MAX_NAME_LENGTH]
        while name in unique_names:
            suffix = last_suffixes[stem] = last_suffixes.get(stem, 1) + 1
            name = f"{stem[: _MAX_NAME_LENGTH - len(str(suffix)) - 1]}_{suffix}"
        unique_names[name] = None
    return list(unique_names)


def add_missing_array_items(schema: Any) -> Any:
    """Return a copy of `schema` in which every array has `items`. Otherwise OpenAI rejects the entire request."""
    if isinstance(schema, list):
        return [add_missing_array_items(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: add_missing_array_items(subschema) for name, subschema in value.items()}
        else:
            result[keyword] = value if keyword in _DATA_KEYWORDS else add_missing_array_items(value)
    json_type = result.get("type")
    return {"items": {}} | result if "array" in (json_type if isinstance(json_type, list) else [json_type]) else result


def flatten_schema_branches(schema: dict[str, Any]) -> dict[str, Any]:
    """Merge the properties of the top-level `allOf`, `anyOf` and `oneOf` branches of a valid schema into one object."""
    flattened = {keyword: value for keyword, value in schema.items() if keyword not in _UNSUPPORTED_TOP_LEVEL_KEYWORDS}
    for keyword in _BRANCH_KEYWORDS:
        branches = [flatten_schema_branches(branch) for branch in schema.get(keyword, ()) if isinstance(branch, dict)]
        # The distinct schemas of each property, keyed by their JSON.
        distinct_schemas: dict[str, dict[str, Any]] = {}
        for branch in branches:
            for name, subschema in branch.get("properties", {}).items():
                distinct_schemas.setdefault(name, {}).setdefault(json.dumps(subschema, sort_keys=True), subschema)
        if keyword == "allOf" and any("required" in branch for branch in branches):
            required_names = (name for subschema in (flattened, *branches) for name in subschema.get("required", ()))
            flattened["required"] = list(dict.fromkeys(required_names))
        combinator = "allOf" if keyword == "allOf" else "anyOf"
        schemas_by_property = {name: list(by_json.values()) for name, by_json in distinct_schemas.items()}
        merged_properties = {
            name: subschemas[0] if len(subschemas) == 1 else {combinator: subschemas}
            for name, subschemas in schemas_by_property.items()
        }
        flattened["properties"] = merged_properties | flattened.get("properties", {})
    return flattened


def build_parameter_aliases(parameters: Collection[str], pattern: str | None) -> dict[str, str]:
    """Map each name in `parameters` that does not match `pattern` to a unique alias that does."""
    valid_names = {name for name in parameters if not pattern or re.fullmatch(pattern, name)}
    invalid_names = [name for name in parameters if name not in valid_names]
    sanitized_names = sanitize_function_names([*valid_names, *(name or "_" for name in invalid_names)])
    return dict(zip(invalid_names, sanitized_names[len(valid_names) :], strict=True))


def rename_schema_parameters(schema: dict[str, Any], aliases: dict[str, str]) -> dict[str, Any]:
    """Return a copy of `schema` that uses `aliases`. The model sees each original name as the property's `title`."""
    properties = {
        aliases.get(name, name): (
            {"title": name} | subschema if name in aliases and isinstance(subschema, dict) else subschema
        )
        for name, subschema in schema["properties"].items()
    }
    required = {"required": [aliases.get(name, name) for name in schema["required"]]} if "required" in schema else {}
    return schema | {"properties": properties} | required


def _get_nonempty_fields(value: object, *names: str) -> JsonObject:
    return {name: field for name in names if (field := get_field(value, name))}


def _build_declaration(spec: ToolSpec, schema_key: str) -> JsonObject:
    return {"name": spec.name, "description": spec.description or spec.name, schema_key: spec.input_schema}


def _build_content(reply: Reply, text_type: str, build_image: Callable[[Image], JsonObject]) -> str | list[JsonObject]:
    """Return the text of `reply` or, if it has images, a text block and a block for each image."""
    return [{"type": text_type, "text": reply.text}, *map(build_image, reply.images)] if reply.images else reply.text


def _get_gemini_output(reply: Reply) -> Any:
    """Gemini interprets a `$ref` key in a function response as an attachment name, so send such data as a string."""
    return reply.text if '"$ref"' in reply.text else reply.data
