"""The placeholder of a write grant on a nonexistent file exists until its last worker exits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from toolrun import InvalidPolicy, Policy
from toolrun.permissions.path_grants import PathGrants

SOURCE = """
import fcntl

def save_text(text: str):
    with open("out.txt", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.write(text)
"""


def test_placeholder_survives_exit_of_the_host_that_created_it(create_executor):
    executor = create_executor(SOURCE, write=["out.txt"])
    host_source = """if True:
        import sys, toolrun
        executor = toolrun.Executor(policy=toolrun.Policy(write=["out.txt"]))
        executor.add("save_text")
        print(flush=True)
        sys.stdin.read()
    """
    with subprocess.Popen([sys.executable, "-c", host_source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        executor.add("save_text")
    assert host.returncode == 0 and Path("out.txt").exists()
    executor.run("save_text", {"text": "saved"})
    executor.close()
    assert Path("out.txt").read_text() == "saved"


def test_last_worker_deletes_unwritten_placeholder(create_executor):
    executors = [create_executor(SOURCE, write=["out.txt"]) for _ in range(2)]
    for executor in executors:
        executor.add("save_text")
    executors[0].close()
    assert Path("out.txt").exists()
    executors[1].close()
    assert not Path("out.txt").exists()


def test_invalid_grant_leaves_no_placeholder(project, write_file):
    write_file("file", "")
    with pytest.raises(InvalidPolicy):
        PathGrants(Policy(write=["out.txt", "file/out.txt"]), str(project))
    assert os.listdir() == ["file"]
