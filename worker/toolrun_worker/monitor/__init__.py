"""The monitor: a trusted process that enforces the limits of workers, whether or not the host is running.

- `main`: the event loop, which schedules the checks of all workers
- `monitored_worker`: the sockets and the deadline of one worker
- `limit_checker`: compares the resource usage of one worker with its limits
- `process_tree`: measures the task count, CPU time and memory
- `memory_usage`: adds the shared mappings and kernel buffers to that memory
- `kernel_buffers`: measures the buffers of pipes and sockets
- `socket_diagnostics`: the kernel interface that lists sockets
- `disk_usage`: measures the size of HOME and the scratch directory
- `hidden_files`: estimates the size of deleted files that are not open
- `procfs`: reads from /proc

The monitor is outside every sandbox and namespace. It never reads from a worker's pipes, and it acts on a process tree
only through that tree's reaper. If it exits, each reaper kills its process tree.
"""
