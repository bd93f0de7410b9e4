"""The code that runs in child processes: the protocol, the sandbox, and the loading and calling of tools.

It depends only on the standard library and msgspec, and supports Python 3.10 or later.

- `boot`: the entry point of the fork server
- `processes`: the fork server, the reaper and the worker
- `monitor`: the process that enforces resource limits
- `sandbox`: Linux isolation
- `protocol`: messages and framing, shared with the host
- `server`: request handling inside the sandbox
- `loaders`, `frameworks`: load tool code and adapt framework objects to the interface in `loaded_tool`
- `mcp_client`: the client of an MCP server, which runs in the same sandbox
- `nested_calls`: the functions through which code calls tools and host functions
- `subprocesses`, `command_scratch`: run the program of a command, and manage its temporary files
- `arguments`, `serialization`: convert arguments and encode values
- `denial_tracking`: records denied accesses for error messages
- `attribution`: determines the call that output or a denial belongs to
- `cleanup`, `errors`, `import_hooks`, `paths`: helpers

A security review starts at `boot` and covers `processes` and `sandbox`, with `paths` and `cleanup`. The worker enters
`server` only after the sandbox is complete.
"""
