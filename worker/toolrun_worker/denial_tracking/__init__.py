"""Records the accesses that were denied to Python code, so that the host can suggest the grant that allows them.

This package enforces nothing: it observes operations that the sandbox denies. A tool can forge or drop its records.

- `files`: wraps `open` and the path functions of `os`
- `sqlite`: wraps `sqlite3.connect`
- `network`: wraps name resolution and `connect`
- `dns`: answers the DNS queries of commands
- `environment`: records lookups of missing environment variables
"""

from __future__ import annotations

import os
import sys

from msgspec import Raw, msgpack

from toolrun_worker.attribution import get_current_call, running_request_ids
from toolrun_worker.attribution.streams import send_record
from toolrun_worker.protocol.messages import MAX_DENIED_ACCESSES, MAX_TARGET_BYTES, NIL, DeniedAccess
from toolrun_worker.protocol.output_records import DENIAL, MAX_PAYLOAD_BYTES, NO_REQUEST_ID

_STDLIB_FILENAME_PREFIXES = (os.path.dirname(os.__file__) + "/", "<frozen ")
# These modules only forward their caller's request, so an access is attributed to that caller.
_FORWARDING_MODULES = {
    "os",
    "posixpath",
    "genericpath",
    "pathlib",
    "glob",
    "shutil",
    "codecs",
    "collections",
    "toolrun_worker",
}

# The values are ordered sets. `NO_REQUEST_ID` has the warnings of background code, which the host only logs.
_denials_by_request_id: dict[int, dict[DeniedAccess, None]] = {}


def record_denial(denied_access: DeniedAccess) -> None:
    """Record `denied_access` for the current call, unless its target is longer than `MAX_TARGET_BYTES`.

    It is also sent to the host immediately, because a worker that crashes or is killed sends no response.
    That is the only report of a denial of background code, which must not go with another call's response.
    """
    if len(denied_access.target) > MAX_TARGET_BYTES:
        return
    request_id = _get_current_request_id()
    if request_id != NO_REQUEST_ID or denied_access.access_type == "warning":
        denials = _denials_by_request_id.setdefault(request_id, {})
        if denied_access in denials:
            return
        # Evict the oldest record, because the most recent ones are the most likely to explain a failure.
        if len(denials) >= MAX_DENIED_ACCESSES:
            denials.pop(next(iter(denials), denied_access), None)
        denials[denied_access] = None
    if len(payload := msgpack.encode(denied_access)) <= MAX_PAYLOAD_BYTES:
        send_record(DENIAL, request_id, payload)


def discard_denial(denied_access: DeniedAccess) -> None:
    """Remove `denied_access` from the records of the current call, if it is there."""
    _denials_by_request_id.get(_get_current_request_id(), {}).pop(denied_access, None)


def drain_denials() -> Raw:
    """Remove and return the encoded records for the response to the current call, or return `NIL`."""
    if not _denials_by_request_id:
        return NIL
    denials = {**_denials_by_request_id.pop(_get_current_request_id(), {})}
    denials.update(_denials_by_request_id.pop(NO_REQUEST_ID, {}))
    return Raw(msgpack.encode(list(denials)[:MAX_DENIED_ACCESSES])) if denials else NIL


def _get_current_request_id() -> int:
    call = get_current_call()
    if call is None:
        # Like its descriptor output, a denial of code without an owner belongs to a call that runs alone.
        request_ids = list(running_request_ids)
        return request_ids[0] if len(request_ids) == 1 else NO_REQUEST_ID
    return call.request_id if call.request_id in running_request_ids else NO_REQUEST_ID


def get_calling_module() -> tuple[str, bool]:
    """Return the top-level module that attempted the access, and whether it is tool code rather than a library."""
    frame = sys._getframe(1)
    while (module := str(frame.f_globals.get("__name__")).partition(".")[0]) in _FORWARDING_MODULES and frame.f_back:
        frame = frame.f_back
    filename = frame.f_code.co_filename
    return module, not filename.startswith(_STDLIB_FILENAME_PREFIXES) and "-packages/" not in filename
