"""The OpenTelemetry span of each call."""

import asyncio
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.scripted_model import build_chat_completion
from toolrun import ToolError

TOOLS = """
    def echo(text: str): return text
    def raise_error(text: str): raise ValueError(text)
    def count_up(): yield from range(2)
"""
ATTRIBUTES = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "echo", "gen_ai.tool.type": "function"}


@pytest.fixture
def executor(create_executor):
    return create_executor(TOOLS, env={"API_TOKEN": "sk-live-0123456789"})


@pytest.fixture
def get_spans(executor, monkeypatch):
    """Set a tracer provider after the executor has been created. `set_tracer_provider` cannot be undone."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


def test_each_call_is_child_span_without_content(executor, get_spans):
    arguments = {"text": "private"}
    with trace.get_tracer("test").start_as_current_span("parent") as parent:
        executor.run("echo", arguments)
        asyncio.run(executor.arun("echo", arguments))
        list(executor.map("echo", [arguments] * 3))
        executor.functions(["echo"])[0]("private")
        executor.handle(build_chat_completion([("echo", arguments)]))
        spans = get_spans()
    assert [dict(span.attributes) for span in spans] == [*[ATTRIBUTES] * 6, ATTRIBUTES | {"gen_ai.tool.call.id": "c0"}]
    assert {(span.name, span.kind, span.parent.span_id) for span in spans} == {
        ("execute_tool echo", trace.SpanKind.INTERNAL, parent.get_span_context().span_id)
    }


def test_failure_records_error_type_but_not_message(executor, get_spans):
    with pytest.raises(ToolError):
        executor.run("raise_error", {"text": "private"})
    [span] = get_spans()
    assert (span.status.status_code, span.attributes["error.type"]) == (trace.StatusCode.ERROR, "ToolError")
    assert "private" not in span.to_json()


def test_stream_is_one_span_that_is_not_current_between_items(executor, get_spans):
    for _ in executor.stream("count_up"):
        assert trace.get_current_span() is trace.INVALID_SPAN
    assert [span.name for span in get_spans()] == ["execute_tool count_up"]


def test_content_is_captured_on_request_and_redacted(executor, get_spans, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    executor.run("echo", {"text": "key sk-live-0123456789"})
    [span] = get_spans()
    assert span.attributes["gen_ai.tool.call.arguments"] == '{"text":"key [redacted]"}'
    assert span.attributes["gen_ai.tool.call.result"] == '"key [redacted]"'


def test_library_is_not_imported_until_program_sets_provider(executor):
    source = """if True:
        import sys, toolrun
        with toolrun.Executor() as executor:
            executor.run("echo", {"text": ""})
            assert "opentelemetry" not in sys.modules
            from opentelemetry import trace
            executor.run("echo", {"text": ""})
            assert "toolrun.execution.tracing" not in sys.modules
            trace.set_tracer_provider(trace.NoOpTracerProvider())
            executor.run("echo", {"text": ""})
            assert "toolrun.execution.tracing" in sys.modules
    """
    subprocess.run([sys.executable, "-c", source], check=True)
