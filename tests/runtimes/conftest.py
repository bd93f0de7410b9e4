"""Fixtures for the tests of all runtimes."""

import pytest

from support.package_index import PackageIndex


@pytest.fixture
def package_index(tmp_path, monkeypatch, empty_cache):
    """A loopback server that is configured as the user's only Python index and npm registry."""
    package_index = PackageIndex(tmp_path / "index")
    monkeypatch.setenv("UV_DEFAULT_INDEX", package_index.url)
    monkeypatch.setenv("npm_config_registry", package_index.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield package_index
    package_index.close()
