"""Finds the tool calls that a model's response asks the client to run.

The input is a tree of containers (lists, responses, choices, messages) whose leaves are items. Each item is a
function call in one of `FORMATS`, a result, a call of a tool that `schemas` cannot declare, or other content. Any other
tool call is unsupported, and raises `InvalidArguments` unless a later item is its result.
"""

import re
from collections.abc import AsyncIterable, Awaitable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from toolrun.adapters.fields import get_field, list_fields
from toolrun.adapters.model_formats import FORMATS, ToolCall
from toolrun.adapters.stop_reasons import get_call_reason, get_skip_reason
from toolrun.errors import InvalidArguments

_MAX_DEPTH = 32
# Choices and candidates are alternatives, so only the first is used.
_ALTERNATIVES_FIELDS = ("choices", "candidates")
_ITEMS_FIELDS = ("tool_calls", "steps", "output", "parts", "content")
# An object with none of these attributes is not a model's output: it may be a stream or an HTTP response.
_IDENTIFYING_FIELDS = (
    *_ALTERNATIVES_FIELDS,
    *("tool_calls", "steps", "output", "parts", "stop_reason", "message"),
    *("type", "role", "name", "function", "function_call", "model_fields_set"),
)

_CALL_TYPE = re.compile("[_-]call|tool_use|approval_request")
_CALL_FIELDS = ("function_call", "functionCall", "function_calls", "functionCalls", "tool_calls", "toolUse")
_ARGUMENTS_FIELDS = ("arguments", "args", "input")
_RESULT_TYPE_SUFFIXES = ("_output", "_result", "_approval_response")
_RESULT_ID_FIELDS = ("call_id", "tool_call_id", "tool_use_id", "approval_request_id", "id")
# These hold the request or application data, which may resemble a tool call.
_OPAQUE_FIELDS = frozenset(
    (
        *_ARGUMENTS_FIELDS,
        *("automatic_function_calling_history", "metadata", "parsed", "parsed_output"),
        *("response_format", "tool_choice", "tool_response", "toolResponse", "tools"),
    )
)
_SERVER_CALL_TYPES = frozenset(
    (
        # OpenAI
        *("clock_call", "code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call"),
        *("multi_agent_call", "tool_search_call", "web_search_call"),
        # Anthropic
        *("mcp_tool_use", "server_tool_use"),
        # Gemini
        *("code_execution_call", "google_maps_call", "google_search_call", "mcp_server_tool_call"),
        *("processing_call", "retrieval_call", "url_context_call"),
    )
)
# The caller added these tools to the request, in addition to toolrun's, and handles their calls itself.
_CALLER_CALL_TYPES = frozenset(
    (
        *("apply_patch_call", "computer_call", "custom", "custom_tool_call", "local_shell_call"),
        *("mcp_approval_request", "shell_call", "video_metadata_call", "video_read_call"),
    )
)


class _PendingCall(Struct, frozen=True):
    # The value that matches a result to this call: its ID or, for a Gemini call without one, its name.
    key: object
    # None for an unsupported call.
    call: ToolCall | None
    # A key of `FORMATS`, or the description of an unsupported call.
    format_name: str


def find_pending_calls(response: object) -> dict[str, list[ToolCall]]:
    """Return, by format name, the calls without a result in a response, a message, an item or a list of these.

    A call from a failed, cancelled, truncated or unfinished response has a `skip_reason`.

    Raises:
        InvalidArguments: `response` is not a model's output, or has an unsupported tool call.
    """
    collector = _CallCollector()
    collector.visit_input(response)
    calls_by_format: dict[str, list[ToolCall]] = {}
    for pending in collector.pending_calls:
        if pending.call is None:
            raise InvalidArguments(
                f"Unsupported tool call in {pending.format_name}, so no call was run. Only function calls in "
                f"the formats {', '.join(FORMATS)} are supported. For a stream, pass its final response. "
                "For an unknown type of tool, handle its calls yourself and pass the remaining items."
            )
        calls_by_format.setdefault(pending.format_name, []).append(pending.call)
    return calls_by_format


