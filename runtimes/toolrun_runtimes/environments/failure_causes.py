"""Recognizes the installation failures that say nothing about a requirement or an interpreter.

After such a failure, no requirement is omitted and no other interpreter is selected, because that result is cached.
uv has no machine-readable errors, so the messages are matched against phrases.
"""

import re

from toolrun_runtimes.launch import SetupFailure

_LOCAL_FAILURE_PATTERN = (
    r"No space left|quota exceeded|Too many open files|Cannot allocate memory|Input/output error"
    r"|Cannot write to the cache|shared cache|Installation timed out|Timed out after|executor was closed"
)
# A build never has network access, so the same phrases in its output report a permanent failure.
_UV_FAILURE_PATTERN = (
    r"(?s)Output of uv:.*(Hash mismatch|Failed to fetch|Request failed|error sending request|HTTP status"
    r"|response body|timed out|network timeout|network was disabled|connectivity is disabled|could not be queried"
    r"|returned a \d{3} |\(os error \d+\)|uv exited with status)"
)
_KILLED_BUILD_PATTERN = r"The build exited with status -\d|Killed signal|MemoryError"


def is_transient_failure(failure: SetupFailure) -> bool:
    """Return whether `failure` is due to the network, the index's server, a tampered file or the machine's state."""
    return any(re.search(pattern, str(failure)) for pattern in (_LOCAL_FAILURE_PATTERN, _UV_FAILURE_PATTERN))


def is_killed_build(message: str) -> bool:
    """Return whether the error `message` reports a build that was killed. A retry may or may not succeed."""
    return re.search(_KILLED_BUILD_PATTERN, message) is not None
