"""The soak test: concurrent callers use every feature, inject faults, verify each outcome, and check for leaks.

    supervisor (`__main__`, `api_server`) ── host (`host`) ── toolrun's processes, which run the files of `project/`

- `caller`: the loop of one thread or task, and the checks that apply to every outcome
- `tool_calls`, `workspaces`, `nested_calls`, `commands`, `mcp_calls`, `secret_calls`: the steps of each feature
- `resources`: the metrics that a leak would increase
"""
