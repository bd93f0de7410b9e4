"""The host side of the worker protocol: a state machine that converts received bytes to events.

This module does no I/O and takes no lock, so synchronous and asynchronous calls share it.

The worker shares its process with the tool, so all of its data is untrusted: sizes are checked before memory is
allocated, messages are decoded into fixed types, and any frame other than the response to a pending call or an
expected `BytecodeRequest` or `NestedRequest` is a `ProtocolError`.

A `PendingCall` redacts the credentials of its worker from its error response and its output, so code that quotes or
truncates those needs no redaction of its own. The value of a tool call is not redacted.

To add a frame type, decode it in `HostProtocol.receive_data` and yield a new `CallEvent` subclass. The transport
and the wait loops handle all event types alike.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, override

import msgspec

from toolrun.permissions.credentials import find_credentials, find_package_credentials
from toolrun.permissions.redaction import Redactor
from toolrun.results import Denial, Result
from toolrun.supervisor.images import find_returned_images, split_displayed_images
from toolrun.supervisor.output_log import OutputLog
from toolrun.supervisor.output_router import CapturedOutput, OutputRouter
from toolrun.supervisor.overlap_deadlines import OverlapDeadlines
from toolrun_runtimes.formatting import log_warning
from toolrun_worker.errors import LimitExceededError, SerializationError
from toolrun_worker.protocol.commands import COMMAND_TOOL_NAME, CommandArguments
from toolrun_worker.protocol.framing import MAX_FRAME_BYTES, Frame, FrameReader, FrameTooLargeError, build_frame
from toolrun_worker.protocol.load_specs import (
    CODE_TOOL_NAME,
    BinaryPackageSpec,
    CommandSpec,
    McpServerSpec,
    PythonPackageSpec,
    StreamingCommandSpec,
    WorkspaceSpec,
)
from toolrun_worker.protocol.messages import (
    CANCELLATION_GRACE_SECONDS,
    NIL,
    START_REQUEST_ID,
    BytecodeRequest,
    DeniedAccess,
    DeniedAccessList,
    DescribeRequest,
    ErrorResponse,
    Request,
    StartRequest,
    SuccessResponse,
    WorkerMessage,
)
from toolrun_worker.protocol.nested_calls import NestedRequest
from toolrun_worker.serialization.bounded_decoder import decode_untrusted

if TYPE_CHECKING:
    from toolrun.supervisor.live_output import LiveOutput

# What a frame may hold in addition to the largest value: denied accesses, error text or the rest of a batch.
_MAX_OVERHEAD_BYTES = 2**20

_encode_message = msgspec.msgpack.Encoder().encode
_decode_denied_access_list = msgspec.msgpack.Decoder(DeniedAccessList | None).decode
_decode_response = msgspec.msgpack.Decoder(WorkerMessage).decode


class ProtocolError(Exception):
    """The worker sent invalid data. The message is a noun phrase that describes the data."""


def decode_denied_accesses(raw: msgspec.Raw) -> list[DeniedAccess]:
    """Decode the `denied_accesses` field of a response. Raise `ValueError` if it is too large."""
    if len(raw) > _MAX_OVERHEAD_BYTES:
        raise ValueError(f"denied_accesses is larger than {_MAX_OVERHEAD_BYTES} bytes")
    return _decode_denied_access_list(raw) or []


def _create_redactor(start_request: StartRequest) -> Redactor:
    """Every grant reaches a worker through `start_request`, whether it is from code, a flag, a file or the store."""
    env = {
        name.decode(errors="surrogateescape"): value.decode(errors="surrogateescape")
        for name, value in start_request.env.items()
    }
    credentials = find_credentials(env)
    if isinstance(start_request.load_spec, PythonPackageSpec | BinaryPackageSpec):
        credentials |= find_package_credentials(start_request.load_spec.record)
    elif isinstance(start_request.load_spec, McpServerSpec):
        credentials |= find_credentials(start_request.load_spec.env)
    return Redactor(credentials)


class PendingCall(msgspec.Struct, eq=False):
    """One request and its outcome. Once `is_done`, it has a `value` or an `error_response`, or `is_aborted`."""

    id: int
    tool_name: str
    # Both are `time.monotonic()` values. The worker is killed at `deadline`, which `OverlapDeadlines` may change.
    started_at: float
    deadline: float
    timeout_seconds: float
    captured_output: CapturedOutput | None
    redactor: Redactor
    # None for the start request.
    request_type: type[Request] | None = None
    # Events that the caller has not dispatched yet. The thread that reads appends, and the caller removes.
    events: list[CallEvent] = []
    # Called after an event is queued, from any thread and under the transport lock, so it must not block.
    wake_caller: Callable[[], object] | None = None
    # Whether the request may be waiting in the worker. `started_at` is then the time at which it was sent.
    is_queued: bool = False
    # Whether its caller was cancelled, and will not receive its outcome.
    is_abandoned: bool = False
    # Set if the code of this call may make nested calls. It checks a request, and returns the event for it.
    receive_nested_request: Callable[[NestedRequest], CallEvent] | None = None
    # The time for which nested calls have paused the timeout, by which `started_at` has been moved.
    paused_seconds: float = 0
    # When the transport queued the latest event. An event loop may resume the caller much later.
    last_event_at: float = 0
    is_done: bool = False
    value: Any = None
    error_response: ErrorResponse | None = None
    is_aborted: bool = False
    elapsed_seconds: float = 0
    denials: tuple[Denial, ...] = ()
    # The images that the code has displayed. Those in `value` are not included.
    images: tuple[bytes, ...] = ()
    # As in `Result`.
    files: tuple[str, ...] = ()
    # Set while the call runs, if the executor has `on_output` or `on_progress`.
    live_output: LiveOutput | None = None
    # Set if the call runs a command.
    command: CommandArguments | None = None

    def dispatch_events(self) -> None:
        """Dispatch the queued events in order. Only the caller may do this, and it must not hold a worker's lock."""
        while not self.is_done and self.events:
            self.events.pop(0).dispatch()

    def restart_clock(self, now: float) -> None:
        """Start the timeout again at `now`, because the host has delayed the request."""
        self.started_at, self.deadline = now, self.deadline + now - self.started_at

    def unwrap_value(self) -> Any:
        """Return `value` and log the denials, for a caller that receives no `Result` to read them from."""
        for denial in self.denials:
            log_warning(str(denial))
        return self.value

    def build_result(self) -> Result:
        """Return the public form of a successful call."""
        stdout, stderr = self.get_output_text(1), self.get_output_text(2)
        images = self.images + find_returned_images(self.value)
        return Result(self.value, stdout, stderr, self.elapsed_seconds, self.denials, images, self.files)

    def ensure_captured_output(self) -> CapturedOutput:
        """Return `captured_output`, which is created on first use because most calls have none."""
        self.captured_output = self.captured_output or CapturedOutput()
        return self.captured_output

    def get_output_text(self, fd: int) -> str:
        """Return the captured stdout (`fd` 1) or stderr (`fd` 2), redacted."""
        return self.redactor.redact_text(self.captured_output.get_text(fd)) if self.captured_output else ""

    def set_error_response(self, response: ErrorResponse) -> None:
        """Store a redacted copy of `response` in `error_response`."""
        redact_text = self.redactor.redact_text
        self.error_response = msgspec.structs.replace(
            response,
            message=redact_text(response.message),
            exception_type=redact_text(response.exception_type),
            traceback=redact_text(response.traceback),
        )


