"""Denies a worker the configuration files that contain the value of one of its secrets.

A program usually loads its key from such a file, such as `.env`, and a grant for the project directory would expose it.
"""

import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from toolrun.permissions.credentials import MIN_CREDENTIAL_LENGTH, EnvFileValue, SecretFilePath, find_secret_values
from toolrun.policy import Policy
from toolrun_runtimes.file_io import is_secret_file_name, read_regular_file
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.paths import KERNEL_DIRECTORIES, is_under_any, remove_nested_paths

_MAX_FILE_BYTES = 2**20
# The search of one grant enters no further directory after this many entries.
_MAX_SEARCHED_ENTRIES = 10_000
_MCP_CONFIG_NAMES = (".mcp.json", "mcp.json")
_SKIPPED_DIRECTORY_NAMES = (".git", ".venv", "__pycache__", "node_modules", "site-packages")


def deny_secret_files(
    policy: Policy, cwd: str, exposed_paths: Iterable[str] = (), config_paths: Iterable[str] = ()
) -> Policy:
    """Return `policy`, with each accessible configuration file that contains the value of a secret added to `deny`.

    Args:
        policy: Its read and write grants are searched.
        cwd: The directory against which relative paths are resolved.
        exposed_paths: Other paths that the worker can read.
        config_paths: Files that count as configuration files regardless of their names, as those of `--env-file` do.
    """
    if not (values := find_secret_values(policy)):
        return policy
    root_paths = remove_nested_paths(
        os.path.realpath(os.path.join(cwd, os.path.expanduser(path)))
        for path in (*policy.get_paths("read"), *policy.get_paths("write"), *exposed_paths)
    )
    env_file_values = [value for value in policy.get_env_variables().values() if isinstance(value, EnvFileValue)]
    # Quoting can give a value any spelling in the file that supplied it.
    source_paths = {value.path for value in env_file_values if value.strip() in values}
    candidate_paths = {*config_paths, *(value.path for value in env_file_values)}
    for path in root_paths:
        candidate_paths.update(_iterate_config_files(path, _MAX_SEARCHED_ENTRIES))
    # The search of a large grant may not reach these directories, in which python-dotenv looks.
    for directory in (os.path.realpath(cwd), *map(str, PurePath(os.path.realpath(cwd)).parents)):
        if is_under_any(directory, root_paths):
            candidate_paths.update(_iterate_config_files(directory, max_entry_count=0))
    denied_paths = [
        SecretFilePath(path)
        for path in sorted(set(map(os.path.realpath, candidate_paths)))
        if is_under_any(path, root_paths)
        and os.path.isfile(path)
        and (path in source_paths or _contains_any_value(path, values))
    ]
    return replace(policy, deny=(*policy.get_paths("deny"), *denied_paths)) if denied_paths else policy


def _iterate_config_files(root_path: str, max_entry_count: int) -> Iterator[str]:
    """Search breadth-first, without following symlinks. `root_path` itself is always listed completely."""
    if _is_config_file_name(os.path.basename(root_path)):
        yield root_path
    directories, entry_count = deque([root_path]), 0
    while directories and entry_count <= max_entry_count:
        if is_under_any(directory := directories.popleft(), KERNEL_DIRECTORIES):
            continue
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                entry_count += 1
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in _SKIPPED_DIRECTORY_NAMES:
                        directories.append(entry.path)
                elif _is_config_file_name(entry.name):
                    yield entry.path


def _is_config_file_name(name: str) -> bool:
    return name in _MCP_CONFIG_NAMES or is_secret_file_name(name)


def _contains_any_value(path: str, values: Iterable[str]) -> bool:
    try:
        text = read_regular_file(path, _MAX_FILE_BYTES).decode(errors="surrogateescape")
    except SetupFailure:
        return False
    # A short value would match inside unrelated words.
    return any(
        form in text if len(form) >= MIN_CREDENTIAL_LENGTH else re.search(rf"(?<!\w){re.escape(form)}(?!\w)", text)
        for value in values
        for form in (value, json.dumps(value)[1:-1])
    )
