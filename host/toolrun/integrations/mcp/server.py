"""The MCP request handlers and the stdio transport.

An unknown tool name is a JSON-RPC error. Any other failure is a result with `isError`, which the model can read.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any, cast, override

import anyio.to_thread
import msgspec
import pydantic_core
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.models import InitializationOptions
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import ListenHandler
from mcp.types import CallToolResult, ImageContent, TextContent

from toolrun.adapters.model_calls import ModelCallResult, call_tool_redacted_async, run_code_redacted_async
from toolrun.adapters.tool_results import Reply, build_reply, build_reply_with_images
from toolrun.adapters.tool_selection import ExposedSpec, validate_object_schema
from toolrun.errors import SetupError, ToolNotFound, ToolrunError
from toolrun.executor import Executor
from toolrun.integrations.mcp.progress import ProgressForwarder
from toolrun.integrations.mcp.served_workspace import ServedWorkspace
from toolrun.integrations.mcp.tool_catalog import ToolCatalog
from toolrun.workspace.model_interface import PYTHON_TOOL_SCHEMA, get_source_argument
from toolrun_runtimes.formatting import format_size, log_warning
from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.json_codec import to_json
from toolrun_worker.serialization.normalization import is_normalized

RequestContext = ServerRequestContext[Any, Any]

# The key, in an HTTP request's ASGI scope, of a future that completes when the client can no longer get the response.
REQUEST_ENDED_KEY = "toolrun.request_ended"

_MAX_MESSAGE_BYTES = 64 * 2**20
# Far below the SDK's nesting limit. Only a deeper value is parsed to test that limit.
_SAFE_NESTING_DEPTH = 100
_CODE_TOOL_DESCRIPTION = (
    "Run Python code in a new sandboxed process. Returns the value of the last expression, "
    "stdout and stderr. No state persists between calls."
)


class ToolServer(Server[None]):
    """An MCP server for the tools in `catalog`.

    If `code_tool_name` is not None, the server adds a tool with that name, which runs the model's Python code:
    in `workspace` if there is one. The text of a result is truncated at `max_result_characters`. If that is None, only
    the workspace's results are, at the executor's limit, because a client may be a program that needs a whole value.
    """

    def __init__(
        self,
        executor: Executor,
        catalog: ToolCatalog,
        code_tool_name: str | None,
        workspace: ServedWorkspace | None = None,
        max_result_characters: int | None = None,
    ) -> None:
        super().__init__(
            "toolrun",
            version=version("toolrun"),
            lifespan=self._run_catalog_refresh,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(catalog.change_bus),
            get_tool_input_schema=catalog.get_input_schema,
        )
        self.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._send_change_notifications
        )
        # The SDK's tracing middleware adds latency to each call, and this process has no trace exporter.
        self.middleware.clear()
        self._executor = executor
        self._catalog = catalog
        self._code_tool_name = code_tool_name
        self._workspace = workspace
        self._own_tool_names = workspace.own_tool_names if workspace else [code_tool_name]
        self._max_result_characters = max_result_characters

    async def serve_stdio(self) -> None:
        """Serve one client on stdin and stdout, until stdin is closed."""
        async with stdio_server(cast("Any", _read_stdin_lines())) as (read_stream, write_stream):
            await self.run(read_stream, write_stream, self.create_initialization_options())

    @override
    def create_initialization_options(self, *args: Any, **kwargs: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))

    @asynccontextmanager
    async def _run_catalog_refresh(self, server: object) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as task_group:
            refresh_task = task_group.create_task(self._catalog.run_refresh_loop())
            yield
            refresh_task.cancel()

    async def _send_change_notifications(self, context: RequestContext, params: object) -> None:
        """Send list-changed notifications to a client whose protocol revision predates `subscriptions/listen`.

        The SDK cancels this handler when the session ends.
        """
        change_event = asyncio.Event()
        unsubscribe = self._catalog.change_bus.subscribe(lambda event: change_event.set())
        try:
            while await change_event.wait():
                change_event.clear()
                await context.session.send_tool_list_changed()
        finally:
            unsubscribe()

    async def _list_tools(self, context: RequestContext, params: object) -> types.ListToolsResult:
        specs = [spec for spec in await self._catalog.list_specs() if spec.name not in self._own_tool_names]
        if self._workspace:
            specs += self._workspace.build_specs(specs)
        elif self._code_tool_name:
            specs.append(ExposedSpec(self._code_tool_name, _CODE_TOOL_DESCRIPTION, PYTHON_TOOL_SCHEMA))
        return types.ListToolsResult(tools=[_build_mcp_tool(spec) for spec in specs])

    async def _call_tool(self, context: RequestContext, params: types.CallToolRequestParams) -> types.CallToolResult:
        # The SDK repeats the cancellation of a handler at every `await`. A separate task is cancelled only once, so
        # an `async def` tool has time to handle the cancellation, and its worker is not killed.
        forwarder = ProgressForwarder(context.session.report_progress)
        call_task = asyncio.create_task(forwarder.run_call(self._run_tool(params.name, params.arguments or {})))
        request_futures = [context.request.scope[REQUEST_ENDED_KEY]] if context.request else []
        try:
            await asyncio.wait([call_task, *request_futures], return_when=asyncio.FIRST_COMPLETED)
        finally:
            was_cancelled = call_task.cancel()
        if was_cancelled:
            raise MCPError(types.CONNECTION_CLOSED, "The client disconnected, so the call was cancelled.")
        is_code, max_characters = params.name in self._own_tool_names, self._max_result_characters
        if is_code and self._workspace:
            max_characters = max_characters or self._executor.max_result_characters
        return _build_mcp_result(call_task.result(), include_diagnostics=is_code, max_characters=max_characters)

    async def _run_tool(self, name: str, arguments: dict[str, Any]) -> ModelCallResult | ToolrunError:
        try:
            if name not in self._own_tool_names:
                return await self._call_listed_tool(name, arguments)
            if self._workspace:
                return await self._workspace.run_tool(name, arguments)
            return await run_code_redacted_async(self._executor, get_source_argument(arguments))
        except ToolNotFound as error:
            raise MCPError(types.INVALID_PARAMS, str(error)) from None
        except ToolrunError as error:
            return error

    async def _call_listed_tool(self, name: str, arguments: dict[str, Any]) -> ModelCallResult:
        tool_name = await self._catalog.resolve_name(name)
        try:
            return await call_tool_redacted_async(self._executor, tool_name, arguments)
        except SetupError:
            await self._catalog.stop_workers_if_edited([tool_name])
            raise


async def _read_stdin_lines() -> AsyncIterator[str]:
    """Yield each line of stdin that is within `_MAX_MESSAGE_BYTES`. The SDK's own reader has no limit."""
    is_discarding = False
    while chunk := await anyio.to_thread.run_sync(sys.stdin.buffer.readline, _MAX_MESSAGE_BYTES):
        is_truncated = len(chunk) == _MAX_MESSAGE_BYTES and not chunk.endswith(b"\n")
        if is_truncated and not is_discarding:
            log_warning(f"Discarded a message above {format_size(_MAX_MESSAGE_BYTES)}. Pass large data in a file.")
        elif not is_discarding:
            yield chunk.decode(errors="replace")
        is_discarding = is_truncated


