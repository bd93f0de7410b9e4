"""Converts an exception to an `ErrorResponse`, even if its message or its traceback cannot be formatted."""

from __future__ import annotations

import errno
import os
from contextlib import suppress

from toolrun_worker import denial_tracking
from toolrun_worker.errors import ErrorCategory, WorkerError
from toolrun_worker.loaders.missing_modules import add_import_suggestion
from toolrun_worker.protocol.messages import ErrorResponse

_MAX_TEXT_LENGTH = 32_000
_MAX_CAUSE_DEPTH = 20
# Frames from `toolrun_worker` and from the import system are removed from tracebacks.
_INTERNAL_FILENAME_PREFIXES = (os.path.dirname(os.path.dirname(__file__)), "<frozen importlib")
_FORK_FUNCTION_NAMES = {"fork", "forkpty", "fork_exec", "_fork_exec", "posix_spawn", "posix_spawnp"}


def build_error_response(request_id: int, error: BaseException, category: ErrorCategory = "tool") -> ErrorResponse:
    """Return the response for `error`, with the recorded denials.

    `category` applies unless `error` is a `WorkerError`, which has its own, or was caused by a resource limit.
    """
    # The tool may have exhausted the resources that this needs.
    with suppress(Exception):
        add_import_suggestion(error)
    type_name, message, denials = type(error).__name__, _format_message(error), denial_tracking.drain_denials()
    if isinstance(error, WorkerError):
        return ErrorResponse(
            request_id,
            error.category,
            message,
            type_name,
            limit_name=getattr(error, "limit_name", ""),
            denied_accesses=denials,
            is_fatal=getattr(error, "is_fatal", False),
        )
    message = f"{type_name}: {message}" if message else type_name
    limit_name = _find_exceeded_limit(error)
    return ErrorResponse(
        request_id,
        "limit" if limit_name else category,
        message,
        type_name,
        _format_traceback(error),
        limit_name,
        denials,
    )


def _sanitize_text(text: str) -> str:
    """Remove the middle of a long `text`, and escape surrogates, which UTF-8 cannot encode.

    The host's `Redactor` relies on the exact marker to find a credential that the truncation has split.
    """
    if len(text) > _MAX_TEXT_LENGTH:
        text = f"{text[: _MAX_TEXT_LENGTH // 2]}\n[...]\n{text[-_MAX_TEXT_LENGTH // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _format_message(error: BaseException) -> str:
    try:
        return _sanitize_text(str(error))
    except Exception:
        return "(str() of the exception failed)"


def _format_traceback(error: BaseException) -> str:
    try:
        import traceback

        summary = traceback.TracebackException.from_exception(error)
        summary.stack[:] = [
            frame for frame in summary.stack if not frame.filename.startswith(_INTERNAL_FILENAME_PREFIXES)
        ]
        return _sanitize_text("".join(summary.format()))
    except Exception:
        # The tool may have exhausted the file descriptors or the memory that formatting needs.
        return ""


def _find_exceeded_limit(error: BaseException | None) -> str:
    """Return the `Policy` field whose kernel limit caused `error` or an exception in its chain, or an empty string."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            break
        error_code = error.errno if isinstance(error, OSError) else None
        if isinstance(error, MemoryError) or error_code == errno.ENOMEM:
            return "memory"
        if error_code in (errno.ENOSPC, errno.EFBIG):
            return "disk"
        # A non-blocking pipe or socket that is not ready also fails with EAGAIN.
        if (error_code == errno.EAGAIN and _is_raised_by_fork(error)) or error.args == ("can't start new thread",):
            return "processes"
        error = error.__cause__ or error.__context__
    return ""


def _is_raised_by_fork(error: BaseException) -> bool:
    """Return whether the code of the innermost frame refers to a function that creates a process."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and not _FORK_FUNCTION_NAMES.isdisjoint(entry.tb_frame.f_code.co_names)
