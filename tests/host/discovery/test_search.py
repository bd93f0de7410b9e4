"""Full-text search over tools."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun.discovery import search
from toolrun.discovery.search import ToolIndex


def build_tool(name, description="", *tags):
    return SimpleNamespace(name=name, description=description, tags=tags)


INDEX = ToolIndex(
    [
        build_tool("weather-forecast", "The weather in a city, for the days to come", "météo"),
        build_tool("text-stats", "Count words"),
        build_tool("getStockPrice"),
        build_tool("notes", "Keep notes on the weather"),
    ]
)


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("How many words are in this paragraph?", ["text-stats"]),
        ("counting a word", ["text-stats"]),
        ("weather", ["weather-forecast", "notes"]),
        ("METEO", ["weather-forecast"]),
        ("stock prices", ["getStockPrice"]),
        ('name: "zebra" NEAR(*', []),
        ("", []),
    ],
)
def test_tools_are_ranked_by_name_description_and_tags(query, expected_names):
    assert [tool.name for tool in INDEX.search_tools(query)] == expected_names


@given(st.text(st.characters()))
def test_query_is_never_parsed_as_fts5_syntax(query):
    assert "text-stats" in [tool.name for tool in INDEX.search_tools(f"count {query}")]


def test_frequent_term_affects_score_without_adding_candidates(monkeypatch):
    monkeypatch.setattr(search, "_MAX_SCORED_TOOLS", 3)
    tools = [build_tool("a", "resize video"), build_tool("b", "resize image")]
    tools += [build_tool(f"t{index}", "crop image" if index < 5 else "unrelated text") for index in range(20)]
    assert [tool.name for tool in ToolIndex(tools).search_tools("resize image")] == ["b", "a"]
