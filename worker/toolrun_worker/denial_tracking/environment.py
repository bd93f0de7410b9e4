"""Records lookups of environment variables that are not set in the worker."""

from __future__ import annotations

import os

from toolrun_worker import denial_tracking
from toolrun_worker.protocol.messages import DeniedAccess

# Libraries look up dozens of optional settings, so their lookups are recorded only if the name suggests a secret.
_SECRET_SUFFIXES = ("KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIALS", "_DSN", "DATABASE_URL")


def install_environment_hook() -> None:
    """Make `os.environ` record lookups of missing variables."""
    os.environ.__class__ = _TrackingEnviron


class _TrackingEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> str:
        try:
            return str(super().__getitem__(name))
        except KeyError:
            if name.endswith(_SECRET_SUFFIXES) or denial_tracking.get_calling_module()[1]:
                denial_tracking.record_denial(DeniedAccess("env", os.fsencode(name)))
        raise KeyError(name)
