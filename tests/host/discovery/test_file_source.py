"""Tools in local files, and fallback to later sources when a file is broken."""

import errno
import os

import pytest

from support.package_samples import build_python_package, write_files
from toolrun import Executor, InvalidArguments, SetupError, ToolRegistry, ToolResolver


@pytest.fixture
def fallback_registry():
    """A source after the local files that also provides the tool `search`."""
    registry = ToolRegistry()
    registry.register_function("search", lambda: "registered")
    return registry


@pytest.mark.parametrize(
    "files",
    [
        {"tools.py": "def search(:\n"},
        {"tools.py": "def other(): ...\nsearch = partial(other\n"},
        {"tools.py": "def search(): ...\n".encode("utf-16")},
        {"tools/web.py": "@tool('search')\ndef find(:\n"},
        {"tools.py": "from helper import search\n", "helper.py": "def search(:\n"},
        {"tools.py": "from helper import *\n", "helper.py": "def search(:\n"},
        {"tools.py": "def register(server):\n    @server.tool\n    def search(): ...\n"},
        {"tools/s/spec.json": '{"tool_id": "search",', "tools/s/code/function.py": ""},
    ],
)
def test_broken_local_tool_blocks_fallback_to_later_source(project, fallback_registry, files):
    write_files(project, files)
    resolver = ToolResolver(registry=fallback_registry)
    with pytest.raises(SetupError, match=r"\.py, line|spec\.json"):
        resolver.find_tool("search")
    assert "search" not in resolver.list_available()
    assert resolver.has_tool("text-stats")


@pytest.mark.parametrize("directory", ["ts", "text-stats"])
def test_unreadable_explicit_path_blocks_fallback_for_every_name(project, directory):
    write_files(project / directory, build_python_package() | {"spec.json": "{"})
    resolver = ToolResolver(directory)
    with pytest.raises(SetupError, match=r"spec\.json"):
        resolver.find_tool("text-stats")
    assert resolver.list_available() == {}


@pytest.mark.parametrize(("tools", "reason"), [(None, "SyntaxError"), ("typo.py", "does not exist")])
def test_fallback_after_skipped_path_logs_one_warning(write_file, caplog, tools, reason):
    write_file("tools.py", "def other(:\n")
    resolver = ToolResolver(tools)
    assert resolver.find_tool("text-stats") is resolver.find_tool("text-stats")
    (warning,) = caplog.messages
    assert "Using 'text-stats' from 'toolrun'" in warning and reason in warning


def test_declared_schema_of_local_class_is_enforced(write_file):
    write_file(
        "tools.py",
        """
        class BaseTool: ...
        class SelectSize(BaseTool):
            args_schema = {"type": "object", "properties": {"size": {"enum": ["s", "m"]}}}
            def run(self, size): return size
        """,
    )
    with Executor() as executor:
        assert executor.run("SelectSize", {"size": "s"}) == "s"
        with pytest.raises(InvalidArguments, match="size"):
            executor.run("SelectSize", {"size": "xl"})


def test_explicit_file_without_tools_is_reported(project):
    write_files(project, build_python_package())
    (problem,) = ToolResolver("code/function.py").problems()
    assert problem.endswith("function.py has no tools: to run a package, pass its directory")


@pytest.mark.parametrize(
    "files",
    [
        {"tools/echo.py": "def echo(): return 1"},
        {f"tools/echo/{name}": content for name, content in build_python_package().items()},
    ],
    ids=["source file", "package"],
)
def test_lookup_is_retried_after_file_descriptor_exhaustion(project, monkeypatch, files):
    def raise_emfile(*args, **kwargs):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    write_files(project, files)
    resolver = ToolResolver()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", raise_emfile)
        with pytest.raises(SetupError, match=os.strerror(errno.EMFILE)):
            resolver.find_tool("echo")
    assert resolver.find_tool("echo").source == "local"
