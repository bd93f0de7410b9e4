"""Routes a call from a tool name to a worker that can run it.

    dispatcher              `CallDispatcher`: the base class of `Executor`, with `run` and the other call methods
    router                  `ToolRouter`: maps a name or alias to a `ToolHandle`
    group_selection         `GroupSelector`: splits the tools of a file by their policies and stored grants
    home_groups             keeps files that have separate homes in separate workers
    interfaces              the protocols that this package and `toolrun.ray` both implement
    binding, pool_registry  the state and logic that both implementations share
    backend                 `ExecutionBackend`, and its handlers for exit and fork
    local_handle            `LocalToolHandle`
    code_templates          `CodeTemplateHandle`: selects the workers that have the imports of a `run_code`
    commands                the arguments and the result of `Executor.run_command`
    call_runner             `CallRunner`: one request on a worker of a local pool
    pool_manager            `PoolManager`: the local backend, which enforces `max_workers`
    pool, lease             `WorkerPool`, and a caller's claim on it
    pool_config             the worker count and the state of a pool
    arrival_order           orders the asynchronous calls whose names are still being resolved
    wait_queue              the callers that wait for a worker, in order of arrival
    worker_starter          starts the workers of a pool
    state_loss              reports the state that was lost between calls
    blocked_loop            lets a blocking call overtake the tasks of the event loop that it blocks
    launcher                builds a `LaunchSpec`, applies stored grants and starts a worker
    bytecode                compiles the modules that workers import from a venv, or a whole venv
    preparation             `Executor.prepare_tools`
    batching, batch_sender  `Executor.map`
    streaming               `Executor.stream` and `astream`
    background              cleanup that is safe during garbage collection
    arguments               `normalize_arguments`
    hooks, audit_log        call hooks, call counters and `AuditLog`
    tracing                 an OpenTelemetry span for each call
    closing                 `Closable`: the context manager methods of `Executor` and `Workspace`
    lifecycle_log           log records for worker starts and exits

A call runs in its caller's thread or task. Other threads have the following roles:

    caller --> ToolRouter --> ToolHandle --> CallRunner ----------------------> WorkerHandle
      |                                       ^      | acquire, release              ^
      | map                                   |      v                               |
      +--> "toolrun-map" threads -------------+   WorkerPool <-- evicts idle workers, and
           (one batch each)                        |      ^      checks timeouts: "toolrun-watchdog"
                                    queued leases  v      | new worker, which wakes a queued lease
                                                "toolrun-background" threads --> launch_worker

A synchronous caller that needs a new worker starts it in its own thread. One lock, `PoolRegistry.lock`, guards all
pools of an executor. It is never held while a worker starts or a call runs.

This package maintains three guarantees:

- A `KeyboardInterrupt` between any two bytecodes leaks no worker and leaves no lock acquired (see `lease`).
- After `fork`, the child uses none of the parent's workers or locks (see `backend`).
- The garbage collector may finalize a stream, a `map` or an executor in any thread (see `background`).
"""
