"""`RegistrySource`: lookup, record validation and the cache for outages."""

import logging
import stat

import pytest

from support.package_samples import build_python_package, read_files, write_files
from toolrun.errors import SetupError
from toolrun.registry.source import RegistrySource
from toolrun_runtimes.launch import SetupFailure

CREDENTIAL_FIELDS = {"default_tool_usage_credentials": {"api_key": "canary"}}


@pytest.mark.parametrize("name", ["", "..", "../assets/0.zip", "a?b", "a\r\nX: y"])
def test_tool_id_that_could_alter_route_is_never_sent(registry, name):
    assert RegistrySource(registry.url).find_tool(name) is None
    assert not registry.requests


@pytest.mark.parametrize(
    ("page", "expected_message"),
    [
        ((500, {"error": "canary"}), "returned HTTP 500"),
        ((200, "<html>canary</html>"), "did not return JSON"),
        ((200, ["canary"]), "did not return the record"),
        ((200, {"tool_id": "other", **CREDENTIAL_FIELDS}), "did not return the record"),
        ((200, {"tool_id": "a", "default_tool_usage_credentials": "canary"}), "must be an object"),
    ],
)
def test_invalid_response_raises_error_without_credentials(registry, page, expected_message):
    registry.pages["/tools/a"] = page
    with pytest.raises(SetupError, match=expected_message) as error:
        RegistrySource(f"http://me:canary@{registry.url[7:]}").find_tool("a")
    assert "canary" not in str(error.value)


@pytest.mark.parametrize("link", ["{}", "file://{}", "package", "archives/../package", ""])
def test_remote_record_cannot_refer_to_local_path(registry, project, link):
    local_path = write_files(project / "package", build_python_package())
    registry.add_package(build_python_package(), tool_source_code_link=link.format(local_path))
    with pytest.raises(SetupFailure, match="cannot refer to a local file"):
        RegistrySource(registry.url).find_tool("echo").get_group(False)


def test_fetched_tool_works_during_outage_and_cached_credentials_are_private(registry, cache, caplog):
    caplog.set_level(logging.DEBUG)
    registry.add_package(build_python_package(**CREDENTIAL_FIELDS))
    code_directory = RegistrySource(registry.url).find_tool("echo").get_code_directory()
    registry.stop()
    assert RegistrySource(registry.url).find_tool("echo").get_code_directory() == code_directory
    assert "The registry is unavailable" in caplog.text and "canary" not in caplog.text
    (credentials_file,) = [cache / name for name, content in read_files(cache).items() if b"canary" in content]
    assert stat.S_IMODE(credentials_file.stat().st_mode) == 0o600
    with pytest.raises(SetupError, match="cannot be reached"):
        RegistrySource(registry.url).find_tool("never-fetched")


def test_deleted_tool_is_not_served_from_cache_during_outage(registry):
    registry.add_package(build_python_package())
    assert RegistrySource(registry.url).find_tool("echo")
    registry.records.clear()
    assert RegistrySource(registry.url).find_tool("echo") is None
    registry.stop()
    with pytest.raises(SetupError):
        RegistrySource(registry.url).find_tool("echo")


def test_listing_downloads_no_code_and_skips_invalid_record(registry):
    registry.add_package(build_python_package())
    registry.add_package(build_python_package("broken", tool_tags="text"))
    assert [tool.name for tool in RegistrySource(registry.url).list_definitions()] == ["echo"]
    assert len(registry.requests) == 1
