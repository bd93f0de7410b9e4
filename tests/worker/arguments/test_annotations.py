"""Unresolved annotations and the features of Python 3.15, in worker processes."""

import asyncio
import sys

import pytest

from support.interpreters import require_python
from toolrun import Executor, InvalidArguments, Policy, ToolError


@pytest.mark.parametrize(
    "policy", [Policy(), Policy(scope="call"), Policy(isolate=False)], ids=["default", "call", "unisolated"]
)
@pytest.mark.parametrize("interface", ["run", "arun", "map"])
def test_unchecked_argument_is_logged_once_through_each_interface(write_file, caplog, policy, interface):
    calls_by_interface = {
        "run": lambda executor: executor.run("echo_value", {"value": 1}),
        "arun": lambda executor: asyncio.run(executor.arun("echo_value", {"value": 1})),
        "map": lambda executor: next(iter(executor.map("echo_value", [{"value": 1}]))),
    }
    with Executor(
        write_file("tools.py", "def echo_value(value: Undefined = None): return value"), policy=policy
    ) as executor:
        assert executor.run("echo_value") is None
        assert caplog.messages == []
        assert [calls_by_interface[interface](executor) for _ in range(2)] == [1, 1]
    [message] = caplog.messages
    assert message.startswith("In `echo_value`, argument 'value' is not fully checked")


def test_python_315_builtins_and_lazy_imports_are_supported_in_annotations(write_file, caplog):
    write_file(
        "tools.py",
        """
        lazy from decimal import Decimal
        lazy import absent_package
        from typing import TypedDict
        MISSING = sentinel("MISSING")
        class Limits(TypedDict, extra_items=Decimal):
            name: str
        def freeze_table(table: frozendict[str, int], limits: Limits | MISSING = MISSING):
            return frozendict(table=table, kind=type(table).__name__, low=type(limits["low"]).__name__)
        def get_missing():
            return MISSING
        def connect_client(client: absent_package.Client, amounts: list[Decimal], quoted: "Decimal"):
            return [client, amounts[0] + quoted]
        """,
    )
    with Executor(python=require_python("3.15")) as executor:
        frozen_table = executor.run("freeze_table", {"table": {"a": "1"}, "limits": {"name": "n", "low": 1}})
        assert frozen_table == {"table": {"a": 1}, "kind": "frozendict", "low": "Decimal"}
        with pytest.raises(ToolError, match="the sentinel MISSING"):
            executor.run("get_missing")
        result = executor.call("connect_client", {"client": "c", "amounts": ["1.5"], "quoted": "1"})
        assert result.value == ["c", "2.5"]
        assert "absent_package" in caplog.text


@pytest.mark.skipif(sys.version_info < (3, 15), reason="the host needs the builtins of Python 3.15")
def test_frozendict_argument_is_serialized_and_sentinel_is_rejected(write_file):
    write_file("tools.py", "def echo_value(value): return value")
    with Executor() as executor:
        assert executor.run("echo_value", {"value": frozendict(a=frozendict(b=(1,)))}) == {"a": {"b": [1]}}  # noqa: F821
        with pytest.raises(InvalidArguments, match="the sentinel ABSENT"):
            executor.run("echo_value", {"value": sentinel("ABSENT")})  # noqa: F821
