"""The client of an MCP server. It runs in the server's sandbox, so the host parses none of the server's messages.

    host ── frames ── worker (the SDK's `ClientSession`) ── JSON-RPC on stdio ── server

- `sdk_import`: makes the MCP SDK importable, without the rest of the host's packages
- `transport`: the server's process, and its stdio as bounded message streams
- `dispatcher`: matches responses and progress reports to calls
- `connection`: the handshake, the tool list and the calls
- `denials`: the grants that a failed start or call may need
- `tools`: the `LoadedTool` of each of the server's tools, and the conversion of results

Most of them import the SDK, which is possible only after `sdk_import.install_sdk_finder`.
"""
