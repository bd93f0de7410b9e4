"""`Tool`, `ToolRegistry` and `infer_parameters_from_function`."""

import asyncio
import functools
import gc
import importlib
import os
import subprocess
import sys
import threading
import weakref

import pytest

from toolrun import (
    InvalidArguments,
    InvalidPolicy,
    Policy,
    SetupError,
    Tool,
    ToolError,
    ToolRegistry,
    ToolResolver,
    infer_parameters_from_function,
)


@pytest.fixture
def registry():
    return ToolRegistry()


@pytest.fixture
def call_tool(project, registry):
    with ToolResolver(registry=registry) as resolver:
        yield lambda name, **arguments: resolver.resolve(name)(**arguments)


@pytest.fixture
def import_project_module(project, monkeypatch):
    """Import a module of the project, as the host program would."""
    monkeypatch.syspath_prepend(project)
    yield importlib.import_module
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def create_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1

    return increment, lambda: count


def test_registry_stores_tools_by_name(registry):
    schema = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
    old_tool, new_tool = (
        Tool(name="s", description="Old", parameters=schema),
        Tool("s", "New", schema, lambda q: q),
    )
    registry.add(old_tool)
    registry.register(new_tool)
    assert (len(registry), "s" in registry, registry.get("s"), registry.list()) == (1, True, new_tool, [new_tool])
    assert registry.to_api_format() == [{"name": "s", "description": "New", "parameters": schema}]
    assert [registry.remove("s"), registry.remove("s"), registry.get("s")] == [True, False, None]
    registry.add(create_counter)
    registry.clear()
    assert len(registry) == 0
    with pytest.raises(RuntimeError, match="no function"):
        asyncio.run(old_tool.execute())
    with pytest.raises(ValueError, match="must be callable"):
        registry.register_function("x", 3)


def test_parameters_are_inferred_from_annotations_and_docstring():
    def query_records(ids: list[int], name: str = None, *args, **kwargs):  # noqa: RUF013
        """Query.

        Args:
            ids: The record IDs.
        """

    schema = infer_parameters_from_function(query_records)
    assert schema["required"] == ["ids"]
    assert schema["properties"]["ids"] == {
        "type": "array",
        "items": {"type": "integer"},
        "description": "The record IDs.",
    }
    assert "kwargs" not in schema["properties"]
    assert Tool("query_records", function=query_records).function([1], name=None) is None


def test_tool_runs_sandboxed_with_its_policy(write_file):
    path = write_file("data.txt", "text")

    async def read_file(name: str):
        with open(name) as file:
            return file.read()

    tool_with_grant = Tool("read_file", function=read_file, policy=Policy(read=path))
    assert asyncio.run(tool_with_grant.execute(name=str(path))) == "text"
    with pytest.raises(ToolError):
        asyncio.run(Tool("read_file", function=read_file).function(str(path)))


def test_closures_share_state_in_worker_but_not_with_host(registry, call_tool):
    for prefix in ("a", "b"):
        increment, get_count = create_counter()
        registry.register_function(f"{prefix}_increment", increment)
        registry.register_function(f"{prefix}_get_count", get_count)
    call_tool("b_increment")
    call_tool("b_increment")
    assert [call_tool("a_get_count"), call_tool("b_get_count"), get_count()] == [0, 2, 0]


def test_tools_without_registry_share_state():
    notes = []
    add_note = Tool("add_note", function=lambda note: notes.append(note))
    list_notes = Tool("list_notes", function=lambda: notes)
    add_note.function("x")
    assert [list_notes.function(), notes] == [["x"], []]


def test_tools_that_share_state_cannot_have_different_policies(registry, call_tool):
    increment, get_count = create_counter()
    registry.add(Tool("increment", function=increment, policy=Policy(network=True)))
    registry.add(Tool("get_count", function=get_count))
    with pytest.raises(InvalidPolicy, match="`get_count` and `increment` share the variable `count`"):
        call_tool("get_count")


def test_registration_updates_all_resolvers_through_weak_references(registry, call_tool):
    other_resolver = ToolResolver()
    registry.set_resolver(other_resolver)
    assert not other_resolver.has_tool("f")
    for version in (1, 2):
        registry.register_function("f", lambda x=version: x)
        assert call_tool("f") == version
    assert other_resolver.has_tool("f")
    with pytest.raises(InvalidArguments):
        call_tool("f", y=1)
    resolver_reference = weakref.ref(other_resolver)
    del other_resolver
    gc.collect()
    assert resolver_reference() is None


