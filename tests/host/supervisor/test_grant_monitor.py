"""The next call sees a granted file or directory that has been replaced."""

import asyncio
import os
from pathlib import Path

import pytest

from toolrun import InvalidPolicy, WorkerCrashed
from toolrun.supervisor import grant_monitor

SOURCE = """
import os
texts = []

def copy_input():
    with open("out.txt", "a") as file:
        file.write(open("in.txt").read() + "".join(os.listdir("data")))

def remember_input():
    texts.append(open("in.txt").read())
    return texts
"""


def replace_file(path, text):
    Path("temporary").write_text(text)
    os.replace("temporary", path)


@pytest.mark.parametrize("is_async", [False, True])
def test_next_call_sees_replaced_paths(create_executor, write_file, is_async):
    write_file("in.txt", "1"), write_file("data/a", "")
    executor = create_executor(
        SOURCE, read=["in.txt", "data/"], write=["out.txt"], scope="call" if is_async else "tool"
    )

    def copy_input():
        asyncio.run(executor.arun("copy_input")) if is_async else executor.run("copy_input")
        return Path("out.txt").read_text()

    assert copy_input() == "1a"
    replace_file("in.txt", "2")
    assert copy_input() == "1a2a"
    replace_file("out.txt", "new ")
    assert copy_input() == "new 2a"
    os.rename("data", "old_data"), write_file("data/b", "")
    assert copy_input() == "new 2a2b"
    os.unlink("out.txt")
    assert copy_input() == "2b"
    os.unlink("in.txt")
    with pytest.raises(InvalidPolicy, match="does not exist"):
        copy_input()


def test_state_loss_is_reported_only_if_a_granted_path_itself_is_replaced(create_executor, write_file):
    write_file("in.txt", "1"), write_file("data/a", "")
    executor = create_executor(SOURCE, read=["in.txt", "data/", "data/a"])
    executor.run("remember_input")
    Path("in.txt").write_text("2")
    replace_file("data/a", "")
    assert executor.run("remember_input") == ["1", "2"]
    replace_file("in.txt", "3")
    with pytest.raises(WorkerCrashed, match=r"in\.txt was replaced or deleted\. Its state") as exc_info:
        executor.run("remember_input")
    assert exc_info.value.state_lost and executor.run("remember_input") == ["3"]


@pytest.mark.parametrize("change", ["replace", "delete", "rename_ancestor", "retarget_symlink"])
def test_inotify_ends_skipping_of_checks(write_file, project, monkeypatch, change):
    monkeypatch.setattr(grant_monitor, "_CHECKS_BEFORE_INOTIFY", 1)
    monkeypatch.setattr(grant_monitor, "_MAX_SKIP_SECONDS", 60)
    path, symlink = str(write_file("a/b/file", "")), str(project / "link")
    os.symlink("a", symlink)
    monitor = grant_monitor.GrantMonitor([path], [symlink])
    try:
        assert monitor.find_replaced_path() is None
        match change:
            case "replace":
                replace_file(path, "")
            case "delete":
                os.unlink(path)
            case "rename_ancestor":
                os.rename("a", "c")
            case "retarget_symlink":
                os.unlink(symlink), os.symlink("c", symlink)
        expected_path = symlink if change == "retarget_symlink" else path
        assert [monitor.find_replaced_path() for _ in range(2)] == [expected_path] * 2
    finally:
        monitor.close()
