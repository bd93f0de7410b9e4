"""The tool names and the tool list of an MCP server, on which the host and the server's worker agree.

A worker has one tool for each of the server's tools, and one with the name of the server. A `CommandRequest` for the
latter has `LIST_COMMAND` as its command and the version that the host knows as its data. Its result is a `ToolList`.
"""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

# A server's name never contains this, so its first occurrence in a tool name ends the server's name.
NAME_SEPARATOR = "__"
# The limit of the model APIs.
MAX_NAME_LENGTH = 64
MAX_TOOL_COUNT = 1000
MAX_SUMMARY_LENGTH = 500
LIST_COMMAND = "list_tools"

# Maps the full name of each tool to the start of its description.
ToolSummaries = Annotated[
    dict[Annotated[str, Meta(max_length=MAX_NAME_LENGTH)], Annotated[str, Meta(max_length=2 * MAX_SUMMARY_LENGTH)]],
    Meta(max_length=MAX_TOOL_COUNT),
]


class ToolList(Struct, frozen=True):
    """The current tools of a server."""

    # Differs whenever a name, a description, a schema or an annotation does.
    version: Annotated[str, Meta(max_length=64)]
    # None if the host knows `version`.
    summaries: ToolSummaries | None = None
