"""`toolrun run --ask`, on a pseudoterminal."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from toolrun.permissions.grant_store import read_grants

TOOLS_SOURCE = """
# /// script
# [tool.toolrun]
# env = ["GREETING"]
# ///
import os

def copy_text():
    print("started")
    text = os.environ["GREETING"] + open("input.txt").read()
    open("output.txt", "w").write(text)
    return text
"""


@pytest.fixture(autouse=True)
def tool_files(write_file, monkeypatch):
    monkeypatch.setenv("GREETING", "hello ")
    write_file("tools.py", TOOLS_SOURCE)
    write_file("input.txt", "world")


def run_with_answers(*answers, flags=()):
    """Return the exit code, stdout and terminal output of `toolrun copy_text --ask`."""
    master_fd, slave_fd = os.openpty()
    with open(master_fd, "r+b", buffering=0) as terminal:
        terminal.write("".join(f"{answer}\n" for answer in answers).encode() + b"\x04")
        argv = [sys.executable, "-m", "toolrun", "copy_text", "--ask", *flags]
        process = subprocess.Popen(argv, stdin=slave_fd, stderr=slave_fd, stdout=subprocess.PIPE, text=True)
        os.close(slave_fd)
        output = b""
        # Reading fails when the last process has closed the terminal.
        with suppress(OSError):
            while chunk := terminal.read(4096):
                output += chunk
        stdout = process.communicate()[0]
    return process.returncode, stdout, output.decode()


def test_one_command_collects_and_stores_every_grant(project):
    exit_code, stdout, output = run_with_answers("y", "y", "y", "y", "y", "y")
    assert (exit_code, stdout, output.count("started\r\n")) == (0, '"hello world"\n', 3)
    (grant,) = read_grants()
    expected_targets = ["GREETING", f"{project}/input.txt", f"{project}/output.txt"]
    assert [permission.target for permission in grant.permissions] == expected_targets
    assert run_with_answers()[:2] == (0, '"hello world"\n')


@pytest.mark.parametrize(("answer", "expected_grant_count"), [("y", 2), ("n", 1)])
def test_grant_covers_the_whole_file_only_if_the_user_agrees(write_file, answer, expected_grant_count):
    write_file("tools.py", f"{TOOLS_SOURCE}\ndef get_one(): return 1\n")
    _, _, output = run_with_answers("y", "n", "y", answer)
    assert "Other tools in its file: get_one" in output
    assert len(read_grants()) == expected_grant_count


def test_tool_runs_again_only_if_the_user_agrees():
    exit_code, _, output = run_with_answers("y", "y", "", "n")
    assert (exit_code, output.count("started\r\n"), read_grants()) == (1, 1, [])


def test_dangerous_symlink_target_is_shown_and_needs_the_full_answer(project, tmp_path):
    (tmp_path / "private.txt").write_text("canary")
    (project / "input.txt").unlink()
    (project / "input.txt").symlink_to(tmp_path / "private.txt")
    exit_code, _, output = run_with_answers("y", "y", "n")
    assert f"Grant --allow-read {tmp_path}/private.txt  (DANGER: outside the working directory)?" in output
    assert (exit_code, output.count("started\r\n")) == (1, 1)
    assert run_with_answers("y", "yes", "y", "y", "y", "n")[:2] == (0, '"hello canary"\n')


def test_piped_input_cannot_answer():
    argv = [sys.executable, "-m", "toolrun", "copy_text", "--ask"]
    process = subprocess.run(argv, input="y\n" * 9, capture_output=True, text=True)
    assert process.returncode == 2
    assert "needs a terminal" in process.stderr and "started" not in process.stderr


@pytest.mark.parametrize(
    ("answers", "expected_target", "expected_stdout"),
    [(["yes"], "API_KEY@a.example", '"toolrun_"\n'), (["y", "y"], "API_KEY", '"sk-value"\n')],
)
def test_credential_is_offered_as_a_dangerous_secret_first(
    write_file, monkeypatch, answers, expected_target, expected_stdout
):
    monkeypatch.setenv("API_KEY", "sk-value")
    request = '# /// script\n# [tool.toolrun]\n# network = ["a.example"]\n# env = ["API_KEY"]\n# ///\n'
    write_file("tools.py", f'{request}import os\ndef copy_text(): return os.environ["API_KEY"][:8]')
    exit_code, stdout, output = run_with_answers("y", *answers, "y")
    assert (exit_code, stdout) == (0, expected_stdout)
    assert "Grant --allow-secret API_KEY@a.example  (DANGER: the tool chose the host" in output
    assert [permission.target for permission in read_grants()[0].permissions] == ["a.example", expected_target]


def test_denied_path_is_not_offered(write_file):
    write_file("tools.py", TOOLS_SOURCE.replace('env = ["GREETING"]', 'read = ["input.txt"]'))
    exit_code, _, output = run_with_answers(flags=["--deny=input.txt", "--allow-env=GREETING"])
    assert exit_code == 1
    assert "Not offering `--allow-read" in output
    assert "which `deny` protects" in output
    assert "[y" not in output
