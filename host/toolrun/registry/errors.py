"""Converts the exceptions of the HTTP client and the package runtime to public errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolrun.errors import SetupError
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages.http_client import HttpFailure


class RegistryError(SetupError):
    """A registry request failed. `status` is the HTTP status of the error response, if there was one."""

    status: int | None = None
    # True if the registry is unreachable, or its response is not that of a working registry.
    is_outage = False


@contextmanager
def translate_setup_errors() -> Iterator[None]:
    """Convert `HttpFailure` to `RegistryError`, and any other `SetupFailure` or `OSError` to `SetupError`."""
    try:
        yield
    except HttpFailure as failure:
        error = RegistryError(str(failure))
        error.status, error.is_outage = failure.status, failure.is_transient
        raise error from None
    except (SetupFailure, OSError) as failure:
        raise SetupError(str(failure)) from None
