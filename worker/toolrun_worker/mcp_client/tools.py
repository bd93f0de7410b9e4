"""The `LoadedTool` of each tool of an MCP server. The list can change, so each request looks its tool up again."""

from __future__ import annotations

import asyncio
from binascii import a2b_base64
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import mcp_types as types

from toolrun_worker.arguments import SchemaValidator, parse_arguments_by_schema
from toolrun_worker.arguments.string_arguments import coerce_scalar_strings
from toolrun_worker.errors import ErrorResult, InvalidArgumentsError, ServerStartError, ToolLoadError, UnknownToolError
from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.mcp_client.connection import ServerConnection
from toolrun_worker.mcp_client.denials import record_argument_denials
from toolrun_worker.protocol.declarations import ModelResult, ToolDeclaration
from toolrun_worker.protocol.load_specs import McpServerSpec
from toolrun_worker.protocol.mcp_servers import LIST_COMMAND, MAX_SUMMARY_LENGTH, ToolList
from toolrun_worker.serialization import from_json, to_json

_MAX_NAMES_IN_ERROR = 50


class ServerTools(dict[str, LoadedTool]):
    """Starts the server of `spec`, and maps any name to a tool."""

    def __init__(self, spec: McpServerSpec, max_output_bytes: int) -> None:
        self._spec = spec
        self._connection = ServerConnection(spec, max_output_bytes)
        event_loop = asyncio.new_event_loop()
        try:
            event_loop.run_until_complete(self._connection.start_server())
        except ServerStartError:
            record_argument_denials([*spec.argv[1:], spec.cwd], spec.cwd)
            raise
        self[spec.name] = LoadedServer(self._connection, event_loop)
        self.update({name: self[name] for name in self._connection.tools})

    def __missing__(self, name: str) -> LoadedTool:
        return LoadedServerTool(self._connection, name, self._spec)


class LoadedServer(LoadedTool):
    """The tool that has the name of the server. It lists the others."""

    is_async = True

    def __init__(self, connection: ServerConnection, event_loop: asyncio.AbstractEventLoop) -> None:
        self.event_loop = event_loop
        self._connection = connection

    def call_tool(self, arguments: dict[str, Any]) -> object:
        raise UnknownToolError(f"It is an MCP server. {_format_available_names(self._connection)}")

    def describe_tool(self) -> dict[str, Any]:
        return super().describe_tool() | {"description": self._connection.instructions}

    def get_tool_summaries(self) -> dict[str, str]:
        return {name: _build_summary(tool.description or "") for name, tool in self._connection.tools.items()}

    async def run_command(self, name: str, data: Any) -> object:
        if name != LIST_COMMAND:
            return super().run_command(name, data)
        await self._connection.refresh_tools()
        version = self._connection.version
        return ToolList(version, None if version == data else self.get_tool_summaries())


