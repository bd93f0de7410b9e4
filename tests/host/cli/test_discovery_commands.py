"""`toolrun list`, `info`, `discover` and `validate`."""

import json

import pytest

from toolrun import Executor
from toolrun.doctor.installation_checks import collect_load_failures

NOTES_SOURCE = '''
    notes = []
    def add_note(text: str):
        """Keep a note."""
        notes.append(text)
    def list_notes(): return notes
'''


def test_list_filters_by_source_and_reports_skipped_files(run_toolrun, write_file):
    write_file("tools/notes.py", NOTES_SOURCE)
    write_file("tools/bad.py", "def bad(:")
    process = run_toolrun("list", "--source", "local", "--json")
    assert [tool["name"] for tool in json.loads(process.stdout)] == ["add_note", "list_notes"]
    assert "bad.py, line 1" in process.stderr


def test_info_shows_shared_state_and_hides_env_values(run_toolrun, write_file):
    write_file("tools.py", NOTES_SOURCE)
    process = run_toolrun("info", "add_note", "--json", "--allow-env", "KEY=hunter2", "-v")
    details = json.loads(process.stdout)
    assert (details["shares_with"], details["state"]) == (["list_notes"], ["the variable `notes`"])
    assert (details["grants"], details["input_schema"]["required"]) == ({"env": ["KEY"]}, ["text"])
    assert "Resolved 'add_note' from source 'local-tools.py'" in process.stderr


def test_info_and_discover_show_shadowing_when_tool_fails_to_load(run_toolrun, write_file):
    write_file("tools.py", "from missing import tool\n@tool('text-stats')\ndef mine(): ...")
    process = run_toolrun("info", "text-stats")
    assert (process.returncode, "shadows:      toolrun" in process.stdout) == (5, True)
    assert "No module named 'missing'" in process.stderr
    sources = json.loads(run_toolrun("discover", "--json").stdout)["sources"]
    assert {"name": "toolrun", "tools": [], "shadowed": ["text-stats"]} in sources


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_validate_reports_missing_tools(run_toolrun, write_file, project, encoding):
    write_file("tools.py", NOTES_SOURCE)
    config = "roles:\r\n  café:\r\n    tools: [add_note, list_note]\r\n"
    (project / "agents.yaml").write_bytes(config.encode(encoding))
    process = run_toolrun("validate", "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["found"]) == (2, {"add_note": "local"})
    assert "Did you mean 'list_notes'" in report["missing"]["list_note"]


def test_validate_handles_exponentially_nested_yaml_aliases(run_toolrun, write_file):
    levels = "".join(f"l{level}: &l{level} {{tasks: [{f'*l{level - 1}, ' * 9}]}}\n" for level in range(1, 30))
    write_file("agents.yaml", f"l0: &l0 {{tools: [text-stats]}}\n{levels}agents: [*l29]")
    process = run_toolrun("validate")
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, "ok       text-stats (builtin)")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a: 1\n b: 2", "line 2"),
        ("- a", "must be a mapping"),
        ("[" * 5000, "too deeply"),
        ("a: !!python/name:os.getcwd", "line 1"),
    ],
    ids=range(4),
)
def test_validate_rejects_malformed_file(run_toolrun, write_file, text, expected_message):
    write_file("agents.yaml", text)
    process = run_toolrun("validate")
    assert (process.returncode, expected_message in process.stderr, "Traceback" in process.stderr) == (2, True, False)


def test_collect_load_failures_returns_each_tool_with_its_error(write_file):
    write_file("tools/notes.py", NOTES_SOURCE)
    write_file("tools/bad.py", "def bad(:")
    write_file("tools/missing_import.py", "import missing\ndef missing_import(): ...")
    with Executor() as executor:
        failures = dict(collect_load_failures(executor))
    assert list(failures) == [None, "missing_import"]
    assert "bad.py, line 1" in failures[None] and "No module named 'missing'" in failures["missing_import"]


def test_validate_reports_skipped_file_once(run_toolrun, write_file):
    write_file("tools.py", "def bad(:")
    write_file("agents.yaml", "tools: [one, two]")
    process = run_toolrun("validate")
    assert (process.stdout + process.stderr).count("tools.py, line 1") == 1
