"""The messages on a worker's request pipe and response pipe.

The host sends one `StartRequest`, followed by any number of `Request`s. Each gets exactly one `SuccessResponse` or
`ErrorResponse` with the same ID, except for `CancelRequest` and `HostStallRequest`. The ID of the `StartRequest` is
`START_REQUEST_ID`.

A `value` is encoded separately, by the `serialization` package, and is always the last field of its message.
"""

from __future__ import annotations

from typing import Annotated, Literal, final

from msgspec import Meta, Raw, Struct

from toolrun_worker.errors import ErrorCategory
from toolrun_worker.protocol.control import SandboxConfig
from toolrun_worker.protocol.load_specs import LoadSpec
from toolrun_worker.protocol.mcp_servers import ToolSummaries
from toolrun_worker.protocol.nested_calls import NestedRequest

START_REQUEST_ID = 0
MAX_DENIED_ACCESSES = 100
MAX_TARGET_BYTES = 4096
MAX_BATCH_SECONDS = 0.01
# How long a coroutine has to end after its timeout, before its worker is killed.
CANCELLATION_GRACE_SECONDS = 1.0
# If `run_code` has displayed images, its value is a dict with their list at this key, and the actual value at "value".
IMAGES_KEY = "\0images"
# An encoded msgpack nil. As a `value`, it is a placeholder that `framing.build_frame` replaces with the encoded value.
NIL = Raw(b"\xc0")


class Venv(Struct, frozen=True):
    """A fully installed venv, which a worker activates inside the sandbox."""

    prefix: str
    executable: str
    site_packages: tuple[str, ...]
    # The paths that the host makes readable, in addition to those of the interpreter.
    readable_paths: tuple[str, ...]
    # Whether the host serves `BytecodeRequest`s, which requires a writable venv in its cache.
    caches_bytecode: bool = False


class StartRequest(Struct):
    """Applies `sandbox_config`, then loads the tools of `load_spec`. The response value is a `LoadResult`."""

    sandbox_config: SandboxConfig
    env: dict[bytes, bytes]
    venv: Venv | None
    load_spec: LoadSpec
    max_output_bytes: int
    fork_per_call: bool
    # Starts each record in the stdout and stderr pipes. `HostProtocol` sets it.
    output_marker: bytes = b""


class LoadResult(Struct):
    """The value of the response to a `StartRequest`."""

    async_tool_names: list[str]
    # False if `fork_per_call` was requested, but a fork of this worker would not be equivalent to a new process.
    is_reusable: bool
    # The tools of an MCP server, which the host cannot know in advance.
    tool_summaries: ToolSummaries | None = None


class Request(Struct, array_like=True, tag=True, gc=False):
    """The base class of the requests that follow the `StartRequest`. Each subclass defines the meaning of `value`."""

    id: int
    tool_name: str
    timeout_seconds: float
    # Whether other requests were pending. If so, the worker reports when it starts this one.
    is_overlapping: bool
    value: Raw


class CallRequest(Request):
    """Calls a tool. `value` is the dict of arguments."""


class StringCallRequest(Request):
    """Calls a tool. `value` holds the `key=value` arguments of the command line, as unparsed strings."""


class ModelCallRequest(Request):
    """Like `CallRequest`, for a tool that declares `has_model_results`. The response value is a `ModelResult`."""


class DeclarationRequest(Request):
    """Requests a tool's `ToolDeclaration`."""


class CommandRequest(Request):
    """Runs a management command. `value` is a dict with the keys `command` and `data`."""


class DescribeRequest(Request):
    """Requests a tool's description and input schema."""


class BatchRequest(Request):
    """Calls a tool repeatedly. `value` is a list of argument dicts.

    The worker runs as many of the calls as it can start within `MAX_BATCH_SECONDS`. The response value is the list of
    their results with one more item: nil, or the encoded `ErrorResponse` of the next call if that call failed.
    """


class OpenStreamRequest(Request):
    """Like `CallRequest`, but the response value is a stream ID for `NextItemRequest` and `CloseStreamRequest`."""


class NextItemRequest(Request):
    """`value` is a stream ID. The response value is a list with the next item, or an empty list at the stream's end."""


class CloseStreamRequest(Request):
    """`value` is a stream ID. Closes the stream's generator before it is exhausted."""


class CancelRequest(Request):
    """Cancels the `async def` call with the same `id`. Only the cancelled call gets a response."""


class HostStallRequest(Request):
    """`value` is the number of seconds for which the request `id` has waited for a stalled host. It has no response."""


# "stat" is a metadata lookup, and "create_directory" creates the directory `target`. "modify_directory"
# creates, removes or renames the entry `target`, which requires write access to its parent directory.
AccessType = Literal["stat", "read", "write", "create_directory", "modify_directory", "network", "env", "warning"]


class DeniedAccess(Struct, array_like=True, frozen=True):
    """An untrusted report that the tool was denied access to a path, a `host:port` or an environment variable.

    If `access_type` is "warning", `target` is instead a log message about an argument that was not validated.
    """

    access_type: AccessType
    target: bytes


DeniedAccessList = Annotated[list[DeniedAccess], Meta(max_length=MAX_DENIED_ACCESSES)]


class SuccessResponse(Struct, array_like=True, tag=0, tag_field="tag", gc=False):
    """The request `id` succeeded, and its result is `value`."""

    id: int
    # An encoded `DeniedAccessList`, or nil. It is `Raw` so that the host can check its size before decoding it.
    denied_accesses: Raw
    value: Raw


class ErrorResponse(Struct, array_like=True, tag=1, tag_field="tag", gc=False):
    """The request `id` failed."""

    id: int
    category: ErrorCategory
    message: str
    exception_type: str = ""
    traceback: str = ""
    # For the category "limit", the `Policy` field that sets the limit.
    limit_name: str = ""
    denied_accesses: Raw = NIL
    # For the category "limit", whether the worker can run no further call.
    is_fatal: bool = False


@final
class BytecodeRequest(Struct, array_like=True, tag=100, tag_field="tag", gc=False):
    """Sent by a worker at any time, and never answered. It is untrusted, so it has only the path of a source file."""

    # Relative to the venv's `site-packages`. An empty path stands for every module.
    path: Annotated[str, Meta(max_length=MAX_TARGET_BYTES)]


AnyRequest = (
    CallRequest
    | StringCallRequest
    | ModelCallRequest
    | DeclarationRequest
    | CommandRequest
    | DescribeRequest
    | BatchRequest
    | OpenStreamRequest
    | NextItemRequest
    | CloseStreamRequest
    | CancelRequest
    | HostStallRequest
)
WorkerResponse = SuccessResponse | ErrorResponse
WorkerMessage = WorkerResponse | BytecodeRequest | NestedRequest
