"""`schemas`, `handle` and `ahandle`, with the vendors' clients and a scripted model on loopback."""

import asyncio
import json

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from google.genai import interactions
from google.genai import types as genai_types
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from support import scripted_model
from support.agent_fixtures import read_documented_example
from toolrun import InvalidArguments, ToolNotFound
from toolrun.adapters.model_apis import ahandle_calls, build_schemas, handle_calls

CALLS = [("add", {"a": 2, "b": 40}), ("raise_error", {}), ("add", {"a": "many"}), ("unknown_tool", {})]
EXPECTED_TEXTS = ["42", "ValueError: no such city", "expected an integer", "No tool is named 'unknown_tool'"]
# For each format: its heading in docs/agents.md, and the vendor's types for a tool declaration and for a result.
FORMAT_CASES = {
    "openai": (
        "OpenAI Chat Completions",
        openai.types.chat.ChatCompletionFunctionToolParam,
        openai.types.chat.ChatCompletionToolMessageParam,
    ),
    "openai-responses": (
        "OpenAI Responses",
        openai.types.responses.FunctionToolParam,
        openai.types.responses.response_input_param.FunctionCallOutput,
    ),
    "anthropic": ("Anthropic", anthropic.types.ToolParam, anthropic.types.ToolResultBlockParam),
    "gemini": ("Gemini generateContent", genai_types.Tool, genai_types.Part),
    "gemini-interactions": ("Gemini Interactions", interactions.Function, interactions.FunctionResultStep),
}


def get_tool_results(request):
    """Return the tool results at the end of a request, in any format."""
    messages = (request.get("messages") or request.get("input") or request["contents"])[-len(CALLS) :]
    nested_results = (messages[-1].get("parts"), messages[-1].get("content"))
    return next((results for results in nested_results if type(results) is list), messages)


def run_chat_calls(executor, *calls):
    """Run `calls` as one chat completion, and return the text of each result."""
    return [message["content"] for message in handle_calls(executor, scripted_model.build_chat_completion(calls))]


@pytest.mark.parametrize("format_name", FORMAT_CASES)
def test_documented_loop_runs_with_vendor_client(tool_file, model, capsys, format_name):
    heading, tool_type, result_type = FORMAT_CASES[format_name]
    model.calls = CALLS
    exec(read_documented_example(heading), {})
    assert capsys.readouterr().out == "All done\n"
    first_request, second_request = model.requests
    TypeAdapter(list[tool_type]).validate_python(first_request["tools"], extra="forbid")
    assert "The first number." in json.dumps(first_request["tools"])
    results = get_tool_results(second_request)
    TypeAdapter(list[result_type]).validate_python(results, extra="forbid")
    for index, (result, expected_text) in enumerate(zip(map(json.dumps, results), EXPECTED_TEXTS, strict=True)):
        assert f'"c{index}"' in result and expected_text in result and ("Error:" in result) == (index > 0)
    assert "private" not in json.dumps(second_request)


def test_calls_are_found_at_any_level_of_response(executor):
    chat = openai.types.chat.ChatCompletion(**scripted_model.build_chat_completion(CALLS[:1]))
    message = chat.choices[0].message
    for response in (chat, chat.model_dump(), message, message.tool_calls, message.tool_calls[0]):
        assert handle_calls(executor, response) == [{"role": "tool", "tool_call_id": "c0", "content": "42"}]
    gemini_body = scripted_model.build_gemini_response(CALLS[:2])
    gemini = genai_types.GenerateContentResponse(**gemini_body)
    for response in (gemini_body, gemini.model_dump(), gemini.parts, gemini.function_calls):
        value_result, error_result = (
            part["function_response"] for part in handle_calls(executor, response, "gemini")[0]["parts"]
        )
        assert value_result == {"id": "c0", "name": "add", "response": {"output": 42}}
        assert list(error_result["response"]) == ["error"]
    [result_message] = handle_calls(executor, scripted_model.build_anthropic_message(CALLS[:2])["content"])
    assert [block["is_error"] for block in result_message["content"]] == [False, True]
    for build_response in (
        scripted_model.build_chat_completion,
        scripted_model.build_openai_response,
        scripted_model.build_anthropic_message,
        scripted_model.build_gemini_response,
    ):
        assert handle_calls(executor, build_response([])) == []
    assert handle_calls(executor, None) == []


