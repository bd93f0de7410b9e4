"""Normalizes the arguments of a call before they are encoded."""

from collections.abc import Mapping
from typing import Any

from toolrun.errors import InvalidArguments
from toolrun_worker.protocol.load_specs import CODE_TOOL_NAME

Arguments = Mapping[str, Any] | None


def normalize_arguments(tool_name: str, args: Arguments) -> dict[str, Any]:
    """Return `args` as a dict. Raise `InvalidArguments` unless it is a mapping or None."""
    if type(args) is dict:
        return args
    if args is None or isinstance(args, Mapping):
        return dict(args or {})
    message = f"The arguments for `{tool_name}` must be a dict of names to values, not {type(args).__name__}."
    raise InvalidArguments(message, tool=tool_name)


def build_code_arguments(source: str, inputs: Arguments) -> dict[str, Any]:
    """Return the arguments of a `run_code` call. Raise `InvalidArguments` if either parameter has the wrong type."""
    if not isinstance(source, str):
        raise InvalidArguments(f"`source` must be a string, not {type(source).__name__}.", tool=CODE_TOOL_NAME)
    return {"source": source, "inputs": normalize_arguments(CODE_TOOL_NAME, inputs)}
