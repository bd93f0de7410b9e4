"""Binary packages, run end to end in a worker."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from support.package_samples import build_script_package, build_zip, write_files
from toolrun import Executor, InvalidArguments, LimitExceeded, Policy, SetupError, ToolError

C_SOURCE = """
#include <stdio.h>
int main(int argc, char **argv) {
    FILE *out = fopen(argv[2], "w");
    return fputs(argv[1], out) < 0 || fclose(out);
}
"""
GO_SOURCE = """
package main
import "os"
func main() { os.WriteFile(os.Args[2], []byte(os.Args[1]), 0o644) }
"""
NODE_SOURCE = "#!/usr/bin/env node\nrequire('fs').writeFileSync(process.argv[3], process.argv[2])"
SPEC_FILES = {"spec.json": '{"tool_id": "script", "tool_runtime_type": "binary"}'}


def require_program(program):
    if not shutil.which(program, path=None if program != "node" else os.defpath):
        pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def c_binary(tmp_path_factory):
    require_program("cc")
    path = tmp_path_factory.mktemp("c") / "echo"
    subprocess.run(["cc", "-x", "c", "-", "-o", path], input=C_SOURCE.encode(), check=True)
    return path.read_bytes()


@pytest.fixture
def run_package(project):
    def write_and_run_package(files, arguments=None, *, mode=0o755, parameters=None, **policy):
        with Executor(write_files(project / "package", files, mode), policy=Policy(**policy)) as executor:
            executor.add("script", parameters)
            return executor.run("script", arguments)

    return write_and_run_package


def test_c_binary_receives_request_as_one_argument(run_package, c_binary):
    arguments = {"text": "$(id) 'é'\n\0", "big": 2**70}
    request = run_package(SPEC_FILES | {"code/echo": c_binary}, arguments, parameters={"top_n": 2})
    assert (request["tool_id"], request["mode"], request["input"]) == ("script", "input", arguments)
    assert request["tool_data"]["tool_parameters"] == {"top_n": 2}


def test_go_binary_runs(run_package, tmp_path):
    require_program("go")
    write_files(tmp_path, {"main.go": GO_SOURCE})
    subprocess.run(["go", "build", "-o", "echo", "main.go"], cwd=tmp_path, check=True)
    assert run_package(SPEC_FILES | {"code/echo": (tmp_path / "echo").read_bytes()}, {"a": 1})["input"] == {"a": 1}


def test_node_script_runs(run_package):
    require_program("node")
    assert run_package(SPEC_FILES | {"code/echo.js": NODE_SOURCE}, {"a": 1})["input"] == {"a": 1}


def test_binary_without_execute_bit_runs_and_is_not_modified(run_package, project, c_binary):
    assert run_package(SPEC_FILES | {"code/echo": c_binary}, {"a": 1}, mode=0o644)["input"] == {"a": 1}
    assert not (project / "package/code/echo").stat().st_mode & 0o111


def test_script_reads_data_file_in_code_directory(run_package, project):
    files = build_script_package(body='cat "$(dirname "$0")/data.json" > "$2"') | {"code/data.json": "[1]"}
    assert run_package(files | {"code/.DS_Store": ""}, mode=0o644) == [1]
    (project / "script.zip").write_bytes(build_zip(files))
    with Executor("script.zip") as executor:
        assert executor.run("script") == [1]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ("exit 3", "exited with code 3"),
        ("kill -SEGV $$", f"killed by signal {signal.SIGSEGV:d}"),
        ("kill -PIPE $$", f"killed by signal {signal.SIGPIPE:d}"),
        ("true", "wrote no output file"),
        ('echo "{oops" > "$2"', "not valid JSON"),
        ('touch "$2"', "not valid JSON"),
        ('echo 1 > "$HOME/real"; ln -s "$HOME/real" "$2"', "not a regular file"),
        ('mkfifo "$2"', "not a regular file"),
        ('mkdir -p "$2/inner"', "not a regular file"),
    ],
)
def test_binary_failure_reports_cause_and_captured_output(run_package, body, expected_message):
    with pytest.raises(ToolError, match=expected_message) as error:
        run_package(build_script_package(body=f"echo out; echo err >&2; {body}"))
    assert (error.value.stdout, error.value.stderr) == ("out\n", "err\n")


def test_output_of_background_process_does_not_reach_the_next_call(project, caplog):
    body = """cd "$TMPDIR"; echo 1 > "$2"; echo own
    if [ -p started ]; then echo > started; read line < finished
    else mkfifo started finished; (read line < started; echo earlier call; echo > finished) & fi"""
    package_directory = write_files(project / "package", build_script_package(body=body), 0o755)
    with Executor(package_directory, policy=Policy(workers=1)) as executor:
        assert [executor.call("script").stdout for _ in range(2)] == ["own\n", "own\n"]
    assert "| earlier call" in caplog.text


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ({"code/a": "#!/bin/sh\n", "code/b": "#!/bin/sh\n"}, "several files .*'a', 'b'"),
        ({"code/function.py": "", "code/requirements.txt": ""}, '"tool_runtime_type" to "python"'),
        ({"code/sub/a": "#!/bin/sh\n"}, "has no binary"),
        ({"code/a": "#!/usr/bin/env sh\r\ntrue\r\n"}, "CRLF"),
        ({"code/a": "\ufeff#!/bin/sh\n"}, "byte order mark"),
        ({"code/a": "#!/absent/sh\n"}, "needs the interpreter '/absent/sh'"),
        ({"code/a": "#!/usr/bin/env absent-language\n"}, "needs the interpreter 'absent-language'"),
        ({"code/a": "echo hello\n"}, "neither a Linux executable nor a script"),
        ({"code/a": b"\xcf\xfa\xed\xfe" + bytes(100)}, "for macOS"),
    ],
)
def test_unusable_binary_reports_cause(run_package, code, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        run_package(SPEC_FILES | code)


def test_wrong_architecture_is_reported(run_package, c_binary):
    with pytest.raises(SetupError, match="wrong architecture: it is built for s390x"):
        run_package(SPEC_FILES | {"code/echo": c_binary[:18] + b"\x16\x00" + c_binary[20:]})


def test_input_size_is_limited_to_kernel_argument_limit(project):
    with Executor(write_files(project / "package", build_script_package())) as executor:
        envelope_length = len(json.dumps(executor.run("script", {"text": ""}), separators=(",", ":")))
        max_length_text = "x" * (128 * 1024 - envelope_length - 1)
        assert executor.run("script", {"text": max_length_text})["input"]["text"] == max_length_text
        with pytest.raises(InvalidArguments, match="128 KiB"):
            executor.run("script", {"text": max_length_text + "x"})


def test_previous_output_file_is_deleted_and_never_returned(project):
    body = 'case "$1" in *skip*) exit;; esac; n=$(ls "$(dirname "$2")" | wc -l); echo $n > "$2"'
    with Executor(write_files(project / "package", build_script_package(body=body))) as executor:
        assert [executor.run("script") for _ in range(3)] == [0, 0, 0]
        with pytest.raises(ToolError, match="no output file"):
            executor.run("script", {"skip": True})


@pytest.mark.parametrize(
    ("body", "policy", "expected_limit"),
    [
        ('head -c 200000 /dev/zero > "$2"', {"output": 100_000}, "output"),
        ('exec head -c 30000000 /dev/zero > "$2"', {"disk": "4MiB"}, "disk"),
        ("sleep 20", {"timeout": 0.3}, "timeout"),
    ],
)
def test_limits_apply_to_binary(run_package, body, policy, expected_limit):
    with pytest.raises(LimitExceeded) as error:
        run_package(build_script_package(body=body), **policy)
    assert error.value.limit == expected_limit


def test_credentials_are_passed_in_environment_not_argv(run_package):
    files = build_script_package(
        body='printf \'[%s, %s]\' "$1" "$TOOLRUN_CREDENTIALS" > "$2"',
        default_tool_usage_credentials={"token": "canary-1", "key": ""},
        tool_data={"token": "canary-1"},
        tool_source_code_link="https://me:canary-4@example.com/a.zip",
    )
    request, credentials = run_package(files, {"tool_model": {"api_key": "canary-3"}}, parameters={"key": "canary-2"})
    assert "canary" not in str(request)
    assert credentials == {"token": "canary-1", "key": "canary-2", "tool_model": {"api_key": "canary-3"}}
