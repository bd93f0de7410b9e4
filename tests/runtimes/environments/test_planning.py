"""Selection of the interpreter, and requirements that are omitted or added because of a tool's imports."""

import os
import sys
from pathlib import Path

import msgspec
import pytest

from toolrun import Executor, Policy, SetupError, ToolError
from toolrun_runtimes.environments import RequirementSet, build_budget
from toolrun_runtimes.environments.interpreters import list_allowed_versions, list_matching_pythons
from toolrun_runtimes.formatting import log_warning_once
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.source_files.tool import SourceFileSet

HOST_VERSION = "{}.{}".format(*sys.version_info)
FAILING_BUILD = {"pre_build_code": "raise SystemExit('no compiler')"}


@pytest.fixture(autouse=True)
def reset_warnings():
    log_warning_once.cache_clear()


@pytest.fixture
def prepare_tool(package_index, write_file, project, create_setup_options):
    """`prepare_tool(imports, requirements, **options)` returns the Python version and the installed packages."""
    # No worker starts on another interpreter, so it needs only a package with this name.
    package_index.add_wheel("msgspec", msgspec.__version__)

    def prepare_tool_environment(imports="", requirements=None, **options):
        if requirements is not None:
            write_file("requirements.txt", requirements)
        path = write_file("tools.py", f"{imports}\ndef get_one(): return 1\n")
        [tool] = SourceFileSet(str(project)).find_tools(str(path), "local")
        tool.mark_exposed()
        launch_spec = tool.get_group(True).build_launch_spec(create_setup_options(**options))
        directories = Path(launch_spec.venv.site_packages[0]).glob("*.dist-info")
        return launch_spec.interpreter.minor_version, sorted(path.name.partition("-")[0] for path in directories)

    return prepare_tool_environment


def add_native_wheel(package_index, name, python_version):
    tag = f"cp{python_version.replace('.', '')}"
    package_index.add_wheel(name, tag=f"{tag}-{tag}-linux_{os.uname().machine}")


@pytest.mark.parametrize("template", ["{}\n", "# comment\n\ncpython@{}\n3.99\n", "{}.999"])
def test_python_version_file_selects_interpreter(prepare_tool, write_file, other_python_version, template, caplog):
    write_file(".python-version", template.format(other_python_version))
    assert prepare_tool() == (other_python_version, [])
    assert (f"uv python install {other_python_version}.999" in caplog.text) == template.endswith("999")


def test_option_and_requires_python_precede_python_version_file(prepare_tool, write_file, other_python_version, caplog):
    write_file(".python-version", other_python_version)
    assert prepare_tool(python=HOST_VERSION)[0] == HOST_VERSION
    write_file("pyproject.toml", f'[project]\nrequires-python = "=={HOST_VERSION}.*"')
    assert prepare_tool()[0] == HOST_VERSION
    assert "does not satisfy `requires-python" in caplog.text


def test_requires_python_next_to_requirements_file_selects_older_interpreter(
    prepare_tool, package_index, write_file, other_python_version
):
    package_index.add_wheel("sample")
    write_file("pyproject.toml", f'[project]\nrequires-python = "=={other_python_version}.*"')
    assert prepare_tool("import sample", "sample") == (other_python_version, ["sample"])


@pytest.mark.parametrize(
    ("content", "warning"),
    [("3.99", "uv python install 3.99"), ("./python", "must contain a version"), ("3.8", "must contain a version")],
)
def test_unusable_python_version_file_warns(
    prepare_tool, write_file, write_fake_python, project, caplog, content, warning
):
    write_fake_python(project / "python", project / "executed")
    write_file(".python-version", content)
    assert prepare_tool()[0] == HOST_VERSION
    assert warning in caplog.text
    assert not (project / "executed").exists()


def test_pinned_tool_without_requirements_does_not_need_index(
    prepare_tool, package_index, write_file, other_python_version, caplog
):
    next(package_index.directory.glob("msgspec/*")).unlink()
    write_file(".python-version", other_python_version)
    assert prepare_tool()[0] == HOST_VERSION
    assert f"Falling back from Python {other_python_version}" in caplog.text


@pytest.mark.parametrize("sdist_options", [None, {}, {"has_static_metadata": True}], ids=["none", "dynamic", "static"])
def test_interpreter_with_wheels_is_selected_once_and_before_any_build(
    prepare_tool, package_index, other_python_version, sdist_options
):
    add_native_wheel(package_index, "sample", other_python_version)
    if sdist_options is not None:
        package_index.add_sdist("sample", **FAILING_BUILD, **sdist_options)
    assert prepare_tool("import sample", "sample") == (other_python_version, ["sample"])
    package_index.requests.clear()
    assert prepare_tool("import sample, other") == (other_python_version, ["sample"])
    assert not package_index.requests


