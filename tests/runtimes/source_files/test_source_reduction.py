"""Parsing of large source files in bounded memory."""

import ast
import subprocess
import sys

import pytest

from toolrun import Executor
from toolrun_runtimes.source_files import ast_parsing, source_reduction
from toolrun_runtimes.source_files.ast_parsing import SourceParseError, parse_source
from toolrun_runtimes.source_files.scanner import scan_source
from toolrun_runtimes.source_files.symbols import SymbolTable

PADDING = "#" * ast_parsing.MAX_UNREDUCED_SOURCE_BYTES + "\n"
STRINGS = "".join(f"'name_{index}',\n" for index in range(100))
# Unlike `ru_maxrss`, `VmHWM` does not include the memory of the parent process.
PEAK_MEMORY_SCRIPT = """
import re, toolrun
assert toolrun.ToolResolver().find_tool("count_items").get_group(False).state_descriptions == ()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def analyze_source(source):
    scan_result = scan_source.__wrapped__(source)
    symbols = SymbolTable(parse_source(source), scan_result.imports).by_name
    return scan_result, {name: (symbol.container_depth, set(symbol.references)) for name, symbol in symbols.items()}


def test_large_literal_is_analyzed_in_bounded_memory(write_file):
    write_file("tools.py", f"ITEMS = [{'1,' * 100_000}]\ndef count_items(): return len(ITEMS)")
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT])) < 70 * 1024


def test_worker_loads_every_element(write_file):
    write_file("tools.py", f"{PADDING}NAMES = [{STRINGS}]\ndef count_names(): return len(NAMES)")
    with Executor() as executor:
        assert executor.run("count_names") == 100


@pytest.mark.parametrize(
    "statement",
    [
        f"DATA = [{STRINGS} [1], [[1]], [2], other, {STRINGS}]",
        f"DATA = ({STRINGS} ([]), ([],), {STRINGS})",
        f"DATA = [{STRINGS} 'é\\N{{BULLET}}', '''],\n''', f'{{other}}', f'{{DATA.pop()}}', 1]  # ],",
        "DATA = {" + "'é': Point(1, -2.5), # comment\r\n" * 50 + "'b': [other], **other}",
        f"DATA = [{STRINGS} lambda a, b: 1, lambda c, b: 1, 1]",
        f"DATA = [{STRINGS} __import__('first'), __import__('second'), 1]",
        f"DATA = [{STRINGS} 1]\nlazy import json",
        f"__all__ = [{STRINGS} 'last', 'other']",
        "TOOLS: dict = {" + "".join(f"'name_{index}': lambda: 1," for index in range(50)) + "}",
        "from langchain.tools import Tool\nTOOLS = ["
        + STRINGS.replace("'n", "Tool('n").replace(",", ", other),")
        + "]",
    ],
    ids=lambda statement: statement[-30:],
)
def test_reduction_does_not_change_analysis(monkeypatch, statement):
    source = f"{PADDING}def other(): ...\n{statement}\ndef last(): return DATA[0]".encode()
    reduced_analysis = analyze_source(source)
    monkeypatch.setattr(ast_parsing, "MAX_UNREDUCED_SOURCE_BYTES", len(source))
    assert reduced_analysis == analyze_source(source)


def test_defaults_and_declared_encoding_are_preserved():
    source = f"# coding: latin-1\n{PADDING}def select(names=[{STRINGS} 'é']): ...".encode("latin-1")
    assert ast.dump(parse_source(source)) == ast.dump(ast.parse(source))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name\n" * 1000, "line 502: .*limit of 1,000 tokens"),
        ("x = " + "f'{" * 9 + "1" + "}'" * 9, "line 2: .*nested f-strings"),
        ("x = 'unterminated", "line 2: SyntaxError"),
        ("x = 1)", "line 2: SyntaxError"),
        ("x = '\0'", "null bytes"),
        ("# coding: hex", "not a text encoding"),
    ],
    ids=["token limit", "nested f-strings", "unterminated string", "unmatched bracket", "null byte", "binary codec"],
)
def test_invalid_large_source_is_rejected(monkeypatch, text, expected_message):
    monkeypatch.setattr(source_reduction, "MAX_TOKEN_COUNT", 1000)
    with pytest.raises(SourceParseError, match=expected_message):
        parse_source((PADDING + text).encode())
