"""A suggested grant works in the next run, and an unrelated denial is not suggested."""

import pytest

from toolrun import SetupError, ToolError

TOOL_SOURCE = "import os, pathlib, tempfile, time, uuid\ndef act():\n    {}"


@pytest.mark.parametrize(
    ("statement", "expected_grant"),
    [
        ("pathlib.Path('.state/runs', uuid.uuid4().hex[:8]).mkdir(parents=True)", ".state/"),
        ("os.mkdir(f'runs/{uuid.uuid4()}')", "runs/"),
        ("tempfile.mkdtemp(prefix='job-', dir='runs')", "runs/"),
        ("open(f'runs/report-{time.time_ns()}.txt', 'w').close()", "runs/"),
        ("open('runs/report-2.txt', 'w').close()", "runs/report-2.txt"),
        ("os.mkdir('output')", "output/"),
    ],
)
def test_suggested_write_grant_works_in_next_run(create_executor, write_file, statement, expected_grant):
    write_file("runs/earlier.txt", "")
    with pytest.raises(ToolError) as exc_info:
        create_executor(TOOL_SOURCE.format(statement)).run("act")
    assert [denial.grant for denial in exc_info.value.denied] == [expected_grant]
    assert create_executor(TOOL_SOURCE.format(statement), write=[expected_grant]).call("act").denied == ()


def test_directory_created_for_grant_can_be_created_by_tool_only_once(create_executor, project):
    executor = create_executor(TOOL_SOURCE.format("os.mkdir('output')"), write=["output/"])
    executor.run("act")
    assert list((project / "output").iterdir()) == []
    with pytest.raises(ToolError, match="FileExistsError"):
        executor.run("act")


@pytest.mark.parametrize(
    ("statement", "expected_grants"),
    [
        ("from json import missing", []),
        ("import missing_module", []),
        ("raise ImportError('settings.toml is needed')", ["settings.toml"]),
        ("raise ValueError('no settings')", ["settings.toml"]),
    ],
)
def test_import_error_suggests_only_grants_that_it_names(create_executor, write_file, statement, expected_grants):
    write_file("settings.toml", "")
    source = f"try: open('settings.toml')\nexcept OSError: pass\n{statement}\ndef act(): pass"
    with pytest.raises(SetupError) as exc_info:
        create_executor(source).run("act")
    assert [denial.grant for denial in exc_info.value.denied] == expected_grants
