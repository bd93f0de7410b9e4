"""`AgentTools` and `OpenAIToolCaller`, against a loopback registry and model server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.responses import FunctionToolParam
from pydantic import TypeAdapter

from support.package_samples import (
    build_script_package,
)
from toolrun import (
    AgentTools,
    ChoiceError,
    InvalidArguments,
    LimitExceeded,
    OpenAIToolCaller,
    Policy,
    ToolNotFound,
)

SAMPLE_TEXT = "the quick brown fox jumps over the lazy dog"


@pytest.fixture
def tools_with_model(registry_url, model):
    with AgentTools(tools_db_url=registry_url, openai_api_key=model.api_key) as tools:
        yield tools


def test_first_add_sets_parameters_and_command_changes_them(tools):
    tools.add("text-stats", {"top_n": 2})
    tools.add("text-stats", {"top_n": 5})
    result = tools.execute_tool_by_id("text-stats", {"text": "the cat and the hat and the bat"})
    assert result == {"word_count": 8, "unique_words": 5, "top_words": ["the", "and"]}
    assert tools.executor.tool_instances["instance:text-stats"]["tool_data"]["tool_parameters"] == {"top_n": 2}
    assert tools.execute_command("text-stats", "set_top_n", {"top_n": 1}) == {"top_n": 1}
    result = tools.execute_tool_by_id("text-stats", {"text": "the cat and the hat"})
    assert result == {"word_count": 5, "unique_words": 4, "top_words": ["the"]}


def test_tool_loads_on_first_call_and_warm_calls_make_no_request(tools, registry):
    inputs = [{"text": "to be or not to be"}] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tools.execute_tool_by_id, ["text-stats"] * 8, inputs))
    assert results == [{"word_count": 6, "unique_words": 4, "top_words": ["be", "to", "not"]}] * 8
    assert [request.route for request in registry.requests] == ["/tools/text-stats", "/assets/0.zip"]


def test_binary_tool_runs(tools):
    assert tools.execute_tool_by_id("script", {"a": 1})["input"] == {"a": 1}


def test_tool_id_never_resolves_to_local_or_builtin_tool(registry, write_file):
    write_file("tools.py", "def local(): ...")
    with AgentTools(registry.url) as tools:
        for name in ("text-stats", "local"):
            with pytest.raises(ToolNotFound, match="registry"):
                tools.execute_tool_by_id(name, {})
        assert not tools.executor.tool_instances


def test_policy_applies_by_tool_id(registry):
    registry.add_package(build_script_package(body="sleep 20"))
    with AgentTools(registry.url, policies={"script": Policy(timeout=0.2)}) as tools:
        with pytest.raises(LimitExceeded) as error:
            tools.execute_tool_by_id("script", {})
        assert error.value.limit == "timeout"


def test_search_without_api_key_ranks_tools_locally(tools):
    assert tools.search_tool("Will the weather be fine?") == "weather-forecast"
    tools.add("text-stats")
    assert tools.search_tool("How many words are in this paragraph?") == "text-stats"
    with pytest.raises(ChoiceError, match="no word of the prompt matches"):
        tools.search_tool("weather")
    with pytest.raises(RuntimeError, match="openai_api_key"):
        tools.search_and_execute_tool("words", {})


def test_model_selects_among_added_tools_and_generates_arguments(tools_with_model, model):
    tools_with_model.add("text-stats")
    tools_with_model.add("weather-forecast")
    model.choice = ("text-stats", {"text": SAMPLE_TEXT})
    assert tools_with_model.search_tool("How many words are in this paragraph?") == "text-stats"
    result = tools_with_model.search_and_execute_tool(
        prompt="Give me word statistics", input_dict={"body": SAMPLE_TEXT}
    )
    assert result == {"word_count": 9, "unique_words": 8, "top_words": ["the", "brown", "dog"]}
    assert (model.last_request["model"], model.last_request["tool_choice"]) == ("gpt-6-luna", "required")
    assert model.last_request["reasoning_effort"] == "none"
    assert SAMPLE_TEXT in model.last_request["messages"][0]["content"]
    stats, weather = (tool["function"] for tool in model.last_request["tools"])
    assert (stats["parameters"]["required"], weather["name"]) == (["text"], "weather-forecast")


def test_request_to_model_omits_credentials(tools_with_model, model):
    tools_with_model.add("weather-forecast", {"api_key": "Zq7-Kv9-Pw4"})
    model.choice = ("weather-forecast", {"city": "Oslo"})
    tools_with_model.search_and_execute_tool("Zq7-Kv9-Pw4 failed", {"url": "https://user:hunter2@example.com"})
    request_text = str(model.last_request)
    assert "[redacted] failed" in request_text
    assert "https://user:[redacted]@example.com" in request_text


def test_tool_model_field_is_hidden_from_model(tools_with_model, model):
    model.choice = ("weather-forecast", {"city": "Oslo", "tool_model": "set by the model"})
    input_dict = {"location": "Oslo", "tool_model": {"api_key": "secret"}}
    assert tools_with_model.search_and_execute_tool("Rain?", input_dict) == {
        "city": "Oslo",
        "tool_model": input_dict["tool_model"],
    }
    assert "secret" not in str(model.last_request)
    assert tools_with_model.search_and_execute_tool("Rain?", {}) == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("choice", "error_type", "message"),
    [
        (("text-stats", {"text": 5}), InvalidArguments, "`text`"),
        (("text-stats", '{"text": "cut'), ChoiceError, "not a JSON object"),
        (("unknown-tool", {}), ValueError, "not a candidate tool"),
        (None, ChoiceError, "returned no tool call"),
    ],
)
def test_invalid_model_selection_raises(tools_with_model, model, choice, error_type, message):
    model.choice = choice
    with pytest.raises(error_type, match=message):
        tools_with_model.search_and_execute_tool("words", {})


@pytest.mark.parametrize("response", [None, (429, {"error": {"message": "slow down"}}), (200, "<html>")])
def test_api_error_message_omits_api_key(registry_url, model, response):
    model.pages["/v1/chat/completions"] = response and (*response, {"retry-after-ms": 1})
    with OpenAIToolCaller(registry_url, "sk-wrong") as caller, pytest.raises(ChoiceError, match="failed") as error:
        caller.search_tool("words")
    assert "sk-wrong" not in str(error.value)


def test_excess_candidates_are_ranked_and_get_valid_unique_names(registry_url, model):
    long_prefix = "a." * 40
    records = [
        {"tool_id": f"{long_prefix}{index}", "tool_api_spec": {"list": {"type": "array"}}} for index in range(300)
    ]
    records[-1]["tool_tags"] = ["zebra"]
    model.choice = ("a_" * 32, {"list": []})
    with OpenAIToolCaller(registry_url, model.api_key, model="other") as caller:
        assert caller.resolve("Find zebras", tools=records) == (f"{long_prefix}299", {"list": []})
    assert (len(model.last_request["tools"]), model.last_request["model"]) == (128, "other")


def test_other_model_on_compatible_server_gets_no_reasoning_effort(registry_url, model, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    with AgentTools(registry_url, model.api_key, model_name="llama", openai_base_url=f"{model.url}/v1") as tools:
        assert tools.search_tool("words") == "text-stats"
    assert model.last_request.keys() == {"model", "messages", "tools", "tool_choice"}


def build_responses_api_page(status):
    call = {"type": "function_call", "call_id": "c", "name": "weather-forecast", "arguments": '{"city": "Oslo"}'}
    return 200, {"id": "r", "object": "response", "status": status, "output": [call]}


@pytest.mark.parametrize("http_status", [400, 404])
def test_model_that_requires_responses_api_is_retried_there(registry_url, model, http_status):
    model.pages["/v1/chat/completions"] = model.build_error_response(
        http_status, "To use function tools, use /v1/responses."
    )
    model.pages["/v1/responses"] = build_responses_api_page("completed")
    with AgentTools(registry_url, model.api_key, model_name="gpt-6.3-astra") as tools:
        assert tools.search_and_execute_tool("Rain?", {}) == {"city": "Oslo"}
        request = json.loads(model.requests[-1].body)
        assert (request["model"], request["tool_choice"], request["store"]) == ("gpt-6.3-astra", "required", False)
        TypeAdapter(list[FunctionToolParam]).validate_python(request["tools"], extra="forbid")
        model.pages["/v1/responses"] = build_responses_api_page("failed")
        with pytest.raises(ChoiceError, match="`status` 'failed'"):
            tools.search_and_execute_tool("Rain?", {})


def test_other_bad_request_is_not_sent_to_responses_api(tools_with_model, model):
    model.pages["/v1/chat/completions"] = model.build_error_response(400, "The prompt is too long.")
    with pytest.raises(ChoiceError, match="too long"):
        tools_with_model.search_tool("words")
    assert [request.route for request in model.requests] == ["/v1/chat/completions"]


@pytest.mark.parametrize("finish_reason", ["length", "content_filter"])
def test_call_from_truncated_completion_is_not_run(tools_with_model, model, finish_reason):
    call = {"id": "c", "type": "function", "function": {"name": "weather-forecast", "arguments": ""}}
    choice = {"finish_reason": finish_reason, "message": {"role": "assistant", "tool_calls": [call]}}
    model.pages["/v1/chat/completions"] = (200, {"choices": [choice]})
    with pytest.raises(ChoiceError, match=finish_reason):
        tools_with_model.search_and_execute_tool("Rain?", {})
    assert not tools_with_model.executor.tool_instances
