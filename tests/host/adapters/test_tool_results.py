"""The images and the truncated text that a model receives."""

import base64
import re

import pytest
from anthropic.types import ToolResultBlockParam
from google.genai.types import Content
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionUserMessageParam
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from support.scripted_model import (
    build_anthropic_message,
    build_chat_completion,
    build_gemini_response,
    build_openai_response,
)
from toolrun import Executor, InvalidPolicy
from toolrun.adapters.truncation import join_paragraphs

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff!"
PNG_BASE64, JPEG_BASE64 = base64.b64encode(PNG).decode(), base64.b64encode(JPEG).decode()
IMAGE_CALLS = [("get_edge_case_value", {"case": "images"}), ("add", {"a": 1})]
IMAGE_TEXT = '{"title":"two","plots":["[image 1]","[image 2]"]}'
TOOLS = """
    import os

    def repeat_text(count: int): return "start" + "x" * count + "end"
    def get_rows(count: int): return [{"id": index} for index in range(count)]
    def raise_long_error(): raise ValueError("y" * 5000)
    def repeat_token(): return os.environ["API_TOKEN"] * 1000
    def get_images(count: int, size: int): return [b"\\x89PNG\\r\\n\\x1a\\n" + bytes([i]) * size for i in range(count)]

    def read_denied_file():
        try:
            open("private.txt")
        except OSError:
            return "z" * 5000
"""


def get_text(executor, name, **arguments):
    return executor.handle(build_chat_completion([(name, arguments)]))[0]["content"]


def test_chat_completions_receives_images_in_user_message_after_all_tool_messages(executor):
    response = build_chat_completion(IMAGE_CALLS)
    *tool_messages, user_message = messages = executor.handle(response)
    assert [(message["role"], message["content"]) for message in tool_messages] == [("tool", IMAGE_TEXT), ("tool", "2")]
    parts = list(TypeAdapter(ChatCompletionUserMessageParam).validate_python(user_message)["content"])
    assert parts[0]["text"] == "[image 1] in the result of the tool call c0:"
    assert [part["image_url"]["url"] for part in parts[1::2]] == [
        f"data:image/png;base64,{PNG_BASE64}",
        f"data:image/jpeg;base64,{JPEG_BASE64}",
    ]
    assert executor.handle([response["choices"][0]["message"], *messages]) == []


def test_responses_api_receives_images_in_function_output(executor):
    image_result, text_result = executor.handle(build_openai_response(IMAGE_CALLS))
    assert TypeAdapter(FunctionCallOutput).validate_python(image_result)["output"] == [
        {"type": "input_text", "text": IMAGE_TEXT},
        {"type": "input_image", "image_url": f"data:image/png;base64,{PNG_BASE64}"},
        {"type": "input_image", "image_url": f"data:image/jpeg;base64,{JPEG_BASE64}"},
    ]
    assert text_result["output"] == "2"


def test_anthropic_receives_images_in_tool_result(executor):
    [message] = executor.handle(build_anthropic_message(IMAGE_CALLS))
    adapter = TypeAdapter(ToolResultBlockParam)
    assert list(adapter.validate_python(message["content"][0])["content"]) == [
        {"type": "text", "text": IMAGE_TEXT},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG_BASE64}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": JPEG_BASE64}},
    ]


def test_gemini_receives_images_in_function_response(executor):
    [message] = executor.handle(build_gemini_response(IMAGE_CALLS))
    image_response, text_response = (part.function_response for part in Content.model_validate(message).parts)
    blobs = [part.inline_data for part in image_response.parts]
    assert [(blob.mime_type, blob.data) for blob in blobs] == [("image/png", PNG), ("image/jpeg", JPEG)]
    assert image_response.response["output"]["plots"] == ["[image 1]", "[image 2]"]
    assert text_response.parts is None


def test_images_that_api_would_reject_are_omitted_with_reason(create_executor):
    executor = create_executor(TOOLS)
    assert "[image omitted: it has 4,000,008 bytes" in get_text(executor, "get_images", count=1, size=4_000_000)
    [result] = executor.handle(build_openai_response([("get_images", {"count": 21, "size": 1})]))
    assert len(result["output"]) == 21
    assert result["output"][0]["text"].endswith('"[image 20]","[image omitted: the limit is 20 images in one result]"]')


def test_text_is_truncated_in_the_middle_at_100_000_characters(create_executor):
    executor = create_executor(TOOLS)
    assert get_text(executor, "repeat_text", count=99_992) == "start" + "x" * 99_992 + "end"
    text = get_text(executor, "repeat_text", count=1_000_000)
    head, count, tail = re.fullmatch(
        r"(startx+)\n\[toolrun truncated ([\d,]+) characters here]\n(x+end)", text
    ).groups()
    assert 99_990 < len(text) <= 100_000
    assert len(head) + int(count.replace(",", "")) + len(tail) == 1_000_008
    executor.max_result_characters = None
    assert len(get_text(executor, "repeat_text", count=1_000_000)) == 1_000_008


def test_limit_applies_to_data_errors_and_functions_and_keeps_denials(create_executor, write_file):
    write_file("private.txt", "")
    executor = create_executor(TOOLS, {"max_result_characters": 1000})
    [message] = executor.handle(build_gemini_response([("get_rows", {"count": 1000})]))
    [get_rows] = executor.functions(["get_rows"])
    denial_text = get_text(executor, "read_denied_file")
    output = message["parts"][0]["function_response"]["response"]["output"]
    for text in (output, get_rows(1000), get_text(executor, "raise_long_error"), denial_text):
        assert len(text) <= 1000
        assert "[toolrun truncated" in text
    assert "--allow-read" in denial_text
    assert get_rows(1) == [{"id": 0}]


def test_truncation_leaves_no_part_of_credential(create_executor):
    executor = create_executor(TOOLS, {"max_result_characters": 333}, env={"API_TOKEN": "Q" * 20 + "W" * 20})
    assert not re.search("[QW]", get_text(executor, "repeat_token"))


@pytest.mark.parametrize("limit", [0, -1, 1.5, "100", True])
def test_invalid_limit_is_rejected(project, limit):
    with pytest.raises(InvalidPolicy, match="max_result_characters"):
        Executor(max_result_characters=limit)


@given(st.lists(st.integers(0, 2000), min_size=1, max_size=5), st.integers(300, 3000))
def test_paragraphs_are_truncated_only_if_they_exceed_limit(lengths, limit):
    paragraphs = ["x" * length for length in lengths]
    text, whole_text = join_paragraphs(paragraphs, limit), "\n\n".join(paragraphs)
    assert len(text) <= limit
    assert (text == whole_text) == (len(whole_text) <= limit)
