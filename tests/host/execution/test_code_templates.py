"""Calls that are forked from a template give the results of a new process."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import uv

from support.waiting import wait_until
from toolrun import Executor, LimitExceeded, Policy, ToolError
from toolrun_worker.protocol.leading_imports import find_leading_imports

# A process that repeats the import gets another `IMPORTED_AT`.
LIBRARY_HEADER = "import os, time\nIMPORTED_AT = time.monotonic()\n"
LIBRARY_SOURCES = {
    "plain": "SETTING = os.environ.get('SETTING'); notes = []",
    "other": "",
    "cached": "from pathlib import Path\nCACHE = Path.home() / 'a/b'; CACHE.parent.mkdir(); CACHE.write_text('c')",
    "large": "items = [[index] for index in range(400_000)]",
    "printing": "print('imported')",
    "native_printing": "os.write(2, b'imported')",
    "threaded": "import threading; threading.Thread(target=time.sleep, args=(60,), daemon=True).start()",
    "opening": "file = open(__file__)",
    "identifying": "KEY = os.urandom(8)",
    "configured": "with open(os.environ['CONFIG']) as file: CONFIG = file.read()",
    "failing": "print('failing'); raise ValueError('no')",
    "hanging": "time.sleep(60)",
}


@pytest.fixture(scope="module")
def library_venv(tmp_path_factory):
    venv = tmp_path_factory.mktemp("templates") / "venv"
    subprocess.run([uv.find_uv_bin(), "venv", "-q", "-p", sys.executable, venv], check=True)
    (site_packages,) = venv.glob("lib/*/site-packages")
    for name, source in LIBRARY_SOURCES.items():
        (site_packages / f"{name}.py").write_text(LIBRARY_HEADER + source)
    return str(venv)


def run_until_template_is_decided(executor, source):
    """Run `source` once, and wait until the template that this starts is accepted or rejected."""
    result = executor.run_code(source)
    for *_, is_finished in list(executor._get_router().inline_code_handle._starts.values()):
        assert is_finished.wait(100)
    return result


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import json, a.b as c; from d import e as f, g\nimport h", ("a", "a.b", "d", "d:e", "d:g", "h")),
        ('\ufeff"""Text."""\r\n# note\nSIZE = 3\nfrom a import (\n  b,\n)  # note\nimport a', ("a", "a:b")),
        ("import a\na.use('b')\nimport c", ("a",)),
        ("import os\nos.environ['A'] = 'b'\nimport a", ()),
        ("text = '''\nimport a\n'''", ()),
        ("if False:\n    import a", ()),
        ("import a.__main__, b", ("a",)),
        ("#" * 4085 + "\nimport abcdef", ()),
    ],
    ids=range(8),
)
def test_leading_imports_end_at_first_statement_with_effects(source, expected):
    assert find_leading_imports(source) == expected


def test_calls_share_import_and_nothing_else(library_venv):
    source = (
        "import os, random, sys, plain, cached\n"
        "found = [plain.notes[:], os.environ.get('NOTE'), cached.CACHE.read_text(), os.listdir(os.environ['TMPDIR'])]\n"
        "plain.notes.append(1); os.environ['NOTE'] = 'a'; cached.CACHE.write_text('d')\n"
        "open(os.environ['TMPDIR'] + '/note', 'w').close()\n"
        "[plain.IMPORTED_AT, random.random(), found]"
    )
    with Executor(venv=library_venv) as executor:
        run_until_template_is_decided(executor, source)
        import_times, numbers, findings = zip(*(executor.run_code(source).value for _ in range(3)), strict=True)
        assert (len(set(import_times)), len(set(numbers))) == (1, 3)
        assert findings == ([[], None, "c", []],) * 3
        assert executor.stats()["run_code"].calls == 4
        assert executor.run_code("import sys, other; 'plain' in sys.modules").value is False
        assert executor.run_code("import os; os.environ['SETTING'] = 'a'; import plain; plain.SETTING").value == "a"


@pytest.mark.parametrize("name", ["printing", "native_printing", "threaded", "opening", "identifying", "configured"])
def test_library_with_side_effects_is_imported_for_each_call(library_venv, write_file, name):
    config_path = str(Path(write_file("config", "a")).resolve())
    source = f"import {name}; {name}.IMPORTED_AT"
    with Executor(venv=library_venv, policy=Policy(read=[config_path], env={"CONFIG": config_path})) as executor:
        results = [run_until_template_is_decided(executor, source) for _ in range(3)]
    assert len({result.value for result in results}) == 3
    assert {result.stdout + result.stderr for result in results} == {results[0].stdout + results[0].stderr}


def test_failing_import_is_error_of_each_call(library_venv):
    with Executor(venv=library_venv) as executor:
        for _ in range(3):
            with pytest.raises(ToolError, match="ValueError: no") as caught:
                executor.run_code("import failing")
            assert caught.value.stdout == "failing\n"
        with pytest.raises(LimitExceeded) as caught:
            executor.run_code("import hanging", timeout=0.1)
        assert caught.value.limit == "timeout"


def test_call_does_not_see_directory_modes_of_earlier_call(library_venv):
    source = (
        "import os, plain\n"
        "paths = [os.environ['HOME'], os.environ['TMPDIR'], os.path.dirname(os.environ['TMPDIR'])]\n"
        "modes = [os.stat(path).st_mode & 0o777 for path in paths]\n"
        "for path in paths: os.chmod(path, 0o755)\n"
        "modes"
    )
    with Executor(venv=library_venv) as executor:
        run_until_template_is_decided(executor, source)
        assert [executor.run_code(source).value for _ in range(2)] == [[0o700] * 3] * 2


def test_pages_that_call_copies_from_template_count_once(library_venv):
    source = "import time, large\nfor item in large.items: item[0]\ntime.sleep(0.1)\nlarge.IMPORTED_AT"
    with Executor(venv=library_venv, policy=Policy(memory="90MiB")) as executor:
        run_until_template_is_decided(executor, source)
        assert executor.run_code(source).value == executor.run_code(source).value
        with pytest.raises(LimitExceeded, match="memory"):
            executor.run_code("import time, large\ndata = b'a' * 2**26\ntime.sleep(20)")


def test_pandas_uses_template_with_new_random_numbers():
    source = (
        "import pandas, numpy, matplotlib.pyplot\n"
        "matrix = numpy.random.rand(300, 300)\n"
        "assert numpy.allclose(matrix @ numpy.linalg.inv(matrix), numpy.eye(300), atol=1e-5)\n"
        "matrix[0, 0]"
    )
    with Executor(venv=sys.prefix) as executor:
        run_until_template_is_decided(executor, source)
        assert len(executor._get_router().inline_code_handle._templates) == 1
        assert executor.run_code(source).value != executor.run_code(source).value


@pytest.mark.parametrize(
    ("module_source", "expected_import_count", "expected_number_count"),
    [
        ("import numpy.random", 1, 2),
        ("import numpy; numpy.random.seed(42)", 1, 1),
        ("import numpy; numpy.random.seed(time.time_ns() % 2**31 + 2**31)", 2, 2),
        ("import numpy; numpy.random.rand()", 2, 2),
        ("import numpy; generator = numpy.random.default_rng()", 2, 2),
    ],
)
def test_call_scope_forks_numpy_if_its_numbers_are_those_of_new_process(
    create_executor, module_source, expected_import_count, expected_number_count
):
    source = f"{LIBRARY_HEADER}{module_source}\ndef sample(): return [IMPORTED_AT, numpy.random.rand()]"
    executor = create_executor(source, {"venv": sys.prefix}, scope="call")
    import_times, numbers = zip(executor.run("sample"), executor.run("sample"), strict=True)
    assert (len(set(import_times)), len(set(numbers))) == (expected_import_count, expected_number_count)


@pytest.mark.parametrize(("name", "expected_import_count"), [("plain", 1), ("printing", 2), ("threaded", 2)])
def test_call_scope_preloads_imports_of_function_body(create_executor, library_venv, name, expected_import_count):
    source = f"def get_import_time():\n    'Text.'\n    import {name}\n    return {name}.IMPORTED_AT"
    executor = create_executor(source, {"venv": library_venv}, scope="call")
    assert len({executor.run("get_import_time") for _ in range(2)}) == expected_import_count


@pytest.mark.parametrize(
    ("source", "files", "expected"),
    [
        ("import plain; plain.IMPORTED_AT < created_at", {}, True),
        ("import os; os.environ['SETTING'] = 'a'; import plain; plain.SETTING", {}, "a"),
        ("import sys; 'plain' in sys.modules", {}, False),
        ("import plain; plain.NAME", {"plain.py": "NAME = 'own'"}, "own"),
    ],
)
def test_prestarted_workspace_keeps_imports_only_if_first_call_starts_with_them(library_venv, source, files, expected):
    with Executor(venv=library_venv) as executor:
        with executor.create_workspace() as workspace:
            workspace.run_code("import plain")
        assert wait_until(lambda: executor._sandbox_provider._prestarted, timeout=60)
        inputs = {"created_at": time.monotonic()}
        with executor.create_workspace(files=files) as workspace:
            assert workspace.run_code(source, inputs).value == expected


def test_prestarted_workspace_with_functions_keeps_variables_after_first_call(library_venv):
    with Executor(venv=library_venv) as executor:
        with executor.create_workspace() as workspace:
            workspace.run_code("import plain")
        assert wait_until(lambda: executor._sandbox_provider._prestarted, timeout=60)
        with executor.create_workspace(functions={"negate": lambda number: -number}) as workspace:
            workspace.run_code("import plain\nnumber = 1")
            assert workspace.run_code("negate(number)").value == -1
