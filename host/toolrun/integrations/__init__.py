"""Servers and SDK replacements that are built on `Executor`.

- `mcp`: the server behind `toolrun serve`.
- `servicegrid`: `AgentTools` and the other classes of the ServiceGrid API.
"""
