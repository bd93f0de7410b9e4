"""Stored grants of a tool that imports a project module only under `TYPE_CHECKING`."""

import pytest

from toolrun import ToolResolver

TOOL_SOURCE = """
    from typing import TYPE_CHECKING
    if TYPE_CHECKING:
        from models import Name

    def read(name: Name):
        return [type(name).__name__, open(name).read()]
"""
MODELS_SOURCE = "class Name(str): ..."


@pytest.fixture(autouse=True)
def tool_files(write_file):
    write_file("data.txt", "granted")
    write_file("tools.py", TOOL_SOURCE)


def compute_content_hash():
    with ToolResolver() as resolver:
        return resolver.find_tool("read").get_group(group_by_file=False).compute_content_hash()


def test_grant_covers_annotation_modules_and_is_outdated_when_one_changes(write_file, run_toolrun):
    write_file("models.py", MODELS_SOURCE)
    run_toolrun("grant", "read", "--allow-read", "data.txt")
    assert run_toolrun("run", "read", "name=data.txt").parse_json() == ["Name", "granted"]
    write_file("models.py", f"{MODELS_SOURCE}\n# edited")
    assert "has changed" in run_toolrun("run", "read", "name=data.txt", exit_code=1).stderr


def test_grant_without_annotation_modules_stays_valid_and_does_not_import_them(write_file, run_toolrun):
    content_hash = compute_content_hash()
    run_toolrun("grant", "read", "--allow-read", "data.txt")
    write_file("models.py", MODELS_SOURCE)
    assert compute_content_hash() == content_hash
    process = run_toolrun("run", "read", "name=data.txt")
    assert process.parse_json() == ["str", "granted"]
    assert "`Name` cannot be resolved" in process.stderr
    assert "run `toolrun grant` again" in process.stderr
    run_toolrun("grant", "read", "--allow-read", "data.txt")
    assert run_toolrun("run", "read", "name=data.txt").parse_json() == ["Name", "granted"]
