"""The example runner fails on each kind of incorrect example."""

import pytest

from docs.code_blocks import parse_blocks, run_block


def run_page(markdown):
    for block in parse_blocks(markdown):
        if not block.is_skipped:
            run_block(block)


@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("```python\nraise SystemExit(3)\n```", "Exit code 3"),
        ("- Item\n\n  ```python\n  raise SystemExit(3)\n  ```", "Exit code 3"),
        ("```python\nprint(1)\n```\n\n```text\n2\n```", "Expected"),
        ("```sh\nfalse\ntrue\n```", "Exit code 1"),
        ("```console\n$ echo a b\na ... c\n```", "Expected"),
        ("```console\n$ true  # exit code 1\n```", "Exit code 0"),
        ("```console\n$ echo --allow-read a; false  # exit code 1\nUse `--allow-read b`.\n```", "--allow-read b"),
        ("```console\necho a\n```", "must start with"),
        ("```toml\nkey = 1\n```", "Cannot run"),
        ("```sh\necho https://example.com/\n```", "loopback"),
    ],
)
def test_incorrect_example_fails(project, markdown, message):
    with pytest.raises(AssertionError, match=message):
        run_page(markdown)


def test_skip_directive_requires_reason(project):
    run_page("<!-- skip: always fails -->\n```sh\nfalse\n```")
    with pytest.raises(ValueError, match="REASON"):
        run_page("<!-- skip -->\n```sh\nfalse\n```")


def test_saved_file_is_available_to_later_blocks(project):
    run_page("```toml\n# config/a.toml\nkey = 1\n```\n\n```console\n$ cat config/a.toml\n...\nkey = 1\n```")
