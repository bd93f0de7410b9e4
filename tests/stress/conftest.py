"""Fixtures that run toolrun in a separate host process, with an empty cache."""

import subprocess
import sys
import textwrap

import psutil
import pytest

from support.waiting import wait_until


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch, isolated_directories):
    """An empty cache directory for this test only."""
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


class HostProcess(subprocess.Popen):
    """A Python process that uses toolrun."""

    def wait_for_stdout(self):
        """Wait for a successful exit with an empty stderr, and return stdout."""
        stdout, stderr = self.communicate(timeout=100)
        assert (self.returncode, stderr) == (0, ""), stderr
        return stdout

    def kill_and_wait_for_descendants(self):
        """Kill only this process, wait until its descendants have exited, and return them."""
        descendants = psutil.Process(self.pid).children(recursive=True)
        self.kill()
        self.wait()
        wait_until(lambda: not any(map(is_alive, descendants)))
        return descendants


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def start_host(project):
    """A function that runs Python source in a new `HostProcess`, in the project directory."""
    hosts = []

    def start_process(program, *argv, command_prefix=()):
        command = [*command_prefix, sys.executable, "-c", textwrap.dedent(program), *map(str, argv)]
        hosts.append(HostProcess(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return hosts[-1]

    yield start_process
    for host in hosts:
        with host:
            host.kill()
