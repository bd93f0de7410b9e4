"""Resolves a tool name to a `ToolDefinition`. No module in this package runs tool code in the host process.

source_chain    `SourceChain`: searches a list of sources in order and caches the results
sources         the source interfaces, and the static, custom and remote sources
file_source     tools in local Python files and packages
entry_points    tools and sources that installed plugins declare as entry points
praisonai       the tools of installed PraisonAI packages
docstrings      adds parameter descriptions from a docstring to a JSON Schema
search          full-text search over tool definitions
"""
