"""`violation` describes an exceeded limit. `toolrun_worker.monitor` measures usage and enforces the limits."""