class NestedPayload(bytes):
    """The payload of a request whose code may make nested calls."""

    # Called with the `WorkerHandle` and the call, once the request has been sent.
    open_channel: Callable[[Any, PendingCall], object]


class CallEvent(msgspec.Struct):
    """Something that the protocol reports about one call."""

    call: PendingCall

    def dispatch(self) -> None:
        """Apply this event. Runs in the caller's thread or task with no lock held, so it may run user code."""
        raise NotImplementedError


class CallSucceeded(CallEvent):
    """The worker returned `value`."""

    value: Any

    @override
    def dispatch(self) -> None:
        call = self.call
        # A description and a schema are written for a model.
        call.value = call.redactor.redact_schema(self.value) if call.request_type is DescribeRequest else self.value
        if call.tool_name == CODE_TOOL_NAME:
            call.value, call.images = split_displayed_images(call.value)
        call.is_done = True


class CallFailed(CallEvent):
    """The worker returned an error, or a value that is too large to decode."""

    error_response: ErrorResponse

    @override
    def dispatch(self) -> None:
        self.call.set_error_response(self.error_response)
        self.call.is_done = True


class CallAborted(CallEvent):
    """The worker exited before it responded."""

    @override
    def dispatch(self) -> None:
        self.call.is_aborted = self.call.is_done = True


