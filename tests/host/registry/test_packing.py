"""Upload bundles and static registries."""

import os
import stat
import zipfile

import pytest

from support.loopback_registry import start_static_server
from support.package_samples import ECHO_SOURCE, build_python_package, read_files, write_files
from toolrun.registry import packing
from toolrun.registry.source import RegistrySource
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import load_package_tool

CREDENTIAL_FIELDS = {"default_tool_usage_credentials": {"api_key": "canary"}}


def test_bundle_is_reproducible_and_excludes_secrets_and_caches(project, cache):
    excluded_files = ["code/.env", "code/sub/.env.local", "code/__pycache__/a.pyc", "code/env/pyvenv.cfg", ".env"]
    clean = write_files(project / "clean", build_python_package())
    dirty = write_files(project / "dirty", dict.fromkeys(excluded_files, "canary") | build_python_package())
    os.utime(dirty / "code/function.py", (0, 1e9))
    for directory in (clean, dirty):
        packing.write_bundle(packing.collect_bundle_contents(directory), directory.with_suffix(".zip"))
    assert (project / "clean.zip").read_bytes() == (project / "dirty.zip").read_bytes()
    assert zipfile.ZipFile(project / "dirty.zip").namelist() == ["spec.json", "tool.md", "tool.zip"]
    code_directory = load_package_tool(project / "dirty.zip", "local").get_code_directory()
    assert read_files(code_directory) == {"function.py": ECHO_SOURCE.encode()}


@pytest.mark.parametrize("target", [".env", "../.env"])
def test_symlink_cannot_add_secret_to_bundle(project, target):
    write_files(project, build_python_package() | {".env": "canary", "code/.env": "canary"})
    (project / "code/settings").symlink_to(target)
    with pytest.raises(SetupFailure, match="settings"):
        packing.collect_bundle_contents(project)


def test_bundle_with_credentials_is_private_and_rejected_by_static_registry(project):
    contents = packing.collect_bundle_contents(write_files(project / "a", build_python_package(**CREDENTIAL_FIELDS)))
    packing.write_bundle(contents, project / "a.zip")
    assert stat.S_IMODE((project / "a.zip").stat().st_mode) == 0o600
    with pytest.raises(SetupFailure, match="contains a credential"):
        packing.add_to_static_registry(contents, project / "site")
    assert not (project / "site").exists()


def test_static_file_server_works_as_registry(project, cache):
    for name in ("one", "twö words"):
        package = write_files(project / name, build_python_package(name))
        packing.add_to_static_registry(packing.collect_bundle_contents(package), project / "site/sub")
    with start_static_server(project / "site") as server:
        source = RegistrySource(f"{server.url}/sub")
        assert [tool.name for tool in source.list_definitions()] == ["one", "twö words"]
        assert read_files(source.find_tool("twö words").get_code_directory()) == {"function.py": ECHO_SOURCE.encode()}
        assert source.find_tool("three") is None