def test_caller_errors_are_raised(executor):
    with pytest.raises(InvalidArguments, match="must be one of 'openai'"):
        build_schemas(executor, "claude")
    with pytest.raises(InvalidArguments, match="found calls in the format 'anthropic'"):
        handle_calls(executor, scripted_model.build_anthropic_message(CALLS), "openai")
    with pytest.raises(InvalidArguments, match="not str"):
        handle_calls(executor, json.dumps(scripted_model.build_chat_completion(CALLS)))
    with pytest.raises(ToolNotFound):
        build_schemas(executor, "openai", ["ad"])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["add", None, 5]) | st.text(),
    st.sampled_from(['{"a": 1', "[1]", "", "null", "[" * 9999, 5]) | st.text(),
)
def test_arbitrary_name_and_arguments_get_error_message(executor, name, arguments):
    [message] = handle_calls(executor, [{"id": "c", "function": {"name": name, "arguments": arguments}}])
    assert message["content"].startswith("Error: ") and message["content"].encode()


def test_model_cannot_call_tool_that_is_not_exposed(executor):
    assert run_chat_calls(executor, ("text-stats", {"text": "a"}))[0].startswith("Error: No tool is named")
    [message] = handle_calls(executor, scripted_model.build_chat_completion([("exit_process", {})]), names=["add"])
    assert message["content"].endswith("Available tools: add.")


def test_calls_run_concurrently_and_stateful_calls_keep_their_order(executor, write_file):
    write_file("tools/sleep.py", "import time\ndef time_sleep(): return [time.time(), time.sleep(1) or time.time()]")
    (first_start, first_end), (second_start, second_end) = map(
        json.loads, run_chat_calls(executor, *[("time_sleep", {})] * 2)
    )
    assert first_start < second_end and second_start < first_end
    notes = [str(index) for index in range(30)]
    assert json.loads(run_chat_calls(executor, *(("append_note", {"text": note}) for note in notes))[-1]) == notes


def test_denial_is_reported_even_if_tool_catches_the_error(executor, write_file):
    secret_path = write_file("secret.txt", "canary")
    [text] = run_chat_calls(executor, ("read_file", {"path": str(secret_path)}))
    [denial] = executor.call("read_file", {"path": str(secret_path)}).denied
    assert text == f"unreadable\n\n{denial}"


@pytest.mark.anyio
async def test_both_handlers_work_in_running_loop_and_cancellation_stops_calls(executor):
    response = scripted_model.build_chat_completion(CALLS)
    assert await ahandle_calls(executor, response) == handle_calls(executor, response)
    await executor.arun("append_note", {"text": "first"})
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(
            ahandle_calls(
                executor, scripted_model.build_chat_completion([("append_note_and_wait", {"text": "second"})])
            ),
            2,
        )
    assert await executor.arun("append_note", {"text": "last"}) == ["first", "second", "cancelled", "last"]


def test_calls_of_truncated_or_refused_response_are_not_run(executor):
    calls = [("append_note", {"text": "truncated"})]
    chat, responses = scripted_model.build_chat_completion(calls), scripted_model.build_openai_response(calls)
    chat["choices"][0]["finish_reason"] = "length"
    responses["output"][-1]["status"] = "incomplete"
    anthropic_messages = [
        scripted_model.build_anthropic_message(calls) | {"stop_reason": reason} for reason in ("max_tokens", "refusal")
    ]
    gemini = scripted_model.build_gemini_response(calls)
    gemini["candidates"][0]["finishReason"] = "MAX_TOKENS"
    other_responses = [
        genai_types.GenerateContentResponse(**gemini),
        scripted_model.build_openai_response(calls) | {"status": "incomplete"},
    ]
    for response in (chat, responses["output"], gemini, *other_responses, *anthropic_messages, anthropic_messages[:1]):
        assert "was not run" in json.dumps(handle_calls(executor, response))
    assert executor.run("append_note", {"text": "complete"}) == ["complete"]