class _CallCollector:
    """Traverses a response in order, and keeps the calls that no later item is a result for."""

    def __init__(self) -> None:
        self.pending_calls: list[_PendingCall] = []
        self._call_count = 0

    def visit_input(self, value: object, skip_reason: str | None = None) -> None:
        """Visit the argument of `find_pending_calls`. Raise `InvalidArguments` if it is not a model's output."""
        if isinstance(value, list | tuple):
            skip_reason = skip_reason or _get_sibling_skip_reason(value)
            for element in value:
                self.visit_input(element, skip_reason)
        elif value is None or isinstance(value, Mapping) or _is_model_object(value):
            self._visit_node(value, skip_reason, _MAX_DEPTH)
        else:
            raise InvalidArguments(
                f"Expected a model's response or its tool calls, not {type(value).__name__}. "
                "Await a coroutine, parse JSON, or read a stream's final response first."
            )

    def _visit_node(self, value: object, skip_reason: str | None, remaining_depth: int) -> None:
        if not remaining_depth:
            raise InvalidArguments(f"The response is nested more than {_MAX_DEPTH} levels deep. Pass its tool calls.")
        skip_reason = skip_reason or get_skip_reason(value)
        # google-genai wraps a step that it cannot parse.
        if get_field(value, "is_unknown") is True:
            self._visit_node(get_field(value, "raw"), skip_reason, remaining_depth - 1)
        elif (result_key := _get_result_key(value)) is not None:
            self._remove_completed_call(result_key)
        elif not _is_other_tool_call(value):
            call_count = self._call_count
            children = _list_children(value)
            for child in children or ():
                self._visit_node(child, skip_reason, remaining_depth - 1)
            # A message may have a deprecated `function_call` next to a list of content.
            if children is None or (call_count == self._call_count and get_field(value, "function_call")):
                self._visit_item(value, skip_reason)
            if call_count == self._call_count and (reason := get_call_reason(value)):
                raise InvalidArguments(
                    f"Cannot read the model's tool call: {reason}, but contains no function call. "
                    "Pass the complete response, or repeat the request."
                )

    def _visit_item(self, item: object, skip_reason: str | None) -> None:
        for format_name, model_format in FORMATS.items():
            if call := model_format.parse_call(item):
                call = replace(call, skip_reason=skip_reason or call.skip_reason)
                self._add_call(_PendingCall(call.id or call.name, call, format_name))
                return
        if _contains_call(item):
            item_type = get_field(item, "type") or get_field(item, "event_type")
            description = f"the {item_type!r:.80} item" if item_type else f"the fields {list(list_fields(item))!s:.200}"
            self._add_call(_PendingCall(get_field(item, "call_id") or get_field(item, "id"), None, description))

    def _add_call(self, pending: _PendingCall) -> None:
        self.pending_calls.append(pending)
        self._call_count += 1

    def _remove_completed_call(self, result_key: object) -> None:
        """Remove one earlier call only, because a later turn may reuse the key."""
        for index, pending in enumerate(self.pending_calls):
            if pending.key == result_key:
                del self.pending_calls[index]
                return


def _is_model_object(value: object) -> bool:
    if isinstance(value, Iterator | AsyncIterable | Awaitable):
        return False
    # The `content` of an HTTP response is bytes.
    has_content_list = isinstance(getattr(value, "__dict__", {}).get("content"), list)
    return has_content_list or any(hasattr(value, name) for name in _IDENTIFYING_FIELDS)


def _get_sibling_skip_reason(items: Sequence[object]) -> str | None:
    """Infer the status of a response from a list of its items. Items before a result belong to earlier turns."""
    last_turn = takewhile(lambda item: _get_result_key(item) is None, reversed(items))
    generated_items = (item for item in last_turn if get_field(item, "status") and not _is_other_tool_call(item))
    return next(filter(None, map(get_skip_reason, generated_items)), None)


def _list_children(value: object) -> Sequence[object] | None:
    """Return the children of a container, or None for an item."""
    if isinstance(value, list | tuple):
        return value
    for name in (*_ALTERNATIVES_FIELDS, *_ITEMS_FIELDS):
        children = get_field(value, name)
        if not (isinstance(children, list | tuple) and children):
            continue
        if name in _ALTERNATIVES_FIELDS:
            return children[:1]
        # Under Anthropic's resumption beta, the calls before a `fallback` block must get no result.
        if get_field(value, "incomplete_content") is not None:
            return list(takewhile(lambda block: get_field(block, "type") != "fallback", reversed(children)))[::-1]
        return children
    # A choice has one `message`, and a candidate has one `content`.
    for child in (get_field(value, "message"), get_field(value, "content")):
        if get_field(child, "role") or get_field(child, "parts") or get_field(child, "tool_calls"):
            return [child]
    return [] if any(get_field(value, name) == [] for name in _ITEMS_FIELDS) else None


def _get_result_key(item: object) -> object:
    """Return the `_PendingCall.key` that `item` is the result for, or None if it is not a result."""
    if response := get_field(item, "function_response") or get_field(item, "functionResponse"):
        return get_field(response, "id") or get_field(response, "name")
    item_type = str(get_field(item, "type"))
    if get_field(item, "role") == "tool" or (item_type.endswith(_RESULT_TYPE_SUFFIXES) and item_type != "model_output"):
        return next(filter(None, (get_field(item, name) for name in _RESULT_ID_FIELDS)), None)
    return None


def _is_other_tool_call(item: object) -> bool:
    """Return whether `item` calls a known type of tool that the API's server or the caller runs."""
    item_type = str(get_field(item, "type"))
    return (
        item_type in _SERVER_CALL_TYPES or item_type in _CALLER_CALL_TYPES or get_field(item, "execution") == "server"
    )


def _contains_call(item: object) -> bool:
    """Search `item` at any depth for something that resembles a client's tool call, in any format."""
    stack, visited_ids = [item], set()
    while stack:
        value = stack.pop()
        if id(value) in visited_ids or _is_other_tool_call(value) or _get_result_key(value) is not None:
            continue
        visited_ids.add(id(value))
        if _resembles_call(value) or (value is not item and get_call_reason(value)):
            return True
        stack += _list_nested_values(value)
    return False


def _resembles_call(value: object) -> bool:
    item_type = get_field(value, "type") or get_field(value, "event_type")
    has_arguments = any(get_field(value, name) is not None for name in _ARGUMENTS_FIELDS)
    return bool(
        (isinstance(item_type, str) and _CALL_TYPE.search(item_type))
        or (has_arguments and get_field(value, "name"))
        or any(get_field(value, name) for name in _CALL_FIELDS)
    )


def _list_nested_values(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    return [field for name, field in list_fields(value).items() if name not in _OPAQUE_FIELDS]
