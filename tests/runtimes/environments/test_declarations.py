"""PEP 723 blocks, and the choice between a block and a manifest."""

import pytest

from toolrun_runtimes.environments import (
    RequirementSet,
    read_declared_requirements,
    read_package_requirements,
    read_script_metadata,
)
from toolrun_runtimes.launch import SetupFailure

SCRIPT_BLOCK = '# /// script\n# requires-python = ">=3.10"\n#\n# dependencies = [\n#   "Six >= 1.16",\n# ]\n# ///\n'


def test_script_block_takes_precedence_over_manifest(write_file, project):
    write_file("requirements.txt", "idna")
    assert (
        str(read_declared_requirements([write_file("tools.py", SCRIPT_BLOCK)], project, True))
        == "python >=3.10\nsix>=1.16"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \r\n", "\r"])
def test_script_block_is_parsed_with_any_encoding_and_newline(project, encoding, newline):
    (project / "tools.py").write_bytes((SCRIPT_BLOCK + "# café\n").replace("\n", newline).encode(encoding))
    assert read_script_metadata(project / "tools.py") == {
        "requires-python": ">=3.10",
        "dependencies": ["Six >= 1.16"],
    }


def test_permissions_only_script_block_does_not_override_manifest(write_file, project):
    write_file("requirements.txt", "idna")
    tool_path = write_file("tools.py", '# /// script\n# [tool.toolrun]\n# env = ["KEY"]\n# ///\n')
    assert read_script_metadata(tool_path) == {"tool": {"toolrun": {"env": ["KEY"]}}}
    assert str(read_declared_requirements([tool_path], project, True)) == "idna"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n\n# /// script\n# dependencies = []\nimport os\n", "line 3: .* not closed"),
        ("pass\n# /// script\n# dependencies = six\n# ///\n", "invalid TOML.*line 3"),
        ('# /// script\n# dependencies = "six"\n# ///\n', "Expected `array`.*dependencies"),
        ('# /// script\n# dependencies = [\n# "a",\n# "b=1"]\n# ///\n', "line 4: not a valid requirement"),
        ('# /// script\n# requires-python = "3.11"\n# ///\n', "line 2: not a valid range"),
        ("# /// script\n# a = " + "[" * 5000 + "\n# ///\n", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_script_block_error_has_file_and_line(project, source, message):
    (project / "tools.py").write_text(source)
    with pytest.raises(SetupFailure, match=f"tools.py.*{message}"):
        read_declared_requirements([project / "tools.py"], project, False)


def test_manifest_is_skipped_without_third_party_imports(write_file, project):
    write_file("requirements.txt", "not valid at all")
    assert read_declared_requirements([write_file("tools.py", "import os")], project, False) == RequirementSet()


def test_nearest_manifest_with_declarations_is_used(write_file, read_tool_requirements):
    write_file("requirements.txt", "outer")
    write_file("a/pyproject.toml", "[project]\ndependencies = ['inner']")
    write_file("a/b/pyproject.toml", "[tool.ruff]\nline-length = 80")
    assert str(read_tool_requirements("a/b/tools.py")) == "inner"


def test_manifest_above_root_is_ignored(project, read_tool_requirements):
    (project.parent / "requirements.txt").write_text("six")
    assert read_tool_requirements() == RequirementSet()


def test_requirements_of_grouped_files_are_merged(write_file, project):
    write_file("requirements.txt", "idna")
    files = [
        write_file("a.py", SCRIPT_BLOCK),
        write_file("b.py", ""),
        write_file("c.py", SCRIPT_BLOCK.replace("3.10", "3.11")),
    ]
    assert str(read_declared_requirements(files, project, True)) == "idna\npython >=3.10\npython >=3.11\nsix>=1.16"


def test_package_requirements_file_takes_precedence_over_script_block(write_file, project):
    write_file("requirements.txt", "outside")
    write_file("code/function.py", SCRIPT_BLOCK)
    assert "six" in str(read_package_requirements(project / "code"))
    write_file("code/requirements.txt", "idna")
    assert str(read_package_requirements(project / "code")) == "idna"


@pytest.mark.parametrize("separator", ["", "\n", "import os\n"])
def test_two_script_blocks_are_rejected(write_file, project, separator):
    block = "# /// script\n# dependencies = []\n# ///\n"
    with pytest.raises(SetupFailure, match=r"tools.py has two `# /// script` blocks, at lines 1 and [45]"):
        read_declared_requirements([write_file("tools.py", block + separator + block)], project, True)
