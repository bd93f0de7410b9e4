"""Loaders, which turn a `LoadSpec` into callable tools inside a worker.

Each spec type in `protocol.load_specs` has a loader module, whose `load_tools(spec, max_output_bytes)` returns a
`LoadedTool` for each tool name. Loading executes tool code, so it must happen after the sandbox is applied.

Loaders:

- `python_modules`: functions and classes in Python modules, and pickled host functions.
- `python_package`: packages that define `AgentSpaceV1Tool`.
- `binary`: packages that contain an executable.
- `inline_code`: the `run_code` tool.
- `workspace`: the interpreter of a workspace.
- `command`: the `run_command` tool.
- `streaming_command`: the command of `toolrun sandbox`.
- `mcp_server`: the tools of an MCP server.
- `build_command`: toolrun's build steps.

Supporting modules:

- `display`: collects the figures and images that `run_code` displays.
- `start_method`: makes `fork` the default of `multiprocessing`.
- `interrupt_safety`: finds the frames in which a workspace must not be interrupted.
- `project_modules`: the import hook for the modules of a tool's project.
- `package_listings`: lets a project list the modules of its packages.
- `missing_modules`: adds a suggestion to errors about missing modules and unsupported syntax.
- `new_syntax`: recognizes Python 3.15 syntax on an older interpreter.
- `entry_point_source`: tool sources that are installed as entry points.
- `unpickling`: constructors that pickled host functions refer to.

The fork server preloads every loader. A module that few workers need is therefore imported inside the function that
uses it, which keeps the fork server small and fast to start.
"""
