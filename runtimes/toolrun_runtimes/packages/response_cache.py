"""Stores one JSON value per URL, for conditional requests and as a fallback when the server is unavailable.

URLs and values may contain credentials, so each file is private and is named after the SHA-256 of its URL.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolrun_runtimes.directories import get_cache_directory, write_cache_file
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import from_json, to_json

RESPONSE_DIRECTORY_NAME = "answers"


def load_response(url: str) -> Any:
    """Return the value stored for `url`, or None if it is missing or unreadable."""
    with suppress(OSError, SerializationError):
        return from_json(_get_cache_path(url).read_bytes())
    return None


def store_response(url: str, value: object) -> None:
    """Store `value` for `url`. An `OSError` is ignored, since it only disables the fallback."""
    with suppress(OSError):
        write_cache_file(RESPONSE_DIRECTORY_NAME, _get_cache_path(url).name, to_json(value))


def invalidate_response(url: str) -> None:
    """Delete the value stored for `url`, if there is one."""
    with suppress(OSError):
        _get_cache_path(url).unlink()


def _get_cache_path(url: str) -> Path:
    return get_cache_directory() / RESPONSE_DIRECTORY_NAME / hashlib.sha256(os.fsencode(url)).hexdigest()
