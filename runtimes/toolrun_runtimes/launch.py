"""The inputs, the result and the error of preparing a tool group to run: `SetupOptions` in, `LaunchSpec` out."""

import importlib.util
import os
import time
from _thread import get_ident
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from msgspec import Struct, field

from toolrun_worker.protocol.load_specs import LoadSpec
from toolrun_worker.protocol.messages import Venv

CANCELLATION_POLL_SECONDS = 0.01
DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
_SUBPROCESS_EXIT_TIMEOUT_SECONDS = 10


class SetupFailure(Exception):
    """A tool cannot be prepared. The message names the cause and the remedy. The host converts it to a `SetupError`."""

    @property
    def errno(self) -> int | None:
        """The `errno` of the `OSError` that this failure reports, if any."""
        return getattr(self.__context__, "errno", None)


class SetupCancellation:
    """Ends the installations of an executor that is being closed.

    Installations poll `is_cancelled`. No lock is used, because a signal handler may close the executor.
    """

    def __init__(self) -> None:
        self.is_cancelled = False
        self._blocking_thread_ids: set[int] = set()

    def raise_if_cancelled(self) -> None:
        """Raise `SetupFailure` if `is_cancelled` is set."""
        if self.is_cancelled:
            raise SetupFailure("its executor was closed during the installation.")

    @contextmanager
    def track_subprocesses(self) -> Iterator[None]:
        """Make `wait_for_subprocesses` wait for this block, which must reap its subprocesses once it is cancelled."""
        try:
            self._blocking_thread_ids.add(get_ident())
            self.raise_if_cancelled()
            yield
        finally:
            self._blocking_thread_ids.discard(get_ident())

    def wait_for_subprocesses(self) -> None:
        """Wait up to `_SUBPROCESS_EXIT_TIMEOUT_SECONDS` until no other thread is in `track_subprocesses`."""
        deadline = time.monotonic() + _SUBPROCESS_EXIT_TIMEOUT_SECONDS
        while self._blocking_thread_ids - {get_ident()} and time.monotonic() < deadline:
            time.sleep(CANCELLATION_POLL_SECONDS)


class Interpreter(Struct, frozen=True):
    """A base Python installation (not a venv). The host keeps one fork server for each.

    The probe script reports the fields up to `ca_stores`. The others are empty until `build_interpreter` sets them.

    Attributes:
        executable: The real path of the interpreter.
        version: The major, minor and micro version.
        stdlib_directory: The directory of the standard library.
        extension_directories: The directories of the standard library's extension modules.
        include_directory: The directory of the C headers, for building extension modules.
        data_paths: OpenSSL's configuration and providers, time zones, terminfo and Tcl. Some paths may not exist.
        site_packages: The directories of its installed packages, which are hidden from workers.
        ca_stores: OpenSSL's default CA file and CA directory, as `(overriding environment variable, path)` pairs.
        msgspec_directory: The directory of a `msgspec` package that this interpreter can import.
        readable_paths: The paths that the interpreter must read, in addition to the system directories.
        hidden_paths: Paths under `readable_paths` or the system directories that a worker must not read:
            `site-packages` and private keys.
        inodes: The inode numbers of `hidden_paths` and `ca_stores`. If one changes, the mounts of a preforked worker
            are stale.
    """

    executable: str
    version: tuple[int, int, int]
    stdlib_directory: str
    extension_directories: tuple[str, ...]
    include_directory: str
    data_paths: tuple[str, ...]
    site_packages: tuple[str, ...]
    ca_stores: tuple[tuple[str, str], ...]
    msgspec_directory: str = ""
    readable_paths: tuple[str, ...] = ()
    hidden_paths: tuple[str, ...] = ()
    inodes: tuple[int, ...] = ()

    @property
    def abi_name(self) -> str:
        """A name such as `python3.13` or `python3.13t`. Interpreters with the same one can load the same packages."""
        return os.path.basename(self.stdlib_directory)

    @property
    def version_string(self) -> str:
        """The version in dotted form, such as `3.13.1`."""
        return ".".join(map(str, self.version))

    @property
    def minor_version(self) -> str:
        """The major and minor version in dotted form, such as `3.13`."""
        return "{}.{}".format(*self.version)

    @property
    def can_run_workers(self) -> bool:
        """Whether `msgspec`, which every worker imports, is available for this interpreter."""
        return bool(self.msgspec_directory)


