"""`[tool.uv.sources]`, workspaces, Poetry's sources, and a requirement on toolrun."""

import subprocess

import pytest
from uv import find_uv_bin

from support.package_index import build_source_tree
from support.package_samples import write_files
from toolrun import Executor, Policy, SetupError, ToolResolver
from toolrun_runtimes.environments import read_declared_requirements

PATH_SOURCE = "[tool.uv.sources]\ncore = {path = 'libs/core'}"
GIT_SOURCE = "[tool.uv.sources]\ncore = {git = 'https://user:hunter2@example.invalid/core'}"
VERSION_TOOL = "import core\ndef get_version():\n    return core.VERSION\n"


@pytest.fixture(autouse=True)
def publish_namesake(package_index):
    """Publish an unrelated package that has the name of the project's source."""
    package_index.add_wheel("core", "9.0")


@pytest.fixture
def write_project(write_file):
    """`write_project(tables, *dependencies)` writes a pyproject.toml, and a tool that imports `core`."""

    def write_project_files(tables, *dependencies, tool=VERSION_TOOL):
        write_file("tools.py", tool)
        header = "[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.10'\n"
        write_file("pyproject.toml", f"{header}dependencies = {list(dependencies)}\n{tables}")

    return write_project_files


def write_package(directory, name="core", **options):
    return write_files(directory, build_source_tree(name, has_static_metadata=True, **options))


def call_tool(**options):
    with Executor(**options) as executor:
        return executor.run("get_version")


def compute_grant_hash():
    return ToolResolver().find_tool("get_version").get_group(group_by_file=True).compute_grant_hash()


def test_path_source_is_built_from_only_python_files_and_documents(write_project, project):
    list_files = (
        "module = 'VERSION = ' + repr(sorted(f for _, _, files in os.walk('.') for f in files if 'pyc' not in f))"
    )
    directory = write_package(project / "libs/core", pre_build_code=list_files)
    names = [".env", "README.md", "LICENSE", "data.csv", "pkg/a.py", "pkg/keys.json", ".git/hook.py", "README.db"]
    write_files(directory, dict.fromkeys(names, ""))
    (project.parent / "outside.py").touch()
    (directory / "outside.py").symlink_to(project.parent / "outside.py")
    (directory / "secrets.py").symlink_to(".env")
    write_project(PATH_SOURCE, "core")
    assert call_tool() == ["LICENSE", "README.md", "a.py", "backend.py", "pyproject.toml"]


def test_path_source_is_subject_to_install_policy(write_project, project):
    write_package(project / "libs/core")
    write_project(PATH_SOURCE, "core")
    with pytest.raises(SetupError, match=r"Policy\(install=\['core'\]\)"):
        call_tool(policy=Policy(install=False))
    assert call_tool(policy=Policy(install=["core"])) == "1.0"


def test_changed_path_source_is_rebuilt_and_changes_grant_hash(write_project, project, write_file):
    write_package(project / "libs/core")
    write_project(PATH_SOURCE, "core")
    original_hash = compute_grant_hash()
    assert call_tool() == "1.0"
    write_file("libs/core/notes.txt", "")
    assert compute_grant_hash() == original_hash
    write_package(project / "libs/core", version="2.0")
    assert compute_grant_hash() != original_hash
    assert call_tool() == "2.0"


def test_lock_and_skipped_sources_do_not_change_grant_hash(write_project, write_file, project):
    write_project("", "core", "toolrun")
    original_hash = compute_grant_hash()
    write_project(f"{GIT_SOURCE}\ntoolrun = {{path = '../toolrun'}}", "core", "toolrun")
    write_file("uv.lock", "version = 1")
    assert compute_grant_hash() == original_hash
    assert str(read_declared_requirements([project / "tools.py"], project, True)) == "core\npython >=3.10\ntoolrun"


def test_workspace_member_is_built_as_dependency_of_another_member(write_project, project, tmp_path, caplog):
    write_package(project / "libs/core")
    write_package(project / "libs/facade", "facade", requires=["core"])
    sources = "[tool.uv.sources]\ncore = {workspace = true}\nfacade = {workspace = true}"
    write_project(f"[tool.uv.workspace]\nmembers = ['libs/*']\n{sources}", "facade")
    subprocess.run([find_uv_bin(), "lock", "-q", f"--cache-dir={tmp_path}/uv"], cwd=project, check=True)
    assert call_tool() == "1.0"
    assert not caplog.text


def test_member_outside_the_root_needs_consent(write_project, write_file, project, monkeypatch):
    directory = write_package(project / "libs/core")
    write_package(project / "libs/facade", "facade", requires=["core"])
    write_project("[tool.uv.workspace]\nmembers = ['libs/*']\n[tool.uv.sources]\ncore = {workspace = true}")
    monkeypatch.chdir(write_file("libs/facade/tools.py", VERSION_TOOL).parent)
    with pytest.raises(SetupError, match=f"outside the project root.*--with 'core @ {directory.as_uri()}'"):
        call_tool()
    assert call_tool(requirements=[f"core @ {directory.as_uri()}"]) == call_tool(requirements=["../core"]) == "1.0"


