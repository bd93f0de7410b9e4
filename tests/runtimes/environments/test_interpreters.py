"""Discovery and selection of interpreters."""

import os
import sys

import pytest

from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.launch import SetupFailure

HOST_VERSION = "{}.{}".format(*sys.version_info)


def test_host_interpreter_is_selected_if_it_matches(prepare_for_python):
    for interpreter, _ in (
        prepare_for_python(">=3.8"),
        prepare_for_python("", python=HOST_VERSION),
        prepare_for_python("", python=sys.executable),
    ):
        assert interpreter == get_host_interpreter()


def test_readable_paths_include_stdlib_and_exclude_prefix():
    readable_paths = get_host_interpreter().readable_paths
    assert os.path.dirname(os.path.realpath(os.__file__)) in readable_paths
    assert not {sys.base_prefix, f"{sys.base_prefix}/lib", f"{sys.base_prefix}/bin", sys.prefix} & set(readable_paths)


@pytest.mark.parametrize(
    ("specifiers", "python", "message"),
    [
        (">=3.99", None, r"tools.py requires Python >=3.99.*found: .*uv python install"),
        ("<3.10", None, "no installed Python 3.10 or later"),
        ("", "3.99", "Python 3.99 was requested"),
        ("", "3.9", "Select Python 3.10 or later"),
        ("", "latest", "neither a version"),
        ("", "./missing", "no Python at ./missing"),
        ("", "/bin/true", "does not run as Python"),
        (">=3.99", sys.executable, "requires Python >=3.99, but"),
    ],
    ids=[
        "too-new",
        "too-old",
        "requested-too-new",
        "requested-too-old",
        "invalid",
        "missing",
        "not-python",
        "conflict",
    ],
)
def test_unavailable_python_raises_descriptive_error(prepare_for_python, specifiers, python, message):
    with pytest.raises(SetupFailure, match=message):
        prepare_for_python(specifiers, python=python)


def test_interpreters_in_working_directory_or_venv_are_not_executed(
    prepare_for_python, write_fake_python, project, monkeypatch
):
    for path in ("python3.98", "bin/python3.98", ".venv/bin/python3.98"):
        write_fake_python(project / path, project / "executed")
    (project / ".venv/pyvenv.cfg").touch()
    monkeypatch.setenv("PATH", f":.:bin:{project}/.venv/bin")
    with pytest.raises(SetupFailure, match="no installed Python"):
        prepare_for_python("==3.98.*")
    assert not (project / "executed").exists()
