"""The entry point of the fork server: `python -I -S boot.py MSGSPEC_DIRECTORY [--commands]`.

It imports `msgspec` and `toolrun_worker` directly from their directories. Adding the parent directories to `sys.path`
would make the host's other packages importable by tools.

With `--commands`, the server starts sooner, and its workers can run only a streaming command or a build command.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder


def _import_package(package_directory: str) -> None:
    parent_directory, name = os.path.split(package_directory)
    spec = PathFinder.find_spec(name, [parent_directory])
    if spec is None or spec.loader is None:
        raise ImportError(f"{package_directory} is not a Python package")
    module = sys.modules[name] = type(sys)(name)
    module.__spec__, module.__file__, module.__path__, module.__package__ = spec, spec.origin, [package_directory], name
    spec.loader.exec_module(module)


if __name__ == "__main__":
    # `run_fork_server` enables the collector again, after it has frozen the imported objects.
    gc.disable()
    # No tool may inherit a file descriptor that the host left inheritable.
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
    worker_package_directory = os.path.dirname(__file__)
    _import_package(sys.argv[1])
    _import_package(worker_package_directory)

    from toolrun_worker.processes.fork_server import run_fork_server

    run_fork_server(worker_package_directory, runs_only_commands="--commands" in sys.argv)
