"""The resolver API, compatible with PraisonAI and Lyzr, which returns callables for tool names.

tool_resolver       `ToolResolver`
default_resolver    module-level functions that use a default `ToolResolver`
proxy_functions     callables that forward to a tool's worker
tool_registry       `Tool` and `ToolRegistry`: functions of the host program as tools
toolsets            named groups of tools, and the tool references in `agents.yaml`
"""
