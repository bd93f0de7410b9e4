"""Reading and parsing of source files, including malformed ones."""

import ast
import codecs
import gc

import pytest

from toolrun import Executor, SetupError, ToolNotFound, ToolResolver

GREET_SOURCE = 'def greet(name: str):\n    """Say héllo."""\n    return f"héllo {name}"\n'


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + GREET_SOURCE.encode(),
        GREET_SOURCE.replace("\n", "\r\n").encode(),
        GREET_SOURCE.replace("    ", "\t").encode(),
        b"# -*- coding: latin-1 -*-\n" + GREET_SOURCE.encode("latin-1"),
        GREET_SOURCE.encode() + b"invalid_escape = '\\d'",
    ],
)
@pytest.mark.filterwarnings("error")
def test_bom_crlf_tabs_and_declared_encoding_are_accepted(project, content):
    (project / "mes outils.v2").mkdir()
    (project / "mes outils.v2" / "é t.py").write_bytes(content)
    with Executor("mes outils.v2") as executor:
        assert executor.list()[0].description == "Say héllo."
        assert executor.run("greet", {"name": "Zoë"}) == "héllo Zoë"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"x = 1\ndef bad(:\n", "line 2: SyntaxError"),
        (GREET_SOURCE.encode("utf-16"), "save it as UTF-8"),
        (b"# coding: punycode\n", "save it as UTF-8"),
        (b"x = '\0'", "null bytes"),
        (b"x = '\xe9'", "line 1"),
        (b"#" * (5 * 2**20 + 1), "size limit of 5 MiB"),
        (b"x = " + b"-" * 100_000 + b"1", "nested too deeply"),
        (b"x = 1" + b" + 1" * 70_000, "nested too deeply"),
        (b"x = " + b"[" * 1000, "too many nested"),
    ],
    ids=[
        "syntax error",
        "utf-16",
        "punycode",
        "null byte",
        "invalid utf-8",
        "too large",
        "deep unary",
        "deep binary",
        "deep brackets",
    ],
)
def test_unparsable_file_is_reported_and_other_tools_are_listed(write_file, content, expected_message):
    write_file("tools/good.py", "def good(): ...")
    write_file("tools/bad.py", "").write_bytes(content)
    resolver = ToolResolver()
    assert [tool.name for tool in resolver.list_definitions() if tool.source == "local"] == ["good"]
    with pytest.raises(SetupError, match=f"tools/bad.py.*{expected_message}"):
        resolver.find_tool("bad")
    with pytest.raises(ToolNotFound, match=f"Skipped: .*{expected_message}"):
        resolver.find_tool("other")


def test_deeply_nested_ast_is_analyzed_without_recursion_error(write_file):
    elif_chain = "".join(f" elif x == {index}: return N\n" for index in range(500))
    write_file("tools.py", f"N = 1{' + 1' * 700}\ndef a(x: int{' | int' * 700}):\n if x: pass\n{elif_chain}")
    resolver = ToolResolver()
    assert resolver.find_tool("a").get_group(False).state_descriptions == ()
    assert resolver.resolve("a").__name__ == "a"


def test_parsing_is_reentrant_from_gc_callback(write_file):
    write_file("tools.py", "".join(f"def tool_{index}(a, b): return [a, b]\n" for index in range(100)))

    def parse_during_gc(phase, info):
        ast.parse("1")

    gc.callbacks.append(parse_during_gc)
    try:
        assert len(ToolResolver().get_local_callables()) == 100
    finally:
        gc.callbacks.remove(parse_during_gc)
