"""The module-level functions and their default resolvers."""

import contextvars

import toolrun
from toolrun import (
    ToolResolver,
)


def test_same_tool_name_in_two_directories_resolves_separately(write_file, project, monkeypatch):
    def create_resolvers(tenant):
        write_file(f"{tenant}/tools.py", f"def get_tenant(): return {tenant!r}")
        monkeypatch.chdir(project / tenant)
        return ToolResolver(), toolrun.resolve_tool("get_tenant")

    context = contextvars.Context()
    (first_resolver, first_default_proxy), (second_resolver, second_default_proxy) = (
        context.run(create_resolvers, tenant) for tenant in "ab"
    )
    assert [
        first_resolver.resolve("get_tenant")(),
        first_default_proxy(),
        second_resolver.resolve("get_tenant")(),
        second_default_proxy(),
    ] == [*"aabb"]


def test_default_resolver_is_cached_per_context_until_reset(write_file):
    write_file("tools.py", "def old(): ...")
    assert "old" in toolrun.list_available()
    write_file("tools.py", "def new(): ...")
    assert toolrun.resolve_many(["new"]) == []
    assert contextvars.Context().run(toolrun.resolve_tool, "new")
    toolrun.reset_default_resolver()
    assert toolrun.resolve_tool("new")
    toolrun.reset_default_resolver()
