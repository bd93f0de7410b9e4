"""Tools and sources that plugins declare as entry points."""

import sys

import pytest

from toolrun import ToolResolver, ToolSourceRegistry

PLUGIN_SOURCE = '''
    import os

    def to_upper(text: str):
        """Convert text to upper case."""
        return text.upper()

    class Source:
        name = "numbers"

        def lookup(self, name):
            if name == "broken":
                raise ImportError("missing dependency")
            can_read_secret = "PLUGIN_SECRET" in os.environ
            return (lambda: [7, can_read_secret]) if name == "seven" else None
'''


@pytest.fixture(params=["site-packages", "editable"])
def installed_plugin(request, write_file, project, monkeypatch):
    write_file(f"{request.param}/sample_plugin.py", PLUGIN_SOURCE)
    write_file(
        "site-packages/sample_plugin-1.dist-info/entry_points.txt",
        """
        [praisonai.tools]
        to_upper = sample_plugin:to_upper
        text-stats = sample_plugin:to_upper
        [praisonai.tool_sources]
        numbers = sample_plugin:Source
        """,
    )
    for directory in ("site-packages", request.param):
        monkeypatch.syspath_prepend(project / directory)
    monkeypatch.setenv("PLUGIN_SECRET", "1")
    yield
    assert "sample_plugin" not in sys.modules


def test_plugin_tool_is_listed_and_runs_but_does_not_shadow_builtin(installed_plugin):
    with ToolResolver() as resolver:
        assert resolver.list_available_sources() == {"text-stats": "builtin", "to_upper": "registered"}
        assert resolver.resolve("to_upper")(text="a") == "A"


def test_plugin_lookup_runs_in_worker(installed_plugin, caplog):
    with ToolResolver() as resolver:
        assert resolver.resolve("seven")() == [7, False]
        assert [resolver.resolve("eight"), resolver.resolve("broken")] == [None, None]
    assert "missing dependency" in caplog.text
    assert not ToolResolver(source_registry=ToolSourceRegistry(discover_entry_points=False)).has_tool("seven")