class SandboxedCommand(Struct, frozen=True):
    """A command that processes untrusted files, such as a source build. It has no network access and no tool's grants.

    Attributes:
        argv: The executable and its arguments.
        interpreter: The interpreter of the worker that starts the command.
        cwd: The working directory.
        readable_paths: The paths that the command may read, in addition to those that every worker may read.
        writable_paths: The paths that the command may write.
        env: The environment variables to set for the command.
        timeout_seconds: The wall-clock time limit.
        symlinks: The symlinks that lead to `readable_paths`, with their targets.
    """

    argv: tuple[str, ...]
    interpreter: Interpreter
    cwd: str
    readable_paths: tuple[str, ...] = ()
    writable_paths: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    timeout_seconds: float = 600
    symlinks: Mapping[str, str] = {}


class SetupOptions(Struct, frozen=True):
    """The user's settings for preparing a tool. They are trusted, unlike the tool's own declarations.

    Attributes:
        run_sandboxed: Runs a command in the sandbox, and returns its exit code and its combined stdout and stderr.
        requirements: Additional requirements (`--with`). Only these may name a URL or a path.
        python: The version or path of the interpreter (`--python`), or None to select one automatically.
        venv: The path of an existing venv to use read-only (`--venv`), or None to use one from the cache.
        install: Which of the tool's requirements may be installed: all (True), none (False) or the named packages.
        timeout_seconds: The time limit for the whole installation, including source builds.
        parameters: The tool's parameters, if `ToolGroup.accepts_parameters` is true.
        cancellation: Ends the installation early.
        is_strict: Whether a requirement that cannot be installed is an error, even if the tool does not need it.
        policy: The tool's `Policy`, without its stored grants.
        index_arguments: Options for uv that select indexes and versions, from a `uvx` command.
        is_offline: Whether the installer may use only its download cache.
    """

    run_sandboxed: Callable[[SandboxedCommand], tuple[int, str]]
    requirements: tuple[str, ...] = ()
    python: str | None = None
    venv: str | None = None
    install: bool | tuple[str, ...] = True
    timeout_seconds: float = 600
    parameters: Mapping[str, Any] | None = None
    cancellation: SetupCancellation = field(default_factory=SetupCancellation)
    is_strict: bool = False
    policy: Any = None
    index_arguments: tuple[str, ...] = ()
    is_offline: bool = False


class LaunchSpec(Struct, frozen=True):
    """Everything that the host needs to start a worker, except the policy.

    Attributes:
        load_spec: Tells the worker how to load the tools.
        readable_paths: The tool's code, as real paths (without symlinks).
        interpreter: The interpreter that runs the worker.
        venv: The venv with the tool's requirements. None for a binary tool, which needs no venv.
        env: Additional environment variables for the worker.
        writable_paths: The output paths of a build command. Empty for a tool.
        program_paths: The real paths that a command's program needs. Unlike `readable_paths`, they stay writable
            inside a write grant.
        symlinks: The symlinks that lead to `program_paths`, with their targets.
        config_paths: The files from which the host has read the tool's settings. They may contain credentials.
    """

    load_spec: LoadSpec
    readable_paths: tuple[str, ...]
    interpreter: Interpreter
    venv: Venv | None = None
    env: Mapping[str, str] = {}
    writable_paths: tuple[str, ...] = ()
    program_paths: tuple[str, ...] = ()
    symlinks: Mapping[str, str] = {}
    config_paths: tuple[str, ...] = ()


@cache
def get_validator_directory() -> str:
    """Locate the JSON Schema validator package without importing it. Workers load the host's copy.

    Returns:
        The real path of the `jsonschema_rs` directory.

    Raises:
        SetupFailure: The package is not installed.
    """
    spec = importlib.util.find_spec("jsonschema_rs")
    if spec is None or spec.origin is None:
        raise SetupFailure("The required package jsonschema-rs is not installed. Reinstall toolrun.")
    return os.path.dirname(os.path.realpath(spec.origin))
