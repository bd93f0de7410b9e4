"""`Executor.run_command` and `arun_command`."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess

import pytest

from toolrun import AuditLog, CallRefused, CommandResult, Executor, InvalidArguments, LimitExceeded, Policy, SetupError
from toolrun.supervisor.platform_support import platform_capabilities


@pytest.fixture
def executor(project):
    with Executor() as executor:
        yield executor


@pytest.fixture
def require_namespaces(executor):
    executor.run_command(["true"])
    if platform_capabilities.namespace_error:
        pytest.skip("needs user namespaces")


def list_grants(result):
    return [(denial.kind, denial.grant) for denial in result.denied]


def run_script(executor, script, **options):
    return executor.run_command(["bash", "-c", script], text=True, **options)


def test_exit_code_and_both_streams_are_returned(executor):
    argv = ["sh", "-c", "cat; echo error >&2; exit 3"]
    assert executor.run_command(argv, stdin=b"\xff\0") == CommandResult(3, b"\xff\0", b"error\n")
    assert executor.run_command(argv, stdin="é\r\n", text=True) == CommandResult(3, "é\r\n", "error\n")
    assert asyncio.run(executor.arun_command(argv)) == CommandResult(3, b"", b"error\n")


def test_signal_is_a_negative_exit_code(executor):
    assert executor.run_command(["sh", "-c", "kill -KILL $$"]).exit_code == -signal.SIGKILL


def test_timeout_raises_and_the_next_call_works(executor):
    with pytest.raises(LimitExceeded) as error:
        executor.run_command(["sleep", "60"], timeout=0.1)
    assert error.value.limit == "timeout"
    assert executor.run_command(["sleep", "0"]).exit_code == 0


def test_missing_program_is_a_setup_error(executor):
    with pytest.raises(SetupError, match="no-such-program"):
        executor.run_command(["no-such-program"])


@pytest.mark.parametrize("argv", ["ls -l", [], [""], ["echo", 1], ["echo", "a\0b"], ["echo", "\ud800"], None])
def test_invalid_argv_is_rejected(executor, argv):
    with pytest.raises(InvalidArguments, match="argv"):
        executor.run_command(argv)


def test_ungranted_argument_names_the_grant_that_allows_it(executor, write_file):
    write_file("data.json", "{}")
    assert [(denial.kind, denial.grant) for denial in executor.run_command(["cat", "data.json"]).denied] == [
        ("read", "data.json")
    ]
    with Executor(policy=Policy(read=["data.json"])) as granted_executor:
        assert granted_executor.run_command(["cat", "data.json"]) == CommandResult(0, b"{}", b"")


@pytest.mark.parametrize(
    "argv",
    [
        ["jq", ".a | sort", "data.json"],
        ["sort", "-r", "/dev/stdin"],
        ["tar", "cf", "-", "data.json"],
        ["ls", "--no-such-option"],
        ["id", "-un"],
        ["pwd"],
        ["printf", "%s", "\udcff"],
        ["timeout", "0.05", "sleep", "60"],
        ["bash", "-c", "diff <(sort) <(echo a) > /dev/stdout; echo error > /dev/stderr"],
        ["bash", "-c", "yes | head -1; echo ${PIPESTATUS[0]}"],
    ],
    ids=lambda argv: ascii(" ".join(argv)),
)
def test_result_equals_that_of_an_unsandboxed_run(write_file, argv):
    if not shutil.which(argv[0]):
        pytest.skip(f"needs {argv[0]}")
    write_file("data.json", '{"a": [2, 1]}')
    env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    expected = subprocess.run(argv, input=b"a\nb\n", capture_output=True, env=env, check=False)
    with Executor(policy=Policy(read=["data.json"])) as executor:
        result = executor.run_command(argv, stdin=b"a\nb\n")
    assert result == CommandResult(expected.returncode, expected.stdout, expected.stderr)


def test_large_input_and_output_are_complete(executor):
    data = os.urandom(3 * 2**20)
    assert executor.run_command(["cat"], stdin=data).stdout == data
    assert executor.run_command(["head", "-c", "1"], stdin=data).stdout == data[:1]


def test_oversized_argument_is_rejected(executor):
    with pytest.raises(InvalidArguments, match="128 KiB"):
        executor.run_command(["echo", "x" * 2**18])


def test_output_limit_covers_both_streams(project):
    with Executor(policy=Policy(output=100_000)) as executor:
        assert len(run_script(executor, "head -c 90000 /dev/zero").stdout) == 90_000
        with pytest.raises(LimitExceeded) as error:
            run_script(executor, "head -c 90000 /dev/zero; head -c 90000 /dev/zero >&2")
    assert error.value.limit == "output"


def test_full_scratch_directory_exceeds_the_disk_limit(require_namespaces):
    with Executor(policy=Policy(disk=2**21)) as executor:
        with pytest.raises(LimitExceeded) as error:
            run_script(executor, "head -c 3M /dev/zero > $TMPDIR/file; true")
        assert error.value.limit == "disk"
        assert run_script(executor, "ls $TMPDIR") == CommandResult(0, "", "")


@pytest.mark.parametrize("final_step", ["true", "chmod 0 $HOME/directory", "rmdir $HOME/../shm"])
def test_no_process_or_scratch_file_reaches_the_next_call(executor, final_step):
    script = f"touch $TMPDIR/file; mkdir $HOME/directory; setsid sleep 60 &> /dev/null & {final_step}"
    assert run_script(executor, script).exit_code == 0
    script = "find $TMPDIR $HOME $HOME/../shm -mindepth 1; grep -ls '^slee[p]' /proc/[0-9]*/comm; true"
    assert run_script(executor, script) == CommandResult(0, "", "")


def test_background_process_that_holds_stdout_does_not_block_the_result(executor):
    assert run_script(executor, "sleep 600 & echo started").stdout == "started\n"


def test_command_cannot_open_the_memory_of_its_worker(executor, require_namespaces):
    script = "for path in /proc/$PPID/mem /proc/$PPID/task/*/mem /proc/$$/mem; do : < $path; echo $?; done"
    assert run_script(executor, script).stdout.split() == ["1", "1", "0"]


def test_tmp_is_private_and_a_discarded_file_is_reported(executor, require_namespaces):
    path = f"/tmp/toolrun-test-{os.urandom(8).hex()}"
    assert run_script(executor, f"echo a > {path}; cat {path}; rm {path}") == CommandResult(0, "a\n", "")
    assert list_grants(run_script(executor, f"echo a > {path}")) == [("write", path)]
    assert run_script(executor, f"test -e {path}").exit_code == 1
    result = executor.run_command(["bash", "-c", 'echo a > "$0"', path])
    assert (result.exit_code, [denial.kind for denial in result.denied]) == (1, ["write"])
    assert run_script(executor, f"touch {path} && rm {path}").exit_code == 0
    assert not os.path.exists(path)


@pytest.mark.parametrize(
    ("argv", "expected_grants"),
    [
        (["grep", "-s", "a", "data.json", "my file"], [("read", "data.json"), ("read", "my file")]),
        (["grep", "-s", "--file=data.json"], [("read", "data.json")]),
        (["grep", ".", "data.json"], [("read", "data.json")]),
        (["grep", ".", "missing.json"], []),
        (["sh", "-c", "cat data.json | wc -l"], [("read", "data.json")]),
        (["cp", "/dev/stdin", "/dev/stdout"], []),
        (["ls"], [("read", "./")]),
        (["bash", "-c", "echo 1 > new"], [("write", "new")]),
        (["sort", "-o", "output/new"], [("write", "output/new")]),
        (["tar", "cf", "new.tar", "/etc/passwd"], [("write", "new.tar")]),
        (["mkdir", "new"], [("write", "./")]),
        (["mkdir", "-p", "new"], [("write", "new/")]),
        (["grep", "-rs", "a", "."], [("read", "./")]),
        (["timeout", "60", "tr", ".", "/"], []),
        (["rm", "-f", "output/old"], [("write", "output/")]),
        (["sh", "-c", "test -f data.json || echo missing"], [("read", "data.json")]),
        (["sh", "-c", "for name in *.json output/*; do :; done"], [("read", "./"), ("read", "output/")]),
        (["sh", "-c", "echo 'data.json *' $(( 2 * 3 )) output; case a in *) ;; esac # data.json"], []),
    ],
    ids=str,
)
def test_denial_names_the_grant(executor, write_file, argv, expected_grants):
    for name in ("data.json", "my file", "output/old"):
        write_file(name, "a")
    assert list_grants(executor.run_command(argv)) == expected_grants


@pytest.mark.parametrize(
    ("command_line", "output_path"),
    [
        ("cp -n input/data new", "new"),
        ("cp -r input new", "new/data"),
        ("ln -s input/data new", "new"),
        ("mkdir new", "new"),
        ("git clone --quiet input new", "new/.git"),
    ],
)
def test_command_succeeds_with_the_suggested_write_grant(write_file, command_line, output_path):
    write_file("input/data", "a")
    subprocess.run(["git", "init", "--quiet", "input"], check=True)
    with Executor(policy=Policy(read=["input"])) as executor:
        [(kind, grant)] = list_grants(executor.run_command(command_line.split()))
    with Executor(policy=Policy(read=["input"], **{kind: [grant]})) as executor:
        result = executor.run_command(command_line.split())
    assert (result.exit_code, result.denied) == (0, ())
    assert os.path.exists(output_path)


@pytest.mark.parametrize(
    ("command_line", "grant"), [("tee data", "data"), ("chmod 600 data", "data"), ("sed -i s/a/b/ data", "./")]
)
def test_change_of_a_readable_file_names_the_write_grant(write_file, command_line, grant):
    write_file("data", "a")
    with Executor(policy=Policy(read=["data"])) as executor:
        assert list_grants(executor.run_command(command_line.split())) == [("write", grant)]


def test_unwritten_placeholder_is_reported(write_file):
    write_file("data", "a")
    with Executor(policy=Policy(read=["data"], write=["new", "unused", "directory/"])) as executor:
        for argv in (["cp", "-n", "data", "new"], ["mkdir", "directory"]):
            [denial] = executor.run_command(argv).denied
            assert (denial.target, "`--allow-write ./`" in str(denial)) == (argv[-1], True)
        assert run_script(executor, "true > new; mkdir -p directory").denied == ()


def test_cpu_affinity_does_not_reach_the_next_call(executor):
    script = "taskset -p $$ | cut -d: -f2"
    expected_mask = run_script(executor, script).stdout
    run_script(executor, f"taskset -pc {min(os.sched_getaffinity(0))} $PPID")
    assert run_script(executor, script).stdout == expected_mask


def test_working_directory_is_named_unambiguously(executor):
    assert "tried to read ./. Allow" in str(executor.run_command(["ls", "."]).denied[0])


def test_stderr_does_not_reveal_whether_another_path_exists(executor, write_file):
    message = f"cat: {write_file('other.txt', '')}: No such file or directory"
    assert run_script(executor, "cat >&2", stdin=message).denied == ()


def test_silent_lookup_names_the_host(executor, require_namespaces):
    result = run_script(executor, "getent ahosts first.invalid; getent ahosts second.invalid")
    assert list_grants(result) == [("network", "first.invalid"), ("network", "second.invalid")]
    assert run_script(executor, "true").denied == ()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_failed_connection_names_the_address(executor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = "{}:{}".format(*server.getsockname())
        assert list_grants(executor.run_command(["curl", "-sS", endpoint])) == [("network", endpoint)]


def test_replaced_program_runs_in_its_new_version(executor, write_file, project):
    for version in ("1", "2"):
        path = write_file("new", f"#!/bin/sh\necho {version}\n")
        path.chmod(0o755)
        path.rename(project / "program")
        assert executor.run_command(["./program"], text=True).stdout == f"{version}\n"


def test_hooks_live_output_and_redaction_apply(project):
    chunks, token = [], "token-0123456789abcdef"
    with Executor(
        policies={"run_command": Policy(env={"API_TOKEN": token})},
        before_call=lambda name, arguments: arguments["argv"][0] != "rm",
        after_call=AuditLog("audit.jsonl"),
        on_output=lambda name, stream, text: chunks.append(text),
    ) as executor:
        result = run_script(executor, "echo $API_TOKEN; echo $API_TOKEN >&2")
        with pytest.raises(CallRefused):
            executor.run_command(["rm", "file"])
    assert result == CommandResult(0, f"{token}\n", "[redacted]\n")
    assert "".join(chunks) == "[redacted]\n" * 2
    entries = map(json.loads, (project / "audit.jsonl").read_text().splitlines())
    assert [(entry["tool"], entry["outcome"]) for entry in entries] == [
        ("run_command", "ok"),
        ("run_command", "CallRefused"),
    ]


def test_concurrent_commands_get_their_own_output(executor):
    async def run_commands():
        return await asyncio.gather(*(executor.arun_command(["cat"], stdin=str(index)) for index in range(12)))

    assert [int(result.stdout) for result in asyncio.run(run_commands())] == list(range(12))
