"""The protocols through which a `Workspace` uses its sandbox, whether that is local or on a Ray node."""

from typing import Protocol

from toolrun.execution.interfaces import ToolHandle
from toolrun.policy import Policy

WORKSPACE_CLOSED_MESSAGE = "This workspace is closed. Create a new one."


class WorkspaceSandbox(Protocol):
    """The interpreter and the directories of one workspace. `Workspace` documents the methods.

    Attributes:
        handle: Runs code in the interpreter.
        command_handle: Runs commands. Its binding is a `CommandBinding`.
    """

    handle: ToolHandle
    command_handle: ToolHandle

    def read_file(self, path: str) -> bytes:
        """Return the content of the regular file at `path`."""

    def write_files(self, contents: dict[str, bytes]) -> None:
        """Create or replace the file at each path in `contents`."""

    def list_files(self, path: str) -> list[str]:
        """Return the sorted paths of the regular files below the directory `path`."""

    def restart_interpreter(self) -> None:
        """Stop the interpreter. The next call starts a new one."""

    def close(self) -> None:
        """Stop all processes and delete the private directories. Idempotent."""


class SandboxProvider(Protocol):
    """Creates the sandboxes of one executor."""

    def create_sandbox(self, policy: Policy, directory: str | None) -> WorkspaceSandbox:
        """Return a sandbox in which no code has run. `directory` is an absolute path, or None for a private one."""
