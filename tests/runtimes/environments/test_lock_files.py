"""Installation of the versions and hashes in uv.lock, pylock.toml and poetry.lock."""

import hashlib
import subprocess

import pytest
from uv import find_uv_bin

from toolrun_runtimes.environments import prepare_environment
from toolrun_runtimes.environments.lock_files import parse_lock_file
from toolrun_runtimes.environments.requirements import LockFile
from toolrun_runtimes.launch import SetupFailure

LOCK_FILE_NAMES = ["uv.lock", "pylock.toml", "poetry.lock"]
POETRY_METADATA = '[metadata]\nlock-version = "2.1"\npython-versions = ">=3.10"\n'


def format_poetry_package(path, marker=""):
    name, version = path.name.removesuffix(".tar.gz").split("-")[:2]
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return (
        f'[[package]]\nname = "{name}"\nversion = "{version}"\ngroups = ["main"]\nmarkers = "{marker}"\n'
        f'files = [{{file = "{path.name}", hash = "sha256:{digest}"}}]\n'
    )


@pytest.fixture
def write_manifest(write_file):
    """`write_manifest(*dependencies, tables="")` writes the project's pyproject.toml."""
    return lambda *dependencies, tables="": write_file(
        "pyproject.toml",
        f"[project]\nname = 'app'\nversion = '1'\nrequires-python = '>=3.10'\ndependencies = {list(dependencies)}\n"
        + tables,
    )


@pytest.fixture
def lock_project(package_index, project, write_file, write_manifest, tmp_path):
    """`lock_project(file_name)` locks `direct` and `indirect` at 1.0, and then publishes 2.0 of both."""

    def write_lock_file(file_name):
        wheels = [package_index.add_wheel("direct", requires=["indirect"])]
        wheels += [package_index.add_wheel("indirect"), package_index.add_wheel("devonly")]
        write_manifest("direct", tables="[dependency-groups]\ndev = ['devonly']\n")
        if file_name == "poetry.lock":
            write_file(file_name, "".join(map(format_poetry_package, wheels)) + POETRY_METADATA)
        else:
            # uv records only the hashes that the index publishes.
            for wheel in wheels:
                digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
                (wheel.parent / "index.html").write_text(f'<a href="{wheel.name}#sha256={digest}">{wheel.name}</a>')
            arguments = ["lock"] if file_name == "uv.lock" else ["export", "-o", file_name]
            subprocess.run([find_uv_bin(), *arguments, "-q", f"--cache-dir={tmp_path}/uv"], cwd=project, check=True)
            if file_name != "uv.lock":
                (project / "uv.lock").unlink()
            for wheel in wheels:
                (wheel.parent / "index.html").unlink()
        package_index.add_wheel("direct", "2.0", requires=["indirect"])
        package_index.add_wheel("indirect", "2.0")

    return write_lock_file


@pytest.fixture
def install_project(read_tool_requirements, create_setup_options, tmp_path):
    """`install_project(**options)` prepares the project's venv, and returns its packages as `NAME-VERSION`."""

    def list_installed_packages(**options):
        _, venv = prepare_environment(read_tool_requirements(), create_setup_options(**options))
        return sorted(path.stem for path in (tmp_path / venv.site_packages[0]).glob("*.dist-info"))

    return list_installed_packages


@pytest.mark.parametrize("file_name", LOCK_FILE_NAMES)
def test_locked_versions_are_installed_from_the_users_index(lock_project, install_project, project, caplog, file_name):
    lock_project(file_name)
    lock_path = project / file_name
    lock_path.write_text(lock_path.read_text().replace("http://127.0.0.1:", "file:///missing/"))
    assert install_project() == ["direct-1.0", "indirect-1.0"]
    assert not caplog.text
    lock_path.unlink()
    assert install_project() == ["direct-2.0", "indirect-2.0"]


@pytest.mark.parametrize("file_name", LOCK_FILE_NAMES)
def test_hash_mismatch_names_lock_file_and_remedy(lock_project, install_project, package_index, file_name):
    lock_project(file_name)
    package_index.add_wheel("indirect", files={"tampered.py": ""})
    with pytest.raises(SetupFailure, match=rf"^Hash mismatch: .* indirect==1.0 .*/{file_name} .* run `(uv|poetry) "):
        install_project()


def test_hash_of_locked_sdist_is_verified(package_index, write_file, write_manifest, install_project):
    write_manifest("direct")
    write_file("poetry.lock", format_poetry_package(package_index.add_sdist("direct")) + POETRY_METADATA)
    package_index.add_sdist("direct", pre_build_code="tampered = True")
    with pytest.raises(SetupFailure, match=r"^Hash mismatch: .* direct==1.0 .*/poetry.lock "):
        install_project()


def test_stale_lock_warns_and_supplies_preferences(lock_project, install_project, write_manifest, caplog):
    lock_project("uv.lock")
    write_manifest("direct>=2")
    assert install_project() == ["direct-2.0", "indirect-1.0"]
    assert caplog.text.count("uv.lock is stale: it does not satisfy direct>=2") == 1


def test_user_requirement_takes_precedence_over_lock(lock_project, install_project, caplog):
    lock_project("poetry.lock")
    assert install_project(requirements=("indirect>=2",)) == ["direct-1.0", "indirect-2.0"]
    assert not caplog.text


def test_locked_release_that_index_lacks_is_an_error(lock_project, install_project, package_index):
    lock_project("poetry.lock")
    (package_index.directory / "indirect/indirect-1.0-py3-none-any.whl").unlink()
    with pytest.raises(SetupFailure, match=r"indirect==1.0, which .*poetry.lock pins"):
        install_project()


def test_marker_selects_among_locked_versions(package_index, write_file, write_manifest, install_project):
    markers = {"1.0": "python_version >= '3.10'", "2.0": "python_version < '3.10'"}
    packages = [format_poetry_package(package_index.add_wheel("direct", key), value) for key, value in markers.items()]
    write_manifest("direct")
    write_file("poetry.lock", "".join(packages) + POETRY_METADATA)
    assert install_project() == ["direct-1.0"]


def test_overrides_and_constraints_apply(package_index, write_manifest, install_project):
    for version in ("1.0", "2.0"):
        package_index.add_wheel("direct", version, requires=["indirect<2"])
        package_index.add_wheel("indirect", version)
    settings = "[tool.uv]\noverride-dependencies = ['indirect>=2']\nconstraint-dependencies = ['direct<2']"
    write_manifest("direct", tables=settings)
    assert install_project() == ["direct-1.0", "indirect-2.0"]


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        *((file_name, text) for file_name in LOCK_FILE_NAMES for text in ("", "<<<<<<< HEAD")),
        ("uv.lock", "version = 2"),
        ("uv.lock", "version = 1\npackage = [1]"),
        ("uv.lock", "version = 1\npackage = [{name = '-r hunter2', version = '1', source = {registry = ''}}]"),
        ("uv.lock", "version = 1\npackage = [{name = 'a', version = '1 @ hunter2', source = {registry = ''}}]"),
        ("poetry.lock", "package = [{name = 'a', version = '1', files = [{hash = 'sha256:0 hunter2'}]}]\n[metadata]"),
    ],
)
def test_malformed_lock_error_names_file_and_remedy(file_name, text):
    with pytest.raises(SetupFailure, match=rf"^/app/{file_name} .* delete it and run `(uv|poetry) ") as error:
        parse_lock_file(LockFile(f"/app/{file_name}", text.encode(), ()))
    assert "hunter2" not in str(error.value)