class HostProtocol:
    """The protocol state of one worker.

    A call stays in `pending_calls` until the consumer has taken its final event. If a `KeyboardInterrupt` discards
    that event, the call still times out or is aborted, so its caller does not wait indefinitely.
    """

    def __init__(self, output_limit: int, memory_limit: int) -> None:
        self.frame_reader = FrameReader(min(output_limit + _MAX_OVERHEAD_BYTES, MAX_FRAME_BYTES))
        self.pending_calls: dict[int, PendingCall] = {}
        self.last_request_id = START_REQUEST_ID
        # The tools whose calls get a grace period after their timeout.
        self.async_tool_names: frozenset[str] = frozenset()
        self._overlap_deadlines = OverlapDeadlines(self.pending_calls)
        self.output_router = OutputRouter(self.pending_calls, self._overlap_deadlines)
        # The output and the denials of the import. The next call receives them.
        self.unclaimed_output: CapturedOutput | None = None
        # Receives the path of each `BytecodeRequest`, and must not block. None if the worker may not send any.
        self.on_bytecode_request: Callable[[str], object] | None = None
        # Called after a frame that is not a response, because output may have been written between it and the next.
        self.after_notification: Callable[[], object] = lambda: None
        # Whether the worker has exited during a call that had started, and whose caller is waiting.
        self.has_aborted_started_call = False
        self._memory_limit = memory_limit
        self.redactor = Redactor()
        # Whether `COMMAND_TOOL_NAME` is the built-in tool. A user's tool can have the same name.
        self._runs_commands = False

    def create_start_request(
        self, start_request: StartRequest, tool_name: str, now: float, timeout_seconds: float
    ) -> tuple[PendingCall, Frame]:
        """Register the request that loads the tool. Return its call and the frame to write."""
        start_request = msgspec.structs.replace(start_request, output_marker=self.output_router.marker)
        frame = build_frame(_encode_message(start_request))
        self.redactor = _create_redactor(start_request)
        self._runs_commands = isinstance(start_request.load_spec, CommandSpec | StreamingCommandSpec | WorkspaceSpec)
        self.output_router.log = OutputLog(tool_name, self.redactor)
        call = PendingCall(
            START_REQUEST_ID, tool_name, now, now + timeout_seconds, timeout_seconds, None, self.redactor
        )
        self.pending_calls[START_REQUEST_ID] = call
        return call, frame

    def create_request(
        self,
        request_type: type[Request],
        tool_name: str,
        payload: bytes,
        now: float,
        timeout_seconds: float,
    ) -> tuple[PendingCall, Frame]:
        """Register a request whose encoded value is `payload`. Return its call and the frame to write."""
        self.last_request_id = request_id = self.last_request_id + 1
        call = self.pending_calls[request_id] = PendingCall(
            request_id,
            tool_name,
            now,
            now + timeout_seconds,
            timeout_seconds,
            self.unclaimed_output,
            self.redactor,
            request_type,
        )
        self.unclaimed_output = None
        if self._runs_commands and tool_name == COMMAND_TOOL_NAME:
            call.command = msgspec.msgpack.decode(payload, type=CommandArguments)
            # Denials are collected only for a call with `captured_output`, and a silent command can have some.
            call.ensure_captured_output()
        if is_overlapping := len(self.pending_calls) > 1:
            self._overlap_deadlines.enqueue_call(call)
        else:
            self.output_router.exclusive_request_id = request_id
            if tool_name in self.async_tool_names:
                call.deadline += CANCELLATION_GRACE_SECONDS
        request = request_type(request_id, tool_name, timeout_seconds, is_overlapping, NIL)
        return call, build_frame(_encode_message(request), payload)

    def create_notification(self, request_type: type[Request], call: PendingCall, payload: bytes) -> Frame:
        """Return the frame of a message that refers to `call` and has no response of its own."""
        return build_frame(_encode_message(request_type(call.id, call.tool_name, 0.0, False, NIL)), payload)

    def receive_data(self, byte_count: int) -> Iterator[CallEvent]:
        """Yield the events in the `byte_count` bytes that were just read into `frame_reader.receive_buffer`.

        Raise `ProtocolError` at the first invalid frame.
        """
        try:
            for frame in (frames := self.frame_reader.extract_frames(byte_count)):
                response = _decode_response(frame)
                if type(response) is BytecodeRequest:
                    if self.on_bytecode_request is None:
                        raise ProtocolError("a bytecode request for a venv that caches none")
                    self.on_bytecode_request(response.path)
                    self.after_notification()
                    continue
                call = self.pending_calls.get(response.id)
                if call is None:
                    raise ProtocolError("a response that matches no pending request")
                if type(response) is NestedRequest:
                    if call.receive_nested_request is None:
                        raise ProtocolError("a nested call for a request that allows none")
                    yield call.receive_nested_request(response)
                    if frame is not frames[-1]:
                        self.after_notification()
                    continue
                # Nil and the empty list are both one byte long.
                if len(response.denied_accesses) > 1:
                    denied_accesses = decode_denied_accesses(response.denied_accesses)
                    call.ensure_captured_output().record_denied_accesses(denied_accesses)
                event: CallEvent
                if isinstance(response, SuccessResponse):
                    try:
                        event = CallSucceeded(call, decode_untrusted(response.value, self._memory_limit))
                    except LimitExceededError as error:
                        limit_response = ErrorResponse(call.id, "limit", str(error), limit_name=error.limit_name)
                        event = CallFailed(call, limit_response)
                elif len(frame) > _MAX_OVERHEAD_BYTES:
                    raise ProtocolError(f"an error response of more than {_MAX_OVERHEAD_BYTES} bytes")
                else:
                    event = CallFailed(call, response)
                yield event
                del self.pending_calls[call.id]
                if self.pending_calls:
                    self._overlap_deadlines.handle_response(call)
        except FrameTooLargeError as error:
            raise ProtocolError(str(error)) from None
        except ValueError, RecursionError, msgspec.DecodeError, SerializationError:
            raise ProtocolError("a frame that is not a valid message") from None

    def receive_eof(self) -> Iterator[CallEvent]:
        """Yield a `CallAborted` for each pending call, because the worker has exited."""
        self.has_aborted_started_call = any(
            not (call.is_queued or call.is_abandoned) for call in self.pending_calls.values()
        )
        for call in list(self.pending_calls.values()):
            if call.captured_output:
                call.captured_output.record_denied_accesses(call.captured_output.early_denials)
            yield CallAborted(call)
            del self.pending_calls[call.id]
