"""`npx` commands, against a registry on loopback."""

import io
import json
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import run_web_server
from support.waiting import wait_until
from toolrun import Executor
from toolrun_runtimes import build_cache
from toolrun_runtimes.launch import SetupCancellation, SetupFailure
from toolrun_runtimes.programs import ProgramUnavailable

pytestmark = pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")


@pytest.fixture
def add_package(package_index):
    """`add_package(name, version, code, **manifest)` publishes a package, and returns its tarball's path."""

    def publish_package(name, version="1.0.0", code="console.log(require('./package.json').version)", **manifest):
        manifest = {"name": name, "version": version, "bin": {"cli": "cli.js"}, **manifest}
        tarball_path = package_index.directory / f"{name.replace('/', '-')}-{version}.tgz"
        files = {"package.json": json.dumps(manifest), "cli.js": f"#!/usr/bin/env node\n{code}", "other.js": ""}
        with tarfile.open(tarball_path, "w:gz") as archive:
            for file_name, text in files.items():
                header = tarfile.TarInfo(f"package/{file_name}")
                header.size = len(text)
                archive.addfile(header, io.BytesIO(text.encode()))
        path = package_index.directory / name
        path.parent.mkdir(exist_ok=True)
        versions = json.loads(path.read_text())["versions"] if path.exists() else {}
        versions[version] = manifest | {"dist": {"tarball": f"{package_index.url}/{tarball_path.name}"}}
        path.write_text(json.dumps({"name": name, "dist-tags": {"latest": version}, "versions": versions}))
        return tarball_path

    return publish_package


def test_package_is_installed_once_and_read_only(add_package, package_index, run_command):
    code = "try { require('fs').writeFileSync(__filename, '') } catch { console.log(process.argv.slice(2).join()) }"
    add_package("@scope/demo", code=code)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda word: run_command("npx", "-y", "@scope/demo", "-p", word), "ab")) == [
            "-p,a",
            "-p,b",
        ]
    assert len([path for path in package_index.requests if path.endswith(".tgz")]) == 1
    package_index.requests.clear()
    assert run_command(shutil.which("npx"), "@scope/demo@latest", "c") == "c"
    assert not package_index.requests
    assert [entry.kind for entry in build_cache.iter_entries()].count("node-packages") == 1


def test_version_and_program_selection(add_package, prepare_command, run_command):
    add_package("demo", "1.0.0", bin={"other": "other.js", "demo": "cli.js"})
    add_package("demo", "2.0.0", bin={"other": "other.js", "cli": "cli.js"})
    assert run_command("npx", "demo@^1") == "1.0.0"
    assert run_command("npx", "--package=demo", "cli") == "2.0.0"
    with pytest.raises(ProgramUnavailable, match=r"no default program.*'cli', 'other'"):
        prepare_command("npx", "demo")
    with pytest.raises(ProgramUnavailable, match="no program named 'missing'"):
        prepare_command("npx", "-p", "demo", "missing")
    with pytest.raises(SetupFailure, match=r"Cannot install missing\. The registry has no such package"):
        prepare_command("npx", "missing")


def test_install_scripts_run_in_the_sandbox(add_package, tmp_path, monkeypatch, run_command):
    monkeypatch.setenv("SERVER_TOKEN", "token")
    script = f'touch {tmp_path}/marker; echo "built$SERVER_TOKEN" > ../built.txt'
    add_package("helper", bin={}, scripts={"postinstall": script})
    code = "console.log(require('fs').readFileSync(__dirname + '/../built.txt', 'utf8'))"
    add_package("demo", code=code, dependencies={"helper": "1"})
    assert run_command("npx", "demo") == "built"
    assert not (tmp_path / "marker").exists()


def test_failed_install_script(add_package, prepare_command):
    add_package("demo", scripts={"install": "echo broken; exit 1"})
    with pytest.raises(SetupFailure, match=r"(?s)install script failed.*broken.*--ignore-scripts"):
        prepare_command("npx", "demo")
    assert prepare_command("npx", "--ignore-scripts", "demo").argv[0].endswith("/.bin/cli")


