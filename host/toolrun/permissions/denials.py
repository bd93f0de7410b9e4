"""Maps each denied access to the grant that would allow it.

A `DeniedAccess` comes from the tool's process, so it is untrusted. It is checked against the host's file system and
the policy, and the resulting `Denial` is only displayed, never applied.
"""

import os
import re
from collections.abc import Iterable, Iterator
from time import thread_time

from msgspec import Struct
from msgspec.structs import replace

from toolrun.permissions.credentials import SecretFilePath
from toolrun.policy import Policy
from toolrun.results import Denial
from toolrun_runtimes.directories import get_cache_directory, get_config_directory, get_data_directory
from toolrun_worker.paths import is_system_path, is_under_any, resolve_symlinks
from toolrun_worker.protocol.control import SCRATCH_MOUNT_PATH, PathProtection, remove_relocation_prefix
from toolrun_worker.protocol.messages import MAX_TARGET_BYTES, AccessType, DeniedAccess

_SECRET_FILE_REASON = (
    "It contains the value of a secret. Remove the value from it, or grant only paths that do not contain it and "
    "pass it with `--env-file`."
)
_MAX_DENIALS = 20
# The CPU budget of `build_denials`. A tool can make each path slow to resolve.
_MAX_CPU_SECONDS = 0.2
# A date, a counter or random hexadecimal digits. A new file with such a name has another name in the next run.
_GENERATED_NAME_PATTERN = r"\d{4}-\d\d-\d\d|\d{5}|(?=[a-f]{0,5}\d)[0-9a-f]{6}|[0-9a-f]{8}"
# These errors are never caused by a denial that the tool has handled.
_CODE_ERROR_PATTERN = r"(ImportError|ModuleNotFoundError|SyntaxError|IndentationError|No module named)\b"
_STDERR_TAIL_LENGTH = 4000
_PATH_ERROR_PATTERN = (
    r"""([^\s'"‘’`:]+)['"’]?: (permission denied|no such file|read-only file system|directory nonexistent)"""  # noqa: RUF001
)
# Node.js puts the path last, and its error code would match as a path.
_NODE_PATH_ERROR_PATTERN = r"\bE(?:ACCES|NOENT|ROFS): [a-z -]+, \w+ '([^']+)'"
_HOST_ERROR_PATTERN = r"""(?:resolve host:?|ENOTFOUND|EAI_AGAIN|tcp: lookup|translate host name) ['"]?([\w.-]+)"""
_WRITE_ERROR_PATTERN = r"create|write|touch|mkdir|remove|read-only|nonexistent"


class AccessiblePaths(Struct, frozen=True):
    """The working directory of one worker, and the paths that it can access."""

    cwd: str
    readable_paths: list[str]
    writable_paths: list[str]
    protection: PathProtection | None = None


def parse_denials_from_stderr(stderr: str, cwd: str) -> Iterator[DeniedAccess]:
    """Yield the denied accesses that `stderr` mentions. The worker records none for native code or subprocesses."""
    for line in stderr[-_STDERR_TAIL_LENGTH:].splitlines():
        line_tail = line[-400:]
        if match := re.search(_NODE_PATH_ERROR_PATTERN, line_tail) or re.search(_PATH_ERROR_PATTERN, line_tail, re.I):
            path = os.path.normpath(os.path.join(cwd, match[1]))
            if not is_system_path(path):
                is_write = re.search(_WRITE_ERROR_PATTERN, line, re.IGNORECASE)
                yield DeniedAccess(
                    "create_directory" if "mkdir" in line else "write" if is_write else "stat", os.fsencode(path)
                )
        elif match := re.search(_HOST_ERROR_PATTERN, line):
            yield DeniedAccess("network", match[1].encode())


def find_protected_accesses(stderr: str, cwd: str, accessible_paths: AccessiblePaths) -> Iterable[DeniedAccess]:
    """Return the accesses to protected paths that `stderr` mentions."""
    if not accessible_paths.protection:
        return ()
    # Imported here for start-up time.
    from toolrun.permissions.protected_denials import parse_protected_accesses

    return parse_protected_accesses(stderr, cwd, accessible_paths.protection)


