"""Heuristics that flag high-risk permissions. A permission without a warning can still be misused."""

import os
import re
from contextlib import suppress

from toolrun.network.rules import NetworkRule
from toolrun.permissions.permission import ALL_NETWORK_TARGET, Permission
from toolrun_runtimes.ip_addresses import is_public_address
from toolrun_worker.paths import is_under_any

_CREDENTIAL_VARIABLE_PATTERN = (
    r"(AWS|AZURE|GOOGLE_APPLICATION|SSH|KUBE|VAULT|TWINE).*|(GH|GITHUB|GITLAB|NPM)_TOKEN|.*PASSW.*"
)


def get_risk_warning(permission: Permission) -> str | None:
    """Return why `permission` is dangerous, or None. A path must be absolute and resolved."""
    if permission.kind == "network":
        return _get_network_warning(permission.target)
    if permission.kind == "secrets":
        host_warning = _get_network_warning(permission.target.partition("@")[2])
        return "; ".join(filter(None, ["the tool chose the host that receives this credential", host_warning]))
    if permission.kind == "env":
        is_credential = re.fullmatch(_CREDENTIAL_VARIABLE_PATTERN, permission.variable_name or "", re.IGNORECASE)
        return "may contain account credentials" if is_credential else None
    path = os.path.normpath(permission.target)
    return _get_path_warning(path) or (_get_write_warning(path) if permission.kind == "write" else None)


def _get_network_warning(target: str) -> str | None:
    if target == ALL_NETWORK_TARGET:
        return "unrestricted network access, including local services"
    pattern = NetworkRule.from_string(target).host_pattern
    host = pattern.host
    if not isinstance(host, str):
        return None if is_public_address(host) else "loopback or private network host"
    if pattern.is_wildcard and "." not in host:
        return "the pattern lets the tool send data to almost any host"
    if "." not in host or host.endswith((".localhost", ".local", ".internal", ".lan")):
        return "loopback or private network host"
    return f"may imitate a familiar hostname: its ASCII form is {host}" if "xn--" in host else None


def _get_path_warning(path: str) -> str | None:
    cwd = os.getcwd()
    if is_under_any(os.path.realpath(os.path.expanduser("~")), [path]):
        return "contains your entire home directory, including credentials"
    if is_under_any(cwd, [path]):
        return "contains the entire working directory, including any .env and .git"
    if "/." in "/" + path.removeprefix(os.path.commonpath([cwd, path])):
        return "hidden path, which may contain credentials or configuration"
    return "outside the working directory" if cwd == "/" or not is_under_any(path, [cwd]) else None


def _get_write_warning(path: str) -> str | None:
    if path.endswith((".py", ".sh")):
        return "the tool could write code that you later run"
    with suppress(OSError):
        if os.listdir(path) if os.path.isdir(path) else os.path.getsize(path):
            return "the tool could modify or delete existing data"
    return None
