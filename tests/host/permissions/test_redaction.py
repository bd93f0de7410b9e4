"""`Redactor`, and redaction in replies to a model, errors and logs, with real workers."""

import asyncio
import json
import re
import reprlib
import subprocess
import sys
from urllib.parse import quote, quote_plus

import pytest

from support.package_samples import build_python_package, build_script_package, write_files
from toolrun import AuditLog, Executor, Policy, SetupError, ToolError
from toolrun.permissions.redaction import OUTPUT_TRUNCATION_MARKER, Redactor

KEY = "Zq7/Wx+Kv9=Jm Pw4é'Ty"
LONG_KEY = "\n".join(f"line{index}" for index in range(30))
REDACTOR = Redactor(frozenset({KEY, LONG_KEY}))
TOOLS_SOURCE = """
import os
import socket
import sys
from contextlib import suppress
from urllib.parse import urlencode

KEY = os.environ.get("API_KEY", "")


def fetch_page(url: str = f"https://example.com/?{urlencode({'key': KEY})}"):
    print(url)
    print(KEY, file=sys.stderr)
    raise ValueError(f"401 for {url}")


def get_settings():
    return {"key": KEY, "size": 1}


def raise_long_error(prefix_length: int, suffix_length: int):
    raise ValueError("-" * prefix_length + KEY + "-" * suffix_length)


def print_long_output():
    print("-" * (2**20 - 10) + KEY)
    raise ValueError


def access_denied_targets():
    with suppress(OSError):
        open(f"{KEY}.txt", "w")
    with suppress(OSError):
        socket.getaddrinfo(f"{KEY}.invalid", 443)
"""


def assert_redacted(text):
    assert "[redacted]" in text
    assert not re.search("Zq7|Kv9|Pw4", text, re.IGNORECASE)


