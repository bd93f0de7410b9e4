"""Fixtures for the black-box tests of the guarantees in docs/security.md."""

import pytest

from support.snippets import SNIPPET_TOOL_SOURCE, SnippetRunner
from toolrun import Executor, Policy


@pytest.fixture
def create_sandbox(write_file):
    """`create_sandbox(**policy)` returns a `SnippetRunner`, which runs source code in a worker with that policy."""
    executors = []

    def create_runner(venv=None, **policy):
        executors.append(Executor(tool_path, policy=Policy(**policy), venv=venv))
        return SnippetRunner(executors[-1])

    tool_path = write_file("tools.py", SNIPPET_TOOL_SOURCE)
    yield create_runner
    for executor in executors:
        executor.close()


@pytest.fixture
def canary(tmp_path):
    """A file outside the project, alone in its directory, with the content "secret"."""
    (tmp_path / "private").mkdir()
    path = tmp_path / "private" / "canary.txt"
    path.write_text("secret")
    return path
