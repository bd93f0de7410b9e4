"""The processes that lead to a worker. Each one forks the next.

- `fork_server`: one per interpreter. It is not sandboxed and runs no tool code.
- `reaper`: one per worker. It runs the syscall broker and kills the worker's process tree. It runs no tool code.
- `worker`: enters the sandbox, then loads and calls the tools.

The fork server also forks one monitor (`toolrun_worker.monitor`), which enforces the limits of its workers.
A host that has workspaces spawns a `directory_cleaner`, which deletes their directories even if the host is killed.

The host creates six channels for each worker (`worker.ChildPipes`). Tool code can access the request, response, stdout
and stderr pipes. It never holds the control socket, the monitor socket or the fork server's socket.
"""