def build_denials(
    tool_name: str,
    denied_accesses: Iterable[DeniedAccess],
    policy: Policy,
    accessible_paths: AccessiblePaths,
    error_message: str,
) -> tuple[Denial, ...]:
    """Return one `Denial` for each missing grant. `error_message` is the call's error, or empty if it succeeded."""
    denials: dict[tuple[str, str], Denial] = {}
    cpu_deadline = thread_time() + _MAX_CPU_SECONDS
    is_code_error = re.match(_CODE_ERROR_PATTERN, error_message)
    for access in denied_accesses:
        if thread_time() > cpu_deadline:
            break
        target = os.fsdecode(access.target)
        if len(target) > MAX_TARGET_BYTES or "\0" in target:
            continue
        if access.access_type == "env":
            denial = _build_env_denial(tool_name, target, policy, error_message)
        elif access.access_type == "network":
            denial = _build_network_denial(tool_name, target, policy)
        else:
            denial = _build_path_denial(tool_name, access, policy, accessible_paths, error_message)
        if denial and (not is_code_error or os.path.basename(denial.target) in error_message):
            denials.setdefault((denial.kind, denial.grant or f"{denial.target} {denial.reason}"), denial)
    # Omit a read denial for a suggested write path or one of its ancestors: a write grant includes read access, and
    # lets the tool traverse the ancestors.
    write_paths = [
        os.path.join(accessible_paths.cwd, denial.grant)
        for denial in denials.values()
        if denial.kind == "write" and denial.grant
    ]
    necessary_denials = [
        denial
        for denial in denials.values()
        if denial.kind != "read"
        or not any(is_under_any(path, [os.path.join(accessible_paths.cwd, denial.grant)]) for path in write_paths)
    ]
    denied_hosts = [denial.grant for denial in necessary_denials if denial.kind == "network" and denial.grant]
    return tuple(_add_secret_hosts(denial, policy, denied_hosts) for denial in necessary_denials[:_MAX_DENIALS])


def _add_secret_hosts(denial: Denial, policy: Policy, denied_hosts: list[str]) -> Denial:
    if denial.kind != "env" or not (denied_hosts or policy.uses_egress_proxy):
        return denial
    # Imported here for start-up time.
    from toolrun.permissions.secret_suggestions import suggest_secret_hosts

    return replace(denial, secret_hosts=suggest_secret_hosts(denial.grant, policy, denied_hosts))


def _build_env_denial(tool_name: str, name: str, policy: Policy, error_message: str) -> Denial | None:
    """A variable that the host also lacks is reported only if `error_message` names it: a grant alone cannot help."""
    if (
        re.fullmatch(r"\w+", name)
        and name not in (*policy.get_env_variables(), *policy.secrets)
        and (name in os.environ or name in error_message)
    ):
        return Denial(tool_name, "env", name, name)
    return None


def _build_network_denial(tool_name: str, target: str, policy: Policy) -> Denial | None:
    # Imported here for start-up time: every call imports this module, and few have a network denial.
    from toolrun.network.rejections import REASON_SEPARATOR
    from toolrun.network.rules import HostAllowlist, NetworkRule, format_endpoint
    from toolrun_runtimes.ip_addresses import is_public_address

    target, _, reason = target.partition(REASON_SEPARATOR)
    try:
        rule = NetworkRule.from_string(target)
    except ValueError:
        return None
    host, port = rule.host_pattern.host, rule.host_pattern.port
    if policy.network is True or rule.host_pattern.is_wildcard:
        return None
    allowlist = HostAllowlist(policy.get_host_patterns(), policy.get_secret_hosts())
    if reason:
        denial = Denial(tool_name, "network", format_endpoint(host, port), "", reason=reason)
        return denial if allowlist.needs_interception else None
    if rule.is_http_rule:
        normalized_rule = f"{rule.method} {format_endpoint(host, port)}{rule.path_pattern}"
        return Denial(tool_name, "network", normalized_rule, normalized_rule) if allowlist.http_rules else None
    if allowlist.is_host_allowed(host, port):
        return None
    # The grant for a private address includes the port, because its other ports are unrelated services.
    is_private = host == "localhost" if isinstance(host, str) else not is_public_address(host)
    # On a host that has rules, only a grant with a port applies.
    granted_port = port if is_private or allowlist.has_http_rules(host) else None
    return Denial(tool_name, "network", format_endpoint(host, port), format_endpoint(host, granted_port))