def _build_mcp_tool(spec: ExposedSpec) -> types.Tool:
    """A client rejects the entire list if one tool is invalid, so invalid optional fields are omitted."""
    tool = types.Tool(name=spec.name, description=spec.description, input_schema=spec.input_schema)
    try:
        declaration = msgspec.json.decode(to_json(spec.declaration), type=type(spec.declaration))
        tool.title = declaration.title
        if declaration.annotations:
            tool.annotations = types.ToolAnnotations.model_validate(declaration.annotations)
        if declaration.output_schema:
            tool.output_schema = validate_object_schema(declaration.output_schema)
    except (ValueError, SerializationError) as error:
        log_warning(f"Omitted the invalid title, annotations or output schema of {spec.name!r}: {error!s:.300}")
    return tool


def _build_mcp_result(
    outcome: ModelCallResult | ToolrunError, *, include_diagnostics: bool = False, max_characters: int | None = None
) -> CallToolResult:
    """Convert the outcome of a call to text content, image content and structured content."""
    if isinstance(outcome, ModelCallResult) and (server_result := _restore_server_result(outcome, max_characters)):
        return server_result
    reply = build_reply_with_images(outcome, include_diagnostics=include_diagnostics, max_characters=max_characters)
    images = [ImageContent(data=image.base64_data, mime_type=image.mime_type) for image in reply.images]
    result = CallToolResult(content=[TextContent(text=reply.text), *images], is_error=reply.is_error)
    if isinstance(outcome, ModelCallResult) and outcome.structured_content is not None:
        # The client checks this against the tool's output schema, so denials are only in the text.
        structured_reply = build_reply(ModelCallResult(outcome.structured_content, "", "", outcome.seconds))
        result.structured_content = _build_structured_content(structured_reply)
    # If a result has structured content, some clients pass only that to the model, and drop the text and images.
    elif not reply.is_error and not images and (structured_content := _build_structured_content(reply)) is not None:
        result.structured_content = structured_content
    return result


def _restore_server_result(outcome: ModelCallResult, max_characters: int | None) -> CallToolResult | None:
    """Return the result of an MCP server as it sent it, followed by any denials. None if it has to be converted."""
    if outcome.content_blocks is None:
        return None
    blocks = [*outcome.content_blocks, *({"type": "text", "text": str(denial)} for denial in outcome.denied)]
    if max_characters and len(to_json([block for block in blocks if block.get("type") != "image"])) > max_characters:
        return None
    fields = {"content": blocks, "structuredContent": outcome.structured_content}
    with suppress(ValueError, SerializationError):
        # The SDK drops a message that exceeds its nesting limit. The two lists stand for the enclosing message.
        ((fields,),) = pydantic_core.from_json(to_json([[fields]]))
        return CallToolResult.model_validate(fields)
    return None


def _build_structured_content(reply: Reply) -> dict[str, Any] | None:
    """Return `reply.data` as a JSON object, or None if it exceeds the SDK's nesting limit."""
    content = reply.data if isinstance(reply.data, dict) else {"result": reply.data}
    if is_normalized(content, _SAFE_NESTING_DEPTH):
        return content
    # The SDK drops a message that exceeds the limit, so the client would never receive a response. The three lists
    # reserve nesting levels for the enclosing message.
    with suppress(ValueError):
        pydantic_core.from_json(msgspec.json.encode([[[content]]]))
        return content
    return None
