"""The tools of the soak test. Each returns its caller's token."""

import asyncio
import os

from faults import HANG_SECONDS, inject_fault

entries = []


def echo(token: str, fault: str = ""):
    inject_fault(fault)
    return token


def echo_nested(token: str, fault: str = ""):
    print(token)
    inject_fault(fault)
    return token


def echo_isolated(token: str, fault: str = ""):
    inject_fault(fault)
    # Fails if `HOME` persists from an earlier call.
    os.mkdir(os.path.expanduser("~/marker"))
    return token


async def echo_async(token: str, fault: str = ""):
    await asyncio.sleep(HANG_SECONDS) if fault in ("hang", "cancel") else inject_fault(fault)
    return token


def yield_tokens(token: str, fault: str = ""):
    yield f"{token}/0"
    inject_fault(fault)
    yield f"{token}/1"


def append_entry(token: str, fault: str = ""):
    """Return the token, an identifier of this worker, and the 1-based index of the new entry."""
    inject_fault(fault)
    entries.append(entries[0] if entries else os.urandom(8).hex())
    return [token, entries[0], len(entries)]