def test_unserializable_function_is_rejected_at_registration(registry):
    lock = threading.Lock()
    with pytest.raises(SetupError, match=r"'f' cannot be sent to a worker.*lock"):
        registry.register_function("f", lambda: lock.locked())
    assert "f" not in registry


def test_module_functions_can_read_host_packages_and_imported_modules_only(
    write_file, registry, call_tool, import_project_module
):
    write_file(".env", "SECRET=1")
    write_file("my_unused.py", "")
    write_file("my_lib/__init__.py", "")
    write_file("my_lib/rates.py", "from .base import BASE\ndef get_rate(): return BASE * 2")
    write_file("my_lib/base.py", "BASE = 5")
    write_file("my_deferred.py", "X = 1")
    write_file(
        "my_tools.py",
        """
        import packaging.version
        from my_lib.rates import get_rate
        open("started", "w").close()
        total = 0
        def add_rate():
            global total
            import my_deferred
            total += get_rate() + my_deferred.X
        def get_total(): return [total, packaging.version.parse("3.1").major]
        def read_file(path): return open(path).read()
        def _private(): ...
        """,
    )
    assert registry.register_from_module(import_project_module("my_tools")) == ["add_rate", "get_total", "read_file"]
    call_tool("add_rate")
    assert call_tool("get_total") == [11, 3]
    for path in (".env", "my_unused.py"):
        with pytest.raises(ToolError):
            call_tool("read_file", path=path)


def test_methods_of_one_object_share_its_state(registry, call_tool):
    class ItemStore:
        def __init__(self):
            self.items = []

        def add_item(self, item: int):
            self.items.append(item)

        def list_items(self):
            return self.items

    store = ItemStore()
    registry.add(store.add_item)
    registry.add(store.list_items)
    call_tool("add_item", item="4")
    assert call_tool("list_items") == [4]


def test_reference_to_os_environ_resolves_to_worker_environment(monkeypatch, registry, call_tool):
    monkeypatch.setenv("HOST_SECRET", "1")
    environment = os.environ
    registry.register_function("list_env_names", lambda: list(environment))
    assert "PATH" in call_tool("list_env_names")
    assert "HOST_SECRET" not in call_tool("list_env_names")


def test_script_can_register_its_functions_with_postponed_annotations(write_file):
    script = write_file(
        "app.py",
        """
        from __future__ import annotations
        import statistics
        from dataclasses import dataclass
        from enum import Enum
        from pydantic import BaseModel
        from toolrun import Tool

        class Unit(Enum):
            KM = "km"
        @dataclass
        class Trip:
            unit: Unit
            next_trip: Trip | None = None
        class Rider(BaseModel):
            age: int
        def plan_trip(trip: Trip, rider: Rider): return [trip.next_trip.unit.name, rider.age]

        print(Tool("plan_trip", function=plan_trip).function({"unit": "km", "next_trip": {"unit": "km"}}, {"age": "3"}))
        print(Tool("mean", function=statistics.mean).function([1, 3]))
        """,
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "['KM', 3]\n2\n"


def test_declared_schema_is_enforced(project):
    properties = {"level": {"enum": ["low", "high"]}, "count": {"type": "integer", "minimum": 1}, "note": {}}
    schema = {"type": "object", "properties": properties, "required": ["level"]}
    create_alert = Tool("create_alert", "Create an alert", schema, lambda **arguments: arguments).function
    assert create_alert(level="low", count="2", note="3") == {"level": "low", "count": 2, "note": "3"}
    for field, invalid_arguments in [
        ("level", {}),
        ("level", {"level": "mid"}),
        ("count", {"level": "low", "count": 0}),
    ]:
        with pytest.raises(InvalidArguments, match=field):
            create_alert(**invalid_arguments)


def test_invalid_tool_arguments_are_rejected_at_construction(project, registry):
    for invalid_arguments in [(len,), ("size", len), ("size", "Return the size", len)]:
        with pytest.raises(TypeError, match="function=add"):
            Tool(*invalid_arguments)
    with pytest.raises(TypeError, match="register_function"):
        registry.add(functools.partial(max, 0))
    with pytest.raises(ValueError, match="proxy function"):
        registry.add(ToolResolver().resolve("text-stats"))
    registry.add(Tool("size", function=len))
    assert [tool.name for tool in registry] == ["size"]


def test_registry_source_looks_up_tool_without_resolver(project):
    registry = ToolRegistry()
    registry.register_function("get_one", lambda: 1)
    assert registry.source.lookup("get_one")() == 1
