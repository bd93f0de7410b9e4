"""Infers from a command's `argv` which paths it uses. Nothing here reads the file system or the command's output."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from toolrun_worker.protocol.commands import iter_path_arguments

_SHELL_NAMES = frozenset(["bash", "dash", "ksh", "sh", "zsh"])
# For these programs, `.` and `..` are a filter, a separator or text.
_TEXT_PROGRAM_NAMES = frozenset(
    ["awk", "cut", "dig", "echo", "expr", "gojq", "jaq", "join", "jq", "paste", "printf", "sort", "tr", "yq"]
)
# For these programs, the first operand is a regular expression.
_SEARCH_PROGRAM_NAMES = frozenset(["egrep", "fd", "fgrep", "grep", "rg"])
# Quoted text, arithmetic, a comment, a pattern of `case`, and everything from a here-document on.
_SHELL_TEXT_PATTERN = r"""(?s)'[^']*'|"(?:\\.|[^"\\])*"|\(\([^()]*\)\)|(?<!\S)#[^\n]*|(?<!\S)\*\)|<<.*"""
_MAX_SCRIPT_LENGTH = 10_000
# These commands refuse, skip or try to update an output file that exists.
_EXCLUSIVE_CREATION_PATTERN = (
    r"\bffmpeg\b(?!.* -y\b)|(?<![\w.-])(7z|gpg|ln|mkfifo|ssh-keygen|zip|zstd) |\bcp +-[a-z]*[ni]|no-?clobber|\bset -C"
)


def iter_operand_paths(argv: Sequence[str]) -> Iterator[str]:
    """Yield the possible paths in the arguments and in a shell script among them. A glob yields its directory."""
    has_shell = has_text_program = expects_pattern = False
    for previous_argument, argument in pairwise(argv):
        if not previous_argument.startswith("-"):
            # A program may follow another, as in `timeout 5 jq .`.
            name = os.path.basename(previous_argument)
            has_shell |= name in _SHELL_NAMES
            has_text_program |= name in _TEXT_PROGRAM_NAMES
            expects_pattern = name in _SEARCH_PROGRAM_NAMES
        elif has_shell and re.fullmatch("-[a-z]*c", previous_argument):
            yield from _iter_script_paths(argument[:_MAX_SCRIPT_LENGTH])
        for path in iter_path_arguments([argument]):
            # `/` is more often a separator or an operator.
            if path.strip("./") or (path.strip("/") and not has_text_program and not expects_pattern):
                yield path


def requires_missing_output(argv: Sequence[str]) -> bool:
    """Return whether the command is known to need an output path that does not exist, unlike a placeholder."""
    return re.search(_EXCLUSIVE_CREATION_PATTERN, " ".join(argv)[:_MAX_SCRIPT_LENGTH]) is not None


def _iter_script_paths(script: str) -> Iterator[str]:
    """Yield the unquoted words that look like a path. An absolute path in /tmp is omitted, because /tmp is private."""
    for word in re.split(r"[\s;|&<>()]+", re.sub(_SHELL_TEXT_PATTERN, "''", script)):
        if not re.fullmatch(r"[\w./*+@%-]+", word) or re.match("/tmp(/|$)", word):
            continue
        if "*" in word:
            yield os.path.dirname(word.partition("*")[0]) or "."
        elif word.strip("./") and ("." in word or "/" in word):
            yield word
