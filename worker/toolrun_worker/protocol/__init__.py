"""The protocol between the host and its child processes. Both sides import it, and it performs no I/O itself.

- `messages`: requests and responses, on a worker's pipes
- `load_specs`: the part of a `StartRequest` that specifies which tools to load
- `leading_imports`: the imports of source code that a worker may run in advance
- `declarations`: the response values that concern a model's use of a tool
- `nested_calls`: the calls that running code makes to the host, and their replies
- `commands`: the request value and the response value of a command
- `command_status`: the messages between the host and the command server of a workspace
- `mcp_servers`: the tool names and the tool list of an MCP server
- `database_files`: the file names of a SQLite database
- `control`: messages on the sockets of the reaper and the monitor, which tool code cannot access
- `shared_page`: the memory that the host, the monitor and the reaper share
- `output_records`: the records in a worker's stdout and stderr pipes
- `framing`: length-prefixed frames
- `busy_poll`: adaptive busy polling before a blocking wait
"""
