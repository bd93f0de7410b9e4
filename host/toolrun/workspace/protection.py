"""`FileProtection`: applies a workspace's protected paths to the file methods that run in the host process.

Those methods follow no symlink, and the sandbox pins each ancestor of a protected path, so paths can be compared as
strings. The protected paths are resolved for each operation, because they may have changed since the worker started.
"""

from collections.abc import Collection

from toolrun.errors import InvalidArguments, InvalidPolicy
from toolrun.permissions.path_grants import PathGrants
from toolrun.permissions.protected_denials import build_protected_denial
from toolrun.permissions.protected_paths import ProtectedPaths
from toolrun.permissions.secret_files import deny_secret_files
from toolrun.policy import Policy
from toolrun.workspace.files import WorkspaceDirectory
from toolrun_worker.paths import is_under_any
from toolrun_worker.protocol.control import PathProtection
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME
from toolrun_worker.protocol.messages import AccessType


class WorkspaceAccessDenied(InvalidArguments, PermissionError):
    """A path of the workspace is protected."""


class FileProtection:
    """The protected paths in `directory`, which the caller provided. `grants` are those of `policy`, and include it."""

    def __init__(self, policy: Policy, cwd: str, directory: WorkspaceDirectory, grants: PathGrants) -> None:
        self._policy, self._cwd, self._directory, self._grants = policy, cwd, directory, grants
        if is_under_any(directory.path, grants.denied_paths):
            raise InvalidPolicy(f"`directory` must not be in a path of `deny`, and {directory.path} is.")

    def require_access(self, action: str, paths: Collection[str]) -> None:
        """Raise `WorkspaceAccessDenied` if one of `paths` is protected against `action`: read, list or write."""
        is_write = action == "write"
        paths_by_real_path = {self._get_real_path(path): path for path in paths}
        if not (is_write or self._policy.deny or self._policy.secrets):
            return
        statuses = (self._directory.get_file_status(self._directory.normalize_path(path)) for path in paths)
        protection = self._resolve_protection(is_write, any(status and status.st_nlink > 1 for status in statuses))
        for real_path, path in paths_by_real_path.items():
            access_type: AccessType = "modify_directory" if is_write else "read"
            if denial := build_protected_denial(CODE_TOOL_NAME, path, (real_path, real_path), access_type, protection):
                raise WorkspaceAccessDenied(f"Cannot {action} {path!r}: it is protected.", denied=(denial,))

    def remove_denied_paths(self, paths: list[str]) -> list[str]:
        """Return those of the normalized `paths` that `deny` does not cover."""
        if not (self._policy.deny or self._policy.secrets):
            return paths
        protection = self._resolve_protection(is_write=False, includes_hard_links=True)
        return [path for path in paths if not protection.is_protected(f"{self._directory.path}/{path}", is_write=False)]

    def _get_real_path(self, path: str) -> str:
        return f"{self._directory.path}/{self._directory.normalize_path(path)}".rstrip("/")

    def _resolve_protection(self, is_write: bool, includes_hard_links: bool) -> PathProtection:
        paths = ProtectedPaths(deny_secret_files(self._policy, self._cwd, [self._directory.path]), self._cwd)
        if is_write:
            paths.protect_git_directory(self._directory.path, self._grants.named_paths, self._grants.writable_paths)
        protection = paths.build_protection([], [self._directory.path], [], includes_hard_links)
        # A `.git` that does not exist cannot be created either.
        protection.read_only_paths += paths.read_only_paths
        return protection
