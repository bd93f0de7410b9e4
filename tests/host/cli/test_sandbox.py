"""`toolrun sandbox`: a command's stdio, signals and exit code behave as in a plain pipeline."""

import fcntl
import json
import os
import pty
import random
import shlex
import signal
import subprocess
import sys
import termios
from contextlib import ExitStack, suppress
from subprocess import PIPE

import psutil
import pytest

from support.snippets import build_unique_sleep_argv, find_processes
from support.waiting import wait_until
from toolrun.cli.commands import sandbox as sandbox_command
from toolrun.cli.options import build_policies
from toolrun.cli.parser import _build_parser
from toolrun.cli.passthrough.relays import TerminalEscaper

SANDBOX_ARGV = [sys.executable, "-m", "toolrun", "sandbox"]

pytestmark = pytest.mark.usefixtures("project")


def run_script(script):
    """Run `script` in Bash, where `sandbox` is the command under test."""
    source = f'sandbox() {{ {shlex.join(SANDBOX_ARGV)} "$@"; }}\n{script}'
    return subprocess.run(["bash", "-c", source], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def reset_signals():
    """A test runner in the background inherits ignored signals."""
    for signal_number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP):
        signal.signal(signal_number, signal.SIG_DFL)


@pytest.fixture
def start_sandbox():
    with ExitStack() as cleanup:

        def start_process(*argv, **options):
            options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "preexec_fn": reset_signals} | options
            process = cleanup.enter_context(subprocess.Popen([*SANDBOX_ARGV, *argv], **options))
            cleanup.callback(process.kill)
            return process

        yield start_process


@pytest.mark.parametrize(
    ("script", "expected_stdout"),
    [
        ("yes | sandbox -- head -1; echo ${PIPESTATUS[@]}", "y\n141 0\n"),
        ("sandbox -- yes | head -1; echo ${PIPESTATUS[@]}", "y\n141 0\n"),
        ("sandbox sh -c 'for i in 1 2 3; do printf o; printf e >&2; done; exit 7' 2>&1; echo $?", "oeoeoe7\n"),
        ("echo a >f; sandbox -- sh -c 'echo b; test -p /dev/stdout -a -p /dev/stdin' >>f && cat f", "a\nb\n"),
        ("seq 3 | { sandbox -- sh -c 'read line; echo got $line'; cat; }", "got 1\n2\n3\n"),
        ("seq 99999 >f; { sandbox -- sh -c 'read line; echo got $line'; head -1; } <f", "got 1\n2\n"),
        ("sandbox -- sh -c 'cat || echo no input; echo x >&2 || echo no stderr' <&- 2>&-", "no input\nno stderr\n"),
        ("sandbox -- echo x >&- 2>/dev/null; echo $?", "1\n"),
        ("sandbox -- echo x 2>&1 >/dev/full; echo $?", "toolrun: Cannot write stdout: No space left on device.\n125\n"),
        ("sandbox -- absent-program 2>&-; echo $?", "127\n"),
        ("sandbox -- printf '%s|' --help -- '' $'\\xff' | tr '\\377' X", "--help|--||X|"),
    ],
)
def test_streams_behave_as_in_plain_pipeline(script, expected_stdout):
    process = run_script(script)
    assert (process.stdout, process.stderr) == (expected_stdout, "")


@pytest.mark.parametrize(
    ("argv", "exit_code", "message"),
    [
        (["--", "absent-program"], 127, "not found"),
        (["--", "./data.txt"], 126, "data.txt"),
        (["--", "./corrupt"], 126, "corrupt"),
        (["--unknown", "--", "true"], 125, "--unknown"),
        (["--"], 125, "COMMAND"),
        (["--ray", "auto", "true"], 125, "this machine"),
        (["--disk", "1M", "--", "sh", "-c", "head -c 50M /dev/zero >~/f; exit 0"], 125, "--disk"),
        (["--cpu", "0.1", "--", "sh", "-c", "while :; do :; done"], 125, "--cpu"),
    ],
)
def test_own_errors_have_distinct_exit_codes(start_sandbox, project, argv, exit_code, message):
    (project / "data.txt").write_text("text")
    (project / "corrupt").write_bytes(b"\0\1\2")
    (project / "corrupt").chmod(0o755)
    process = start_sandbox(*argv)
    assert process.wait() == exit_code
    assert message.encode() in process.stderr.read() and process.stdout.read() == b""


