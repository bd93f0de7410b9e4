"""Common libraries and programs work in the sandbox without modification."""

import shutil
import subprocess
import sys

import pytest

from support.snippets import HAS_NAMESPACES
from toolrun import Executor, ToolError

PYTHON_WORKLOADS = {
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(40) as pool:
            result = sum(pool.map(lambda index: time.sleep(0.01) or index, range(40))) == 780
    """,
    "asyncio": """
        import asyncio
        async def main():
            child = await asyncio.create_subprocess_exec("echo", "hi", stdout=-1)
            return await asyncio.to_thread(abs, -1), (await child.communicate())[0]
        result = asyncio.run(main()) == (1, b"hi\\n")
    """,
    "multiprocessing": """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        with multiprocessing.Pool(2) as pool, ProcessPoolExecutor(2) as process_executor:
            result = pool.map(abs, [-1, -2]) == list(process_executor.map(abs, [-1, -2])) == [1, 2]
        shared_value = multiprocessing.Value("i", 7)
        with shared_value.get_lock():
            result &= shared_value.value == 7
    """,
    "subprocess": """
        child = subprocess.Popen(["sleep", "20"], start_new_session=True)
        child.terminate()
        pipeline = "echo b a | xargs -n1 | sort | awk 1 >$TMPDIR/f; cat $TMPDIR/f"
        pipeline_output = subprocess.check_output(pipeline, shell=True)
        prefix = subprocess.check_output([sys.executable, "-c", "import sys; print(sys.prefix)"], text=True)
        result = (child.wait(), pipeline_output, prefix.strip()) == (-15, b"a\\nb\\n", sys.prefix)
    """,
    "sqlite": """
        import sqlite3
        database = sqlite3.connect(os.path.expanduser("~/notes.db"))
        database.executescript("pragma journal_mode=wal; create table t(x); insert into t values (1); vacuum")
        result = database.execute("select x from t").fetchall() == [(1,)]
    """,
    "copying": """
        import shutil, tempfile
        with tempfile.TemporaryDirectory() as directory:
            open(f"{directory}/a", "w").write("a")
            os.chmod(f"{directory}/a", 0o750)
            os.utime(f"{directory}/a", (5, 5))
            shutil.copy(f"{directory}/a", f"{directory}/b")
            copy = shutil.move(shutil.copy2(f"{directory}/a", f"{directory}/c"), os.environ["HOME"])
            subprocess.run("mkdir d && tar cf - a | tar xf - -C d && cp -p b d/", shell=True, cwd=directory, check=True)
            stats = [os.stat(path) for path in (copy, f"{directory}/d/a")]
            result = all((stat.st_mode & 0o777, stat.st_mtime) == (0o750, 5) for stat in stats)
    """,
    "zoneinfo": """
        import datetime, zoneinfo
        result = datetime.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")).utcoffset().seconds == 32400
    """,
    "ssl": "import ssl; result = ssl.create_default_context().cert_store_stats()['x509_ca'] > 0",
    "identity": "import getpass, platform, uuid; result = all([getpass.getuser(), platform.platform(), uuid.uuid4()])",
}
# By program: the source file, its content, and the build command.
BINARY_SOURCES = {
    "cc": (
        "main.c",
        "#include <stdio.h>\nint main(int c, char **v) "
        '{ FILE *f = fopen(v[2], "w"); fputs("42", f); return fclose(f); }',
        ["cc", "-o", "code/tool", "main.c"],
    ),
    "go": (
        "main.go",
        'package main\nimport ("os"; "os/exec")\n'
        'func main() { out, _ := exec.Command("echo", "42").Output(); os.WriteFile(os.Args[2], out, 0600) }',
        ["go", "build", "-o", "code/tool", "main.go"],
    ),
    "sh": ("code/tool", '#!/bin/sh\necho 42 | cat >"$2"', ["true"]),
    "node": (
        "code/tool",
        "#!/usr/bin/env node\n"
        'require("fs").writeFileSync(process.argv[3], require("child_process").execSync("echo 42"))',
        ["true"],
    ),
}


@pytest.mark.parametrize("name", PYTHON_WORKLOADS)
def test_standard_library_workload_succeeds_without_denials(create_sandbox, name):
    result = create_sandbox().call(PYTHON_WORKLOADS[name])
    assert (result.value, result.stderr, result.denied) == (True, "", ())


def test_multiprocessing_works_with_a_directory_grant(create_sandbox, canary):
    assert create_sandbox(read=[canary.parent])(PYTHON_WORKLOADS["multiprocessing"]) is True


def test_multiprocessing_manager_works_or_names_the_sandbox_in_its_error(create_sandbox):
    source = "import multiprocessing\nwith multiprocessing.Manager() as manager: result = list(manager.list([1]))"
    if HAS_NAMESPACES:
        assert create_sandbox()(source) == [1]
    else:
        with pytest.raises(ToolError, match="sandbox"):
            create_sandbox()(source)


def test_numpy_pandas_and_matplotlib_work(create_sandbox):
    source = """
    import io, numpy, pandas, matplotlib.pyplot as plt
    frame = pandas.DataFrame(numpy.ones((200, 200)) @ numpy.ones((200, 200)))
    frame[0].plot()
    plt.savefig(image := io.BytesIO())
    result = frame[0].sum(), image.getvalue()[1:4]
    """
    result = create_sandbox(venv=sys.prefix, memory="256MiB").call(source)
    assert (result.value, result.denied) == ([40000, b"PNG"], ())


@pytest.mark.parametrize("program", BINARY_SOURCES)
def test_binary_package_returns_its_result(write_file, project, program, monkeypatch):
    if not shutil.which(program, path=None if program == "go" else "/usr/local/bin:/usr/bin:/bin"):
        pytest.skip(f"{program} is not installed")
    filename, source, build_argv = BINARY_SOURCES[program]
    write_file(f"package/{filename}", source)
    write_file("package/spec.json", '{"tool_id": "answer", "tool_runtime_type": "binary"}')
    (project / "package/code").mkdir(exist_ok=True)
    subprocess.run(build_argv, cwd=project / "package", check=True)
    with Executor("package") as executor:
        assert executor.run("answer") == 42


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_works_in_the_scratch_directory(create_sandbox):
    source = "result = subprocess.run(['git', 'init', '-q', os.environ['TMPDIR']]).returncode"
    assert create_sandbox()(source) == 0
