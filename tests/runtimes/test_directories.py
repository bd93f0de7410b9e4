"""Resolution of the XDG directories."""

import pytest

from toolrun_runtimes.directories import get_cache_directory, get_config_directory, get_data_directory


@pytest.mark.parametrize(
    ("get_directory", "variable", "default_path"),
    [
        (get_cache_directory, "XDG_CACHE_HOME", ".cache"),
        (get_config_directory, "XDG_CONFIG_HOME", ".config"),
        (get_data_directory, "XDG_DATA_HOME", ".local/share"),
    ],
)
def test_only_absolute_xdg_variable_overrides_default_directory(
    get_directory, variable, default_path, tmp_path, monkeypatch
):
    monkeypatch.delenv("TOOLRUN_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "custom"))
    assert get_directory() == tmp_path / "custom/toolrun"
    for ignored_value in ("", "relative"):
        monkeypatch.setenv(variable, ignored_value)
        assert get_directory() == tmp_path / default_path / "toolrun"


@pytest.mark.parametrize("has_passwd_entry", [True, False])
def test_relative_home_does_not_resolve_to_working_directory(has_passwd_entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", "relative")
    if not has_passwd_entry:
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert not get_config_directory().is_relative_to(tmp_path)
