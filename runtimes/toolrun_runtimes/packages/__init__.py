"""The runtime for packages. A package has a `spec.json`, and a `code/` directory with `function.py` or a binary.

    spec_file         validates the record in `spec.json` or from a registry, and derives its input schema
    layout            locates the record and the code in a directory, and hashes its contents
    package           `PackageTool` and `PackageToolGroup`
    archives          extracts an untrusted zip or tar archive
    download          downloads archives and caches their contents by SHA-256
    response_cache    stores the last response for a URL
    http_client       bounded HTTP requests, and `SsrfGuard`

The last four are slow to import and a package directory needs none of them, so they are imported on demand.
"""

import os
from pathlib import Path

from toolrun_runtimes.packages import layout
from toolrun_runtimes.packages.package import (
    PackageTool,
    load_archive_package,
    load_directory_package,
    load_url_package,
    translate_read_errors,
)

__all__ = ["PackageTool", "is_package", "is_url", "load_package_tool"]


def is_url(location: Path | str) -> bool:
    """Return whether `location` is an HTTP(S) URL. A `Path` never is, because it collapses the double slash."""
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def is_package(location: Path | str) -> bool:
    """Return whether `location` is a package directory, an archive or a URL."""
    if is_url(location):
        return True
    return layout.is_package_directory(Path(location)) if os.path.isdir(location) else layout.is_archive(Path(location))


def load_package_tool(location: Path | str, source: str) -> PackageTool:
    """Load the package at `location`, or raise `SetupFailure`. An archive is first extracted into the cache."""
    if is_url(location):
        return load_url_package(str(location), source)
    with translate_read_errors(str(location)):
        return (load_directory_package if os.path.isdir(location) else load_archive_package)(Path(location), source)
