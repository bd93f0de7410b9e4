"""The statuses and stop reasons of the model APIs, and whether they allow a tool call to run.

Each table is an allow list, so a value that an API adds later prevents the call.
"""

from toolrun.adapters.fields import get_field, is_explicit_null

# Chat Completions and Gemini define the first three. The rest are synonyms that compatible servers send.
_FINISH_REASONS = frozenset(
    ("stop", "tool_calls", "function_call", "tool_call", "tool_use", "end_turn", "stop_sequence", "eos", "eos_token")
)
# By field name, the lower-case values that allow calls to run.
_ALLOWED_VALUES = {
    # OpenAI's responses and their items, and Gemini's interactions.
    "status": frozenset(("completed", "requires_action")),
    # Anthropic's messages.
    "stop_reason": frozenset(("tool_use",)),
    "finish_reason": _FINISH_REASONS,
    "finishReason": _FINISH_REASONS,
}
# The lower-case values which state that the model made a tool call.
_CALL_REASONS = frozenset(
    ("requires_action", "tool_use", "function_call", "malformed_function_call", "unexpected_tool_call")
)


def get_skip_reason(value: object) -> str | None:
    """Return why the calls in a response, choice, candidate or item must not run, or None if they may."""
    for name, reason in _list_reasons(value).items():
        if reason.lower() not in _ALLOWED_VALUES[name]:
            return _describe_reason(name, reason)
    if _is_stream_snapshot(value):
        return "the response is still in progress"
    return None


def get_call_reason(value: object) -> str | None:
    """Describe the status or stop reason which states that `value` has a tool call, or return None."""
    for name, reason in _list_reasons(value).items():
        if reason.lower() in _CALL_REASONS:
            return _describe_reason(name, reason)
    return None


def _list_reasons(value: object) -> dict[str, str]:
    # google-genai represents a reason as an enum member.
    return {
        name: str(getattr(reason, "value", reason)) for name in _ALLOWED_VALUES if (reason := get_field(value, name))
    }


def _describe_reason(name: str, reason: str) -> str:
    return f"the model's output has `{name}` {reason!r:.80}"


def _is_stream_snapshot(value: object) -> bool:
    """Return whether `value` is a response that a client is still accumulating from a stream."""
    choices = get_field(value, "choices")
    # Some compatible servers send a null `finish_reason` in a complete response. Only a complete one has `usage`.
    if isinstance(choices, list | tuple) and choices and not get_field(value, "usage"):
        return is_explicit_null(choices[0], "finish_reason")
    return is_explicit_null(value, "stop_reason") and get_field(value, "type") == "message"