def build_tool_call(name):
    return [{"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}]


class TestRedactor:
    @pytest.mark.parametrize(
        "encode",
        [
            str,
            quote,
            quote_plus,
            lambda key: quote(key, safe="+='"),
            lambda key: quote(quote_plus(key)),
            lambda key: re.sub("%..", lambda match: match[0].lower(), quote(key)),
            lambda key: json.dumps(key)[1:-1].replace("/", "\\/"),
            lambda key: repr(key.encode() + b'"')[2:-2],
        ],
    )
    def test_encoded_credential_is_redacted(self, encode):
        assert REDACTOR.redact_text(f"<{encode(KEY)}>") == "<[redacted]>"

    @pytest.mark.parametrize("key", [KEY, quote_plus(KEY), LONG_KEY, repr(LONG_KEY)[1:-1]])
    @pytest.mark.parametrize("marker", [OUTPUT_TRUNCATION_MARKER, "\n[...]\n"])
    def test_credential_truncated_at_any_index_is_redacted(self, key, marker):
        for index in range(1, len(key)):
            assert REDACTOR.redact_text(f"<{key[:index]}{marker}{key[index:]}>") == f"<[redacted]{marker}[redacted]>"

    def test_abbreviated_repr_is_redacted_but_prose_is_not(self):
        key = "Zq7" + "x" * 40 + "Pw4"
        assert Redactor(frozenset({key})).redact_text(reprlib.repr(key)) == "'[redacted]...[redacted]'"
        assert REDACTOR.redact_text("A to Z...y") == "A to Z...y"

    def test_overlapping_credentials_are_redacted(self):
        assert Redactor(frozenset({"abcdefgh", "efghijkl"})).redact_text("<abcdefghijkl>") == "<[redacted]>"

    def test_short_password_is_redacted_only_as_word(self):
        assert Redactor(frozenset({"app"})).redact_text("happy app, %3Aapp") == "happy [redacted], %3A[redacted]"

    @pytest.mark.parametrize(
        "text",
        [
            "postgres://user:Zq7@Kv9@db/main",
            quote("https://user:Zq7@example.com/", safe=""),
            "https://user:Zq7\n[...]\nKv9@example.com",
        ],
    )
    def test_password_of_any_url_is_redacted(self, text):
        assert_redacted(Redactor().redact_text(text))

    @pytest.mark.parametrize(
        "text", ["http://db:80/@user", "http://db:80,a@example.com", '["http://db:80","a@b"]', "x://{user}:{key}@db"]
    )
    def test_url_without_password_is_unchanged(self, text):
        assert Redactor().redact_text(text) == text

    def test_value_is_redacted_at_any_depth_and_loses_no_entry(self):
        redactor = Redactor(frozenset({KEY, "12345678"}))
        value = {KEY: [KEY.encode(), b"\xff" + KEY.encode()], "12345678": [12345678, 1.5, None]}
        assert redactor.redact_value(value) == {
            "[redacted]": [b"[redacted]", b"\xff[redacted]"],
            "[redacted] (1)": ["[redacted]", 1.5, None],
        }

    def test_schema_keeps_parameter_names(self):
        schema = {"properties": {"password": {"type": "string", "default": "password"}}, "required": ["password"]}
        expected = schema | {"properties": {"password": {"type": "string", "default": "[redacted]"}}}
        assert Redactor(frozenset({"password"})).redact_schema(schema) == expected

    def test_repr_hides_credentials(self):
        assert "Zq7" not in repr(REDACTOR)


class TestWorkers:
    @pytest.fixture
    def executor(self, create_executor):
        return create_executor(TOOLS_SOURCE, env={"API_KEY": KEY}, scope="file")

    def test_model_receives_no_credential_and_caller_receives_value(self, executor):
        for function in executor.functions(["fetch_page", "get_settings"]):
            assert_redacted(str(function()))
            assert_redacted(str(executor.handle(build_tool_call(function.__name__))))
            assert_redacted(str(asyncio.run(executor.ahandle(build_tool_call(function.__name__)))))
        assert_redacted(str(executor.schemas("openai", ["fetch_page"])))
        assert executor.call("get_settings").value == {"key": KEY, "size": 1}

    def test_error_attributes_are_redacted(self, executor):
        with pytest.raises(ToolError) as call_error:
            executor.run("fetch_page")
        with pytest.raises(ToolError) as stream_error:
            list(executor.stream("fetch_page"))
        for error in (call_error.value, stream_error.value, *executor.map("fetch_page", [{}], return_exceptions=True)):
            for text in (str(error), error.traceback, error.stdout, error.stderr):
                assert_redacted(text)

    def test_truncation_leaves_no_part_of_credential(self, executor):
        for prefix_length, suffix_length in [(15_990, 40_000), (40_000, 15_990)]:
            with pytest.raises(ToolError) as raised:
                executor.run("raise_long_error", {"prefix_length": prefix_length, "suffix_length": suffix_length})
            assert_redacted(str(raised.value) + raised.value.traceback)
        with pytest.raises(ToolError) as raised:
            executor.run("print_long_output")
        assert raised.value.stdout.endswith(f"-[redacted]{OUTPUT_TRUNCATION_MARKER}")

    def test_import_error_is_redacted(self, create_executor):
        executor = create_executor("import os\nint(os.environ['API_KEY'])\ndef run(): pass", env={"API_KEY": KEY})
        with pytest.raises(SetupError) as raised:
            executor.run("run")
        assert_redacted(str(raised.value))

    def test_denials_are_redacted_in_log_and_audit_log(self, create_executor, tmp_path, caplog):
        audit_path = tmp_path / "audit.jsonl"
        executor = create_executor(TOOLS_SOURCE, {"after_call": AuditLog(audit_path)}, env={"API_KEY": "Zq7-Kv9-Pw4"})
        executor.run("access_denied_targets")
        assert_redacted(caplog.text)
        targets = [denial["target"] for denial in json.loads(audit_path.read_text())["denied"]]
        assert targets == ["[redacted].txt", "[redacted].invalid:443"]

    def test_model_receives_no_credential_of_other_policy(self, create_executor, write_file):
        write_file("shared.txt", KEY)
        executor = create_executor(
            "def read_text(): return open('shared.txt').read()\ndef read_number(): int(open('shared.txt').read())",
            {"policies": {"other_tool": Policy(env={"API_KEY": KEY})}},
            read="shared.txt",
        )
        for name in ("read_text", "read_number"):
            assert_redacted(str(executor.handle(build_tool_call(name))))

    def test_stored_grant_is_redacted(self, create_executor, monkeypatch):
        monkeypatch.setenv("API_KEY", KEY)
        executor = create_executor(TOOLS_SOURCE)
        command = [sys.executable, "-m", "toolrun", "grant", "get_settings", "--allow-env", "API_KEY"]
        subprocess.run(command, check=True, capture_output=True)
        assert executor.run("get_settings")["key"] == KEY
        monkeypatch.delenv("API_KEY")
        assert_redacted(str(executor.handle(build_tool_call("get_settings"))))

    def test_binary_output_is_redacted_before_its_tail_is_quoted(self, project):
        body = 'printf %s "$API_KEY"; printf %1990s x; exit 1'
        write_files(project / "tools/script", build_script_package(body=body))
        with Executor(policy=Policy(env={"API_KEY": KEY})) as executor, pytest.raises(ToolError) as raised:
            executor.run("script")
        assert_redacted(str(raised.value))

    def test_package_credential_is_redacted(self, project):
        record = {"default_tool_usage_credentials": {"login": KEY}}
        source = (
            "class AgentSpaceV1Tool:\n"
            "    def __init__(self, tool_id, record): self.record = record\n"
            "    def execute(self, arguments): return self.record\n"
        )
        write_files(project / "tools/echo", build_python_package("echo", source, **record))
        with Executor() as executor:
            assert_redacted(str(executor.handle(build_tool_call("echo"))))
