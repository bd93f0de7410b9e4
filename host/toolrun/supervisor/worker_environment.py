"""The environment variables of a worker."""

import os

from toolrun.policy import Policy
from toolrun_runtimes.launch import DEFAULT_PATH, LaunchSpec

# By default, each of these libraries starts one thread per core, and threads count toward `Policy.processes`.
_THREAD_POOL_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "GOMAXPROCS",
)
_MAX_POOL_THREADS = 8


def build_worker_environment(
    policy: Policy, launch_spec: LaunchSpec, home_directory: str, temporary_directory: str, ca_variables: dict[str, str]
) -> dict[bytes, bytes]:
    """Return the complete environment of a worker: the defaults, overridden by the variables that `policy` grants."""
    thread_count = str(min(len(os.sched_getaffinity(0)), _MAX_POOL_THREADS))
    env = {"PATH": DEFAULT_PATH, "LANG": "C.UTF-8", **dict.fromkeys(_THREAD_POOL_VARIABLES, thread_count)}
    if policy.isolate:
        # Without namespaces, git sees the system configuration file, and fails because it cannot read it.
        env |= {"GIT_CONFIG_NOSYSTEM": "1", **ca_variables}
    else:
        env |= {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env |= {"HOME": home_directory, "TMPDIR": temporary_directory, **launch_spec.env}
    for name, value in {"TZ": None, **policy.get_env_variables()}.items():
        if value is None and name in ca_variables:
            # The host's value may be a path that the worker cannot read.
            continue
        if (value := os.environ.get(name) if value is None else value) is not None:
            env[name] = value
    if venv := launch_spec.venv:
        env |= {"VIRTUAL_ENV": venv.prefix, "PATH": f"{os.path.dirname(venv.executable)}:{env['PATH']}"}
    # Workers always run in UTF-8 mode, regardless of the host's locale.
    return {_encode_utf8(name): _encode_utf8(value) for name, value in env.items()}


def _encode_utf8(string: str) -> bytes:
    return string.encode(errors="surrogateescape")
