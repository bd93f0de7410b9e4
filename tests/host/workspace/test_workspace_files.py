"""File transfers, and `Result.files`."""

import pytest

from toolrun import InvalidArguments, LimitExceeded, Policy
from toolrun.workspace import changes
from toolrun.workspace.files import WorkspaceDirectory


def test_files_are_copied_in_and_read_back(executor, write_file):
    write_file("input/sales.csv", "1,2")
    write_file("data/nested/b.txt", "b")
    with executor.create_workspace(files=["input/sales.csv", "data"]) as workspace:
        workspace.write_file("lib/helper.py", "VALUE = 'é'")
        result = workspace.run_code("from lib.helper import VALUE; VALUE + open('sales.csv').read()")
        assert (result.value, result.files) == ("é1,2", ())
        assert workspace.list_files() == ["data/nested/b.txt", "lib/helper.py", "sales.csv"]
        assert workspace.list_files("data") == ["data/nested/b.txt"]
        assert workspace.read_file(workspace.run_code("import os; os.path.abspath('sales.csv')").value) == b"1,2"
        with pytest.raises(FileNotFoundError, match="'missing': it does not exist"):
            workspace.read_file("missing")


@pytest.mark.parametrize("files", [["missing"], {"../outside": b""}, {"a": 1}, [1], ["a", "b/a"]], ids=str)
def test_invalid_files_are_rejected(executor, write_file, files):
    write_file("a", "")
    write_file("b/a", "")
    with pytest.raises(InvalidArguments):
        executor.create_workspace(files=files)


def test_symlinks_and_fifos_do_not_misdirect_or_block_transfers(workspace, write_file):
    canary = write_file("outside/canary", "canary")
    source = "import os; os.symlink(path, 'link'); os.symlink(os.path.dirname(path), 'parent'); os.mkfifo('fifo')"
    assert workspace.run_code(source, {"path": str(canary)}).files == ()
    assert workspace.list_files() == []
    for path in ("link", "parent/canary", "fifo", str(canary), "../home", ".", ""):
        with pytest.raises(InvalidArguments):
            workspace.read_file(path)
    for operation in (lambda: workspace.write_file("parent/canary", b""), lambda: workspace.list_files("parent")):
        with pytest.raises(InvalidArguments, match="symlink"):
            operation()
    for path in ("link", "fifo"):
        workspace.write_file(path, b"new")
        assert workspace.read_file(path) == b"new"
    assert canary.read_text() == "canary"


def test_transfers_are_bounded(executor, workspace, write_file):
    for _ in range(2):
        workspace.write_file("large", bytes(5 * 2**20))
    with pytest.raises(LimitExceeded, match=r"Policy\(output"):
        workspace.read_file("large")
    with pytest.raises(LimitExceeded, match=r"Policy\(disk"):
        workspace.write_file("second", bytes(5 * 2**20))
    with pytest.raises(LimitExceeded, match=r"Policy\(disk"):
        executor.create_workspace(files=[write_file("input", "x" * 2000)], policy=Policy(disk=1000))


@pytest.mark.parametrize("limit_name", [None, "_MAX_WATCHES", "_MAX_RECORDED_PATHS"])
def test_result_lists_created_and_changed_files(workspace, monkeypatch, limit_name):
    if limit_name:
        monkeypatch.setattr(changes, limit_name, 0)
    workspace.run_code("import mmap, os; from pathlib import Path")
    for source, expected in [
        ("os.makedirs('a/b'); Path('a/b/c').write_text('1'); Path('d').write_text('1')", ("a/b/c", "d")),
        ("Path('d').read_text(); open('d', 'a').close(); Path('e').touch(); os.remove('e')", ()),
        ("os.system('sleep 0.02; echo 2 > a/b/c')", ("a/b/c",)),
        ("with open('d', 'r+b') as file, mmap.mmap(file.fileno(), 1) as view: view[0] = 65", ("d",)),
        ("os.rename('a', 'moved'); os.system('sleep 0.02; echo 3 > moved/b/c')", ("moved/b/c",)),
        ("Path('moved/b/f').touch()", ("moved/b/f",)),
    ]:
        assert workspace.run_code(source).files == expected, source


def test_caller_directory_is_kept_and_is_not_scanned_by_each_call(executor, project, write_file, monkeypatch):
    write_file("repository/src/a.py", "")
    with executor.create_workspace(directory="repository") as workspace:
        workspace.run_code("1")
        monkeypatch.setattr(WorkspaceDirectory, "walk_directories", None)
        write_file("repository/by_caller", "")
        assert workspace.run_code("1").files == ()
        assert workspace.run_code("open('src/a.py', 'w').write('1')").files == ("src/a.py",)
    assert (project / "repository/src/a.py").read_text() == "1"
