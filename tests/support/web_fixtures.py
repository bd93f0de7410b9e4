"""Fixtures for the tests that fetch from loopback servers."""

import pytest

from support.loopback_registry import FakeChatModel, FakeRegistry, LoopbackServer
from toolrun_runtimes.packages import http_client


@pytest.fixture(autouse=True)
def no_retry_delay_or_proxy(monkeypatch):
    monkeypatch.setattr(http_client, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1,127.0.0.2,localhost")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(cache):
    with LoopbackServer() as server:
        yield server


@pytest.fixture
def registry(cache):
    with FakeRegistry() as registry:
        yield registry


@pytest.fixture
def model(monkeypatch):
    with FakeChatModel() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        yield model
