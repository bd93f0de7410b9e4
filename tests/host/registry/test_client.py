"""`ToolsRegistrySDK`, against a fake registry on loopback."""

import pytest

from support.package_samples import build_python_package, write_files
from toolrun.errors import SetupError, ToolNotFound
from toolrun.registry.client import ToolsRegistrySDK

CREDENTIAL_FIELDS = {"default_tool_usage_credentials": {"api_key": "canary"}}


def get_tool_ids(records):
    return [record["tool_id"] for record in records]


def test_each_client_method_uses_route_that_registry_serves(registry, project):
    client = ToolsRegistrySDK(registry.url + "/")
    package_files = build_python_package("a.v1", tool_tags=["text"], tool_search_description="C++ (fast)") | {
        "tool.md": "Hi"
    }
    assert client.create_tool(write_files(project, package_files))["tool_id"] == "a.v1"
    client.create_tool({"tool_id": "b", "tool_tags": ["math"], "tool_source_code_link": f"{registry.url}/b"})
    client.update_tool("b", {"tool_type": "local", "tool_metadata": {"author": "me"}})
    assert client.get_tool_by_id("a.v1")["tool_man_page_doc"] == "Hi"
    assert client.get_tool_by_id("b")["tool_source_code_link"] == f"{registry.url}/b"
    assert (
        get_tool_ids(client.list_all_tools()) == get_tool_ids(client.search_by_tags(["text", "math"])) == ["a.v1", "b"]
    )
    assert get_tool_ids(client.execute_query({"tool_type": "local"})) == ["b"]
    assert get_tool_ids(client.search_advanced(description="c++ (")) == ["a.v1"]
    assert get_tool_ids(client.search_advanced(["math"], "local", metadata={"author": "me"})) == ["b"]
    client.delete_tool("b")
    with pytest.raises(ToolNotFound):
        client.delete_tool("b")


def test_read_is_attempted_three_times_and_write_once(registry):
    registry.pages["/tools/a"] = (503, "")
    client = ToolsRegistrySDK(registry.url)
    for method, expected_request_count in [(client.get_tool_by_id, 3), (client.delete_tool, 4)]:
        with pytest.raises(SetupError, match="returned HTTP 503"):
            method("a")
        assert len(registry.requests) == expected_request_count


def test_unresponsive_registry_times_out(registry):
    registry.pages["/tools/a"] = lambda request: registry.stopped.wait(10) and None
    with pytest.raises(SetupError, match="timed out"):
        ToolsRegistrySDK(registry.url, timeout=0.1).get_tool_by_id("a")


def test_registry_error_message_is_included_with_credentials_redacted(registry):
    registry.pages["/tools/a"] = (400, {"error": "bad value canary"})
    with pytest.raises(SetupError, match=r"bad value \*\*\*"):
        ToolsRegistrySDK(registry.url).update_tool("a", CREDENTIAL_FIELDS)
