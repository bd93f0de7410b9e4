"""The CA bundle of a worker whose TLS connections may be intercepted: its usual roots, and the egress proxy's CA."""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from toolrun_runtimes import build_cache
from toolrun_runtimes.environments.certificates import read_public_blocks
from toolrun_runtimes.launch import Interpreter
from toolrun_worker.paths import CA_BUNDLE_VARIABLE

# Most of these replace a client's trust store, so the bundle must also have the usual roots.
_BUNDLE_VARIABLES = (
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "NPM_CONFIG_CAFILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    CA_BUNDLE_VARIABLE,
)
# Those of Debian, Fedora, openSUSE and Alpine.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_CACHE_KIND = "ca-bundles"


def create_ca_bundle(
    ca_pem: bytes, interpreter: Interpreter, worker_env: Mapping[str, str], cwd: str
) -> tuple[str, dict[str, str]]:
    """Return the real path of a bundle, and the variables that make clients use it.

    The bundle has `ca_pem`, the default roots, and the certificates of each store that `worker_env` names.
    """
    configured_stores = [
        *worker_env.get("SSL_CERT_DIR", "").split(os.pathsep),
        *(worker_env.get(name, "") for name in _BUNDLE_VARIABLES),
    ]
    stores = [*_find_default_stores(interpreter), *(os.path.join(cwd, path) for path in configured_stores if path)]
    blocks = [block for path in dict.fromkeys(map(os.path.realpath, stores)) for block in read_public_blocks(path)]
    content = b"".join([*dict.fromkeys(blocks), ca_pem])

    def write_bundle(directory: Path) -> None:
        _remove_unused_bundles()
        (directory / "bundle.pem").write_bytes(content)

    key = build_cache.compute_cache_key(content)
    path = os.path.realpath(build_cache.get_or_build_with_fallback(_CACHE_KIND, key, write_bundle) / "bundle.pem")
    return path, dict.fromkeys(_BUNDLE_VARIABLES, path)


def _find_default_stores(interpreter: Interpreter) -> list[str]:
    paths = [dict(interpreter.ca_stores).get("SSL_CERT_FILE", ""), *_SYSTEM_BUNDLES]
    if existing_paths := list(filter(os.path.isfile, paths)):
        return existing_paths
    # Without a system store, requests and httpx still trust certifi's roots.
    spec = importlib.util.find_spec("certifi")
    return [os.path.join(os.path.dirname(spec.origin), "cacert.pem")] if spec and spec.origin else []


def _remove_unused_bundles() -> None:
    """Each host process has its own CA, so a bundle that no process holds is never used again."""
    with suppress(OSError):
        for entry in build_cache.iter_entries(_CACHE_KIND):
            build_cache.remove_entry(entry)
