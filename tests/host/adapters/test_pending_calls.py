"""Which calls `handle` runs, ignores or rejects. Statuses and item types come from the installed clients."""

import asyncio
import json
from contextlib import closing, suppress
from types import SimpleNamespace
from typing import get_args

import httpx2
import pytest
from anthropic.types import Message
from anthropic.types.beta import BetaStopReason
from google.genai import interactions
from google.genai import types as genai_types
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from openai.types.chat.chat_completion import Choice
from openai.types.responses import Response, ResponseOutputItem, ResponseStatus

from support import scripted_model
from toolrun import InvalidArguments
from toolrun.adapters.pending_calls import find_pending_calls

CALLS = [("append_note", {"text": "ran"})]
UNKNOWN_REASON = "future_reason"
FUNCTION_CALL = {"name": "append_note", "arguments": '{"text": "ran"}'}


def build_chat_completion(finish_reason):
    body = scripted_model.build_chat_completion(CALLS)
    body["choices"][0]["finish_reason"] = finish_reason
    return body


def build_response_with_item_status(status):
    body = scripted_model.build_openai_response(CALLS)
    body["output"][0]["status"] = status
    return body


def build_gemini_response(finish_reason):
    body = scripted_model.build_gemini_response(CALLS)
    body["candidates"][0]["finishReason"] = finish_reason
    return body


# For each status field: a body builder, the client's parser, all values, and the values that allow calls.
STATUS_FIELDS = {
    "chat": (
        build_chat_completion,
        lambda body: ChatCompletion.construct(**body),
        [*get_args(Choice.model_fields["finish_reason"].annotation), "eos", "error", UNKNOWN_REASON],
        {"stop", "tool_calls", "function_call", "eos"},
    ),
    "response": (
        lambda status: scripted_model.build_openai_response(CALLS) | {"status": status},
        lambda body: Response.construct(**body),
        [*get_args(ResponseStatus), UNKNOWN_REASON],
        {"completed"},
    ),
    "response-item": (
        build_response_with_item_status,
        lambda body: Response.construct(**body).output,
        ["in_progress", "completed", "incomplete", UNKNOWN_REASON],
        {"completed"},
    ),
    "anthropic": (
        lambda stop_reason: scripted_model.build_anthropic_message(CALLS) | {"stop_reason": stop_reason},
        lambda body: Message.construct(**body),
        [*get_args(BetaStopReason), UNKNOWN_REASON],
        {"tool_use"},
    ),
    "gemini": (
        build_gemini_response,
        genai_types.GenerateContentResponse.model_validate,
        [reason.value for reason in genai_types.FinishReason],
        {"STOP"},
    ),
    "interaction": (
        lambda status: scripted_model.build_interaction(CALLS) | {"status": status},
        interactions.Interaction.model_validate,
        [*get_args(get_args(interactions.InteractionStatus)[0]), UNKNOWN_REASON],
        {"requires_action", "completed"},
    ),
}


def list_calls(response):
    return [call for calls in find_pending_calls(response).values() for call in calls]


def list_union_types(union):
    """Return the `type` discriminators of an annotated union of pydantic models."""
    return {get_args(member.model_fields["type"].annotation)[0] for member in get_args(get_args(union)[0])}


@pytest.mark.parametrize("status_field", STATUS_FIELDS)
def test_calls_run_only_for_statuses_of_complete_response(executor, status_field):
    build_body, parse_body, statuses, allowed_statuses = STATUS_FIELDS[status_field]
    for status in statuses:
        for response in (build_body(status), parse_body(build_body(status))):
            messages = json.dumps(executor.handle(response))
            assert ("was not run" in messages and f"'{status}'" in messages) == (status not in allowed_statuses)
    assert executor.run("append_note", {"text": "end"}) == ["ran"] * 2 * len(allowed_statuses) + ["end"]


