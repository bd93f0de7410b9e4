"""Tool loading and request handling inside a sandboxed worker.

This code shares its process with tool code, so neither the host nor the sandbox trusts it.

- `main`: sets up the interpreter, loads the tools and starts the request loop
- `request_loop`: dispatches requests, including batches and streams
- `call_clocks`: the timeouts of coroutines and of overlapping calls
- `connection`: the worker's end of the request and response pipes
- `exceptions`: converts an exception to an `ErrorResponse`
- `fork_per_call`: `scope="call"`
- `command_server`: the process that starts the commands of a workspace
- `fork_safety`, `random_generators`: whether a fork is equivalent to a new process, and what it must reset
- `preloading`: imports installed packages before the call that needs them
- `finalization`: joins the tool's threads and closes its files before the process exits
- `site_setup`: activates the venv, also in subinterpreters
- `bytecode_requests`: asks the host to cache the bytecode of the venv's modules
- `broker_patch`: hides the broker's interruptions and socket replacement from Python code
- `multiprocessing_patch`: adapts `multiprocessing` to the sandbox

`asyncio`, `mmap` and `traceback` are imported inside functions, so that only the workers that use them load them.
"""
