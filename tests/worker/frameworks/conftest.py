"""The fixture that the tests of the framework adapters share."""

import textwrap

import pytest

from support.frameworks import QUERY_TOOL_NAME, QUERY_TOOL_SOURCE
from toolrun import Executor, Policy


@pytest.fixture
def load_tools(write_file):
    """Return a function that creates an executor for `source` and asserts that it lists `expected_names`.

    `library_source` defines the functions that `assert_matches_library` needs. The tools share one worker, so that the
    framework is imported only once.
    """
    executors = []

    def create_executor(requirement, source, expected_names, library_source=""):
        query_source = library_source and textwrap.dedent(library_source) + QUERY_TOOL_SOURCE
        write_file("requirements.txt", requirement)
        write_file("tools.py", textwrap.dedent(source) + query_source)
        executors.append(executor := Executor(policy=Policy(scope="file", memory="2GiB")))
        names = [tool.name for tool in executor.list() if tool.source == "local" and tool.name != QUERY_TOOL_NAME]
        assert (names, executor.resolver.problems()) == (expected_names, [])
        return executor

    yield create_executor
    for executor in executors:
        executor.close()
