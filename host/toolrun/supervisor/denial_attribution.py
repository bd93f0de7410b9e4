"""Decides which call receives a denial for which the worker has named none.

The egress proxy does not know which call opened a connection, and background code belongs to no running call. Such a
denial goes to the log. A call that was pending receives it only if its own error or output contains the target.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from toolrun.supervisor.output_log import OutputLog
from toolrun_worker.protocol.messages import MAX_DENIED_ACCESSES, DeniedAccess

if TYPE_CHECKING:
    from toolrun.supervisor.protocol import PendingCall


def record_proxy_denial(calls: Collection[PendingCall], log: OutputLog, access: DeniedAccess) -> None:
    """Give `access` to the only pending call. If `calls` has none or several, treat it as unattributed."""
    if len(calls) == 1:
        _add_denied_access(next(iter(calls)).ensure_captured_output().proxy_denials, access)
    else:
        _record_unattributed_denial(calls, log, access)


def record_background_denial(calls: Collection[PendingCall], log: OutputLog, access: DeniedAccess) -> None:
    """Record `access` as unattributed, and take it back from a call that has received it from the proxy."""
    for call in calls if access.access_type == "network" else ():
        proxy_denials = call.ensure_captured_output().proxy_denials
        for denied_access in [item for item in proxy_denials if _get_target_name(item) == _get_target_name(access)]:
            del proxy_denials[denied_access]
    _record_unattributed_denial(calls, log, access)


def iter_call_denials(call: PendingCall) -> Iterator[DeniedAccess]:
    """Yield the denied accesses of the completed `call`, including the unattributed ones that it names."""
    if (output := call.captured_output) is None:
        return
    yield from list(output.proxy_denials)
    yield from output.denied_accesses
    if output.unattributed_denials:
        error_message = call.error_response.message if call.error_response else ""
        text = f"{error_message}\n{call.get_output_text(1)}\n{call.get_output_text(2)}"
        for access in list(output.unattributed_denials):
            name = _get_target_name(access)
            # `a.example` must not match `www.a.example`, nor `/a/b` match `/a/b/c`.
            suffix = "" if access.access_type == "network" else "|/"
            if name in text and re.search(rf"(?<![\w.-]){re.escape(name)}(?!\.?[\w-]{suffix})", text):
                yield access


def _record_unattributed_denial(calls: Collection[PendingCall], log: OutputLog, access: DeniedAccess) -> None:
    log.append_denial(access)
    for call in calls:
        _add_denied_access(call.ensure_captured_output().unattributed_denials, access)


def _add_denied_access(denied_accesses: dict[DeniedAccess, None], access: DeniedAccess) -> None:
    """Add `access` to the ordered set. If that is full, evict the oldest, which is least likely to explain an error."""
    denied_accesses[access] = None
    if len(denied_accesses) > MAX_DENIED_ACCESSES:
        del denied_accesses[next(iter(denied_accesses))]


def _get_target_name(access: DeniedAccess) -> str:
    """Return the path, the variable, or the host without its port."""
    target = os.fsdecode(access.target)
    if access.access_type != "network":
        return target
    # A report of the proxy can have a method before the endpoint, and a path or an explanation after it.
    endpoint = re.split(r"[/\t]", target, maxsplit=1)[0].rpartition(" ")[2]
    return re.sub(r":\d+$", "", endpoint).strip("[].").lower()