def _build_path_denial(
    tool_name: str, access: DeniedAccess, policy: Policy, accessible_paths: AccessiblePaths, error_message: str
) -> Denial | None:
    path = remove_relocation_prefix(os.path.normpath(os.path.join(accessible_paths.cwd, os.fsdecode(access.target))))
    is_read = access.access_type in ("stat", "read")
    ungrantable = list_ungrantable_directories()
    try:
        real_path = resolve_symlinks(path, {})
    except OSError:
        return None
    if protection := accessible_paths.protection:
        from toolrun.permissions.protected_denials import build_protected_denial

        entry_path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        target = shorten_path(path, accessible_paths.cwd)
        if denial := build_protected_denial(tool_name, target, (entry_path, real_path), access.access_type, protection):
            is_secret_file = any(
                isinstance(item, SecretFilePath) and item == real_path for item in policy.get_paths("deny")
            )
            return replace(denial, reason=_SECRET_FILE_REASON) if is_secret_file else denial
    if is_under_any(
        real_path,
        [*ungrantable, *(accessible_paths.readable_paths if is_read else ()), *accessible_paths.writable_paths],
    ):
        return None
    grant_path, is_directory = (path, False) if is_read else _select_write_path(path, access.access_type)
    if is_missing := is_read and not os.path.exists(path):
        if access.access_type == "stat" or "PermissionError" not in error_message:
            return None
    elif access.access_type == "stat" and path.endswith(".env") and any(policy.get_env_variables().values()):
        return None
    is_directory = is_directory or os.path.isdir(grant_path)
    if protection:
        from toolrun.permissions.protected_denials import explain_ineffective_grant

        has_namespaces = SCRATCH_MOUNT_PATH in accessible_paths.writable_paths
        if reason := explain_ineffective_grant(os.path.realpath(grant_path), protection, has_namespaces):
            return Denial(tool_name, "read" if is_read else "write", target, "", reason=reason)
    grant = shorten_path(grant_path, accessible_paths.cwd).rstrip("/") + "/" * is_directory
    return Denial(
        tool_name, "read" if is_read else "write", shorten_path(path, accessible_paths.cwd), grant, is_missing
    )


def _select_write_path(path: str, access_type: AccessType) -> tuple[str, bool]:
    """Return the path of a write grant that also works in the next run, and whether it is a directory."""
    is_directory = access_type != "write"
    path = os.path.dirname(path) if access_type == "modify_directory" else path
    if os.path.lexists(path):
        return path, is_directory
    # The outermost missing directory contains no data yet, and also covers names that differ between runs.
    while not os.path.lexists(parent := os.path.dirname(path)):
        path, is_directory = parent, True
    return (parent, True) if re.search(_GENERATED_NAME_PATTERN, os.path.basename(path)) else (path, is_directory)


def list_ungrantable_directories() -> list[str]:
    """Return the directories in which no path is suggested as a grant."""
    return ["/proc", "/dev", *map(str, (get_cache_directory(), get_config_directory(), get_data_directory()))]


def shorten_path(path: str, cwd: str) -> str:
    """Return `path` relative to `cwd` if it is under it, unless that is `/`. `./` protects a leading `~`."""
    short_path = os.path.relpath(path, cwd) if cwd != "/" and is_under_any(path, [cwd]) else path
    return f"./{short_path}" if short_path.startswith("~") else short_path
