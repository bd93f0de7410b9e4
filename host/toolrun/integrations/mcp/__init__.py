"""The MCP server behind `toolrun serve`. It uses the official SDK, which the `mcp` extra installs.

- `server`: the request handlers and the stdio transport.
- `tool_catalog`: the tool list, and the detection of edits to tool files.
- `served_workspace`: the workspace of `--workspace`, whose code can call the served tools.
- `progress`: forwards the progress of a call to the client.
- `http_transport`: the streamable HTTP transport and bearer token authentication.
"""
