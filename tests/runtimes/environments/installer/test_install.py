"""Installation of packages from an index."""

import hashlib
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from toolrun_runtimes.launch import SetupFailure


def test_dependencies_markers_constraints_and_console_scripts_are_supported(
    package_index, prepare_venv, evaluate_in_venv, write_file
):
    package_index.add_wheel("sample", requires=["leaf"], entry_points="[console_scripts]\nsample = sample:main")
    package_index.add_wheel("leaf", "1.0")
    package_index.add_wheel("leaf", "2.0")
    write_file("pins.txt", "leaf<2\nunused==1")
    environment = prepare_venv("sample\nabsent; sys_platform == 'win32'\n-c pins.txt")
    assert evaluate_in_venv(environment, "leaf", "leaf.VERSION") == "1.0"
    assert subprocess.check_output([f"{environment.prefix}/bin/sample"], text=True) == "1.0\n"


def test_requirements_for_other_platforms_produce_empty_venv(package_index, prepare_venv):
    assert os.listdir(prepare_venv("absent; sys_platform == 'win32'").site_packages[0]) == []


def test_unresponsive_index_times_out(package_index, prepare_venv):
    package_index.responses_enabled.clear()
    with pytest.raises(SetupFailure, match=r"timed out after 0.5 s.*setup_timeout"):
        prepare_venv("sample", timeout_seconds=0.5)
    assert not [child for child in psutil.Process().children() if child.name() == "uv"]


def test_unsatisfiable_requirement_error_has_uv_output_and_line_number(package_index, prepare_venv):
    package_index.add_wheel("sample")
    package_index.add_wheel("leaf")
    with pytest.raises(SetupFailure, match=r"(?s)no version of sample==9.*requirements.txt, line 2\)"):
        prepare_venv("leaf\nsample==9")


@pytest.mark.parametrize("distribution_type", ["wheel", "sdist"])
def test_hashes_are_enforced(package_index, prepare_venv, evaluate_in_venv, distribution_type):
    digest = hashlib.sha256(getattr(package_index, f"add_{distribution_type}")("sample").read_bytes()).hexdigest()
    assert evaluate_in_venv(prepare_venv(f"sample==1.0 --hash=sha256:{digest}"), "sample", "sample.VERSION") == "1.0"
    with pytest.raises(SetupFailure, match="Hash mismatch"):
        prepare_venv(f"sample==1.0 --hash=sha256:{'0' * 64}")


@pytest.mark.parametrize("distribution_type", ["wheel", "sdist"])
@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("line_template", ["sample @ {url}#sha256={digest}", "sample @ {url} --hash=sha256:{digest}"])
def test_hashes_of_user_urls_are_enforced(
    package_index, prepare_venv, evaluate_in_venv, distribution_type, is_local, line_template
):
    path = getattr(package_index, f"add_{distribution_type}")("sample")

    def install_with_digest(digest):
        line = line_template.format(
            url=path.as_uri() if is_local else f"{package_index.url}/sample/{path.name}", digest=digest
        )
        return prepare_venv(line, requirements=(line.partition(" --")[0],))

    assert (
        evaluate_in_venv(install_with_digest(hashlib.sha256(path.read_bytes()).hexdigest()), "sample", "sample.VERSION")
        == "1.0"
    )
    with pytest.raises(SetupFailure, match="Hash mismatch"):
        install_with_digest("0" * 64)


def test_sdist_must_match_hash_published_by_index(package_index, prepare_venv):
    incompatible_wheel, sdist = (
        package_index.add_wheel("sample", tag="py3-none-win_amd64"),
        package_index.add_sdist("sample", has_static_metadata=True),
    )
    links = (incompatible_wheel.name, f"{sdist.name}#sha256={'0' * 64}")
    sdist.with_name("index.html").write_text("".join(f'<a href="{link}">{link}</a>' for link in links))
    with pytest.raises(SetupFailure, match="Hash mismatch"):
        prepare_venv("sample")


def test_installation_runs_no_pth_file_and_restores_pyvenv_cfg(package_index, prepare_venv, tmp_path):
    files = {
        "sample.pth": f"import os; os.mkdir({str(tmp_path / 'executed')!r})",
        "sample-1.0.data/data/pyvenv.cfg": "overwritten",
    }
    package_index.add_wheel("sample", files=files)
    environment = prepare_venv("sample")
    assert not (tmp_path / "executed").exists()
    assert Path(environment.prefix, "pyvenv.cfg").read_text().startswith("home = ")
    subprocess.run([environment.executable, "-c", ""], check=True)
    assert (tmp_path / "executed").exists()
