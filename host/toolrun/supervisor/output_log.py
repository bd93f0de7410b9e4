"""`OutputLog`: writes a worker's output and denials that belong to no pending call to the `toolrun` logger.

Only complete lines are logged until the worker exits, so that a credential is not split between two log records.
"""

from collections.abc import Callable
from time import monotonic

from toolrun.permissions.credentials import MIN_CREDENTIAL_LENGTH
from toolrun.permissions.redaction import Redactor
from toolrun.results import Denial
from toolrun_worker.protocol.messages import MAX_DENIED_ACCESSES, DeniedAccess

MAX_LOGGED_BYTES_PER_MINUTE = 2**17
# What each line costs in addition to its text. This bounds the number of lines and of log records.
_LINE_OVERHEAD_BYTES = 64
# `Redactor` also finds the start of a credential before this marker.
_TRUNCATION_MARKER = "\n[...]\n"
_STREAM_NAMES = {1: "stdout", 2: "stderr"}


class OutputLog:
    """Buffers the unattributed output of one worker. The transport logs what `drain_messages` returns."""

    def __init__(self, tool_name: str, redactor: Redactor) -> None:
        self.has_complete_lines = False
        self._tool_name = tool_name
        self._redactor = redactor
        self._buffers = {fd: bytearray() for fd in _STREAM_NAMES}
        # The streams whose buffer ends at a truncation, and those whose current line has lost its start.
        self._truncated_fds: set[int] = set()
        self._discarding_fds: set[int] = set()
        self._remaining_bytes = 0
        self._next_reset_at = 0.0
        # Returns the denials among the untrusted accesses, given the tool's name. `WorkerHandle` sets it.
        self.build_denials: Callable[[str, list[DeniedAccess]], tuple[Denial, ...]] = lambda *_: ()
        self._unlogged_accesses: list[DeniedAccess] = []
        # The accesses that were appended in the current minute.
        self._recent_accesses: set[DeniedAccess] = set()

    def append_denial(self, denied_access: DeniedAccess) -> None:
        """Append `denied_access`, unless it is a repetition or exceeds `MAX_DENIED_ACCESSES` in this minute."""
        self._reset_rate_limits()
        if denied_access not in self._recent_accesses and len(self._recent_accesses) < MAX_DENIED_ACCESSES:
            self._recent_accesses.add(denied_access)
            self._unlogged_accesses.append(denied_access)
            self.has_complete_lines = True

    def append_output(self, fd: int, data: bytes) -> None:
        """Append `data` to stream `fd` (1 or 2), and discard whatever exceeds the rate limit."""
        self._reset_rate_limits()
        if fd in self._discarding_fds:
            if self._remaining_bytes <= 0 or fd in self._truncated_fds or b"\n" not in data:
                return
            self._discarding_fds.remove(fd)
            data = data.partition(b"\n")[2]
        for line in data.splitlines(keepends=True):
            self._buffers[fd] += line[: max(self._remaining_bytes, 0)]
            if len(line) > self._remaining_bytes:
                self._remaining_bytes, self.has_complete_lines = 0, True
                self._truncated_fds.add(fd)
                self._discarding_fds.add(fd)
                return
            self._remaining_bytes -= len(line)
            if line.endswith(b"\n"):
                self._remaining_bytes -= _LINE_OVERHEAD_BYTES
                self.has_complete_lines = True

    def drain_messages(self, has_exited: bool) -> list[str]:
        """Remove the buffered lines, and return them as redacted log messages."""
        self.has_complete_lines, messages = False, []
        for fd, buffer in self._buffers.items():
            is_truncated = fd in self._truncated_fds
            self._truncated_fds.discard(fd)
            byte_count = len(buffer) if has_exited or is_truncated else buffer.rfind(b"\n") + 1
            text = buffer[:byte_count].decode(errors="replace")
            del buffer[:byte_count]
            if is_truncated:
                text += f"{_TRUNCATION_MARKER}(toolrun logs at most 128 KiB of a worker's output per minute.)"
            if text.strip():
                # The prefix keeps a tool from imitating other log records.
                lines = "".join(f"\n  | {line}" for line in self._redact_text(text).removesuffix("\n").split("\n"))
                messages.append(
                    f"The worker of `{self._tool_name}` wrote to {_STREAM_NAMES[fd]}, for no identifiable call:{lines}"
                )
        while self._unlogged_accesses:
            denials = self.build_denials(self._tool_name, [self._unlogged_accesses.pop(0)])
            messages += (f"For no identifiable call: {denial}" for denial in self._redactor.redact_denials(denials))
        return messages

    def _reset_rate_limits(self) -> None:
        """Start a new minute if the current one has ended."""
        if (now := monotonic()) >= self._next_reset_at:
            self._next_reset_at = now + 60
            self._remaining_bytes = MAX_LOGGED_BYTES_PER_MINUTE - sum(map(len, self._buffers.values()))
            self._recent_accesses.clear()

    def _redact_text(self, text: str) -> str:
        """The lines of a multi-line credential, such as a private key, can be in different log records."""
        credentials = self._redactor.credentials
        lines = {line for value in credentials for line in value.splitlines() if len(line) >= MIN_CREDENTIAL_LENGTH}
        return Redactor(credentials | lines).redact_text(text)
