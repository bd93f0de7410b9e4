"""Validates the arguments of a `Workspace`, and reads the caller's files that are copied into it."""

import os
from collections.abc import Buffer, Iterable, Mapping
from pathlib import Path

from toolrun.errors import InvalidArguments, InvalidPolicy, LimitExceeded
from toolrun.permissions.protected_paths import find_denied_paths
from toolrun.permissions.secret_files import deny_secret_files
from toolrun.policy import Policy
from toolrun.workspace.files import WorkspaceDirectory
from toolrun_runtimes.file_io import StrPath
from toolrun_runtimes.formatting import format_size
from toolrun_worker.paths import is_under_any

InitialFiles = StrPath | Iterable[StrPath] | Mapping[str, bytes | str]


def build_shell_argv(command: str) -> list[str]:
    """Return the argv that runs `command` in a shell. Models write bash syntax, such as `source`."""
    return ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", "--", command]


def convert_path(path: object) -> str:
    """Return `path` as a string."""
    string_path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(string_path, str) or not string_path or "\0" in string_path:
        raise InvalidArguments(f"A path must be a non-empty string or a `Path`, not {path!r:.100}.")
    return string_path


def convert_data(data: object) -> bytes:
    """Return the content of a file as bytes."""
    if isinstance(data, Buffer):
        return bytes(data)
    if not isinstance(data, str):
        raise InvalidArguments(f"The content of a file must be bytes or a string, not {type(data).__name__}.")
    try:
        return data.encode()
    except UnicodeEncodeError:
        raise InvalidArguments("The content of a file has a lone surrogate. Pass it as bytes.") from None


def resolve_directory(directory: object, cwd: str) -> str:
    """Return the absolute path for `create_workspace(directory=...)`."""
    try:
        return os.path.join(cwd, os.path.expanduser(convert_path(directory)))
    except InvalidArguments:
        raise InvalidPolicy(f"`directory` must be the path of a directory, not {directory!r:.100}.") from None


def read_initial_files(files: InitialFiles, cwd: str, policy: Policy) -> dict[str, bytes]:
    """Return the content for each path in the workspace. A file or directory keeps only the last part of its path.

    The files of a directory that `policy.deny` covers, or that `deny_secret_files` adds to it, are omitted.
    """
    if isinstance(files, Mapping):
        return {convert_path(name): convert_data(data) for name, data in files.items()}
    contents: dict[str, bytes] = {}
    remaining_bytes = max_bytes = int(policy.disk)
    for path in files if isinstance(files, Iterable) and not isinstance(files, str | bytes) else [files]:
        source_path = Path(os.path.abspath(os.path.join(cwd, os.path.expanduser(convert_path(path)))))
        real_path = Path(os.path.realpath(source_path))
        denied_paths = find_denied_paths(deny_secret_files(policy, cwd, [str(real_path)]), cwd, [str(real_path)])
        if is_under_any(str(real_path), denied_paths):
            is_denied = is_under_any(str(real_path), find_denied_paths(policy, cwd, [str(real_path)]))
            cause = "`deny` protects it" if is_denied else "it contains the value of a secret"
            raise InvalidArguments(f"Cannot copy {source_path} into the workspace: {cause}.")
        if real_path.is_dir():
            source = WorkspaceDirectory(str(real_path))
            names = {
                f"{source_path.name}/{name}": name
                for name in source.list_files(".")
                if not is_under_any(f"{real_path}/{name}", denied_paths)
            }
        elif real_path.exists():
            source, names = WorkspaceDirectory(str(real_path.parent)), {source_path.name: real_path.name}
        else:
            raise InvalidArguments(f"Cannot copy {source_path} into the workspace: it does not exist.")
        for target_path, name in names.items():
            if target_path in contents:
                raise InvalidArguments(f"Two of `files` are named {target_path!r}. Pass a mapping of names to bytes.")
            try:
                contents[target_path] = source.read_file(name, remaining_bytes)
            except LimitExceeded:
                message = f"`files` exceed the limit of {format_size(max_bytes)}. Raise it with `Policy(disk=...)`."
                raise LimitExceeded(message, limit="disk") from None
            remaining_bytes -= len(contents[target_path])
    return contents