def test_fixed_interpreter_is_kept_and_error_suggests_other(prepare_tool, package_index, other_python_version):
    add_native_wheel(package_index, "sample", other_python_version)
    package_index.add_sdist("sample", **FAILING_BUILD)
    with pytest.raises(SetupFailure, match=rf"(?s)no compiler.*pass `--python {other_python_version}`"):
        prepare_tool("import sample", "sample", python=HOST_VERSION)


@pytest.mark.parametrize("has_sdist", [False, True])
def test_error_has_command_that_installs_interpreter_with_wheels(
    prepare_tool, package_index, monkeypatch, tmp_path, has_sdist
):
    for variable in ("UV_PYTHON_INSTALL_DIR", "PYENV_ROOT", "MISE_DATA_DIR", "ASDF_DATA_DIR", "PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert [python.minor_version for python in list_matching_pythons(RequirementSet())] == [HOST_VERSION]
    add_native_wheel(package_index, "sample", "3.12")
    if has_sdist:
        package_index.add_sdist("sample", **FAILING_BUILD)
    with pytest.raises(SetupFailure, match=r"run `uv python install 3\.12`\."):
        prepare_tool("import sample", "sample")


def test_allowed_versions_follow_requires_python():
    assert list_allowed_versions(RequirementSet(requires_python=">=3.11.4,<3.13")) == ["3.12", "3.11"]


def test_unrelated_requirements_are_skipped_once_and_others_are_kept(prepare_tool, package_index, caplog):
    package_index.add_wheel("sample")
    package_index.add_wheel("plugin")
    package_index.add_wheel("rival", requires=["sample>1"])
    package_index.add_sdist("broken", **FAILING_BUILD)
    imports = "import sample\ntry: import absent\nexcept ImportError: pass"
    requirements = "rival\nabsent\ninvalid=1\nsample\nbroken\nplugin\nremote @ https://example.com/remote.zip"
    assert prepare_tool(imports, requirements) == (HOST_VERSION, ["plugin", "sample"])
    for expected_text in ("Skipping rival, absent, broken,", "Skipping remote,", "line 3: not a valid requirement"):
        assert expected_text in caplog.text
    package_index.requests.clear()
    assert prepare_tool(imports) == (HOST_VERSION, ["plugin", "sample"])
    assert not package_index.requests
    with pytest.raises(SetupFailure, match="absent"):
        prepare_tool("import sample, absent, other")


@pytest.mark.parametrize(
    ("imports", "requirements", "message"),
    [
        ("import PIL.Image", "sample\nPillow", "pillow"),
        ("import yaml", "sample\nPyYAML=6", "line 2: not a valid requirement"),
        ("import remote", "git+https://example.com/team/remote.git", "a URL or a path"),
        ("import other", f"sample==1.0 --hash=sha256:{'0' * 64}\nabsent", "Hash mismatch"),
        ("# /// script\n# dependencies = ['absent']\n# ///\nimport other", "", "absent"),
    ],
)
def test_needed_requirement_is_not_skipped(prepare_tool, package_index, imports, requirements, message):
    package_index.add_wheel("sample")
    with pytest.raises(SetupFailure, match=message):
        prepare_tool(imports, requirements)


def test_invalid_dependency_in_pyproject_is_skipped(prepare_tool, package_index, write_file):
    package_index.add_wheel("sample")
    write_file("pyproject.toml", '[project]\ndependencies = ["sample", "invalid=1"]')
    assert prepare_tool("import sample")[1] == ["sample"]


def test_nothing_is_skipped_if_index_rejects_credentials(prepare_tool, package_index):
    package_index.add_wheel("sample")
    package_index.password = "secret"
    with pytest.raises(SetupFailure, match="Cannot install sample"):
        prepare_tool("import other", "sample")


def test_skipped_url_is_not_replaced_by_package_from_index(prepare_tool, package_index):
    package_index.add_wheel("sample", requires=["remote"])
    package_index.add_wheel("remote")
    assert prepare_tool("import sample", "sample\nremote @ https://example.com/remote.zip")[1] == ["sample"]


def test_denied_requirement_is_skipped_but_still_constrains(prepare_tool, package_index):
    package_index.add_wheel("sample", requires=["leaf"])
    package_index.add_wheel("leaf", "1.0")
    package_index.add_wheel("leaf", "2.0", requires=["absent_from_1"])
    package_index.add_wheel("absent_from_1")
    package_index.add_wheel("plugin")
    assert prepare_tool("import sample", "sample\nleaf<2\nplugin", install=("sample",))[1] == ["leaf", "sample"]


def test_undeclared_framework_is_installed_unless_provided_or_denied(prepare_tool, package_index, caplog):
    package_index.add_wheel("langchain_core")
    package_index.add_wheel("vendored", files={"langchain_core/__init__.py": ""})
    package_index.add_wheel("requests")
    imports = "import requests\nfrom langchain_core.tools import tool"
    assert prepare_tool(imports)[1] == ["langchain_core"]
    assert prepare_tool(imports, install=False)[1] == []
    assert "Policy(install=['langchain-core'])" in caplog.text
    assert prepare_tool(imports, "vendored")[1] == ["vendored"]


def test_open_webui_toolkit_gets_only_the_shipped_libraries_that_it_imports(package_index, write_file):
    package_index.add_wheel("beautifulsoup4", files={"bs4.py": ""})
    package_index.add_wheel("unlisted")
    source = """
        import bs4

        class Tools:
            def import_unlisted(self):
                import unlisted
    """
    write_file("tools.py", source)
    with Executor("tools.py") as executor, pytest.raises(ToolError, match=r"right one, add:\n  --with unlisted"):
        executor.run("import_unlisted")
    assert {path.split("/")[1] for path in package_index.requests} == {"beautifulsoup4"}


@pytest.mark.parametrize(
    ("module_name", "expected_suffix"),
    [("yaml", "add:\n  --with pyyaml"), ("os.absent", "`import` statement"), ("winreg", "`import` statement")],
)
def test_missing_module_error_ends_with_option_to_paste(write_file, module_name, expected_suffix):
    write_file("tools.py", f"import {module_name}\ndef get_one(): return 1")
    with Executor("tools.py", policy=Policy(install=False)) as executor, pytest.raises(SetupError) as error:
        executor.run("get_one")
    assert str(error.value).endswith(expected_suffix)


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("path", ["/unrelated/", "/unrelated/unrelated-1.0.tar.gz"])
def test_index_failure_is_not_cached_as_omission(prepare_tool, package_index, monkeypatch, path, status):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    package_index.add_wheel("sample")
    package_index.add_sdist("unrelated", has_static_metadata=True)
    package_index.error_statuses[path] = status
    with pytest.raises(SetupFailure, match=str(status)):
        prepare_tool("import sample", "sample\nunrelated")
    assert not Path(os.environ["TOOLRUN_CACHE_DIR"], "plans").exists()


@pytest.mark.parametrize("path", ["/msgspec/", "/native/native-1.0-{0}-{0}-linux_{1}.whl"])
def test_index_failure_does_not_select_interpreter(
    prepare_tool, package_index, monkeypatch, other_python_version, path
):
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    add_native_wheel(package_index, "native", other_python_version)
    package_index.add_sdist("native", has_static_metadata=True)
    package_index.error_statuses[path.format(f"cp{other_python_version.replace('.', '')}", os.uname().machine)] = 503
    with pytest.raises(SetupFailure, match="503"):
        prepare_tool("import native", "native")
    package_index.error_statuses.clear()
    assert prepare_tool("import native") == (other_python_version, ["native"])


def test_killed_build_is_skipped_but_not_cached(prepare_tool, package_index):
    package_index.add_wheel("sample")
    package_index.add_sdist("unrelated", pre_build_code="os.kill(os.getpid(), 9)")
    assert prepare_tool("import sample", "sample\nunrelated")[1] == ["sample"]
    assert not Path(os.environ["TOOLRUN_CACHE_DIR"], "plans").exists()


def test_unrelated_build_is_stopped_once_and_does_not_block_the_tool(prepare_tool, package_index, monkeypatch, caplog):
    monkeypatch.setattr(build_budget, "MAX_UNRELATED_BUILD_SECONDS", 1)
    package_index.add_wheel("sample")
    package_index.add_wheel("plugin")
    package_index.add_sdist("slow", pre_build_code="import signal; signal.pause()")
    assert prepare_tool("import sample", "slow\nsample\nplugin")[1] == ["plugin", "sample"]
    assert "pass --with slow" in caplog.text
    package_index.requests.clear()
    assert prepare_tool("import sample")[1] == ["plugin", "sample"]
    assert not package_index.requests


@pytest.mark.parametrize(("module_name", "requires"), [("sample", ["native"]), ("sample, unknown", [])])
def test_build_that_the_tool_may_need_is_not_limited(prepare_tool, package_index, monkeypatch, module_name, requires):
    monkeypatch.setattr(build_budget, "MAX_UNRELATED_BUILD_SECONDS", 0)
    package_index.add_wheel("sample", requires=requires)
    package_index.add_sdist("native")
    assert prepare_tool(f"import {module_name}", "sample\nnative==1.0")[1] == ["native", "sample"]


def test_imported_package_of_default_dependency_group_is_installed(prepare_tool, package_index, write_file):
    for name in ("sample", "linter", "docs"):
        package_index.add_wheel(name)
    package_index.add_wheel("sample", "2.0", requires=["linter"])
    groups = "dev = ['linter', {include-group = 'Test'}]\ntest = ['sample<2', {include-group = 'dev'}]\ndocs = ['docs']"
    write_file("pyproject.toml", f"[project]\nname = 'app'\n[dependency-groups]\n{groups}")
    assert prepare_tool("import sample, docs\ntry: import linter\nexcept ImportError: pass")[1] == ["sample"]
    assert prepare_tool("import sample", install=False)[1] == []
