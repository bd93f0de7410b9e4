"""Fixtures for the tests of program lookup, uvx and npx."""

from functools import partial

import pytest

from toolrun import Executor, Policy
from toolrun.execution.launcher import run_build_command
from toolrun_runtimes.launch import SetupOptions
from toolrun_runtimes.programs import prepare_program


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """The user's home directory, which contains the executable file `secret.so`."""
    directory = tmp_path / "home"
    directory.mkdir()
    (directory / "secret.so").write_text("TOKEN=1")
    (directory / "secret.so").chmod(0o755)
    monkeypatch.setenv("HOME", str(directory))
    for name in ("PYENV_ROOT", "PYENV_VERSION", "NVM_DIR", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return directory


@pytest.fixture
def write_executable():
    """`write_executable(path, text)` creates an executable file and its directory, and returns `path`."""

    def write_executable_file(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return path

    return write_executable_file


@pytest.fixture
def prepare_command(project):
    """`prepare_command(*argv, is_trusted=True, **options)` returns a `Program`. Builds use the real sandbox."""

    def prepare_with_options(*argv, is_trusted=True, **options):
        setup_options = SetupOptions(partial(run_build_command, "tool", Policy()), **options)
        return prepare_program([*map(str, argv)], setup_options, is_trusted=is_trusted)

    return prepare_with_options


@pytest.fixture
def run_command(project):
    """`run_command(*argv, **policy)` returns the stdout and stderr of a command in a new executor."""

    def run_in_new_executor(*argv, requirements=(), **policy):
        with Executor(policy=Policy(**policy), requirements=requirements) as executor:
            result = executor.run_command([*map(str, argv)], text=True)
        return (result.stdout + result.stderr).strip()

    return run_in_new_executor
