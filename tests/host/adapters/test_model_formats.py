"""The behavior that is specific to one model API, and the schema changes that the APIs require."""

import base64
import json

import pytest
from google import genai
from google.genai.interactions import Interaction
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from support.scripted_model import (
    FINAL_TEXT,
    build_anthropic_message,
    build_gemini_response,
    build_interaction,
    build_openai_response,
)
from toolrun import Executor, InvalidArguments, Tool, ToolRegistry, ToolResolver
from toolrun.adapters.model_apis import build_schemas, handle_calls
from toolrun.adapters.model_formats import flatten_schema_branches

ADD_CALL = ("add", {"a": 2, "b": 40})
ADD_RESULT = {"type": "function_result", "call_id": "c0", "name": "add", "result": "42", "is_error": False}


def test_interaction_call_is_found_in_client_objects_and_their_dict_forms(executor):
    body = build_interaction([ADD_CALL])
    interaction = Interaction.model_validate(body)
    dumps = (interaction.model_dump(), json.loads(interaction.model_dump_json()))
    for response in (body, body["steps"], interaction, interaction.steps, interaction.steps[-1], *dumps):
        assert executor.handle(response) == executor.handle(response, "gemini-interactions") == [ADD_RESULT]
    with pytest.raises(InvalidArguments, match="found calls in the format 'gemini-interactions'"):
        executor.handle(interaction, "gemini")


def test_only_interaction_calls_without_result_step_are_run(executor):
    body = build_interaction([("append_note", {"text": "completed"}), ("append_note", {"text": "pending"})])
    body["steps"] += [
        {"type": "function_result", "call_id": "c0", "result": "ok"},
        {"type": "google_search_call", "id": "s", "arguments": {"queries": ["weather"]}},
    ]
    [result] = executor.handle(Interaction.model_validate(body))
    assert (result["call_id"], result["result"]) == ("c1", '["pending"]')
    assert executor.handle([*body["steps"], result]) == []


def test_interaction_step_that_client_cannot_parse_raises_if_it_is_a_call(executor):
    body = build_interaction([])
    body["steps"].append({"type": "future_annotation", "id": "a"})
    assert executor.handle(Interaction.model_validate(body)) == []
    body["steps"].append({"type": "future_call", "id": "f"})
    with pytest.raises(InvalidArguments, match="'future_call' item"):
        executor.handle(Interaction.model_validate(body))


@pytest.mark.anyio
async def test_async_interactions_client_sends_values_errors_and_images(executor, model):
    model.calls = [ADD_CALL, ("raise_error", {}), ("get_edge_case_value", {"case": "images"})]
    request = {"model": "gemini-4-hydrogen", "tools": executor.schemas("gemini-interactions")}
    async with genai.Client().aio as client:
        interaction = await client.interactions.create(**request, input="Plot it.")
        results = await executor.ahandle(interaction)
        interaction = await client.interactions.create(**request, input=results, previous_interaction_id=interaction.id)
    assert interaction.output_text == FINAL_TEXT
    assert await executor.ahandle(interaction) == []
    assert model.requests[1]["tools"] == request["tools"]
    assert model.requests[1]["input"] == results
    value_result, error_result, image_result = results
    assert value_result == ADD_RESULT
    assert error_result["is_error"] and "no such city" in error_result["result"]
    text, *images = image_result["result"]
    assert json.loads(text["text"]) == {"title": "two", "plots": ["[image 1]", "[image 2]"]}
    assert [(image["mime_type"], base64.b64decode(image["data"])) for image in images] == [
        ("image/png", b"\x89PNG\r\n\x1a\n"),
        ("image/jpeg", b"\xff\xd8\xff!"),
    ]


def test_namespaced_call_is_not_found_and_result_echoes_its_fields(executor):
    echoed_fields = {"namespace": "crm", "caller": {"type": "program", "caller_id": "p"}}
    [result] = handle_calls(executor, build_openai_response([ADD_CALL])["output"][-1] | echoed_fields)
    assert "No tool is named 'crm.add'" in result["output"] and echoed_fields.items() <= result.items()
    TypeAdapter(FunctionCallOutput).validate_python(result, extra="forbid")
    [message] = handle_calls(executor, build_anthropic_message([ADD_CALL])["content"][-1] | {"toolset_name": "crm"})
    assert message["content"][0]["is_error"] and message["content"][0]["toolset_name"] == "crm"


def test_parameter_names_that_anthropic_rejects_get_aliases(write_file):
    with Executor(
        write_file("arithmetic.py", "def subtract(größe: int, gr__e: int): return größe - gr__e")
    ) as executor:
        schema = build_schemas(executor, "anthropic")[0]["input_schema"]
        assert schema["required"] == list(schema["properties"]) == ["gr__e_2", "gr__e"]
        assert schema["properties"]["gr__e_2"]["title"] == "größe"
        [message] = handle_calls(executor, build_anthropic_message([("subtract", {"gr__e_2": 5, "gr__e": 2})]))
        assert message["content"][0]["content"] == "3"
        assert "größe" in build_schemas(executor, "openai")[0]["function"]["parameters"]["properties"]


def test_gemini_result_with_ref_key_is_sent_as_string(write_file):
    with Executor(write_file("references.py", "def get_reference(): return {'$ref': '#/a'}")) as executor:
        [message] = handle_calls(executor, build_gemini_response([("get_reference", {})]))
    assert message["parts"][0]["function_response"]["response"] == {"output": '{"$ref":"#/a"}'}


def test_adapted_schema_keeps_parameters_and_default_values():
    parameter_schema = {"type": ["array", "null"], "default": [{"type": "array"}]}
    declared_schema = {"allOf": [{"properties": {"default": parameter_schema}, "required": ["default"]}]}
    registry = ToolRegistry()
    registry.add(Tool("declared_tool", "Declares its schema.", declared_schema, lambda **arguments: None))
    with Executor(resolver=ToolResolver(sources=[], registry=registry)) as executor:
        [tool] = build_schemas(executor, "openai-responses")
    properties = {"default": {"items": {}, **parameter_schema}}
    assert tool["parameters"] == {"type": "object", "properties": properties, "required": ["default"]}


def test_flattened_parameter_has_schema_of_each_branch():
    branch_schemas = [{"const": "add"}, {"const": "say"}]
    flattened = flatten_schema_branches(
        {"oneOf": [{"properties": {"op": schema}, "required": ["op"]} for schema in branch_schemas]}
    )
    assert flattened == {"properties": {"op": {"anyOf": branch_schemas}}}
