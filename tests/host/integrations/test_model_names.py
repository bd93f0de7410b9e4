"""Checks the default and documented model names against the installed clients."""

import inspect
import re
from pathlib import Path
from typing import get_args

import anthropic.types
import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from google.genai import interactions
from openai.types.shared import chat_model

from toolrun.integrations.servicegrid.agent_tools import DEFAULT_MODEL

PROJECT_ROOT = Path(__file__).parents[3]
MODEL_NAME = re.compile(r"\b(?:gpt-\d|gemini-\d|claude-[a-z]+-\d)(?:[\w.-]*\w)?")


def list_documented_models():
    pages = [PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md")]
    return {name for page in pages for name in MODEL_NAME.findall(page.read_text())}


@pytest.mark.parametrize("model_name", sorted({DEFAULT_MODEL, *list_documented_models()}))
def test_model_is_known_to_its_client_and_not_deprecated(model_name):
    literals = (chat_model.ChatModel, get_args(anthropic.types.Model)[0], get_args(interactions.Model)[0])
    assert model_name in {name for literal in literals for name in get_args(literal)}
    # The openai package lists its deprecations only in the docstring of `ChatModel`.
    _, openai_deprecations = inspect.getsource(chat_model).split("Deprecated values:")
    assert f'"{model_name}"' not in openai_deprecations
    assert model_name not in DEPRECATED_MODELS
