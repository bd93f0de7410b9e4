"""In a worker, every installed interpreter can read its data files, but not its installed packages."""

import json
import os
import subprocess

import pytest

from toolrun import Executor
from toolrun_runtimes.environments.certificates import CA_ENV_VARIABLES
from toolrun_runtimes.environments.interpreters import find_installed_pythons, inspect_python

TOOL_SOURCE = """
import importlib.util, subprocess, sys

def read_interpreter_data():
    import curses, datetime, ssl, zoneinfo

    curses.setupterm("xterm", 2)
    context = ssl.create_default_context()
    child = subprocess.run([sys.executable, "-c", "import ssl"], capture_output=True, text=True)
    data = [context.cert_store_stats(), context.security_level, curses.tigetnum("colors"), child.stderr]
    data.append(datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).isoformat())
    if importlib.util.find_spec("_tkinter"):
        import tkinter

        data.append(tkinter.Tcl().eval("clock format 0 -timezone :UTC -format %B"))
    return data

def list_readable_files(paths: list[str]):
    return [path for path in paths if not subprocess.run(["head", "-c1", path], capture_output=True).returncode]
"""


@pytest.mark.parametrize("executable", sorted(set(find_installed_pythons())))
def test_interpreter_data_is_readable_and_site_packages_are_hidden(write_file, monkeypatch, executable):
    write_file("tools.py", TOOL_SOURCE)
    program = "import json, tools; print(json.dumps(tools.read_interpreter_data()))"
    expected = json.loads(subprocess.check_output([executable, "-Bc", program], env={}))
    package_files = [
        os.path.join(directory, names[0])
        for site_packages in inspect_python(executable).site_packages
        for directory, _, names in os.walk(site_packages)
        if names and not os.path.islink(os.path.join(directory, names[0]))
    ]
    with Executor(python=executable) as executor:
        # This installs msgspec, for which uv may need the host's CA variables.
        assert executor.run("list_readable_files", {"paths": [executable, *package_files[:5]]}) == [executable]
    for name in CA_ENV_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with Executor(python=executable) as executor:
        assert executor.run("read_interpreter_data") == expected
