"""`ToolsExecutionManager`, `LocalToolExecutor` and `BinaryToolExecutor`."""

import pytest

from support.package_samples import (
    ECHO_SOURCE,
    build_script_package,
    build_tar,
    build_zip,
    write_files,
)
from toolrun import (
    BinaryToolExecutor,
    LocalToolExecutor,
    ToolsExecutionManager,
    ToolsRegistrySDK,
)


def test_manager_isolates_instances_and_reuses_unregistered_names(registry_url):
    with ToolsExecutionManager(registry_url) as manager:
        manager.register("one", "text-stats", {"top_n": 1})
        manager.register("two", "text-stats", {"top_n": 2})
        assert [manager.execute(name, {"text": "a b"})["top_words"] for name in ("one", "two")] == [
            ["a"],
            ["a", "b"],
        ]
        manager.unregister("one")
        with pytest.raises(KeyError):
            manager.execute("one", {})
        manager.register("one", "weather-forecast", {})
        assert manager.execute("one", {"city": "Oslo"}) == {"city": "Oslo"}
        assert manager.get_instance_data("one") == ToolsRegistrySDK(registry_url).get_tool_by_id("weather-forecast")


def test_standalone_executors_accept_directory_archive_or_url(project, server):
    server.pages["/code"] = (200, build_zip({"code/function.py": ECHO_SOURCE}))
    for location in (write_files(project / "without-spec", {"function.py": ECHO_SOURCE}), f"{server.url}/code"):
        with LocalToolExecutor(location, "custom-id", {"model": "large"}) as tool:
            tool.init()
            assert tool.evaluate({"a": 1}) == {"a": 1}
            assert tool.execute_command("record", {})["model"] == "large"
    (project / "b.tar.gz").write_bytes(build_tar({"code/run": build_script_package()["code/run"]}, "gz"))
    with BinaryToolExecutor("b.tar.gz", "custom-id", {}) as tool:
        assert tool.execute({"a": 1})["tool_id"] == "custom-id"
