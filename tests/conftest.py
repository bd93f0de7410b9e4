"""Fixtures that every test directory shares."""

import os
import tempfile
import textwrap

import pytest
from hypothesis import settings

from toolrun import Executor, Policy

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.register_profile("long", deadline=None, max_examples=3000, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that each set of requirements is installed once."""
    base_directory = tmp_path_factory.getbasetemp()
    return (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "toolrun-cache"


@pytest.fixture(autouse=True)
def isolated_directories(shared_cache, monkeypatch):
    """Redirect the cache, the grant store and the tools' homes away from the user's directories."""
    with tempfile.TemporaryDirectory(prefix="toolrun-test-") as directory:
        monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(shared_cache))
        monkeypatch.setenv("XDG_CONFIG_HOME", f"{directory}/config")
        monkeypatch.setenv("XDG_DATA_HOME", f"{directory}/data")
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working directory."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def write_file(project):
    """`write_file("tools.py", source)` saves dedented text in the project, and returns its path."""

    def write_project_file(name, text):
        path = project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write_project_file


@pytest.fixture
def create_executor(write_file):
    """`create_executor(source, **policy)` saves `source` as `tools.py` and returns an executor for it."""
    executors = []

    def create_tracked_executor(source, options=None, **policy):
        write_file("tools.py", source)
        executors.append(Executor(policy=Policy(**policy), **options or {}))
        return executors[-1]

    yield create_tracked_executor
    for executor in executors:
        executor.close()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch, isolated_directories):
    """An empty cache directory that only this test uses."""
    directory = tmp_path / "cache é"
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(directory))
    return directory
