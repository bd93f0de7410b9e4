"""Environments for another Python version, and for an existing venv."""

import os
import subprocess
import sys
import venv

import pytest

from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.launch import SetupFailure

HOST_VERSION = "{}.{}".format(*sys.version_info)


def test_other_python_version_gets_separate_msgspec(prepare_for_python, other_python_version, evaluate_in_venv):
    interpreter, environment = prepare_for_python(f"=={other_python_version}.*")
    assert evaluate_in_venv(environment, "sys", "'%d.%d' % sys.version_info[:2]") == other_python_version
    code = f"import sys; sys.path.append({os.path.dirname(interpreter.msgspec_directory)!r}); import msgspec.msgpack"
    subprocess.run([interpreter.executable, "-ISc", code], check=True)
    assert (
        prepare_for_python("", python=interpreter.executable)
        == prepare_for_python("", python=other_python_version)
        == (interpreter, environment)
    )


@pytest.mark.parametrize("symlinks", [True, False])
def test_existing_venv_is_inspected_without_executing_it(prepare_for_python, project, symlinks):
    venv.create("env", symlinks=symlinks)
    [site_packages] = project.glob("env/lib/*/site-packages")
    (site_packages / "a.pth").write_text(f"import os; os.mkdir({str(project / 'executed')!r})")
    interpreter, environment = prepare_for_python(">=3.10", venv="env")
    assert (environment.site_packages, interpreter) == ((str(site_packages),), get_host_interpreter())
    assert not (project / "executed").exists()


def test_existing_venv_cannot_select_interpreter_or_extend_readable_paths(
    prepare_for_python, write_fake_python, project
):
    venv.create("env", symlinks=True)
    write_fake_python(project / "env/bin/python", project / "executed")
    write_fake_python(project / f"base/python{HOST_VERSION}", project / "executed")
    (project / "env/pyvenv.cfg").write_text(f"home = {project}/base")
    with pytest.raises(SetupFailure, match="not among the installed Pythons"):
        prepare_for_python("", venv="env")
    readable_paths = prepare_for_python("", venv="env", python=sys.executable)[1].readable_paths
    assert set(readable_paths) - set(get_host_interpreter().readable_paths) == {str(project / "env")}
    [site_packages] = project.glob("env/lib/*/site-packages")
    site_packages.rmdir()
    site_packages.symlink_to(project)
    with pytest.raises(SetupFailure, match="contains no site-packages"):
        prepare_for_python("", venv="env", python=sys.executable)
    assert not (project / "executed").exists()


def test_unusable_existing_venv_raises_descriptive_error(prepare_for_python, project):
    with pytest.raises(SetupFailure, match="not a venv"):
        prepare_for_python("", venv="env")
    venv.create("env", symlinks=True)
    with pytest.raises(SetupFailure, match="read-only"):
        prepare_for_python("", venv="env", requirements=("six",))
    with pytest.raises(SetupFailure, match=r"requires Python >=3\.99"):
        prepare_for_python(">=3.99", venv="env")
