"""The standard library gives the same results in a worker as in an unsandboxed interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.snippets import HAS_NAMESPACES
from toolrun import Executor

SAMPLES_FILE = Path(__file__).with_name("standard_library_samples.py")


@pytest.mark.parametrize("group", ["portable", "with_namespaces"])
def test_samples_match_unsandboxed_results(write_file, tmp_path, group):
    if group == "with_namespaces" and not HAS_NAMESPACES:
        pytest.skip("these samples listen on sockets or use /dev/shm")
    write_file("samples.py", SAMPLES_FILE.read_text())
    program = f"import json, samples; print(json.dumps(samples.run_samples({group!r})))"
    env = {name: os.environ[name] for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "TZ") if name in os.environ}
    env |= {"PATH": os.defpath, "LANG": "C.UTF-8", "HOME": str(tmp_path), "PYTHONPATH": os.getcwd()}
    expected = json.loads(subprocess.check_output([sys.executable, "-Bc", program], env=env))
    assert len(expected) > 3
    with Executor("samples.py", venv=sys.prefix) as executor:
        result = executor.call("run_samples", {"group": group})
    assert result.value == expected
    assert result.denied == ()
    # On Python 3.15, a child interpreter reports that this venv's editable install is inaccessible.
    assert result.stderr == "" or "use_start_methods" in expected


def test_subinterpreter_imports_a_src_layout_package(write_file):
    write_file("src/shop/__init__.py", "")
    write_file("src/shop/prices.py", "def get_price(count): return 7 * count")
    write_file("src/shop/taxes.py", "RATE = 2")
    source = """
    from concurrent.futures import InterpreterPoolExecutor
    from shop.prices import get_price

    def get_total(count: int):
        with InterpreterPoolExecutor(1) as pool:
            price = pool.submit(get_price, count).result()
        from shop.taxes import RATE
        return price * RATE
    """
    with Executor(write_file("tools.py", source)) as executor:
        assert [executor.run("get_total", {"count": count}) for count in (2, 3)] == [28, 42]
