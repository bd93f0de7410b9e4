"""Parses and runs the fenced code blocks of a Markdown page.

The blocks of a page run in order, in the current directory. The first matching rule applies:

- A block directly below `<!-- skip: REASON -->` is not run. With `<!-- skip before Python 3.15: REASON -->`, it is
  skipped only on an older interpreter.
- A block whose first line is a comment with a file name, such as `# tools.py`, is saved as that file.
- A `python` block runs as a script, and must succeed with an empty stderr. A `text` block directly after it is its
  expected stdout.
- An `sh` block runs in Bash, and must succeed.
- In a `console` block, each line that starts with `$ ` is a command, and the lines below it are its expected output. A
  command that must fail ends with `# exit code N`. Only the exception classes and flags in its output are compared.
- A `text`, `mermaid` or unlabelled block is not code.
- Any other block is an error.

In expected output, `...` matches any text.
"""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

_BLOCK_PATTERN = re.compile(
    r"(?:^<!-- (?P<directive>skip[^\n]*?) -->\n)?"
    r"^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<source>.*?)^(?P=indent)```$"
    r"(?:\n\n```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
_DIRECTIVE_PATTERN = re.compile(r"skip(?: before Python 3\.(?P<minor_version>\d+))?: \S.*")
_NON_CODE_LANGUAGES = {"", "text", "mermaid"}
_LOOPBACK_HOSTNAMES = {"127.0.0.1", "localhost"}


@dataclass(frozen=True)
class CodeBlock:
    line_number: int
    language: str
    source: str
    expected_output: str | None
    is_skipped: bool


def parse_blocks(markdown: str) -> list[CodeBlock]:
    """Return the code blocks of `markdown`. Raise `ValueError` if a skip directive gives no reason."""
    return [
        CodeBlock(
            line_number=markdown.count("\n", 0, match.start("language")) + 1,
            language=match["language"],
            source=re.sub(rf"(?m)^{match['indent']}", "", match["source"]),
            expected_output=match["output"],
            is_skipped=_should_skip(match["directive"]),
        )
        for match in _BLOCK_PATTERN.finditer(markdown)
        if match["language"] not in _NON_CODE_LANGUAGES
    ]


def run_block(block: CodeBlock) -> None:
    """Save or run `block`. Raise `AssertionError` if it does not behave as the page shows."""
    for url in re.findall(r"https?://[^\s'\"]+", block.source):
        assert urlsplit(url).hostname in _LOOPBACK_HOSTNAMES, f"{url} is not replaced with a loopback server"
    if file_comment := re.match(r"# ([\w./-]+\.\w+)\n", block.source):
        path = Path(file_comment[1])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.source)
    elif block.language == "python":
        _run_python(block)
    elif block.language == "sh":
        _run_shell(block.source, expected_exit_code=0)
    elif block.language == "console":
        _run_console_session(block.source)
    else:
        raise AssertionError(f"Cannot run a {block.language!r} block: add a file name comment or a skip directive")


def _should_skip(directive: str | None) -> bool:
    if directive is None:
        return False
    if not (match := _DIRECTIVE_PATTERN.fullmatch(directive)):
        raise ValueError(f"Expected 'skip: REASON', got {directive!r}")
    return match["minor_version"] is None or sys.version_info < (3, int(match["minor_version"]))


def _run_python(block: CodeBlock) -> None:
    process = subprocess.run(
        [sys.executable, "-c", block.source], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, ""), f"Exit code {process.returncode}:\n{process.stderr}"
    if block.expected_output is not None:
        _assert_output_matches(block.expected_output, process.stdout)


def _run_shell(script: str, expected_exit_code: int) -> str:
    """Return the stdout and stderr of `script`, interleaved."""
    process = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == expected_exit_code, f"Exit code {process.returncode}: {script}\n{process.stdout}"
    return process.stdout


def _run_console_session(session: str) -> None:
    assert session.startswith("$ "), "A console block must start with '$ '"
    for entry in re.split(r"(?m)^\$ ", session)[1:]:
        command, _, expected_output = entry.partition("\n")
        if exit_code_comment := re.search(r"# exit code (\d+)$", command):
            output = _run_shell(command, int(exit_code_comment[1]))
            for token in re.findall(r"\w+Error\b|--[a-z-]+(?: [^\s`]+(?=`))?", expected_output):
                assert token in output, f"Expected {token!r} in:\n{output}"
        else:
            _assert_output_matches(expected_output, _run_shell(command, expected_exit_code=0))


def _assert_output_matches(expected: str, actual: str) -> None:
    literal_parts = re.split(r"\n?\.\.\.\n?", expected.strip("\n"))
    pattern = ".*".join(map(re.escape, literal_parts))
    assert re.fullmatch(pattern, actual.strip("\n"), re.DOTALL), f"Expected:\n{expected}\nActual:\n{actual}"
