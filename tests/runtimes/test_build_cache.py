"""Building, locking and removing cache entries."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from toolrun_runtimes import build_cache
from toolrun_runtimes.launch import SetupFailure

HOST_PROGRAM = """
import sys
from toolrun_runtimes import build_cache
def build(directory):
    (directory / "partial").touch()
    if sys.argv[1] == "building":
        print(flush=True), sys.stdin.read()
build_cache.get_or_build_entry("kind", "key", build)
print(flush=True), sys.stdin.read()
"""


def build_entry(directory):
    (directory / "complete").touch()


@pytest.fixture
def start_other_host(empty_cache):
    """`start_other_host(stage)` starts a process that blocks while "building" the entry, or while "using" it."""
    processes = []

    def start_host(stage):
        processes.append(
            subprocess.Popen([sys.executable, "-c", HOST_PROGRAM, stage], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert processes[-1].stdout.readline()
        return processes[-1]

    yield start_host
    for process in processes:
        process.kill()
        process.communicate()


def test_concurrent_threads_build_entry_once(empty_cache):
    built_directories = []
    with ThreadPoolExecutor(16) as pool:
        directories = set(
            pool.map(lambda _: build_cache.get_or_build_entry("kind", "key", built_directories.append), range(64))
        )
    assert [*directories] == built_directories


def test_cache_directories_are_private(empty_cache):
    build_cache.get_or_build_entry("kind", "key", build_entry)
    assert [path.stat().st_mode & 0o777 for path in (empty_cache, empty_cache / "kind")] == [0o700, 0o700]


def test_build_of_killed_host_is_discarded(empty_cache, start_other_host):
    host = start_other_host("building")
    with pytest.raises(SetupFailure, match="waiting for another process to build"):
        build_cache.get_or_build_entry("kind", "key", build_entry, timeout=0.05)
    host.kill()
    assert os.listdir(build_cache.get_or_build_entry("kind", "key", build_entry)) == ["complete"]
    assert not list(empty_cache.rglob("partial"))


def test_disk_full_error_is_reported_and_build_is_discarded(empty_cache):
    def raise_disk_full(directory):
        build_entry(directory)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(SetupFailure, match=r"No space left.*TOOLRUN_CACHE_DIR"):
        build_cache.get_or_build_entry("kind", "key", raise_disk_full)
    assert not list(empty_cache.rglob("complete"))


def test_error_names_cache_directory_that_cannot_be_created(empty_cache):
    empty_cache.touch()
    with pytest.raises(SetupFailure, match=r"cache é.*TOOLRUN_CACHE_DIR"):
        build_cache.get_or_build_entry("kind", "key", build_entry)


def test_deleted_cache_is_rebuilt_and_locked_again(empty_cache):
    build_cache.get_or_build_entry("kind", "key", build_entry)
    shutil.rmtree(empty_cache)
    assert os.listdir(build_cache.get_or_build_entry("kind", "key", build_entry)) == ["complete"]
    assert [build_cache.remove_entry(entry) for entry in build_cache.iter_entries()] == [False]


def test_entry_is_removable_only_after_its_host_exits(start_other_host):
    host = start_other_host("using")
    [entry] = build_cache.iter_entries()
    assert (entry.kind, entry.key) == ("kind", "key")
    assert not build_cache.remove_entry(entry) and (entry.content_directory / "partial").exists()
    host.kill()
    host.wait()
    assert build_cache.remove_entry(entry) and not list(build_cache.iter_entries())


def test_inherited_lock_of_failed_build_does_not_block_next_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path))
    inherited_fds = []

    def duplicate_lock_and_raise(directory):
        # `dup` shares the lock in the same way as `fork`.
        (lock_fd_path,) = (
            path for path in Path("/proc/self/fd").iterdir() if path.resolve() == directory.parent / "lock"
        )
        inherited_fds.append(os.dup(int(lock_fd_path.name)))
        raise LookupError

    with pytest.raises(LookupError):
        build_cache.get_or_build_entry("kind", "key", duplicate_lock_and_raise)
    assert build_cache.get_or_build_entry("kind", "key", lambda directory: None, timeout=1).is_dir()
    os.close(*inherited_fds)