def test_timeout_applies_while_nothing_reads_stdout(start_sandbox):
    process = start_sandbox("--timeout", "0.3", "--", "yes")
    assert process.wait() == 125 and b"--timeout" in process.stderr.read()


@pytest.mark.parametrize(
    ("policy_text", "flags", "timeout"),
    [(None, [], float("inf")), ("cpu = 1", [], float("inf")), ("timeout = 30", [], 30), ("", ["--timeout=2"], 2)],
)
def test_timeout_applies_only_if_requested(project, policy_text, flags, timeout):
    if policy_text is not None:
        (project / "policy.toml").write_text(f"[defaults]\n{policy_text}")
        flags = [*flags, "--policy", "policy.toml"]
    options = sandbox_command.parse_arguments(_build_parser("sandbox")[1], [*flags, "true"])
    assert build_policies(options)[0].timeout == timeout


def test_large_stream_is_copied_exactly_in_bounded_memory(start_sandbox):
    block = random.Random(0).randbytes(2**20)
    stdin_fd, input_fd = os.pipe()
    output_fd, stdout_fd = os.pipe()
    for fd in (stdin_fd, stdout_fd):
        os.set_blocking(fd, False)
    process = start_sandbox("--output", "1KiB", "--", "cat", stdin=stdin_fd, stdout=stdout_fd)
    source = "import random, sys; sys.stdout.buffer.writelines([random.Random(0).randbytes(2**20)] * 200)"
    with subprocess.Popen([sys.executable, "-c", source], stdout=input_fd), open(output_fd, "rb") as output:
        assert output.read(len(block)) == block
        initial_bytes = psutil.Process(process.pid).memory_info().rss
        assert all(output.read(len(block)) == block for _ in range(199))
        assert psutil.Process(process.pid).memory_info().rss < initial_bytes + 20 * 2**20
        assert not os.get_blocking(stdin_fd) and not os.get_blocking(stdout_fd)
        for fd in (stdin_fd, input_fd, stdout_fd):
            os.close(fd)
        assert (output.read(), process.wait()) == (b"", 0)


def test_closing_a_stream_takes_effect_while_command_runs(start_sandbox):
    process = start_sandbox("sh", "-c", "head -c 1; exec <&- >&-; sleep 60", bufsize=0)
    process.stdin.write(b"x")
    assert process.stdout.read() == b"x"
    with pytest.raises(BrokenPipeError):
        while True:
            process.stdin.write(bytes(2**16))
    assert process.poll() is None


def test_command_that_kills_its_process_group_dies_by_that_signal(start_sandbox):
    process = start_sandbox("sh", "-c", "echo last; kill -KILL 0")
    assert (*process.communicate(), process.returncode) == (b"last\n", b"", -signal.SIGKILL)


def test_signals_reach_command_and_its_death_is_reproduced(start_sandbox):
    names = ["INT", "HUP", "QUIT", "USR1", "USR2", "TERM"]
    source = """
import os, signal, sys
numbers = [signal.Signals["SIG" + name] for name in sys.argv[1:]]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
for _ in numbers:
    print(signal.Signals(signal.sigwait(numbers)).name[3:], flush=True)
os.abort()
"""
    process = start_sandbox(sys.executable, "-Sc", source, *names, text=True)
    assert process.stdout.readline() == "ready\n"
    for name in names:
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.stdout.readline() == f"{name}\n"
    assert (process.wait(), process.stderr.read()) == (-signal.SIGABRT, "")


