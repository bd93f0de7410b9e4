import msgspec
import pytest

from toolrun_worker import denial_tracking
from toolrun_worker.protocol.messages import DeniedAccessList


@pytest.fixture
def drain_warnings():
    """Return a function that drains the worker's pending warnings and returns them, one per line."""

    def drain_pending_warnings():
        denials = msgspec.msgpack.decode(denial_tracking.drain_denials(), type=DeniedAccessList | None) or []
        return "\n".join(denial.target.decode() for denial in denials)

    drain_pending_warnings()
    return drain_pending_warnings
