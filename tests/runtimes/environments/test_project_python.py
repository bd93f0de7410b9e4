"""Reading a project's `requires-python`."""

import subprocess
import sys


def test_warm_cache_imports_no_parser_for_project_python(empty_cache, write_file):
    write_file("pyproject.toml", '[project]\nrequires-python = ">=3.10"\n')
    write_file("tools.py", "def get_one(): return 1")
    program = (
        "import sys, toolrun\nwith toolrun.Executor('tools.py') as executor: executor.run('get_one')\n"
        "print(*sorted({'packaging', 'tomllib'} & set(sys.modules)))"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", program], text=True).split() for _ in range(2)]
    assert outputs == [["packaging", "tomllib"], []]
