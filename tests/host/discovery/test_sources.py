"""Custom `ToolSource` objects."""

import pytest

from support.resolver_samples import FUNCTIONS_SOURCE
from toolrun import (
    ToolError,
    ToolResolver,
    ToolSource,
    ToolSourceRegistry,
)


class FlakySource:
    """A source whose first lookup raises an exception."""

    name = "flaky"

    def __init__(self):
        self.requested_names = []

    def lookup(self, name):
        self.requested_names.append(name)
        if len(self.requested_names) == 1:
            raise ImportError("transient failure")
        return (lambda path: open(path).read()) if name == "read_file" else None


def test_custom_source_caches_misses_but_not_exceptions(write_file):
    write_file("tools.py", FUNCTIONS_SOURCE)
    source = FlakySource()
    assert isinstance(source, ToolSource)
    with ToolResolver(sources=[source]) as resolver:
        assert [resolver.has_tool(name) for name in ("read_file", "read_file", "add", "add")] == [
            False,
            True,
            False,
            False,
        ]
        assert source.requested_names == ["read_file", "read_file", "add"]
        assert resolver.list_available() == {}
        with pytest.raises(ToolError):
            resolver.resolve("read_file")("tools.py")


def test_custom_source_composes_with_default_sources(write_file):
    write_file("tools.py", FUNCTIONS_SOURCE)
    defaults = ToolResolver().default_sources()
    assert defaults[0].lookup("add")(1) == 3
    with ToolResolver(sources=[FlakySource(), *defaults]) as resolver:
        assert resolver.resolve("add")(1) == 3
        assert resolver.has_tool("read_file")
    source_registry = ToolSourceRegistry(discover_entry_points=False)
    source_registry.register("flaky", FlakySource)
    resolver = ToolResolver(source_registry=source_registry)
    assert [resolver.has_tool("read_file"), resolver.has_tool("read_file")] == [False, True]


@pytest.mark.parametrize("method_name", ["add", "run", "describe"])
def test_function_instead_of_name_gets_error_with_remedy(create_executor, method_name):
    with pytest.raises(TypeError, match=r"must be a string, not builtin_function_or_method.*register_function"):
        getattr(create_executor(""), method_name)(len)
