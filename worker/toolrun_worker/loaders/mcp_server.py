"""Loads the tools of an MCP server, which runs as a child of the worker."""

from __future__ import annotations

import os
import re

from msgspec.structs import replace

from toolrun_worker.loaded_tool import LoadedTool
from toolrun_worker.protocol.load_specs import McpServerSpec


def load_tools(spec: McpServerSpec, max_output_bytes: int) -> dict[str, LoadedTool]:
    """Start the server, and return once it has listed its tools."""
    from toolrun_worker.mcp_client.sdk_import import install_sdk_finder

    install_sdk_finder(spec.sdk_paths)
    from toolrun_worker.mcp_client.tools import ServerTools

    env = {name: _insert_placeholders(value) for name, value in spec.env.items()}
    if "PATH" in env:
        # The interpreter in a script's `#!` line must still be found.
        env["PATH"] = f"{os.environ['PATH']}:{env['PATH']}"
    return ServerTools(replace(spec, argv=tuple(map(_insert_placeholders, spec.argv)), env=env), max_output_bytes)


def _insert_placeholders(text: str) -> str:
    return re.sub("\0([^\0]*)\0", lambda match: os.environ.get(match[1], ""), text)
