"""The system paths that every tool may read, and helpers for symlink resolution and path prefixes.

A *real* path is absolute and has no symlink in any component. Sandbox rules are created only for real paths.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

# Names the bundle that has the egress proxy's CA, in a worker whose TLS connections may be intercepted.
CA_BUNDLE_VARIABLE = "TOOLRUN_CA_BUNDLE"
SYSTEM_CA_STORES = (
    "/etc/ssl/certs",
    "/etc/ssl/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/pki/tls/cert.pem",
    "/usr/local/share/ca-certificates",
)
# /usr and /etc are not readable as a whole: containers keep applications in /usr/src, and /etc holds private keys.
SYSTEM_PATHS = """
    /bin /sbin /lib /lib32 /lib64
    /usr/bin /usr/sbin /usr/lib /usr/lib32 /usr/lib64 /usr/libexec /usr/share /usr/include
    /usr/local/bin /usr/local/lib /usr/local/lib64 /usr/local/libexec /usr/local/share /usr/local/include
    /nix/store
    /etc/alternatives /etc/ld.so.cache /etc/localtime /etc/timezone /etc/os-release /etc/mime.types /etc/fonts
    /etc/passwd /etc/group /etc/nsswitch.conf /etc/protocols /etc/services /etc/terminfo
    /etc/ssl/openssl.cnf /etc/pki/tls/openssl.cnf /etc/crypto-policies
    /etc/pki/ca-trust/extracted /etc/ca-certificates/extracted
    /sys/devices/system/cpu
""".split()  # noqa: SIM905
SYSTEM_PATHS += SYSTEM_CA_STORES

# The sandbox provides these itself, so they can be neither granted nor denied.
KERNEL_DIRECTORIES = ("/proc", "/dev")
HOSTS_FILE = "/etc/hosts"
# Readable only with unrestricted network access.
RESOLVER_PATHS = ("/etc/resolv.conf", HOSTS_FILE, "/etc/host.conf", "/etc/gai.conf")
DEVICE_PATHS = ("/dev/null", "/dev/full", "/dev/random", "/dev/urandom")
# Read-only, because a writable shared mapping of it is anonymous shared memory that the broker would not charge.
ZERO_DEVICE_PATH = "/dev/zero"
# Readable without a PID namespace. The rest of /proc would then expose the host's processes.
PROC_INFO_PATHS = ("/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/uptime")

# The kernel's limit for one path lookup.
_MAX_SYMLINKS = 40


def is_under_any(path: str, directories: Iterable[str]) -> bool:
    """Return whether the absolute, normalized `path` is one of `directories` or is below one of them."""
    # Each worker's start makes hundreds of these comparisons, so the first test avoids building a string.
    for directory in directories:
        if path.startswith(directory[:-1]) and (path == directory or path.startswith(directory.rstrip("/") + "/")):
            return True
    return False


def is_system_path(path: str) -> bool:
    """Return whether `path` is in a system directory, where libraries routinely probe for optional files."""
    return is_under_any(
        path, ("/bin", "/dev", "/etc", "/lib", "/proc", "/run", "/sbin", "/sys", "/var/lib", "/var/run")
    ) or (is_under_any(path, ["/usr"]) and not is_under_any(path, ["/usr/src"]))


def resolve_symlinks(path: str, symlinks: dict[str, str]) -> str:
    """Return the real path of the absolute `path`, like `os.path.realpath`.

    Each symlink that is followed is added to `symlinks` with its target, so that a new root can recreate it.
    """
    real_path, symlink_count = "", 0
    pending_components = path.split("/")[::-1]
    while pending_components:
        component = pending_components.pop()
        if component == "..":
            real_path = real_path.rpartition("/")[0]
        elif component not in ("", "."):
            next_path = f"{real_path}/{component}"
            try:
                target = os.readlink(next_path)
            except OSError:
                real_path = next_path
                continue
            symlink_count += 1
            if symlink_count > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            symlinks[next_path] = target
            pending_components += target.split("/")[::-1]
            if target.startswith("/"):
                real_path = ""
    return real_path or "/"


def remove_nested_paths(paths: Iterable[str]) -> list[str]:
    """Return `paths` sorted, without duplicates and without any path that is below another."""
    outermost_paths: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not is_under_any(path, outermost_paths[-1:]):
            outermost_paths.append(path)
    return outermost_paths


def resolve_existing_paths(paths: Iterable[str], symlinks: dict[str, str]) -> list[str]:
    """Return the outermost real paths of those `paths` that exist. Add the symlinks followed to `symlinks`."""
    return remove_nested_paths(resolve_symlinks(path, symlinks) for path in paths if os.path.exists(path))


def open_without_symlinks(path: str) -> int:
    """Return an `O_PATH` file descriptor for the real path `path`.

    Raises `OSError` with `ELOOP` if a component was replaced with a symlink after the path was validated.
    """
    fd = os.open(path, os.O_PATH)
    if os.readlink(f"/proc/self/fd/{fd}") != path:
        os.close(fd)
        raise OSError(errno.ELOOP, "the path was moved or replaced with a symlink while the worker was starting", path)
    return fd
