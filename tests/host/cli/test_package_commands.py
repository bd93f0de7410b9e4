"""`toolrun new`, `pack`, `publish`, `search` and `cache`."""

import json
import os
import subprocess
import sys

import pytest

from support.loopback_registry import start_static_server
from support.package_samples import build_python_package, build_script_package, build_zip, write_files
from toolrun import Executor


def check_toolrun_output(*argv, exit_code=0):
    """Run the CLI and assert its exit code. Return its stdout on success, and otherwise its stderr."""
    process = subprocess.run([sys.executable, "-m", "toolrun", *argv], capture_output=True, text=True)
    assert process.returncode == exit_code and "Traceback" not in process.stderr, process.stderr
    return process.stderr if exit_code else process.stdout


def test_new_package_runs_and_is_never_overwritten(project):
    check_toolrun_output("new", "tools/greeter")
    check_toolrun_output("new", "tools/raw", "--binary")
    assert json.loads(check_toolrun_output("greeter", "name=007", "--param", "greeting=Hi")) == {"message": "Hi, 007!"}
    assert json.loads(check_toolrun_output("raw", "name=team"))["request"]["input"] == {"name": "team"}
    assert "already exists" in check_toolrun_output("new", "tools/greeter", exit_code=5)
    assert check_toolrun_output("search", "greeting", "people").startswith("greeter ")


def test_tool_runs_from_bundle_and_from_static_registry(project):
    write_files(project / "source", build_script_package(body='echo 42 > "$2"'))
    assert check_toolrun_output("pack", "source") == "dist/script.zip\n"
    assert check_toolrun_output("--tools", "dist/script.zip", "script") == "42\n"
    check_toolrun_output("pack", "source", "--into", "site")
    with start_static_server(project / "site") as server:
        assert check_toolrun_output("--registry", server.url, "script") == "42\n"
    assert check_toolrun_output("--registry", server.url, "script") == "42\n"


def test_tool_runs_from_url(project, server):
    server.pages["/a.zip"] = (200, build_zip(build_script_package(body='echo 42 > "$2"')))
    assert check_toolrun_output("--tools", f"{server.url}/a.zip", "script") == "42\n"
    assert "canary" not in check_toolrun_output("--tools", f"{server.url}/b.zip?key=canary", "script", exit_code=5)


def test_output_of_failed_binary_is_printed_once(project):
    write_files(project / "source", build_script_package(body="echo canary >&2; exit 3"))
    assert check_toolrun_output("--tools", "source", "script", exit_code=1).count("canary") == 1


def test_stdout_of_failed_binary_is_printed_if_message_quotes_only_stderr(project):
    write_files(project / "source", build_script_package(body="echo 1; printf %2000s x | tr ' ' x >&2; exit 1"))
    assert "1" in check_toolrun_output("--tools", "source", "script", exit_code=1).splitlines()


def test_published_package_runs_from_registry(project, registry, monkeypatch):
    write_files(project / "source", build_script_package(body='echo 42 > "$2"'))
    assert "--registry" in check_toolrun_output("publish", "source", exit_code=2)
    monkeypatch.setenv("TOOLRUN_REGISTRY", registry.url)
    check_toolrun_output("publish", "source")
    assert check_toolrun_output("script") == "42\n"
    assert "already has 'script'" in check_toolrun_output("publish", "source", exit_code=5)


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["pack", "absent"], "not a package"),
        (["pack", "empty"], "function.py"),
        (["pack", "good", "--output", "good/spec.json/a.zip"], "spec.json"),
        (["new", "a|b"], "letters, digits"),
    ],
)
def test_invalid_input_prints_error_message(project, argv, expected_message):
    write_files(project / "good", build_python_package())
    write_files(project / "empty", {"spec.json": "{}"})
    assert expected_message in check_toolrun_output(*argv, exit_code=5)


def test_prune_keeps_entries_in_use_and_home_is_removed_only_by_name(project, cache):
    for name in ("busy", "idle"):
        files = build_script_package(name, 'echo 1 | tee "$HOME/saved" > "$2"')
        (project / f"{name}.zip").write_bytes(build_zip(files))
    check_toolrun_output("--tools", "idle.zip", "idle")
    with Executor("busy.zip") as executor:
        executor.run("busy")
        check_toolrun_output("cache", "prune", "--older-than", "1")
        assert len(os.listdir(cache / "packages")) == 2
        check_toolrun_output("cache", "prune")
        assert len(os.listdir(cache / "packages")) == 1
        assert executor.run("busy") == 1
        sizes = json.loads(check_toolrun_output("cache", "--json"))
        assert sizes["cache"]["packages"] > 0 and len(sizes["homes"]) == 2
        assert "is running" in check_toolrun_output("cache", "remove-home", "busy.zip", exit_code=5)
        assert "No home" in check_toolrun_output("cache", "remove-home", "..", exit_code=2)
        check_toolrun_output("cache", "remove-home", "idle.zip")
    listing = check_toolrun_output("cache")
    assert "busy.zip-" in listing and "idle.zip-" not in listing
