"""Detection, validation and hashing of package directories."""

import pytest

from support.package_samples import ECHO_SOURCE, build_python_package, build_script_package, write_files
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import is_package, load_package_tool


@pytest.mark.parametrize("name", ["spec.json", "code"])
def test_symlink_outside_package_is_rejected(project, name):
    external_package = write_files(project / "outside", build_python_package())
    package = write_files(
        project / "package", {path: content for path, content in build_python_package().items() if name not in path}
    )
    (package / name).symlink_to(external_package / name)
    with pytest.raises(SetupFailure, match="resolves outside"):
        load_package_tool(package, "local").get_group(False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (build_python_package(), True),
        (build_script_package(), True),
        ({"code/function.py": ECHO_SOURCE}, True),
        ({"function.py": ECHO_SOURCE}, True),
        ({"function.py": "def add(a, b): ..."}, False),
        ({"spec.json": "{}", "tools.py": ""}, False),
        ({"code/notes.txt": ""}, False),
    ],
)
def test_package_directory_is_distinguished_from_source_files(project, files, expected):
    assert is_package(write_files(project, files)) is expected


@pytest.mark.parametrize("has_code_symlink", [False, True])
def test_package_without_code_directory_rejects_secret_files(project, has_code_symlink):
    write_files(project, {"function.py": ECHO_SOURCE, ".env.example": ""})
    if has_code_symlink:
        (project / "code").symlink_to(".")
    assert load_package_tool(project, "local").get_group(False).tool_names == ("project",)
    write_files(project, {".env": "KEY=canary"})
    with pytest.raises(SetupFailure, match=r"could read '\.env'"):
        load_package_tool(project, "local").get_group(False)


def test_symlink_to_ancestor_directory_is_rejected(project):
    (write_files(project, {"function.py": ECHO_SOURCE}) / "tools").symlink_to(".")
    with pytest.raises(SetupFailure, match="ancestor directories"):
        load_package_tool(project / "tools", "local")


def test_python_package_is_stateful_and_binary_is_stateless(project):
    python_package = load_package_tool(
        write_files(project / "a", build_python_package(tool_runtime_type="Python3 ", permissions={"env": ["KEY"]})),
        "local",
    )
    binary_package = load_package_tool(write_files(project / "b", build_script_package()), "local")
    assert python_package.get_group(False).state_descriptions and not binary_package.get_group(False).state_descriptions
    assert python_package.get_requested_permissions() == {"env": ["KEY"]}


@pytest.mark.parametrize("name", ["code/function.py", "code/data/new", "code/__pycache__/function.pyc"])
def test_code_change_updates_group_key_and_content_hash(project, name):
    package = load_package_tool(write_files(project, build_python_package()), "local")
    group = package.get_group(False)
    key, digest = group.key, group.compute_content_hash()
    assert (package.get_group(False).key, package.get_group(False).compute_content_hash()) == (key, digest)
    write_files(project, {name: "changed"})
    assert package.get_group(False).key != key
    assert package.get_group(False).compute_content_hash() != digest
