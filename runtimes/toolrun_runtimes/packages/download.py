"""Extracts a local or remote archive into a cache directory that is keyed by the archive's SHA-256."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import IO, NoReturn
from urllib.parse import parse_qs, urlsplit

from toolrun_runtimes import build_cache, directories
from toolrun_runtimes.directories import ensure_private_directory
from toolrun_runtimes.file_io import open_regular_file
from toolrun_runtimes.formatting import log_warning
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import archives, http_client, layout, response_cache
from toolrun_runtimes.packages.http_client import SsrfGuard
from toolrun_runtimes.shared_cache import find_shared_entry

PACKAGE_CACHE_KIND = "packages"
# In a shared cache, these entries have the SHA-256 of the archive at a URL.
_URL_CACHE_KIND = "archive-urls"
READ_TIMEOUT_SECONDS = 30
DOWNLOAD_TIMEOUT_SECONDS = 600
# An archive of incompressible files is slightly larger than those files.
_MAX_DOWNLOAD_BYTES = archives.MAX_UNPACKED_BYTES + (64 << 20)


def extract_to_cache(path: Path) -> Path:
    """Extract the archive at `path` unless it is already cached, and return the package directory."""
    with open_regular_file(path) as file:
        return _get_or_extract(file, hashlib.file_digest(file, "sha256").hexdigest(), str(path))


def download_package(url: str, ssrf_guard: SsrfGuard | None = None, *, is_user_specified: bool = True) -> Path:
    """Download and extract the archive at `url`, and return the package directory.

    A URL with a `#sha256=` fragment is downloaded only once, as is one in a shared cache. Any other URL is revalidated
    with a conditional request, and its cached copy is used after a transient failure.
    `http_client.send_request` describes the other parameters.
    """
    send_get_request = partial(
        http_client.send_request,
        "GET",
        url,
        timeout=READ_TIMEOUT_SECONDS,
        retry=True,
        ssrf_guard=ssrf_guard or SsrfGuard(),
        is_user_specified=is_user_specified,
    )
    redacted_url = http_client.redact_url(url)
    pinned_digests = parse_qs(urlsplit(url).fragment, keep_blank_values=True).get("sha256")
    if pinned_digests is None:
        return _download_if_modified(url, send_get_request)
    expected_digest = pinned_digests[0].lower()
    if not re.fullmatch("[0-9a-f]{64}", expected_digest):
        raise SetupFailure(f"the `#sha256=` fragment of {redacted_url} must contain 64 hexadecimal digits")

    def download_and_extract(output_directory: Path) -> None:
        with _save_to_temporary_file(send_get_request(), url) as (file, digest):
            if digest != expected_digest:
                raise SetupFailure(
                    f"{redacted_url} has the SHA-256 {digest}, but its `#sha256=` fragment specifies "
                    f"{expected_digest}. The file has changed: verify its origin before you update the checksum."
                )
            archives.extract_archive(file, output_directory, redacted_url)

    return layout.find_package_root(
        build_cache.get_or_build_entry(PACKAGE_CACHE_KIND, expected_digest, download_and_extract)
    )


def _download_if_modified(url: str, send_get_request: Callable[..., HTTPResponse]) -> Path:
    url_key = build_cache.compute_cache_key(re.sub(r"://[^/]*@", "://", url, count=1))
    url_entry = find_shared_entry(_URL_CACHE_KIND, url_key)
    if url_entry and (shared_directory := _find_cached_package((url_entry / "sha256").read_text())):
        return shared_directory
    cached_metadata = response_cache.load_response(url) or {}
    cached_directory = _find_cached_package(cached_metadata["sha256"]) if cached_metadata else None
    try:
        response = send_get_request(headers=cached_metadata["conditions"] if cached_directory else {})
        with _save_to_temporary_file(response, url) as (file, digest):
            directory = _get_or_extract(file, digest, http_client.redact_url(url))
    except http_client.HttpFailure as error:
        if cached_directory is None or not (error.status == 304 or error.is_transient):
            raise
        if error.is_transient:
            log_warning(f"Using the cached copy of the package: {error}")
        return cached_directory
    response_cache.store_response(url, {"sha256": digest, "conditions": _build_conditional_headers(response)})
    if directories.publishing_directory:

        def write_digest(output_directory: Path) -> None:
            (output_directory / "sha256").write_text(digest)

        build_cache.get_or_build_entry(_URL_CACHE_KIND, url_key, write_digest)
    return directory


def _build_conditional_headers(response: HTTPResponse) -> dict[str, str]:
    """Return the request headers that revalidate `response`."""
    if etag := response.getheader("ETag"):
        return {"If-None-Match": etag}
    # `Last-Modified` has a resolution of one second. If it equals `Date`, the file may change again in that second.
    last_modified = response.getheader("Last-Modified")
    return {"If-Modified-Since": last_modified} if last_modified and last_modified != response.getheader("Date") else {}


@contextmanager
def _save_to_temporary_file(response: HTTPResponse, url: str) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a file with the response body, and its SHA-256. The file is anonymous, so a failure leaves nothing."""
    digest = hashlib.sha256()
    with response, tempfile.TemporaryFile(dir=ensure_private_directory(PACKAGE_CACHE_KIND)) as file:
        for chunk in http_client.iter_response_chunks(response, url, _MAX_DOWNLOAD_BYTES, DOWNLOAD_TIMEOUT_SECONDS):
            digest.update(chunk)
            file.write(chunk)
        yield file, digest.hexdigest()


def _get_or_extract(file: IO[bytes], digest: str, display_name: str) -> Path:
    return layout.find_package_root(
        build_cache.get_or_build_entry(
            PACKAGE_CACHE_KIND, digest, lambda directory: archives.extract_archive(file, directory, display_name)
        )
    )


def _find_cached_package(digest: str) -> Path | None:
    def raise_cache_miss(output_directory: Path) -> NoReturn:
        raise LookupError

    try:
        return layout.find_package_root(build_cache.get_or_build_entry(PACKAGE_CACHE_KIND, digest, raise_cache_miss))
    except LookupError:
        return None
