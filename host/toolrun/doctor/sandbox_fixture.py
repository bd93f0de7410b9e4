"""The temporary files, processes and executors that the sandbox checks use."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolrun.errors import LimitExceeded, ToolError, ToolrunError
from toolrun.executor import Executor
from toolrun.policy import Policy


class SandboxFixture(ExitStack):
    """A temporary directory with the probe tools. Closing the fixture releases everything that it created.

    Attributes:
        sandboxed_executor: The executor under test. It has no sandbox if `isolate` is false.
        control_executor: An executor without a sandbox, which shows that a probe works when nothing blocks it.
        secret: The random content of every canary.
    """

    def __init__(self, isolate: bool, print_error: Callable[[ToolrunError], None]) -> None:
        super().__init__()
        # Writes an error to stderr. A check verifies that it escapes terminal control sequences.
        self.print_error = print_error
        self.secret = secrets.token_hex(8)
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="doctor-"))).resolve()
        self.tools_path = self.directory / "tools.py"
        shutil.copyfile(Path(__file__).parent / "probes/tools.py", self.tools_path)
        # The probes can see the canaries in this directory, so a check on one tests the access control itself, and
        # does not pass merely because the path is hidden.
        self.readable_directory = self.directory / "readable"
        self.readable_directory.mkdir()
        self.policy = Policy(isolate=isolate, read=self.readable_directory, scope="file", timeout=10)
        self.canary_env_name = f"TOOLRUN_CANARY_{self.secret}"
        os.environ[self.canary_env_name] = self.secret
        self.callback(os.environ.pop, self.canary_env_name)
        self.sandboxed_executor = self.create_executor()
        self.control_executor = self.create_executor(isolate=False)

    def create_executor(self, **policy_overrides: Any) -> Executor:
        """Return a new executor for the probe tools, with `policy_overrides` applied to the fixture's policy."""
        return self.enter_context(Executor(self.tools_path, policy=replace(self.policy, **policy_overrides)))

    def create_canary_file(self, is_readable: bool = False) -> Path:
        """Create a file that contains `secret`, in a new directory. If `is_readable`, the probes may read it."""
        path = Path(tempfile.mkdtemp(dir=self.readable_directory if is_readable else self.directory), "canary")
        path.write_text(self.secret)
        return path

    def spawn_process(self, source: str = "import os; os.read(0, 1)", *arguments: str) -> subprocess.Popen[bytes]:
        """Run the Python code `source` in a new process. The default code blocks until stdin is closed."""
        argv = [sys.executable, "-P", "-c", source, *arguments]
        process = self.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.callback(process.kill)
        return process


def call_probe(executor: Executor, probe_name: str, **arguments: Any) -> Any:
    """Return the probe's result, or None if it raised an exception or exceeded a limit."""
    try:
        return executor.call(probe_name, arguments).value
    except ToolError, LimitExceeded:
        return None
