"""`LimitViolation`: an exceeded limit, and the message that reports it."""

from msgspec import Struct

from toolrun.policy import Policy
from toolrun_runtimes.formatting import format_size

_SIZE_LIMITS = ("memory", "disk", "output")
_TIME_LIMITS = ("timeout", "setup_timeout", "cpu")
LIMIT_NAMES = (*_SIZE_LIMITS, *_TIME_LIMITS, "processes")


class LimitViolation(Struct, frozen=True):
    """A limit that a tool exceeded."""

    # The name of the `Policy` field.
    limit: str
    # Completes the sentence "The tool ...", for example "used 1.2 GiB of memory".
    description: str
    # The value of the limit, if it may differ from the policy's.
    limit_value: float | None = None
    # The call that caused the violation. None if it applies to all calls in the worker.
    request_id: int | None = None
    # Replaces the default advice, which is to raise the limit.
    suggestion: str | None = None

    def format_message(self, policy: Policy) -> str:
        """Return `description`, followed by the limit and how to raise it, or by `suggestion`."""
        if self.suggestion:
            return f"{self.description}. {self.suggestion}"
        value = getattr(policy, self.limit) if self.limit_value is None else self.limit_value
        unit = " s" if self.limit in _TIME_LIMITS else ""
        formatted_value = format_size(value) if self.limit in _SIZE_LIMITS else f"{value:g}{unit}"
        return (
            f"{self.description}, and its {self.limit} limit is {formatted_value}. "
            f"Raise it with `--{self.limit.replace('_', '-')}` or `Policy({self.limit}=...)`."
        )
