"""Derives denied accesses from the arguments of a server or of a call that has failed.

The worker does not observe the server's system calls. The host discards each report that needs no grant.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from toolrun_worker.denial_tracking import record_denial
from toolrun_worker.protocol.messages import AccessType, DeniedAccess
from toolrun_worker.sandbox.syscalls import syscall

_AT_FDCWD = -100
_MAX_ARGUMENT_COUNT = 20
_DEFAULT_PORTS = {"http": 80, "https": 443}
_CONNECTION_ERROR_PATTERN = r"(?i)connect|resol(ve|ution)|fetch failed"
_WRITE_ERROR_PATTERN = r"(?i)read-only file system|permission denied"


def record_argument_denials(arguments: Iterable[object], cwd: str | None, error_text: str = "") -> None:
    """Record each of `arguments` that may be a path or a URL whose denial caused `error_text`."""
    items = [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]
    for item in [item for item in items if isinstance(item, str) and item.strip("./")][:_MAX_ARGUMENT_COUNT]:
        # The text may have a NUL character or an invalid port.
        with suppress(ValueError):
            text = item.partition("=")[2] if item.startswith("-") else item
            if (url := urlsplit(text)).scheme not in _DEFAULT_PORTS:
                _record_path_denial(text.removeprefix("file://"), cwd or "", error_text)
            elif url.hostname and re.search(_CONNECTION_ERROR_PATTERN, error_text):
                host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
                record_denial(DeniedAccess("network", f"{host}:{url.port or _DEFAULT_PORTS[url.scheme]}".encode()))


def _record_path_denial(name: str, cwd: str, error_text: str) -> None:
    if not name:
        return
    path = os.path.join(cwd, name)
    access_type: AccessType | None = None if _is_readable(path) else "stat"
    is_quoted = re.search(f"[/'\"]{re.escape(name.lstrip('/'))}['\"]", error_text)
    if is_quoted and re.search(_WRITE_ERROR_PATTERN, error_text):
        # A read fails in this way only if the file exists and is not readable.
        access_type = "stat" if access_type and os.path.exists(path) else "write"
    if access_type:
        record_denial(DeniedAccess(access_type, os.fsencode(path)))


def _is_readable(path: str) -> bool:
    """Landlock does not apply to `os.access`, and `os.open` would record a denial of its own."""
    try:
        os.close(syscall("openat", _AT_FDCWD, os.fsencode(path), os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC))
    except OSError:
        return False
    return True
