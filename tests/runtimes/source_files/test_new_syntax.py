"""Tools that use Python 3.15 syntax, on a host with any supported Python version."""

import ast
import json
import subprocess
import sys

import pytest

from support.interpreters import require_python
from support.package_samples import build_python_package, write_files
from toolrun import Executor, SetupError, ToolError, ToolResolver
from toolrun_runtimes.source_files.ast_parsing import SourceParseError
from toolrun_runtimes.source_files.scanner import scan_source
from toolrun_worker.loaders.new_syntax import rewrite_new_syntax

SCRIPT_METADATA = '# /// script\n# requires-python = ">=3.15"\n# ///\n'
PYPROJECT = '[project]\nname = "sample"\nrequires-python = ">=3.15"\n'
FLATTEN_SOURCE = 'def flatten(rows: list[list[int]]):\n    """Flatten rows."""\n    return [*row for row in rows]\n'


def run_cli(*argv):
    return subprocess.run([sys.executable, "-m", "toolrun", *argv], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "equivalent"),
    [
        ("lazy import a.b as c", "import a.b as c"),
        ("é = 'é'; lazy from . import (\n  a)", "é = 'é'; from . import (\n  a)"),
        ("if x: lazy \\\n  import a\r\ny = 1", "if x: import \\\n  a\ny = 1"),
        ("f(*a async for a in b)", "f(a async for a in b)"),
        ("[ # comment\n *[*c for c in a] for a in b]", "[\n [c for c in a] for a in b]"),
        ("{**a for a in b}", "{0: a for a in b}"),
        ("f'({[*a for a in b]}) for'", "f'({[a for a in b]}) for'"),
        ("match x:\n case +1 | [+2.5, 1+2j]: y = +1", "match x:\n case 1 | [2.5, 1+2j]: y = +1"),
        ("from lazy import lazy\nlazy = [*a, [b for b in c]]\n'lazy import a'", None),
    ],
)
def test_rewrite_changes_only_new_syntax_and_preserves_line_numbers(source, equivalent):
    rewritten, replacements = rewrite_new_syntax(source.encode())
    actual, expected = ast.parse(rewritten), ast.parse(equivalent or source)
    assert ast.dump(actual) == ast.dump(expected)
    assert actual.body[-1].end_lineno == expected.body[-1].end_lineno
    assert bool(replacements) == bool(equivalent)


@pytest.mark.parametrize("broken_line", ["def broken(:", "x = 'unterminated", "[*a, b for a in c]", "lazy x", ")"])
def test_invalid_syntax_is_reported_at_its_line(broken_line):
    with pytest.raises(SourceParseError, match="line 2: SyntaxError"):
        scan_source(f"lazy import json\n{broken_line}\n".encode())


@pytest.mark.parametrize("declaration", ["script metadata", "pyproject", "pyproject and requirements", "option"])
@pytest.mark.parametrize("is_in_imported_module", [False, True])
def test_tool_with_new_syntax_is_listed_described_and_run(write_file, declaration, is_in_imported_module):
    require_python("3.15")
    write_file("rows.py", FLATTEN_SOURCE)
    source = "lazy from rows import flatten\n" if is_in_imported_module else FLATTEN_SOURCE
    write_file("tools.py", SCRIPT_METADATA * (declaration == "script metadata") + source)
    if "pyproject" in declaration:
        write_file("pyproject.toml", PYPROJECT)
    if "requirements" in declaration:
        write_file("requirements.txt", "")
    with Executor(python="3.15" if declaration == "option" else None) as executor:
        assert executor.resolver.list_available()["flatten"] == "Flatten rows."
        assert executor.describe("flatten").input_schema["required"] == ["rows"]
        assert executor.run("flatten", {"rows": [["1"], [2]]}) == [1, 2]


def test_cli_commands_and_stored_grant_support_new_syntax(write_file):
    require_python("3.15")
    write_file("data.txt", "granted")
    write_file(
        "tools.py", SCRIPT_METADATA + "lazy from pathlib import Path\ndef read(path: Path): return path.read_text()"
    )
    assert json.loads(run_cli("list", "--source", "local", "--json").stdout)[0]["name"] == "read"
    assert json.loads(run_cli("info", "read", "--json").stdout)["input_schema"]["required"] == ["path"]
    assert run_cli("run", "read", "path=data.txt").returncode != 0
    assert run_cli("grant", "read", "--allow-read", "data.txt").returncode == 0
    assert "granted" in run_cli("run", "read", "path=data.txt").stdout


@pytest.mark.parametrize("manifest", ["script metadata", "pyproject"])
def test_package_runs_on_its_required_python(project, manifest):
    require_python("3.15")
    source = "lazy import json\nclass AgentSpaceV1Tool:\n def __init__(*a): ...\n def execute(*a): return json.dumps(1)"
    files = build_python_package("dump", SCRIPT_METADATA * (manifest == "script metadata") + source) | {
        "code/requirements.txt": ""
    }
    write_files(project / "dump", files | ({"code/pyproject.toml": PYPROJECT} if manifest == "pyproject" else {}))
    with Executor(project / "dump") as executor:
        assert executor.run("dump") == "1"


def test_older_worker_reports_unsupported_feature_and_required_version(write_file):
    write_file("rows.py", FLATTEN_SOURCE)
    write_file("tools/top_level.py", "lazy import json\ndef top_level(): ...")
    write_file("tools/deferred.py", "def deferred(load: bool):\n    if load:\n        import rows\n    return 1")
    with Executor(python=require_python("3.14")) as executor:
        with pytest.raises(SetupError, match=r"top_level.py, line 1: a lazy import needs Python 3.15.*--python 3.15"):
            executor.run("top_level")
        assert executor.run("deferred", {"load": False}) == 1
        with pytest.raises(ToolError, match=r"unpacking in a comprehension needs Python 3.15.*requires-python"):
            executor.run("deferred", {"load": True})


def test_missing_project_python_logs_warning_and_tool_runs(write_file, caplog):
    write_file("pyproject.toml", PYPROJECT.replace("3.15", "3.99"))
    write_file("tools.py", "def get_one(): return 1")
    with Executor() as executor:
        assert executor.run("get_one") == 1
    assert "requires Python >=3.99" in caplog.text


@pytest.mark.parametrize("header", ["lazy ", "__lazy_modules__ = ['store', 'packaging']\n"])
def test_lazy_imports_count_for_requirements_and_shared_state(write_file, header):
    write_file("requirements.txt", "packaging")
    write_file("store.py", "notes = []")
    write_file("tools/add.py", f"{header}from store import notes\ndef add(note): notes.append(note)")
    write_file("tools/count.py", f"{header}import store, packaging\ndef count(): return len(store.notes)")
    with ToolResolver() as resolver:
        group = resolver.find_tool("add").get_group(group_by_file=False)
    assert set(group.tool_names) == {"add", "count"}
    assert str(group.get_requirements()) == "packaging"


def test_lazily_imported_decorator_marks_tool():
    source = b"lazy from langchain_core.tools import tool as mark\n@mark('named')\ndef first(): ...\ndef second(): ..."
    assert [tool.name for tool in scan_source(source).tools] == ["named"]
