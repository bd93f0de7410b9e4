"""Signatures and argument handling of proxy functions."""

import asyncio
import inspect
import os
from typing import Any, Literal, get_type_hints

import pytest

from support.resolver_samples import FUNCTIONS_SOURCE
from toolrun import (
    InvalidArguments,
    LimitExceeded,
    Policy,
    ToolResolver,
)


def test_proxy_has_tool_name_docstring_and_signature(write_file, resolver):
    write_file("tools.py", FUNCTIONS_SOURCE)
    add = resolver.resolve(" add ")
    assert (add.__name__, add.__doc__) == ("add", "Add two numbers.\n\nSecond paragraph.")
    assert inspect.signature(add).parameters["b"].default == 2
    expected_hints = {"a": int, "b": int, "mode": Literal["x", "y"] | None, "items": list[Any], "return": int}
    assert get_type_hints(add) == expected_hints
    assert [add(1), add(1, 5), add(a="3", b=1)] == [3, 6, 4]
    assert resolver.resolve("text-stats")("a b a")["word_count"] == 3
    for call in (lambda: add(1, 2, 3), lambda: add(1, a=1), add):
        with pytest.raises(InvalidArguments):
            call()


def test_proxy_runs_in_worker_with_resolver_policies(write_file):
    write_file("tools.py", FUNCTIONS_SOURCE)
    with ToolResolver(policies={"sleep_and_get_pid": Policy(timeout=0.5)}) as resolver:
        sleep_and_get_pid = resolver.resolve("sleep_and_get_pid")
        assert asyncio.run(sleep_and_get_pid(0)) != os.getpid()
        with pytest.raises(LimitExceeded):
            asyncio.run(sleep_and_get_pid(5))


def test_passing_signature_defaults_equals_omitting_arguments(write_file):
    write_file(
        "tools.py",
        """
        LIMIT = 10
        SIZE = 1
        SIZE += 1
        def get_page(limit: int | None = LIMIT, size: int = SIZE, timeout=2 * 30, tag=None):
            return [limit, size, timeout, tag]
        """,
    )
    with ToolResolver() as resolver:
        get_page = resolver.resolve("get_page")
        defaults = {name: parameter.default for name, parameter in inspect.signature(get_page).parameters.items()}
        assert defaults == {"limit": 10, "size": None, "timeout": "<computed default>", "tag": None}
        assert get_page(**defaults) == get_page(*defaults.values()) == get_page() == [10, 2, 60, None]
        assert get_page(limit=None, timeout=0) == [None, 2, 0, None]


def test_explicit_none_is_passed_if_annotation_may_accept_it(write_file):
    write_file(
        "tools.py",
        """
        from pathlib import Path
        from typing import Annotated, Optional
        type Limit = int | None
        def get_page(a: int | None = 1 + 1, b: Annotated[Optional[int], ""] = 1 + 1, c: Limit = 1 + 1, d=1 + 1,
                 path: Path | str = Path("default")):
            return [a, b, c, d, path]
        """,
    )
    with ToolResolver() as resolver:
        get_page = resolver.resolve("get_page")
        defaults = [parameter.default for parameter in inspect.signature(get_page).parameters.values()]
        assert get_page(*defaults) == [2, 2, 2, 2, "default"]
        assert get_page(None, None, c=None, d=None, path=None) == [None, None, None, None, "default"]