@pytest.mark.parametrize(
    "tables",
    [
        GIT_SOURCE,
        "[tool.uv.sources]\nCore = [{index = 'private', marker = \"os_name == 'posix'\"}]",
        "[tool.uv.sources]\ncore = {workspace = true}",
        "[tool.poetry.dependencies]\ncore = {source = 'private'}",
        PATH_SOURCE,
    ],
)
def test_imported_package_with_unavailable_source_is_an_error(write_project, package_index, tables):
    write_project(tables, "core")
    with pytest.raises(SetupError, match=r"pyproject.toml, line 5 takes core from .* pass --with") as error:
        call_tool()
    assert "hunter2" not in str(error.value)
    assert not package_index.requests


def test_skipped_source_is_not_installed_as_a_dependency(write_project, package_index, caplog):
    package_index.add_wheel("plugin", requires=["core"])
    tool = "import plugin\ntry:\n    import core\nexcept ImportError:\n    core = None\ndef get_version(): return core"
    write_project(GIT_SOURCE, "core", "plugin", tool=tool)
    assert call_tool() is None
    assert "takes core from a git repository" in caplog.text


@pytest.mark.parametrize("declaration", ["script", "poetry", "file URL", "wheel", "requirements.txt"])
def test_other_declarations_of_a_path_source(write_project, write_file, project, package_index, declaration):
    directory = write_package(project / "libs/core")
    if declaration == "script":
        block = f"/// script\ndependencies = ['core']\n{PATH_SOURCE}\n///"
        write_file("tools.py", "".join(f"# {line}\n" for line in block.splitlines()) + VERSION_TOOL)
    elif declaration == "poetry":
        write_project("[tool.poetry.dependencies]\ncore = {path = 'libs/core', develop = true}")
    elif declaration == "file URL":
        write_project("", f"core @ {directory.as_uri()}")
    elif declaration == "wheel":
        wheel_path = package_index.add_wheel("core").move_into(project)
        write_project(f"[tool.uv.sources]\ncore = {{path = '{wheel_path.name}'}}", "core")
    else:
        write_project(PATH_SOURCE)
        write_file("requirements.txt", "core")
    assert call_tool() == "1.0"


def test_requirement_on_toolrun_is_skipped_unless_imported(write_project, package_index, caplog):
    sources = "[tool.uv.sources]\ntoolrun = {git = 'https://example.invalid/toolrun'}"
    write_project(sources, "core", "toolrun[mcp]", tool=f"{VERSION_TOOL}if __name__ == '__main__':\n    import toolrun")
    assert call_tool(policy=Policy(install=["core"])) == "9.0"
    assert not caplog.text
    assert not any("toolrun" in path for path in package_index.requests)
    write_project(sources, "core", "toolrun", tool=f"from toolrun import Policy\n{VERSION_TOOL}")
    with pytest.raises(SetupError, match="takes toolrun from a git repository"):
        call_tool()


@pytest.mark.parametrize("broken_file", ["pyproject.toml", "backend.py"])
def test_broken_path_source_blocks_only_its_importers(write_project, write_file, project, caplog, broken_file):
    write_package(project / "libs/core")
    write_package(project / "libs/facade", "facade", requires=["broken"])
    write_package(project / "libs/broken", "broken")
    write_file(f"libs/broken/{broken_file}", "[")
    sources = f"{PATH_SOURCE}\nfacade = {{path = 'libs/facade'}}\nbroken = {{path = 'libs/broken'}}"
    write_project(sources, "core", "facade")
    assert call_tool() == "1.0"
    assert "broken" in caplog.text
    write_project(sources, "core", "facade", tool=f"import broken\n{VERSION_TOOL}")
    with pytest.raises(SetupError, match="libs/broken"):
        call_tool()


def test_dependencies_of_path_source_are_subject_to_install_policy(write_project, project, package_index):
    package_index.add_wheel("leaf")
    write_files(project / "libs/core", build_source_tree("core", requires=["leaf", "absent; extra == 'test'"]))
    write_project(PATH_SOURCE, "core")
    assert call_tool() == call_tool(policy=Policy(install=["core", "leaf"])) == "1.0"
    with pytest.raises(SetupError, match=r"path source core requires leaf.*install=\['core', 'leaf'\]"):
        call_tool(policy=Policy(install=["core"]))


def test_exported_path_in_requirements_file_refers_to_its_source(write_project, write_file, project):
    write_package(project / "libs/core")
    write_project(PATH_SOURCE, "core")
    write_file("requirements.txt", "-e .\n-e ./libs/core")
    assert call_tool() == "1.0"


def test_version_range_does_not_apply_to_a_path_source(write_project, project):
    write_package(project / "libs/core")
    write_package(project / "libs/facade", "facade", requires=["core>=2"])
    write_project(f"{PATH_SOURCE}\nfacade = {{path = 'libs/facade'}}", "facade")
    assert call_tool() == "1.0"
