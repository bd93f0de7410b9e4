"""`ToolBinding`: the tool and policy that a name resolves to, independent of where its workers run."""

from collections.abc import Hashable
from functools import cached_property

from toolrun.errors import InvalidArguments, LimitExceeded
from toolrun.limits.violation import LimitViolation
from toolrun.policy import Policy, validate_policy_field
from toolrun_runtimes.base import ToolDefinition, ToolGroup
from toolrun_runtimes.formatting import format_size
from toolrun_worker.errors import SerializationError
from toolrun_worker.protocol.framing import MAX_FRAME_BYTES
from toolrun_worker.serialization import encode_value

# The part of a frame that is reserved for the fields other than the payload.
_REQUEST_HEADER_BYTES = 2**16


class ToolBinding:
    """A name, with its tool and policy.

    Attributes:
        name: The name that the caller uses, which may be an alias.
        tool_name: The name that the worker uses.
        max_payload_bytes: The largest size of the encoded value of a request.
        alias: `name`, if it is an alias.
        file_group_key: The key of the file scope group from which `tool_group` was selected, if any.
        grant_store_version: Identifies the stored grants for which `tool_group` was selected.
    """

    alias: str | None = None
    file_group_key: str | None = None
    grant_store_version: Hashable = None

    def __init__(self, name: str, definition: ToolDefinition, tool_group: ToolGroup, policy: Policy) -> None:
        self.name = name
        self.tool_name = definition.name
        self.tool_group = tool_group
        self.policy = policy
        self.max_payload_bytes = min(int(policy.memory), MAX_FRAME_BYTES - _REQUEST_HEADER_BYTES)

    @cached_property
    def content_hash(self) -> str:
        """The hash of the tool's code."""
        return self.tool_group.compute_content_hash()

    def encode_payload(self, value: object) -> bytes:
        """Encode the value of a request.

        Raises:
            InvalidArguments: `value` contains an unsupported type.
            LimitExceeded: The encoded value is larger than the memory limit.
        """
        try:
            payload = encode_value(value)
        except SerializationError as error:
            raise InvalidArguments(f"Invalid arguments for `{self.name}`: {error}", tool=self.name) from None
        if len(payload) > self.max_payload_bytes:
            violation = LimitViolation("memory", f"received {format_size(len(payload))} of arguments")
            message = f"`{self.name}` {violation.format_message(self.policy)}"
            raise LimitExceeded(message, limit="memory", tool=self.name)
        return payload

    def resolve_timeout(self, timeout: float | None) -> float:
        """Return the validated `timeout`, or the timeout of the policy if it is None."""
        return self.policy.timeout if timeout is None else float(validate_policy_field("timeout", timeout))
