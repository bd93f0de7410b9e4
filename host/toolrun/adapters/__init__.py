"""The implementation of `Executor.schemas`, `handle` and `functions`.

- `model_apis`: `schemas`, `handle` and `ahandle`.
- `framework_functions`: `functions`.
- `tool_selection`: which tools are exposed to a model, and under which names.
- `declarations`: enforces that a tool needs approval or is unavailable.
- `model_calls`: makes a call for a model, and redacts credentials from its outcome.
- `tool_results`: converts the result or error of a call to what a model receives.
- `truncation`: shortens the text that a model receives.
- `server_tools`: requests the current tool lists of MCP servers.
- `python_signatures`: formats tools and host functions as Python stubs, for a model that writes code.
- `model_formats`: each model API's format for declarations, calls and results.
- `pending_calls`: finds the calls in a model's response that have no result yet.
- `stop_reasons`: decides from the status of a response whether its calls may run.
- `fields`: reads the fields of SDK objects and dicts alike.

These modules import `Executor` for annotations only, and import no vendor's SDK.
"""
