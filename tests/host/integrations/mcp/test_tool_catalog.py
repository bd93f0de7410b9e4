"""What an MCP client sees while an editor saves a tool file.

The server's own polls drive each step of a save, so the interleaving does not depend on timing.
"""

import asyncio
from contextlib import asynccontextmanager

import pytest
from mcp import Client

from toolrun import Executor
from toolrun.integrations.mcp import tool_catalog
from toolrun.integrations.mcp.server import ToolServer
from toolrun.integrations.mcp.tool_catalog import ToolCatalog

pytestmark = pytest.mark.anyio

SOURCE = """\
notes = []

def append_note(text: str):
    notes.append(text)
    return notes

def count_notes():
    return len(notes)
"""
TOOL_NAMES = ["append_note", "count_notes"]
NEW_TOOL_SOURCE = "def new_tool(): ...\n"
FIRST_SAVE_STEPS = {"truncate": lambda path: path.write_text(""), "delete": lambda path: path.unlink()}


@pytest.fixture
def tool_file(write_file, monkeypatch):
    monkeypatch.setattr(tool_catalog, "_POLL_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(tool_catalog, "_DEBOUNCE_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(tool_catalog, "_MAX_DEBOUNCE_POLLS", 10**6)
    return write_file("tools.py", SOURCE)


@pytest.fixture
def poll_actions(monkeypatch):
    """A queue of functions. Each poll of the files first removes and calls one."""
    actions, compute_fingerprints = [], tool_catalog.compute_fingerprints

    def run_action_and_poll(paths):
        if actions:
            actions.pop(0)()
        return compute_fingerprints(paths)

    monkeypatch.setattr(tool_catalog, "compute_fingerprints", run_action_and_poll)
    return actions


@asynccontextmanager
async def connect_client(executor, watcher):
    server = ToolServer(executor, ToolCatalog(executor, None, watcher), None)
    async with asyncio.timeout(30), Client(server) as client, client.listen(tools_list_changed=True) as changes:
        yield client, aiter(changes)


async def list_tool_names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def call_append_note(client, text):
    return (await client.call_tool("append_note", {"text": text})).structured_content["result"]


def run_before_first_call(monkeypatch, target, method_name, action):
    method = getattr(target, method_name)

    def run_action_and_method(*arguments):
        monkeypatch.setattr(target, method_name, method)
        action()
        return method(*arguments)

    monkeypatch.setattr(target, method_name, run_action_and_method)


@pytest.mark.parametrize("start_save", FIRST_SAVE_STEPS.values(), ids=FIRST_SAVE_STEPS)
async def test_file_that_is_empty_or_missing_for_several_polls_keeps_its_tools(tool_file, poll_actions, start_save):
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            assert await list_tool_names(client) == TOOL_NAMES
            await call_append_note(client, "before")
            poll_actions.extend([lambda: start_save(tool_file), *[lambda: None] * 10])
            while poll_actions:
                assert await list_tool_names(client) == TOOL_NAMES
                await asyncio.sleep(tool_catalog._DEBOUNCE_INTERVAL_SECONDS)
            assert await call_append_note(client, "during") == ["before", "during"]
            tool_file.write_text(SOURCE)
            await anext(changes)
            assert await list_tool_names(client) == TOOL_NAMES
            assert await call_append_note(client, "after") == ["before", "during", "after"]


async def test_file_written_in_chunks_is_scanned_once_complete(tool_file, poll_actions):
    source = SOURCE + NEW_TOOL_SOURCE
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            poll_actions.extend(
                lambda size=size: tool_file.write_text(source[:size]) for size in (20, 40, 70, len(source))
            )
            await anext(changes)
            assert await list_tool_names(client) == [*TOOL_NAMES, "new_tool"]


async def test_scan_that_overlaps_second_save_is_discarded(tool_file, poll_actions, monkeypatch):
    def start_second_save():
        tool_file.write_text("")
        poll_actions.extend([lambda: None, lambda: tool_file.write_text(SOURCE + NEW_TOOL_SOURCE)])

    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            run_before_first_call(monkeypatch, executor.resolver, "invalidate", start_second_save)
            tool_file.write_text(SOURCE + "\n")
            await anext(changes)
            assert await list_tool_names(client) == [*TOOL_NAMES, "new_tool"]
            # Accepting the scan of the empty file would have prepared the built-in tool.
            assert "text-stats" not in executor.stats()


async def test_worker_that_imported_truncated_file_is_replaced(tool_file, monkeypatch):
    def remove_tool_and_finish_save(tool):
        remove_tool(tool)
        tool_file.write_text(SOURCE)

    with Executor() as executor:
        run_before_first_call(monkeypatch, executor, "describe", lambda: tool_file.write_text(""))
        remove_tool = executor.remove
        monkeypatch.setattr(executor, "remove", remove_tool_and_finish_save)
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, _):
            assert await list_tool_names(client) == TOOL_NAMES
            assert await call_append_note(client, "first") == ["first"]


async def test_call_that_starts_worker_during_save_does_not_break_later_calls(tool_file):
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            executor.remove("append_note")
            tool_file.write_text("")
            assert await call_append_note(client, "during") == ["during"]
            tool_file.write_text(SOURCE)
            await anext(changes)
            assert await call_append_note(client, "after") == ["during", "after"]


async def test_tool_that_edit_breaks_is_unlisted(tool_file):
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            tool_file.write_text(SOURCE + "raise ValueError")
            await anext(changes)
            assert await list_tool_names(client) == []


async def test_edit_after_startup_scan_is_detected(tool_file):
    watcher = tool_catalog.EditWatcher([str(tool_file)])
    with Executor() as executor:
        executor.list()
        tool_file.write_text(SOURCE + NEW_TOOL_SOURCE)
        async with connect_client(executor, watcher) as (client, changes):
            while await list_tool_names(client) != [*TOOL_NAMES, "new_tool"]:
                await anext(changes)
            assert not (await client.call_tool("new_tool")).is_error


@pytest.mark.parametrize("remove_tools", FIRST_SAVE_STEPS.values(), ids=FIRST_SAVE_STEPS)
async def test_file_that_stays_empty_or_missing_loses_its_tools(tool_file, monkeypatch, remove_tools):
    monkeypatch.setattr(tool_catalog, "_MAX_DEBOUNCE_POLLS", 3)
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            remove_tools(tool_file)
            await anext(changes)
            assert await list_tool_names(client) == ["text-stats"]


async def test_file_that_never_stops_changing_does_not_block_reload(tool_file, poll_actions, write_file, monkeypatch):
    def append_to_generated_file():
        with generated_file.open("a") as file:
            file.write("#")
        poll_actions.append(append_to_generated_file)

    generated_file = write_file("generated.py", "#")
    monkeypatch.setattr(tool_catalog, "_MAX_DEBOUNCE_POLLS", 3)
    with Executor() as executor:
        async with connect_client(executor, tool_catalog.EditWatcher([str(tool_file)])) as (client, changes):
            await list_tool_names(client)
            poll_actions.extend([lambda: tool_file.write_text(SOURCE + NEW_TOOL_SOURCE), append_to_generated_file])
            await anext(changes)
            assert not (await client.call_tool("new_tool")).is_error
