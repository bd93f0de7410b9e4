"""A declared approval is enforced on each interface that a model uses. The tools here need no framework."""

import asyncio
import importlib
import json
import os
import sys

import pytest
from mcp import Client, StdioServerParameters

from toolrun import CallRefused, ToolRegistry, ToolResolver

TOOLS_SOURCE = """
import os

deleted = []

def delete(name: str):
    deleted.append(name)
    return "deleted"

def list_deleted():
    return deleted

delete.requires_approval = os.sep == "/"
list_deleted.requires_approval = False
"""


def handle_calls(executor, *calls):
    tool_calls = [
        {"id": str(index), "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return [message["content"] for message in executor.handle(tool_calls)]


@pytest.mark.parametrize("scope", ["file", "call"])
def test_model_call_is_refused_without_approval_and_recorded(create_executor, scope):
    records = []
    executor = create_executor(TOOLS_SOURCE, {"after_call": records.append}, scope=scope)
    refusal, listing = handle_calls(executor, ("delete", {"name": "a"}), ("list_deleted", {}))
    assert "needs approval" in refusal and "--approve delete" in refusal
    assert listing == "[]"
    assert [type(record.error) for record in records if record.tool == "delete"] == [CallRefused]
    assert executor.functions(["delete"])[0]("a").startswith("Error: `delete` was not run")
    assert executor.run("delete", {"name": "a"}) == "deleted"


def test_approve_call_decides_each_call_in_order(create_executor):
    decisions = {"a": True, "b": False, "c": "yes", "d": True}
    executor = create_executor(TOOLS_SOURCE, {"approve_call": lambda name, arguments: decisions[arguments["name"]]})
    replies = handle_calls(executor, *(("delete", {"name": name}) for name in decisions), ("list_deleted", {}))
    assert ["not approved" in reply for reply in replies[:4]] == [False, True, True, False]
    assert json.loads(replies[4]) == ["a", "d"]


def test_awaitable_decision_approves_nothing(create_executor):
    executor = create_executor(TOOLS_SOURCE, {"approve_call": lambda name, arguments: asyncio.Future()})
    with pytest.raises(TypeError, match="synchronous"):
        handle_calls(executor, ("delete", {"name": "a"}))
    assert executor.run("list_deleted") == []


def test_proxy_function_needs_approval(write_file):
    write_file("tools.py", TOOLS_SOURCE)
    with ToolResolver() as resolver, pytest.raises(CallRefused):
        resolver.resolve("delete")("a")
    with ToolResolver(approve_call=lambda name, arguments: arguments == {"name": "a"}) as resolver:
        assert resolver.resolve("delete")("a") == "deleted"


@pytest.mark.parametrize(("options", "is_refused"), [([], True), (["--approve", "list_deleted,delete"], False)])
def test_serve_runs_only_approved_tools(write_file, options, is_refused):
    write_file("tools.py", TOOLS_SOURCE)

    async def call_delete():
        argv = ["-m", "toolrun", "serve", *options]
        async with Client(StdioServerParameters(command=sys.executable, args=argv, env=dict(os.environ))) as client:
            return await client.call_tool("delete", {"name": "a"})

    assert asyncio.run(call_delete()).is_error is is_refused


def test_declaration_is_read_through_methods_partials_and_wrappers(create_executor):
    source = """
        import functools

        class Wrapper:
            def __init__(self, **options): vars(self).update(options)

        class Service:
            def delete(self): ...
            delete.needs_approval = True

            @classmethod
            def requires_approval(cls): ...

        class Admin:
            needs_approval = True
            def reset(self): ...

        def _drop(table): ...
        _drop.needs_approval = True
        def _confirm(): ...
        def _disable(): ...

        service, admin = Service(), Admin()
        drop = functools.partial(_drop, "users")
        confirmed = Wrapper(name="confirmed", func=_confirm, approval=True)
        disabled = Wrapper(name="disabled", func=_disable, enabled=False)
        TOOLS = [service.delete, service.requires_approval, admin.reset, drop, confirmed, disabled]
    """
    executor = create_executor(source)
    replies = handle_calls(executor, *((name, {}) for name in ("delete", "reset", "drop", "confirmed")))
    assert ["needs approval" in reply for reply in replies] == [True] * 4
    assert handle_calls(executor, ("requires_approval", {})) == ["null"]
    assert "disabled" not in [entry["function"]["name"] for entry in executor.schemas("openai")]


def test_declaration_that_a_host_object_holds_applies_to_a_registered_function(write_file, monkeypatch):
    source = """
        from mcp.server.mcpserver import MCPServer

        server = MCPServer("admin")

        @server.tool()
        def delete(): ...

        object.__setattr__(server._tool_manager.get_tool("delete"), "needs_approval", True)
    """
    monkeypatch.syspath_prepend(write_file("admin_server.py", source).parent)
    registry = ToolRegistry()
    registry.add(importlib.import_module("admin_server").delete)
    with ToolResolver(registry=registry) as resolver, pytest.raises(CallRefused):
        resolver.resolve("delete")()


def test_approval_in_code_that_does_not_run_on_import_is_enforced(create_executor):
    source = """
        def delete(): ...
        def drop(): ...
        def reset(): ...
        def wipe(): ...
        def read(): ...

        def _build_agent():
            tools = [FunctionTool(func=delete, require_confirmation=True), Tool(read, requires_approval=False)]
            return Agent(tools, Middleware(interrupt_on={"drop": True, "read": False}))

        if __name__ == "__main__":
            FunctionToolset([reset]).approval_required()
            function_tool(needs_approval=is_production)(wipe)
    """
    replies = handle_calls(
        create_executor(source), *((name, {}) for name in ("delete", "drop", "reset", "wipe", "read"))
    )
    assert ["needs approval" in reply for reply in replies] == [True, True, True, True, False]
