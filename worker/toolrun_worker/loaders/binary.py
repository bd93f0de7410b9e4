"""Loads a binary package, which is executed as `<binary> '<json>' <output file>` once per call.

The binary inherits the worker's sandbox, limits and output. Whatever it creates at the output path is
untrusted: it may be a symlink, a FIFO, a directory or an oversized file.
"""

from __future__ import annotations

import errno
import os
import signal
import stat
import sys
from typing import Any

from toolrun_worker.attribution.child_processes import relay_child_output
from toolrun_worker.errors import (
    BinaryToolError,
    InvalidArgumentsError,
    LimitExceededError,
    SerializationError,
    ToolLoadError,
    WorkerError,
)
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.loaders.python_package import LoadedPackageTool
from toolrun_worker.protocol.load_specs import CREDENTIALS_FIELD, MODEL_INPUT_FIELD, SETTINGS_FIELDS, BinaryPackageSpec
from toolrun_worker.serialization import from_json, to_json

# The kernel's MAX_ARG_STRLEN with 4 KiB pages. It includes the terminating NUL.
MAX_ARGUMENT_BYTES = 128 << 10

# Python ignores these signals, and an ignored signal stays ignored across `exec` unless it is reset.
_SIGNALS_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# Architectures by the `e_machine` field of the ELF header.
_ELF_ARCHITECTURES = {3: "i686", 21: "ppc64", 22: "s390x", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_SYSTEMS_BY_MAGIC_NUMBER = {b"MZ": "Windows", b"\xcf\xfa\xed\xfe": "macOS", b"\xca\xfe\xba\xbe": "macOS"}


def load_tools(spec: BinaryPackageSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Return the package's single tool. The binary is not executed until the first call."""
    _validate_shebang(spec.binary_path)
    return {spec.name: LoadedBinaryTool(spec, max_output_bytes)}


class LoadedBinaryTool(LoadedPackageTool):
    """Spawns the binary for each call, and returns the JSON value that it writes to the output file.

    Credentials are passed only in `TOOLRUN_CREDENTIALS`, because other users of the machine can read a process's
    command line but not its environment.
    """

    def __init__(self, spec: BinaryPackageSpec, max_output_bytes: int) -> None:
        super().__init__(spec.signature)
        self._binary_path = spec.binary_path
        self._max_output_bytes = max_output_bytes
        self._credentials = spec.record[CREDENTIALS_FIELD]
        public_record = {**_remove_secrets(spec.record, {CREDENTIALS_FIELD, *self._credentials}), CREDENTIALS_FIELD: {}}
        envelope = {"tool_id": spec.record["tool_id"], "tool_data": public_record, "mode": "input"}
        self._request_prefix = to_json(envelope)[:-1] + b',"input":'

    def call_tool(self, arguments: dict[str, Any]) -> object:
        self.validate_input(arguments)
        credentials = self._credentials
        # This input contains an API key, so it must stay off the command line too.
        if MODEL_INPUT_FIELD in arguments:
            credentials = {**credentials, MODEL_INPUT_FIELD: arguments.pop(MODEL_INPUT_FIELD)}
        request = self._request_prefix + to_json(arguments) + b"}"
        if len(request) >= MAX_ARGUMENT_BYTES:
            raise InvalidArgumentsError(
                f"a binary receives its input as one command-line argument, which must be smaller than 128 KiB. "
                f"This input has {len(request):,} bytes, including {len(self._request_prefix):,} for the package "
                "record. Pass the path of a file instead, and grant access to it with `read`."
            )
        output_path = f"{os.environ['TMPDIR']}/output-{os.urandom(8).hex()}.json"
        try:
            self._run_binary(request, output_path, credentials)
            return _read_output(output_path, self._max_output_bytes)
        finally:
            _remove_output(output_path)

    def _run_binary(self, request: bytes, output_path: str, credentials: dict[str, Any]) -> None:
        env = {**os.environb, b"TOOLRUN_CREDENTIALS": to_json(credentials)}
        try:
            with relay_child_output(1, 2, may_block=True) as replacement_fds:
                pid = os.posix_spawn(
                    self._binary_path,
                    (self._binary_path, request, output_path),
                    env,
                    file_actions=[(os.POSIX_SPAWN_DUP2, write_fd, fd) for fd, write_fd in replacement_fds.items()],
                    setsigdef=_SIGNALS_IGNORED_BY_PYTHON,
                )
        except OSError as error:
            raise _diagnose_exec_error(self._binary_path, error) from None
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if exit_code == -signal.SIGXFSZ:
            raise LimitExceededError("disk", "the binary wrote a file that is too large")
        if exit_code < 0:
            raise BinaryToolError(f"the binary was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})")
        if exit_code:
            raise BinaryToolError(f"the binary exited with code {exit_code}")


def _remove_secrets(record: dict[str, Any], secret_names: set[str]) -> dict[str, Any]:
    """Return a copy of `record` without `secret_names`, which are also removed from its nested settings."""
    public_record = {name: value for name, value in record.items() if name not in secret_names}
    for name in SETTINGS_FIELDS:
        if isinstance(public_record.get(name), dict):
            public_record[name] = _remove_secrets(public_record[name], secret_names)
    return public_record


def _read_output(path: str, max_bytes: int) -> object:
    file_type_message = (
        "the binary's output is not a regular file. It must write JSON to the path in its second argument."
    )
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        raise BinaryToolError(
            "the binary exited with code 0 but wrote no output file. "
            "It must write its result, as JSON, to the path in its second argument."
        ) from None
    except OSError as error:
        is_symlink_or_socket = error.errno in (errno.ELOOP, errno.ENXIO)
        raise BinaryToolError(
            file_type_message if is_symlink_or_socket else f"the binary's output file cannot be read: {error.strerror}"
        ) from None
    try:
        file_stat = os.fstat(fd)
        if not stat.S_ISREG(file_stat.st_mode):
            raise BinaryToolError(file_type_message)
        if file_stat.st_size > max_bytes:
            raise LimitExceededError("output", f"the binary's output file has {file_stat.st_size:,} bytes")
        content = os.read(fd, file_stat.st_size)
    finally:
        os.close(fd)
    try:
        return from_json(content)
    except SerializationError as error:
        # The host recognizes a truncated credential by the ellipsis.
        excerpt = content[:60] + b"..." * (len(content) > 60)
        raise BinaryToolError(
            f"cannot parse the binary's output file, which starts with {excerpt!r}: {error}"
        ) from None


def _remove_output(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass


def _read_header(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(256)


def _validate_shebang(path: str) -> None:
    """Raise `ToolLoadError` if `path` is a script whose `#!` line cannot work.

    This cannot be left to `exec`: with `#!/usr/bin/env`, `exec` succeeds and the process exits with code 127.
    """
    header, file_name = _read_header(path), os.path.basename(path)
    if header.startswith(b"\xef\xbb\xbf#!"):
        raise ToolLoadError(f"{file_name} has a byte order mark before its `#!`. Save it as UTF-8 without a BOM.")
    if not header.startswith(b"#!"):
        return
    shebang = header[2:].partition(b"\n")[0]
    if shebang.endswith(b"\r"):
        raise ToolLoadError(f"{file_name} has Windows line endings (CRLF), which break its `#!` line. Save it with LF.")
    argv = os.fsdecode(shebang).split() or [""]
    candidate_paths = [argv[0]]
    if os.path.basename(argv[0]) == "env" and len(argv) == 2 and not argv[1].startswith("-"):
        del argv[0]
        candidate_paths = [os.path.join(directory, argv[0]) for directory in os.get_exec_path()]
    if not any(os.access(candidate_path, os.X_OK) for candidate_path in candidate_paths):
        raise ToolLoadError(
            f"{file_name} needs the interpreter {argv[0]!r}, which is not in the system directories. "
            "Install it there, or correct the `#!` line."
        )


def _diagnose_exec_error(path: str, error: OSError) -> WorkerError:
    """Build an error that explains why `path` could not be executed.

    The errno alone is misleading. For example, `ENOENT` for an existing file means that its interpreter is missing.
    """
    header, file_name, host_architecture = _read_header(path), os.path.basename(path), os.uname().machine
    suggestion = f"Build it for Linux on {host_architecture}."
    if error.errno == errno.ENOENT:
        return ToolLoadError(f"{file_name} needs a dynamic loader that is not installed. Link it statically.")
    if error.errno != errno.ENOEXEC:
        return BinaryToolError(f"{file_name} cannot be started: {error.strerror}")
    if header.startswith(b"\x7fELF"):
        architecture = _ELF_ARCHITECTURES.get(int.from_bytes(header[18:20], sys.byteorder), "another processor")
        if architecture == host_architecture:
            return ToolLoadError(f"{file_name} is corrupt, or is not an executable. {suggestion}")
        return ToolLoadError(f"{file_name} has the wrong architecture: it is built for {architecture}. {suggestion}")
    for magic_number, system in _SYSTEMS_BY_MAGIC_NUMBER.items():
        if header.startswith(magic_number):
            return ToolLoadError(f"{file_name} is an executable for {system}. {suggestion}")
    return ToolLoadError(f"{file_name} is neither a Linux executable nor a script that begins with a `#!` line")