def test_call_from_unfinished_stream_is_skipped():
    chat_snapshot = build_chat_completion(None) | {"usage": None}
    message_snapshot = scripted_model.build_anthropic_message(CALLS) | {"stop_reason": None}
    partial_call = genai_types.Part(function_call=genai_types.FunctionCall(name="append_note", will_continue=True))
    client_objects = (ChatCompletion.construct(**chat_snapshot), Message.construct(**message_snapshot), partial_call)
    for response in (chat_snapshot, message_snapshot, *client_objects):
        [call] = list_calls(response)
        assert call.skip_reason
    [call] = list_calls(build_chat_completion(None))
    assert call.skip_reason is None


def test_status_applies_to_choice_or_candidate_passed_alone():
    for response in (build_chat_completion("length")["choices"], build_gemini_response("SAFETY")["candidates"][0]):
        [call] = list_calls(response)
        assert call.skip_reason


def test_list_of_items_is_skipped_by_unfinished_item_of_last_turn_only():
    [call] = scripted_model.build_openai_response(CALLS)["output"]
    truncated_message = {"type": "message", "role": "assistant", "status": "incomplete", "content": []}
    failed_search = {"type": "web_search_call", "id": "s", "status": "failed"}
    earlier_turn = [call | {"status": "incomplete"}, {"type": "function_call_output", "call_id": "c0", "output": ""}]
    assert list_calls([call, truncated_message])[0].skip_reason
    assert [call.skip_reason for call in list_calls([*earlier_turn, failed_search, call])] == [None]


@pytest.mark.parametrize(
    "turn",
    [
        [scripted_model.build_chat_completion(CALLS)["choices"][0]["message"]],
        scripted_model.build_openai_response(CALLS)["output"],
        [{"role": "assistant", "content": scripted_model.build_anthropic_message(CALLS)["content"]}],
        [scripted_model.build_gemini_response(CALLS)["candidates"][0]["content"]],
        [{"role": "model", "parts": [{"functionCall": {"name": "append_note", "args": {"text": "ran"}}}]}],
        scripted_model.build_interaction(CALLS)["steps"],
    ],
)
def test_call_with_result_is_not_repeated_even_if_next_turn_reuses_its_id(executor, turn):
    history = [*turn, *executor.handle(turn)]
    assert executor.handle(history) == []
    assert len(executor.handle([*history, *turn])) == 1
    assert executor.run("append_note", {"text": "end"}) == ["ran", "ran", "end"]


def test_calls_before_anthropic_fallback_get_no_result_under_resumption_beta():
    message = scripted_model.build_anthropic_message(CALLS * 2)
    message["content"].insert(-1, {"type": "fallback"})
    assert [call.id for call in list_calls(message)] == ["c0", "c1"]
    assert [call.id for call in list_calls(message | {"incomplete_content": []})] == ["c1"]


def test_responses_items_other_than_function_calls_are_ignored():
    for item_type in list_union_types(ResponseOutputItem) - {"function_call"}:
        assert list_calls({"status": "completed", "output": [{"type": item_type, "call_id": "c"}]}) == [], item_type


def test_function_calls_are_found_alongside_call_of_caller_defined_tool():
    response = scripted_model.build_openai_response(CALLS)
    expected = list_calls(response)
    response["output"].append({"type": "computer_call", "call_id": "c", "status": "completed"})
    assert list_calls(response) == expected != []


@pytest.mark.parametrize(
    "response",
    [
        SimpleNamespace(output=scripted_model.build_openai_response(CALLS)["output"]),
        SimpleNamespace(content=scripted_model.build_anthropic_message(CALLS)["content"], stop_reason="tool_use"),
        SimpleNamespace(content=scripted_model.build_anthropic_message(CALLS)["content"]),
    ],
    ids=["output", "stop_reason", "content"],
)
def test_duck_typed_response_is_accepted(response):
    assert len(list_calls(response)) == len(CALLS)


def test_interaction_steps_other_than_function_calls_are_ignored():
    step_types = {step.model_fields["type"].default for step in get_args(get_args(interactions.Step)[0])}
    assert list_calls([{"type": step_type, "id": step_type} for step_type in step_types - {"function_call"}]) == []


