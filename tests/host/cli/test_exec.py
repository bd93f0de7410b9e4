"""`toolrun exec FILE ARGS...`: the script's arguments and sibling modules."""

import argparse
import json
import os

import pytest

from support.package_samples import write_files
from toolrun.cli.commands import exec as exec_command


@pytest.mark.parametrize(
    ("command_line", "script_argv", "timeout"),
    [
        ("--timeout 5 a.py x --timeout 6", "a.py x --timeout 6", 5),
        ("a.py --timeout 6 --count 3", "a.py --timeout 6 --count 3", None),
        ("a.py --output out.csv", "a.py --output out.csv", None),
        ("a.py --timeout soon", "a.py --timeout soon", None),
        ("a.py --help", "a.py --help", None),
        ("a.py -v", "a.py -v", None),
        ("a.py -- -x", "a.py -- -x", None),
        ("-- a.py --timeout 6", "a.py --timeout 6", None),
        ("--cpu 1 a.py --timeout 6 --output 1M", "a.py", 6),
        ("- --timeout 6", "-", 6),
    ],
)
def test_arguments_after_file_go_to_script_unless_all_are_options(command_line, script_argv, timeout, capsys):
    parser = argparse.ArgumentParser()
    exec_command.configure_parser(parser)
    options = exec_command.select_options(exec_command.parse_arguments(parser, command_line.split()), "import lib")
    assert (options.argv, options.timeout) == (script_argv.split(), timeout)
    assert ("Applying --timeout" in capsys.readouterr().err) == (timeout == 6)


@pytest.mark.parametrize("option", ["--allow-read=.", "--timeout=5", "--no-isolate"])
def test_ambiguous_option_is_refused(run_toolrun, project, option):
    write_files(project, {"main.py": "import sys; sys.argv[1:]"})
    process = run_toolrun("exec", "main.py", option)
    assert (process.returncode, process.stdout) == (2, "")
    assert f"toolrun exec -- FILE {option.partition('=')[0]}" in process.stderr
    assert json.loads(run_toolrun("exec", "--", "main.py", option).stdout) == [option]


def test_script_gets_arguments_and_imports_siblings_only(run_toolrun, project):
    script = """
import os, sys
def can_read(name):
    try:
        return bool(open(os.path.join(os.path.dirname(__file__), name)).read())
    except OSError:
        return False
if __name__ == "__main__":
    from package.inner import VALUE
[VALUE, [os.fsencode(item).hex() for item in sys.argv], *map(can_read, ["main.py", "unused.py", "notes.txt"])]
"""
    files = {
        "main.py": script,
        "helper.py": "VALUE = 'top level'",
        "package/helper.py": "VALUE = 'nested'",
        "package/inner.py": "import helper\nfrom . import helper as nested\nVALUE = [helper.VALUE, nested.VALUE]",
        "unused.py": "KEY = 1",
        "notes.txt": "private",
    }
    write_files(project / "scripts", files)
    argv = ["scripts/main.py", "--flag", "", "a b", os.fsdecode(b"\xff")]
    process = run_toolrun("exec", *argv)
    expected_argv = [os.fsencode(item).hex() for item in argv]
    assert json.loads(process.stdout) == [["top level", "nested"], expected_argv, True, False, False]
    assert "--allow-read scripts/notes.txt" in process.stderr


def test_sibling_that_links_outside_directory_is_not_read(run_toolrun, project):
    write_files(project, {"scripts/main.py": "import helper", "private.py": "print('sec' + 'ret')"})
    (project / "scripts/helper.py").symlink_to(project / "private.py")
    process = run_toolrun("exec", "scripts/main.py")
    assert process.returncode == 1 and "outside" in process.stderr and "secret" not in process.stderr
    assert 'scripts/main.py", line 1' in process.stderr


def test_granted_directory_allows_computed_imports_and_edits(run_toolrun, project):
    script = "import sys\nopen(__file__, 'a').write('\\n')\n__import__(sys.argv[1]).VALUE"
    write_files(project / "scripts", {"main.py": script, "plugin.py": "VALUE = 7"})
    assert run_toolrun("exec", "--allow-write", "scripts", "scripts/main.py", "plugin").stdout == "7\n"
