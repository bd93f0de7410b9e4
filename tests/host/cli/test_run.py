"""`toolrun run` and `toolrun exec`: arguments, output and exit codes."""

import argparse
import json
import os
import resource
import signal
import subprocess
import sys

import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun.cli.commands import exec as exec_command
from toolrun.execution.code_templates import CodeTemplateHandle

TOOLS_SOURCE = """
import os, subprocess, time
def echo_arguments(code: str, count: int = 0, tags: list[str] = [], untyped=None):
    return [code, count, tags, untyped]
def return_special_values():
    print("\\x1b]0;title\\x07")
    return [b"ab", float("inf"), 2**70, "\\x1b\\x9b"]
def fail():
    print("before")
    raise ValueError("\\x1b[2J")
def crash(): os.abort()
def sleep(): time.sleep(20)
def spawn(argv): subprocess.run(argv)
def read_canary(): return os.getenv("CANARY")
"""
TOOLRUN_ARGV = [sys.executable, "-m", "toolrun"]


@pytest.fixture(autouse=True)
def tools_file(write_file):
    return write_file("tools.py", TOOLS_SOURCE)


def test_first_readme_command_prints_expected_output(run_toolrun):
    process = run_toolrun("--isolate", "text-stats", '{"text": "to be or not to be"}')
    assert (process.stdout, process.stderr) == (
        '{"word_count": 6, "unique_words": 4, "top_words": ["be", "to", "not"]}\n',
        "",
    )


def test_arguments_are_accepted_as_pairs_stdin_json_and_parameters(run_toolrun):
    process = run_toolrun("run", "echo_arguments", "code=007", "--timeout", "9", "count=7", 'tags=["a"]', "untyped=7")
    assert json.loads(process.stdout) == ["007", 7, ["a"], 7]
    assert json.loads(run_toolrun("echo_arguments", "-", input='\ufeff{"code": "a"}\r\n').stdout)[0] == "a"
    assert json.loads(run_toolrun("text-stats", "text=a b b", "--param", "top_n=1").stdout)["top_words"] == ["b"]


def test_command_can_follow_options_and_option_value_is_not_a_command(run_toolrun, write_file):
    write_file("list", "")
    assert "echo_arguments" in run_toolrun("--tools", "tools.py", "list").stdout
    assert json.loads(run_toolrun("--allow-read", "list", "echo_arguments", "code=list").stdout)[0] == "list"


def test_result_is_json_and_control_characters_are_escaped(run_toolrun):
    process = run_toolrun("return_special_values")
    assert json.loads(process.stdout) == ["YWI=", "Infinity", 2**70, "\x1b\x9b"]
    failed_process = run_toolrun("fail")
    assert "before\n" in failed_process.stderr and "raise ValueError" in failed_process.stderr
    assert all(line.isprintable() for line in (process.stdout + process.stderr + failed_process.stderr).split("\n"))


@pytest.mark.parametrize(
    ("argv", "exit_code", "message"),
    [
        (["fail"], 1, "ValueError"),
        (["echo_argumnts"], 2, "echo_arguments"),
        (["echo_arguments", "{'code': 1}"], 2, "Cannot parse the arguments"),
        (["echo_arguments", "[1]"], 2, "one JSON object"),
        (["echo_arguments", "code"], 2, "key=value"),
        (["echo_arguments", "code=a", "count=many"], 2, "count"),
        (["echo_arguments", "code=a", "--param", "a=1"], 2, "parameters"),
        (["echo_arguments", "--memory", "lots"], 2, "`memory` must be"),
        (["echo_arguments", "code=a", "--allow-read", "absent"], 2, "does not exist"),
        (["sleep", "--timeout", "0.1"], 3, "--timeout"),
        (["crash"], 4, "SIGABRT"),
        (["sleep", "--python", "./absent"], 5, "absent"),
        (["exec", "absent.py"], 2, "absent.py"),
    ],
)
def test_exit_code_identifies_error_category(run_toolrun, argv, exit_code, message):
    process = run_toolrun(*argv)
    assert (process.returncode, process.stdout) == (exit_code, "")
    assert message in process.stderr and "host/toolrun" not in process.stderr


def test_denial_in_successful_call_is_printed_to_stderr(run_toolrun, monkeypatch):
    monkeypatch.setenv("CANARY", "x")
    process = run_toolrun("read_canary")
    assert (process.returncode, process.stdout) == (0, "null\n") and "--allow-env CANARY" in process.stderr
    assert run_toolrun("read_canary", "--allow-env", "CANARY").stdout == '"x"\n'


def test_exec_prints_result_and_writes_audit_log(run_toolrun, project):
    process = run_toolrun("exec", "-", "--audit", "audit.jsonl", input="print('hi')\r\n6 * 7\r\n")
    assert (process.stdout, process.stderr) == ("42\n", "hi\n")
    assert json.loads((project / "audit.jsonl").read_text())["outcome"] == "ok"


def test_exec_starts_no_template(write_file, monkeypatch, capfd):
    write_file("script.py", "import msgspec\n6 * 7")
    started_imports = []
    monkeypatch.setattr(CodeTemplateHandle, "_schedule_start", lambda self, imports: started_imports.append(imports))
    parser = argparse.ArgumentParser()
    exec_command.configure_parser(parser)
    assert exec_command.run_command(exec_command.parse_arguments(parser, ["script.py", "--venv", sys.prefix])) == 0
    assert (capfd.readouterr().out, started_imports) == ("42\n", [])


def test_sigint_leaves_no_process_and_no_traceback(run_toolrun):
    sleep_argv = build_unique_sleep_argv()
    argv = [*TOOLRUN_ARGV, "spawn", json.dumps({"argv": sleep_argv})]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, start_new_session=True) as host:
        wait_until(lambda: find_processes(sleep_argv))
        os.killpg(host.pid, signal.SIGINT)
        assert (host.stderr.read(), host.wait()) == ("", 130)
    assert not find_processes(sleep_argv)


def test_lone_surrogates_are_printed_as_escapes(run_toolrun, write_file):
    expected = {"\ud800": ["é\udfff", "\\ud800", "\\\ud800", "\\/ÿ"]}
    assert json.loads(run_toolrun("exec", "-", input=ascii(expected)).stdout) == expected
    write_file("tools.py", 'def get_text(text: str = "\\ud800"): return text')
    assert '"default": "\\ud800"' in run_toolrun("info", "get_text").stdout


@pytest.mark.parametrize("argv", [("echo_arguments", "-"), ("exec", "-"), ("exec", "/dev/zero")])
def test_endless_input_is_rejected(run_toolrun, argv):
    with open("/dev/zero", "rb") as stdin:
        process = run_toolrun(
            *argv, stdin=stdin, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**29,) * 2)
        )
    assert process.returncode == 2
    assert "exceeds the size limit of 64 MiB" in process.stderr
