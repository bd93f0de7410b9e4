"""Records each call as an OpenTelemetry span that follows the GenAI semantic conventions for `execute_tool`.

This module is imported only once the program has configured a tracer provider (see `hooks.is_tracing_enabled`).
"""

import os
from contextlib import suppress
from time import time_ns
from typing import Any

from opentelemetry import context, trace

from toolrun.execution.binding import ToolBinding
from toolrun.permissions.credentials import find_policy_credentials
from toolrun.permissions.redaction import Redactor
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import decode_value, encode_value
from toolrun_worker.serialization.json_codec import to_json

# OpenTelemetry's GenAI instrumentations share this variable. These of its values put content in spans.
_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CAPTURE_VALUES = ("true", "span_only", "span_and_event")
_MAX_CONTENT_CHARACTERS = 100_000


class CallSpan:
    """The span of one call, which began `elapsed_seconds` ago. Its parent is the current span."""

    def __init__(
        self, binding: ToolBinding, arguments: dict[str, Any], call_id: object, elapsed_seconds: float
    ) -> None:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": binding.name}
        attributes |= {"gen_ai.tool.type": "function"}
        if isinstance(call_id, str):
            attributes["gen_ai.tool.call.id"] = call_id
        self._span = trace.get_tracer("toolrun").start_span(
            f"execute_tool {binding.name}", attributes=attributes, start_time=time_ns() - int(elapsed_seconds * 1e9)
        )
        self._policy = binding.policy
        self._context_token: Any = None
        self._captures_content = (
            self._span.is_recording() and os.environ.get(_CAPTURE_VARIABLE, "").strip().lower() in _CAPTURE_VALUES
        )
        self._set_content("gen_ai.tool.call.arguments", arguments, frozenset())

    def make_current(self) -> None:
        """Make this the parent of new spans until `end`, which must then run in the same thread or task."""
        self._context_token = context.attach(trace.set_span_in_context(self._span))

    def record_result(self, value: object, credentials: frozenset[str] = frozenset()) -> None:
        """Record `value` if content is captured, without `credentials` and those of the policy."""
        self._set_content("gen_ai.tool.call.result", value, credentials)

    def end(self, error: BaseException | None) -> None:
        """End the span. The message of `error` is not recorded, because it may quote the arguments."""
        if error is not None:
            self._span.set_attribute("error.type", type(error).__qualname__)
            self._span.set_status(trace.StatusCode.ERROR)
        if self._context_token is not None:
            context.detach(self._context_token)
        self._span.end()

    def _set_content(self, attribute_name: str, value: object, credentials: frozenset[str]) -> None:
        if self._captures_content:
            redactor = Redactor(credentials | find_policy_credentials(self._policy))
            with suppress(SerializationError):
                # The arguments may have any type, and `redact_value` needs built-in ones.
                text = to_json(redactor.redact_value(decode_value(encode_value(value)))).decode()
                self._span.set_attribute(attribute_name, text[:_MAX_CONTENT_CHARACTERS])
