"""Runs *nested calls*: the calls that sandboxed code makes to the executor's tools and to the caller's functions.

- `functions`: `NestedFunctions`, which names what the code may call and runs the code
- `run`: schedules the calls of one `run_code`, and converts their outcomes to replies
- `host_function`: checks the arguments of a host function
- `caller_loop`: runs coroutines on the thread of a blocking caller

`supervisor.nested_channel` checks the worker's requests before they arrive here.
"""