class LoadedServerTool(LoadedTool):
    """The tool with the full name `name`."""

    is_async = True

    def __init__(self, connection: ServerConnection, name: str, spec: McpServerSpec) -> None:
        self._connection = connection
        self._name = name
        self._spec = spec
        self._validated_tool: types.Tool | None = None
        self._validator: SchemaValidator | None = None

    async def call_tool(self, arguments: dict[str, Any]) -> object:
        tool = await self._find_tool()
        result = await self._send_call(tool, arguments)
        structured_content = _unwrap_structured_content(tool, result.structured_content)
        if result.structured_content is None:
            return _convert_content(_dump_content(result))
        if all(block.type == "text" for block in result.content):
            return structured_content
        return [*map(_convert_block, _dump_content(result)), structured_content]

    async def call_tool_for_model(self, arguments: dict[str, Any]) -> object:
        result = await self._send_call(await self._find_tool(), arguments)
        blocks, structured_content = _dump_content(result), result.structured_content
        value = _convert_content(blocks) if blocks else structured_content
        return ModelResult(value, structured_content if isinstance(structured_content, dict) else None, blocks)

    async def get_declaration(self) -> ToolDeclaration:  # type: ignore[override]
        tool = await self._find_tool()
        annotations = tool.model_dump(mode="json", by_alias=True, exclude_none=True).get("annotations")
        return ToolDeclaration(
            has_model_results=True, title=tool.title, annotations=annotations, output_schema=tool.output_schema
        )

    async def describe_tool(self) -> dict[str, Any]:  # type: ignore[override]
        tool = await self._find_tool()
        return {"description": tool.description or "", "input_schema": tool.input_schema}

    def parse_string_arguments(self, string_arguments: dict[str, str]) -> dict[str, Any]:
        tool = self._connection.tools.get(self._name)
        return parse_arguments_by_schema(string_arguments, tool and tool.input_schema)

    async def _find_tool(self) -> types.Tool:
        connection = self._connection
        if self._name not in connection.tools or connection.is_change_announced:
            await connection.refresh_tools(force=True)
        if (tool := connection.tools.get(self._name)) is None:
            matches = get_close_matches(self._name, connection.tools, n=1, cutoff=0.8)
            raise UnknownToolError(f"Did you mean {matches[0]!r}?" if matches else _format_available_names(connection))
        return tool

    async def _send_call(self, tool: types.Tool, arguments: dict[str, Any]) -> types.CallToolResult:
        arguments = from_json(to_json(arguments))
        try:
            self._validate_arguments(tool, arguments)
        except InvalidArgumentsError:
            arguments = coerce_scalar_strings(arguments, tool.input_schema)
            self._validate_arguments(tool, arguments)
        try:
            result = await self._connection.call_tool(tool.name, arguments)
            if result.is_error:
                texts = [block.text for block in result.content if block.type == "text"]
                raise ErrorResult(
                    "\n".join(texts) or to_json(result.structured_content or _dump_content(result)).decode()
                )
        except (ErrorResult, InvalidArgumentsError) as error:
            record_argument_denials(arguments.values(), self._spec.cwd, str(error))
            raise
        return result

    def _validate_arguments(self, tool: types.Tool, arguments: dict[str, Any]) -> None:
        if tool is not self._validated_tool:
            self._validated_tool = tool
            self._validator = SchemaValidator(tool.input_schema, self._spec.validator_directory)
        try:
            if self._validator:
                self._validator(arguments)
        except ToolLoadError:
            # The schema is unusable, so only the server checks the arguments.
            self._validator = None


def _build_summary(description: str) -> str:
    """The host redacts the start of a credential before the ellipsis."""
    description = description.strip()
    return description if len(description) <= MAX_SUMMARY_LENGTH else f"{description[:MAX_SUMMARY_LENGTH]}..."


def _format_available_names(connection: ServerConnection) -> str:
    names = list(connection.tools)
    suffix = ", ..." if len(names) > _MAX_NAMES_IN_ERROR else "."
    return f"The server's tools: {', '.join(names[:_MAX_NAMES_IN_ERROR]) or 'none'}{suffix}"


def _unwrap_structured_content(tool: types.Tool, content: Any) -> Any:
    """The Python SDK and FastMCP wrap a return value that is not an object as `{"result": value}`."""
    properties = (tool.output_schema or {}).get("properties")
    is_wrapped = all(isinstance(item, dict) and item.keys() == {"result"} for item in (properties, content))
    return content["result"] if is_wrapped else content


def _dump_content(result: types.CallToolResult) -> list[dict[str, Any]]:
    """Return the content blocks in the protocol's form, except that binary data is `bytes`, which the host redacts."""
    blocks = [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in result.content]
    for block in blocks:
        container, key = (block["resource"], "blob") if "resource" in block else (block, "data")
        if isinstance(container.get(key), str):
            with suppress(ValueError):
                container[key] = a2b_base64(container[key])
    return blocks


def _convert_content(blocks: list[dict[str, Any]]) -> Any:
    values = list(map(_convert_block, blocks))
    return values[0] if len(values) == 1 else values or None


def _convert_block(block: dict[str, Any]) -> Any:
    return block["text"] if block["type"] == "text" else block["data"] if block["type"] == "image" else block
