"""The settings that are passed to uv."""

import os
from pathlib import Path

import pytest

from toolrun_runtimes.environments import prepare_environment
from toolrun_runtimes.launch import SetupFailure


def test_system_config_no_config_flag_and_relative_find_links_are_honored(
    package_index, prepare_venv, evaluate_in_venv, monkeypatch, tmp_path
):
    package_index.add_wheel("sample", "1.0")
    (wheel_directory := tmp_path / "system/uv/wheels").mkdir(parents=True)
    newer_wheel = package_index.add_wheel("sample", "2.0")
    newer_wheel.rename(wheel_directory / newer_wheel.name)
    wheel_directory.with_name("uv.toml").write_text("find-links = ['./wheels']")
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"{tmp_path}/missing:{tmp_path}/system")
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "2.0"
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "1.0"
    monkeypatch.setenv("UV_FIND_LINKS", os.path.relpath(wheel_directory))
    assert evaluate_in_venv(prepare_venv("sample"), "sample", "sample.VERSION") == "2.0"


def test_relative_index_path_resolves_in_directory_with_space(
    package_index, read_requirements, create_setup_options, monkeypatch, tmp_path
):
    wheel, requirement_set = package_index.add_wheel("sample"), read_requirements("sample")
    (directory := tmp_path / "my project/idx/sample").mkdir(parents=True)
    wheel.rename(directory / wheel.name)
    (directory / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    monkeypatch.chdir(directory.parent.parent)
    monkeypatch.setenv("UV_INDEX", "local=./idx")
    assert prepare_environment(requirement_set, create_setup_options())


def test_exclude_newer_package_setting_is_honored(package_index, prepare_venv):
    package_index.add_wheel("sample")
    config_path = Path(os.environ["XDG_CONFIG_HOME"], "uv/uv.toml")
    config_path.parent.mkdir(parents=True)
    config_path.write_text("exclude-newer-package = {sample = '2001-01-01T00:00:00Z'}")
    with pytest.raises(SetupFailure, match="sample"):
        prepare_venv("sample")
    config_path.unlink()
    assert prepare_venv("sample")


def test_index_credentials_are_used_and_omitted_from_errors_and_venvs(package_index, prepare_venv, monkeypatch):
    package_index.password = "hunter2"
    package_index.add_wheel("sample", requires=["leaf"])
    package_index.add_sdist("leaf")
    monkeypatch.setenv("UV_DEFAULT_INDEX", package_index.url.replace("//", "//user:hunter2@"))
    files = [path for path in Path(prepare_venv("sample").prefix).parent.rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)
    monkeypatch.setenv("UV_DEFAULT_INDEX", package_index.url.replace("//", "//hunter2:hunter2@") + "/hunter2")
    with pytest.raises(SetupFailure, match="401") as error:
        prepare_venv("sample")
    assert "hunter2" not in str(error.value)


def test_user_uv_toml_configures_index_but_not_link_mode(
    package_index, prepare_venv, evaluate_in_venv, monkeypatch, tmp_path
):
    package_index.add_wheel("sample")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    config_path = Path(os.environ["XDG_CONFIG_HOME"], "uv/uv.toml")
    config_path.parent.mkdir(parents=True)
    config_path.write_text(f"link-mode = 'symlink'\n[[index]]\nurl = '{package_index.url}'\ndefault = true\n")
    environment = prepare_venv("sample")
    assert evaluate_in_venv(environment, "sample, os", "os.path.islink(sample.__file__)") == "False"


def test_project_files_and_options_cannot_configure_uv(
    package_index, prepare_venv, write_file, project, monkeypatch, caplog
):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(project / ".cache"))
    package_index.add_wheel("sample")
    write_file("uv.toml", f"extra-index-url = ['{package_index.url}/untrusted']")
    write_file(".python-version", "2.7")
    prepare_venv(f"--extra-index-url {package_index.url}/untrusted\nsample")
    assert not [path for path in package_index.requests if "untrusted" in path]
    assert "Ignoring --extra-index-url" in caplog.text


def test_changing_index_invalidates_cached_venv(package_index, prepare_venv, monkeypatch):
    package_index.add_wheel("sample")
    prepare_venv("sample")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{package_index.url}/empty")
    with pytest.raises(SetupFailure, match="not found"):
        prepare_venv("sample")
