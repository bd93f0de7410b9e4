"""Adds a suggestion to import errors, whether they occur while a tool is loaded or during a call.

A `ModuleNotFoundError` is extended with how to declare the dependency, and an option to paste. A `SyntaxError` at
syntax that is too new for the worker's interpreter is reworded to name the required Python version. During a call, the
message changes only when the exception leaves the tool, so a tool that catches it sees the original.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from toolrun_worker.errors import ToolLoadError
from toolrun_worker.loaded_tool import LoadedTool

# Set once the tools are loaded.
_call_suggestion: str | None = None


def load_with_import_suggestion(loader: Callable[[], dict[str, LoadedTool]], suggestion: str) -> dict[str, LoadedTool]:
    """Return the tools from `loader()`. `suggestion` is appended to a `ModuleNotFoundError`, also in later calls.

    Raises:
        ToolLoadError: `loader` failed because a module is missing or needs a newer Python.
    """
    global _call_suggestion
    try:
        tools = loader()
    except ModuleNotFoundError as error:
        raise ToolLoadError(_format_missing_module(error, suggestion)) from None
    except SyntaxError as error:
        if explanation := _explain_new_syntax(error):
            raise ToolLoadError(f"{error.filename}, line {error.lineno}: {explanation}") from None
        raise
    _call_suggestion = suggestion
    return tools


def add_import_suggestion(error: BaseException) -> None:
    """Extend the message of `error`, which has left a tool, if it is about a missing module or new syntax."""
    if _call_suggestion is None:
        return
    if isinstance(error, SyntaxError):
        error.msg = _explain_new_syntax(error) or error.msg
    # The import system sets `name`. An error without it was raised by the tool, whose message is kept.
    elif isinstance(error, ModuleNotFoundError) and error.name and _call_suggestion not in str(error):
        error.msg = _format_missing_module(error, _call_suggestion)


def _format_missing_module(error: ModuleNotFoundError, suggestion: str) -> str:
    """Append `suggestion` to `error`. If it refers to `--with`, also append that option, for the user to paste."""
    from toolrun_worker.frameworks.distributions import find_known_requirement

    message, name = f"{error}. {suggestion}", error.name or ""
    if "--with" not in suggestion or not all(part.isascii() and part.isidentifier() for part in name.split(".")):
        return message
    if requirement := find_known_requirement(name):
        quoted_requirement = f"'{requirement}'" if "<" in requirement else requirement
        return f"{message}. To install it, add:\n  --with {quoted_requirement}"
    # For a dotted name, the parent package is installed. A private or standard module is not on the index.
    if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
        return message
    return f"{message}. If you trust the package of that name, and it is the right one, add:\n  --with {name}"


def _explain_new_syntax(error: SyntaxError) -> str | None:
    """Return a message that names the required Python version, or None if `error` is an ordinary syntax error."""
    from toolrun_worker.loaders.new_syntax import NEW_SYNTAX_VERSION, rewrite_new_syntax

    if sys.version_info >= NEW_SYNTAX_VERSION or not (error.filename or "").endswith(".py"):
        return None
    try:
        with open(error.filename or "", "rb") as file:
            _, replacements = rewrite_new_syntax(file.read())
    except OSError:
        return None
    feature = next(
        (replacement.feature for replacement in replacements if replacement.line_number == error.lineno), None
    )
    version = "{}.{}".format(*NEW_SYNTAX_VERSION)
    return feature and (
        f"{feature} needs Python {version}, but the tool runs on Python {sys.version.split()[0]}. Declare "
        f'`requires-python = ">={version}"` in the tool\'s `# /// script` block or pyproject.toml, or pass '
        f"`--python {version}` (`python=` in Python). If it is not installed, run `uv python install {version}`"
    )
