"""`toolrun run` and `toolrun exec` print output and progress while the call runs."""

import subprocess
import sys

import pytest

from support.package_samples import build_script_package, write_files

SOURCE = """
    import logging, os, time

    def main():
        print("\\x1b[2Jwaiting", os.environ["API_TOKEN"])
        while not os.path.exists("signals/continue"):
            time.sleep(0.005)
        print("unfinished", end="")
        logging.getLogger("toolrun.progress").info("\\x1b[2Jstep", extra={"progress": 1, "total": 2})
        raise ValueError("failed")
"""


@pytest.mark.parametrize("argv", [["run", "main"], ["exec", "script.py"]])
def test_output_is_printed_once_while_call_runs_escaped_and_redacted(project, write_file, argv):
    write_file("script.py", write_file("tools.py", SOURCE).read_text() + "main()")
    (project / "signals").mkdir()
    grants = ["--allow-read", "signals", "--allow-env", "API_TOKEN=sk-live-0123456789"]
    command = [sys.executable, "-m", "toolrun", argv[0], *grants, argv[1]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "\\x1b[2Jwaiting [redacted]\n"
        (project / "signals/continue").touch()
        remaining_text = process.stderr.read()
        assert process.stdout.read() == ""
    assert remaining_text.startswith("unfinished\n[1/2] \\x1b[2Jstep\nTraceback")
    assert "waiting" not in remaining_text


def test_output_of_failed_import_is_printed(run_toolrun, write_file):
    write_file("tools.py", "print('imp' + 'orting')\n1 / 0\ndef main(): pass")
    assert run_toolrun("main").stderr.count("importing") == 1


def test_output_of_failed_binary_is_not_quoted_again(run_toolrun, project):
    write_files(project / "tools/script", build_script_package(body="echo first; echo second >&2; exit 3"))
    stderr = run_toolrun("script").stderr
    assert (stderr.count("first"), stderr.count("second"), stderr.count("toolrun: ")) == (1, 1, 1)
