"""The messages of *nested calls*: the calls that running code makes to the executor's tools and to host functions.

A worker may send a `NestedRequest` only while the request that runs the code is pending, and only if that request named
callable functions. The host answers each call with one `NestedReply` on the request pipe, unless it was cancelled.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal, final

from msgspec import Meta, Raw, Struct

MAX_NAME_LENGTH = 200
# The exception class that the code receives for a call beyond `max_nested_calls`.
CALL_LIMIT_ERROR_TYPE = "NestedCallLimitError"

# "call": the code can make no other call until this one returns. "concurrent_call": it can.
# "cancel": the code no longer waits for `call_id`.
# "end": cancels every call. The reply to it is the last one, so no reply remains in the pipe after the response.
NestedAction = Literal["call", "concurrent_call", "cancel", "end"]


@final
class NestedRequest(Struct, array_like=True, tag=101, tag_field="tag", gc=False):
    """Sent by a worker, so every field is untrusted. For a call, `value` is `[arguments, keyword_arguments]`."""

    # The request that runs the code.
    id: int
    # Increases with each request other than "cancel".
    call_id: int
    action: NestedAction
    name: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
    value: Raw


class NestedError(Struct, array_like=True, frozen=True):
    """The exception of a nested call. `base_name` is the nearest built-in class that it derives from."""

    type_name: str
    base_name: str
    message: str


class NestedReply(Struct, array_like=True, tag=0, tag_field="tag", gc=False):
    """The outcome of a nested call. Its second byte is 0, which distinguishes it from a `Request`."""

    call_id: int
    error: NestedError | None
    # The host is trusted, so the worker decodes this together with the message.
    value: Any
