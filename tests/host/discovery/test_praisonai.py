"""Tools of installed PraisonAI packages."""

from toolrun import ToolResolver


def test_package_installed_later_is_found_without_invalidation(write_file, project, monkeypatch):
    write_file("site-packages/other.py", "")
    monkeypatch.syspath_prepend(project / "site-packages")
    with ToolResolver() as resolver:
        assert not resolver.has_tool("ping")
        write_file("site-packages/praisonai_tools/tools/net.py", "def ping(): return 'pong'")
        assert resolver.resolve("ping")() == "pong"
        assert resolver.list_available_sources()["ping"] == "external"