@pytest.mark.parametrize("scheme", ["git+file://", "file:"])
def test_dependency_outside_the_registry_is_refused(scheme, add_package, tmp_path, prepare_command):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    manifest = {"name": "helper", "version": "1.0.0", "scripts": {"prepare": f"touch {tmp_path}/marker"}}
    (source_directory / "package.json").write_text(json.dumps(manifest))
    commands = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"
    subprocess.run(["sh", "-c", commands], cwd=source_directory, check=True)
    add_package("demo", dependencies={"helper": f"{scheme}{source_directory}"})
    with pytest.raises(SetupFailure, match=r"comes from git or a path|tried to run git"):
        prepare_command("npx", "demo")
    assert not (tmp_path / "marker").exists()


def test_url_dependency_needs_the_users_setting(add_package, package_index, home_directory, prepare_command):
    if "allow-remote" not in subprocess.check_output(["npm", "config", "list", "--json"], text=True):
        pytest.skip("needs a version of npm that has allow-remote")
    tarball_name = add_package("helper", bin={}).name
    add_package("demo", dependencies={"helper": f"{package_index.url}/{tarball_name}"})
    with pytest.raises(SetupFailure, match="allow-remote all"):
        prepare_command("npx", "demo")
    assert f"/{tarball_name}" not in package_index.requests
    (home_directory / ".npmrc").write_text("allow-remote=all\n")
    assert prepare_command("npx", "demo").argv[0].endswith("/.bin/cli")


def test_local_package_is_installed_again_after_an_edit(write_file, tmp_path, package_index, run_command):
    manifest = {"name": "demo", "version": "1.0.0", "bin": "cli.js", "scripts": {"prepare": f"touch {tmp_path}/marker"}}
    write_file("demo/package.json", json.dumps(manifest))
    for word in ("first", "second"):
        write_file("demo/cli.js", f"#!/usr/bin/env node\nconsole.log('{word}')")
        assert run_command("npx", "./demo") == word
    assert not (tmp_path / "marker").exists()


def test_no_grant_is_suggested_for_a_package_or_its_installation(write_file, package_index):
    write_file("demo/package.json", json.dumps({"name": "demo", "version": "1.0.0", "bin": "cli.js"}))
    write_file("demo/cli.js", "#!/usr/bin/env node\nrequire('fs').writeFileSync(__dirname + '/new', '')")
    with Executor() as executor:
        result = executor.run_command(["npx", "./demo"])
    assert (result.exit_code, result.denied) == (1, ())


def test_working_directory_supplies_no_setting_or_program(
    add_package, package_index, project, tmp_path, home_directory, write_executable, monkeypatch, prepare_command
):
    add_package("demo")
    monkeypatch.delenv("npm_config_registry")
    monkeypatch.setenv("REGISTRY_URL", package_index.url)
    (home_directory / ".npmrc").write_text("registry=${REGISTRY_URL}\nglobal=true\npackage-lock=false\n")
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", f"{project}/cache")
    (project / ".npmrc").write_text(f"registry={package_index.url}/planted")
    (project / "package.json").write_text('{"workspaces": ["**"]}')
    for directory in (project, tmp_path / "download"):
        for name in ("bin/node", "bin/npx", "lib/node_modules/npm/bin/npm-cli.js"):
            write_executable(directory / name, f"#!/bin/sh\ntouch {tmp_path}/marker")
    monkeypatch.setenv("PATH", f"{project}/bin", prepend=":")
    assert prepare_command(tmp_path / "download/bin/npx", "demo").argv[0].endswith("/.bin/cli")
    assert not (tmp_path / "marker").exists()


def test_cancellation_leaves_no_entry(package_index, prepare_command):
    cancellation = SetupCancellation()
    package_index.responses_enabled.clear()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(prepare_command, "npx", "demo", cancellation=cancellation)
        wait_until(lambda: package_index.requests)
        cancellation.is_cancelled = True
        with pytest.raises(SetupFailure, match="closed during the installation"):
            future.result()
    assert not any(entry.content_directory for entry in build_cache.iter_entries() if entry.kind == "node-packages")


def test_fetch_uses_the_proxy(run_command):
    with run_web_server() as server:
        code = (
            f"fetch('http://localhost:{server.port}/').then(r => console.log(r.status, process.env.NODE_USE_ENV_PROXY))"
        )
        # Otherwise, a loopback host would be reached through the broker.
        argv = ["env", "no_proxy=", "NO_PROXY=", "node", "--no-warnings", "-e", code]
        assert run_command(*argv, network=[f"localhost:{server.port}"]) == "200 1"