def test_job_stops_and_continues_with_all_its_processes(start_sandbox):
    sleep_argv = build_unique_sleep_argv()
    process = start_sandbox("sh", "-c", f"{shlex.join(sleep_argv)}; exit 3", process_group=0)
    wait_until(lambda: find_processes(sleep_argv))
    [sleep_process] = find_processes(sleep_argv)
    for _ in range(2):
        process.send_signal(signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        wait_until(lambda: sleep_process.status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: sleep_process.status() != psutil.STATUS_STOPPED)
    process.send_signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT and not find_processes(sleep_argv)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_toolrun_leaves_no_process(start_sandbox, signal_number):
    sleep_argv = build_unique_sleep_argv()
    process = start_sandbox("sh", "-c", f"setsid {shlex.join(sleep_argv)} & exec yes")
    wait_until(lambda: find_processes(sleep_argv))
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    assert process.wait() == -signal_number

    def is_alive(descendant):
        with suppress(psutil.NoSuchProcess):
            return descendant.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, descendants)))


def test_terminal_is_not_handed_over_and_its_output_is_escaped(start_sandbox):
    controller_fd, terminal_fd = pty.openpty()
    attributes = termios.tcgetattr(terminal_fd)
    attributes[3] &= ~termios.ECHO
    termios.tcsetattr(terminal_fd, termios.TCSANOW, attributes)
    script = r"""test -t 0 -o -t 1 -o -t 2 || (: </dev/tty) 2>&- && echo terminal; cat; printf '\033[2J' >&2"""
    process = start_sandbox(
        *("sh", "-c", script),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.write(controller_fd, "typed é\n\x04".encode())
    os.close(terminal_fd)
    output = b""
    with suppress(OSError):
        while chunk := os.read(controller_fd, 4096):
            output += chunk
    assert (process.wait(), output.decode()) == (0, "typed é\r\n\\x1b[2J")
    os.close(controller_fd)


def test_escaping_does_not_depend_on_chunk_boundaries():
    data = "a\x9b2J\u202e\x1b]0;é\r\nb\rc".encode() + b"\x9b\r\xe2\x80"
    for chunk_size in range(1, len(data) + 1):
        escaper = TerminalEscaper()
        chunks = [data[index : index + chunk_size] for index in range(0, len(data), chunk_size)]
        text = b"".join(map(escaper.escape_chunk, [*chunks, b""])).decode()
        assert text == "a\\x9b2J\\u202e\\x1b]0;é\nb\\rc\\x9b\\r\\xe2\\x80"


def test_denials_are_printed_once_while_command_runs_and_audited(start_sandbox, project, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "value")
    (project / "data.txt").write_text("text")
    script = """
        cat "$1" 2>&-; echo 'SERVICE_TOKEN is not set' >&2; read line
        bash -c ': </dev/tcp/127.0.0.1/9' 2>&-; read line
    """
    flags = ["--allow-net", "127.0.0.1:7", "--audit", "audit.jsonl"]
    process = start_sandbox(*flags, "--", "sh", "-c", script, "sh", "data.txt", text=True)
    first_lines = "".join(process.stderr.readline() for _ in range(3))
    assert "--allow-read data.txt" in first_lines and "--allow-env SERVICE_TOKEN" in first_lines
    print(file=process.stdin, flush=True)
    assert "--allow-net 127.0.0.1:9" in process.stderr.readline()
    assert process.communicate("\n") == ("", "")
    record = json.loads((project / "audit.jsonl").read_text())
    assert (record["tool"], record["outcome"], len(record["denied"])) == ("run_command", "ok", 3)


def test_home_is_kept_only_on_request():
    script = "for flag in '' '' --home=h --home=h; do sandbox $flag sh -c 'printf x >>~/f; cat ~/f; echo'; done"
    assert run_script(script).stdout == "x\nx\nx\nxx\n"


def test_start_up_omits_slow_imports():
    argv = [sys.executable, "-X", "importtime", *SANDBOX_ARGV[1:], "true"]
    stderr = subprocess.run(argv, capture_output=True, text=True, check=True, input="").stderr
    module_names = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "msgspec" in module_names
    assert module_names.isdisjoint(["asyncio", "logging", "platformdirs", "shutil", "subprocess"])
    if sys.version_info >= (3, 15):
        assert module_names.isdisjoint(["toolrun_runtimes.packages", "toolrun_runtimes.source_files"])
