"""Gives workers the host's CA certificates, and none of the private keys that are stored with them.

A *store* is a file of PEM certificates, or a directory of such files. The system's stores and the interpreter's are
readable in place, except for their files that may hold a key. Any other store is exported: the worker reads a copy
that has only the PEM blocks of certificates and revocation lists.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from toolrun_runtimes import build_cache
from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.launch import Interpreter, SetupFailure
from toolrun_worker.paths import SYSTEM_CA_STORES, SYSTEM_PATHS, is_under_any

CA_ENV_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")

_MAX_FILE_BYTES = 64 * 2**20
# The body excludes "-", so that a truncated certificate cannot extend over a key that follows it.
_PUBLIC_PEM_BLOCK = rb"-----BEGIN ((?:TRUSTED |X509 )?CERTIFICATE|X509 CRL)-----[A-Za-z0-9+/=\s]+-----END \1-----"
# OpenSSL looks up a certificate in a directory by the hash of its subject.
_HASH_FILE_NAME = r"[0-9a-f]{8}\.r?\d+"


def find_private_files(default_stores: Iterable[str]) -> list[str]:
    """Return the files to hide from workers, in all stores that workers can read in place."""
    configured_stores = [path for name in CA_ENV_VARIABLES for path in _split_stores(name, os.environ.get(name, ""))]
    paths = {os.path.realpath(path) for path in (*SYSTEM_CA_STORES, *default_stores) if os.path.exists(path)}
    paths.update(path for path in map(os.path.realpath, configured_stores) if is_under_any(path, SYSTEM_PATHS))
    return sorted({file for path in paths for file in _list_private_files(path)})


def expose_ca_stores(interpreter: Interpreter, granted_paths: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the worker's `CA_ENV_VARIABLES`, and the exported stores that it must be able to read.

    `granted_paths` are real paths.
    """
    default_stores = dict(interpreter.ca_stores)
    readable_paths = [*SYSTEM_PATHS, *map(os.path.realpath, default_stores.values()), *granted_paths]
    env: dict[str, str] = {}
    exported_paths: list[str] = []
    for name in CA_ENV_VARIABLES:
        worker_paths = []
        for path in _split_stores(name, os.environ.get(name, default_stores.get(name, ""))):
            path = os.path.realpath(path)
            if os.path.exists(path) and not _is_store_usable(path, readable_paths, granted_paths):
                exported_paths.append(path := _export_store(path))
            worker_paths.append(path)
        if name in os.environ or set(worker_paths).intersection(exported_paths):
            env[name] = os.pathsep.join(worker_paths)
    return env, exported_paths


def read_public_blocks(path: str) -> list[bytes]:
    """Return the PEM blocks of the certificates and revocation lists that OpenSSL would find in the store at `path`."""
    if os.path.isdir(path):
        files = sorted(entry.path for entry in _list_entries(path) if re.fullmatch(_HASH_FILE_NAME, entry.name))
        return [block for file in files if os.path.isfile(file) for block in read_public_blocks(file)]
    return [match[0] + b"\n" for match in re.finditer(_PUBLIC_PEM_BLOCK, _try_read_file(path) or b"")]


def _split_stores(variable: str, value: str) -> list[str]:
    return list(filter(None, value.split(os.pathsep) if variable == "SSL_CERT_DIR" else [value]))


def _is_store_usable(path: str, readable_paths: list[str], granted_paths: list[str]) -> bool:
    """Return whether OpenSSL in a worker finds every certificate of the store at its real `path`."""
    if not is_under_any(path, readable_paths):
        return False
    hidden_files = () if is_under_any(path, granted_paths) else _list_private_files(path)
    if not os.path.isdir(path):
        return not hidden_files
    if hidden_files and any(
        re.fullmatch(_HASH_FILE_NAME, entry.name) and os.path.realpath(entry) in hidden_files
        for entry in _list_entries(path)
    ):
        return False
    return all(
        is_under_any(directory, readable_paths) or all(is_under_any(target, readable_paths) for target in targets)
        for directory, targets in _group_link_targets(path, _get_file_version(path)).items()
    )


def _get_file_version(path: str) -> tuple[int, ...]:
    """Return a value that changes with the content of a file, or with the entries of a directory."""
    try:
        stat_result = os.stat(path)
    except OSError:
        return ()
    return stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns


def _list_private_files(path: str) -> list[str]:
    """Return the files at or below the real `path` that are not known to be free of keys."""
    version = _get_file_version(path)
    if os.path.isdir(path):
        return [file for child in _list_children(path, version) for file in _list_private_files(child)]
    return [path] if _may_contain_private_key(path, version) else []


@lru_cache(maxsize=64)
def _list_children(path: str, version: tuple[int, ...]) -> list[str]:
    """Return the paths of the entries of `path` that are not symlinks. `version` is only part of the cache key."""
    return [entry.path for entry in _list_entries(path) if not entry.is_symlink()]


@lru_cache(maxsize=64)
def _group_link_targets(path: str, version: tuple[int, ...]) -> dict[str, list[str]]:
    """Return the target of each symlink in `path`, by the target's directory. `version` is as for `_list_children`."""
    link_targets: dict[str, list[str]] = {}
    for entry in _list_entries(path):
        if entry.is_symlink():
            with suppress(OSError):
                target = os.path.normpath(os.path.join(path, os.readlink(entry)))
                link_targets.setdefault(target.rpartition("/")[0], []).append(target)
    return link_targets


def _list_entries(directory: str) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory) as entries:
        yield from entries


def _try_read_file(path: str) -> bytes | None:
    try:
        return read_regular_file(path, _MAX_FILE_BYTES)
    except SetupFailure:
        return None


@lru_cache(maxsize=4096)
def _may_contain_private_key(path: str, version: tuple[int, ...]) -> bool:
    """Only PEM certificates and Java's trust store are known to be public: a DER or PKCS #12 key has no marker."""
    if path.endswith("/java/cacerts"):
        return False
    content = _try_read_file(path)
    if content is None:
        return os.path.isfile(path)
    return bool(content) and (b"PRIVATE KEY" in content or not re.search(_PUBLIC_PEM_BLOCK, content))


def _export_store(path: str) -> str:
    """Return the path of a copy of the store that has only its certificates and revocation lists."""
    if os.path.isdir(path):
        source_files = {f"store/{entry.name}": entry.path for entry in _list_entries(path)}
    else:
        source_files = {"store": path}
    key = build_cache.compute_cache_key(
        path, sorted((name, _get_file_version(file)) for name, file in source_files.items())
    )
    directory = build_cache.get_or_build_with_fallback("certificates", key, partial(_copy_public_blocks, source_files))
    return f"{directory}/store"


def _copy_public_blocks(source_files: Mapping[str, str], output_directory: Path) -> None:
    if "store" not in source_files:
        (output_directory / "store").mkdir()
    for name, file in source_files.items():
        blocks = read_public_blocks(file) if os.path.isfile(file) else []
        if blocks or name == "store":
            (output_directory / name).write_bytes(b"".join(blocks))