@pytest.mark.parametrize(
    "response",
    [
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "append_note", "input": "x"}}],
        },
        {"type": "tool_search_call", "call_id": "c", "execution": "client"},
        [{"type": "shell_call", "call_id": "c", "environment": {"type": "container_reference"}}],
        [{"type": "video_read_call", "call_id": "c", "execution": "server"}],
        [{"type": "computer_call", "call_id": "c"}, {"type": "computer_call_output", "call_id": "c"}],
        [
            {"type": call_type, "id": "c", "name": "append_note", "input": {}}
            for call_type in ("server_tool_use", "mcp_tool_use")
        ],
        {"parts": [{"toolCall": {"id": "c", "toolType": "GOOGLE_SEARCH_WEB", "args": {}}}]},
        {"role": "assistant", "content": "{}", "parsed": FUNCTION_CALL},
        {"status": "queued", "output": [], "text": {"format": {"schema": {"properties": FUNCTION_CALL}}}},
    ],
)
def test_other_tools_and_application_data_are_ignored(response):
    assert list_calls(response) == []


@pytest.mark.parametrize(
    "response",
    [
        {"role": "assistant", "content": None, "function_call": FUNCTION_CALL},
        {"role": "assistant", "content": [{"type": "text", "text": "x"}], "function_call": FUNCTION_CALL},
        {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}}]},
        {"type": "future_call", "call_id": "c", "execution": "client"},
        {"type": "response.completed", "response": scripted_model.build_openai_response(CALLS)},
        {"type": "content_block_start", "content_block": scripted_model.build_anthropic_message(CALLS)["content"][-1]},
        {"event_type": "step.start", "step": scripted_model.build_interaction(CALLS)["steps"][-1]},
        {"event_type": "interaction.completed", "interaction": {"status": "requires_action"}},
        interactions.FunctionInvocation(call_id="c", name="append_note", arguments={}),
        genai_types.LiveServerMessage(tool_call={"function_calls": [{"name": "append_note"}]}),
        {"type": "function_call", "name": "append_note", "arguments": {}},
        {"parts": [{"functionCall": {"willContinue": True}}]},
        {"output": {"message": {"content": [{"toolUse": {"name": "append_note", "input": {}}}]}}},
        FUNCTION_CALL,
    ],
)
def test_unsupported_call_raises_before_any_call_runs(executor, response):
    with pytest.raises(InvalidArguments, match="Unsupported tool call"):
        executor.handle([scripted_model.build_chat_completion(CALLS), response])
    assert executor.stats() == {}


@pytest.mark.parametrize(
    "response",
    [
        {"status": "requires_action"},
        scripted_model.build_interaction([]) | {"status": "requires_action"},
        genai_types.GenerateContentResponse(candidates=[{"finish_reason": "MALFORMED_FUNCTION_CALL"}]),
    ],
)
def test_reported_call_that_is_missing_raises(response):
    with pytest.raises(InvalidArguments, match="contains no function call"):
        find_pending_calls(response)


def test_value_that_is_not_model_output_raises():
    with closing(asyncio.sleep(0)) as coroutine:
        for value in (coroutine, iter([]), httpx2.Response(200, json=scripted_model.build_chat_completion(CALLS))):
            with pytest.raises(InvalidArguments, match=f"not {type(value).__name__}"):
                find_pending_calls(value)


FIELD_NAMES = st.sampled_from(
    [
        "choices",
        "candidates",
        "message",
        "content",
        "parts",
        "steps",
        "output",
        "tool_calls",
        "function",
        "function_call",
        "functionResponse",
        "type",
        "role",
        "id",
        "call_id",
        "name",
        "arguments",
        "status",
        "finish_reason",
        "stop_reason",
        "execution",
        "is_unknown",
        "raw",
    ]
)
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "function_call", "tool_use", "tool", "message", "failed", "requires_action"]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(FIELD_NAMES, values, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(FIELD_NAMES, JSON_VALUES, max_size=4))
def test_arbitrary_failed_response_raises_invalid_arguments_or_has_no_runnable_call(response):
    with suppress(InvalidArguments):
        assert all(call.skip_reason for call in list_calls(response | {"status": "failed"}))
