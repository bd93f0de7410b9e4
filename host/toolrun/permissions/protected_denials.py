"""The denials of accesses to protected paths, which take precedence over the suggestion of a grant."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from toolrun.errors import InvalidPolicy
from toolrun.permissions.hard_links import find_hard_links
from toolrun.results import Denial
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.control import PathProtection, remove_relocation_prefix
from toolrun_worker.protocol.messages import AccessType, DeniedAccess

_OUTPUT_TAIL_LENGTH = 4000
_READ_ERROR_PATTERN = r"permission denied"
_WRITE_ERROR_PATTERN = r"read-only file system|resource busy|cross-device link"
# A quoted string or a word.
_PATH_PATTERN = r"""['"‘`]([^'"’`]+)['"’`]|([^\s'"‘’`:,()]+)"""  # noqa: RUF001


def parse_protected_accesses(output: str, cwd: str, protection: PathProtection) -> Iterator[DeniedAccess]:
    """Yield an access for each protected path that an error message in `output` mentions, at any position."""
    for line in output[-_OUTPUT_TAIL_LENGTH:].splitlines():
        is_write = bool(re.search(_WRITE_ERROR_PATTERN, line, re.IGNORECASE))
        if not is_write and not re.search(_READ_ERROR_PATTERN, line, re.IGNORECASE):
            continue
        # An unquoted path with spaces is a whole field of "program: path: error".
        for name in (*map("".join, re.findall(_PATH_PATTERN, line)), *line.split(": ")):
            path = remove_relocation_prefix(os.path.normpath(os.path.join(cwd, name)))
            if "\0" in path:
                continue
            if not os.path.isabs(name) and not os.path.lexists(path):
                # The program may have had another working directory.
                path = _find_masked_path(name, protection.masked_paths) or path
            is_pinned = path in protection.pinned_paths and "resource busy" in line.lower()
            if is_pinned or protection.is_protected(os.path.realpath(path), is_write):
                yield DeniedAccess("modify_directory" if is_write else "read", os.fsencode(path))


def build_protected_denial(
    tool_name: str, target: str, real_paths: tuple[str, str], access_type: AccessType, protection: PathProtection
) -> Denial | None:
    """Return the denial for `target`, or None if it is not protected against `access_type`.

    `real_paths` has the real path of `target`, first without and then with its last component resolved.
    """
    entry_path, real_path = real_paths
    is_pinned = access_type == "modify_directory" and entry_path in protection.pinned_paths
    if is_under_any(real_path, protection.denied_paths):
        return Denial(tool_name, "deny", target, "")
    if access_type not in ("stat", "read") and protection.is_protected(real_path, is_write=True):
        # A hard link is released by the grant for `.git`, which is first.
        roots = protection.read_only_paths
        git_path = next((path for path in roots if os.path.isdir(path) and is_under_any(real_path, [path])), roots[0])
        return Denial(tool_name, "write", target, format_git_grant(git_path))
    if is_pinned:
        is_above_git = any(is_under_any(path, [real_path]) for path in protection.read_only_paths)
        if is_above_git and not any(is_under_any(path, [real_path]) for path in protection.denied_paths):
            return Denial(tool_name, "write", target, format_git_grant(protection.read_only_paths[0]))
        return Denial(tool_name, "deny", target, "")
    return None


def explain_ineffective_grant(real_path: str, protection: PathProtection, has_namespaces: bool) -> str:
    """Return why `deny` would defeat a grant for `real_path`, which is outside its paths, or an empty string."""
    if not has_namespaces and any(is_under_any(path, [real_path]) for path in protection.denied_paths):
        return "Its grant would contain a path of `deny`, which cannot be enforced without user namespaces."
    with suppress(OSError, InvalidPolicy):
        is_linked_file = os.path.isfile(real_path) and os.stat(real_path).st_nlink > 1
        if is_linked_file and find_hard_links(protection.denied_paths, [real_path], []):
            return "It is a hard link to a file that `deny` protects."
    return ""


def format_git_grant(git_path: str) -> str:
    """Return the write grant for `git_path`. It is absolute, because grants are not relative to a workspace."""
    return git_path if os.path.isfile(git_path) else f"{git_path}/"


def _find_masked_path(relative_path: str, masked_paths: list[str]) -> str | None:
    """Return the path at or below one of `masked_paths` that `relative_path` names from an ancestor of it, if any."""
    first_name = relative_path.removeprefix("./").partition("/")[0]
    for masked_path in masked_paths if first_name else ():
        ancestor, separator, _ = f"{masked_path}/".rpartition(f"/{first_name}/")
        if separator and is_under_any(path := os.path.normpath(f"{ancestor}/{relative_path}"), [masked_path]):
            return path
    return None
