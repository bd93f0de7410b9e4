"""Starts, monitors and stops one worker. Other packages use a worker only through its `WorkerHandle`.

    startup               `start_worker` and `stop_workers`
    worker_handle         `WorkerHandle`
    worker_state          `WorkerState` and `KillReason`
    protocol              `HostProtocol`, a state machine without I/O that converts bytes to events
    output_router         delivers a worker's output to the call that it belongs to, or to `output_log`
    denial_attribution    selects the call for a denial that the worker has not attributed
    live_output           passes output and progress to `on_output` and `on_progress`
    live_channel          sends requests and waits for them when those callbacks are set
    overlap_deadlines     the deadlines of calls that overlap in one worker
    nested_channel        checks the calls that running code makes to the host, and pauses its timeout
    command_channel       the I/O and the timeouts of a workspace's commands
    command_processes     kills the processes of one such command
    transport, pipes      I/O on the file descriptors of one worker
    poll_set              the pollers of those file descriptors
    request_writer        writes requests without blocking
    reaper_reports        reads the reaper's reports on the sandbox and on the worker's exit
    fork_handshake        waits until no process of a template's previous call exists
    async_wait            waits for a response in an event loop
    deadlines             publishes deadlines to the monitor process, and decides whether a call has timed out
    interruption          interrupts a call of a workspace with SIGINT, before the worker is killed
    images                finds the displayed and returned images in a response
    monitor_client        computes the limits for the monitor process, and requests usage checks from it
    grant_monitor         detects that a granted file or directory was replaced
    protected_worker      checks the paths of `deny` and `.git` before a worker starts, and while it runs
    watchdog              the thread that checks the deadlines of all workers
    failures              converts a failed call to a `ToolrunError`
    tls_handshakes        gives a call the outcome of its TLS handshakes with the egress proxy
    fork_server_client    requests processes from a fork server, which `spawn` starts
    worker_environment    the environment variables of a tool
    interception          prepares the start request of a worker that has secrets or HTTP rules
    secret_masking        replaces the values of secrets in that request with placeholders
    homes                 the persistent HOME of a tool
    platform_support      the platform check and `SandboxMode` selection
    locks                 `InterruptSafeLock`

No thread is dedicated to a worker. Data flows as follows:

    caller's thread or task       under the transport lock         child processes

    send_request ---------------> HostProtocol --- request pipe ---> worker
                                                                      |  |
    wait_for_response - reads --> HostProtocol <-- response pipe -----+  |
          ^                         |       ^----- stdout, stderr -------+
          | wake_caller             | events
          |                         v
    CallEvent.dispatch <--------- PendingCall.events

    watchdog thread ------------> kill ----------- control socket --> reaper, which kills the process tree
                                                                      ^ suspend, kill
    deadlines --------------------------------------- shared page --> monitor <-- /proc

Any thread that holds the transport lock may read, and queues each event on the call that it belongs to. Only the
caller of that call dispatches its events, and it holds no lock while it does.

Locks are acquired in this order: pool registry, `WorkerHandle`, then either the transport or the watchdog.
"""
