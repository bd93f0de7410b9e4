"""The source and the runtime for the tools of MCP servers. `toolrun_worker.mcp_client` is the other half.

config          parses a configuration into `ServerEntry` objects
variables       expands the variables of an entry, as far as the caller's policy allows
sdk_paths       locates the copy of the MCP SDK that a worker imports
launch          turns an entry into a `LaunchSpec`
definitions     `McpServer` and `McpTool`, and the cache of the last known tools
source          `McpSource`: resolves `SERVER__TOOL`
"""
